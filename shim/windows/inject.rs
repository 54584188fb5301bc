//! Loads the library into another process, and starts it there.

use std::ffi::{OsString, c_void};
use std::io::Error;
use std::os::windows::ffi::OsStrExt;
use std::os::windows::io::{AsRawHandle, BorrowedHandle, HandleOrNull, OwnedHandle};
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use object::Object;
use serde::{Deserialize, Serialize};
use windows_sys::Win32::Foundation::HANDLE;
use windows_sys::Win32::System::Diagnostics::Debug::WriteProcessMemory;
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAllocEx, VirtualFreeEx,
};
use windows_sys::Win32::System::Threading::{
    CreateRemoteThread, GetExitCodeThread, INFINITE, IsWow64Process, LPTHREAD_START_ROUTINE, WaitForSingleObject,
};

use super::objects;
use crate::source::file_name;

/// What the library is told as it starts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Orders {
    pub library: PathBuf,
    pub variables: Vec<(OsString, OsString)>,
    pub follows_children: bool,
    /// The process has been running.
    pub is_late: bool,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it has already initialised CUDA, so its buffers and kernels are unknown; start it with `cuguard run`")]
    AlreadyUsesCuda = 1,
    #[error("cuguard is already in it")]
    AlreadyChecked,
    #[error("the system's functions cannot be hooked in it")]
    Unhookable,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("it is a 32-bit program, and cuguard only checks 64-bit ones")]
    Narrow,
    #[error("its parent debugs it")]
    Debugged,
    #[error("it could not load {}", .0.display())]
    NotLoaded(PathBuf),
    #[error(transparent)]
    Refused(Refusal),
    #[error(transparent)]
    System(#[from] Error),
}

pub fn succeeded(result: i32) -> std::io::Result<()> {
    if result == 0 { Err(Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
/// `handle` must be null, or open and not owned by anything else.
pub unsafe fn owned(handle: HANDLE) -> std::io::Result<OwnedHandle> {
    // SAFETY: the caller's promise.
    unsafe { HandleOrNull::from_raw_handle(handle) }.try_into().map_err(|_| Error::last_os_error())
}

/// Runs one of the process's functions on a copy of `argument`, on a new thread, and returns its result.
fn call_in(process: HANDLE, function: usize, argument: &[u8]) -> std::io::Result<u32> {
    let mut result = 0;
    // SAFETY: the addresses are the other process's, and are never used here.
    unsafe {
        let copy = VirtualAllocEx(process, null(), argument.len(), MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE);
        succeeded(WriteProcessMemory(process, copy, argument.as_ptr().cast::<c_void>(), argument.len(), null_mut()))?;
        let function = std::mem::transmute::<usize, LPTHREAD_START_ROUTINE>(function);
        let thread = owned(CreateRemoteThread(process, null(), 0, function, copy, 0, null_mut()))?;
        WaitForSingleObject(thread.as_raw_handle(), INFINITE);
        VirtualFreeEx(process, copy, 0, MEM_RELEASE);
        succeeded(GetExitCodeThread(thread.as_raw_handle(), &raw mut result))?;
    }
    Ok(result)
}

/// Where in the library its `cuguard_start` is.
fn start_offset(library: &str) -> Option<u64> {
    let cache = object::ReadCache::new(std::fs::File::open(library).ok()?);
    let file = object::read::pe::PeFile64::parse(&cache).ok()?;
    let start = file.exports().ok()?.flatten().find(|export| export.name().name() == Some(b"cuguard_start"))?;
    let object::ExportTarget::Address { address } = start.target() else { return None };
    Some(address - file.relative_address_base())
}

pub fn inject(process: BorrowedHandle, orders: &Orders) -> Result<(), Failure> {
    let (process, mut is_narrow) = (process.as_raw_handle(), 0);
    // SAFETY: the handle is open, and the result is an integer.
    succeeded(unsafe { IsWow64Process(process, &raw mut is_narrow) })?;
    if is_narrow != 0 {
        return Err(Failure::Narrow);
    }
    let (not_loaded, name) = (|| Failure::NotLoaded(orders.library.clone()), orders.library.to_string_lossy());
    let is_library = |object: &crate::shim::os::Object| file_name(&object.path) == file_name(&name);
    // The system's libraries lie at the same addresses in every process.
    let load = objects::module(c"kernel32.dll").and_then(|system| objects::symbol_in(system, c"LoadLibraryW"));
    let path = Vec::from_iter(orders.library.as_os_str().encode_wide().chain([0]));
    call_in(process, load.ok_or_else(not_loaded)?, bytemuck::cast_slice(&path))?;
    let library = objects::objects_of(process).find(is_library).ok_or_else(not_loaded)?;
    let start = library.bias + start_offset(&library.path).ok_or_else(not_loaded)?;
    let message = postcard::to_stdvec(orders).map_err(Error::other)?;
    Err(Failure::Refused(
        match call_in(process, start as usize, &[&message.len().to_ne_bytes()[..], &message].concat())? {
            0 => return Ok(()),
            code if code == Refusal::AlreadyUsesCuda as u32 => Refusal::AlreadyUsesCuda,
            code if code == Refusal::AlreadyChecked as u32 => Refusal::AlreadyChecked,
            _ => Refusal::Unhookable,
        },
    ))
}
