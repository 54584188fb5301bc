//! Calls that fail: which are routine, which are worth a warning, and which mean that the context is dead.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::dispatch::Call;
use super::driver;
use super::ffi::Status;
use super::session::Session;
use crate::finding::{Severity, counted};
use crate::settings::Level;
use crate::stack::Event;
use crate::tally::Counter;

#[derive(Default)]
pub struct Failures {
    /// The first call that failed in earnest.
    pub first: Mutex<Option<(Event, Status)>>,
    is_dead: AtomicBool,
    /// Everything that fails after the context's death follows from it.
    after_death: AtomicU64,
}

/// Programs ask these questions expecting to be told no.
fn is_routine(name: &str, status: Status) -> bool {
    // Shutting down, no code for this GPU, not found, not ready, and peer access already or not yet on.
    status.asks_for_context()
        || matches!(status.0, 4 | 209 | 500 | 600 | 704 | 705)
        // PyTorch asks for memory that can be shared over a fabric, and does without if that is not permitted or supported.
        || (name == "cuMemCreate" && matches!(status.0, 800 | 801))
        || ["Get", "Query", "Occupancy", "IsCapturing", "ExecUpdate"].iter().any(|question| name.contains(question))
}

impl Session {
    pub fn note_failures_after_death(&self) {
        if let count @ 1.. = self.failures.after_death.load(Relaxed) {
            let calls = counted(count, "more call", "more calls");
            self.reporter.gap(None, format!("{calls} failed after the context had died"));
        }
    }

    pub fn died(&self, call: &Call, status: Status) {
        if !self.failures.is_dead.swap(true, Relaxed) {
            self.explain_death(&call.event(), status);
        }
    }

    #[cold]
    pub fn call_failed(&self, call: &Call, status: Status) {
        if !status.is_sticky() && is_routine(call.name(), status) {
            return;
        }
        if self.failures.is_dead.load(Relaxed) {
            self.failures.after_death.fetch_add(1, Relaxed);
            return;
        }
        if status.is_sticky() {
            return self.died(call, status);
        }
        let event = call.event();
        self.failures.first.lock().get_or_insert((event, status));
        let (counter, severity) = match self.settings.failed_calls {
            Level::Ignore => return,
            Level::Warning => (Counter::Warnings, Severity::Warning),
            Level::Error => (Counter::Errors, Severity::Error),
        };
        let word = || self.narrate(|narrator| narrator.failed_call(&event, &driver::error_name(status), severity));
        self.reporter.report(counter, (event.call, status), word);
    }
}
