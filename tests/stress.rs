//! Many calls, sudden death and nowhere to write, over the fake driver.

mod support;

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use support::fake::{over_fake_driver, run};
use support::{cuguard, outcome, succeed};

#[test]
fn a_million_launches_that_all_differ_take_no_more_memory_than_the_first_tenth() {
    let run = run("./linked varied");
    let [early, late] = <[u64; 2]>::try_from(Vec::from_iter(run.stdout.lines().flat_map(str::parse))).unwrap();
    assert!(early > 0 && late < early + 4096, "{early} KiB grew to {late}");
    assert_eq!((run.log.len(), run.launches().iter().sum()), (1, 1_000_000u64));
}

#[test]
fn a_kill_at_any_moment_leaves_a_readable_log_and_a_usable_cache() {
    let folder = tempfile::tempdir().unwrap();
    let (log, mut rng) = (folder.path().join("log"), fastrand::Rng::with_seed(1));
    for round in 0..40 {
        // Each cache is killed in while it is cold, and then while it is partly warm.
        let home = folder.path().join((round / 2).to_string());
        let mut command = cuguard();
        over_fake_driver(&mut command).env("XDG_CACHE_HOME", &home).env("TMPDIR", folder.path());
        command.args(["run", "--log"]).arg(&log).args(["./linked", "restless"]).process_group(0);
        std::fs::write(&log, "").unwrap();
        let mut victim = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(std::time::Duration::from_micros(rng.u64(..10_000 << (round % 6))));
        succeed(Command::new("sh").args(["-c", &format!("kill -KILL -{}", victim.id())]));
        assert_eq!(victim.wait().unwrap().code(), None);
        succeed(cuguard().arg("report").arg(&log));
        if round % 2 == 1 {
            assert_eq!(run(&format!("XDG_CACHE_HOME={} ./linked tiers", home.display())).launches(), [1, 2, 1]);
        }
    }
}

#[test]
fn a_home_or_temporary_folder_that_cannot_be_written_costs_only_a_message() {
    // Not even root can make a folder under /proc.
    for variables in [&["HOME"][..], &["TMPDIR"], &["HOME", "TMPDIR"]] {
        let mut command = cuguard();
        over_fake_driver(&mut command).envs(variables.iter().map(|name| (name, "/proc/nowhere")));
        variables.contains(&"HOME").then(|| command.env_remove("XDG_CACHE_HOME"));
        let run = outcome(command.args(["run", "./linked", "tiers"]));
        assert_eq!((run.status, &*run.stdout), (Some(0), "4000\n"), "{}", run.stderr);
        run.assert_says("/proc/nowhere");
        run.assert_says("4 launches: 1 proved, 2 checked, 1 watched");
    }
}

#[test]
fn a_full_disk_costs_only_a_message() {
    let full = outcome(over_fake_driver(&mut cuguard()).args(["run", "--log", "/dev/full", "./linked", "tiers"]));
    assert_eq!((full.status, &*full.stdout), (Some(0), "4000\n"));
    full.assert_says("cannot write to the log /dev/full");
}
