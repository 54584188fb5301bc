//! Patches functions in place. A patched export is seen however the program came by its address.

use std::ffi::{CStr, CString, c_void};
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use minhook::{MH_STATUS, MinHook};
use object::Object;
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use super::objects::{self, module_at, symbol_in};
use crate::shim::{api, interpose, nvrtc, os, reporter};

pub const DRIVER: &str = "nvcuda.dll";
const DRIVER_NAME: &CStr = c"nvcuda.dll";

/// By each patched function: the code that does what it did.
static ORIGINALS: LazyLock<RwLock<FxHashMap<usize, usize>>> = LazyLock::new(RwLock::default);

/// What to call for a function's own behaviour.
pub fn past_hook(function: usize) -> usize {
    ORIGINALS.read().get(&function).copied().unwrap_or(function)
}

/// The driver's own function, past any hook.
pub fn driver_symbol(name: &CStr) -> Option<usize> {
    symbol_in(objects::module(DRIVER_NAME)?, name).map(past_hook)
}

/// `nvcuda.dll` may only pass calls on to another library, whose addresses `cuGetProcAddress` then gives.
pub fn is_driver_symbol(address: usize, name: &CStr) -> bool {
    [objects::module(DRIVER_NAME), module_at(address)]
        .into_iter()
        .any(|module| module.and_then(|module| symbol_in(module, name)) == Some(address))
}

/// Sends each function to its replacement. If one that `is_needed` cannot be patched, none is.
pub(super) fn patch(functions: &[(usize, usize)], is_needed: impl Fn(usize) -> bool) -> Result<(), MH_STATUS> {
    let (mut originals, mut prepared) = (ORIGINALS.write(), FxHashMap::default());
    for (position, &(function, replacement)) in functions.iter().enumerate() {
        // SAFETY: callers pair each exported function with one of the same signature.
        match unsafe { MinHook::create_hook(function as *mut c_void, replacement as *mut c_void) } {
            Ok(original) => _ = prepared.insert(function, original.expose_provenance()),
            Err(MH_STATUS::MH_ERROR_ALREADY_CREATED) => {}
            Err(failure) if is_needed(position) => return Err(failure),
            Err(_) => {}
        }
    }
    originals.extend(&prepared);
    // SAFETY: the hooks were made above. Other threads are held while the code changes.
    unsafe {
        prepared.keys().try_for_each(|&function| MinHook::queue_enable_hook(function as *mut c_void))?;
        MinHook::apply_queued()
    }
}

/// The driver's functions that have no hook, each with a wrapper that sees its result.
fn observed(driver: objects::Module) -> Option<Vec<(usize, usize)>> {
    let cache = object::ReadCache::new(std::fs::File::open(os::object_at(driver as u64)?.path).ok()?);
    let file = object::File::parse(&cache).ok()?;
    let names = file.exports().ok()?.filter_map(|export| Some(export.ok()?.name().name()?.to_vec()));
    let observe = |name: Vec<u8>| {
        let function = symbol_in(driver, &CString::new(&*name).ok()?)?;
        Some((function, interpose::observe(str::from_utf8(&name).ok()?, function)?))
    };
    Some(
        names
            .filter(|name| matches!(name[..], [b'c', b'u', b'A'..=b'Z', ..]) && !api::exports(name))
            .filter_map(observe)
            .collect(),
    )
}

/// Hooks the driver and NVRTC, if they have been loaded since this last ran.
///
/// The caller may hold the loader's lock, so nothing here waits for a thread that may want it.
pub(super) fn catch_up() {
    static IS_DRIVER_HOOKED: AtomicBool = AtomicBool::new(false);
    if let Some(driver) = objects::module(DRIVER_NAME).filter(|_| !IS_DRIVER_HOOKED.load(Acquire)) {
        let hooks = api::HOOKS.iter().copied().flatten();
        let mut functions =
            Vec::from_iter(hooks.filter_map(|hook| Some((symbol_in(driver, hook.real.name())?, (hook.wrapper)()))));
        let needed = functions.len();
        functions.extend(observed(driver).unwrap_or_default());
        if let Err(failure) = patch(&functions, |position| position < needed) {
            reporter::say(&format!("nothing is checked: {DRIVER} cannot be hooked ({failure:?})"));
        }
        IS_DRIVER_HOOKED.store(true, Release);
    }
    for compile in objects::symbols(nvrtc::COMPILE).filter(|&compile| past_hook(compile) == compile) {
        // A compiler that is left alone only makes kernels that are reported as watched.
        nvrtc::wrap(compile).inspect(|&wrapper| _ = patch(&[(compile, wrapper)], |_| false));
    }
}
