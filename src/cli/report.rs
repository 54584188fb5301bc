//! `cuguard report`

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use cuguard::report::merge::Report;
use cuguard::report::{ci, html, log, text};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Sarif,
    Junit,
    Html,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Logs written by `cuguard run --log`
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,

    /// What to write to standard output
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

pub fn run(Arguments { logs, format }: &Arguments) -> anyhow::Result<()> {
    let mut lines = Vec::new();
    for path in logs {
        let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
        let (records, cut_off) = log::read(&bytes).map_err(|error| anyhow!("{}:{error}", path.display()))?;
        for line in cut_off {
            super::say(format_args!("{}:{line}: a record is cut off, and is left out", path.display()));
        }
        lines.extend(records);
    }
    let report = Report::of(lines);
    let output = match format {
        Format::Text => {
            let colour = text::wants_colour(&std::io::stdout());
            let findings =
                String::from_iter(report.findings.iter().map(|group| text::finding(&group.described(), colour)));
            format!("{findings}{}cuguard: {}\n", text::gaps(&report.unchecked), report.counts)
        }
        Format::Json => serde_json::to_string_pretty(&report)? + "\n",
        Format::Sarif => format!("{:#}\n", ci::sarif(&report)),
        Format::Junit => ci::junit(&report),
        Format::Html => html::page(&report),
    };
    super::print(output.as_bytes())
}
