//! A report as one self-contained page.

use std::fmt::Write;

use super::merge::Report;
use super::{Launches, text};
use crate::finding::{Extent, Finding};

const CONTEXT_LINES: u32 = 2;

fn escaped(text: impl ToString) -> String {
    html_escape::encode_quoted_attribute(&text::inert(&text.to_string())).into()
}

/// The buffer as a bar, and the access beside or on it. Distances outside are not to scale.
fn picture(Extent { offset, size, buffer_size }: Extent) -> String {
    let (left, width) = (150.0, 300.0);
    let gap = |distance: f64| (distance.max(1.0).log2() * 4.0).min(100.0);
    let x = match offset as f64 {
        before if before < 0.0 => left - 10.0 - gap(-before - size as f64),
        after if after >= buffer_size as f64 => left + width + gap(after - buffer_size as f64),
        inside => (left + inside / buffer_size as f64 * width).min(left + width - 5.0),
    };
    format!(
        "<svg viewBox=\"0 0 620 54\" role=\"img\"><rect x=\"{left}\" y=\"22\" width=\"{width}\" height=\"26\" fill=\"#4682b466\"/>\
         <text x=\"300\" y=\"39\" text-anchor=\"middle\">{buffer_size} bytes</text><rect x=\"{x:.0}\" y=\"18\" width=\"10\" height=\"34\" fill=\"#d1242f\"/>\
         <text x=\"{:.0}\" y=\"12\" text-anchor=\"middle\">{size} at offset {offset}</text></svg>",
        x.clamp(90.0, 530.0) + 5.0
    )
}

fn section(finding: &Finding, page: &mut String) {
    let severity = finding.severity;
    _ = write!(
        page,
        "<section class=\"{severity}\"><h3><span>{severity}[{}]</span> {}</h3>",
        finding.kind,
        escaped(&finding.message)
    );
    if let Some((file, line)) = finding.file.as_ref().zip(finding.line) {
        _ = write!(page, "<p><code>{}:{line}</code></p>", escaped(file));
        let show = |(number, source): (u32, String)| {
            let tag = if number == line { "mark" } else { "span" };
            format!("<{tag}>{number:>5} | {}</{tag}>\n", escaped(source))
        };
        let near = text::source_lines(file, line.saturating_sub(CONTEXT_LINES)..=line.saturating_add(CONTEXT_LINES));
        page.extend(
            (!near.is_empty()).then(|| format!("<pre>{}</pre>", String::from_iter(near.into_iter().map(show)))),
        );
    }
    page.extend(finding.extent.map(picture));
    let notes =
        finding.notes.iter().map(|note| format!("<dt>{}</dt><dd>{}</dd>", escaped(&note.label), escaped(&note.text)));
    _ = write!(page, "<dl>{}</dl>", String::from_iter(notes));
    if !finding.calls.is_empty() {
        let calls = String::from_iter(finding.calls.iter().map(|call| escaped(call) + "\n"));
        _ = write!(page, "<details><summary>The calls that led up to it</summary><pre>{calls}</pre></details>");
    }
    page.push_str("</section>\n");
}

pub fn page(report: &Report) -> String {
    let mut page = format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\
         <title>cuguard report</title><style>{}</style>\n<h1>cuguard report</h1><p>{}</p>\n",
        include_str!("page.css"),
        report.counts
    );
    report.findings.iter().for_each(|group| section(&group.described(), &mut page));
    page.push_str("<h2>Coverage</h2><table><tr><th>Kernel</th><th>Proved</th><th>Checked</th><th>Watched</th></tr>\n");
    for (name, Launches { proved, checked, watched }) in &report.kernels {
        _ = writeln!(page, "<tr><td>{}</td><td>{proved}</td><td>{checked}</td><td>{watched}</td></tr>", escaped(name));
    }
    page.push_str("</table><ul>\n");
    for gap in &report.unchecked {
        let kernel =
            gap.kernel.as_ref().map(|kernel| format!("<code>{}</code>: ", escaped(kernel))).unwrap_or_default();
        _ = writeln!(page, "<li>{kernel}{}</li>", escaped(&gap.reason));
    }
    page + "</ul></html>\n"
}
