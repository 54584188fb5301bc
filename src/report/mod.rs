//! Findings and summaries as text for people, and as JSON lines for programs.

pub mod ci;
pub mod html;
pub mod log;
pub mod merge;
mod summary;
pub mod text;

pub use summary::{Counts, Launches, Summary, Unchecked};
