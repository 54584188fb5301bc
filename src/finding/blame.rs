//! Findings about launches that were only watched: a dead context, a timeout, a damaged red zone.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use super::{Extent, Finding, Kind, Launch, Narrator, Severity, bytes, counted};
use crate::memory::{Entry, NULL_REACH};
use crate::source::{brief, demangle};
use crate::stack::Event;

const TIMEOUT_CODE: i32 = 702;
const MAX_LISTED: usize = 8;
const SHORTEN: &str = "split the work over several launches or more threads, or use a GPU that drives no display; a debug build runs many times slower";

/// How long the operating system lets a kernel run on a GPU that has a watchdog.
pub struct DisplayLimit {
    pub time: Option<Duration>,
    pub description: String,
}

pub struct Death<'d> {
    /// The call that returned the error.
    pub surfaced: &'d Event,
    pub code: i32,
    pub error: String,
    /// Oldest first.
    pub running: &'d [Launch<'d>],
    /// Launches right after the oldest, which it cannot be told from.
    pub sharing: &'d [Launch<'d>],
    /// Those differ from it at most in their scalar arguments.
    pub are_alike: bool,
    /// Words of the oldest one's arguments, each with its parameter.
    pub arguments: &'d [(u16, u64)],
    pub ran_for: Option<Duration>,
    pub limit: DisplayLimit,
    pub first_failure: Option<(Event, String)>,
}

fn what_happened(code: i32) -> &'static str {
    match code {
        700 => "accessed an illegal address",
        TIMEOUT_CODE => "was killed by the display watchdog",
        710 => "failed a device assertion",
        714 => "overflowed its call stack",
        715 | 718 => "ran an illegal instruction or jumped astray",
        716 => "accessed a misaligned address",
        717 => "used an address in the wrong memory space",
        719 => "trapped, or failed in a way that the driver does not specify",
        _ => "killed the context",
    }
}

fn list(launches: &[Launch]) -> String {
    let named = launches
        .iter()
        .take(MAX_LISTED)
        .map(|launch| format!("{} (launch {})", brief(&demangle(launch.kernel)), launch.number));
    let more = (launches.len() > MAX_LISTED).then(|| format!("{} more", launches.len() - MAX_LISTED));
    named.chain(more).collect::<Vec<_>>().join(", ")
}

