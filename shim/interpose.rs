//! The ways in besides exported symbols: `dlsym` and `cuGetProcAddress`.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{LazyLock, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::api::{self, Hook};
use super::dispatch::{self, Call};
use super::ffi::{Ptr, Status};

type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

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

    pub fn address(&self) -> Option<usize> {
        match self.address.load(Relaxed) {
            0 => {
                let (driver, name) = (driver()?, CStr::from_bytes_with_nul(self.name.as_bytes()).ok()?);
                quiet_lookup(Some(driver), name).inspect(|&found| self.address.store(found, Relaxed))
            }
            known => Some(known),
        }
    }
}

/// The driver, if the program has loaded it. The shim never loads it.
fn driver() -> Option<*mut c_void> {
    static HANDLE: AtomicUsize = AtomicUsize::new(0);
    if HANDLE.load(Acquire) == 0 {
        // SAFETY: with `RTLD_NOLOAD` no code runs. The reference is kept, so that the addresses stay valid.
        HANDLE.store(
            unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }.expose_provenance(),
            Release,
        );
    }
    Some(HANDLE.load(Acquire) as *mut c_void).filter(|handle| !handle.is_null())
}

/// A symbol of a library that the program has loaded.
pub fn symbol_in(library: &CStr, name: &CStr) -> Option<usize> {
    // SAFETY: with `RTLD_NOLOAD` no code runs. The reference is kept, so that the address stays valid.
    let handle = unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY) };
    quiet_lookup(Some(handle).filter(|handle| !handle.is_null()), name)
}

/// The definition that one of the shim's exports hides.
pub fn symbol_after(name: &CStr) -> Option<usize> {
    quiet_lookup(Some(libc::RTLD_NEXT), name)
}

pub fn is_defined(name: &CStr) -> bool {
    quiet_lookup(Some(libc::RTLD_DEFAULT), name).is_some()
}

/// Only for `cuguard doctor`.
pub fn load_driver() -> Option<()> {
    // SAFETY: runs the driver's own initialisers, as any CUDA program does.
    unsafe { libloading::Library::new("libcuda.so.1") }.map(std::mem::forget).ok()
}

/// A failure must not show up in the program's `dlerror`.
fn quiet_lookup(handle: Option<*mut c_void>, name: &CStr) -> Option<usize> {
    // SAFETY: the handle is from `dlopen`, or a pseudo-handle.
    let (found, _) = unsafe { (handle.map(|handle| real_dlsym()(handle, name.as_ptr())), libc::dlerror()) };
    found.map(<*mut c_void>::expose_provenance).filter(|&address| address != 0)
}

extern "C" fn real_dlsym() -> Dlsym {
    static ADDRESS: AtomicUsize = AtomicUsize::new(0);
    if ADDRESS.load(Relaxed) == 0 {
        // SAFETY: both are C strings. Every x86-64 glibc has this version, and `dlvsym` is not hooked.
        ADDRESS.store(
            unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) }.expose_provenance(),
            Relaxed,
        );
    }
    // SAFETY: that is `dlsym`'s signature.
    unsafe { std::mem::transmute::<usize, Dlsym>(ADDRESS.load(Relaxed)) }
}

/// Jumps to whichever function should answer, so that the real `dlsym` sees the real caller for `RTLD_NEXT`.
#[cfg_attr(cuguard_shim, unsafe(no_mangle))]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    std::arch::naked_asm!("push rdi", "push rsi", "push rax", "call {}", "pop rsi", "pop rsi", "pop rdi", "jmp rax", sym choose_dlsym)
}

unsafe extern "C" fn choose_dlsym(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: the real `dlsym` reads the same C string.
    let name = if name.is_null() { &[] } else { unsafe { CStr::from_ptr(name) }.to_bytes() };
    match name {
        [b'c', b'u', b'A'..=b'Z', ..] if handle == libc::RTLD_DEFAULT && api::exports(name) && driver().is_none() => {
            not_found
        }
        [b'c', b'u', b'A'..=b'Z', ..] if handle != libc::RTLD_DEFAULT && handle != libc::RTLD_NEXT => driver_dlsym,
        _ => real_dlsym(),
    }
}

