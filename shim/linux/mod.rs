//! What the shim needs from Linux.

mod ending;
mod exports;
mod lookup;
mod torch;
mod unwind;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub use self::ending::{exit_now, watch_exit};
pub use self::lookup::{DRIVER, driver_symbol, is_driver_symbol, past_hook, symbol_anywhere};
pub use self::torch::{is_pool_allocating, watch_pools};
pub use self::unwind::{Trail, object_at};
use super::ffi::Ptr;
use super::session::Session;
use crate::finding::{DisplayLimit, Foreign};
use crate::settings::SUPERVISOR_VARIABLE;
use crate::source::Place;

/// The file that a driver call names.
pub fn path(name: Ptr<u8>) -> PathBuf {
    OsStr::from_bytes(name.c_text()).into()
}

/// Whether `cuguard run` started some ancestor of this process instead of itself.
pub fn is_descendant() -> bool {
    std::env::var(SUPERVISOR_VARIABLE).is_ok_and(|id| id != std::os::unix::process::parent_id().to_string())
}

pub fn classify(address: u64) -> Foreign {
    let Ok(maps) = std::fs::read("/proc/self/maps") else { return Foreign::Reserved };
    let holding = |line: &str| {
        let (start, rest) = line.split_once('-')?;
        let (end, rest) = rest.split_once(' ')?;
        let is_ordinary = rest.starts_with('r') && !rest.contains(" /dev/");
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        range.contains(&address).then_some(if is_ordinary { Foreign::Host } else { Foreign::Reserved })
    };
    String::from_utf8_lossy(&maps).lines().find_map(holding).unwrap_or(Foreign::Unmapped)
}

/// X11 does not publish its limit, so this takes the one that is usual elsewhere.
pub fn display_limit(_is_tcc: bool) -> DisplayLimit {
    let description = "a GPU that drives a display allows a kernel a few seconds".into();
    DisplayLimit { time: Some(std::time::Duration::from_secs(2)), description }
}

/// The driver's calls of its own functions never come through the hooks.
pub fn unless_nested<T>(work: impl FnOnce() -> T) -> Option<T> {
    Some(work())
}

pub fn note_gaps(_: &Session) {}

pub fn frames_in_pdb(_: &str, _: u64) -> Option<Vec<(String, Option<Place>)>> {
    None
}

/// Starts a thread that never takes the program's signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    // SAFETY: the sets are initialised by `sigfillset` and `pthread_sigmask` before they are read.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let started = std::thread::Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        started.map(drop)
    }
}

pub fn in_forked_child(handler: extern "C" fn()) {
    // SAFETY: the library is preloaded, so the handler's code outlives the program.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}
