//! Host call stacks: raw when taken, which is often, and named when reported, which is rare.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::source::{Place, brief, demangle, is_system_header};

pub const MAX_FRAMES: usize = 20;

/// Return addresses, innermost first, padded with zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    pub addresses: [u64; MAX_FRAMES],
}

/// A driver call, and where the program made it.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub call: &'static str,
    pub stack: Stack,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    /// As the linker knows it, or empty.
    pub symbol: String,
    pub place: Option<Place>,
    /// The program or library.
    pub object: String,
}

/// Turns addresses into frames, inlined ones included.
pub type Symbolize<'s> = &'s dyn Fn(&Stack) -> Vec<Frame>;

impl Frame {
    fn is_cuda_plumbing(&self) -> bool {
        let in_runtime = ["cuda", "__cuda", "libcudart"].iter().any(|prefix| self.symbol.starts_with(prefix))
            && self.place.is_none();
        in_runtime
            || self.symbol.contains("__device_stub_")
            || ["libcuda.so", "libcudart"].iter().any(|library| self.object.starts_with(library))
            || self.place.as_ref().is_some_and(|place| is_system_header(&place.file))
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = if self.symbol.is_empty() { "an unnamed function".into() } else { brief(&demangle(&self.symbol)) };
        match &self.place {
            Some(Place { file, line }) => write!(out, "{name} ({}:{line})", file.rsplit('/').next().unwrap_or(file)),
            None => write!(out, "{name} ({})", self.object),
        }
    }
}

/// The program's own frames: without the CUDA runtime, a launch's stubs, and what runs before `main`.
pub fn own_frames(mut frames: Vec<Frame>, kernel: Option<&str>) -> Vec<Frame> {
    frames.truncate(frames.iter().position(|frame| frame.symbol == "main").map_or(usize::MAX, |main| main + 1));
    // A launch's stub is called by a host function that bears the kernel's name.
    let base_name = |symbol: &str| brief(&demangle(symbol)).rsplit(':').next().map(str::to_owned);
    let is_kernel = |frame: &Frame| kernel.is_some_and(|kernel| base_name(kernel) == base_name(&frame.symbol));
    let is_known = |frame: &Frame| frame.place.is_some() || !frame.symbol.is_empty();
    let first = frames.iter().position(|frame| is_known(frame) && !frame.is_cuda_plumbing() && !is_kernel(frame));
    frames.split_off(first.unwrap_or(frames.len().saturating_sub(1)))
}

/// "f (a.cu:3), called from main (a.cu:9)"
pub fn describe(frames: &[Frame]) -> String {
    const SHOWN: usize = 3;
    let shown: Vec<_> =
        frames.iter().filter(|frame| !frame.is_cuda_plumbing()).take(SHOWN).map(Frame::to_string).collect();
    if shown.is_empty() { "an unknown place".into() } else { shown.join(", called from ") }
}
