//! Searches a watched kernel's arguments for pointers.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::buffers::Regions;
use super::driver;
use super::ffi::{Handle, RawArguments};
use super::history::Words;

/// How much of the arguments is searched.
const MAX_WORDS_READ: u64 = 64;

pub struct Search {
    /// Each parameter's start, and last their end.
    offsets: Vec<u64>,
    /// For each parameter: how many of its words are read, and whether it is just one.
    parameters: SmallVec<[(u8, bool); 32]>,
}

impl Search {
    /// Asks the driver, so that it also works with no PTX. Finds nothing before CUDA 12.4.
    #[cold]
    pub fn new(function: Handle) -> Self {
        let parameters: Vec<_> = (0..).map_while(|index| driver::parameter(function, index).ok()).collect();
        let end = parameters.last().map_or(0, |(offset, size)| offset + size);
        let mut left = MAX_WORDS_READ;
        let share = |&(_, size): &(u64, u64)| {
            let count = left.min(size / 8);
            left -= count;
            (count as u8, size == 8)
        };
        Self {
            offsets: parameters.iter().map(|parameter| parameter.0).chain([end]).collect(),
            parameters: parameters.iter().map(share).collect(),
        }
    }

    /// The words among the arguments that may point into a buffer, or be meant to.
    pub fn words(&self, raw: RawArguments, regions: &Regions) -> Words {
        let mut kept = Words::new();
        let Some(arguments) = raw.laid_out(&self.offsets) else { return kept };
        let keeps_null = regions.has_null.load(Relaxed);
        for (index, &(count, is_whole)) in self.parameters.iter().enumerate() {
            for word in arguments.pointer(index).bytes(8 * usize::from(count)).as_chunks().0 {
                let word = u64::from_le_bytes(*word);
                if regions.may_hold(word) || (keeps_null && word == 0 && is_whole) {
                    kept.push((index as u16, word));
                }
            }
        }
        kept
    }
}
