//! Puts the library into each process that the program starts, before that runs.

use std::os::windows::io::BorrowedHandle;

use windows_sys::Win32::System::Threading::{
    CREATE_SUSPENDED, DEBUG_ONLY_THIS_PROCESS, DEBUG_PROCESS, PROCESS_INFORMATION, ResumeThread,
};

use super::inject::{Failure, Orders, Refusal, inject};
use super::start::{ORDERS, SystemHook, unnoticed};
use crate::shim::ffi::Ptr;
use crate::shim::reporter;

/// Every form of `CreateProcess` ends here.
pub(super) static CREATE: SystemHook = SystemHook::new(c"kernelbase.dll", c"CreateProcessInternalW");

type Word = usize;
type Create =
    extern "system" fn(Word, Word, Word, Word, Word, i32, u32, Word, Word, Word, Ptr<PROCESS_INFORMATION>, Word) -> i32;

pub(super) extern "system" fn create(
    token: Word,
    program: Word,
    line: Word,
    process_security: Word,
    thread_security: Word,
    inherits: i32,
    flags: u32,
    environment: Word,
    folder: Word,
    startup: Word,
    out: Ptr<PROCESS_INFORMATION>,
    new_token: Word,
) -> i32 {
    // SAFETY: that is this function's own signature.
    let real = unsafe { CREATE.original::<Create>() };
    let suspended = flags | CREATE_SUSPENDED;
    let is_made = real(
        token,
        program,
        line,
        process_security,
        thread_security,
        inherits,
        suspended,
        environment,
        folder,
        startup,
        out,
        new_token,
    );
    if let Some(child) = out.get().filter(|_| is_made != 0) {
        unnoticed(|| follow(&child, flags));
        if flags != suspended {
            // SAFETY: the handle is the new process's, and the program has not been given it yet.
            unsafe { ResumeThread(child.hThread) };
        }
    }
    is_made
}

fn follow(child: &PROCESS_INFORMATION, flags: u32) {
    // SAFETY: the handle stays open until the program is given it.
    let process = unsafe { BorrowedHandle::borrow_raw(child.hProcess) };
    let outcome = match flags & (DEBUG_PROCESS | DEBUG_ONLY_THIS_PROCESS) {
        0 => inject(process, &Orders { is_late: false, ..ORDERS.wait().clone() }),
        // It would wait for its debugger, which is this very thread.
        _ => Err(Failure::Debugged),
    };
    if let Err(failure) = outcome
        && !matches!(failure, Failure::Refused(Refusal::AlreadyChecked))
    {
        reporter::say(&format!("process {} is not checked: {failure}", child.dwProcessId));
    }
}
