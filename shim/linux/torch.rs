//! Learns each PyTorch tensor's block from its profiling callback, and its size from its allocator.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Once};

use super::lookup::{symbol_after, symbol_in};
use crate::shim::pools::declare;
use crate::shim::session::Session;
use crate::shim::stacks;
use crate::stack::Event;

const TORCH_REPORT: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
const TORCH_ALLOCATOR: &CStr = c"_ZN3c104cuda20CUDACachingAllocator9allocatorE";
/// `allocate`, after the two destructors.
const ALLOCATE_SLOT: usize = 2;
const TORCH_CUDA_DEVICE: u8 = 1;
/// PyTorch never leaves more than this unused at the end of a block, except with rounding options.
const MAX_SLACK: u64 = 2 << 20;

type Method = extern "C-unwind" fn(usize, usize, u64, usize, usize, usize) -> usize;
static REAL_ALLOCATE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The size that PyTorch's allocator is being asked for.
    static REQUESTED: Cell<u64> = const { Cell::new(0) };
}

/// Whether the driver is being asked for one of PyTorch's segments.
pub fn is_pool_allocating() -> bool {
    REQUESTED.get() != 0
}

/// Passes every argument register on, so it does no harm if the slot holds some other method.
extern "C-unwind" fn allocate(result: usize, this: usize, size: u64, d: usize, e: usize, f: usize) -> usize {
    struct Forget;
    impl Drop for Forget {
        fn drop(&mut self) {
            REQUESTED.set(0);
        }
    }
    let _forget = (REQUESTED.set(size), Forget);
    // SAFETY: this is what the slot held.
    (unsafe { std::mem::transmute::<usize, Method>(REAL_ALLOCATE.load(Relaxed)) })(result, this, size, d, e, f)
}

/// Writes one word that the loader may have made read-only, and leaves its page writable.
///
/// # Safety
/// `word` must be an aligned word of a loaded object's data.
unsafe fn overwrite(word: *mut usize, value: usize) {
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

/// PyTorch only reports a block's rounded size; the tensor's own is the argument of its allocator's `allocate`.
pub fn watch_pools() {
    static WATCHED: Once = Once::new();
    if WATCHED.is_completed() {
        return;
    }
    let Some(allocator) = symbol_in(c"libc10_cuda.so", TORCH_ALLOCATOR) else { return };
    // SAFETY: the symbol is a pointer to a C++ object with virtual functions, whose first word is its table.
    WATCHED.call_once(|| unsafe {
        if let Some(object) = (*(allocator as *const *const *mut usize)).as_ref() {
            let slot = object.add(ALLOCATE_SLOT);
            REAL_ALLOCATE.store(*slot, Relaxed);
            overwrite(slot, (allocate as Method as *const ()).expose_provenance());
        }
    });
}

/// `c10::reportMemoryUsageToProfiler`, which the caching allocator calls for each block; a free has a negative size.
#[cfg_attr(cuguard_shim, unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"))]
extern "C-unwind" fn report_memory_usage(start: u64, size: i64, allocated: usize, reserved: usize, device: u16) {
    static REAL: LazyLock<Option<usize>> =
        LazyLock::new(|| symbol_in(c"libc10.so", TORCH_REPORT).or_else(|| symbol_after(TORCH_REPORT)));
    if device as u8 == TORCH_CUDA_DEVICE {
        let (block, requested) = (size.max(0).cast_unsigned(), REQUESTED.take());
        let is_plausible = (block.saturating_sub(MAX_SLACK).max(1)..=block).contains(&requested);
        if let Some(session) = Session::existing()
            .filter(|_| block > 0 && (REAL_ALLOCATE.load(Relaxed) == 0 || (requested != 0 && !is_plausible)))
        {
            session
                .reporter
                .gap(None, "some PyTorch tensors are only bounded by their blocks, which are rounded up".into());
            watch_pools();
        }
        declare(start, if is_plausible { requested } else { block }, block, || Event {
            call: "PyTorch",
            stack: stacks::in_python(),
        });
    }
    if let Some(real) = *REAL {
        // SAFETY: it has the mangled name's signature, which this function shares.
        (unsafe { std::mem::transmute::<usize, extern "C-unwind" fn(u64, i64, usize, usize, u16)>(real) })(
            start, size, allocated, reserved, device,
        );
    }
}
