//! What `run` and `attach` share: telling the library its settings, and the verdict on all processes together.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Context, Result};
use clap::{ArgMatches, CommandFactory};
use cuguard::report::Counts;
use cuguard::settings::{
    FAILURE_STATUS, LIST_SEPARATOR, LOG_VARIABLE, REPORT_FILE_VARIABLE, SUPERVISOR_VARIABLE, Settings,
};
use cuguard::{file_names, tally};
use tempfile::TempDir;

use super::{process, say, shim};

/// Under these, each rank has its own `cuguard run`, and none may empty a log that they share.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];
/// On Linux, this has room when the disk has none.
const IN_MEMORY: &str = "/dev/shm";
const TALLIES: &str = "tallies";

pub struct Supervisor<'s> {
    pub settings: &'s Settings,
    pub library: PathBuf,
    pub variables: Vec<(OsString, OsString)>,
    folder: TempDir,
}

/// Empties the log, and returns a pattern that still names it if the program changes its folder.
fn start_log(log: &Path) -> Result<PathBuf> {
    let start = || {
        if file_names::is_fixed(log) {
            let is_shared = RANK_VARIABLES.iter().any(|variable| std::env::var_os(variable).is_some());
            std::fs::File::options().write(true).create(true).truncate(!is_shared).open(file_names::expanded(log))?;
        }
        std::io::Result::Ok(file_names::literal(&std::env::current_dir().unwrap_or_default()).join(log))
    };
    start().with_context(|| format!("cannot write the log {}", log.display()))
}

/// Makes the run's own folder, and unpacks the library into it unless that is `cached`.
fn prepare_folder(parent: &Path, cached: Option<PathBuf>) -> Result<(TempDir, PathBuf)> {
    let prepare = || {
        let folder = tempfile::Builder::new().prefix("cuguard-").tempdir_in(parent)?;
        std::fs::create_dir(folder.path().join(TALLIES))?;
        // A full disk still takes folders.
        tempfile::tempfile_in(&folder)?.write_all(&vec![0; 8 * tally::WORDS])?;
        let library = cached.map_or_else(|| shim::unpack(&folder.path().join("library")), Ok)?;
        anyhow::Ok((folder, library))
    };
    prepare().with_context(|| format!("cannot write to {}", parent.display()))
}

impl<'s> Supervisor<'s> {
    pub fn new(settings: &'s Settings, matches: &ArgMatches) -> Result<Self> {
        let cached = shim::in_cache().inspect_err(|error| say(format_args!("{error:#}; using a temporary copy"))).ok();
        let (folder, library) = prepare_folder(&std::env::temp_dir(), cached.clone()).or_else(|error| {
            let in_memory = prepare_folder(Path::new(IN_MEMORY), cached);
            in_memory.inspect(|_| say(format_args!("{error:#}; using {IN_MEMORY}"))).map_err(|_| error)
        })?;
        let mut this = Self { settings, library, variables: Vec::new(), folder };
        this.set(tally::FOLDER_VARIABLE, this.scratch_file(TALLIES));
        this.set(SUPERVISOR_VARIABLE, std::process::id().to_string());
        for flag in Settings::command().get_arguments() {
            if let Some((variable, values)) = flag.get_env().zip(matches.get_raw(flag.get_id().as_str())) {
                this.set(variable, Vec::from_iter(values).join(OsStr::new(&LIST_SEPARATOR.to_string())));
            }
        }
        for (variable, file) in [(LOG_VARIABLE, &settings.log), (REPORT_FILE_VARIABLE, &settings.report_file)] {
            file.as_deref().map(start_log).transpose()?.into_iter().for_each(|file| this.set(variable, file));
        }
        Ok(this)
    }

    pub fn set(&mut self, variable: impl AsRef<OsStr>, value: impl AsRef<OsStr>) {
        self.variables.retain(|(earlier, _)| earlier != variable.as_ref());
        self.variables.push((variable.as_ref().into(), value.as_ref().into()));
    }

    /// A path that is removed when the run ends.
    pub fn scratch_file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Prints the totals, shows them to `also`, and returns the status to exit with.
    pub fn conclude(self, status: ExitStatus, program: Option<&OsStr>, also: impl FnOnce(Counts)) -> Result<u8> {
        let total = tally::total(&self.scratch_file(TALLIES)).context("cannot read the counts")?;
        let has_report_file = self.variables.iter().any(|(variable, _)| variable == REPORT_FILE_VARIABLE);
        drop(self.folder);
        if process::was_killed(status) && total.processes > 0 {
            say(format_args!("the program ended by {status}; its last driver calls were:"));
            total.last_calls().iter().for_each(|call| say(format_args!("  {call}")));
        }
        match total.processes {
            0 if let Some((program, why)) = program.zip(program.and_then(process::why_not_loaded)) => {
                say(format_args!("nothing was checked: {} {why}", program.display()));
                return Ok(FAILURE_STATUS);
            }
            0 => say("nothing was checked: the program made no CUDA call"),
            _ if has_report_file => {}
            _ => say(total.counts),
        }
        (total.processes > 0).then(|| also(total.counts));
        let is_short = self.settings.shortfall(total.counts.launches).inspect(|shortfall| say(shortfall)).is_some();
        Ok(self
            .settings
            .exit_status(total.counts, is_short, total.failures)
            .unwrap_or_else(|| process::pass_on(status)))
    }
}
