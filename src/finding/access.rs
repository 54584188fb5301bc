//! Turns a device's record of a bad access into a finding.

use super::{Extent, Finding, Kind, Launch, Narrator, bytes};
use crate::analysis::{Guarded, Site};
use crate::instrument::abi::Fault;
use crate::kernel::Kernel;
use crate::memory::Kind::PoolBlock;
use crate::memory::{Entry, NULL_REACH, RED_ZONE};
use crate::ptx::Space;
use crate::source::demangle;

/// Addresses below this are far from any buffer; an index from a null pointer, or a truncated pointer, lands there.
const LOW_ADDRESSES: u64 = 1 << 32;

const FREED_BLOCK: &str = "block of a pool";

/// What the operating system knows about an address that is in no buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Foreign {
    /// The program's ordinary memory.
    Host,
    /// Reserved or mapped, possibly by the driver.
    Reserved,
    Unmapped,
}

pub struct BadAccess<'b> {
    pub fault: &'b Fault,
    pub kernel: &'b Kernel,
    /// Unless so many launches followed that it was forgotten.
    pub launch: Option<Launch<'b>>,
    /// The value of the argument that the address came from, if it came from one.
    pub argument: Option<u64>,
    /// How often the site went wrong.
    pub hits: u64,
    pub foreign: Foreign,
}

/// What the address was meant for.
enum Target<'t> {
    Buffer(&'t Entry),
    /// Known only to the device, with what to call it.
    Bounded(String),
    Nothing,
}

