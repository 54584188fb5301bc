//! The tests that `cuguard doctor` runs on each GPU.

use std::time::Instant;

use super::driver;
use super::ffi::Status;
use crate::doctor::{Gpu, Verdict, known_answer};

/// Few enough for a grid of 65,535 blocks, which is all that old cards allow.
const WORDS: u32 = 15 << 20;
const BYTES: usize = 4 * WORDS as usize;
/// Complementary, so that every bit is tried both ways.
const SEEDS: [u32; 2] = [0x5555_5555, 0xAAAA_AAAA];
const STREAM: usize = 0;

/// Why no GPU could be examined.
#[derive(Debug, thiserror::Error)]
pub enum Absent {
    #[error("no NVIDIA driver is installed: {} cannot be loaded", super::os::DRIVER)]
    Driver,
    #[error("the NVIDIA driver finds no GPU")]
    Gpu,
    #[error("the NVIDIA driver cannot start: {0}")]
    Unusable(String),
}

pub fn examine() -> Result<Vec<Gpu>, Absent> {
    super::os::load_driver().ok_or(Absent::Driver)?;
    let count = driver::start().map_err(|status| match status.0 {
        100 => Absent::Gpu,
        34 => {
            Absent::Unusable("libcuda.so.1 is the toolkit's stub; take the stubs folder out of LD_LIBRARY_PATH".into())
        }
        803 | 804 => {
            Absent::Unusable("its library and its kernel module differ in version; reboot, or install it again".into())
        }
        _ => Absent::Unusable(driver::error_name(status)),
    })?;
    Some((0..count).map(examine_one).collect()).filter(|_| count > 0).ok_or(Absent::Gpu)
}

fn examine_one(index: i32) -> Gpu {
    let [name, pci_bus] = driver::device_names(index);
    let mut gpu = Gpu { index, name, pci_bus, ..Gpu::default() };
    let attribute = |number| driver::device_attribute(index, number).unwrap_or_default();
    if let Ok(version) = driver::version() {
        let verdict = if version >= 12000 { Verdict::Healthy } else { Verdict::Installation };
        gpu.note(
            "CUDA driver",
            verdict,
            format!(
                "{}.{}; programs built with a later major version will not start",
                version / 1000,
                version % 1000 / 10
            ),
        );
    }
    match attribute(20) {
        0 => gpu.note("compute mode", Verdict::Healthy, "default"),
        2 => gpu.note("compute mode", Verdict::Installation, "prohibited: no program may use it"),
        _ => gpu.note("compute mode", Verdict::Healthy, "exclusive: a second process finds it busy or unavailable"),
    }
    let (has_watchdog, limit) = (attribute(17) != 0, super::os::display_limit(attribute(35) != 0).description);
    let watchdog = match has_watchdog {
        true => format!("on: {limit}"),
        false if cfg!(windows) => format!("none: {limit}"),
        false => "none".into(),
    };
    gpu.note("watchdog", Verdict::Healthy, watchdog);
    let [major, minor, threads, shared, blocks] = [75, 76, 1, 8, 5].map(attribute);
    gpu.note(
        "limits",
        Verdict::Healthy,
        format!("sm_{major}{minor}, {threads} threads and {shared} shared bytes a block, {blocks} blocks in x"),
    );
    let mut stage = "context";
    if let Err(status) = driver::in_primary_context(index, || exercise(&mut gpu, &mut stage)) {
        gpu.note(stage, Verdict::of_error(status.0), format!("failed with {}", driver::error_name(status)));
    }
    gpu
}

/// `stage` says what was being tried. The context's release frees everything.
fn exercise(gpu: &mut Gpu, stage: &mut &'static str) -> driver::Result<()> {
    *stage = "allocation";
    let (words, results) = (driver::allocate(BYTES)?, driver::allocate(8)?);
    gpu.note(stage, Verdict::Healthy, format!("{} MiB", BYTES >> 20));

    *stage = "PTX compiler";
    let module = driver::load_ptx(include_str!("../kernels/doctor.ptx"), true).map_err(|_| Status::NO_COMPILER)?;
    *stage = "memory pattern";
    let (mut wrong_words, mut is_right) = (0, true);
    for seed in SEEDS {
        driver::fill(results, 0, 8, STREAM)?;
        for name in ["write_pattern", "check_pattern"] {
            driver::launch(
                driver::function(module, name)?,
                WORDS / 256,
                256,
                STREAM,
                &[&[words], &[results], &[seed.into()]],
            )?;
        }
        let found: [u32; 2] = bytemuck::pod_read_unaligned(&driver::download(results, 8, STREAM)?);
        wrong_words += found[0];
        is_right &= found[1] == known_answer(WORDS, seed);
    }
    gpu.note_hardware(stage, wrong_words > 0, format!("{wrong_words} wrong words in {} MiB", BYTES >> 20));
    gpu.note_hardware("known answer", !is_right, if is_right { "right" } else { "wrong" });

    *stage = "copy bandwidth";
    let pinned = driver::allocate_pinned(BYTES)?;
    for _ in 0..5 {
        let started = Instant::now();
        driver::copy(words, pinned, BYTES)?;
        gpu.copy_rate = Some(gpu.copy_rate.unwrap_or(0.0).max(BYTES as f64 / started.elapsed().as_secs_f64()));
    }
    Ok(())
}
