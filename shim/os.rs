//! What the shim needs from Linux.

use std::ffi::c_void;
use std::fs::File;
use std::sync::atomic::AtomicU64;

use super::ffi::Ptr;
use crate::finding::Foreign;

/// Zeroed words on pages of their own that are never unmapped, backed by `file` if there is one.
pub fn shared_words(count: usize, file: Option<&File>) -> std::io::Result<&'static [AtomicU64]> {
    let mut options = memmap2::MmapOptions::new();
    options.len(8 * count);
    let pages =
        Box::leak(Box::new(file.map_or_else(|| options.map_anon().map(Into::into), |file| options.map_raw(file))?));
    // SAFETY: the mapping is leaked, page-aligned and this long, and is only ever reached as atomics.
    Ok(unsafe { std::slice::from_raw_parts(pages.as_mut_ptr().cast(), count) })
}

/// The file of the program or library whose segments hold `address`.
pub fn object_at(address: usize) -> Option<String> {
    let mut found = std::mem::MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` only compares the address, and all-zero is a valid `Dl_info`.
    let found =
        unsafe { (libc::dladdr(address as *const c_void, found.as_mut_ptr()) != 0).then(|| found.assume_init()) }?;
    // SAFETY: `Ptr` is a transparent pointer, and this one is to a C string that the loader owns.
    Some(unsafe { std::mem::transmute::<*const libc::c_char, Ptr<u8>>(found.dli_fname) }.string())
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

/// Writes one word that the loader may have made read-only, and leaves its page writable.
///
/// # Safety
/// `word` must be an aligned word of a loaded object's data.
pub unsafe fn overwrite(word: *mut usize, value: usize) {
    const PAGE: usize = 4096;
    // SAFETY: the caller's promise; other threads see the old or the new value.
    unsafe {
        if libc::mprotect(
            word.map_addr(|address| address & !(PAGE - 1)).cast(),
            PAGE,
            libc::PROT_READ | libc::PROT_WRITE,
        ) == 0
        {
            std::sync::atomic::AtomicUsize::from_ptr(word).store(value, std::sync::atomic::Ordering::Release);
        }
    }
}

/// A clock that is cheap to read and common to all cores.
pub fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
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

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is preloaded, so the handler's code outlives the program.
    unsafe { libc::atexit(handler) };
}

pub fn in_forked_child(handler: extern "C" fn()) {
    // SAFETY: as for `at_exit`.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

/// Ends the process without running its exit handlers, but keeps what it has printed.
pub fn exit_now(status: u8) -> ! {
    // SAFETY: libc owns `stdout`. Flushing every stream could wait for a thread that is reading stdin.
    unsafe {
        unsafe extern "C" {
            static stdout: *mut libc::FILE;
        }
        libc::fflush(stdout);
        libc::_exit(status.into())
    }
}

/// As `exit` would after the last handler: writes out every stream, without waiting for their locks.
pub fn flush_streams() {
    unsafe extern "C" {
        safe fn fcloseall() -> libc::c_int;
    }
    fcloseall();
}

/// Runs after the program's own exit handlers and destructors, which may still call the driver.
#[cfg_attr(cuguard_shim, used, unsafe(link_section = ".fini_array"))]
static AT_UNLOAD: extern "C" fn() = super::exit::at_unload;