/// A program that probes for a driver must not find the shim's exports instead.
unsafe extern "C" fn not_found(_: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's own name, looked up past this library.
    std::hint::black_box(unsafe { real_dlsym()(libc::RTLD_NEXT, name) })
}

unsafe extern "C" fn driver_dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's own arguments.
    let (found, text) = unsafe { (real_dlsym()(handle, name), CStr::from_ptr(name).to_string_lossy()) };
    let Some(driver) = driver().filter(|_| !found.is_null()) else { return found };
    // SAFETY: as above. The program's `dlerror` must still say that its lookup succeeded.
    let is_drivers = unsafe { (real_dlsym()(driver, name) == found, libc::dlerror()).0 };
    if is_drivers { wrap(&text, found.expose_provenance()) as *mut c_void } else { found }
}

/// Replaces what `cuGetProcAddress` found.
pub fn wrap_found(name: Ptr<u8>, out: Ptr<usize>, status: Status) -> Status {
    if let Some(found) = out.get().filter(|&found| status.is_ok() && found != 0) {
        out.set(wrap(&name.string(), found));
    }
    status
}

/// One name has several versions and stream forms, so the wrapper is chosen by the address that the driver gave.
fn wrap(name: &str, real: usize) -> usize {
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
    match forms.find(|hook| hook.real.address() == Some(real)) {
        Some(hook) => (hook.wrapper)(),
        // The runtime checks the export tables' integrity, and the others take floating-point arguments.
        None if ["cuGetExportTable", "cuGetError", "cuParamSetf", "cuTexRef"]
            .iter()
            .any(|prefix| name.starts_with(prefix)) =>
        {
            real
        }
        None => observe(base_name(name), real),
    }
}

pub fn base_name(name: &str) -> &str {
    &name[..name.bytes().position(|byte| byte == b'_').unwrap_or(name.len())]
}

/// No driver function takes more, and all are integers or pointers. Passing surplus ones does no harm on x86-64.
macro_rules! with_any_arguments {
    ($then:ident!($($before:tt)*)) => { $then! { $($before)* (a b c d e f g h i j k l m n o p) } };
}
pub(super) use with_any_arguments;

const ROW: usize = 32;
static OBSERVED: [OnceLock<(String, usize)>; ROW * ROW] = [const { OnceLock::new() }; ROW * ROW];

macro_rules! define_observer {
    (($($argument:ident)*)) => {
        extern "C" fn observer<const HIGH: usize, const LOW: usize>($($argument: usize),*) -> Status {
            let (name, real) = OBSERVED[HIGH * ROW + LOW].get().expect("an observer is only handed out once its slot is set");
            forward(name, Some(*real), [$($argument),*])
        }

        /// Calls a driver function that has no hook, and sees its result.
        #[inline(never)]
        pub fn forward(name: &'static str, real: Option<usize>, [$($argument),*]: [usize; 16]) -> Status {
            let Some(real) = real else { return Status::NOT_FOUND };
            // SAFETY: see `with_any_arguments`.
            let real = unsafe { std::mem::transmute::<usize, extern "C" fn($(define_observer!(@word $argument)),*) -> Status>(real) };
            dispatch::run(Call::new(name), None, |_, _| real($($argument),*), || real($($argument),*))
        }
    };
    (@word $argument:ident) => { usize };
}
with_any_arguments!(define_observer!());

/// A wrapper that only watches the result, so that every call's failure is seen.
fn observe(name: &str, real: usize) -> usize {
    macro_rules! observers {
        ($($index:literal)*) => { observers!(@rows [$($index)*] $($index)*) };
        (@rows $all:tt $($high:literal)*) => { [$(observers!(@row $high $all)),*] };
        (@row $high:literal [$($low:literal)*]) => { [$(observer::<$high, $low> as *const ()),*] };
    }
    const OBSERVERS: [[*const (); ROW]; ROW] =
        observers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    static SLOTS: LazyLock<Mutex<FxHashMap<usize, usize>>> = LazyLock::new(Mutex::default);
    let mut slots = SLOTS.lock();
    let count = slots.len();
    let slot = *slots.entry(real).or_insert(count);
    let Some(observed) = OBSERVED.get(slot) else { return real };
    observed.get_or_init(|| (name.into(), real));
    OBSERVERS[slot / ROW][slot % ROW].expose_provenance()
}
