//! cuguard catches memory bugs and bad launches in unmodified CUDA programs.
//!
//! Data flows one way: image, PTX, program, analysis, and then a proof or a rewritten kernel; and launch, plan,
//! record, finding, report. Only `shim` talks to the driver.

#![cfg_attr(windows, allow(clippy::missing_const_for_thread_local, reason = "it also fires on those that are const"))]

mod allowance;
pub mod analysis;
pub mod cache;
pub mod doctor;
pub mod file_names;
pub mod filter;
pub mod finding;
pub mod image;
pub mod instrument;
pub mod kernel;
pub mod launch;
pub mod memory;
pub mod program;
pub mod proof;
pub mod ptx;
pub mod recorder;
pub mod report;
pub mod settings;
#[path = "../shim/mod.rs"]
#[allow(unsafe_code)]
#[cfg_attr(
    not(cuguard_shim),
    allow(dead_code, reason = "its entry points are only exported from the preloaded library")
)]
mod shim;
pub mod source;
pub mod stack;
pub mod tally;

#[cfg(windows)]
pub use shim::windows::inject;
