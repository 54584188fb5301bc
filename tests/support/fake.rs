//! Client programs over the fake driver.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Outcome, assemble, cuguard, fixture, nvcc, outcome, succeed};

/// The client's builds, by how each finds the driver.
pub const WAYS_IN: [&str; 4] = ["./linked", "./by-dlsym", "./by-proc-address", "./host"];

/// The folder with the fake driver, the clients and their kernels.
pub static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(concat!("fake-", env!("CARGO_CRATE_NAME")));
    std::fs::create_dir_all(&folder).unwrap();
    let plan = Command::new("nvcc").args(["--dryrun", "-c", "none.cu"]).output().expect("scripts/test fetches nvcc");
    let headers =
        String::from_utf8_lossy(&plan.stderr).split('"').find(|word| word.starts_with("-I")).unwrap().to_owned();
    let build = |compiler: &str, source: &str, flags: &str| {
        let mut command = Command::new(compiler);
        succeed(
            command
                .current_dir(&folder)
                .args(["-g", "-w", "-pthread", &headers])
                .arg(fixture(source))
                .args(flags.split(' '))
                .arg("-ldl"),
        );
    };
    build("c++", "fake/libcuda.cpp", "-std=c++17 -shared -fPIC -Wl,-Bsymbolic,-soname,libcuda.so.1 -o libcuda.so.1");
    build("cc", "fake/libnvrtc.c", "-shared -fPIC -o libnvrtc.so");
    build("c++", "fake/client.cpp", "libcuda.so.1 libnvrtc.so -o linked");
    build("c++", "fake/client.cpp", "-DBY_DLSYM -o by-dlsym");
    build("c++", "fake/client.cpp", "-DBY_PROC_ADDRESS -o by-proc-address");
    build("c++", "fake/client.cpp", "-shared -fPIC libcuda.so.1 libnvrtc.so -o plugin.so");
    build("cc", "fake/host.c", "-o host");
    nvcc(fixture("fake/kernels.cu"), "-arch=sm_90 -lineinfo -ptx", &folder.join("kernels.ptx"));
    nvcc(fixture("fake/kernels.cu"), "-arch=sm_90 -cubin", &folder.join("kernels.cubin"));
    folder
});

pub fn over_fake_driver(command: &mut Command) -> &mut Command {
    command.current_dir(&*BUILT).env("LD_LIBRARY_PATH", &*BUILT)
}

pub struct Run {
    pub outcome: Outcome,
    /// What reached the driver.
    pub trace: Vec<String>,
}

impl std::ops::Deref for Run {
    type Target = Outcome;

    fn deref(&self) -> &Outcome {
        &self.outcome
    }
}

/// `line` is what follows `cuguard run`, after any `NAME=value`. Every PTX that reaches the driver must assemble.
pub fn run(line: &str) -> Run {
    let folder = tempfile::tempdir().unwrap();
    let [log, trace, ptx] = ["log", "trace", "ptx"].map(|name| folder.path().join(name));
    std::fs::create_dir(&ptx).unwrap();
    let (variables, words): (Vec<_>, Vec<_>) = line.split(' ').partition(|word| word.contains('='));
    let mut command = cuguard();
    command
        .envs(variables.iter().filter_map(|word| word.split_once('=')))
        .env("FAKE_TRACE", &trace)
        .env("FAKE_PTX", &ptx);
    let outcome = outcome(over_fake_driver(&mut command).args(["run", "--log"]).arg(&log).args(words)).with_log(&log);
    std::fs::read_dir(&ptx)
        .unwrap()
        .collect::<Vec<_>>()
        .into_iter()
        .for_each(|file| drop(assemble(&file.unwrap().path())));
    Run { outcome, trace: std::fs::read_to_string(trace).unwrap_or_default().lines().map(str::to_owned).collect() }
}
