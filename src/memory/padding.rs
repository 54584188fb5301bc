//! How large a red zone each allocation gets, so that they never cost much device memory.

use super::Buffer;

/// The least that a padded buffer gets by default. It lies after the buffer, so that its start stays the driver's own.
pub const RED_ZONE: u64 = 256;
/// The driver packs small buffers at this step into pages, and gives large ones whole pages.
const GRANULE: u64 = 512;
pub const PAGE: u64 = 2 << 20;
/// Red zones may always cost this much, and beyond it one part in `SHARE` of what the program uses.
const FREE_ALLOWANCE: u64 = 128 << 20;
const SHARE: u64 = 32;

/// The device memory that an allocation really takes.
pub fn footprint(size: u64) -> u64 {
    match size.next_multiple_of(GRANULE) {
        packed @ 1..=PAGE => PAGE / (PAGE / packed),
        large => large.next_multiple_of(PAGE),
    }
}

#[derive(Default)]
pub(super) struct Budget {
    used: u64,
    wasted: u64,
}

fn cost(size: u64, red_zone: u64) -> u64 {
    footprint(size + red_zone) - footprint(size)
}

impl Budget {
    pub fn red_zone_for(&self, size: u64, least: u64) -> u64 {
        let Some(size) = Some(size).filter(|size| (1..1 << 56).contains(size)) else { return 0 };
        let wanted = (size + least).next_multiple_of(GRANULE) - size;
        let is_affordable = self.wasted + cost(size, wanted) <= FREE_ALLOWANCE.max((self.used + size) / SHARE);
        if is_affordable { wanted } else { size.next_multiple_of(GRANULE) - size }
    }

    pub fn add(&mut self, buffer: &Buffer) {
        self.used += buffer.size;
        self.wasted += cost(buffer.size, buffer.red_zone);
    }

    pub fn remove(&mut self, buffer: &Buffer) {
        self.used -= buffer.size;
        self.wasted -= cost(buffer.size, buffer.red_zone);
    }
}
