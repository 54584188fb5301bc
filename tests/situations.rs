//! The situations of docs/troubleshooting.md, over the fake driver, on a new card and on an old one.

mod support;

use serde_json::Value;
use support::fake::{over_fake_driver, run};
use support::{Outcome, cuguard, outcome};

const CARDS: [&str; 2] = ["", "FAKE_OLD_CARD=1 "];

fn assert_blames_the_second_launch(line: &str) {
    let run = run(line);
    assert_eq!((&*run.stdout, run.kinds(), run.log.len()), ("700\n700\n46\n", vec!["device-fault"], 3));
    assert_eq!(run.errors()[0]["kernel"], "faults");
    run.assert_says("launch 2 accessed an illegal address");
    run.assert_says("= argument 1: 8 bytes into a 4000-byte buffer");
    run.assert_says("= surfaced: as CUDA_ERROR_ILLEGAL_ADDRESS (700) from cuCtxSynchronize");
    run.assert_says("= first failure: cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY");
    run.assert_says("only a new process recovers");
    run.assert_says("cuguard: 2 more calls failed after the context had died");
}

#[test]
fn a_dead_context_is_blamed_on_its_launch_once() {
    CARDS.iter().for_each(|card| assert_blames_the_second_launch(&format!("{card}./linked dead-context")));
}

#[test]
fn a_dead_contexts_report_names_a_pools_block_unless_another_has_taken_its_place() {
    run("./linked fault-in-block").assert_says("= argument 1: 8 bytes into a 400-byte buffer");
    run("./linked fault-in-reused-block").assert_says("= argument 1: 8 bytes into a 4000-byte buffer");
}

#[test]
fn only_launches_that_are_alike_share_a_marker() {
    run("./linked in-a-run").assert_says("launch 65, or a repeat of it soon after, accessed an illegal address");
    run("--watchdog 1h ./linked in-a-run").assert_says("launch 70 accessed an illegal address");
    for scenario in ["after-a-run", "beside-a-run"] {
        run(&format!("./linked {scenario}")).assert_says("launch 101 accessed an illegal address");
    }
}

#[test]
fn repeats_of_dense_kernels_share_a_marker_and_a_report_names_each() {
    let repeat = run("./linked training-repeat");
    repeat.assert_says("launch 9, or the next, accessed an illegal address");
    repeat.assert_says("= or: nvjet_faults, launch 10, <<<4, 256>>>, called from launch (client.cpp:");
    run("--watchdog 1h ./linked training-repeat").assert_says("launch 10 accessed an illegal address");
}

#[test]
fn a_launch_that_is_no_harmless_repeat_is_blamed_alone() {
    for (twist, number) in [("pointer", 10), ("free", 10), ("index", 12)] {
        run(&format!("./linked training-{twist}")).assert_says(&format!("launch {number} accessed an illegal address"));
    }
}

#[test]
fn the_legacy_streams_marker_never_follows_work_on_another_stream() {
    let ends_with = |twist: &str, order: &str| {
        let trace = run(&format!("FAKE_MARKERS=1 ./linked training-{twist}")).trace.join("\n") + "\n";
        let end = format!("launch nvjet_first original\nlaunch nvjet_faults original\n{order}");
        assert!(trace.ends_with(&(end + "launch faults original\nmarker 12\n")), "{trace}");
    };
    ends_with("none", "launch fill original\nmarker 10\n");
    ends_with("stream", "marker 10\nlaunch fill original\n");
}

#[test]
fn a_null_pointer_is_traced_to_the_allocation_that_failed() {
    let run = run("./linked unchecked-allocation");
    assert_eq!((&run.log[0]["kind"], run.kinds()), (&"failed-call".into(), vec!["null-pointer"]));
    run.assert_says("= cause: cuMemAlloc of 1099511627776 bytes failed earlier, at allocate (client.cpp:");
}

#[test]
fn a_long_single_thread_killed_by_the_display_watchdog_is_not_called_a_memory_bug() {
    let run = run("FAKE_OLD_CARD=1 ./linked timeout");
    assert_eq!((run.kinds(), &run.errors()[0]["kernel"]), (vec!["timeout"], &"times_out".into()));
    run.assert_says("was killed by the display watchdog");
    run.assert_says("<<<1, 1>>>");
}

