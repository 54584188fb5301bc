//! The preloaded library. `unsafe` is confined to `api`, `driver`, `ffi`, `interpose`, `os`, `pools` and `unwind`.

mod api;
mod blame;
mod buffers;
mod context;
mod device;
mod dispatch;
mod driver;
pub mod examine;
mod exit;
mod failures;
mod faults;
mod ffi;
mod history;
mod hooks;
mod interpose;
mod kernels;
mod modules;
mod os;
mod pools;
mod reporter;
mod session;
mod symbols;
mod unwind;
mod variants;
mod xids;
mod zones;
