//! The prover against brute force, and on the loops and guards that it must understand.

mod support;

use std::sync::Arc;

use cuguard::kernel::Kernel;
use cuguard::proof::{Inputs, Verdict, Workspace, prove};
use cuguard::ptx::Module;
use support::generator::{BUFFERS, Generated, Launch, Route};
use support::{compile, fixture};

/// Buffers lie far apart, so that no index from one reaches another.
fn base(parameter: usize) -> u64 {
    (1 << 46) + ((parameter as u64) << 42)
}

fn modules(source: &str, flags: &str) -> Arc<[Module]> {
    Arc::new([Module::parse(compile(source, flags)).unwrap()])
}

/// `arguments` has each scalar's value, and each pointer's buffer size. `run` moves one argument by a step, some times.
fn verdict(kernel: &Kernel, shape: [u32; 7], arguments: &[i64], run: Option<(usize, i64, u32)>) -> Verdict {
    let summary = &kernel.summary;
    let is_pointer = |index| summary.pointers.iter().any(|(pointer, _)| pointer.index == index);
    let scalars = summary.scalars.iter().map(|scalar| match is_pointer(scalar.index) {
        true => base(scalar.index) as i64,
        false => arguments[scalar.index] >> (8 * scalar.offset),
    });
    let values: Vec<_> = shape.into_iter().map(i64::from).chain(scalars).collect();
    let step = |scalar: &cuguard::proof::Scalar| {
        run.filter(|run| run.0 == scalar.index && scalar.offset == 0).map_or(0, |run| run.1)
    };
    let steps: Vec<_> = [0; 7].into_iter().chain(summary.scalars.iter().map(step)).collect();
    let bounds: Vec<_> = summary
        .pointers
        .iter()
        .map(|(each, _)| base(each.index)..base(each.index) + arguments[each.index] as u64)
        .collect();
    prove(
        summary,
        Inputs { values: &values, progression: run.map(|run| (&steps[..], run.2)), bounds: &bounds },
        &mut Workspace::default(),
    )
}

/// Whether all accesses to each buffer are proved, given these numbers of elements.
fn proved(
    kernel: &Kernel,
    generated: &Generated,
    launch: Launch,
    lengths: [i128; BUFFERS],
    run: Option<(usize, i64, u32)>,
) -> [bool; BUFFERS] {
    let Launch { grid: [gx, gy], block: [bx, by], scalars: [n, m] } = launch;
    let [first, second] = [0, 1].map(|buffer| lengths[buffer] as i64 * generated.buffers[buffer].1 as i64);
    let unproved = verdict(kernel, [gx, gy, 1, bx, by, 1, 0], &[first, second, n, m, 0, 0, 256, 8], run).unproved;
    let other_buffer = |site| kernel.pointer_of(site).map(|position| kernel.summary.pointers[position].0.index);
    [0, 1].map(|buffer| unproved.ones().all(|site| other_buffer(site).is_some_and(|index| index != buffer)))
}

/// `CUGUARD_TEST_SEEDS=20000` makes this a longer search.
#[test]
fn no_proof_contradicts_brute_force() {
    let seeds = support::seeds(300);
    let (mut attempts, mut successes) = (0, 0);
    for (batch, first) in (0..seeds).step_by(100).enumerate() {
        let all: Vec<_> = (first..first + 100).map(|seed| Generated::new(seed, &[Route::Argument])).collect();
        let source = all
            .iter()
            .fold(format!("#include {:?}\n", fixture("generated.h")), |source, each| source + &each.to_string());
        // The two newest architectures go through different versions of LLVM.
        let modules = modules(&source, ["-arch=sm_90", "-arch=sm_100", "-arch=sm_90 -G"][batch % 3]);
        for (generated, seed) in all.iter().zip(first..) {
            let (kernel, mut rng) =
                (Kernel::analyse(&modules, &generated.name).unwrap(), fastrand::Rng::with_seed(seed));
            for round in 0..24 {
                let launch = Launch::random(&mut rng, round % 2 == 0);
                let run = (round % 4 == 3).then(|| (2, rng.i64(-3..4), rng.u32(1..4)));
                let nth = |nth: u32| Launch {
                    scalars: [launch.scalars[0] + run.map_or(0, |run| run.1) * i64::from(nth), launch.scalars[1]],
                    ..launch
                };
                let Some(each) =
                    (0..=run.map_or(0, |run| run.2)).map(|n| generated.touched(nth(n))).collect::<Option<Vec<_>>>()
                else {
                    continue;
                };
                let touched = [0, 1].map(|buffer| {
                    each.iter().filter_map(|one| one[buffer]).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
                });
                let needed = touched.map(|range| range.map_or(1, |(_, high)| (high + 1).clamp(1, 1 << 38)));
                for lengths in [needed, needed.map(|length| length - 1), [1 << 38; BUFFERS]] {
                    for (buffer, is_proved) in proved(&kernel, generated, launch, lengths, run).into_iter().enumerate()
                    {
                        // An index so large that the address wraps may land anywhere.
                        let Some((low, high)) =
                            touched[buffer].filter(|(low, high)| low.abs().max(high.abs()) < 1 << 59)
                        else {
                            continue;
                        };
                        let is_safe = low >= 0 && high < lengths[buffer];
                        assert!(
                            is_safe || !is_proved,
                            "buffer {buffer} of {lengths:?} is touched at {low}..={high} in {launch:?}, {run:?}:\n{generated}"
                        );
                        attempts += u32::from(is_safe && lengths == needed);
                        successes += u32::from(is_proved && lengths == needed);
                    }
                }
            }
        }
    }
    println!("{successes} of {attempts} safe launches with exact buffers were proved");
    assert!(successes * 2 > attempts, "only {successes} of {attempts} safe launches were proved");
}

