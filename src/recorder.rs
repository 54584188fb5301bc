//! The flight recorder's layout: the latest driver calls of each thread, in words that may be backed by a file.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// Threads beyond this many share rings.
const RINGS: usize = 64;
const CALLS_PER_RING: usize = 16;
const NAME_WORDS: usize = 4;
pub const ARGUMENTS: usize = 9;
/// The time, the thread and the count of arguments, the result, the name and the arguments.
const CALL_WORDS: usize = 3 + NAME_WORDS + ARGUMENTS;
pub const WORDS: usize = RINGS * CALLS_PER_RING * CALL_WORDS;
const UNFINISHED: u64 = u64::MAX;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedCall {
    /// Counted from 1 in the order of their first calls.
    pub thread: u32,
    pub call: String,
    pub arguments: Vec<String>,
    /// The driver's code; absent if the call had not returned.
    pub result: Option<u32>,
}

/// The start of a function's name, as it is recorded.
pub struct Name([u64; NAME_WORDS]);

impl Name {
    pub fn of(name: &str) -> Self {
        let bytes: [u8; 8 * NAME_WORDS] = std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0));
        Self(bytemuck::cast(bytes))
    }
}

/// Where a call's result goes.
pub struct Slot<'w>(&'w AtomicU64);

impl Slot<'_> {
    pub fn finish(self, code: i32) {
        self.0.store(code.cast_unsigned().into(), Relaxed);
    }
}

/// Records the `nth` call of a thread. `time` only has to grow, and never be zero.
#[inline(always)]
pub fn begin<'w>(
    words: &'w [AtomicU64],
    thread: u32,
    nth: usize,
    time: u64,
    name: &Name,
    arguments: &[u64],
) -> Slot<'w> {
    let slot = &words[(thread as usize % RINGS * CALLS_PER_RING + nth % CALLS_PER_RING) * CALL_WORDS..][..CALL_WORDS];
    let head = [time, u64::from(thread) << 32 | arguments.len().min(ARGUMENTS) as u64, UNFINISHED];
    let store =
        |at: usize, values: &[u64]| slot[at..].iter().zip(values).for_each(|(word, &value)| word.store(value, Relaxed));
    store(0, &head);
    store(head.len(), &name.0);
    store(head.len() + NAME_WORDS, arguments);
    Slot(&slot[2])
}

pub fn used(words: &[u64]) -> impl Iterator<Item = &[u64; CALL_WORDS]> {
    words.as_chunks().0.iter().filter(|slot| slot[0] != 0)
}

/// The last `count` calls of all threads together, oldest first.
pub fn latest(words: &[u64], count: usize) -> Vec<RecordedCall> {
    let mut slots: Vec<_> = used(words).collect();
    slots.sort_by_key(|slot| slot[0]);
    let decode = |[_, origin, result, rest @ ..]: &[u64; CALL_WORDS]| {
        let name: Vec<_> = rest[..NAME_WORDS]
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .take_while(|byte| !b"_\0".contains(byte))
            .collect();
        let show = |&value: &u64| if value < 1 << 32 { value.to_string() } else { format!("{value:#x}") };
        RecordedCall {
            thread: (origin >> 32) as u32,
            call: String::from_utf8_lossy(&name).into(),
            arguments: rest[NAME_WORDS..].iter().take(*origin as u32 as usize).map(show).collect(),
            result: u32::try_from(*result).ok(),
        }
    };
    slots[slots.len().saturating_sub(count)..].iter().copied().map(decode).collect()
}

impl std::fmt::Display for RecordedCall {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let result = self.result.map_or("had not returned".into(), |code| format!("= {code}"));
        write!(out, "thread {}: {}({}) {result}", self.thread, self.call, self.arguments.join(", "))
    }
}
