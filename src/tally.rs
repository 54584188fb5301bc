//! A process's counts, kept in a file so that `cuguard run` can total them even if the process is killed.

use std::path::Path;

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
}

pub fn total(folder: &Path) -> std::io::Result<Total> {
    let mut total = Total::default();
    for file in std::fs::read_dir(folder)? {
        let bytes = std::fs::read(file?.path())?;
        let read = |counter: Counter| bytes.as_chunks().0.get(counter as usize).copied().map_or(0, u64::from_ne_bytes);
        total.processes += 1;
        total.counts += counts(read);
        total.failures += read(Counter::Failures);
    }
    Ok(total)
}
