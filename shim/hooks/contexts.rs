//! The ends of contexts, and the starts and ends of stream captures.

use std::sync::atomic::Ordering::Relaxed;

use super::loading::on_success;
use crate::shim::dispatch::Call;
use crate::shim::driver;
use crate::shim::ffi::{Handle, Ptr, Status};
use crate::shim::session::Session;

fn settle(session: &Session, handle: Handle, call: &Call) {
    session
        .contexts
        .live()
        .into_iter()
        .filter(|context| context.handle == handle)
        .for_each(|context| session.settle(context, call));
}

pub fn destroy(session: &Session, handle: Handle, real: impl FnOnce() -> Status) -> Status {
    settle(session, handle, &Call::new("cuCtxDestroy"));
    let status = real();
    session.end_context(|context| status.is_ok() && context.handle == handle);
    status
}

pub fn retained(session: &Session, status: Status, out: Ptr<Handle>, device: i32) -> Status {
    on_success(status, out, |handle| _ = session.contexts.primaries.lock().insert(device, handle))
}

pub fn release_primary(session: &Session, call: &Call, device: i32, real: impl FnOnce() -> Status) -> Status {
    let handle = session.contexts.primaries.lock().get(&device).copied().unwrap_or_default();
    // A release that leaves other users must not wait for their work.
    if call.name().ends_with("Reset") {
        settle(session, handle, call);
    }
    let status = real();
    if driver::is_primary_context_active(device) == Ok(false) {
        session.end_context(|context| context.handle == handle);
    }
    status
}

pub fn begin_capture(session: &Session, real: impl FnOnce() -> Status) -> Status {
    session.captures.fetch_add(1, Relaxed);
    let status = real();
    session.captures.fetch_sub((!status.is_ok()).into(), Relaxed);
    status
}

/// A capture can end in an error, and an error can leave it going.
pub fn end_capture(session: &Session, stream: Handle, real: impl FnOnce() -> Status) -> Status {
    let was_capturing = session.is_capturing(stream);
    let status = real();
    if was_capturing && !driver::is_capturing(stream) {
        _ = session.captures.try_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }
    status
}
