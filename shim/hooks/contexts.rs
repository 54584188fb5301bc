//! The ends of contexts, and the starts and ends of stream captures.

use std::sync::atomic::Ordering::Relaxed;

use super::loading::on_success;
use crate::shim::dispatch::{Call, call_of};
use crate::shim::driver;
use crate::shim::ffi::{Handle, Ptr, Status};
use crate::shim::session::Session;

fn settle(session: &Session, handle: Handle, call: &Call) {
    for context in session.contexts.live().into_iter().filter(|context| context.handle == handle) {
        session.settle(context, call);
        session.count_bad_accesses(context);
    }
}

pub fn destroy(session: &Session, handle: Handle, real: impl FnOnce() -> Status) -> Status {
    settle(session, handle, &call_of!("cuCtxDestroy"));
    let status = real();
    session.end_context(|context| status.is_ok() && context.handle == handle);
    status
}

pub fn retained(session: &Session, status: Status, out: Ptr<Handle>, device: i32) -> Status {
    on_success(status, out, |handle| {
        let mut primaries = session.contexts.primaries.lock();
        let (known, users) = primaries.entry(device).or_default();
        (*known, *users) = (handle, *users + 1);
    })
}

pub fn release_primary(session: &Session, call: &Call, device: i32, real: impl FnOnce() -> Status) -> Status {
    let is_reset = call.name().ends_with("Reset");
    let (handle, users) = session.contexts.primaries.lock().get_mut(&device).map_or((0, 0), |(handle, users)| {
        *users = users.saturating_sub((!is_reset).into());
        (*handle, *users)
    });
    // A release that leaves other users must not wait for their work.
    if is_reset || users == 0 {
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
