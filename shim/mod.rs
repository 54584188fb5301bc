//! The preloaded library. `unsafe` is confined to where it meets the driver, Python, NVRTC and the operating system.

mod api;
mod blame;
mod buffers;
mod checkpoint;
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
#[cfg(unix)]
mod linux;
mod markers;
mod memos;
mod modules;
mod nvrtc;
mod os;
mod pool_uses;
mod pools;
mod python;
mod regions;
mod reporter;
mod roster;
mod session;
mod stacks;
mod symbols;
mod variants;
#[cfg(windows)]
pub mod windows;
mod words;
mod xids;
mod zones;
