//! Findings and summaries as text for people, and as JSON lines for programs.

pub mod log;
mod summary;
pub mod text;

pub use summary::{Counts, Launches, Summary, Unchecked};
