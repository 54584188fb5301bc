//! Findings about the program's calls.

use super::{Extent, Finding, Kind, Launch, Narrator, Severity, bytes};
use crate::launch::Violation;
use crate::memory::Misuse;
use crate::stack::Event;

impl Narrator<'_> {
    pub fn invalid_launch(&self, launch: &Launch, Violation { problem, help }: Violation) -> Finding {
        self.launched(Finding::error(Kind::InvalidLaunch, problem), launch).note("help", help)
    }

    /// `verb` is what the call does to the bytes: "reads" or "writes".
    pub fn bad_copy(&self, event: &Event, verb: &str, address: u64, size: u64, misuse: Option<&Misuse>) -> Finding {
        let does = format!("{} {verb} {}", event.call, bytes(size));
        let at_call = |kind, message| self.called_from(Finding::error(kind, message), &event.stack);
        let (kind, noun, entry) = match misuse {
            Some(Misuse::Outside(entry)) => (Kind::InvalidCopy, "buffer", entry),
            Some(Misuse::Freed(entry)) => (Kind::UseAfterFree, "buffer that was freed", entry),
            Some(Misuse::Null) => {
                return self.null_cause(at_call(Kind::NullPointer, format!("{does} through a null pointer")));
            }
            None => {
                let help =
                    "check the direction of the copy, and that each pointer and pitch is of the kind that it names";
                return at_call(Kind::InvalidCopy, format!("{does} at {address:#x}, which the driver refused"))
                    .note("help", help);
            }
        };
        let extent = Extent::new(address, size, entry.buffer.range());
        Finding {
            extent: Some(extent),
            ..self.buffer(at_call(kind, format!("{does}, {}", extent.describe(noun))), "", entry)
        }
    }

    pub fn bad_free(&self, event: &Event, address: u64, misuse: Option<&Misuse>) -> Finding {
        let at_call = |kind, what: String| {
            self.called_from(Finding::error(kind, format!("{} of {what}", event.call)), &event.stack)
        };
        match misuse {
            Some(Misuse::Freed(entry)) if entry.buffer.start == address => {
                let what = format!("a {}-byte buffer that was already freed", entry.buffer.size);
                self.buffer(at_call(Kind::DoubleFree, what), "", entry)
            }
            Some(Misuse::Outside(entry) | Misuse::Freed(entry)) => {
                let what = format!("a pointer {}", Extent::new(address, 0, entry.buffer.range()).describe("buffer"));
                self.buffer(at_call(Kind::InvalidFree, what), "", entry)
                    .note("help", "free the pointer that the allocation returned")
            }
            _ => match self.memory.find_held(address) {
                Some(entry) => {
                    self.buffer(at_call(Kind::InvalidFree, "memory that another call must free".into()), "", entry)
                }
                None => at_call(Kind::InvalidFree, format!("{address:#x}, which no CUDA allocation returned")),
            },
        }
    }

    pub fn failed_call(&self, event: &Event, error: &str, severity: Severity) -> Finding {
        let finding = Finding::error(Kind::FailedCall, format!("{} failed with {error}", event.call));
        Finding { severity, ..self.called_from(finding, &event.stack) }
    }

    /// Buffers that one place allocated and nothing freed.
    pub fn leak(&self, allocated: &Event, count: u64, total: u64) -> Finding {
        let message = format!(
            "{} in {} from {} never freed",
            bytes(total),
            super::counted(count, "buffer", "buffers"),
            allocated.call
        );
        self.called_from(Finding::error(Kind::Leak, message), &allocated.stack)
    }
}
