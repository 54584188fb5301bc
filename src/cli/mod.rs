//! The command line: one file for each command.

#[cfg(windows)]
mod attach;
mod doctor;
mod input;
mod inspect;
mod instrument;
#[allow(unsafe_code)]
mod process;
mod report;
mod run;
mod sanitizer;
mod shim;
mod supervisor;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use cuguard::report::Counts;
use cuguard::report::text::inert;
use cuguard::settings::FAILURE_STATUS;

/// Catches memory bugs and bad launches in unmodified CUDA programs.
#[derive(Parser)]
#[command(
    name = "cuguard",
    version,
    after_help = "With no command, cuguard takes the flags of compute-sanitizer --tool memcheck."
)]
enum Command {
    /// Run a program with checks on
    Run(Box<run::Arguments>),
    /// Turn checks on in a running process, which has not used CUDA yet
    #[cfg(windows)]
    Attach(Box<attach::Arguments>),
    /// Merge logs into one report
    Report(report::Arguments),
    /// Give the usual causes of a kind of finding, and their fixes
    Explain { kind: cuguard::finding::Kind },
    /// Test each GPU, and tell a faulty card from a faulty installation
    Doctor(doctor::Arguments),
    /// List a file's kernels, and whether each can be checked
    Inspect(input::Input),
    /// Write a file's kernels as PTX with every check in it; needs no GPU
    Instrument(instrument::Arguments),
    /// Print the path of the library, for setting LD_PRELOAD yourself
    Shim,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn say(message: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "cuguard: {}", inert(&message.to_string()));
}

fn print(text: &[u8]) -> anyhow::Result<()> {
    printed(std::io::stdout().write_all(text))
}

/// A reader that stops early, as `head` does, is no failure.
fn printed(outcome: std::io::Result<()>) -> anyhow::Result<()> {
    match outcome {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// The command, and its own flags as they were given.
fn parse(words: impl IntoIterator<Item = OsString>) -> Result<(Command, ArgMatches), clap::Error> {
    let matches = Command::command().try_get_matches_from(words)?;
    Ok((Command::from_arg_matches(&matches)?, matches.subcommand().map_or(&matches, |own| own.1).clone()))
}

fn completions(shell: clap_complete::Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "cuguard", &mut script);
    script
}

/// `on_totals` sees what a run amounted to.
fn execute(words: impl IntoIterator<Item = OsString>, on_totals: impl FnOnce(Counts)) -> anyhow::Result<u8> {
    match parse(words)? {
        (Command::Run(arguments), matches) => run::run(&arguments, &matches, on_totals),
        #[cfg(windows)]
        (Command::Attach(arguments), matches) => attach::run(&arguments, &matches),
        (Command::Inspect(input), _) => inspect::run(&input).map(|()| 0),
        (Command::Instrument(arguments), _) => instrument::run(&arguments).map(|()| 0),
        (Command::Report(arguments), _) => report::run(&arguments).map(|()| 0),
        (Command::Explain { kind }, _) => print(format!("{kind}: {}\n", kind.explanation()).as_bytes()).map(|()| 0),
        (Command::Doctor(arguments), _) => doctor::run(&arguments),
        (Command::Completions { shell }, _) => print(&completions(shell)).map(|()| 0),
        (Command::Shim, _) => shim::run().map(|()| 0),
    }
}

fn explain_failure(error: anyhow::Error) -> u8 {
    match error.downcast::<clap::Error>() {
        Ok(usage) => {
            _ = usage.print();
            if usage.use_stderr() { FAILURE_STATUS } else { 0 }
        }
        Err(error) => {
            say(format_args!("{error:#}"));
            FAILURE_STATUS
        }
    }
}

/// With no command first, the line is compute-sanitizer's.
pub fn main() -> ExitCode {
    let is_own = |first: &str| {
        Command::has_subcommand(first) || matches!(first, "attach" | "help" | "-h" | "--help" | "-V" | "--version")
    };
    let is_foreign = std::env::args_os().nth(1).is_some_and(|first| !first.to_str().is_some_and(is_own));
    let outcome = if is_foreign { sanitizer::run() } else { execute(std::env::args_os(), drop) };
    ExitCode::from(outcome.unwrap_or_else(explain_failure))
}
