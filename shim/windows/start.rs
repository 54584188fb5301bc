//! What runs once the library has been injected. It has no `DllMain`, so none of this is under the loader's lock.

use std::ffi::CStr;
use std::sync::OnceLock;

use windows_sys::Win32::Foundation::{GetLastError, SetLastError};

use super::inject::{Orders, Refusal};
use super::{children, hooking, objects};
use crate::shim::ffi::Ptr;
use crate::shim::{driver, exit};

pub(super) static ORDERS: OnceLock<Orders> = OnceLock::new();
static LOAD_LIBRARY: SystemHook = SystemHook::new(c"ntdll.dll", c"LdrLoadDll");
static EXIT: SystemHook = SystemHook::new(c"ntdll.dll", c"RtlExitUserProcess");

/// One of the system's functions that is patched.
pub(super) struct SystemHook {
    library: &'static CStr,
    name: &'static CStr,
    address: OnceLock<usize>,
}

impl SystemHook {
    pub const fn new(library: &'static CStr, name: &'static CStr) -> Self {
        Self { library, name, address: OnceLock::new() }
    }

    fn find(&self) -> Option<usize> {
        objects::symbol_in(objects::module(self.library)?, self.name).map(|found| *self.address.get_or_init(|| found))
    }

    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn original<F>(&self) -> F {
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute_copy(&hooking::past_hook(*self.address.wait())) }
    }
}

/// Runs `work` inside a system call's hook, where the program must see neither its errors nor a panic.
pub(super) fn unnoticed<T>(work: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: both only touch a word of this thread's.
    unsafe {
        let error = GetLastError();
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        SetLastError(error);
        result.ok()
    }
}

/// Every way of loading a library ends here, and returns only once its imports are loaded too.
extern "system" fn load_library(search: usize, flags: usize, name: usize, out: usize) -> i32 {
    // SAFETY: that is this function's own signature.
    let status = unsafe { LOAD_LIBRARY.original::<extern "system" fn(usize, usize, usize, usize) -> i32>() }(
        search, flags, name, out,
    );
    (status >= 0).then(|| unnoticed(hooking::catch_up));
    status
}

/// Here all threads still run, which they no longer do when libraries are told of the end.
extern "system" fn exit_process(status: u32) {
    let status = exit::settle_and_conclude().map_or(status, u32::from);
    // SAFETY: that is this function's own signature.
    (unsafe { EXIT.original::<extern "system" fn(u32)>() })(status)
}

fn start(orders: Orders) -> Result<(), Refusal> {
    if orders.is_late && ORDERS.get().is_none() && driver::is_initialised() {
        return Err(Refusal::AlreadyUsesCuda);
    }
    let follows_children = orders.follows_children;
    ORDERS.set(orders).map_err(|_| Refusal::AlreadyChecked)?;
    // A parent may have given this process an environment of its own, in which any setting wins.
    for (name, value) in ORDERS.wait().variables.iter().filter(|(name, _)| std::env::var_os(name).is_none()) {
        // SAFETY: on Windows the environment has a lock.
        unsafe { std::env::set_var(name, value) };
    }
    let mut hooks = vec![(&LOAD_LIBRARY, load_library as *const ()), (&EXIT, exit_process as *const ())];
    hooks.extend(follows_children.then_some((&children::CREATE, children::create as *const ())));
    let pair = |(hook, replacement): (&SystemHook, *const ())| Some((hook.find()?, replacement.expose_provenance()));
    let functions: Option<Vec<_>> = hooks.into_iter().map(pair).collect();
    functions.and_then(|functions| hooking::patch(&functions, |_| true).ok()).ok_or(Refusal::Unhookable)?;
    hooking::catch_up();
    Ok(())
}

/// Takes a length and then that many bytes of [`Orders`]. Returns zero, or a [`Refusal`].
#[cfg_attr(cuguard_shim, unsafe(no_mangle))]
extern "system" fn cuguard_start(message: Ptr<u8>) -> u32 {
    let whole = message.bytes(message.cast::<usize>().get().unwrap_or(0) + size_of::<usize>());
    let started =
        postcard::from_bytes(&whole[size_of::<usize>()..]).ok().and_then(|orders| unnoticed(|| start(orders)));
    started.unwrap_or(Err(Refusal::Unhookable)).map_or_else(|refusal| refusal as u32, |()| 0)
}
