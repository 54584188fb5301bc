//! The loaded programs and libraries, their exports, and the calling thread's stack.

use std::ffi::CStr;

use windows_sys::Win32::Foundation::{HANDLE, HMODULE};
use windows_sys::Win32::System::Diagnostics::Debug::RtlCaptureStackBackTrace;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN,
    GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT, GetModuleHandleExA, GetProcAddress,
};
use windows_sys::Win32::System::ProcessStatus::{
    K32EnumProcessModules, K32GetModuleFileNameExW, K32GetModuleInformation, MODULEINFO,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

use crate::shim::os::Object;
use crate::shim::stacks::{Addresses, MAX_FRAMES};

/// A library's handle, which is also where it starts.
pub type Module = usize;

fn modules(process: HANDLE) -> Vec<HMODULE> {
    let (mut modules, mut bytes) = (vec![HMODULE::default(); 4096], 0);
    // SAFETY: the buffer has the size given.
    unsafe { K32EnumProcessModules(process, modules.as_mut_ptr(), size_of_val(&modules[..]) as u32, &raw mut bytes) };
    modules.truncate(bytes as usize / size_of::<HMODULE>());
    modules
}

fn describe(process: HANDLE, module: HMODULE) -> Object {
    let (mut facts, mut name) = (MODULEINFO::default(), vec![0u16; 1 << 15]);
    // SAFETY: both buffers have the sizes given. A module that is gone by now only makes the calls fail.
    let length = unsafe {
        K32GetModuleInformation(process, module, &raw mut facts, size_of_val(&facts) as u32);
        K32GetModuleFileNameExW(process, module, name.as_mut_ptr(), name.len() as u32)
    };
    let (path, bias) = (String::from_utf16_lossy(&name[..length as usize]), module as u64);
    Object { path, addresses: bias..bias + u64::from(facts.SizeOfImage), bias }
}

/// Newest first.
pub(super) fn objects_of(process: HANDLE) -> impl Iterator<Item = Object> {
    modules(process).into_iter().rev().map(move |module| describe(process, module))
}

fn this_process() -> HANDLE {
    // SAFETY: it only returns a constant.
    unsafe { GetCurrentProcess() }
}

fn find(flags: u32, name_or_address: *const u8) -> Option<Module> {
    let mut module = HMODULE::default();
    // SAFETY: the pointer is a C string, or with the flag that says so is only compared.
    unsafe { GetModuleHandleExA(flags, name_or_address, &raw mut module) };
    Some(module.expose_provenance()).filter(|&module| module != 0)
}

/// The program or library whose image holds `address`.
pub fn object_at(address: u64) -> Option<Object> {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
    // A null address would mean the program itself.
    Some(describe(this_process(), find(flags, Some(address).filter(|&address| address != 0)? as *const u8)? as HMODULE))
}

/// If the program has loaded it. It then stays loaded, so that its addresses stay valid.
pub(super) fn module(name: &CStr) -> Option<Module> {
    find(GET_MODULE_HANDLE_EX_FLAG_PIN, name.as_ptr().cast())
}

/// As [`module`], by an address in it.
pub(super) fn module_at(address: usize) -> Option<Module> {
    find(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, address as *const u8)
}

pub(super) fn symbol_in(module: Module, name: &CStr) -> Option<usize> {
    // SAFETY: the name is a C string. A handle that is no longer valid only makes the call fail.
    unsafe { GetProcAddress(module as HMODULE, name.as_ptr().cast()) }.map(|function| function as usize)
}

/// Each loaded library's export of that name.
pub(super) fn symbols(name: &CStr) -> impl Iterator<Item = usize> {
    let found = modules(this_process()).into_iter().filter_map(|module| symbol_in(module.expose_provenance(), name));
    found.filter(|&address| module_at(address).is_some())
}

pub fn symbol_anywhere(name: &CStr) -> Option<usize> {
    symbols(name).next()
}

/// Windows does not say where on the stack it found each address, so every walk is a new one.
#[derive(Default)]
pub struct Trail;

impl Trail {
    pub fn walk_if_changed(&mut self) -> Option<Addresses> {
        static OWN: std::sync::LazyLock<Option<Object>> =
            std::sync::LazyLock::new(|| object_at(object_at as *const () as u64));
        let (mut all, mut addresses) = ([std::ptr::null_mut(); 3 * MAX_FRAMES], Addresses::default());
        // SAFETY: the buffer has the length given.
        unsafe { RtlCaptureStackBackTrace(0, all.len() as u32, all.as_mut_ptr(), std::ptr::null_mut()) };
        let is_own = |address: &u64| OWN.as_ref().is_some_and(|own| own.addresses.contains(address));
        let foreign = all.into_iter().map(|address| address as u64).skip_while(is_own);
        addresses.iter_mut().zip(foreign).for_each(|(slot, address)| *slot = address);
        Some(addresses)
    }
}
