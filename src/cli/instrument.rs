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
    let kernels = input.map_kernels(&|position, mut program| {
        program.tag_symbols(position + 1);
        let analysis = Analysis::of(&program);
        Rewritten::of(&program, &analysis, &analysis.sites_needing_checks(), POLICY)
    })?;
    let kept = kernels.into_iter().filter_map(|(name, rewritten)| {
        rewritten.inspect_err(|why| super::say(format_args!("left out {}: {why}", demangle(&name)))).ok()
    });
    let rewritten = kept
        .reduce(Rewritten::join)
        .with_context(|| format!("{}: it has no kernel that can be rewritten", input.file.display()))?;
    let Some(path) = output else { return super::printed(write!(std::io::stdout(), "{rewritten}")) };
    std::fs::File::create(path)
        .and_then(|mut file| write!(file, "{rewritten}"))
        .with_context(|| path.display().to_string())
}