impl Narrator<'_> {
    pub fn bad_access(&self, access: &BadAccess) -> Option<Finding> {
        let (fault, site) = (access.fault, access.kernel.sites.get(access.fault.site as usize)?);
        let block = self.memory.blocks.as_of(fault.low, access.launch.map_or(u64::MAX, |launch| launch.number));
        let target = self.target(access, site, block.as_ref());
        let bounds = if let Target::Buffer(entry) = target { entry.buffer.range() } else { fault.low..fault.high };
        let extent = Extent::new(fault.address, fault.size.into(), bounds);
        let (kind, what) = self.classify(access, site, &target, &extent);
        let mut finding = Finding::error(kind, format!("{} of {}{what}", site.direction, bytes(fault.size.into())));
        finding = match &access.launch {
            Some(launch) => self.launched(finding, launch),
            None => Finding { kernel: Some(demangle(&access.kernel.name)), ..finding }
                .note("kernel", demangle(&access.kernel.name)),
        };
        let ([x, y, z], [bx, by, bz]) = (fault.thread, fault.block);
        let others = if access.hits > 1 { format!(", and {} more", access.hits - 1) } else { String::new() };
        finding = finding.at(access.kernel.place(fault.site as usize, fault.caller));
        finding = finding.note("thread", format!("({x},{y},{z}) of block ({bx},{by},{bz}){others}"));
        let role = match site.guarded {
            Guarded::Argument(pointer) if pointer.offset == 0 => format!("argument {}", pointer.index + 1),
            Guarded::Argument(pointer) => {
                format!("the field at byte {} of argument {}", pointer.offset, pointer.index + 1)
            }
            _ => String::new(),
        };
        finding = match target {
            Target::Buffer(entry) => {
                // A free that came after the launch is no part of the story.
                let entry = Entry { freed: entry.freed.filter(|_| kind == Kind::UseAfterFree), ..entry.clone() };
                self.buffer(finding, &if role.is_empty() { role } else { role + ", " }, &entry)
            }
            Target::Nothing if !role.is_empty() => finding.note("pointer", role),
            _ => finding,
        };
        finding.extent = (!matches!(target, Target::Nothing)).then_some(extent);
        Some(self.advise(finding, access, site, &extent))
    }

    /// `block` is the pool's block that the launch had where the device's bounds start.
    fn target<'t>(&'t self, access: &BadAccess, site: &Site, block: Option<&'t Entry>) -> Target<'t> {
        let (fault, memory) = (access.fault, self.memory);
        let array = |space: Space| match space {
            Space::Shared | Space::Cluster => "shared array",
            Space::Local => "local array",
            Space::Const => "constant array",
            _ => "device array",
        };
        match &site.guarded {
            Guarded::Variable { is_dynamic: true, .. } => return Target::Bounded("dynamic shared array".into()),
            Guarded::Variable { space: Space::Local, .. } => return Target::Bounded(array(Space::Local).into()),
            Guarded::Variable { name, space, .. } => {
                let name = demangle(name);
                return Target::Bounded(format!("{} `{}`", array(*space), name.rsplit("::").next().unwrap_or(&name)));
            }
            _ if fault.is_heap_block() => return Target::Bounded("block of the device heap".into()),
            _ if matches!(site.space, Space::Shared | Space::Cluster | Space::Local) => {
                return Target::Bounded(array(site.space).into());
            }
            _ => {}
        }
        let is_what_the_device_saw = |entry: &&Entry| {
            entry.buffer.start == fault.low && [fault.low, entry.buffer.range().end].contains(&fault.high)
        };
        let own = [block, memory.find(fault.low)].into_iter().flatten().find(is_what_the_device_saw);
        // A block that has since been handed out again.
        let own = own.filter(|own| own.freed.is_some() || fault.low != fault.high || own.buffer.kind != PoolBlock);
        if own.is_none() && fault.low != 0 && !memory.blocks.is_empty() {
            return Target::Bounded(if fault.low == fault.high { FREED_BLOCK } else { "buffer" }.into());
        }
        // A pointer in a red zone, or in nothing, may as well be biased below the next buffer as beyond its own.
        let is_inside = |own: &&Entry| own.buffer.range().contains(&access.argument.unwrap_or(fault.low));
        let next = memory.find_next(fault.address, RED_ZONE / 2).filter(|next| next.buffer.start > fault.address);
        let nearest = || {
            next.or_else(|| {
                memory.find(fault.address).filter(|found| !found.is_released || access.foreign != Foreign::Host)
            })
        };
        match own.filter(is_inside).or_else(nearest).or(own) {
            Some(entry) => Target::Buffer(entry),
            None if fault.low < fault.high => Target::Bounded("array".into()),
            None => access
                .argument
                .and_then(|pointer| memory.find(pointer))
                .filter(|_| access.foreign != Foreign::Host)
                .map_or(Target::Nothing, Target::Buffer),
        }
    }

    /// The kind, and the rest of the message.
    fn classify(&self, access: &BadAccess, site: &Site, target: &Target, extent: &Extent) -> (Kind, String) {
        let (address, fault) = (access.fault.address, access.fault);
        let is_inside = extent.offset >= 0 && extent.offset.unsigned_abs() + extent.size <= extent.buffer_size;
        let noun = match target {
            // The buffer may also have been freed since, in which case the device saw it whole.
            Target::Buffer(Entry { freed: Some(_), buffer, .. }) if (fault.low..fault.high) != buffer.range() => {
                return (Kind::UseAfterFree, format!(", {}", extent.describe("buffer that was freed")));
            }
            Target::Bounded(noun) if (fault.is_heap_block() || noun == FREED_BLOCK) && fault.low == fault.high => {
                return (Kind::UseAfterFree, format!(" in a {noun} that was freed"));
            }
            Target::Buffer(_) => "buffer",
            Target::Bounded(noun) => noun,
            Target::Nothing => return self.classify_stray(access),
        };
        if is_inside && !address.is_multiple_of(site.align.into()) {
            return (
                Kind::Misaligned,
                format!(" at an address that is not a multiple of {}, {}", site.align, extent.describe(noun)),
            );
        }
        (Kind::OutOfBounds, format!(", {}", extent.describe(noun)))
    }

    fn classify_stray(&self, access: &BadAccess) -> (Kind, String) {
        let (address, pointer) = (access.fault.address, access.argument.unwrap_or(access.fault.address));
        let truncated_from = self
            .memory
            .live()
            .find(|buffer| u64::from((pointer as u32).wrapping_sub(buffer.start as u32)) < buffer.size);
        let is_short = pointer < LOW_ADDRESSES || pointer.cast_signed() >> 31 == -1;
        let is_null = pointer.cast_signed().unsigned_abs() < NULL_REACH;
        match truncated_from.filter(|_| is_short && !is_null) {
            _ if access.foreign == Foreign::Host => {
                (Kind::HostPointer, format!(" at {address:#x}, which is ordinary host memory"))
            }
            Some(buffer) => (
                Kind::WildPointer,
                format!(" at {address:#x}, a pointer into a {}-byte buffer that was truncated to 32 bits", buffer.size),
            ),
            None if is_null || (access.argument.is_none() && is_short && self.memory.failed_allocation.is_some()) => {
                (Kind::NullPointer, format!(" through a null pointer, at offset {}", address.cast_signed()))
            }
            None => (Kind::WildPointer, format!(" at {address:#x}, which is in no buffer")),
        }
    }

    fn advise(&self, finding: Finding, access: &BadAccess, site: &Site, extent: &Extent) -> Finding {
        let threads =
            access.launch.map(|launch| launch.shape.blocks().saturating_mul(launch.shape.threads_per_block()));
        let elements = extent.buffer_size / extent.size.max(1);
        let help = match (finding.kind, &site.guarded) {
            (Kind::NullPointer, _) => return self.null_cause(finding),
            (Kind::HostPointer, _) => {
                "copy the data to memory from cudaMalloc, or allocate it with cudaMallocManaged".into()
            }
            (Kind::OutOfBounds, Guarded::Variable { is_dynamic: true, .. }) => {
                "the launch's third parameter sets this array's size, in bytes".into()
            }
            (Kind::OutOfBounds, _) if extent.offset < -(1 << 30) => {
                "an index this far below zero has often overflowed 32 bits".into()
            }
            (Kind::OutOfBounds, Guarded::Argument(_))
                if let Some(threads) = threads.filter(|&threads| threads > elements && extent.offset > 0) =>
            {
                format!("the launch has {threads} threads and the buffer holds {elements} elements")
            }
            _ if finding.file.is_none() => "build with -lineinfo to see the source line".into(),
            _ => return finding,
        };
        finding.note("help", help)
    }
}
