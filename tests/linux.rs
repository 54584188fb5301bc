//! What only Linux has: preloading, signals, forks, permissions, and Xids.

mod support;

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use support::fake::{over_fake_driver, run};
use support::{cuguard, outcome, succeed};

#[test]
fn preloading_alone_does_all_that_run_does() {
    let (library, folder) = (succeed(cuguard().arg("shim")), tempfile::tempdir().unwrap());
    let mut client = std::process::Command::new("./by-dlsym");
    over_fake_driver(&mut client)
        .arg("frees")
        .env("LD_PRELOAD", library.trim_end())
        .env("CUGUARD_LOG", folder.path().join("%p.jsonl"));
    let child = client.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let log = folder.path().join(format!("{}.jsonl", child.id()));
    let alone = support::Outcome::from(child.wait_with_output().unwrap()).with_log(&log);
    assert_eq!((alone.status, alone.kinds().len(), &*alone.stdout), (Some(86), 3, "1\n0\n1\n1\n0\n"));
    alone.assert_says("cuguard: 3 errors; 0 launches");
}

#[test]
fn a_process_without_cuda_notices_nothing() {
    let library = succeed(cuguard().arg("shim"));
    let host =
        outcome(over_fake_driver(&mut std::process::Command::new("./host")).env("LD_PRELOAD", library.trim_end()));
    assert_eq!((&*host.stdout, &*host.stderr), ("driver absent\nnext is the first library's\n", ""));
}

#[test]
fn a_forked_child_leaves_the_summary_to_its_parent() {
    let run = run("./linked fork");
    assert_eq!((&*run.stdout, run.log.len()), ("3\n", 1));
}

/// Python's forked workers end this way.
#[test]
fn a_process_that_skips_its_exit_handlers_still_has_its_last_launches_checked() {
    let run = run("./linked bare-exit");
    assert_eq!((run.status, run.kinds(), run.launches()), (Some(86), vec!["out-of-bounds"], [1, 1, 0]));
}

#[test]
fn a_signal_handler_ends_the_process_at_once() {
    let run = run("./linked exit-in-handler");
    assert_eq!((run.status, &*run.stdout, run.log.len()), (Some(5), "", 0));
}

#[test]
fn signals_reach_the_program_and_its_death_is_repeated() {
    let script = "trap 'exit 9' TERM; echo ready; for i in $(seq 300); do sleep 0.1; done";
    let mut child =
        cuguard().args(["run", "sh", "-c", script]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    succeed(Command::new("sh").args(["-c", &format!("kill {}", child.id())]));
    assert_eq!(child.wait().unwrap().code(), Some(9));
    assert_eq!(
        cuguard().args(["run", "sh", "-c", "kill -USR1 $$"]).output().unwrap().status.signal(),
        Some(libc::SIGUSR1)
    );
}

#[test]
fn a_static_program_is_not_passed_as_clean() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("main.c"), "int main() {}").unwrap();
    succeed(Command::new("cc").current_dir(&folder).args(["-static", "main.c", "-o", "static"]));
    let run = outcome(cuguard().arg("run").arg(folder.path().join("static")));
    assert_eq!(run.status, Some(125));
    run.assert_says("is statically linked");
}

#[test]
fn the_library_is_only_kept_where_nobody_else_can_replace_it() {
    let cache = tempfile::tempdir().unwrap();
    let with_cache = |arguments: &[&str]| outcome(cuguard().env("XDG_CACHE_HOME", cache.path()).args(arguments));
    let library = with_cache(&["shim"]).stdout.trim_end().to_owned();
    let original = std::fs::read(&library).unwrap();
    std::fs::write(&library, "tampered").unwrap();
    assert!(std::fs::read(with_cache(&["shim"]).stdout.trim_end()).unwrap() == original);
    std::fs::set_permissions(cache.path().join("cuguard"), PermissionsExt::from_mode(0o777)).unwrap();
    assert_eq!(with_cache(&["shim"]).status, Some(125));
    let run = with_cache(&["run", "sh", "-c", "echo $LD_PRELOAD"]);
    assert!(run.status == Some(0) && !run.stdout.contains(&library));
    run.assert_says("another user could write to");
}

#[test]
fn many_processes_share_one_log_and_one_summary() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let script = "for rank in 1 2 3 4; do ./linked frees & done; wait";
    let mut command = cuguard();
    over_fake_driver(&mut command).args(["run", "--log"]).arg(log.path()).args(["sh", "-c", script]);
    let run = outcome(&mut command).with_log(log.path());
    assert_eq!((run.status, run.errors().len()), (Some(86), 12));
    run.assert_says("cuguard: 12 errors");
}

#[test]
fn an_xid_goes_into_the_report_of_a_run_and_into_doctors_verdict() {
    let slow = run("FAKE_GPUS=hx ./linked slow-watched");
    assert_eq!((slow.status, &slow.log[0]["severity"]), (Some(0), &"warning".into()));
    slow.assert_says("the driver reported Xid 79 on GPU 1: a fault of the hardware");
    let doctor = outcome(over_fake_driver(&mut cuguard()).env("FAKE_GPUS", "hx").arg("doctor"));
    for line in ["GPU 0 (Fake): healthy", "GPU 1 (Fake): hardware", "! Xid             79"] {
        assert!(doctor.stdout.contains(line), "{}", doctor.stdout);
    }
}

#[test]
fn a_fault_in_another_process_is_no_finding() {
    assert_eq!(run("FAKE_GPUS=o ./linked slow-watched").log.len(), 1);
}