impl Narrator<'_> {
    pub fn death(&self, death: &Death) -> Finding {
        let kind = if death.code == TIMEOUT_CODE { Kind::Timeout } else { Kind::DeviceFault };
        let time = death
            .ran_for
            .filter(|_| kind == Kind::Timeout)
            .map(|time| format!(" after about {:.1} s", time.as_secs_f32()));
        let happened = format!("{}{}", what_happened(death.code), time.unwrap_or_default());
        let mut finding = match death.running {
            [] => {
                self.called_from(Finding::error(kind, format!("work on the device {happened}")), &death.surfaced.stack)
            }
            [only] => {
                let doubt = match death.sharing.len() {
                    0 => String::new(),
                    _ if death.are_alike => ", or a repeat of it soon after,".into(),
                    1 => ", or the next,".into(),
                    count => format!(", or one of the next {count},"),
                };
                self.launched(Finding::error(kind, format!("launch {}{doubt} {happened}", only.number)), only)
            }
            [oldest, others @ ..] => {
                let message = format!("one of {} launches that were running {happened}", death.running.len());
                self.launched(Finding::error(kind, message), oldest).note("also running", list(others))
            }
        };
        let (launch, mut described) = (death.running.first().map_or(0, |launch| launch.number), HashSet::new());
        let pointers = death.arguments.iter().filter(|&&pointer| described.insert(pointer));
        for (index, text) in
            pointers.filter_map(|&(index, word)| Some((index, self.pointee(word, launch)?))).take(MAX_LISTED)
        {
            finding = finding.note(&format!("argument {}", index + 1), text);
        }
        for launch in death.sharing.iter().filter(|_| !death.are_alike) {
            finding = finding.note("or", self.launch_and_frames(launch).0);
        }
        finding = finding.note(
            "surfaced",
            format!("as {} from {} at {}", death.error, death.surfaced.call, self.place_of(&death.surfaced.stack)),
        );
        if let Some((failed, error)) = &death.first_failure {
            finding = finding.note(
                "first failure",
                format!("{} failed with {error} at {}", failed.call, self.place_of(&failed.stack)),
            );
        }
        if kind == Kind::Timeout {
            finding = finding.note("limit", &death.limit.description).note("help", SHORTEN);
        }
        finding.note("help", "every later CUDA call fails, even after cudaDeviceReset; only a new process recovers")
    }

    /// What a word of an argument points to, if it looks like a pointer.
    fn pointee(&self, word: u64, launch: u64) -> Option<String> {
        // A pool takes its blocks back while their launches are still queued, so a free says nothing.
        let block = self.memory.blocks.find(word).filter(|block| block.launches < launch);
        match block.map(|block| Entry { freed: None, ..block.entry() }).as_ref().or_else(|| self.memory.find(word)) {
            Some(Entry { buffer, freed, .. }) => {
                let noun = if freed.is_some() { "buffer that was freed" } else { "buffer" };
                Some(format!(
                    "{}, allocated at {}",
                    Extent::new(word, 0, buffer.range()).describe(noun),
                    self.place_of(&buffer.allocated.stack)
                ))
            }
            None if word < NULL_REACH && self.memory.failed_allocation.is_some() => {
                (word == 0).then(|| "zero, perhaps a null pointer".into())
            }
            None => None,
        }
    }

    pub fn overdue(&self, launch: &Launch, limit: Duration) -> Finding {
        let message = format!(
            "launch {} has run for longer than the limit of {}",
            launch.number,
            humantime::format_duration(limit)
        );
        self.launched(Finding::error(Kind::Timeout, message), launch).note("help", SHORTEN)
    }

    pub fn near_display_limit(&self, launch: &Launch, elapsed: Duration, limit: &DisplayLimit) -> Finding {
        let (number, seconds) = (launch.number, elapsed.as_secs_f32());
        let message = format!("launch {number} has run for {seconds:.1} s on a GPU whose watchdog may soon kill it");
        let finding = self.launched(Finding::error(Kind::Timeout, message), launch);
        Finding { severity: Severity::Warning, ..finding }.note("limit", &limit.description).note("help", SHORTEN)
    }

    /// `suspects` are the watched launches that were given the buffer since its red zone was last seen whole.
    pub fn damaged_zone(&self, entry: &Entry, damage: Range<u64>, suspects: &[Launch]) -> Finding {
        let extent = Extent::new(damage.start, damage.end - damage.start, entry.buffer.range());
        let mut finding = Finding::error(
            Kind::OutOfBounds,
            format!("write of {} in all, {}", bytes(extent.size), extent.describe("buffer")),
        );
        finding.extent = Some(extent);
        if let [earlier @ .., latest] = suspects {
            finding = self.launched(finding, latest);
            if !earlier.is_empty() {
                finding = finding.note(
                    "or",
                    format!(
                        "{}: {}",
                        counted(earlier.len() as u64, "earlier launch", "earlier launches"),
                        list(earlier)
                    ),
                );
            }
        }
        self.buffer(finding, "", entry).note(
            "help",
            "the kernel has no PTX, so only the damage shows; with PTX the report names the thread and the line",
        )
    }

    pub fn freed_while_in_use(&self, entry: &Entry, launch: &Launch, place: Option<crate::source::Place>) -> Finding {
        let message = format!(
            "a {}-byte buffer was freed on another stream while launch {} was still using it",
            entry.buffer.size, launch.number
        );
        let finding = self.launched(Finding::error(Kind::UseAfterFree, message), launch);
        let finding = if place.is_some() { finding.at(place) } else { finding };
        self.buffer(finding, "", entry).note(
            "help",
            "free it on the kernel's stream, or make the freeing stream wait for an event after the kernel",
        )
    }
}
