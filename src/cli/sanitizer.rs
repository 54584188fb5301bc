//! compute-sanitizer's command line, translated to `cuguard run`'s.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use cuguard::file_names;
use cuguard::finding::counted;

/// Runs a program as `compute-sanitizer --tool memcheck` would.
#[derive(Parser)]
#[command(name = "cuguard", args_override_self = true)]
struct Arguments {
    #[arg(long, value_parser = ["memcheck"])]
    tool: Option<String>,
    #[arg(long, default_value_t = 0)]
    error_exitcode: u8,
    #[arg(long)]
    log_file: Option<PathBuf>,
    #[arg(long)]
    kernel_name: Vec<String>,
    #[arg(long)]
    kernel_name_exclude: Vec<String>,
    #[arg(long, short = 's', default_value_t = 0)]
    launch_skip: u64,
    /// 0 means all
    #[arg(long, short = 'c', default_value_t = 0)]
    launch_count: u64,
    #[arg(long, value_parser = ["full", "no"], default_value = "no")]
    leak_check: String,
    #[arg(long)]
    padding: Option<u32>,
    /// 0 means all
    #[arg(long, default_value_t = 100)]
    print_limit: u64,
    #[arg(long, value_parser = ["all", "application-only"], default_value = "all")]
    target_processes: String,
    #[arg(long, value_parser = ["all", "extended", "explicit", "no"], default_value = "explicit")]
    report_api_errors: String,
    #[arg(long, value_parser = ["context", "kernel"], default_value = "context")]
    destroy_on_device_error: String,
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Commas separate filters, but a regular expression takes all the rest.
fn filters(list: &str) -> Vec<&str> {
    match list.split_once(',').filter(|_| !list.starts_with("regex=")) {
        Some((first, rest)) => [vec![first], filters(rest)].concat(),
        None => vec![list],
    }
}

/// Empties the file, which all processes of the run then append to.
fn start_log(path: &Path) -> Result<File> {
    let opened = File::create(path).and_then(|_| File::options().append(true).open(path));
    opened.with_context(|| format!("cannot write the log {}", path.display()))
}

pub fn run() -> Result<u8> {
    let arguments = Arguments::try_parse()?;
    let path = arguments.log_file.as_deref().map(file_names::expanded);
    let mut out: Box<dyn Write> = match &path {
        Some(path) => Box::new(start_log(path)?),
        None => Box::new(std::io::stderr()),
    };
    // Scripts search for this line.
    super::execute(arguments.translated(path.as_deref()), |totals| {
        _ = out
            .write_all(format!("========= ERROR SUMMARY: {}\n", counted(totals.errors, "error", "errors")).as_bytes())
    })
}

impl Arguments {
    fn translated(self, log: Option<&Path>) -> Vec<OsString> {
        let nonzero = |count: u64| (count != 0).then(|| count.to_string());
        let valued = [
            ("error-exitcode", Some(self.error_exitcode.to_string())),
            ("report-file", log.map(|log| file_names::literal(log).display().to_string())),
            ("launch-skip", nonzero(self.launch_skip)),
            ("launch-count", nonzero(self.launch_count)),
            ("red-zone", self.padding.map(|bytes| bytes.to_string())),
            ("print-limit", nonzero(self.print_limit)),
            ("failed-calls", Some(if self.report_api_errors == "no" { "ignore" } else { "error" }.into())),
        ];
        let switches = [
            ("leak-check", self.leak_check == "full"),
            ("no-children", self.target_processes == "application-only"),
            // With no status for errors, scripts expect the program's own, so it must get to its end.
            ("keep-going", self.destroy_on_device_error == "kernel" || self.error_exitcode == 0),
        ];
        let mut flags: Vec<_> =
            valued.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))).collect();
        flags.extend(switches.into_iter().filter(|(_, is_on)| *is_on).map(|(flag, _)| format!("--{flag}")));
        for (flag, lists) in [("kernel", &self.kernel_name), ("exclude-kernel", &self.kernel_name_exclude)] {
            flags.extend(lists.iter().flat_map(|list| filters(list)).map(|filter| format!("--{flag}={filter}")));
        }
        let start = ["cuguard", "run"].map(String::from).into_iter().chain(flags).chain(["--".into()]);
        start.map(OsString::from).chain(self.command).collect()
    }
}
