//! The process's buffers behind a lock, and what launches need to know about them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::context::Context;
use super::ffi::Handle;
use super::session::Session;
use super::{driver, os};
use crate::finding::Foreign;
use crate::instrument::abi::{Bounds, Leeway, Table};
use crate::launch::BufferView;
use crate::memory::{Declaration, Memory, NULL_REACH};

/// The driver maps nothing below this.
const DEVICE_FLOOR: u64 = 1 << 32;

const MAX_PENDING: usize = 1024;

/// With the epoch and the floor that it was made for.
type LatestTable = ((u64, u64), Arc<Table>);

#[derive(Default)]
pub struct Buffers {
    memory: RwLock<Memory>,
    /// What pools have said since anything needed to know. One by one, each would find the map out of the CPU's cache.
    pending: Mutex<Vec<Declaration>>,
    has_pending: AtomicBool,
    epoch: AtomicU64,
    /// As `epoch`, but pool blocks do not count.
    driver_epoch: AtomicU64,
    table: Mutex<Option<LatestTable>>,
    /// Some kernel may have used the device heap unseen.
    distrusts_heap: AtomicBool,
}

impl Buffers {
    pub fn read(&self) -> RwLockReadGuard<'_, Memory> {
        self.catch_up();
        self.read_without_blocks()
    }

    /// Only the pools' blocks at these addresses are sure to be up to date.
    pub fn read_at(&self, addresses: impl IntoIterator<Item = u64>) -> RwLockReadGuard<'_, Memory> {
        let memory = self.read_without_blocks();
        let is_stale = |address| {
            let around = memory.blocks.around(address);
            self.pending.lock().iter().any(|block| block.touches(&around))
        };
        if !self.has_pending.load(Acquire) || !addresses.into_iter().any(is_stale) {
            return memory;
        }
        drop(memory);
        self.read()
    }

    /// The pools' blocks may be out of date.
    pub fn read_without_blocks(&self) -> RwLockReadGuard<'_, Memory> {
        self.memory.read()
    }

    pub fn declare(&self, declaration: Declaration) {
        let mut pending = self.pending.lock();
        pending.push(declaration);
        pending.spare_capacity_mut().first().inspect(|next| os::prefetch(*next));
        self.has_pending.store(true, Release);
        if pending.len() >= MAX_PENDING {
            drop(pending);
            self.catch_up();
        }
    }

    /// Whether the bytes lie in a block that was only just handed out. Filling a new tensor then costs no catching up.
    pub fn is_in_fresh_block(&self, address: u64, length: u64) -> bool {
        let holds = |block: &Declaration| {
            address.checked_sub(block.start).is_some_and(|at| at.saturating_add(length) <= block.size)
        };
        self.has_pending.load(Acquire) && {
            let pending = self.pending.lock();
            let found = pending.iter().rposition(holds);
            found.is_some_and(|found| pending[found + 1..].iter().all(|later| later.start != pending[found].start))
        }
    }

    fn catch_up(&self) {
        if self.has_pending.load(Acquire) {
            self.change_blocks(|_| ());
        }
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Memory) -> T) -> T {
        self.change_blocks(|memory| {
            self.driver_epoch.fetch_add(1, Release);
            change(memory)
        })
    }

    pub fn driver_epoch(&self) -> u64 {
        self.driver_epoch.load(Acquire)
    }

    pub fn change_blocks<T>(&self, change: impl FnOnce(&mut Memory) -> T) -> T {
        let mut memory = self.memory.write();
        self.epoch.fetch_add(1, Release);
        if self.has_pending.load(Acquire) {
            let mut pending = self.pending.lock();
            memory.declare_all(&mut pending);
            self.has_pending.store(false, Release);
        }
        change(&mut memory)
    }

    pub fn epoch(&self) -> u64 {
        self.catch_up();
        self.epoch.load(Acquire)
    }

    pub fn distrust_heap(&self) {
        if !self.distrusts_heap.swap(true, Relaxed) {
            self.change(|_| ());
        }
    }

    pub fn table(&self, context: &Context) -> Arc<Table> {
        let (mut latest, memory) = (self.table.lock(), self.read());
        let key = (self.driver_epoch(), if context.reaches_host_memory { NULL_REACH } else { DEVICE_FLOOR });
        let make = || (key, Arc::new(Table::new(&memory.table_entries(), key.1, !self.distrusts_heap.load(Relaxed))));
        let current = latest.take().filter(|(made_for, _)| *made_for == key).unwrap_or_else(make);
        Arc::clone(&latest.insert(current).1)
    }
}

/// The buffers as one context's kernels see them.
pub struct Seen<'s> {
    pub session: &'s Session,
    pub context: &'s Context,
    /// The kernel, if this is for a graph's node.
    pub replayed: Option<Handle>,
}

impl BufferView for Seen<'_> {
    fn epoch(&self) -> u64 {
        self.session.buffers.epoch()
    }

    fn tracked(&self, pointer: u64) -> Option<Bounds> {
        let memory = self.session.buffers.read();
        let captured = self.replayed.and_then(|kernel| memory.blocks.captured(kernel, pointer));
        let whole = memory.bounds(pointer)?;
        Some(captured.filter(|_| !whole.range.is_empty()).map_or(whole, |range| Bounds { range, leeway: Leeway::None }))
    }

    fn is_ambiguous(&self, pointer: u64) -> bool {
        self.session.buffers.read().is_ambiguous(pointer)
    }

    fn bounds(&self, pointer: u64) -> Bounds {
        let nothing = |leeway| Bounds { range: 0..0, leeway };
        if pointer < NULL_REACH {
            return nothing(Leeway::LiveBuffers);
        }
        // Memory from another process or API may be part of a larger whole that the driver describes piece by piece.
        let known = || driver::range_of(pointer).map(|range| Bounds { range, leeway: Leeway::Untracked });
        self.tracked(pointer).or_else(known).unwrap_or_else(|| match os::classify(pointer) {
            Foreign::Reserved => nothing(Leeway::Untracked),
            Foreign::Host if self.context.reaches_host_memory => nothing(Leeway::Untracked),
            Foreign::Host | Foreign::Unmapped => nothing(Leeway::LiveBuffers),
        })
    }
}
