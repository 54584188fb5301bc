//! The layouts that the host shares with rewritten kernels and `kernels/runtime.ptx`.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Acquire, Ordering::Release};

/// A rewritten module's constants: the fields of [`Constants`], and then the address of each shared variable.
pub const CONSTANTS: &str = "__cuguard_constants";
/// A rewritten module's count of bad accesses at each site.
pub const HITS: &str = "__cuguard_hits";

pub struct Constants {
    /// Of [`LOG_WORDS`] of mapped host memory.
    pub log: u64,
    /// Of [`STATE_BYTES`] of zeroed device memory.
    pub state: u64,
    /// Copied into each record.
    pub module: u64,
}

impl Constants {
    pub const WORDS: usize = 3;

    pub fn encode(&self, variables: &[u64]) -> Vec<u64> {
        [&[self.log, self.state, self.module], variables].concat()
    }
}

/// What an access outside its bounds may still reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Leeway {
    /// Nothing: the pointer is its buffer's start.
    None = 0,
    /// Any live buffer, since the pointer may be biased.
    LiveBuffers = 1,
    /// Also memory that cuguard does not track, once a probe shows that it is mapped.
    Untracked = 2,
    /// The bounds are still to be found: a device function's caller had none to pass, or they are borrowed.
    Unresolved = 3,
    /// Nothing, and the bounds are a block of the device heap.
    HeapBlock = 4,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bounds {
    pub range: Range<u64>,
    pub leeway: Leeway,
}

/// The parameter added to a kernel: the launch's number, the table's handle, three words for each pointer, and gates.
pub const ARGUMENT_HEADER_WORDS: usize = 2;
pub const WORDS_PER_POINTER: usize = 3;

impl Bounds {
    pub fn encode(&self) -> [u64; WORDS_PER_POINTER] {
        [self.range.start, self.range.end, self.leeway as u64]
    }
}

/// Bits of a check's flags above its [`Leeway`].
pub const MAY_STRADDLE: u32 = 1 << 3;
/// Only the low halves of the address and the bounds are given.
pub const NARROW: u32 = 1 << 4;
pub const ALIGN_SHIFT: u32 = 8;

/// One bad access, as the device writes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Fault {
    /// Nonzero once the record is complete; earlier accesses have lower tickets.
    pub ticket: u64,
    pub module: u64,
    pub address: u64,
    pub low: u64,
    pub high: u64,
    /// The low half of the launch's number.
    pub launch: u32,
    /// One more than the index of the innermost call that stands in the user's source, or zero.
    pub caller: u32,
    pub site: u32,
    pub size: u32,
    pub flags: u32,
    /// The slow path adds this to the address. If checks did, ptxas would move that out of loops, and keep a register
    /// for each.
    pub offset: i32,
    pub thread: [u32; 3],
    pub block: [u32; 3],
}

impl Fault {
    pub fn is_heap_block(&self) -> bool {
        self.flags & 7 == Leeway::HeapBlock as u32
    }
}

/// Holds the address of the kernel's one [`Query`], in every function.
pub(super) const QUERY: &str = "%cg_query";

/// What a check hands to the slow path, in local memory.
#[repr(C)]
pub(super) struct Query {
    pub fault: Fault,
    pub table: u64,
    pub padding: u32,
    pub leeway: u32,
    /// Where a search leaves the bounds and the leeway.
    pub found: [u64; 3],
}

const MAX_FAULTS: usize = 1024;
const PROBE_SLOTS: usize = 64;
const FAULT_WORDS: usize = size_of::<Fault>() / 8;
/// The log starts with the ticket of a recent record, so that one read tells whether anything changed.
const PROBES_WORD: usize = 2;
const FAULTS_WORD: usize = PROBES_WORD + PROBE_SLOTS * FAULT_WORDS;
pub const LOG_WORDS: usize = FAULTS_WORD + MAX_FAULTS * FAULT_WORDS;

fn records(words: &[AtomicU64]) -> impl Iterator<Item = Fault> {
    let read = |record: &[AtomicU64; FAULT_WORDS]| bytemuck::cast(record.each_ref().map(|word| word.load(Acquire)));
    words.as_chunks().0.iter().map(read).filter(|fault: &Fault| fault.ticket != 0)
}

/// The first bad access of each site.
pub fn faults(log: &[AtomicU64]) -> impl Iterator<Item = Fault> {
    records(&log[FAULTS_WORD..LOG_WORDS])
}

/// As [`faults`], and leaves the log empty.
pub fn take_faults(log: &[AtomicU64]) -> Vec<Fault> {
    let taken = faults(log).collect();
    log[FAULTS_WORD..LOG_WORDS].iter().step_by(FAULT_WORDS).for_each(|ticket| ticket.store(0, Release));
    taken
}

/// Accesses to untracked memory, from just before their probe until it returns. One that remains killed the context.
pub fn probes(log: &[AtomicU64]) -> impl Iterator<Item = Fault> {
    records(&log[PROBES_WORD..FAULTS_WORD])
}

const PAGE_SLOTS: usize = 4096;
const HEAP_SLOTS: usize = 65536;
/// The state starts with the count of bad accesses, and then that of the log's records.
pub const RECORD_COUNT_AT: u64 = 8;
const PAGES_AT: usize = 16;
const HEAP_AT: usize = PAGES_AT + PAGE_SLOTS * 8;
/// Two counters, the pages that probes found mapped, and the device heap's blocks.
pub const STATE_BYTES: usize = HEAP_AT + HEAP_SLOTS * 16;

