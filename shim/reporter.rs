//! Prints findings, appends them to the log, and keeps the counts and the flight recorder.

use std::fs::{File, OpenOptions};
use std::hash::{BuildHasher, Hash};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::os;
use super::roster::{Listing, Roster};
use crate::filter::Suppression;
use crate::finding::{Finding, Severity};
use crate::report::{Summary, Unchecked, log, text};
use crate::settings::Settings;
use crate::source::demangle;
use crate::tally::{self, COUNTERS, Counter};
use crate::{file_names, recorder};

/// Beyond this many distinct findings or gaps they are only counted, which bounds memory and the log.
const MAX_LISTED: usize = 1000;
const CALLS_LISTED: usize = 16;

pub struct Reporter {
    /// The counters, and then the flight recorder.
    words: &'static [AtomicU64],
    /// `cuguard run` reads the counters, and prints the totals itself.
    pub is_supervised: bool,
    log: Sink,
    /// In place of standard error.
    report_file: Sink,
    suppressions: Vec<Suppression>,
    print_limit: u64,
    printed: AtomicU64,
    /// Whether each site that has been met is suppressed.
    sites: Mutex<FxHashMap<u64, bool>>,
    /// Shared while a finding is reported, so that the process does not end in the middle of another thread's.
    reporting: RwLock<()>,
    /// The text of the errors since the last checkpoint.
    recent_errors: Mutex<String>,
    gaps: Mutex<Vec<Unchecked>>,
    pub roster: Roster,
}

/// A file that is appended to, until that first fails.
struct Sink(Mutex<Option<(PathBuf, File)>>);

impl Sink {
    fn open(path: Option<&Path>) -> Self {
        let open = |path: PathBuf| {
            let opened = OpenOptions::new().create(true).append(true).open(&path);
            let file = opened.inspect_err(|error| say(&format!("cannot open {}: {error}", path.display()))).ok()?;
            Some((path, file))
        };
        Self(Mutex::new(path.map(file_names::expanded).and_then(open)))
    }

    /// Whether it was written.
    fn append(&self, text: &str) -> bool {
        let mut sink = self.0.lock();
        if let Some((path, file)) = &mut *sink
            && let Err(error) = file.write_all(text.as_bytes())
        {
            say(&format!("cannot write to the log {}: {error}", path.display()));
            *sink = None;
        }
        sink.is_some()
    }
}

/// One write, so that lines of different threads and processes stay whole. A closed stderr is no reason to fail.
fn print(text: &str) {
    _ = std::io::stderr().write_all(text.as_bytes());
}

pub fn say(message: &str) {
    print(&format!("cuguard: {}\n", text::inert(message)));
}

fn supervised_words() -> Option<&'static [AtomicU64]> {
    let (mut file, _) = tempfile::NamedTempFile::new_in(std::env::var_os(tally::FOLDER_VARIABLE)?).ok()?.keep().ok()?;
    // Written, not just sized: a store to a page that a full disk cannot back would kill the program.
    file.write_all(&vec![0; 8 * tally::WORDS]).and_then(|()| os::shared_words(tally::WORDS, Some(&file))).ok()
}

impl Reporter {
    pub fn new(settings: &Settings) -> Self {
        let supervised = supervised_words();
        Self {
            words: supervised.unwrap_or_else(|| Vec::from_iter((0..tally::WORDS).map(|_| AtomicU64::new(0))).leak()),
            is_supervised: supervised.is_some(),
            log: Sink::open(settings.log.as_deref()),
            report_file: Sink::open(settings.report_file.as_deref()),
            suppressions: settings.suppress.clone(),
            print_limit: settings.print_limit.unwrap_or(u64::MAX),
            printed: AtomicU64::new(0),
            sites: Mutex::default(),
            reporting: RwLock::default(),
            recent_errors: Mutex::default(),
            gaps: Mutex::default(),
            roster: Roster::default(),
        }
    }

    pub fn recorder(&self) -> &'static [AtomicU64] {
        &self.words[COUNTERS..]
    }

    pub fn count(&self, counter: Counter, more: u64) {
        self.words[counter as usize].fetch_add(more, Relaxed);
    }

    pub fn count_launches(&self, kernel: &Listing, tier: Counter, more: u64) {
        self.count(tier, more);
        kernel.count(tier, more);
    }

    pub fn read(&self, counter: Counter) -> u64 {
        self.words[counter as usize].load(Relaxed)
    }

    pub fn has_met(&self, site: impl Hash) -> bool {
        self.sites.lock().contains_key(&FxBuildHasher.hash_one(site))
    }

    /// `finding` is only worded the first time that its site is met.
    pub fn report(&self, counter: Counter, site: impl Hash, finding: impl FnOnce() -> Finding) {
        let (site, _reporting) = (FxBuildHasher.hash_one(site), self.reporting.read_recursive());
        let mut sites = self.sites.lock();
        let (known, is_full) = (sites.get(&site).copied(), sites.len() >= MAX_LISTED);
        sites.extend((known.is_none() && !is_full).then_some((site, false)));
        drop(sites);
        let is_suppressed = known.unwrap_or_else(|| {
            if is_full {
                self.gap(None, "there were too many findings to list them all".into());
                return false;
            }
            self.publish(site, finding())
        });
        self.count(counter, (!is_suppressed).into());
    }

    /// Whether it is suppressed instead.
    fn publish(&self, site: u64, mut finding: Finding) -> bool {
        if self.suppressions.iter().any(|suppression| suppression.hides(&finding)) {
            self.sites.lock().insert(site, true);
            self.gap(None, "some findings are suppressed".into());
            return true;
        }
        finding.calls =
            recorder::latest(&Vec::from_iter(self.recorder().iter().map(|word| word.load(Relaxed))), CALLS_LISTED);
        self.log.append(&log::finding_line(&finding));
        let plain = text::finding(&finding, false);
        self.recent_errors.lock().push_str(if finding.severity == Severity::Error { &plain } else { "" });
        if self.printed.fetch_add(1, Relaxed) >= self.print_limit {
            self.gap(None, "more findings were not printed, because of the print limit".into());
        } else if !self.report_file.append(&plain) {
            print(&text::finding(&finding, text::wants_colour(&std::io::stderr())));
        }
        false
    }

    /// Forgets which sites have been met, and returns the errors since that was last done.
    pub fn start_afresh(&self) -> String {
        self.sites.lock().clear();
        std::mem::take(&mut self.recent_errors.lock())
    }

    /// Notes for the summary something that is not checked.
    pub fn gap(&self, kernel: Option<&str>, reason: String) {
        let (gap, mut gaps) = (Unchecked { kernel: kernel.map(demangle), reason }, self.gaps.lock());
        if (gaps.len() < MAX_LISTED || gaps.iter().all(|known| known.reason != gap.reason)) && !gaps.contains(&gap) {
            gaps.push(gap);
        }
    }

    pub fn summarise(&self, bad_accesses: u64) {
        // A signal handler may exit in the middle of its own thread's report.
        drop(self.reporting.try_write_for(std::time::Duration::from_secs(10)));
        let mut summary =
            Summary { counts: tally::counts(|counter| self.read(counter)), bad_accesses, ..Summary::default() };
        summary.unchecked = std::mem::take(&mut *self.gaps.lock());
        summary.kernels = self.roster.launches();
        self.log.append(&log::summary_line(&summary));
        let (gaps, counts) = (text::gaps(&summary.unchecked), format!("cuguard: {}\n", summary.counts));
        if !self.report_file.append(&(gaps.clone() + &counts)) {
            print(&if self.is_supervised { gaps } else { gaps + &counts });
        }
    }
}
