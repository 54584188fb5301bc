//! How pool allocators tell cuguard about their blocks.

use std::sync::atomic::Ordering::Relaxed;

use super::session::Session;
use super::stacks;
use crate::memory::Block;
use crate::stack::Event;

/// A `size` of zero frees the block.
pub fn declare(start: u64, size: u64, reserved: u64, pool: &'static str) {
    let Some(session) = Session::existing().filter(|_| start != 0) else { return };
    session.guarded(|| {
        let event = Event { call: pool, stack: stacks::in_program() };
        let launches = session.history.count();
        session.buffers.change_blocks(|memory| match start.checked_add(size.max(reserved)) {
            _ if size == 0 => memory.blocks.free(start, event),
            Some(limit) => {
                let block = Block { start, size, limit, allocated: event, freed: None, launches };
                memory.add_block(block, session.captures.load(Relaxed) > 0);
            }
            None => {}
        });
    });
}

/// What `include/cuguard.h` calls.
#[cfg_attr(cuguard_shim, unsafe(no_mangle))]
extern "C" fn cuguard_block_allocated(start: u64, size: u64, reserved: u64) {
    declare(start, size, reserved, "a pool allocator");
}
