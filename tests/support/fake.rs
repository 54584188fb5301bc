//! Client programs over the fake driver.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::{Outcome, assemble, cuguard, fixture, is_windows, nvcc, outcome, succeed};

/// The client's builds, by how each finds the driver.
pub const WAYS_IN: [&str; 4] = ["./linked", "./by-dlsym", "./by-proc-address", "./host"];

/// Each line is a source in fixtures/fake, and then its flags.
const FOR_LINUX: &str = "
    libcuda.cpp -shared -Wl,-Bsymbolic,-soname,libcuda.so.1 -o libcuda.so.1
    libnvrtc.c -shared -o libnvrtc.so
    libnvml.c -shared -o libnvidia-ml.so.1
    client.cpp libcuda.so.1 libnvrtc.so -o linked
    client.cpp -DBY_DLSYM -o by-dlsym
    client.cpp -DBY_PROC_ADDRESS -o by-proc-address
    client.cpp -shared libcuda.so.1 libnvrtc.so -o libplugin.so
    libc10_cuda.cpp -shared libcuda.so.1 -o libc10_cuda.so
    libtorch_client.cpp -fPIE libcuda.so.1 libc10_cuda.so -o libtorch-client
    host.c -o host
    plain.c -o plain";

/// The plug-in has DWARF instead of a PDB, as MinGW's builds do.
const FOR_WINDOWS: &str = "
    libcuda.cpp -shared -Wl,--out-implib,nvcuda.lib -o nvcuda.dll
    libnvrtc.c -shared -Wl,--out-implib,nvrtc.lib -o nvrtc.dll
    libnvml.c -shared -o nvml.dll
    client.cpp -gcodeview -Wl,--pdb= nvcuda.lib nvrtc.lib -o linked.exe
    client.cpp -gcodeview -Wl,--pdb= -DBY_DLSYM -o by-dlsym.exe
    client.cpp -gcodeview -Wl,--pdb= -DBY_PROC_ADDRESS -o by-proc-address.exe
    client.cpp -shared nvcuda.lib nvrtc.lib -o plugin.dll
    host.c -o host.exe
    plain.c -o plain.exe";

/// The compiler for the platform under test, with the flags for that language.
pub fn compiler(source: &str) -> Command {
    static CUDA_HEADERS: LazyLock<String> = LazyLock::new(|| {
        let plan =
            Command::new("nvcc").args(["--dryrun", "-c", "none.cu"]).output().expect("scripts/test fetches nvcc");
        String::from_utf8_lossy(&plan.stderr).split('"').find(|word| word.starts_with("-I")).unwrap().to_owned()
    });
    let is_cpp = source.ends_with(".cpp");
    let mut command =
        Command::new([["cc", "c++"], ["clang", "clang++"]][usize::from(is_windows())][usize::from(is_cpp)]);
    command.args(["-g", "-w", "-pthread", &CUDA_HEADERS]).args(is_cpp.then_some("-std=gnu++17"));
    if is_windows() {
        let gcc = succeed(Command::new("x86_64-w64-mingw32-g++-posix").arg("-print-file-name=")).trim_end().to_owned();
        command.args(["--target=x86_64-w64-mingw32", "-fuse-ld=lld", "-static", "-femulated-tls", "-L", &gcc]);
        let headers = ["", "/x86_64-w64-mingw32"].map(|own| format!("-isystem{gcc}include/c++{own}"));
        command.args(headers.iter().filter(|_| is_cpp));
    } else {
        command.args(["-fPIC", "-Wl,--no-as-needed", "-ldl"]);
    }
    command
}

/// The folder with the fake driver, the clients and their kernels.
pub static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let (platform, steps) = if is_windows() { ("windows", FOR_WINDOWS) } else { ("linux", FOR_LINUX) };
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{platform}-{}", env!("CARGO_CRATE_NAME")));
    std::fs::create_dir_all(&folder).unwrap();
    for (source, flags) in steps.lines().filter_map(|step| step.trim().split_once(' ')) {
        succeed(compiler(source).current_dir(&folder).arg(fixture("fake").join(source)).args(flags.split(' ')));
    }
    nvcc(fixture("fake/kernels.cu"), "-arch=sm_90 -lineinfo -ptx", &folder.join("kernels.ptx"));
    nvcc(fixture("fake/kernels.cu"), "-arch=sm_90 -cubin", &folder.join("kernels.cubin"));
    folder
});

pub fn over_fake_driver(command: &mut Command) -> &mut Command {
    command.current_dir(&*BUILT).env("LD_LIBRARY_PATH", &*BUILT).env("WINEPATH", &*BUILT)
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
