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

/// How each record starts. Inside a string, the quotes would be escaped.
const START: &str = "{\"format\":";

/// The whole records, and the numbers of the lines that hold one that was cut off.
pub fn read(bytes: &[u8]) -> Result<(Vec<Line<Record>>, Vec<usize>), LogError> {
    let (text, mut records, mut cut_off) = (crate::source::decode(bytes), Vec::new(), Vec::new());
    // Logs that were joined keep each one's byte-order mark.
    let lines = (1..).zip(text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()));
    let mut lines = lines.filter(|(_, line)| !line.is_empty()).peekable();
    while let Some((line, text)) = lines.next() {
        let mut add = |fields| interpret(fields).map(|record| records.push(record));
        let outcome = match serde_json::from_str(text) {
            Ok(fields) => add(fields),
            Err(error) => {
                // The next writer carries on in the line where one was killed.
                let pieces = split_before_records(text);
                let (is_final, last) = (lines.peek().is_none(), pieces.len() - 1);
                pieces.into_iter().enumerate().try_for_each(|(nth, piece)| match serde_json::from_str(piece) {
                    Ok(fields) => add(fields),
                    Err(own) if own.is_eof() && piece.starts_with('{') && (is_final || nth < last) => {
                        cut_off.push(line);
                        Ok(())
                    }
                    Err(_) => Err(format!("not a JSON object, at column {}", error.column())),
                })
            }
        };
        outcome.map_err(|problem| LogError { line, problem })?;
    }
    Ok((records, cut_off))
}

fn split_before_records(line: &str) -> Vec<&str> {
    let starts = line.match_indices(START).map(|(start, _)| start).filter(|&start| start > 0);
    let mut from = 0;
    starts.chain([line.len()]).map(|to| &line[std::mem::replace(&mut from, to)..to]).collect()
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
