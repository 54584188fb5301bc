//! Preloads the library into a child. Signals reach that, and its death by one is repeated.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use object::read::elf::{ElfFile64, ProgramHeader};

use super::NotRun;
use crate::cli::supervisor::Supervisor;

const FORWARDED: [libc::c_int; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM];

fn set_of(signals: impl IntoIterator<Item = libc::c_int>) -> libc::sigset_t {
    // SAFETY: the set is initialised by `sigemptyset` before anything reads it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&raw mut set, signal));
        set
    }
}

pub fn locate(program: &OsStr) -> &OsStr {
    program
}

pub fn supervise(command: &mut Command, supervisor: &Supervisor) -> Result<ExitStatus, NotRun> {
    // What the user preloads stays first, as AddressSanitizer demands.
    let own = std::env::var_os("LD_PRELOAD").filter(|own| !own.is_empty());
    let preloaded = Vec::from_iter(own.into_iter().chain([supervisor.library.clone().into()]));
    command.env("LD_PRELOAD", preloaded.join(OsStr::new(":")));
    let (awaited, mut before) = (set_of(FORWARDED.into_iter().chain([libc::SIGCHLD])), set_of([]));
    // SAFETY: both sets are valid, and the closure only makes calls that are safe between `fork` and `exec`.
    unsafe {
        // If it were left ignored, the child's status would be thrown away.
        let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_BLOCK, &raw const awaited, &raw mut before);
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::signal(libc::SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
            Ok(())
        });
    }
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: all-zero is a valid `siginfo_t`, and the child has not been reaped, so its id is still its own.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigwaitinfo(&raw const awaited, &raw mut info);
            // What the terminal sends already went to the whole group.
            if FORWARDED.contains(&signal) && info.si_code <= 0 {
                libc::kill(child.id().cast_signed(), signal);
            }
        }
    }
}

pub fn was_killed(status: ExitStatus) -> bool {
    status.signal().is_some()
}

/// Lets the caller see the same status, or the same death with no second core dump.
pub fn pass_on(status: ExitStatus) -> u8 {
    let Some(signal) = status.signal() else { return status.code().unwrap_or_default() as u8 };
    // SAFETY: plain calls on valid arguments, in a process with one thread.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set_of([signal]), std::ptr::null_mut());
        libc::raise(signal);
    }
    128 + signal as u8
}

pub fn why_not_loaded(program: &OsStr) -> Option<&'static str> {
    let file = std::fs::File::open(which::which(program).ok()?).ok()?;
    let owner = file.metadata().ok()?;
    if owner.mode() & 0o4000 != 0 && owner.uid() != rustix::process::getuid().as_raw() {
        return Some("is setuid, so the loader ignores LD_PRELOAD");
    }
    if owner.mode() & 0o2000 != 0 && owner.gid() != rustix::process::getgid().as_raw() {
        return Some("is setgid, so the loader ignores LD_PRELOAD");
    }
    let cache = object::ReadCache::new(file);
    let elf = ElfFile64::<object::LittleEndian, _>::parse(&cache).ok()?;
    let has_loader =
        elf.elf_program_headers().iter().any(|header| header.p_type(elf.endian()) == object::elf::PT_INTERP);
    (!has_loader && !program.to_string_lossy().contains("ld-linux"))
        .then_some("is statically linked, so nothing can be preloaded into it")
}
