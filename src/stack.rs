//! Host call stacks: raw when taken, which is often, and named when reported, which is rare.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::source::{Place, brief, demangle, file_name, is_python_library, is_system_header};

/// What a Python frame has for its object.
pub const PYTHON_OBJECT: &str = "Python";

/// The numbers under which a thread's frames in each language are kept; zero where there are none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    pub native: u64,
    pub python: u64,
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
            || ["libcuda.so", "libcudart", "nvcuda", "cudart64"].iter().any(|library| self.object.starts_with(library))
            || self.place.as_ref().is_some_and(|place| is_system_header(&place.file))
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match &*self.symbol {
            "" => "an unnamed function".into(),
            symbol if self.object == PYTHON_OBJECT => symbol.into(),
            symbol => brief(&demangle(symbol)),
        };
        match &self.place {
            Some(Place { file, line }) => write!(out, "{name} ({}:{line})", file_name(file)),
            None => write!(out, "{name} ({})", self.object),
        }
    }
}

/// The program's own frames: without the CUDA runtime, a launch's stubs, and what runs before `main`.
pub fn own_frames(mut frames: Vec<Frame>, kernel: Option<&str>) -> Vec<Frame> {
    if frames.first().is_some_and(|frame| frame.object == PYTHON_OBJECT) {
        let is_own = |frame: &Frame| frame.place.as_ref().is_some_and(|place| !is_python_library(&place.file));
        return if frames.iter().any(is_own) { frames.into_iter().filter(is_own).collect() } else { frames };
    }
    frames.truncate(frames.iter().position(|frame| brief(&frame.symbol) == "main").map_or(usize::MAX, |main| main + 1));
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
