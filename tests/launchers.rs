//! Under CTest and mpirun, over the fake driver. .ci/run installs both.

mod support;

use std::process::Command;

use support::fake::{BUILT, over_fake_driver};
use support::{cuguard, outcome, succeed};

const CUGUARD: &str = env!("CARGO_BIN_EXE_cuguard");

fn under(launcher: &str) -> Command {
    let mut command = Command::new(launcher);
    over_fake_driver(&mut command).envs(cuguard().get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

#[test]
#[ignore = "needs CMake 3.29"]
fn as_ctests_launcher_or_memory_checker_it_fails_only_the_test_with_an_error() {
    let (folder, built) = (tempfile::tempdir().unwrap(), BUILT.display());
    let project = format!(
        "cmake_minimum_required(VERSION 3.29)\nproject(cases NONE)\ninclude(CTest)\n\
         add_executable(client IMPORTED)\nset_target_properties(client PROPERTIES IMPORTED_LOCATION {built}/linked \
         TEST_LAUNCHER \"${{CMAKE_TEST_LAUNCHER}}\")\nforeach(name tiers bad-access)\n\
         add_test(NAME ${{name}} COMMAND client ${{name}} WORKING_DIRECTORY {built})\nendforeach()\n"
    );
    std::fs::write(folder.path().join("CMakeLists.txt"), project).unwrap();
    let checker = "-DMEMORYCHECK_TYPE=CudaSanitizer -DMEMORYCHECK_COMMAND_OPTIONS=--error-exitcode=1";
    for (build, options, action) in [
        ("launcher", format!("-DCMAKE_TEST_LAUNCHER={CUGUARD};run;--"), "test"),
        ("checker", format!("-DMEMORYCHECK_COMMAND={CUGUARD} {checker}"), "memcheck"),
    ] {
        succeed(Command::new("cmake").current_dir(&folder).args(["-B", build]).args(options.split(' ')));
        let results = outcome(under("ctest").current_dir(folder.path().join(build)).args(["-T", action])).stdout;
        assert!(
            results.contains("1 tests failed out of 2") && results.contains("2 - bad-access (Failed)"),
            "{results}"
        );
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn ranks_of_mpirun_write_one_log_each_or_share_one() {
    let mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--host", "localhost", "-n", "3"];
    for (name, files, is_outside) in [("%p.jsonl", 3, false), ("all.jsonl", 1, false), ("all.jsonl", 1, true)] {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join(name);
        // mpirun ends the other ranks once one fails.
        let run = [CUGUARD, "run", "--error-exitcode=0", "--log", log.to_str().unwrap(), "--"];
        let line = if is_outside { [&run[..], &mpirun] } else { [&mpirun[..], &run] }.concat();
        succeed(under(line[0]).args(&line[1..]).args(["./linked", "frees"]));
        let logs = Vec::from_iter(std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()));
        assert_eq!(logs.len(), files);
        assert!(succeed(cuguard().arg("report").args(logs)).contains("cuguard: 9 errors"), "{line:?}");
    }
}
