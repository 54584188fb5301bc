//! The log's lines. docs/log.md describes them.

use serde::Serialize;

use super::Summary;
use crate::finding::Finding;

/// Raised when a field changes its meaning; new fields do not raise it.
pub const FORMAT: u32 = 1;

#[derive(Serialize)]
struct Line<T> {
    format: u32,
    pid: u32,
    #[serde(flatten)]
    record: T,
}

#[derive(Serialize)]
struct Closing<'s> {
    kind: &'static str,
    message: String,
    #[serde(flatten)]
    summary: &'s Summary,
}

fn line(pid: u32, record: impl Serialize) -> String {
    serde_json::to_string(&Line { format: FORMAT, pid, record }).expect("records hold only strings, numbers and lists")
        + "\n"
}

pub fn finding_line(pid: u32, finding: &Finding) -> String {
    line(pid, finding)
}

pub fn summary_line(pid: u32, summary: &Summary) -> String {
    line(pid, Closing { kind: "summary", message: summary.counts.to_string(), summary })
}
