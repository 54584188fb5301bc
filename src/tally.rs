//! A process's counts and latest calls, kept in a file so that `cuguard run` can total them even if the process is killed.

use std::path::Path;

use crate::recorder::{self, RecordedCall};
use crate::report::{Counts, Launches};

/// Names the folder where each process keeps its file.
pub const FOLDER_VARIABLE: &str = "CUGUARD_RUN_FOLDER";

/// The position of each 64-bit word in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    Errors,
    Warnings,
    Proved,
    Checked,
    Watched,
    /// Failures of cuguard itself.
    Failures,
}

pub const COUNTERS: usize = Counter::Failures as usize + 1;

/// In the order of their words.
pub const TIERS: [Counter; 3] = [Counter::Proved, Counter::Checked, Counter::Watched];
/// The flight recorder follows the counters.
pub const WORDS: usize = COUNTERS + recorder::WORDS;
const LAST_CALLS: usize = 8;

pub fn counts(read: impl Fn(Counter) -> u64) -> Counts {
    let launches =
        Launches { proved: read(Counter::Proved), checked: read(Counter::Checked), watched: read(Counter::Watched) };
    Counts { errors: read(Counter::Errors), warnings: read(Counter::Warnings), launches }
}

#[derive(Debug, Default)]
pub struct Total {
    /// Those that called the driver.
    pub processes: u64,
    pub counts: Counts,
    pub failures: u64,
    recorded: Vec<u64>,
}

impl Total {
    /// Of all processes together, oldest first.
    pub fn last_calls(&self) -> Vec<RecordedCall> {
        recorder::latest(&self.recorded, LAST_CALLS)
    }
}

pub fn total(folder: &Path) -> std::io::Result<Total> {
    let mut total = Total::default();
    for file in std::fs::read_dir(folder)? {
        let mut words: Vec<_> =
            std::fs::read(file?.path())?.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        words.resize(WORDS, 0);
        total.processes += 1;
        total.counts += counts(|counter| words[counter as usize]);
        total.failures += words[Counter::Failures as usize];
        total.recorded.extend(recorder::used(&words[COUNTERS..]).flatten());
    }
    Ok(total)
}
