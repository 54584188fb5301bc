//! `cuguard run`

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Result, bail};
use clap::ArgMatches;
use cuguard::report::Counts;
use cuguard::settings::Settings;

use super::process::{self, NotRun};
use super::say;
use super::supervisor::Supervisor;

const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(
    Arguments { settings, command }: &Arguments,
    matches: &ArgMatches,
    on_totals: impl FnOnce(Counts),
) -> Result<u8> {
    let (supervisor, program) = (Supervisor::new(settings, matches)?, &command[0]);
    let own = std::env::var_os("PYTHONPATH").filter(|own| !own.is_empty());
    let startup = supervisor.library.parent().map(Into::into);
    let python_path = std::env::join_paths(startup.into_iter().chain(own.iter().flat_map(std::env::split_paths)))?;
    let mut child = Command::new(process::locate(program));
    child.args(&command[1..]).envs(supervisor.variables.iter().cloned()).env("PYTHONPATH", python_path);
    match process::supervise(&mut child, &supervisor) {
        Ok(status) => supervisor.conclude(status, Some(program), on_totals),
        Err(NotRun::CannotCheck(why)) => bail!("cannot check {}: {why}", program.display()),
        Err(NotRun::CannotStart(error)) => {
            say(format_args!("cannot run {}: {error}", program.display()));
            Ok(if error.kind() == std::io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE })
        }
    }
}
