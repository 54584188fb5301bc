//! Searches a watched kernel's arguments for pointers.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::driver;
use super::ffi::{Handle, RawArguments};
use super::history::Words;
use super::regions::Regions;

/// How much of the arguments is searched. Few kernels have more, and PyTorch's reductions have a kilobyte of strides
/// before their pointers.
const MAX_WORDS_READ: u64 = 512;

pub struct Search {
    /// Each parameter's start, and last their end.
    offsets: Vec<u64>,
    /// The parameters that are searched, each with how many of its words.
    searched: SmallVec<[(u16, u16); 16]>,
}

impl Search {
    /// Asks the driver, so that it also works with no PTX. Finds nothing before CUDA 12.4.
    #[cold]
    pub fn new(function: Handle) -> Self {
        let parameters: Vec<_> = (0..).map_while(|index| driver::parameter(function, index).ok()).collect();
        let (end, mut left) = (parameters.last().map_or(0, |(offset, size)| offset + size), MAX_WORDS_READ);
        let share = |(index, &(_, size)): (u16, &(u64, u64))| {
            let count = left.min(size / 8);
            left -= count;
            (count > 0).then_some((index, count as u16))
        };
        Self {
            offsets: parameters.iter().map(|parameter| parameter.0).chain([end]).collect(),
            searched: (0..).zip(&parameters).filter_map(share).collect(),
        }
    }

    /// The words among the arguments that may point into a buffer, or be meant to.
    pub fn words(&self, raw: RawArguments, regions: &Regions) -> Words {
        let mut kept = Words::new();
        let Some(arguments) = raw.laid_out(&self.offsets) else { return kept };
        let (span, has_null) = (regions.span(), regions.has_null.load(Relaxed));
        let length = span.end.saturating_sub(span.start);
        for &(index, count) in &self.searched {
            let words = arguments.pointer(index.into()).bytes(8 * usize::from(count)).as_chunks().0;
            for word in words.iter().copied().map(u64::from_le_bytes) {
                // Most words are no pointers, and cost one comparison that is not taken.
                if word.wrapping_sub(span.start) < length {
                    std::hint::cold_path();
                    if regions.may_hold(word) {
                        kept.push((index, word));
                    }
                }
            }
            if has_null && words == [[0; 8]] {
                kept.push((index, 0));
            }
        }
        kept
    }
}
