//! Finds symbols in the libraries that the program has loaded, without the program noticing.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub const DRIVER: &str = "libcuda.so.1";

pub(super) type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The driver, if the program has loaded it. The shim never loads it.
pub(super) fn driver() -> Option<*mut c_void> {
    static HANDLE: AtomicUsize = AtomicUsize::new(0);
    if HANDLE.load(Acquire) == 0 {
        // SAFETY: with `RTLD_NOLOAD` no code runs. The reference is kept, so that the addresses stay valid.
        HANDLE.store(
            unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.expose_provenance(),
            Release,
        );
    }
    Some(HANDLE.load(Acquire) as *mut c_void).filter(|handle| !handle.is_null())
}

/// A symbol of a library that the program has loaded.
pub(super) fn symbol_in(library: &CStr, name: &CStr) -> Option<usize> {
    // SAFETY: with `RTLD_NOLOAD` no code runs. The reference is kept, so that the address stays valid.
    let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY) };
    quiet_lookup(Some(handle).filter(|handle| !handle.is_null()), name)
}

/// The definition that one of the shim's exports hides.
pub(super) fn symbol_after(name: &CStr) -> Option<usize> {
    quiet_lookup(Some(libc::RTLD_NEXT), name)
}

pub fn symbol_anywhere(name: &CStr) -> Option<usize> {
    quiet_lookup(Some(libc::RTLD_DEFAULT), name)
}

/// The driver's own function, past any hook.
pub fn driver_symbol(name: &CStr) -> Option<usize> {
    quiet_lookup(Some(driver()?), name)
}

pub fn is_driver_symbol(address: usize, name: &CStr) -> bool {
    driver_symbol(name) == Some(address)
}

/// Functions are never patched here.
pub fn past_hook(function: usize) -> usize {
    function
}

/// A failure must not show up in the program's `dlerror`.
fn quiet_lookup(handle: Option<*mut c_void>, name: &CStr) -> Option<usize> {
    // SAFETY: the handle is from `dlopen`, or a pseudo-handle.
    let (found, _) = unsafe { (handle.map(|handle| real_dlsym()(handle, name.as_ptr())), libc::dlerror()) };
    found.map(<*mut c_void>::expose_provenance).filter(|&address| address != 0)
}

pub(super) extern "C" fn real_dlsym() -> Dlsym {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    if ADDRESS.load(Relaxed) == 0 {
        // SAFETY: both are C strings. Every x86-64 glibc has this version, and `dlvsym` is not hooked.
        ADDRESS.store(
            unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) }.expose_provenance(),
            Relaxed,
        );
    }
    // SAFETY: that is `dlsym`'s signature.
    unsafe { std::mem::transmute::<usize, Dlsym>(ADDRESS.load(Relaxed)) }
}
