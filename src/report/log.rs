//! Writes and reads the log's lines. docs/log.md describes them.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Summary;
use crate::finding::Finding;

/// Raised when a field changes its meaning; new fields do not raise it.
pub const FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Line<T> {
    #[serde(default)]
    pub format: u32,
    #[serde(default)]
    pub pid: u32,
    /// Microseconds since 1970.
    #[serde(default)]
    pub time: u64,
    #[serde(flatten)]
    pub record: T,
}

#[derive(Debug)]
pub enum Record {
    Finding(Box<Finding>),
    Summary(Summary),
}

#[derive(Serialize)]
struct Closing<'s> {
    kind: &'static str,
    message: String,
    #[serde(flatten)]
    summary: &'s Summary,
}

fn line(record: impl Serialize) -> String {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
    let line = Line { format: FORMAT, pid: std::process::id(), time, record };
    serde_json::to_string(&line).expect("records hold only strings, numbers and lists") + "\n"
}

pub fn finding_line(finding: &Finding) -> String {
    line(finding)
}

pub fn summary_line(summary: &Summary) -> String {
    line(Closing { kind: "summary", message: summary.counts.to_string(), summary })
}

#[derive(Debug, thiserror::Error)]
#[error("{line}: {problem}")]
pub struct LogError {
    pub line: usize,
    pub problem: String,
}

/// The whole records, and the number of the last line if it was cut off.
pub fn read(bytes: &[u8]) -> Result<(Vec<Line<Record>>, Option<usize>), LogError> {
    let (text, mut records) = (crate::source::decode(bytes), Vec::new());
    // Logs that were joined keep each one's byte-order mark.
    let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()));
    let mut lines = lines.filter(|(_, line)| !line.is_empty()).peekable();
    while let Some((line, text)) = lines.next() {
        match serde_json::from_str(text) {
            Err(error) if error.is_eof() && lines.peek().is_none() && text.starts_with('{') => {
                return Ok((records, Some(line)));
            }
            Err(error) => {
                return Err(LogError { line, problem: format!("not a JSON object, at column {}", error.column()) });
            }
            Ok(fields) => records.push(interpret(fields).map_err(|problem| LogError { line, problem })?),
        }
    }
    Ok((records, None))
}

fn interpret(fields: Value) -> Result<Line<Record>, String> {
    let Line { format, pid, time, record } = Line::<Value>::deserialize(fields).map_err(|error| error.to_string())?;
    if format > FORMAT {
        return Err(format!("format {format} needs a newer cuguard"));
    }
    let record = match record["kind"].as_str() {
        Some("summary") => Summary::deserialize(record).map(Record::Summary),
        _ => Box::deserialize(record).map(Record::Finding),
    };
    Ok(Line { format, pid, time, record: record.map_err(|error| error.to_string())? })
}
