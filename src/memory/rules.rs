//! What copies and frees may do.

use super::{Block, Entry, Kind, Memory};

/// The first page is never mapped, and a field's offset from a null pointer rarely gets further.
pub const NULL_REACH: u64 = 1 << 16;

#[derive(Clone, Debug)]
pub enum Misuse {
    Null,
    Freed(Entry),
    /// The bytes leave this buffer, or the freed pointer is not its start.
    Outside(Entry),
}

impl Memory {
    /// Whether a copy or fill may touch these bytes. Memory that is not tracked is left to the driver.
    pub fn check_range(&self, address: u64, length: u64) -> Result<(), Misuse> {
        let block = match self.blocks.find(address) {
            Some(block) if address.saturating_add(length) <= block.live().end => return Ok(()),
            block => block.map(Block::entry),
        };
        match block.as_ref().or_else(|| self.find_held(address)) {
            _ if length == 0 => Ok(()),
            None if address < NULL_REACH => Err(Misuse::Null),
            Some(entry) if entry.buffer.kind == Kind::Registered => Ok(()),
            Some(entry) if entry.freed.is_some() => Err(Misuse::Freed(entry.clone())),
            Some(entry) if address.saturating_add(length) > entry.buffer.range().end => {
                Err(Misuse::Outside(entry.clone()))
            }
            _ => Ok(()),
        }
    }

    /// The live buffer that freeing `address` would end, if it is tracked.
    pub fn check_free(&self, address: u64) -> Result<Option<Kind>, Misuse> {
        match self.find_held(address) {
            Some(entry) if entry.buffer.kind == Kind::GraphOwned => Ok(None),
            Some(entry) if address != entry.buffer.start => Err(Misuse::Outside(entry.clone())),
            Some(entry) if entry.freed.is_some() => Err(Misuse::Freed(entry.clone())),
            entry => Ok(entry.map(|entry| entry.buffer.kind)),
        }
    }

    /// Why the driver may have refused an address that the checks let through.
    pub fn explain_refusal(&self, address: u64) -> Option<Misuse> {
        self.find(address).filter(|entry| entry.freed.is_some()).cloned().map(Misuse::Freed)
    }
}
