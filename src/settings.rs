//! What `cuguard run` and the shim are told. Each flag has a variable, which is how the one tells the other.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::FalseyValueParser;

use crate::filter::{KernelFilter, Suppression};
use crate::report::{Counts, Launches};

/// The exit status after any error in the program.
pub const FINDING_STATUS: u8 = 86;
/// The exit status when cuguard itself fails.
pub const FAILURE_STATUS: u8 = 125;

pub const LOG_VARIABLE: &str = "CUGUARD_LOG";
pub const KEEP_GOING_VARIABLE: &str = "CUGUARD_KEEP_GOING";
pub const REPORT_FILE_VARIABLE: &str = "CUGUARD_REPORT_FILE";
/// The id of the `cuguard run` process.
pub const SUPERVISOR_VARIABLE: &str = "CUGUARD_RUN_PID";
/// Between the values of a repeated flag, in its variable.
pub const LIST_SEPARATOR: char = ';';

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Level {
    Ignore,
    Warning,
    Error,
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('%').parse().ok().filter(|share| (0.0..=100.0).contains(share)).ok_or("expected 0 to 100")
}

#[derive(clap::Parser, Clone, Debug)]
#[command(name = "cuguard")]
pub struct Settings {
    /// Write findings and summaries to FILE as JSON lines; %p in the name is the process id, and %q{NAME} a variable
    #[arg(long, env = LOG_VARIABLE, value_name = "FILE")]
    pub log: Option<PathBuf>,

    /// Skip a bad access on the device (a load gives 0) and carry on, instead of stopping the program
    #[arg(long, env = KEEP_GOING_VARIABLE, value_parser = FalseyValueParser::new())]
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

    /// Put each buffer against unmapped memory, so that kernels with no PTX fault on overruns; 2 MiB or more each
    #[arg(long, env = "CUGUARD_GUARD_PAGES", value_parser = FalseyValueParser::new())]
    pub guard_pages: bool,

    /// The least padding after each buffer
    #[arg(long, env = "CUGUARD_RED_ZONE", value_name = "BYTES", default_value_t = crate::memory::RED_ZONE as u32)]
    pub red_zone: u32,

    /// Hide findings that match kind=KIND,kernel=PART,file=PART, or any of the three; implies --keep-going
    #[arg(long, env = "CUGUARD_SUPPRESS", value_name = "RULE", value_delimiter = LIST_SEPARATOR)]
    pub suppress: Vec<Suppression>,

    /// Check only kernels whose mangled name matches: PART, kne=NAME or regex=PATTERN
    #[arg(long, env = "CUGUARD_KERNEL", value_name = "FILTER", value_delimiter = LIST_SEPARATOR)]
    pub kernel: Vec<KernelFilter>,

    /// Do not check kernels that match
    #[arg(long, env = "CUGUARD_EXCLUDE_KERNEL", value_name = "FILTER", value_delimiter = LIST_SEPARATOR)]
    pub exclude_kernel: Vec<KernelFilter>,

    /// Do not check the first N launches that the filters allow
    #[arg(long, env = "CUGUARD_LAUNCH_SKIP", value_name = "N", default_value_t = 0)]
    pub launch_skip: u64,

    /// Check only N launches after those
    #[arg(long, env = "CUGUARD_LAUNCH_COUNT", value_name = "N")]
    pub launch_count: Option<u64>,

    /// Check only the program itself, not the processes that it starts
    #[arg(long, env = "CUGUARD_NO_CHILDREN", value_parser = FalseyValueParser::new())]
    pub no_children: bool,

    /// What a failed driver call counts as, if it is no other finding
    #[arg(long, env = "CUGUARD_FAILED_CALLS", value_name = "LEVEL", value_enum, default_value_t = Level::Warning)]
    pub failed_calls: Level,

    /// Print at most N findings for each process; the log still gets them
    #[arg(long, env = "CUGUARD_PRINT_LIMIT", value_name = "N")]
    pub print_limit: Option<u64>,

    /// Print reports to FILE instead of standard error, named as for --log
    #[arg(long, env = REPORT_FILE_VARIABLE, value_name = "FILE")]
    pub report_file: Option<PathBuf>,

    /// Fail if less than this share of the launches is proved or checked
    #[arg(long, env = "CUGUARD_MIN_COVERAGE", value_name = "PERCENT", value_parser = parse_percent)]
    pub min_coverage: Option<f64>,

    /// The exit status after any error; 0 keeps the program's own
    #[arg(long, env = "CUGUARD_ERROR_EXITCODE", value_name = "STATUS", default_value_t = FINDING_STATUS)]
    pub error_exitcode: u8,
}

impl Settings {
    pub fn from_environment() -> Result<Self, clap::Error> {
        clap::Parser::try_parse_from(["cuguard"])
    }

    /// Whether a bad access on the device stops the program.
    pub fn halts(&self) -> bool {
        !self.keep_going && self.suppress.is_empty()
    }

    pub fn wants_kernel(&self, mangled: &str) -> bool {
        let matches = |filters: &[KernelFilter]| filters.iter().any(|filter| filter.matches(mangled));
        (self.kernel.is_empty() || matches(&self.kernel)) && !matches(&self.exclude_kernel)
    }

    /// Says by how much the launches fall short of `--min-coverage`, if they do.
    pub fn shortfall(&self, launches: Launches) -> Option<String> {
        let share = 100.0 * (launches.proved + launches.checked) as f64 / launches.total().max(1) as f64;
        let wanted = self.min_coverage.filter(|&wanted| share < wanted)?;
        Some(format!(
            "{:.1}% of the launches were proved or checked, and {wanted}% are required",
            (10.0 * share).floor() / 10.0
        ))
    }

    /// The status that must replace the program's own, if any.
    pub fn exit_status(&self, counts: Counts, is_short: bool, failures: u64) -> Option<u8> {
        let has_failed = counts.errors > 0 || is_short;
        Some(self.error_exitcode)
            .filter(|&status| has_failed && status != 0)
            .or((failures > 0).then_some(FAILURE_STATUS))
    }
}
