//! The ways in which a process ends.

use std::ffi::c_int;

use crate::shim::exit;
use crate::shim::session::Session;

/// Has `exit::before_teardown` run ahead of the exit handlers that are registered so far.
pub fn watch_exit() {
    // SAFETY: the library is preloaded, so the handler's code outlives the program.
    unsafe { libc::atexit(exit::before_teardown) };
}

fn end_process(status: c_int) -> ! {
    loop {
        // SAFETY: this is all that libc's `_exit` does.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}

/// Ends the process without running its exit handlers, but keeps what it has printed.
pub fn exit_now(status: u8) -> ! {
    // SAFETY: libc owns `stdout`. Flushing every stream could wait for a thread that is reading stdin.
    unsafe {
        unsafe extern "C" {
            static stdout: *mut libc::FILE;
        }
        libc::fflush(stdout);
    }
    end_process(status.into())
}

extern "C" fn at_unload() {
    unsafe extern "C" {
        safe fn fcloseall() -> c_int;
    }
    if let Some(status) = exit::conclude() {
        // As `exit` would after the last handler: writes out every stream, without waiting for their locks.
        fcloseall();
        exit_now(status);
    }
}

/// Runs after the program's own exit handlers and destructors, which may still call the driver.
#[cfg_attr(cuguard_shim, used, unsafe(link_section = ".fini_array"))]
static AT_UNLOAD: extern "C" fn() = at_unload;

/// A handler runs with its signal blocked, and whatever it interrupted may hold any lock.
fn may_be_in_signal_handler() -> bool {
    // SAFETY: the set is filled in before it is read, and the mask is left as it is.
    unsafe {
        let mut blocked = std::mem::zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, std::ptr::null(), &raw mut blocked);
        (1..=libc::SIGRTMAX()).any(|signal| libc::sigismember(&raw const blocked, signal) == 1)
    }
}

/// Skips the exit handlers, as Python's forked workers do. A child of `vfork` shares its parent's session.
#[cfg_attr(cuguard_shim, unsafe(no_mangle))]
extern "C" fn _exit(status: c_int) -> ! {
    let is_checked = Session::existing().is_some_and(|session| session.process == std::process::id());
    let verdict = (is_checked && !may_be_in_signal_handler()).then(exit::settle_and_conclude).flatten();
    end_process(verdict.map_or(status, c_int::from))
}

#[cfg_attr(cuguard_shim, unsafe(export_name = "_Exit"))]
extern "C" fn standard_exit(status: c_int) -> ! {
    _exit(status)
}
