//! Finds a stream-ordered buffer that is freed on one stream while a launch on another still uses it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::driver;
use super::ffi::Handle;
use super::history::{Record, Words};
use super::session::Session;
use crate::kernel::Kernel;
use crate::launch::Plan;
use crate::memory::{Buffer, Kind};

/// The latest use of a buffer on one stream.
struct Use {
    record: Record,
    kernel: Arc<Kernel>,
    site: usize,
}

/// Launches that use stream-ordered buffers on a stream that may not be the one to free them.
#[derive(Default)]
pub struct PoolUses {
    has_pools: AtomicBool,
    /// The program has freed on another stream than it allocated on, so no stream is safe.
    crosses_streams: AtomicBool,
    by_buffer: Mutex<FxHashMap<u64, Vec<Use>>>,
}

impl PoolUses {
    pub fn begin(&self) {
        self.has_pools.store(true, Relaxed);
    }

    pub fn has_pools(&self) -> bool {
        self.has_pools.load(Relaxed)
    }

    /// The start of each such buffer that a launch uses, with a site that does.
    pub fn borrowed(
        &self,
        session: &Session,
        stream: Handle,
        pointers: &Words,
        plan: &Plan,
    ) -> SmallVec<[(u64, usize); 4]> {
        if !self.has_pools() {
            return SmallVec::new();
        }
        let memory = session.buffers.read();
        let is_borrowed = |buffer: &Buffer| {
            buffer.kind == Kind::StreamOrdered && (buffer.stream != stream || self.crosses_streams.load(Relaxed))
        };
        let buffer_of =
            |pointer| memory.find(pointer).filter(|entry| entry.freed.is_none() && is_borrowed(&entry.buffer));
        pointers
            .iter()
            .zip(&plan.verdict.used_at)
            .filter_map(|(&(_, pointer), &site)| Some((buffer_of(pointer)?.buffer.start, site?)))
            .collect()
    }

    pub fn note(&self, borrowed: &[(u64, usize)], record: &Record, kernel: &Arc<Kernel>) {
        for &(start, site) in borrowed {
            let mut by_buffer = self.by_buffer.lock();
            let uses = by_buffer.entry(start).or_default();
            uses.retain(|earlier| earlier.record.lane_address() != record.lane_address());
            uses.push(Use { record: record.clone(), kernel: Arc::clone(kernel), site });
        }
    }

    /// Looks, when the free's stream gets there, whether each use is over. However the program ordered them, it is.
    pub fn freed(&self, session: &'static Session, start: u64, stream: Handle) {
        let Some(entry) =
            session.buffers.read().find(start).cloned().filter(|entry| entry.buffer.kind == Kind::StreamOrdered)
        else {
            return;
        };
        self.crosses_streams.fetch_or(entry.buffer.stream != stream, Relaxed);
        let is_running =
            |record: &Record| record.lane.is_some_and(|lane| lane.is_busy() && lane.finished() < record.number);
        let uses = self.by_buffer.lock().remove(&start).unwrap_or_default();
        for Use { record, kernel, site } in uses
            .into_iter()
            .filter(|each| is_running(&each.record) && each.record.lane.is_some_and(|lane| lane.stream != stream))
        {
            let entry = entry.clone();
            _ = driver::call_in_order(stream, move || {
                if is_running(&record) {
                    session.faults.defer(Box::new(move |narrator| {
                        narrator.freed_while_in_use(&entry, &record.launch(), kernel.place(site, 0))
                    }));
                }
            });
        }
    }
}
