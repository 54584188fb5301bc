//! cuguard's own memory and stream in one context, and its share of each of the program's streams.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::context::Context;
use super::dispatch::PER_THREAD_STREAM;
use super::driver::{self, RelaxedCapture};
use super::ffi::{Handle, Status};
use super::markers::Marker;
use super::os;
use super::session::Session;
use crate::instrument::abi::{LOG_WORDS, STATE_BYTES, Table};

/// Streams beyond this many get no progress markers.
const MAX_MARKERS: usize = 4096;

pub struct Device {
    /// The log, the witness, and then the markers. The host owns the pages, so they stay readable when the context dies.
    pub log: &'static [AtomicU64],
    pub log_address: u64,
    pub state_address: u64,
    /// Never waits for the program's work.
    pub stream: Handle,
    /// A table with no buffers, for launches that cannot need one.
    pub empty_table: u64,
    scanner: OnceLock<Option<Handle>>,
    lanes: Mutex<FxHashMap<(Handle, Option<ThreadId>), &'static Lane>>,
}

/// Its address on the device, and what was last put there.
type TableCopy = (u64, Option<Arc<Table>>);

/// One of the program's streams.
pub struct Lane {
    pub stream: Handle,
    /// For a thread's own default stream.
    owner: Option<ThreadId>,
    pub marker: Marker,
    /// By capacity. Stream order gives each launch its own content.
    tables: Mutex<FxHashMap<usize, TableCopy>>,
    /// The handle of the latest, and one more than the buffers' epoch that it was made for.
    latest_table: [AtomicU64; 2],
}

impl Device {
    pub fn new() -> driver::Result<Self> {
        let _relaxed = RelaxedCapture::enter();
        let log = os::shared_words(LOG_WORDS + 1 + MAX_MARKERS, None).map_err(|_| Status::OUT_OF_MEMORY)?;
        let (stream, empty) = (driver::create_stream()?, Table::new(&[], u64::MAX >> 1, false));
        let state_address = driver::allocate(STATE_BYTES.next_multiple_of(256) + empty.capacity())?;
        let table_address = state_address + STATE_BYTES.next_multiple_of(256) as u64;
        driver::fill(state_address, 0, STATE_BYTES, stream)?;
        driver::upload(table_address, &empty.words, stream)?;
        driver::finish_stream(stream)?;
        let (log_address, empty_table) = (driver::map_host_memory(log)?, empty.handle(table_address));
        Ok(Self {
            log,
            log_address,
            state_address,
            stream,
            empty_table,
            scanner: OnceLock::new(),
            lanes: Mutex::default(),
        })
    }

    /// The number of the first launch after which the device saw a damaged red zone, with its address on the device.
    pub fn witness(&self) -> (&AtomicU64, u64) {
        (&self.log[LOG_WORDS], self.log_address + 8 * LOG_WORDS as u64)
    }

    /// The kernel that looks at red zones.
    pub fn scanner(&self) -> Option<Handle> {
        *self.scanner.get_or_init(|| {
            let _relaxed = RelaxedCapture::enter();
            driver::function(driver::load_ptx(include_str!("../kernels/zones.ptx"), true).ok()?, "scan_zones").ok()
        })
    }

    pub fn lane(&self, stream: Handle) -> &'static Lane {
        let mut lanes = self.lanes.lock();
        let word = LOG_WORDS + 1 + lanes.len();
        let owner = (stream == PER_THREAD_STREAM).then(|| std::thread::current().id());
        lanes.entry((stream, owner)).or_insert_with(|| {
            let marker = Marker::new(self.log.get(word).map(|marker| (marker, self.log_address + 8 * word as u64)));
            let (tables, latest_table) = Default::default();
            Box::leak(Box::new(Lane { stream, owner, marker, tables, latest_table }))
        })
    }

    pub fn lanes(&self) -> Vec<&'static Lane> {
        self.lanes.lock().values().copied().collect()
    }
}

impl Lane {
    /// Whether the calling thread can name the stream.
    pub fn is_within_reach(&self) -> bool {
        self.owner.is_none_or(|owner| owner == std::thread::current().id())
    }

    /// The handle of a table that will be up to date for whatever is queued next.
    pub fn table(&self, session: &Session, context: &Context) -> driver::Result<u64> {
        let [handle, made_for] = &self.latest_table;
        if made_for.load(Acquire) == session.buffers.driver_epoch() + 1 {
            return Ok(handle.load(Relaxed));
        }
        let mut copies = self.tables.lock();
        let (epoch, table) = (session.buffers.driver_epoch(), session.buffers.table(context));
        let (address, holds) = copies.entry(table.capacity()).or_default();
        if !holds.as_ref().is_some_and(|held| Arc::ptr_eq(held, &table)) {
            let _relaxed = RelaxedCapture::enter();
            if *address == 0 {
                *address = driver::allocate(table.capacity())?;
            }
            if holds.as_ref().is_none_or(|held| held.words != table.words) {
                driver::upload(*address, &table.words, self.stream)?;
            }
            *holds = Some(Arc::clone(&table));
        }
        handle.store(table.handle(*address), Relaxed);
        made_for.store(epoch + 1, Release);
        Ok(table.handle(*address))
    }
}
