//! Names the launch that killed the context or runs too long, from the markers that follow launches.

use std::time::Instant;

use super::context::Context;
use super::ffi::Status;
use super::history::Record;
use super::session::Session;
use super::{driver, os};
use crate::finding::{Death, DisplayLimit, Finding, Narrator};
use crate::stack::Event;
use crate::tally::Counter;

impl Session {
    /// On each stream, the first marked launch that has not finished; oldest first.
    fn running(&self) -> Vec<Record> {
        let mut running = self.history.select(|record| record.lane.is_some_and(|lane| lane.finished() < record.number));
        let mut lanes = rustc_hash::FxHashSet::default();
        running.retain(|record| lanes.insert(record.lane_address()));
        running
    }

    /// The launches after `first` that no marker tells it from.
    fn sharing_marker_with(&self, first: &Record) -> Vec<Record> {
        let lane = first.lane_address();
        let later = self.history.select(|record| record.number > first.number && record.lane_address() == lane);
        later.into_iter().take_while(|record| record.shares_marker).collect()
    }

    pub fn explain_death(&self, surfaced: &Event, status: Status) {
        if self.report_fatal_probe() {
            return self.stop_unless_told_to_go_on();
        }
        let (running, first_failure) = (self.running(), *self.failures.first.lock());
        let launches: Vec<_> = running.iter().map(Record::launch).collect();
        let sharers = running.first().map(|first| self.sharing_marker_with(first)).unwrap_or_default();
        let sharing: Vec<_> = sharers.iter().map(Record::launch).collect();
        let death = Death {
            surfaced,
            code: status.0,
            error: driver::error_name(status),
            running: &launches,
            sharing: &sharing,
            are_alike: sharers.iter().all(|record| record.likeness() == running[0].likeness()),
            arguments: running.first().map_or(&[], |record| &record.words),
            ran_for: self.faults.running_since.lock().map(|(_, since)| since.elapsed()),
            limit: self.display_limit(),
            first_failure: first_failure.map(|(event, status)| (event, driver::error_name(status))),
        };
        self.error("death", |narrator| narrator.death(&death));
    }

    fn display_limit(&self) -> DisplayLimit {
        os::display_limit(self.contexts.live().iter().all(|context| context.is_tcc))
    }

    /// Whether every launch in the context needs a marker, so that its running time can be told.
    pub fn times_launches(&self, context: &Context) -> bool {
        self.settings.watchdog.is_some() || context.has_watchdog
    }
}

/// Runs on the watching thread.
#[derive(Default)]
pub struct Watchdog {
    /// The latest launch that has been reported.
    reported: u64,
}

impl Watchdog {
    pub fn look(&mut self, session: &Session) {
        let timed = session.contexts.live().into_iter().filter(|context| session.times_launches(context));
        let is_busy =
            timed.filter_map(Context::existing_device).any(|device| device.lanes().iter().any(|lane| lane.is_busy()));
        // A later launch may only be waiting for the oldest, so that alone is timed.
        let oldest = if is_busy { session.running().into_iter().next() } else { None };
        let mut since = session.faults.running_since.lock();
        *since = oldest
            .as_ref()
            .map(|record| since.filter(|since| since.0 == record.number).unwrap_or((record.number, Instant::now())));
        let Some((record, (_, started))) = oldest.filter(|record| record.number != self.reported).zip(*since) else {
            return;
        };
        drop(since);
        let elapsed = started.elapsed();
        let report = |counter, word: &dyn Fn(Narrator) -> Finding| {
            // A launch that has killed its context never finishes either, and the program may not have noticed yet.
            if !session.contexts.has_dead() {
                session.reporter.report(counter, ("slow", record.kernel), || session.narrate(word));
            }
        };
        match session.settings.watchdog {
            Some(limit) if elapsed > limit => {
                report(Counter::Errors, &|narrator| narrator.overdue(&record.launch(), limit))
            }
            None if let limit = session.display_limit()
                && limit.time.is_some_and(|time| elapsed > time / 2) =>
            {
                report(Counter::Warnings, &|narrator| narrator.near_display_limit(&record.launch(), elapsed, &limit))
            }
            _ => return,
        }
        self.reported = record.number;
    }
}
