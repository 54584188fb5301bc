//! compute-sanitizer's command line, translated to `cuguard run`'s.

use std::ffi::OsString;

/// Runs a program as `compute-sanitizer --tool memcheck` would.
#[derive(clap::Parser)]
#[command(name = "cuguard", args_override_self = true)]
pub struct Arguments {
    #[arg(long, value_parser = ["memcheck"])]
    tool: Option<String>,
    #[arg(long, default_value_t = 0)]
    error_exitcode: u8,
    #[arg(long)]
    log_file: Option<String>,
    #[arg(long, value_delimiter = ',')]
    kernel_name: Vec<String>,
    #[arg(long, value_delimiter = ',')]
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
    #[arg(long, value_parser = ["all", "explicit", "no"], default_value = "explicit")]
    report_api_errors: String,
    #[arg(long, value_parser = ["context", "kernel"], default_value = "context")]
    destroy_on_device_error: String,
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Arguments {
    pub fn translated(self) -> Vec<OsString> {
        let nonzero = |count: u64| (count != 0).then(|| count.to_string());
        let valued = [
            ("error-exitcode", Some(self.error_exitcode.to_string())),
            ("report-file", self.log_file),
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
        flags.extend(self.kernel_name.iter().map(|filter| format!("--kernel={filter}")));
        flags.extend(self.kernel_name_exclude.iter().map(|filter| format!("--exclude-kernel={filter}")));
        let start = ["cuguard", "run"].map(String::from).into_iter().chain(flags).chain(["--".into()]);
        start.map(OsString::from).chain(self.command).collect()
    }
}
