//! The latest launches that a report may have to name.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHasher};
use smallvec::SmallVec;

use super::device::Lane;
use super::os;
use crate::finding::Launch;
use crate::launch::Shape;
use crate::stack::Stack;

/// Several times what the driver lets a stream queue.
const REMEMBERED: usize = 4096;
/// Set in what a graph node passes for its launch's number, which it keeps over many launches.
const NODE_TAG: u32 = 1 << 31;

#[derive(Clone)]
pub struct Record {
    pub number: u64,
    /// Mangled, and at one address for each name.
    pub kernel: &'static str,
    pub shape: Shape,
    pub stack: Stack,
    /// Set if a marker follows the launch.
    pub lane: Option<&'static Lane>,
    /// For a rewritten kernel, each of its pointers; for a watched one, what may be pointers.
    pub words: Words,
    pub node: Option<usize>,
    pub is_watched: bool,
    /// The device looked at its buffers' red zones right after it.
    pub is_looked_after: bool,
    /// The watched launch before it on its stream got no marker.
    pub shares_marker: bool,
}

/// Each with the parameter that it is part of.
pub type Words = SmallVec<[(u16, u64); 8]>;

pub struct History {
    launches: AtomicU64,
    ring: Box<[Mutex<Option<Record>>]>,
    /// Rewritten graph nodes by their tag, each with the number of its graph's latest launch.
    nodes: Mutex<FxHashMap<u32, (Record, Arc<AtomicU64>)>>,
    node_count: AtomicU64,
}

impl Default for History {
    fn default() -> Self {
        let ring = std::iter::repeat_with(Mutex::default).take(REMEMBERED).collect();
        Self { launches: AtomicU64::new(0), ring, nodes: Mutex::default(), node_count: AtomicU64::new(0) }
    }
}

impl Record {
    pub fn new(number: u64, kernel: &'static str, shape: Shape, stack: Stack, words: Words) -> Self {
        Self {
            number,
            kernel,
            shape,
            stack,
            lane: None,
            words,
            node: None,
            is_watched: false,
            is_looked_after: false,
            shares_marker: false,
        }
    }

    /// Equal for launches in one lane, and null for those with none.
    pub fn lane_address(&self) -> *const Lane {
        self.lane.map_or(std::ptr::null(), std::ptr::from_ref)
    }

    /// A hash of all that a report says about the launch, but its number.
    pub fn likeness(&self) -> u64 {
        self.work() ^ self.stack.native ^ self.stack.python
    }

    /// A hash of what the device is asked to do.
    pub fn work(&self) -> u64 {
        let Shape { grid, block, dynamic_shared } = self.shape;
        let sizes = [0, 1, 2].map(|axis| u64::from(grid[axis]) << 32 | u64::from(block[axis]));
        let mut hasher = FxHasher::default();
        (self.kernel.as_ptr(), self.lane_address(), dynamic_shared).hash(&mut hasher);
        let words = self.words.iter().map(|&(index, word)| word ^ u64::from(index) << 48);
        sizes.into_iter().chain(words).for_each(|word| hasher.write_u64(word));
        hasher.finish()
    }

    pub fn launch(&self) -> Launch<'_> {
        Launch { kernel: self.kernel, number: self.number, shape: self.shape, stack: &self.stack, node: self.node }
    }
}

/// What a rewritten kernel is told, and its faults report back.
pub fn tag(number: u64) -> u32 {
    number as u32 & !NODE_TAG
}

impl History {
    pub fn count(&self) -> u64 {
        self.launches.load(Relaxed)
    }

    /// Takes `count` numbers, and returns the first.
    pub fn number(&self, count: u64) -> u64 {
        self.launches.fetch_add(count, Relaxed) + 1
    }

    pub fn push(&self, record: Record) {
        let position = record.number as usize;
        *self.ring[position % REMEMBERED].lock() = Some(record);
        os::prefetch(&self.ring[(position + 1) % REMEMBERED]);
    }

    /// For a launch that the driver refused.
    pub fn forget(&self, number: u64) {
        self.ring[number as usize % REMEMBERED].lock().take_if(|record| record.number == number);
    }

    pub fn find(&self, wanted: u32) -> Option<Record> {
        if wanted & NODE_TAG == 0 {
            return self.ring[wanted as usize % REMEMBERED]
                .lock()
                .clone()
                .filter(|record| tag(record.number) == wanted);
        }
        let (record, first) = self.nodes.lock().get(&wanted).cloned()?;
        Some(Record { number: first.load(Relaxed) + record.node? as u64 - 1, ..record })
    }

    /// Those that `is_wanted`, oldest first.
    pub fn select(&self, is_wanted: impl Fn(&Record) -> bool) -> Vec<Record> {
        let mut found: Vec<_> = self
            .ring
            .iter()
            .filter_map(|slot| slot.lock().as_ref().filter(|record| is_wanted(record)).cloned())
            .collect();
        found.sort_by_key(|record| record.number);
        found
    }

    pub fn new_node_tag(&self) -> u32 {
        self.node_count.fetch_add(1, Relaxed) as u32 | NODE_TAG
    }

    pub fn set_node(&self, tag: u32, record: Option<(Record, Arc<AtomicU64>)>) {
        let mut nodes = self.nodes.lock();
        match record {
            Some(record) => nodes.insert(tag, record),
            None => nodes.remove(&tag),
        };
    }
}
