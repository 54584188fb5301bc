//! `--guard-pages`: each buffer ends against unmapped memory, so that even a read by a kernel with no PTX faults.

use crate::memory::{Buffer, PAGE};
use crate::shim::driver;
use crate::shim::ffi::Status;

/// What `cuMemAlloc` promises, and so the most that can lie between a buffer's end and the guard.
const ALIGNMENT: u64 = 256;

pub fn slack(size: u64) -> u64 {
    size.wrapping_neg() % ALIGNMENT
}

/// The start of a new buffer.
pub fn allocate(size: u64) -> driver::Result<u64> {
    let mapped = size.checked_next_multiple_of(PAGE).filter(|mapped| *mapped < 1 << 56).ok_or(Status::OUT_OF_MEMORY)?;
    Ok(driver::map_between_guards(mapped, PAGE)? + mapped - size - slack(size))
}

/// The addresses stay reserved, so that a use after the free faults too.
pub fn free(buffer: &Buffer) -> Status {
    let mapped = buffer.size.next_multiple_of(PAGE);
    driver::synchronize().and_then(|()| driver::unmap(buffer.limit() - mapped, mapped)).into()
}
