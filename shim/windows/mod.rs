//! What the shim needs from Windows.

mod children;
mod hooking;
pub mod inject;
mod objects;
mod pdb;
mod start;

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::path::PathBuf;
use std::time::Duration;

use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_FREE, MEM_MAPPED, MEMORY_BASIC_INFORMATION, PAGE_NOACCESS, VirtualQuery,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, TerminateProcess};

pub use self::hooking::{DRIVER, driver_symbol, is_driver_symbol, past_hook};
pub use self::objects::{Trail, object_at, symbol_anywhere};
pub use self::pdb::frames_in_pdb;
use super::ffi::Ptr;
use super::session::Session;
use crate::finding::{DisplayLimit, Foreign};

const TDR_KEY: &str = r"System\CurrentControlSet\Control\GraphicsDrivers";

/// The file that a driver call names, in the process's code page.
pub fn path(name: Ptr<u8>) -> PathBuf {
    use std::os::windows::ffi::OsStringExt;
    use windows_sys::Win32::Globalization::{CP_ACP, MultiByteToWideChar};
    let (narrow, mut wide) = (name.c_text(), vec![0; name.c_text().len()]);
    // SAFETY: both buffers have the lengths given, and no code page makes more units than it has bytes.
    let length = unsafe {
        MultiByteToWideChar(CP_ACP, 0, narrow.as_ptr(), narrow.len() as i32, wide.as_mut_ptr(), wide.len() as i32)
    };
    std::ffi::OsString::from_wide(&wide[..length as usize]).into()
}

/// Under `--no-children`, the library is never put into one.
pub fn is_descendant() -> bool {
    false
}

pub fn classify(address: u64) -> Foreign {
    let mut region = MEMORY_BASIC_INFORMATION::default();
    // SAFETY: the address is only looked up, and `region` has the size given.
    match unsafe { VirtualQuery(address as *const c_void, &raw mut region, size_of_val(&region)) } {
        0 => Foreign::Unmapped,
        _ if region.State == MEM_FREE => Foreign::Unmapped,
        _ if region.State == MEM_COMMIT && region.Type != MEM_MAPPED && region.Protect != PAGE_NOACCESS => {
            Foreign::Host
        }
        _ => Foreign::Reserved,
    }
}

/// Reads the timeout detection and recovery settings. A value that is absent has its documented default.
pub fn display_limit(is_tcc: bool) -> DisplayLimit {
    let key = windows_registry::LOCAL_MACHINE.open(TDR_KEY);
    let setting = |name, default| key.as_ref().ok().and_then(|key| key.get_u32(name).ok()).unwrap_or(default);
    let (level, delay, count) = (setting("TdrLevel", 3), setting("TdrDelay", 2), setting("TdrLimitCount", 5));
    let description = match level {
        _ if is_tcc => "the GPU is in TCC mode, in which Windows sets no limit".into(),
        0 => "the GPU is in WDDM mode, but TdrLevel is 0, so Windows sets no limit".into(),
        _ => format!(
            "the GPU is in WDDM mode, in which Windows allows {delay} s (TdrDelay, with TdrLevel {level}) and stops \
             after {count} resets (TdrLimitCount); they are under HKLM\\{TDR_KEY}"
        ),
    };
    DisplayLimit { time: (!is_tcc && level != 0).then(|| Duration::from_secs(delay.into())), description }
}

/// The driver's functions are patched in place, so its calls of its own come through the hooks too.
pub fn unless_nested<T>(work: impl FnOnce() -> T) -> Option<T> {
    thread_local! {
        static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
    }
    (!IS_INSIDE.replace(true)).then(work).inspect(|_| IS_INSIDE.set(false))
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

/// `start` has already hooked the process's exit.
pub fn watch_exit() {}

pub fn in_forked_child(_: extern "C" fn()) {}

pub fn watch_pools() {}

pub fn is_pool_allocating(_size: u64) -> bool {
    false
}

/// Says what this platform cannot check in the process.
pub fn note_gaps(session: &Session) {
    if objects::module(c"c10_cuda.dll").is_some() {
        session.reporter.gap(None, "on Windows, PyTorch's tensors are only bounded by its pool's segments".into());
    }
}

/// Ends the process without running its exit handlers, but keeps what it has printed through a shared C runtime.
pub fn exit_now(status: u8) -> ! {
    const STDOUT: usize = 1;
    /// In the older runtime, whose streams are an array.
    const FILE_BYTES: usize = 48;
    let find = |library: &CStr, name: &CStr| {
        let address = objects::symbol_in(objects::module(library)?, name)?;
        // SAFETY: each of these takes at most one integer or pointer, and returns one.
        Some(unsafe { std::mem::transmute::<usize, extern "C" fn(usize) -> usize>(address) })
    };
    // Flushing every stream could wait for a thread that is reading stdin.
    for (library, streams, offset) in
        [(c"ucrtbase.dll", c"__acrt_iob_func", 0), (c"msvcrt.dll", c"__iob_func", FILE_BYTES)]
    {
        find(library, c"fflush")
            .zip(find(library, streams))
            .inspect(|(flush, streams)| _ = flush(streams(STDOUT) + offset));
    }
    // SAFETY: a process may always end itself.
    unsafe { TerminateProcess(GetCurrentProcess(), status.into()) };
    std::process::abort()
}
