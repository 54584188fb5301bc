//! Starts a program suspended and injects the library, or injects it into one that runs.

use std::ffi::OsStr;
use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle, OwnedHandle};
use std::os::windows::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::ptr::null;
use std::time::Duration;

use cuguard::inject::{Failure, Orders, inject, owned, succeeded};
use windows_sys::Win32::Foundation::{HANDLE, WAIT_TIMEOUT};
use windows_sys::Win32::Security::{EqualSid, GetTokenInformation, TOKEN_QUERY, TOKEN_USER, TokenUser};
use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK, JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation,
    SetInformationJobObject,
};
use windows_sys::Win32::System::Threading::{
    CREATE_SUSPENDED, GetCurrentProcess, GetExitCodeProcess, OpenProcess, OpenProcessToken, PROCESS_ALL_ACCESS,
    WaitForSingleObject,
};

use super::NotRun;
use crate::cli::supervisor::Supervisor;

/// Exceptions end a process with a status from here up.
const FIRST_EXCEPTION: u32 = 0xC000_0000;

#[link(name = "ntdll")]
unsafe extern "system" {
    /// The standard library does not give out the handle of a child's thread.
    fn NtResumeProcess(process: HANDLE) -> i32;
}

fn orders(supervisor: &Supervisor, is_late: bool) -> Orders {
    let (library, variables) = (supervisor.library.clone(), supervisor.variables.clone());
    Orders { library, variables, follows_children: !supervisor.settings.no_children, is_late }
}

/// Looks in the current folder first, as the command prompt does.
pub fn locate(program: &OsStr) -> PathBuf {
    which::which(Path::new(".").join(program)).or_else(|_| which::which(program)).unwrap_or_else(|_| program.into())
}

fn is_narrow(program: &OsStr) -> Option<bool> {
    let cache = object::ReadCache::new(std::fs::File::open(program).ok()?);
    // .NET programs have the 32-bit format even where they run as 64-bit ones.
    let file = object::read::pe::PeFile32::parse(&cache).ok()?;
    Some(file.data_directory(object::pe::IMAGE_DIRECTORY_ENTRY_COM_DESCRIPTOR).is_none())
}

/// Ends the process, but not its children, when the returned handle is closed: even if cuguard is killed.
fn tie(process: HANDLE) -> io::Result<OwnedHandle> {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK;
    // SAFETY: the handles are open, and `limits` is the structure that its class asks for.
    unsafe {
        let job = owned(CreateJobObjectW(null(), null()))?;
        let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
        succeeded(SetInformationJobObject(job.as_raw_handle(), class, (&raw const limits).cast(), size))?;
        succeeded(AssignProcessToJobObject(job.as_raw_handle(), process)).map(|()| job)
    }
}

pub fn supervise(command: &mut Command, supervisor: &Supervisor) -> Result<ExitStatus, NotRun> {
    /// The console sends Ctrl-C to the program as well, which decides what comes of it.
    extern "system" fn leave_it_to_the_program(_: u32) -> i32 {
        1
    }
    if is_narrow(command.get_program()) == Some(true) {
        return Err(NotRun::CannotCheck(Failure::Narrow.to_string()));
    }
    // SAFETY: the handler does nothing.
    unsafe { SetConsoleCtrlHandler(Some(leave_it_to_the_program), 1) };
    let mut child = command.creation_flags(CREATE_SUSPENDED).spawn()?;
    let _tied = tie(child.as_raw_handle());
    if let Err(failure) = inject(child.as_handle(), &orders(supervisor, false)) {
        _ = child.kill();
        return Err(NotRun::CannotCheck(failure.to_string()));
    }
    // SAFETY: the handle is open.
    unsafe { NtResumeProcess(child.as_raw_handle()) };
    Ok(child.wait()?)
}

/// A `TOKEN_USER`, followed by what it points to.
fn user_of(process: HANDLE) -> io::Result<Box<[u64; 32]>> {
    let (mut token, mut user, mut length) = (HANDLE::default(), Box::new([0; 32]), 0);
    // SAFETY: the handles are open, and the buffer has the size given.
    unsafe {
        succeeded(OpenProcessToken(process, TOKEN_QUERY, &raw mut token))?;
        let (token, size) = (owned(token)?, size_of_val(&*user) as u32);
        succeeded(GetTokenInformation(
            token.as_raw_handle(),
            TokenUser,
            user.as_mut_ptr().cast(),
            size,
            &raw mut length,
        ))?;
    }
    Ok(user)
}

/// A process that cuguard did not start.
pub struct Attached(OwnedHandle);

impl Attached {
    pub fn to(id: u32, supervisor: &Supervisor) -> anyhow::Result<Self> {
        // SAFETY: the handle is new, and each buffer starts with the structure that `user_of` asked for.
        let (process, is_own) = unsafe {
            let process = owned(OpenProcess(PROCESS_ALL_ACCESS, 0, id))?;
            let users = [user_of(process.as_raw_handle())?, user_of(GetCurrentProcess())?];
            let [theirs, ours] = users.each_ref().map(|user| (*user.as_ptr().cast::<TOKEN_USER>()).User.Sid);
            (process, EqualSid(theirs, ours) != 0)
        };
        anyhow::ensure!(is_own, "it belongs to another user");
        inject(process.as_handle(), &orders(supervisor, true))?;
        Ok(Self(process))
    }

    /// Its status, if it ends within that time.
    pub fn wait(&self, time: Duration) -> Option<ExitStatus> {
        let (process, mut status) = (self.0.as_raw_handle(), 0);
        // SAFETY: the handle is open, and the status is an integer.
        unsafe {
            (WaitForSingleObject(process, time.as_millis() as u32) != WAIT_TIMEOUT).then_some(())?;
            GetExitCodeProcess(process, &raw mut status);
        }
        Some(ExitStatus::from_raw(status))
    }
}

pub fn was_killed(status: ExitStatus) -> bool {
    status.code().is_some_and(|code| code.cast_unsigned() >= FIRST_EXCEPTION)
}

/// A status here has 32 bits, which is more than `main` can return.
pub fn pass_on(status: ExitStatus) -> u8 {
    std::process::exit(status.code().unwrap_or_default())
}

/// Injection fails before the program runs, if it does.
pub fn why_not_loaded(_: &OsStr) -> Option<&'static str> {
    None
}
