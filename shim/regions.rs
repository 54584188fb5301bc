//! Tells quickly which numbers may be pointers into buffers.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::buffers::DEVICE_FLOOR;
use crate::memory::Buffer;

/// The driver reserves addresses in regions of this many bits, which the host's own memory then stays out of.
const REGION_BITS: u32 = 25;
const REGION_WORDS: usize = 256;

/// Where buffers have been, roughly and with no lock.
pub struct Regions {
    /// An allocation has failed, and so a zero may be meant for a buffer.
    pub has_null: AtomicBool,
    /// The lowest and the highest address.
    span: [AtomicU64; 2],
    bits: [AtomicU64; REGION_WORDS],
}

impl Default for Regions {
    fn default() -> Self {
        Self {
            has_null: false.into(),
            span: [u64::MAX.into(), 0.into()],
            bits: [const { AtomicU64::new(0) }; REGION_WORDS],
        }
    }
}

impl Regions {
    fn bit(&self, region: u64) -> (&AtomicU64, u64) {
        (&self.bits[(region / 64) as usize % REGION_WORDS], 1 << (region % 64))
    }

    pub fn add(&self, buffer: &Buffer) {
        self.span[0].fetch_min(buffer.start.max(DEVICE_FLOOR), Relaxed);
        self.span[1].fetch_max(buffer.limit(), Relaxed);
        let regions = (buffer.start >> REGION_BITS..=buffer.limit() >> REGION_BITS).take(64 * REGION_WORDS);
        regions.map(|region| self.bit(region)).for_each(|(word, bit)| _ = word.fetch_or(bit, Relaxed));
    }

    pub fn span(&self) -> Range<u64> {
        self.span[0].load(Relaxed)..self.span[1].load(Relaxed)
    }

    /// False for most addresses in the span that do not point into a buffer.
    pub fn may_hold(&self, address: u64) -> bool {
        let (word, bit) = self.bit(address >> REGION_BITS);
        word.load(Relaxed) & bit != 0
    }
}
