//! PyTorch's tensors, over a stand-in for its allocator.

mod support;

use support::fake::run;
use support::{fixture, line_of};

const ROUNDED: &str = "only bounded by their blocks";

#[test]
fn a_tensor_has_its_own_size_however_far_its_block_is_rounded() {
    let run = run("./libtorch-client");
    assert_eq!((&*run.stdout, run.kinds()), ("010101", vec!["invalid-copy", "invalid-copy", "use-after-free"]));
    assert!(!run.stderr.contains(ROUNDED), "{}", run.stderr);
    let line = line_of(&fixture("fake/libtorch_client.cpp"), "the tensor");
    run.assert_says(&format!("allocated by PyTorch at main (libtorch_client.cpp:{line})"));
}

#[test]
fn an_allocator_of_another_layout_gives_whole_blocks_and_the_summary_says_so() {
    let run = run("FAKE_TORCH=reordered ./libtorch-client");
    assert_eq!((&*run.stdout, run.status), ("000000", Some(0)));
    run.assert_says(ROUNDED);
}

#[test]
fn asking_in_vain_for_fabric_memory_is_no_finding() {
    let run = run("./linked fabric-probe");
    assert_eq!((&*run.stdout, run.log.len()), ("800\n", 1));
}

#[test]
fn with_the_cache_off_each_tensor_has_a_red_zone() {
    run("FAKE_TORCH=uncached ./libtorch-client")
        .assert_says("write of 4 bytes in all, 0 bytes past the end of a 400-byte");
}
