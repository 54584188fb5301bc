//! What `cuguard run` and the shim are told. Each flag has a variable, which is how the one tells the other.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::FalseyValueParser;

/// The exit status after any error in the program.
pub const FINDING_STATUS: u8 = 86;
/// The exit status when cuguard itself fails.
pub const FAILURE_STATUS: u8 = 125;

pub const LOG_VARIABLE: &str = "CUGUARD_LOG";

#[derive(clap::Parser, Clone, Debug)]
#[command(name = "cuguard")]
pub struct Settings {
    /// Write findings and summaries to FILE as JSON lines; %p in the name is the process id
    #[arg(long, env = LOG_VARIABLE, value_name = "FILE")]
    pub log: Option<PathBuf>,

    /// Skip a bad access on the device (a load gives 0) and carry on, instead of stopping the program
    #[arg(long, env = "CUGUARD_KEEP_GOING", value_parser = FalseyValueParser::new())]
    pub keep_going: bool,

    /// Check every access on the device, even where the host could prove it safe
    #[arg(long, env = "CUGUARD_NO_PROOFS", value_parser = FalseyValueParser::new())]
    pub no_proofs: bool,

    /// Report buffers that were never freed
    #[arg(long, env = "CUGUARD_LEAK_CHECK", value_parser = FalseyValueParser::new())]
    pub leak_check: bool,

    /// Report a kernel that runs for longer than this, such as 2s or 500ms
    #[arg(long, env = "CUGUARD_WATCHDOG", value_name = "TIME", value_parser = humantime::parse_duration)]
    pub watchdog: Option<Duration>,

    /// Say which tier each kernel gets, and which access stopped its proof
    #[arg(long, short, env = "CUGUARD_VERBOSE", value_parser = FalseyValueParser::new())]
    pub verbose: bool,

    /// The exit status after any error; 0 keeps the program's own
    #[arg(long, env = "CUGUARD_ERROR_EXITCODE", value_name = "STATUS", default_value_t = FINDING_STATUS)]
    pub error_exitcode: u8,
}

impl Settings {
    pub fn from_environment() -> Result<Self, clap::Error> {
        clap::Parser::try_parse_from(["cuguard"])
    }

    /// The status that must replace the program's own, if any.
    pub fn exit_status(&self, errors: u64, failures: u64) -> Option<u8> {
        Some(self.error_exitcode)
            .filter(|&status| errors > 0 && status != 0)
            .or((failures > 0).then_some(FAILURE_STATUS))
    }

    pub fn log_for(&self, pid: u32) -> Option<PathBuf> {
        let log = self.log.as_ref()?;
        Some(log.to_str().map_or_else(|| log.clone(), |name| name.replace("%p", &pid.to_string()).into()))
    }
}
