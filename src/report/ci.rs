//! A report as SARIF and as JUnit XML.

use std::collections::BTreeSet;
use std::fmt::Write;

use html_escape::encode_quoted_attribute;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::merge::{Group, Report};
use super::text;
use crate::finding::Severity;

const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// Code scanning matches files by their path in the repository, so those under the current folder are relative.
fn uri(file: &str) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    let path = std::path::Path::new(file).strip_prefix(here).map_or(file.into(), |inside| inside.to_string_lossy());
    let path = path.replace('\\', "/");
    match path.split_once(":/").filter(|(drive, _)| matches!(drive.as_bytes(), [b'A'..=b'Z' | b'a'..=b'z'])) {
        Some((drive, rest)) => format!("file:///{drive}:/{}", utf8_percent_encode(rest, IN_PATH)),
        None => {
            format!("{}{}", if path.starts_with('/') { "file://" } else { "" }, utf8_percent_encode(&path, IN_PATH))
        }
    }
}

fn sarif_result(group: &Group) -> Value {
    let finding = group.described();
    let notes = finding.notes.iter().map(|note| format!("\n{}: {}", note.label, note.text));
    // SARIF reads brackets as links.
    let message =
        notes.fold(finding.message.clone(), |text, note| text + &note).replace('[', "\\[").replace(']', "\\]");
    let place = finding.file.as_ref().zip(finding.line.filter(|&line| line > 0));
    let location = place.map(|(file, line)| json!({"physicalLocation": {"artifactLocation": {"uri": uri(file)}, "region": {"startLine": line}}}));
    json!({
        "ruleId": finding.kind,
        "level": finding.severity,
        "message": {"text": message},
        "locations": Vec::from_iter(location),
        "occurrenceCount": group.count,
    })
}

pub fn sarif(report: &Report) -> Value {
    let kinds = BTreeSet::from_iter(report.findings.iter().map(|group| group.finding.kind));
    let rules: Vec<_> =
        kinds.into_iter().map(|kind| json!({"id": kind, "fullDescription": {"text": kind.explanation()}})).collect();
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {"name": "cuguard", "version": env!("CARGO_PKG_VERSION"), "rules": rules}},
            "results": Vec::from_iter(report.findings.iter().map(sarif_result)),
            "properties": {"launches": report.counts.launches, "unchecked": report.unchecked},
        }],
    })
}

pub fn junit(report: &Report) -> String {
    let escaped = |text: &str| encode_quoted_attribute(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    let failures = report.findings.iter().filter(|group| group.finding.severity == Severity::Error).count();
    let mut xml = String::from("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n");
    _ = writeln!(xml, "<testsuite name=\"cuguard\" tests=\"{}\" failures=\"{failures}\">", report.findings.len() + 1);
    for finding in report.findings.iter().map(Group::described) {
        let place = finding
            .file
            .as_ref()
            .zip(finding.line)
            .map(|(file, line)| format!(" at {file}:{line}"))
            .unwrap_or_default();
        let [name, class, message] =
            [&format!("{}{place}", finding.kind), finding.kernel.as_deref().unwrap_or("host"), &finding.message]
                .map(|text| escaped(&text::inert(text)));
        let (kind, body) = (finding.kind, escaped(&text::finding(&finding, false)));
        let outcome = match finding.severity {
            Severity::Error => format!("<failure type=\"{kind}\" message=\"{message}\">{body}</failure>"),
            Severity::Warning => format!("<system-out>{body}</system-out>"),
        };
        _ = writeln!(xml, "<testcase name=\"{name}\" classname=\"{class}\">{outcome}</testcase>");
    }
    let coverage = escaped(&format!("{}{}", text::gaps(&report.unchecked), report.counts));
    xml + &format!(
        "<testcase name=\"coverage\" classname=\"cuguard\"><system-out>{coverage}</system-out></testcase>\n</testsuite>\n</testsuites>\n"
    )
}
