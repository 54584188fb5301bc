//! What pool allocators say about their blocks, taken in batches.

use std::ops::Range;

use super::{Buffer, Kind, Memory};
use crate::stack::Event;

/// What an allocator says about one block.
pub struct Declaration {
    pub start: u64,
    /// Zero when it is freed.
    pub size: u64,
    pub reserved: u64,
    pub event: Event,
    /// A graph was being captured.
    pub is_captured: bool,
    /// How many launches the process had made.
    pub launches: u64,
}

impl Declaration {
    pub fn touches(&self, range: &Range<u64>) -> bool {
        self.is_captured
            || (self.start < range.end && range.start < self.start.saturating_add(self.size.max(self.reserved).max(1)))
    }
}

/// Among some declarations for one start, counted from one: the last free, and the last that an allocation follows.
#[derive(Default)]
pub(super) struct Reuse {
    freed_at: u32,
    over_at: u32,
}

impl Memory {
    /// Takes the declarations, oldest first. A block that was freed, and whose start was then used again, is skipped.
    pub fn declare_all(&mut self, declarations: &mut Vec<Declaration>) {
        let mut reuses = std::mem::take(&mut self.reuses);
        for (block, count) in declarations.iter().zip(1..) {
            let Reuse { freed_at, over_at } = reuses.entry(block.start).or_default();
            if block.size == 0 { *freed_at = count } else { *over_at = *freed_at }
        }
        for (block, count) in declarations.drain(..).zip(1..) {
            if block.is_captured || count > reuses[&block.start].over_at {
                self.declare(block);
            }
        }
        reuses.clear();
        self.reuses = reuses;
    }

    /// A block outside any live buffer is ignored: cuguard could not tell when its memory goes.
    fn declare(&mut self, Declaration { start, size, reserved, event, is_captured, launches }: Declaration) {
        let end = start.checked_add(size.max(reserved));
        if size == 0 {
            self.blocks.free(start, event);
        } else if self.find(start).zip(end).is_some_and(|(whole, end)| end <= whole.live().end) {
            let red_zone = reserved.saturating_sub(size);
            let block =
                Buffer { start, size, red_zone, kind: Kind::PoolBlock, context: 0, stream: 0, allocated: event };
            self.blocks.insert(block, is_captured, launches);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_leaves_exactly_the_live_blocks_live() {
        let event = Event { call: "", stack: Default::default() };
        let (mut rng, mut memory, mut live) =
            (fastrand::Rng::with_seed(1), Memory::default(), Vec::<Range<u64>>::new());
        memory.insert(Buffer {
            start: 100,
            size: 100,
            red_zone: 0,
            kind: Kind::Device,
            context: 0,
            stream: 0,
            allocated: event,
        });
        for _ in 0..2000 {
            let mut batch = Vec::new();
            for _ in 0..rng.usize(..200) {
                let (start, size) = (100 + 5 * rng.u64(..16), rng.u64(1..20));
                let (start, size) = match live.iter().position(|block| block.start < start + size && start < block.end)
                {
                    Some(position) => (live.swap_remove(position).start, 0),
                    None => (live.push_mut(start..start + size).start, size),
                };
                batch.push(Declaration { start, size, reserved: size, event, is_captured: false, launches: 0 });
            }
            memory.declare_all(&mut batch);
            for address in 100..200 {
                let found = memory.blocks.find(address).filter(|entry| entry.freed.is_none());
                assert_eq!(
                    found.map(|entry| entry.buffer.range()),
                    live.iter().find(|block| block.contains(&address)).cloned()
                );
            }
        }
    }
}
