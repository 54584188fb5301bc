//! What went wrong, as data. This is also the log's record.

mod access;
mod blame;
mod explain;
mod host;

use serde::{Deserialize, Serialize};

pub use self::access::{BadAccess, Foreign};
pub use self::blame::{Death, DisplayLimit};
use crate::launch::Shape;
use crate::memory::{Entry, Memory};
use crate::source::{Place, demangle};
use crate::stack::{self, Event, Frame, Stack, Symbolize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    OutOfBounds,
    UseAfterFree,
    DoubleFree,
    InvalidFree,
    NullPointer,
    HostPointer,
    WildPointer,
    Misaligned,
    InvalidLaunch,
    InvalidCopy,
    FailedCall,
    DeviceFault,
    Timeout,
    Leak,
}

impl std::fmt::Display for Severity {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(out)
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub severity: Severity,
    pub message: String,
    /// Demangled.
    pub kernel: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    #[serde(default)]
    pub notes: Vec<Note>,
    /// The program's own frames at the call or launch, innermost first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stack: Vec<Frame>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extent: Option<Extent>,
    /// The process's latest driver calls, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<crate::recorder::RecordedCall>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    pub label: String,
    pub text: String,
}

/// The bytes touched, against the buffer that they were meant for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// From the buffer's start.
    pub offset: i64,
    pub size: u64,
    pub buffer_size: u64,
}

/// One launch, as reports name it.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'l> {
    /// Mangled.
    pub kernel: &'l str,
    /// Counted from 1 over the whole process.
    pub number: u64,
    pub shape: Shape,
    pub stack: &'l Stack,
    /// Its position among a graph's kernel nodes, counted from 1.
    pub node: Option<usize>,
}

/// Words findings, with what it takes to name their places.
#[derive(Clone, Copy)]
pub struct Narrator<'n> {
    pub memory: &'n Memory,
    pub symbolize: Symbolize<'n>,
}

impl Finding {
    pub fn error(kind: Kind, message: String) -> Self {
        let (notes, stack, calls) = (Vec::new(), Vec::new(), Vec::new());
        Self {
            kind,
            severity: Severity::Error,
            message,
            kernel: None,
            file: None,
            line: None,
            notes,
            stack,
            extent: None,
            calls,
        }
    }

    pub fn note(mut self, label: &str, text: impl Into<String>) -> Self {
        self.notes.push(Note { label: label.into(), text: text.into() });
        self
    }

    pub fn at(mut self, place: Option<Place>) -> Self {
        (self.file, self.line) = place.map(|Place { file, line }| (file, line)).unzip();
        self
    }

    fn with_frames(self, stack: Vec<Frame>) -> Self {
        let place = stack.first().and_then(|frame| frame.place.clone());
        Self { stack, ..self }.at(place)
    }
}

impl Extent {
    fn new(address: u64, size: u64, buffer: std::ops::Range<u64>) -> Self {
        Self {
            offset: address.wrapping_sub(buffer.start).cast_signed(),
            size,
            buffer_size: buffer.end.saturating_sub(buffer.start),
        }
    }

    /// "0 bytes past the end of a 4000-byte buffer"
    fn describe(&self, noun: &str) -> String {
        let (past, whole) =
            (i128::from(self.offset) - i128::from(self.buffer_size), format!("a {}-byte {noun}", self.buffer_size));
        match past + i128::from(self.size) {
            _ if self.offset < 0 => format!("{} before the start of {whole}", bytes(self.offset.unsigned_abs())),
            _ if past >= 0 => format!("{} past the end of {whole}", bytes(past as u64)),
            beyond @ 1.. => format!("reaching {} past the end of {whole}", bytes(beyond as u64)),
            _ => format!("{} into {whole}", bytes(self.offset as u64)),
        }
    }
}

pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

fn bytes(count: u64) -> String {
    counted(count, "byte", "bytes")
}

impl Narrator<'_> {
    fn place_of(&self, stack: &Stack) -> String {
        stack::describe(&stack::own_frames((self.symbolize)(stack), None))
    }

    fn by(&self, Event { call, stack }: &Event) -> String {
        if *stack == Stack::default() { format!("by {call}") } else { format!("by {call} at {}", self.place_of(stack)) }
    }

    /// Places the finding at the program's call.
    pub fn called_from(&self, finding: Finding, stack: &Stack) -> Finding {
        let frames = stack::own_frames((self.symbolize)(stack), None);
        finding.note("called from", stack::describe(&frames)).with_frames(frames)
    }

    /// Places the finding at the launch, and names the kernel.
    pub fn launched(&self, finding: Finding, launch: &Launch) -> Finding {
        let (text, frames) = self.launch_and_frames(launch);
        Finding { kernel: Some(demangle(launch.kernel)), ..finding }.note("kernel", text).with_frames(frames)
    }

    fn launch_and_frames(&self, launch: &Launch) -> (String, Vec<Frame>) {
        let (name, frames) =
            (demangle(launch.kernel), stack::own_frames((self.symbolize)(launch.stack), Some(launch.kernel)));
        let node = launch.node.map(|node| format!(" (kernel node {node} of a graph)")).unwrap_or_default();
        let caller =
            if frames.is_empty() { String::new() } else { format!(", called from {}", stack::describe(&frames)) };
        (format!("{name}, launch {}{node}, {}{caller}", launch.number, launch.shape), frames)
    }

    /// Tells a buffer's story; `role` says how the call or kernel came by it.
    pub fn buffer(&self, finding: Finding, role: &str, Entry { buffer, freed, .. }: &Entry) -> Finding {
        let verb = if matches!(buffer.kind, crate::memory::Kind::Variable(_)) {
            "a device variable, first looked up"
        } else {
            "allocated"
        };
        let mut finding = finding.note("buffer", format!("{role}{verb} {}", self.by(&buffer.allocated)));
        if let Some(freed) = freed {
            finding = finding.note("freed", self.by(freed));
        }
        finding
    }

    /// Traces a null pointer to the allocation that failed, if one did.
    fn null_cause(&self, finding: Finding) -> Finding {
        match &self.memory.failed_allocation {
            Some((failed, size)) => finding
                .note(
                    "cause",
                    format!("{} of {} failed earlier, at {}", failed.call, bytes(*size), self.place_of(&failed.stack)),
                )
                .note("help", "check the result of each allocation"),
            None => finding.note(
                "help",
                "no allocation on the host failed; the pointer was never set, or a device malloc returned null",
            ),
        }
    }
}
