//! How pool allocators tell cuguard about their blocks.

use std::sync::atomic::Ordering::Relaxed;

use super::session::Session;
use super::stacks;
use crate::memory::Declaration;
use crate::stack::Event;

/// A `size` of zero frees the block.
pub fn declare(start: u64, size: u64, reserved: u64, event: impl FnOnce() -> Event) {
    if let Some(session) = Session::existing().filter(|_| start != 0) {
        let (is_captured, launches) = (session.captures.load(Relaxed) > 0, session.history.count());
        session.guarded(|| {
            session.buffers.declare(Declaration { start, size, reserved, event: event(), is_captured, launches })
        });
    }
}

/// What `include/cuguard.h` calls.
#[cfg_attr(cuguard_shim, unsafe(no_mangle))]
extern "C" fn cuguard_block_allocated(start: u64, size: u64, reserved: u64) {
    declare(start, size, reserved, || Event { call: "a pool allocator", stack: stacks::in_program() });
}
