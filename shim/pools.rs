//! How pool allocators tell cuguard about their blocks: `include/cuguard.h`, and PyTorch's profiling callback.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Once};

use super::session::Session;
use super::{interpose, os, unwind};
use crate::memory::{Buffer, Kind};
use crate::stack::{Event, Stack};

const TORCH_REPORT: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
const TORCH_ALLOCATOR: &CStr = c"_ZN3c104cuda20CUDACachingAllocator9allocatorE";
/// `allocate`, after the two destructors.
const ALLOCATE_SLOT: usize = 2;
const TORCH_CUDA_DEVICE: u8 = 1;
/// PyTorch never leaves more than this unused at the end of a block, except with rounding options.
const MAX_SLACK: u64 = 2 << 20;

/// A `size` of zero frees the block.
fn declare(start: u64, size: u64, reserved: u64, event: impl FnOnce() -> Event) {
    let Some(session) = Session::existing().filter(|session| !session.is_broken() && start != 0) else { return };
    let record = || {
        let (allocated, is_captured) = (event(), session.captures.load(Relaxed) > 0);
        let block = Buffer {
            start,
            size,
            red_zone: reserved.saturating_sub(size),
            kind: Kind::PoolBlock,
            context: 0,
            stream: 0,
            allocated,
        };
        session.buffers.change_blocks(|memory| match size {
            0 => memory.blocks.free(start, allocated),
            _ => memory.insert_block(block, is_captured),
        });
    };
    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(record)).is_err() {
        session.give_up();
    }
}

#[cfg_attr(cuguard_shim, unsafe(no_mangle))]
extern "C" fn cuguard_block_allocated(start: u64, size: u64, reserved: u64) {
    declare(start, size, reserved, || Event { call: "a pool allocator", stack: unwind::capture() });
}

type Method = extern "C-unwind" fn(usize, usize, u64, usize, usize, usize) -> usize;
static REAL_ALLOCATE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The size that PyTorch's allocator is being asked for.
    static REQUESTED: Cell<u64> = const { Cell::new(0) };
}

pub fn is_torch_allocating() -> bool {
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

/// PyTorch only reports a block's rounded size; the tensor's own is the argument of its allocator's `allocate`.
pub fn watch_torch_requests() {
    static WATCHED: Once = Once::new();
    if WATCHED.is_completed() {
        return;
    }
    let Some(allocator) = interpose::symbol_in(c"libc10_cuda.so", TORCH_ALLOCATOR) else { return };
    // SAFETY: the symbol is a pointer to a C++ object with virtual functions, whose first word is its table.
    WATCHED.call_once(|| unsafe {
        if let Some(object) = (*(allocator as *const *const *mut usize)).as_ref() {
            let slot = object.add(ALLOCATE_SLOT);
            REAL_ALLOCATE.store(*slot, Relaxed);
            os::overwrite(slot, (allocate as Method as *const ()).expose_provenance());
        }
    });
}

/// `c10::reportMemoryUsageToProfiler`, which the caching allocator calls for each block; a free has a negative size.
#[cfg_attr(cuguard_shim, unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"))]
extern "C-unwind" fn report_memory_usage(start: u64, size: i64, allocated: usize, reserved: usize, device: u16) {
    static REAL: LazyLock<Option<usize>> = LazyLock::new(|| {
        interpose::symbol_in(c"libc10.so", TORCH_REPORT).or_else(|| interpose::symbol_after(TORCH_REPORT))
    });
    if device as u8 == TORCH_CUDA_DEVICE {
        let (block, requested) = (size.max(0).cast_unsigned(), REQUESTED.take());
        let is_plausible = (block.saturating_sub(MAX_SLACK).max(1)..=block).contains(&requested);
        if let Some(session) = Session::existing()
            .filter(|_| block > 0 && (REAL_ALLOCATE.load(Relaxed) == 0 || (requested != 0 && !is_plausible)))
        {
            session
                .reporter
                .gap(None, "some PyTorch tensors are only bounded by their blocks, which are rounded up".into());
            watch_torch_requests();
        }
        // The native frames under a tensor's allocation would tell a Python programmer nothing.
        declare(start, if is_plausible { requested } else { block }, block, || Event {
            call: "PyTorch",
            stack: Stack::default(),
        });
    }
    if let Some(real) = *REAL {
        // SAFETY: it has the mangled name's signature, which this function shares.
        (unsafe { std::mem::transmute::<usize, extern "C-unwind" fn(u64, i64, usize, usize, u16)>(real) })(
            start, size, allocated, reserved, device,
        );
    }
}
