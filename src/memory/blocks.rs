//! Blocks that the program's own allocator carves out of buffers, such as PyTorch's tensors.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Buffer, Entry};
use crate::stack::Event;

/// Pools take whole pages from the driver, so no two share one.
const PAGE_BITS: u32 = super::PAGE.ilog2();

const MAX_RECENT: usize = 1 << 12;

#[derive(Default)]
pub struct Blocks {
    /// By start; no two overlap. A freed one stays until its place is used again.
    entries: BTreeMap<u64, Entry>,
    /// The latest blocks with the count of launches before each, oldest first. A launch's bad access is reported once
    /// the device gets to it, and by then the pool may have handed the same place out again.
    recent: VecDeque<(Buffer, u64)>,
    /// Pages with a block that was allocated during a capture. Replays use those blocks whatever the allocator
    /// believes by then, and so may whatever reads their results.
    graph_pages: FxHashSet<u64>,
    /// By a captured kernel and one of its pointers: all that the pointer was allowed in any capture.
    captured: FxHashMap<(usize, u64), Range<u64>>,
}

fn pages(range: Range<u64>) -> impl Iterator<Item = u64> {
    range.start >> PAGE_BITS..=(range.end - 1) >> PAGE_BITS
}

impl Blocks {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn any_at(&self, address: u64) -> Option<&Entry> {
        super::entry_at(&self.entries, address)
    }

    /// The block that `address` lies in, if what its allocator says about it can be relied on.
    pub fn find(&self, address: u64) -> Option<&Entry> {
        self.any_at(address).filter(|_| !self.graph_pages.contains(&(address >> PAGE_BITS)))
    }

    fn remove_within(&mut self, range: Range<u64>) {
        let first = self.any_at(range.start).map_or(range.start, |entry| entry.buffer.start);
        self.entries.extract_if(first..range.end, |_, _| true).for_each(drop);
    }

    pub fn insert(&mut self, block: Buffer, is_captured: bool, launches: u64) {
        self.graph_pages.extend(pages(block.start..block.limit()).take_while(|_| is_captured));
        if self.recent.len() == MAX_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back((block.clone(), launches));
        // Pools mostly hand out the same blocks again.
        if let Some(old) = self.entries.get_mut(&block.start).filter(|old| block.limit() <= old.buffer.limit()) {
            (*Arc::make_mut(&mut old.buffer), old.freed) = (block, None);
        } else {
            self.remove_within(block.start..block.limit());
            self.entries.insert(block.start, Entry { buffer: Arc::new(block), freed: None, is_released: false });
        }
    }

    /// All that a declaration must keep clear of, if it is not to change what [`Self::find`] says about `address`.
    pub fn around(&self, address: u64) -> Range<u64> {
        self.any_at(address)
            .map_or(address..address.saturating_add(1), |entry| entry.buffer.start..entry.buffer.limit())
    }

    /// The block that started at `start` when that launch was made, if that is still known.
    pub fn as_of(&self, start: u64, launch: u64) -> Option<Entry> {
        let mut there = self.recent.iter().rev().filter(|(block, _)| block.start == start).peekable();
        if there.peek().is_none_or(|(_, before)| *before < launch)
            && let Some(current) = self.find(start)
        {
            return Some(current.clone());
        }
        let (buffer, _) = there.find(|(_, before)| *before < launch)?;
        Some(Entry { buffer: Arc::new(buffer.clone()), freed: None, is_released: false })
    }

    pub fn free(&mut self, start: u64, event: Event) {
        self.entries.get_mut(&start).into_iter().for_each(|entry| _ = entry.freed.get_or_insert(event));
    }

    /// The driver has handed the range out anew.
    pub(super) fn clear(&mut self, range: Range<u64>) {
        if !self.is_empty() {
            self.remove_within(range.clone());
            self.graph_pages.retain(|page| !range.contains(&(page << PAGE_BITS)));
            self.captured.retain(|(_, pointer), _| !range.contains(pointer));
        }
    }

    /// Notes the block that a launch is being captured with.
    pub fn capture(&mut self, kernel: usize, pointer: u64) {
        let live = self.any_at(pointer).filter(|entry| entry.freed.is_none());
        let block = live.map_or(0..u64::MAX, |entry| entry.buffer.range());
        if self.graph_pages.contains(&(pointer >> PAGE_BITS)) {
            let all = self.captured.entry((kernel, pointer)).or_insert(block.clone());
            *all = all.start.min(block.start)..all.end.max(block.end);
        }
    }

    pub fn captured(&self, kernel: usize, pointer: u64) -> Option<Range<u64>> {
        self.captured.get(&(kernel, pointer)).filter(|range| range.start != 0).cloned()
    }
}
