//! `cuguard instrument`

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use cuguard::analysis::Analysis;
use cuguard::instrument::{Pointers, Policy, Rewritten};
use cuguard::source::demangle;

use super::input::Input;

/// The usual case at run time.
const POLICY: Policy = Policy {
    halts: true,
    pointers: Pointers::Starts,
    max_registers: None,
    is_for_small_grid: false,
    has_tailored_calls: false,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    input: Input,

    /// Write to OUT instead of standard output
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

pub fn run(Arguments { input, output }: &Arguments) -> anyhow::Result<()> {
    let is_input = |output: &Path| {
        output.canonicalize().is_ok_and(|output| input.file.canonicalize().is_ok_and(|input| input == output))
    };
    ensure!(!output.as_deref().is_some_and(is_input), "{}: the output would overwrite the input", input.file.display());
    let (mut rewritten, mut count) = (Rewritten::default(), 0);
    input.each_kernel(|name, program| {
        count += 1;
        let added = program.and_then(|mut program| {
            program.tag_symbols(count);
            let analysis = Analysis::of(&program);
            Ok(rewritten.add(&program, &analysis, &analysis.sites_needing_checks(), POLICY)?)
        });
        added.unwrap_or_else(|why| super::say(format_args!("left out {}: {why}", demangle(name))));
    })?;
    ensure!(!rewritten.is_empty(), "{}: it has no kernel that can be rewritten", input.file.display());
    let Some(path) = output else { return super::printed(write!(std::io::stdout(), "{rewritten}")) };
    std::fs::File::create(path)
        .and_then(|mut file| write!(file, "{rewritten}"))
        .with_context(|| path.display().to_string())
}
