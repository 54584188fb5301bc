//! Prints findings, appends them to the log, and keeps the counts.

use std::fs::{File, OpenOptions};
use std::hash::{BuildHasher, Hash};
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::os;
use crate::finding::Finding;
use crate::report::{Summary, Unchecked, log, text};
use crate::settings::Settings;
use crate::source::demangle;
use crate::tally::{self, COUNTERS, Counter};

/// Beyond this many distinct findings or gaps they are only counted, which bounds memory and the log.
const MAX_LISTED: usize = 1000;

pub struct Reporter {
    counters: &'static [AtomicU64],
    /// `cuguard run` reads the counters, and prints the totals itself.
    is_supervised: bool,
    log: Mutex<Option<(PathBuf, File)>>,
    reported: Mutex<FxHashSet<u64>>,
    gaps: Mutex<Vec<Unchecked>>,
}

/// One write, so that lines of different threads and processes stay whole. A closed stderr is no reason to fail.
fn print(text: &str) {
    _ = std::io::stderr().write_all(text.as_bytes());
}

pub fn say(message: &str) {
    print(&format!("cuguard: {}\n", text::inert(message)));
}

fn supervised_counters() -> Option<&'static [AtomicU64]> {
    let (mut file, _) = tempfile::NamedTempFile::new_in(std::env::var_os(tally::FOLDER_VARIABLE)?).ok()?.keep().ok()?;
    // Written, not just sized: a store to a page that a full disk cannot back would kill the program.
    file.write_all(&[0; 8 * COUNTERS]).and_then(|()| os::shared_words(COUNTERS, Some(&file))).ok()
}

impl Reporter {
    pub fn new(settings: &Settings) -> Self {
        let log = settings.log_for(std::process::id()).and_then(|path| {
            let opened = OpenOptions::new().create(true).append(true).open(&path);
            opened
                .inspect_err(|error| say(&format!("cannot open the log {}: {error}", path.display())))
                .ok()
                .map(|file| (path, file))
        });
        let supervised = supervised_counters();
        Self {
            counters: supervised.unwrap_or_else(|| Box::leak(Box::<[AtomicU64; COUNTERS]>::default())),
            is_supervised: supervised.is_some(),
            log: Mutex::new(log),
            reported: Mutex::default(),
            gaps: Mutex::default(),
        }
    }

    pub fn count(&self, counter: Counter, more: u64) {
        self.counters[counter as usize].fetch_add(more, Relaxed);
    }

    pub fn read(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    /// True once for each site.
    pub fn is_news(&self, site: impl Hash) -> bool {
        let mut reported = self.reported.lock();
        if reported.len() >= MAX_LISTED {
            self.gap(None, "there were too many findings to list them all".into());
        }
        reported.len() < MAX_LISTED && reported.insert(FxBuildHasher.hash_one(site))
    }

    /// `finding` is only worded the first time that its site is met.
    pub fn report(&self, counter: Counter, site: impl Hash, finding: impl FnOnce() -> Finding) {
        self.count(counter, 1);
        if self.is_news(site) {
            let finding = finding();
            self.append(&log::finding_line(std::process::id(), &finding));
            print(&text::finding(&finding, text::wants_colour(&std::io::stderr())));
        }
    }

    /// Notes for the summary something that is not checked.
    pub fn gap(&self, kernel: Option<&str>, reason: String) {
        let (gap, mut gaps) = (Unchecked { kernel: kernel.map(demangle), reason }, self.gaps.lock());
        if (gaps.len() < MAX_LISTED || gaps.iter().all(|known| known.reason != gap.reason)) && !gaps.contains(&gap) {
            gaps.push(gap);
        }
    }

    pub fn summarise(&self, bad_accesses: u64) {
        let unchecked = std::mem::take(&mut *self.gaps.lock());
        let summary = Summary { counts: tally::counts(|counter| self.read(counter)), bad_accesses, unchecked };
        self.append(&log::summary_line(std::process::id(), &summary));
        print(&text::gaps(&summary.unchecked));
        if !self.is_supervised {
            say(&summary.counts.to_string());
        }
    }

    fn append(&self, line: &str) {
        let mut log = self.log.lock();
        if let Some((path, file)) = &mut *log
            && let Err(error) = file.write_all(line.as_bytes())
        {
            say(&format!("cannot write to the log {}: {error}", path.display()));
            *log = None;
        }
    }
}
