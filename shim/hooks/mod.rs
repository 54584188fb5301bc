//! What each hooked call does around the driver's own function.

pub mod allocations;
pub mod contexts;
pub mod copies;
pub mod frees;
mod graph_nodes;
pub mod graphs;
mod guarded;
pub mod launch;
pub mod loading;
mod watched;
