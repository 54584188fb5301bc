//! Lets a test runner ask, after each test, what that test did wrong.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use super::dispatch::call_of;
use super::session::Session;

/// Waits for the device, and returns the errors since the last call as text, valid until this thread's next call.
/// Each site is then reported afresh.
#[cfg_attr(cuguard_shim, unsafe(no_mangle))]
extern "C" fn cuguard_checkpoint() -> *const c_char {
    thread_local! {
        static TEXT: RefCell<CString> = RefCell::default();
    }
    let errors = Session::existing().and_then(|session| {
        session.guarded(|| {
            session.contexts.live().into_iter().for_each(|context| session.settle(context, &call_of!("a test's end")));
            session.rearm_checks();
            session.reporter.start_afresh()
        })
    });
    TEXT.set(CString::new(errors.unwrap_or_default()).unwrap_or_default());
    TEXT.with_borrow(|text| text.as_ptr())
}
