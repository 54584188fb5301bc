//! How pool allocators tell cuguard about their blocks.

use std::sync::atomic::Ordering::Relaxed;

use super::session::Session;
use super::stacks;
use crate::memory::{Block, Declaration};
use crate::stack::Event;

const OWN_POOL: &str = "a pool allocator";

/// A `size` of zero frees the block.
pub fn declare(start: u64, size: u64, reserved: u64, pool: &'static str) {
    let Some(session) = Session::existing().filter(|_| start != 0) else { return };
    session.guarded(|| {
        let event = Event { call: pool, stack: stacks::in_program() };
        let declaration = match start.checked_add(size.max(reserved)) {
            _ if size == 0 => Declaration::Freed { start, event },
            Some(limit) => Declaration::Allocated {
                block: Block { start, size, limit, allocated: event, freed: None, launches: session.history.count() },
                is_captured: session.captures.load(Relaxed) > 0,
            },
            None => return,
        };
        // A pending block is taken on trust, and the program's own pool may be wrong about its memory.
        session.buffers.declare(declaration, pool != OWN_POOL);
    });
}

/// What `include/cuguard.h` calls.
#[cfg_attr(cuguard_shim, unsafe(no_mangle))]
extern "C" fn cuguard_block_allocated(start: u64, size: u64, reserved: u64) {
    declare(start, size, reserved, OWN_POOL);
}
