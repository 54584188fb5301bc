//! `cuguard attach`

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ArgMatches;
use cuguard::settings::{KEEP_GOING_VARIABLE, REPORT_FILE_VARIABLE, Settings};

use super::process::Attached;
use super::say;
use super::supervisor::Supervisor;

const RELAY_PERIOD: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,

    /// A process of yours that has not used CUDA yet
    #[arg(value_name = "PID")]
    process: u32,
}

pub fn run(Arguments { settings, process }: &Arguments, matches: &ArgMatches) -> Result<u8> {
    let mut supervisor = Supervisor::new(settings, matches)?;
    // Stopping a session would lose its user's work.
    supervisor.set(KEEP_GOING_VARIABLE, "1");
    // The process may have no console, so what it reports is passed on from a file.
    let relay = supervisor.scratch_file("reports");
    std::fs::write(&relay, "")?;
    let mut reports = std::fs::File::open(&relay)?;
    if settings.report_file.is_none() {
        supervisor.set(REPORT_FILE_VARIABLE, cuguard::file_names::literal(&relay));
    }
    let attached =
        Attached::to(*process, &supervisor).with_context(|| format!("cannot attach to process {process}"))?;
    say(format_args!("attached to process {process}; its reports follow until it ends"));
    let status = loop {
        let ended = attached.wait(RELAY_PERIOD);
        std::io::copy(&mut reports, &mut std::io::stderr()).and_then(|_| std::io::stderr().flush())?;
        if let Some(status) = ended {
            break status;
        }
    };
    drop(reports);
    supervisor.conclude(status, None, drop)
}