#[test]
fn a_timeout_that_surfaces_at_a_free_names_the_kernel_and_the_free() {
    let run = run("FAKE_OLD_CARD=1 ./linked timeout");
    assert_eq!((&*run.stdout, &run.errors()[0]["kernel"]), ("702\n", &"times_out".into()));
    run.assert_says("= surfaced: as CUDA_ERROR_LAUNCH_TIMEOUT (702) from cuMemFree");
}

#[test]
fn the_watchdog_flag_reports_a_kernel_that_is_still_running() {
    let slow = run("--watchdog 100ms ./linked slow");
    assert_eq!((slow.status, slow.kinds(), &slow.errors()[0]["kernel"]), (Some(86), vec!["timeout"], &"hangs".into()));
    assert_eq!(run("--watchdog 1h ./linked slow").status, Some(0));
}

fn doctor(variables: &[(&str, &str)], flags: &[&str]) -> Outcome {
    outcome(over_fake_driver(&mut cuguard()).envs(variables.iter().copied()).arg("doctor").args(flags))
}

#[test]
fn when_the_first_allocation_fails_doctor_says_which_card_is_sick() {
    run("FAKE_GPUS=eh ./linked unknown").assert_says("CUDA_ERROR_ECC_UNCORRECTABLE");
    for old in [&[][..], &[("FAKE_OLD_CARD", "1")]] {
        let text = doctor(&[&[("FAKE_GPUS", "eh")], old].concat(), &[]);
        assert_eq!(text.status, Some(1));
        for line in ["GPU 0 (Fake): hardware", "failed with CUDA_ERROR_ECC_UNCORRECTABLE", "GPU 1 (Fake): healthy"] {
            assert!(text.stdout.contains(line), "{}", text.stdout);
        }
    }
}

#[test]
fn doctor_tells_hardware_from_installation() {
    let sick = ["hm", "uh", "hl", "s"].map(|gpus| (gpus, "hardware", 1));
    for (gpus, verdict, status) in [("h", "healthy", 0), ("p", "installation", 1)].into_iter().chain(sick) {
        let json = doctor(&[("FAKE_GPUS", gpus)], &["--json"]);
        let report: Value = serde_json::from_str(&json.stdout).unwrap();
        assert_eq!((&report["verdict"], json.status), (&verdict.into(), Some(status)), "{report}");
    }
    assert!(doctor(&[("FAKE_NVML_INIT", "18")], &[]).stdout.starts_with("GPU 0 (Fake): installation"));
    for (code, message) in [("100", "finds no GPU"), ("803", "differ in version")] {
        let text = doctor(&[("FAKE_INIT", code)], &[]);
        assert!(text.status == Some(1) && text.stdout.lines().count() == 1 && text.stdout.contains(message));
    }
}

#[test]
fn a_plug_ins_fault_is_blamed_through_dlopen() {
    CARDS.iter().for_each(|card| assert_blames_the_second_launch(&format!("{card}./host dead-context")));
}

#[test]
fn a_plug_ins_bad_launch_is_held_against_an_old_cards_limits() {
    let run = run("FAKE_OLD_CARD=1 ./host bad-launches");
    run.assert_says("grid.x is 70000, and the device allows 65535");
    run.assert_says("block.x is 1024, and the device allows 512");
    run.assert_says("make 60000, and the device allows 16384");
}

#[test]
fn the_last_calls_outlive_a_killed_process() {
    let run = run("./by-proc-address killed");
    run.assert_says("its last driver calls were:");
    run.assert_says("cuLaunchKernel(");
    assert_eq!(run.errors()[0]["calls"].as_array().unwrap().last().unwrap()["call"], "cuLaunchKernel");
}

#[test]
fn a_kernel_that_nears_the_displays_limit_gets_a_warning() {
    let run = run("FAKE_OLD_CARD=1 ./linked slow");
    assert_eq!(
        (run.status, &run.log[0]["kind"], &run.log[0]["severity"]),
        (Some(0), &"timeout".into(), &"warning".into())
    );
}

#[test]
fn a_fault_that_the_program_has_not_noticed_is_no_timeout() {
    assert_eq!(run("--watchdog 100ms ./linked unnoticed-fault").kinds(), ["device-fault"]);
}