/// A buffer in the device's table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableEntry {
    /// Empty once it is freed.
    pub live: Range<u64>,
    /// The end of its red zone.
    pub limit: u64,
}

pub const HASH_FACTOR: u32 = 0x9E37_79B1;
const SLOTS_PER_ENTRY: usize = 4;
/// In an empty slot: no pointer to a buffer's start is odd.
pub const VACANT: u64 = 1;
/// How far past its own slot a start may be put. The hash has this many more slots, and the last stays vacant.
const MAX_PROBES: usize = 8;
pub const TABLE_HEADER_BYTES: usize = 32;
/// After the header, kernels keep the bounds that their searches found for pointers into the middle of a buffer.
pub const HINT_SLOTS: usize = 128;
pub const HASH_AT: usize = TABLE_HEADER_BYTES + 16 * HINT_SLOTS;

/// The buffers as the device searches them: a header, hints, a hash of live buffers by their start, and all in order.
pub struct Table {
    pub words: Vec<u64>,
    hash_bits: u32,
}

impl Table {
    /// `entries` must be sorted. No address below `floor` is valid unless it is in one of them.
    pub fn new(entries: &[TableEntry], floor: u64, trusts_heap: bool) -> Self {
        let count = entries.len() + 2;
        let hash_bits = (count * SLOTS_PER_ENTRY).next_power_of_two().trailing_zeros();
        let entries_at = HASH_AT + (16 << hash_bits) + 16 * MAX_PROBES;
        let mut words = vec![(count - 1) as u64 | (entries_at as u64) << 32, floor, trusts_heap.into(), 0];
        words.resize(entries_at / 8, VACANT);
        let ends_before = std::iter::once(0).chain(entries.iter().map(|entry| entry.live.end));
        // With no red zone before it, a buffer's start is also its neighbour's end, which only the search allows for.
        for (TableEntry { live, .. }, _) in
            entries.iter().zip(ends_before).filter(|(entry, end)| !entry.live.is_empty() && entry.live.start != *end)
        {
            let slot = ((live.start >> 8) as u32).wrapping_mul(HASH_FACTOR) >> (32 - hash_bits);
            let slots = words[HASH_AT / 8..].as_chunks_mut().0[slot as usize..].iter_mut();
            slots
                .take(MAX_PROBES)
                .filter(|slot| slot[0] == VACANT)
                .take(1)
                .for_each(|slot| *slot = [live.start, live.end]);
        }
        // An empty entry at each end spares the search its edge cases.
        words.extend([0; 3]);
        words.extend(entries.iter().flat_map(|entry| [entry.live.start, entry.live.end, entry.limit]));
        words.extend([u64::MAX; 3]);
        Self { words, hash_bits }
    }

    /// The most bytes that a table with this hash can take.
    pub fn capacity(&self) -> usize {
        HASH_AT + 16 * MAX_PROBES + ((16 + 24 / SLOTS_PER_ENTRY) << self.hash_bits)
    }

    /// What kernels get for a copy at `address`, whose low bits are free to hold the hash's shift.
    pub fn handle(&self, address: u64) -> u64 {
        address | u64::from(32 - self.hash_bits)
    }
}

/// Shared memory that the system keeps before a block's own, and that `%total_smem_size` leaves out.
pub fn reserved_shared_bytes(architecture: u32) -> usize {
    if architecture >= 80 { 1024 } else { 0 }
}

/// The device functions that checks call, with this file's numbers filled in.
pub(super) fn runtime(source: &str, architecture: u32) -> String {
    let numbers = [
        ("@ADDRESS", offset_of!(Query, fault.address)),
        ("@LOW", offset_of!(Query, fault.low)),
        ("@SITE", offset_of!(Query, fault.site)),
        ("@SIZE", offset_of!(Query, fault.size)),
        ("@FLAGS", offset_of!(Query, fault.flags)),
        ("@THREAD", offset_of!(Query, fault.thread)),
        ("@OFFSET", offset_of!(Query, fault.offset)),
        ("@LEEWAY", offset_of!(Query, leeway)),
        ("@NARROW", NARROW as usize),
        ("@TABLE", offset_of!(Query, table)),
        ("@FOUND_LOW", offset_of!(Query, found)),
        ("@FOUND_HIGH", offset_of!(Query, found) + 8),
        ("@FOUND_LEEWAY", offset_of!(Query, found) + 16),
        ("@FAULT_BYTES", size_of::<Fault>()),
        ("@FAULTS_AT", 8 * FAULTS_WORD),
        ("@PROBES_AT", 8 * PROBES_WORD),
        ("@MAX_FAULTS", MAX_FAULTS),
        ("@PROBE_MASK", PROBE_SLOTS - 1),
        ("@PAGES_AT", PAGES_AT),
        ("@PAGE_MASK", PAGE_SLOTS - 1),
        ("@HEAP_AT", HEAP_AT),
        ("@HEAP_MASK", HEAP_SLOTS - 1),
        ("@MAY_STRADDLE", MAY_STRADDLE as usize),
        ("@ALIGN_SHIFT", ALIGN_SHIFT as usize),
        ("@LIVE_BUFFERS", Leeway::LiveBuffers as usize),
        ("@UNTRACKED", Leeway::Untracked as usize),
        ("@HEAP_BLOCK", Leeway::HeapBlock as usize),
        ("@RESERVED_SHARED", reserved_shared_bytes(architecture)),
    ];
    numbers.into_iter().fold(source.into(), |text, (name, number)| text.replace(name, &number.to_string()))
}
