//! Runs a child as if it stood in cuguard's place: signals reach it, and its death by one is repeated.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};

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

pub fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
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

/// Lets the caller see the same death, with no second core dump.
pub fn die_by(signal: libc::c_int) {
    // SAFETY: plain calls on valid arguments, in a process with one thread.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set_of([signal]), std::ptr::null_mut());
        libc::raise(signal);
    }
}
