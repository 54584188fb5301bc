//! What the shim needs from the operating system. Each platform's module has the same items.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

#[cfg(unix)]
pub use super::linux::*;
#[cfg(windows)]
pub use super::windows::*;

/// A loaded program or library.
#[derive(Clone)]
pub struct Object {
    pub path: String,
    pub addresses: Range<u64>,
    /// Added to the file's addresses when it was loaded.
    pub bias: u64,
}

/// Zeroed words on pages of their own that are never unmapped, backed by `file` if there is one.
pub fn shared_words(count: usize, file: Option<&File>) -> std::io::Result<&'static [AtomicU64]> {
    let mut options = memmap2::MmapOptions::new();
    options.len(8 * count);
    let pages =
        Box::leak(Box::new(file.map_or_else(|| options.map_anon().map(Into::into), |file| options.map_raw(file))?));
    // SAFETY: the mapping is leaked, page-aligned and this long, and is only ever reached as atomics.
    Ok(unsafe { std::slice::from_raw_parts(pages.as_mut_ptr().cast(), count) })
}

/// A clock that is cheap to read and common to all cores.
pub fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Starts bringing the value into this core's cache, ready to be written. Any address will do.
pub fn prefetch<T>(value: *const T) {
    for offset in (0..size_of::<T>()).step_by(64).chain([size_of::<T>() - 1]) {
        // SAFETY: it changes nothing, and the x86-64 processors that lack the instruction skip it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) value.addr() + offset, options(nomem, nostack, preserves_flags));
        }
    }
}

/// Only for `cuguard doctor`.
pub fn load_driver() -> Option<()> {
    // SAFETY: runs the driver's own initialisers, as any CUDA program does.
    unsafe { libloading::Library::new(DRIVER) }.map(std::mem::forget).ok()
}
