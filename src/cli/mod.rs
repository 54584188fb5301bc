//! The command line: one file for each command.

mod input;
mod inspect;
mod instrument;
#[allow(unsafe_code)]
mod process;
mod run;
mod shim;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use cuguard::report::text::inert;
use cuguard::settings::FAILURE_STATUS;

/// Catches memory bugs and bad launches in unmodified CUDA programs.
#[derive(Parser)]
#[command(name = "cuguard", version)]
enum Command {
    /// Run a program with checks on
    Run(run::Arguments),
    /// List a file's kernels, and whether each can be checked
    Inspect(input::Input),
    /// Write a file's kernels as PTX with every check in it; needs no GPU
    Instrument(instrument::Arguments),
    /// Print the path of the library, for setting LD_PRELOAD yourself
    Shim,
}

fn say(message: impl std::fmt::Display) {
    _ = writeln!(std::io::stderr(), "cuguard: {}", inert(&message.to_string()));
}

/// A reader that stops early, as `head` does, is no failure.
fn print(text: &[u8]) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn main() -> ExitCode {
    let parsed =
        Command::command().try_get_matches().and_then(|matches| Ok((Command::from_arg_matches(&matches)?, matches)));
    let outcome = match parsed {
        Ok((Command::Run(arguments), matches)) => {
            run::run(&arguments, matches.subcommand().map_or(&matches, |run| run.1))
        }
        Ok((Command::Inspect(input), _)) => inspect::run(&input).map(|()| 0),
        Ok((Command::Instrument(arguments), _)) => instrument::run(&arguments).map(|()| 0),
        Ok((Command::Shim, _)) => shim::run().map(|()| 0),
        Err(error) => {
            _ = error.print();
            Ok(if error.use_stderr() { FAILURE_STATUS } else { 0 })
        }
    };
    ExitCode::from(outcome.inspect_err(|error| say(format_args!("{error:#}"))).unwrap_or(FAILURE_STATUS))
}
