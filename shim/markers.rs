//! Progress markers: after a launch, the device writes its number into host memory, which outlives the context.
//!
//! One costs a quarter of a launch. In a long run of launches that a report could not tell apart, several share one. The
//! last of them is owed its marker until the program does anything else.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::context::Context;
use super::device::Lane;
use super::driver;

/// After this many launches that are alike, each marker serves `SHARE` of them.
const SHORTEST_RUN: u64 = 32;
const SHARE: u64 = 8;

/// One stream's.
#[derive(Default)]
pub struct Marker {
    /// The number of the last marked launch that finished, with its address on the device.
    word: Option<(&'static AtomicU64, u64)>,
    /// The number of the last launch that was marked, or is to be.
    latest: AtomicU64,
    /// A hash of all that a report would say about the last watched launch.
    likeness: AtomicU64,
    is_owed: AtomicBool,
    is_listed: AtomicBool,
}

/// The launches of one thread that were alike, up to its latest.
#[derive(Default)]
pub struct Run {
    likeness: u64,
    length: u64,
}

/// The lanes that may be owed a marker.
#[derive(Default)]
pub struct Debts {
    lanes: Mutex<Vec<(&'static Context, &'static Lane)>>,
    exist: AtomicBool,
}

impl Marker {
    pub fn new(word: Option<(&'static AtomicU64, u64)>) -> Self {
        Self { word, ..Self::default() }
    }
}

impl Lane {
    /// Has the device say when launch `number`, just queued, is over.
    pub fn mark(&self, number: u64) {
        let Marker { word, latest, is_owed, .. } = &self.marker;
        is_owed.store(false, Relaxed);
        if word.is_some_and(|(_, address)| driver::write_in_order(self.stream, address, number).is_ok()) {
            latest.store(number, Relaxed);
        }
    }

    pub fn has_marker(&self) -> bool {
        self.marker.word.is_some()
    }

    pub fn finished(&self) -> u64 {
        self.marker.word.map_or(u64::MAX, |(word, _)| word.load(Acquire))
    }

    pub fn is_busy(&self) -> bool {
        self.finished() < self.marker.latest.load(Relaxed)
    }
}

impl Run {
    /// Call before a launch is queued. Says whether a later marker can serve it.
    pub fn extend(&mut self, debts: &Debts, lane: &Lane, likeness: u64) -> bool {
        self.length += 1;
        if self.likeness != likeness || lane.marker.likeness.load(Relaxed) != likeness {
            debts.pay();
            *self = Self { likeness, length: 1 };
            lane.marker.likeness.store(likeness, Relaxed);
        }
        self.length > SHORTEST_RUN && !self.length.is_multiple_of(SHARE)
    }
}

impl Debts {
    /// Instead of marking launch `number`, just queued.
    pub fn owe(&self, context: &'static Context, lane: &'static Lane, number: u64) {
        lane.marker.latest.store(number, Relaxed);
        lane.marker.is_owed.store(true, Release);
        if !lane.marker.is_listed.load(Acquire) {
            let mut lanes = self.lanes.lock();
            lanes.extend((!lane.marker.is_listed.swap(true, Relaxed)).then_some((context, lane)));
            self.exist.store(true, Release);
        }
    }

    /// Call before whatever could queue other work, wait, start a capture or destroy a stream.
    #[inline]
    pub fn pay(&self) {
        if self.exist.load(Acquire) {
            self.pay_each();
        }
    }

    #[cold]
    fn pay_each(&self) {
        let mut lanes = self.lanes.lock();
        for (context, lane) in lanes.extract_if(.., |(_, lane)| lane.is_within_reach()) {
            lane.marker.is_listed.store(false, Release);
            if lane.marker.is_owed.load(Acquire) && !context.has_ended() {
                _ = driver::inside(context.handle, || {
                    lane.mark(lane.marker.latest.load(Relaxed));
                    Ok(())
                });
            }
        }
        self.exist.store(!lanes.is_empty(), Release);
    }
}
