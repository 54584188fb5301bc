//! Allocations, which get a red zone that the program never sees.

use super::frees::drain_quarantine;
use super::guarded;
use super::loading::on_success;
use crate::memory::{Buffer, Kind, RED_ZONE};
use crate::shim::dispatch::Call;
use crate::shim::ffi::{Handle, Ptr, Status};
use crate::shim::os;
use crate::shim::session::Session;

const RANGE_SIZE_ATTRIBUTE: u32 = 12;
/// An address that the driver never hands out.
const NOWHERE: u64 = 1;

/// Retries with the quarantine given back, since that must never make an allocation fail.
pub fn making_room(session: &Session, real: &dyn Fn() -> Status) -> Status {
    match real() {
        Status::OUT_OF_MEMORY if drain_quarantine(session) => real(),
        status => status,
    }
}

fn track(session: &Session, call: &Call, kind: Kind, start: u64, [size, red_zone]: [u64; 2], stream: Handle) {
    let context = session.context().map_or(0, |context| context.id);
    let buffer = Buffer { start, size, red_zone, kind, context, stream, allocated: call.event() };
    session.buffers.insert(buffer);
}

/// Tries `real` with the padding and then, as that must not make it fail either, without. Returns the padding it got.
fn with_padding(
    session: &Session,
    call: &Call,
    size: u64,
    padding: u64,
    real: &dyn Fn(u64) -> Status,
) -> (Status, u64) {
    let outcome = match making_room(session, &|| real(padding)) {
        status if !status.is_ok() && padding > 0 => (real(0), 0),
        status => (status, padding),
    };
    if !outcome.0.is_ok() && !outcome.0.asks_for_context() {
        let failed = Some((call.event(), size));
        session.buffers.regions.has_null.store(true, std::sync::atomic::Ordering::Relaxed);
        session.buffers.change(|memory| memory.failed_allocation = failed);
    }
    outcome
}

pub fn padded(
    session: &Session,
    call: &Call,
    kind: Kind,
    out: Ptr<u64>,
    size: u64,
    stream: Handle,
    real: &dyn Fn(u64) -> Status,
) -> Status {
    // A captured allocation is a graph's node, and is tracked once that is instantiated.
    if size == 0 || (kind == Kind::StreamOrdered && session.is_capturing(stream)) {
        return real(size);
    }
    if kind == Kind::StreamOrdered {
        session.pool_uses.begin();
    }
    // Where that cannot be had, as when memory is short, the buffer gets a plain red zone.
    if kind == Kind::Device
        && session.settings.guard_pages
        && out.address() != 0
        && let Ok(start) = guarded::allocate(size)
    {
        out.set(start);
        track(session, call, Kind::Guarded, start, [size, guarded::slack(size)], 0);
        return Status::SUCCESS;
    }
    // PyTorch's segments fill whole pages, so padding costs one more, and its tensors have bounds of their own.
    let wanted = if os::is_pool_allocating(size) {
        0
    } else {
        session.buffers.read().red_zone_for(size, session.settings.red_zone)
    };
    let (status, red_zone) = with_padding(session, call, size, wanted, &|padding| real(size + padding));
    on_success(status, out, |start| track(session, call, kind, start, [size, red_zone], stream))
}

/// The pitch is the driver's choice, so the red zone is one more row.
pub fn pitched(
    session: &Session,
    call: &Call,
    out: Ptr<u64>,
    pitch: Ptr<u64>,
    [width, height]: [u64; 2],
    real: &dyn Fn(u64) -> Status,
) -> Status {
    let size = width.saturating_mul(height);
    let is_padded = session.buffers.read().red_zone_for(size, session.settings.red_zone) >= RED_ZONE
        && (height >= 32 || width <= 1 << 20);
    let (status, rows) = with_padding(session, call, size, is_padded.into(), &|rows| real(height + rows));
    on_success(status, out, |start| {
        pitch
            .get()
            .filter(|_| size > 0)
            .inspect(|pitch| track(session, call, Kind::Device, start, [pitch * height, pitch * rows], 0));
    })
}

/// Memory whose extent the program chose.
pub fn adopted(session: &Session, call: &Call, status: Status, kind: Kind, start: u64, size: u64) -> Status {
    status.is_ok().then(|| track(session, call, kind, start, [size, 0], 0));
    status
}

pub fn hide_red_zone(session: &Session, status: Status, address: u64, size: Ptr<u64>) -> Status {
    on_success(status, size, |reported| {
        let memory = session.buffers.read();
        let padded = memory.find_held(address).filter(|entry| entry.buffer.size + entry.buffer.red_zone == reported);
        padded.inspect(|entry| size.set(entry.buffer.size));
    })
}

/// Answers questions about a pointer as if there were no red zones and no quarantine.
pub fn described(
    session: &Session,
    address: u64,
    asked: impl IntoIterator<Item = (u32, Ptr<u64>)>,
    real: impl FnOnce(u64) -> Status,
) -> Status {
    let is_quarantined = session.buffers.read().is_quarantined(address);
    let status = real(if is_quarantined { NOWHERE } else { address });
    for (_, size) in asked.into_iter().filter(|(attribute, _)| *attribute == RANGE_SIZE_ATTRIBUTE) {
        hide_red_zone(session, status, address, size);
    }
    status
}
