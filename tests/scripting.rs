//! The flags for CI, and compute-sanitizer's command line, over the fake driver.

mod support;

use support::fake::{over_fake_driver, run};
use support::{Outcome, cuguard, outcome};

fn as_sanitizer(line: &str) -> Outcome {
    outcome(over_fake_driver(&mut cuguard()).args(line.split(' ')))
}

#[test]
fn too_little_coverage_fails_the_run() {
    assert_eq!(run("--min-coverage 75 ./linked tiers").status, Some(0));
    let short = run("--min-coverage 76 ./linked tiers");
    assert_eq!(short.status, Some(86));
    short.assert_says("75.0% of the launches were proved or checked, and 76% are required");
}

#[test]
fn a_suppression_hides_only_what_matches_all_its_keys() {
    assert_eq!(run("CUGUARD_SUPPRESS=kind=invalid-free ./linked frees").kinds(), ["double-free"]);
    let hidden = run("CUGUARD_SUPPRESS=kernel=strays,file=kernels.cu ./linked bad-access");
    assert_eq!((hidden.status, &*hidden.stdout), (Some(0), "before\nafter\n"));
    assert_eq!(run("CUGUARD_SUPPRESS=kernel=strays,file=other.cu ./linked bad-access").status, Some(86));
}

#[test]
fn filtered_launches_run_unchanged_and_count_as_watched() {
    assert_eq!(run("--kernel scatter ./linked tiers").launches(), [0, 1, 3]);
    assert_eq!(run("--exclude-kernel scatter ./linked tiers").launches(), [1, 1, 2]);
    assert_eq!(run("--launch-skip 1 --launch-count 1 ./linked tiers").launches(), [0, 1, 3]);
}

#[test]
fn the_print_limit_leaves_the_log_whole() {
    let run = run("--print-limit 1 ./linked frees");
    assert_eq!((run.stderr.matches("error[").count(), run.errors().len()), (1, 3));
}

#[test]
fn a_compute_sanitizer_line_keeps_its_meaning() {
    let plain = as_sanitizer("--tool memcheck ./linked bad-access");
    assert_eq!((plain.status, &*plain.stdout), (Some(0), "before\nafter\n"));
    plain.assert_says("error[out-of-bounds]");
    assert_eq!(as_sanitizer("--error-exitcode 9 --leak-check full ./linked tiers").status, Some(9));
    assert_eq!(as_sanitizer("--error-exitcode=9 --kernel-name kns=fill ./linked bad-access").status, Some(0));
    as_sanitizer("--report-api-errors extended ./linked tiers").assert_says("========= ERROR SUMMARY: 0 errors\n");
    as_sanitizer("--kernel-name kne=fill,regex=t{2,3}er ./linked tiers").assert_says("1 proved, 2 checked, 1 watched");
}

#[test]
fn compute_sanitizers_log_file_is_named_as_there_and_starts_empty() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("7-%p-.txt");
    std::fs::write(&path, "stale").unwrap();
    let mut command = cuguard();
    over_fake_driver(&mut command).env("PMI_RANK", "7").arg("--log-file");
    command.arg(folder.path().join("%q{PMI_RANK}-%%p-%q{NOT_SET}.txt")).args(["./linked", "frees"]);
    assert_eq!(outcome(&mut command).stderr, "");
    let text = std::fs::read_to_string(path).unwrap();
    assert!(text.starts_with("error[") && text.ends_with("========= ERROR SUMMARY: 3 errors\n"), "{text}");
}

#[test]
fn a_tool_or_flag_that_is_lacking_is_refused_by_name() {
    for (line, name) in [("--tool racecheck", "racecheck"), ("--track-unused-memory yes", "--track-unused-memory")] {
        let refused = as_sanitizer(&format!("{line} ./linked tiers"));
        assert_eq!((refused.status, &*refused.stdout), (Some(125), ""));
        refused.assert_says(name);
    }
}
