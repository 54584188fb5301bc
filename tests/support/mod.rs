//! What the integration tests share: the toolkit, built fixtures, and running the command.
#![allow(dead_code, reason = "each test file uses a part")]

pub mod fake;
pub mod generator;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

/// Runs a tool that must succeed, and returns what it printed.
pub fn succeed(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; scripts/test fetches the toolkit"));
    assert!(output.status.success(), "{command:?}:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

/// Tests run in the crate's folder.
pub fn fixture(name: &str) -> PathBuf {
    std::path::absolute(Path::new("fixtures").join(name)).unwrap()
}

pub fn nvcc(source: impl AsRef<OsStr>, flags: &str, output: &Path) {
    succeed(Command::new("nvcc").arg("-w").args(flags.split_whitespace()).arg(source).arg("-o").arg(output));
}

/// The PTX for some CUDA C++.
pub fn compile(source: &str, flags: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["kernel.cu", "kernel.ptx"].map(|name| folder.path().join(name));
    std::fs::write(&input, source).unwrap();
    nvcc(input, &format!("-ptx {flags}"), &output);
    std::fs::read_to_string(output).unwrap()
}

/// Has ptxas judge a file, and returns the cubin's path.
pub fn assemble(path: &Path) -> PathBuf {
    let (text, cubin) = (std::fs::read_to_string(path).unwrap(), path.with_extension("cubin"));
    let target = text.lines().find_map(|line| line.strip_prefix(".target ")).unwrap().split(',').next().unwrap();
    // cuguard's own kernels are for older GPUs than this ptxas compiles for.
    succeed(
        Command::new("ptxas").args(["-arch", &target.trim().replace("sm_50", "sm_75")]).arg(path).arg("-o").arg(&cubin),
    );
    cubin
}

/// Whether the command under test is the Windows build, which scripts/test-windows runs under Wine.
pub fn is_windows() -> bool {
    std::env::var_os("CUGUARD_TEST_WINDOWS").is_some()
}

/// The command under test: `CUGUARD_TEST_BINARY` if the tests were built on another machine.
pub fn cuguard() -> Command {
    let own = || std::env::var_os("CUGUARD_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_cuguard").into());
    let mut command = Command::new(if is_windows() { "wine".into() } else { own() });
    command.args(std::env::var_os("CUGUARD_TEST_WINDOWS"));
    command.env("XDG_CACHE_HOME", std::env::temp_dir().join("cuguard-test-cache"));
    command
}

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub log: Vec<Value>,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        // C programs on Windows end their lines with both.
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).replace("\r\n", "\n"));
        Self { status: output.status.code(), stdout, stderr, log: Vec::new() }
    }
}

pub fn outcome(command: &mut Command) -> Outcome {
    command.output().unwrap().into()
}

impl Outcome {
    pub fn with_log(self, path: &Path) -> Self {
        let text = std::fs::read_to_string(path).unwrap_or_default();
        Self { log: text.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), ..self }
    }

    pub fn errors(&self) -> Vec<&Value> {
        self.log.iter().filter(|record| record["severity"] == "error").collect()
    }

    pub fn kinds(&self) -> Vec<&str> {
        self.errors().into_iter().map(|record| record["kind"].as_str().unwrap()).collect()
    }

    /// Proved, checked and watched, from the log's last record.
    pub fn launches(&self) -> [u64; 3] {
        let summary = self
            .log
            .last()
            .filter(|last| last["kind"] == "summary")
            .unwrap_or_else(|| panic!("no summary:\n{}", self.stderr));
        ["proved", "checked", "watched"].map(|tier| summary["launches"][tier].as_u64().unwrap())
    }

    #[track_caller]
    pub fn assert_says(&self, text: &str) {
        assert!(self.stderr.contains(text), "{text:?} is not in:\n{}", self.stderr);
    }
}

/// How many cases a seeded test tries.
pub fn seeds(usual: u64) -> u64 {
    std::env::var("CUGUARD_TEST_SEEDS").map_or(usual, |count| count.parse().unwrap())
}

/// The number of the first line that holds `text`.
pub fn line_of(file: &Path, text: &str) -> u64 {
    std::fs::read_to_string(file).unwrap().lines().position(|line| line.contains(text)).unwrap() as u64 + 1
}
