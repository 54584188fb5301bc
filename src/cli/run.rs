//! `cuguard run`

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use clap::{ArgMatches, CommandFactory};
use cuguard::settings::{
    FAILURE_STATUS, LIST_SEPARATOR, LOG_VARIABLE, REPORT_FILE_VARIABLE, SUPERVISOR_VARIABLE, Settings,
};
use cuguard::tally::{self, Total};
use object::read::elf::{ElfFile64, ProgramHeader};

use super::{process, say, shim};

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

pub fn run(Arguments { settings, command }: &Arguments, matches: &ArgMatches) -> Result<u8> {
    let folder = tempfile::Builder::new().prefix("cuguard-").tempdir().context("cannot make a temporary folder")?;
    let library = shim::in_cache().or_else(|error| {
        say(format_args!("{error:#}; using a temporary copy"));
        shim::unpack(&folder.path().join("library"))
    })?;
    let tallies = std::path::absolute(folder.path().join("tallies"))?;
    std::fs::create_dir(&tallies)?;
    let own = |variable| std::env::var_os(variable).filter(|own| !own.is_empty());
    let join = |parts: [Option<OsString>; 2]| Vec::from_iter(parts.into_iter().flatten()).join(OsStr::new(":"));
    let mut child = Command::new(&command[0]);
    child.args(&command[1..]).env(tally::FOLDER_VARIABLE, &tallies);
    child.env("PYTHONPATH", join([library.parent().map(Into::into), own("PYTHONPATH")]));
    // What the user preloads stays first, as AddressSanitizer demands.
    child.env("LD_PRELOAD", join([own("LD_PRELOAD"), Some(library.into())]));
    for flag in Settings::command().get_arguments() {
        let values = matches
            .get_raw(flag.get_id().as_str())
            .map(|values| Vec::from_iter(values).join(OsStr::new(&LIST_SEPARATOR.to_string())));
        child.envs(flag.get_env().zip(values));
    }
    for (variable, file) in [(LOG_VARIABLE, &settings.log), (REPORT_FILE_VARIABLE, &settings.report_file)] {
        child.envs(file.as_deref().map(start_log).transpose()?.map(|file| (variable, file)));
    }
    child.env(SUPERVISOR_VARIABLE, std::process::id().to_string());
    let status = match process::supervise(&mut child) {
        Ok(status) => status,
        Err(error) => {
            say(format_args!("cannot run {}: {error}", command[0].display()));
            return Ok(if error.kind() == std::io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE });
        }
    };
    let total = tally::total(&tallies).context("cannot read the counts")?;
    drop(folder);
    Ok(conclude(settings, &command[0], status, &total))
}

/// Under these, each rank has its own `cuguard run`, and none may empty a log that they share.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];

/// Empties the log, and returns a path that still names it if the program changes its folder.
fn start_log(log: &Path) -> Result<PathBuf> {
    let start = || {
        if !log.to_string_lossy().contains("%p") {
            let is_shared = RANK_VARIABLES.iter().any(|variable| std::env::var_os(variable).is_some());
            std::fs::File::options().write(true).create(true).truncate(!is_shared).open(log)?;
        }
        std::path::absolute(log)
    };
    start().with_context(|| format!("cannot write the log {}", log.display()))
}

fn conclude(settings: &Settings, program: &OsStr, status: ExitStatus, total: &Total) -> u8 {
    if status.signal().is_some() && total.processes > 0 {
        say(format_args!("the program ended by {status}; its last driver calls were:"));
        total.last_calls.iter().for_each(|call| say(format_args!("  {call}")));
    }
    match total.processes {
        0 if let Some(why) = why_not_preloaded(program) => {
            say(format_args!("nothing was checked: {} {why}", program.display()));
            return FAILURE_STATUS;
        }
        0 => say("nothing was checked: the program made no CUDA call"),
        _ if settings.report_file.is_some() => {}
        _ => say(total.counts),
    }
    let is_short = settings.shortfall(total.counts.launches).inspect(|shortfall| say(shortfall)).is_some();
    if let Some(status) = settings.exit_status(total.counts, is_short, total.failures) {
        return status;
    }
    status.signal().inspect(|&signal| process::die_by(signal));
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or_default() as u8
}

fn why_not_preloaded(program: &OsStr) -> Option<&'static str> {
    let searched = std::env::var_os("PATH").filter(|_| !program.as_encoded_bytes().contains(&b'/')).unwrap_or_default();
    let path = std::env::split_paths(&searched).map(|folder| folder.join(program)).find(|path| path.is_file())?;
    let file = std::fs::File::open(path).ok()?;
    let owner = file.metadata().ok()?;
    if owner.mode() & 0o4000 != 0 && owner.uid() != rustix::process::getuid().as_raw() {
        return Some("is setuid, so the loader ignores LD_PRELOAD");
    }
    let cache = object::ReadCache::new(file);
    let elf = ElfFile64::<object::LittleEndian, _>::parse(&cache).ok()?;
    let has_loader =
        elf.elf_program_headers().iter().any(|header| header.p_type(elf.endian()) == object::elf::PT_INTERP);
    (!has_loader && !program.to_string_lossy().contains("ld-linux"))
        .then_some("is statically linked, so nothing can be preloaded into it")
}
