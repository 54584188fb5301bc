//! What the library exports besides the driver's functions: `dlsym`, and NVRTC's compiler.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

use super::lookup::{Dlsym, driver, real_dlsym, symbol_after, symbol_in};
use crate::shim::ffi::{Handle, Ptr};
use crate::shim::interpose::wrap;
use crate::shim::{api, nvrtc, os, stacks};

/// Jumps to whichever function should answer, so that the real `dlsym` sees the real caller for `RTLD_NEXT`.
#[cfg_attr(cuguard_shim, unsafe(no_mangle))]
#[unsafe(naked)]
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    std::arch::naked_asm!("push rdi", "push rsi", "push rax", "call {}", "pop rsi", "pop rsi", "pop rdi", "jmp rax", sym choose_dlsym)
}

unsafe extern "C" fn choose_dlsym(handle: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: the real `dlsym` reads the same C string.
    let name = if name.is_null() { &[] } else { unsafe { CStr::from_ptr(name) }.to_bytes() };
    let (is_drivers, is_nvrtcs) = (matches!(name, [b'c', b'u', b'A'..=b'Z', ..]), name == nvrtc::COMPILE.to_bytes());
    match handle {
        libc::RTLD_DEFAULT if is_drivers && api::exports(name) && driver().is_none() => not_found,
        libc::RTLD_DEFAULT if is_nvrtcs && symbol_after(nvrtc::COMPILE).is_none() => not_found,
        libc::RTLD_DEFAULT | libc::RTLD_NEXT => real_dlsym(),
        _ if is_drivers => driver_dlsym,
        _ if is_nvrtcs => nvrtc_dlsym,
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

unsafe extern "C" fn nvrtc_dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's own arguments.
    let found = unsafe { real_dlsym()(handle, name) };
    // The program's own handle finds the export below.
    let is_foreign = !found.is_null() && found.cast_const().cast() != compile as *const ();
    is_foreign.then(|| nvrtc::wrap(found.expose_provenance())).flatten().map_or(found, |wrapper| wrapper as *mut c_void)
}

/// Several versions may be loaded, some only for the library that calls them, so each caller's own comes first.
#[cfg_attr(cuguard_shim, unsafe(export_name = "nvrtcCompileProgram"))]
extern "C" fn compile(program: Handle, count: c_int, options: Ptr<Ptr<u8>>) -> c_int {
    const INTERNAL_ERROR: c_int = 11;
    let own = (compile as *const ()).expose_provenance();
    let seen_by =
        |object: os::Object| symbol_in(&CString::new(object.path).ok()?, nvrtc::COMPILE).filter(|&found| found != own);
    let mut callers = stacks::addresses(&stacks::capture()).into_iter().filter_map(os::object_at);
    let real = callers.next().and_then(seen_by).or_else(|| symbol_after(nvrtc::COMPILE));
    let real = real.or_else(|| super::unwind::loaded().objects.iter().cloned().find_map(seen_by));
    real.map_or(INTERNAL_ERROR, |real| nvrtc::compile(real, program, count, options))
}
