//! Loading modules and libraries, and looking up their kernels and variables.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::image::{self, FATBIN_HEADER_BYTES, ImageError};
use crate::kernel::WhyWatched;
use crate::memory::{Buffer, Kind};
use crate::shim::dispatch::{Call, call_of};
use crate::shim::ffi::{FatbinWrapper, Handle, Ptr, Status};
use crate::shim::modules::{Named, Part, Source};
use crate::shim::session::Session;
use crate::shim::{driver, os, stacks};

const WRAPPER_MAGIC: u32 = 0x4662_43B1;
const ELF_HEADER_BYTES: usize = 64;

/// The driver takes an image with no length, so that comes from the image itself.
fn measure(image: Ptr<u8>) -> &'static [u8] {
    let length = match image.bytes(4) {
        b"\x7fELF" => image::elf_length(image.bytes(ELF_HEADER_BYTES)),
        magic if image::is_fatbin(magic) => image::fatbin_length(image.bytes(FATBIN_HEADER_BYTES)),
        _ => None,
    };
    length.map_or_else(|| image.c_text(), |length| image.bytes(length))
}

fn parts_at(session: &Session, image: Ptr<u8>) -> Result<Vec<Part>, WhyWatched> {
    if let Some((inputs, _)) = session.modules.links.lock().values().find(|(_, cubin)| *cubin == image.address()) {
        return Ok(inputs.clone());
    }
    let wrapper = image.cast::<FatbinWrapper>();
    let starts: Vec<_> = match (image.cast::<u32>().get() == Some(WRAPPER_MAGIC)).then(|| wrapper.get()).flatten() {
        Some(FatbinWrapper { version: 2, linked, fatbin, .. }) => {
            (0..).map_while(|index| linked.nth(index).filter(|part| part.address() != 0)).chain([fatbin]).collect()
        }
        Some(wrapper) => vec![wrapper.fatbin],
        None => vec![image],
    };
    let holder = starts.first().and_then(|start| os::object_at(start.address() as u64));
    if holder.as_ref().map_or_else(|| stacks::is_vendors(&stacks::capture()), stacks::is_vendor_library) {
        return Err(WhyWatched::VendorLibrary);
    }
    // The runtime's wrappers point at read-only data that stays until they are unloaded.
    let is_lasting = holder.is_some() && starts[0].address() != image.address();
    Ok(starts
        .into_iter()
        .map(measure)
        .map(|bytes| if is_lasting { Cow::Borrowed(bytes) } else { Cow::Owned(bytes.into()) })
        .collect())
}

fn read(path: Ptr<u8>) -> Result<Part, WhyWatched> {
    let bytes = std::fs::read(os::path(path));
    Ok(bytes.map_err(|error| ImageError::Damaged(format!("file: {error}")))?.into())
}

/// Runs `record` on a call's output, if the call succeeded.
pub fn on_success<T: Copy>(status: Status, out: Ptr<T>, record: impl FnOnce(T)) -> Status {
    status.is_ok().then(|| out.get().map(record));
    status
}

fn add_source(session: &Session, owner: Handle, is_library: bool, parts: Result<Vec<Part>, WhyWatched>) {
    session.modules.sources.lock().insert(owner, Arc::new(Source::new(owner, is_library, parts)));
}

pub fn from_memory(session: &Session, status: Status, out: Ptr<Handle>, image: Ptr<u8>, is_library: bool) -> Status {
    on_success(status, out, |owner| add_source(session, owner, is_library, parts_at(session, image)))
}

pub fn from_file(session: &Session, status: Status, out: Ptr<Handle>, path: Ptr<u8>, is_library: bool) -> Status {
    on_success(status, out, |owner| add_source(session, owner, is_library, read(path).map(|part| vec![part])))
}

pub fn unload(session: &Session, owner: Handle, real: impl FnOnce() -> Status) -> Status {
    let is_its = |source: &Source| source.owner == owner;
    session.modules.sources.lock().retain(|_, source| !is_its(source));
    session.modules.functions.lock().retain(|_, named| !is_its(&named.source));
    session.modules.attributes.lock().clear();
    let mut gone = Vec::new();
    for context in session.contexts.live() {
        let mut kernels = context.kernels.lock();
        gone.extend(
            kernels
                .extract_if(|_, loaded| loaded.source.as_deref().is_none_or(is_its))
                .map(|(_, loaded)| (context, loaded)),
        );
    }
    for (context, loaded) in gone {
        if loaded.variants.lock().has_any() {
            // A fault's record means nothing once its variant is gone.
            session.settle(context, &call_of!("cuModuleUnload"));
        }
        loaded.variants.lock().unload(context);
    }
    session.revision.fetch_add(1, Relaxed);
    if session.modules.with_variables.lock().remove(&owner) {
        session.buffers.change(|memory| memory.forget(|buffer| buffer.kind == Kind::Variable(owner)));
    }
    real()
}