/// Each line of the fixture that starts with `// proves:` gives a kernel, its grid, block and shared size, and its
/// arguments. Buffer sizes are exact: with any one of them a byte shorter, the proof must fail.
#[test]
fn everyday_kernels_are_proved_with_exact_buffers_and_no_less() {
    let source = std::fs::read_to_string(fixture("provable.cu")).unwrap();
    for flags in ["-arch=sm_90", "-arch=sm_100"] {
        let modules = modules(&source, flags);
        let mut unproved = Vec::new();
        for line in source.lines().filter_map(|line| line.strip_prefix("// proves: ")) {
            let (name, numbers) = line.split_once(' ').unwrap();
            let numbers: Vec<i64> = numbers.split([' ', ',', ';']).filter_map(|number| number.parse().ok()).collect();
            let (shape, arguments) = (std::array::from_fn(|position| numbers[position] as u32), &numbers[7..]);
            let kernel = Kernel::analyse(&modules, name).unwrap();
            unproved.extend((!verdict(&kernel, shape, arguments, None).unproved.is_clear()).then_some(line));
            for (pointer, _) in &kernel.summary.pointers {
                let mut shorter = arguments.to_vec();
                shorter[pointer.index] -= 1;
                assert!(
                    !verdict(&kernel, shape, &shorter, None).unproved.is_clear(),
                    "{line} with argument {} short",
                    pointer.index
                );
            }
        }
        assert_eq!(unproved, [""; 0], "{flags}");
    }
}

#[test]
fn a_register_is_unknown_after_any_way_of_writing_it() {
    let is_proved_after = |instruction: &str| {
        let ptx = format!(
            ".version 8.8 \n .target sm_103a \n .address_size 64
            .entry k(.param .u64 out, .param .u64 texture) {{
                .reg .pred p; .reg .b32 i, a, b, c; .reg .b64 address, t;
                ld.param.u64 address, [out]; ld.param.u64 t, [texture];
                mov.b32 i, 0; mov.b32 a, 7;
                {instruction}
                mad.wide.u32 address, i, 4, address; st.global.u32 [address], 1;
                ret;
            }}"
        );
        let kernel = Kernel::analyse(&[Module::parse(ptx).unwrap()], "k").unwrap();
        verdict(&kernel, [1, 1, 1, 1, 1, 1, 0], &[4, 0], None).unproved.is_clear()
    };
    assert!(is_proved_after("vadd.u32.u32.u32 b.h0, a, a, i;"));
    for instruction in [
        "vadd.u32.u32.u32 i.h0, a, a, i;",
        "tex.1d.v4.u32.s32 {a, b, c, i}|p, [t, {a}];",
        "tcgen05.ld.red.sync.aligned.32x32b.x2.max.u32 {b, c}, i, [a];",
        "shfl.sync.up.b32 i|p, a, 1, 0, -1;",
        "add.cc.u32 i, a, a;",
    ] {
        assert!(!is_proved_after(instruction), "{instruction}");
    }
}
