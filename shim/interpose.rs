//! Gives each driver function that a program finds at run time its wrapper.

use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::api::{self, Hook};
use super::dispatch::{self, Call, Function, Role};
use super::ffi::{Ptr, Status};
use super::os;
use super::session::Session;

/// A function of the real driver, looked up on first use.
pub struct RealSymbol {
    /// With its terminating zero.
    name: &'static str,
    address: AtomicUsize,
}

impl RealSymbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    pub fn name(&self) -> &'static CStr {
        CStr::from_bytes_with_nul(self.name.as_bytes()).unwrap_or_default()
    }

    #[inline]
    pub fn address(&self) -> Option<usize> {
        Some(self.address.load(Relaxed)).filter(|&known| known != 0).or_else(|| self.look_up())
    }

    #[cold]
    fn look_up(&self) -> Option<usize> {
        os::driver_symbol(self.name()).inspect(|&found| self.address.store(found, Relaxed))
    }
}

/// Replaces what `cuGetProcAddress` found.
pub fn wrap_found(name: Ptr<u8>, out: Ptr<usize>, status: Status) -> Status {
    if let Some(found) = out.get().filter(|&found| status.is_ok() && found != 0) {
        out.set(wrap(&name.string(), found));
    }
    status
}

/// One name has several versions and stream forms, so the wrapper is chosen by the address that the driver gave.
pub fn wrap(name: &str, real: usize) -> usize {
    static BY_NAME: LazyLock<FxHashMap<&str, Vec<&Hook>>> = LazyLock::new(|| {
        let mut by_name = FxHashMap::<_, Vec<_>>::default();
        api::HOOKS
            .iter()
            .copied()
            .flatten()
            .for_each(|hook| by_name.entry(base_name(hook.name)).or_default().push(hook));
        by_name
    });
    let mut forms = BY_NAME.get(base_name(name)).into_iter().flatten();
    let hook = forms.find(|hook| os::is_driver_symbol(real, hook.real.name()));
    hook.map(|hook| (hook.wrapper)()).or_else(|| observe(name, real)).unwrap_or(real)
}

/// The runtime checks the export tables' integrity, and some functions take floating-point arguments. PyTorch and cuBLAS
/// ask the rest a dozen times for each launch, and their failures say nothing new.
const LEFT_ALONE: &[&str] = &[
    "cuGetExportTable",
    "cuGetError",
    "cuParamSetf",
    "cuTexRef",
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuDevicePrimaryCtxGetState",
    "cuDriverGetVersion",
    "cuKernelGetAttribute",
];

pub fn base_name(name: &str) -> &str {
    &name[..name.bytes().position(|byte| byte == b'_').unwrap_or(name.len())]
}

/// No driver function takes more, and all are integers or pointers. Passing surplus ones does no harm on x86-64.
macro_rules! with_any_arguments {
    ($then:ident!($($before:tt)*)) => { $then! { $($before)* (a b c d e f g h i j k l m n o p) } };
}
pub(super) use with_any_arguments;

/// A function that has no hook.
struct Observed {
    function: Function,
    address: usize,
    callee: OnceLock<usize>,
}

/// Room for each of the driver's functions, twice: on Windows, one can have two addresses.
const ROW: usize = 40;
static OBSERVED: [OnceLock<Observed>; ROW * ROW] = [const { OnceLock::new() }; ROW * ROW];

macro_rules! define_observer {
    (($($argument:ident)*)) => {
        extern "C" fn observer<const HIGH: usize, const LOW: usize>($($argument: usize),*) -> Status {
            observe_slot(HIGH * ROW + LOW, [$($argument),*])
        }

        /// Calls a driver function that has no hook, and sees its result.
        #[inline(never)]
        pub fn forward(call: Call, real: Option<usize>, [$($argument),*]: [usize; 16]) -> Status {
            let Some(real) = real else { return Status::NOT_FOUND };
            // SAFETY: see `with_any_arguments`.
            let real = unsafe { std::mem::transmute::<usize, extern "C" fn($(define_observer!(@word $argument)),*) -> Status>(real) };
            let watch = |session: &Session, call: &Call| (note_unhooked(session, call), real($($argument),*)).1;
            dispatch::run(call, &[], watch, || real($($argument),*))
        }
    };
    (@word $argument:ident) => { usize };
}
with_any_arguments!(define_observer!());

fn note_unhooked(session: &Session, call: &Call) {
    if matches!(call.role(), Role::Launch | Role::Fill) {
        session.owed_markers.pay();
    }
    if call.role() == Role::Launch {
        session.reporter.gap(None, format!("launches through this form of {} are not checked", call.name()));
    }
}

#[inline(never)]
fn observe_slot(slot: usize, arguments: [usize; 16]) -> Status {
    let Observed { function, address, callee } = OBSERVED[slot].wait();
    forward(Call::new(function), Some(*callee.get_or_init(|| os::past_hook(*address))), arguments)
}

/// A wrapper that only watches the result, so that every call's failure is seen.
pub fn observe(name: &str, real: usize) -> Option<usize> {
    macro_rules! observers {
        ($($index:literal)*) => { observers!(@rows [$($index)*] $($index)*) };
        (@rows $all:tt $($high:literal)*) => { [$(observers!(@row $high $all)),*] };
        (@row $high:literal [$($low:literal)*]) => { [$(observer::<$high, $low> as *const ()),*] };
    }
    const OBSERVERS: [[*const (); ROW]; ROW] = observers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39);
    static SLOTS: LazyLock<Mutex<FxHashMap<usize, usize>>> = LazyLock::new(Mutex::default);
    LEFT_ALONE.iter().all(|prefix| !name.starts_with(prefix)).then_some(())?;
    let mut slots = SLOTS.lock();
    let count = slots.len();
    let slot = *slots.entry(real).or_insert(count);
    OBSERVED.get(slot)?.get_or_init(|| Observed {
        function: Function::new(name.to_owned().leak()),
        address: real,
        callee: OnceLock::new(),
    });
    Some(OBSERVERS[slot / ROW][slot % ROW].expose_provenance())
}