fn name_function(session: &Session, handle: Handle, owner: Handle, name: impl FnOnce(bool) -> Option<String>) {
    let Some(source) = session.modules.sources.lock().get(&owner).cloned() else { return };
    let is_kernel = source.is_library && source.owner == owner;
    session.modules.functions.lock().extend(name(is_kernel).map(|name| (handle, Named { name, source, is_kernel })));
}

pub fn named(session: &Session, status: Status, out: Ptr<Handle>, owner: Handle, name: Ptr<u8>) -> Status {
    on_success(status, out, |handle| name_function(session, handle, owner, |_| Some(name.string())))
}

pub fn enumerated(session: &Session, status: Status, out: Ptr<Handle>, count: u32, owner: Handle) -> Status {
    let is_library =
        session.modules.sources.lock().get(&owner).is_some_and(|source| source.is_library && source.owner == owner);
    let filled =
        status.result().and_then(|()| driver::function_count(owner, is_library)).map_or(0, |filled| filled.min(count));
    for handle in (0..filled as usize).filter_map(|index| out.nth(index)) {
        name_function(session, handle, owner, |is_kernel| {
            if is_kernel { driver::kernel_name(handle) } else { driver::function_name(handle) }.ok()
        });
    }
    status
}

pub fn function_of(session: &Session, status: Status, out: Ptr<Handle>, kernel: Handle) -> Status {
    on_success(status, out, |function| {
        let mut functions = session.modules.functions.lock();
        let named = functions.get(&kernel).map(|named| (function, Named { is_kernel: false, ..named.clone() }));
        functions.extend(named);
    })
}

pub fn module_of(session: &Session, status: Status, out: Ptr<Handle>, library: Handle) -> Status {
    on_success(status, out, |module| {
        let mut sources = session.modules.sources.lock();
        let source = sources.get(&library).map(|source| (module, Arc::clone(source)));
        sources.extend(source);
    })
}

impl Session {
    /// Programs look a variable up before each copy to it, so a known one must change nothing.
    pub fn note_variable(&self, start: u64, size: u64, owner: Handle, found: impl FnOnce() -> crate::stack::Event) {
        let is_known =
            self.buffers.read().find_held(start).is_some_and(|entry| entry.buffer.range() == (start..start + size));
        if let Some(context) = self.context().filter(|_| !is_known && size > 0) {
            let buffer = Buffer {
                start,
                size,
                red_zone: 0,
                kind: Kind::Variable(owner),
                context: context.id,
                stream: 0,
                allocated: found(),
            };
            self.modules.with_variables.lock().insert(owner);
            self.buffers.insert(buffer);
        }
    }
}

pub fn variable(
    session: &Session,
    call: &Call,
    status: Status,
    out: Ptr<u64>,
    size: Ptr<u64>,
    owner: Handle,
) -> Status {
    on_success(status, out, |start| {
        let owner = session.modules.sources.lock().get(&owner).map_or(owner, |source| source.owner);
        size.get().inspect(|&size| session.note_variable(start, size, owner, || call.event()));
    })
}

pub fn attribute(session: &Session, status: Status, function: Handle, attribute: u32, value: u32) -> Status {
    if status.is_ok() && session.modules.attributes.lock().insert((function, attribute), value) != Some(value) {
        session.revision.fetch_add(1, Relaxed);
    }
    status
}

fn add_input(session: &Session, status: Status, link: Handle, input: impl FnOnce() -> Option<Part>) -> Status {
    // Object files and archives are left out; a kernel that needs one of their functions says so.
    let is_readable = |part: &Part| image::Image::parse([&**part]).is_ok();
    status.is_ok().then(|| session.modules.links.lock().entry(link).or_default().0.extend(input().filter(is_readable)));
    status
}

pub fn link_data(session: &Session, status: Status, link: Handle, data: Ptr<u8>, size: usize) -> Status {
    add_input(session, status, link, || Some(Cow::Owned(data.bytes(size).into())))
}

pub fn link_file(session: &Session, status: Status, link: Handle, path: Ptr<u8>) -> Status {
    add_input(session, status, link, || read(path).ok())
}

pub fn link_complete(session: &Session, status: Status, link: Handle, cubin: Ptr<Ptr<u8>>) -> Status {
    on_success(status, cubin, |cubin| session.modules.links.lock().entry(link).or_default().1 = cubin.address())
}

pub fn link_destroy(session: &Session, link: Handle, real: impl FnOnce() -> Status) -> Status {
    session.modules.links.lock().remove(&link);
    real()
}
