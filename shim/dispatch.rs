//! What every wrapped call goes through: no panic escapes, and its result and the device's log are looked at.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::ffi::{Handle, Status};
use super::session::Session;
use super::{interpose, os, stacks};
use crate::recorder;
use crate::stack::Event;

pub const LEGACY_STREAM: Handle = 1;
pub const PER_THREAD_STREAM: Handle = 2;

/// What a function's name says about it, worked out once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The runtime asks these around every call, and they would push all else out of the flight recorder.
    Question,
    Launch,
    /// It changes a kernel or the current context, and queues no work.
    Setting,
    /// It queues a fill or a copy within device memory, which the driver has checked and so cannot fault.
    Fill,
    /// After it, the program may expect to see results.
    Wait,
    Other,
}

/// What is the same for each call of one function.
pub struct Function {
    /// With any version and stream suffix.
    symbol: &'static str,
    role: Role,
    is_per_thread: bool,
    recorded: recorder::Name,
}

pub struct Call {
    function: &'static Function,
    /// The hook has said why it failed.
    is_explained: Cell<bool>,
}

/// A call of the function with this name.
macro_rules! call_of {
    ($name:expr) => {{
        use $crate::shim::dispatch::{Call, Function};
        static FUNCTION: std::sync::LazyLock<Function> = std::sync::LazyLock::new(|| Function::new($name));
        Call::new(&FUNCTION)
    }};
}
pub(super) use call_of;

impl Function {
    pub fn new(symbol: &'static str) -> Self {
        let is_per_thread = symbol.ends_with("_ptsz") || symbol.ends_with("_ptds");
        Self { symbol, role: Role::of(symbol), is_per_thread, recorded: recorder::Name::of(symbol) }
    }
}

impl Call {
    pub fn new(function: &'static Function) -> Self {
        Self { function, is_explained: false.into() }
    }

    pub fn role(&self) -> Role {
        self.function.role
    }

    pub fn name(&self) -> &'static str {
        interpose::base_name(self.function.symbol)
    }

    pub fn event(&self) -> Event {
        Event { call: self.name(), stack: stacks::capture() }
    }

    /// The stream that this form of the call means by `stream`.
    pub fn stream(&self, stream: Handle) -> Handle {
        match stream {
            0 if self.function.is_per_thread => PER_THREAD_STREAM,
            0 => LEGACY_STREAM,
            _ => stream,
        }
    }

    pub fn mark_explained(&self) {
        self.is_explained.set(true);
    }
}

/// Runs `hook`. If cuguard is out of order, or fails inside it, `unhooked` gives the result that the program is owed.
#[inline]
pub fn run(
    call: Call,
    arguments: &[u64],
    hook: impl FnOnce(&'static Session, &Call) -> Status,
    unhooked: impl FnOnce() -> Status,
) -> Status {
    let mut result = None;
    let watched = |session: &'static Session| {
        session.guarded(|| {
            let slot = (call.role() != Role::Question).then(|| record(session, &call, arguments));
            // The hooks of launches and fills know better.
            if matches!(call.role(), Role::Wait | Role::Other) {
                session.owed_markers.pay();
            }
            let status = *result.insert(hook(session, &call));
            slot.into_iter().for_each(|slot| slot.finish(status.0));
            session.poll_device();
            if !status.is_ok() && !call.is_explained.get() {
                session.call_failed(&call, status);
            } else if call.role() == Role::Wait && session.zones.is_due() {
                session.scan_zones(false);
            }
        })
    };
    os::unless_nested(|| Session::get().map(watched));
    result.unwrap_or_else(unhooked)
}

#[inline(always)]
fn record(session: &Session, call: &Call, arguments: &[u64]) -> recorder::Slot<'static> {
    static THREADS: AtomicU32 = AtomicU32::new(0);
    thread_local! {
        /// This thread's number, and how many calls it has made.
        static POSITION: Cell<(u32, usize)> = const { Cell::new((0, 0)) };
    }
    let (thread, nth) = POSITION.get();
    let thread = if thread == 0 { THREADS.fetch_add(1, Relaxed) + 1 } else { thread };
    POSITION.set((thread, nth + 1));
    recorder::begin(session.reporter.recorder(), thread, nth, os::ticks(), &call.function.recorded, arguments)
}

impl Role {
    fn of(symbol: &str) -> Self {
        let questions = [
            "cuCtxGet",
            "cuDeviceGet",
            "cuStreamGet",
            "cuStreamIs",
            "cuFuncGet",
            "cuKernelGet",
            "cuPointerGet",
            "cuOccupancy",
            "cuTensorMapEncode",
        ];
        if questions.iter().any(|start| symbol.starts_with(start)) {
            Self::Question
        } else if symbol.starts_with("cuLaunch") && !symbol.starts_with("cuLaunchHostFunc") {
            Self::Launch
        } else if ["cuFuncSet", "cuKernelSet", "cuCtxSetCurrent"].iter().any(|start| symbol.starts_with(start)) {
            Self::Setting
        } else if ["cuMemsetD", "cuMemcpyDtoD"].iter().any(|start| symbol.starts_with(start))
            && symbol.contains("Async")
        {
            Self::Fill
        } else if symbol.contains("Synchronize") || (symbol.starts_with("cuMemcpy") && !symbol.contains("Async")) {
            Self::Wait
        } else {
            Self::Other
        }
    }
}
