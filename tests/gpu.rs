//! What only a GPU can show. These are ignored by default; `scripts/test --test gpu -- --ignored` runs them.

mod support;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use support::generator::{Generated, Launch, Route};
use support::{Outcome, cuguard, fixture, line_of, nvcc, outcome, succeed};

/// Runs `check` on every item, on all cores, and fails with everything that went wrong.
fn for_all<T: Send>(items: Vec<T>, check: impl Fn(T) -> Result<(), String> + Sync) {
    let (count, queue, problems) = (items.len(), Mutex::new(items), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().pop();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(12) {
            scope.spawn(|| {
                std::iter::from_fn(next)
                    .filter_map(|item| check(item).inspect_err(|problem| eprintln!("{problem}")).err())
                    .for_each(|problem| problems.lock().unwrap().push(problem))
            });
        }
    });
    let problems = problems.into_inner().unwrap();
    let headlines = Vec::from_iter(problems.iter().filter_map(|problem| problem.lines().next()));
    assert!(count > 0 && problems.is_empty(), "{} of {count} failed: {headlines:#?}", problems.len());
}

fn run(flags: &str, program: &Path, arguments: &str) -> Outcome {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = cuguard();
    command
        .args(["run", "--log"])
        .arg(log.path())
        .args(flags.split_whitespace())
        .arg(program)
        .args(arguments.split_whitespace());
    outcome(&mut command).with_log(log.path())
}

fn expect(holds: bool, what: impl std::fmt::Display, outcome: &Outcome) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| format!("{what} (status {:?})\n{}", outcome.status, outcome.stderr))
}

/// A value from a case's header, which fixtures/cases/README.md describes.
fn header<'t>(text: &'t str, key: &str) -> &'t str {
    text.lines().find_map(|line| line.trim_start_matches(['/', '#', ' ']).strip_prefix(key)).unwrap_or_default().trim()
}

/// Whether the first error has the kind, the kernel and the line that the case expects.
fn is_caught(path: &Path, text: &str, outcome: &Outcome) -> bool {
    let (kind, kernel) = header(text, "expect:").split_once(" in ").unwrap_or((header(text, "expect:"), ""));
    outcome.errors().first().is_some_and(|first| {
        let is_placed = !text.contains("<- here") || first["line"] == line_of(path, "<- here");
        let is_named = first["kernel"].as_str().unwrap_or_default().contains(kernel);
        outcome.status == Some(86) && first["kind"] == kind && is_named && is_placed
    })
}

/// Each case whose name has this ending, with its bug if it has one, and fixed.
fn cases(ending: &str) -> Vec<(PathBuf, String, bool)> {
    let listing = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let paths =
        listing(fixture("cases")).flat_map(listing).filter(|path| path.extension().is_some_and(|own| own == ending));
    let forms = paths.flat_map(|path| {
        [false, true].map(|is_fixed| (path.clone(), std::fs::read_to_string(&path).unwrap(), is_fixed))
    });
    forms.filter(|(_, text, is_fixed)| *is_fixed || header(text, "expect:") != "clean").collect()
}

fn check_case(path: &Path, text: &str, is_fixed: bool) -> Result<(), String> {
    let (folder, header) = (tempfile::tempdir().unwrap(), |key| header(text, key));
    let (own, program) = (header("nvcc:"), folder.path().join("case"));
    let target = [("-gencode", ""), ("-G", "-arch=sm_90"), ("", "-arch=sm_90 -lineinfo")]
        .into_iter()
        .find(|(flag, _)| own.contains(flag));
    nvcc(
        path,
        &format!("-g -Ifixtures/cases {own} {} {}", target.unwrap().1, if is_fixed { "-DFIXED" } else { "" }),
        &program,
    );
    // Between them, these two use both forms of check, with and without proofs.
    ["", "--no-proofs --keep-going"].into_iter().try_for_each(|flags| {
        let outcome = run(&format!("{flags} {}", header("cuguard:")), &program, "");
        let name = format!("{} {flags} (fixed: {is_fixed})", path.display());
        let is_watched_by_design = text.contains("virtual")
            || own.contains("-lcublas")
            || (own.contains("-gencode") && !own.contains("-lineinfo"));
        let is_silent = || outcome.status == Some(0) && (outcome.launches()[2] == 0 || is_watched_by_design);
        expect(if is_fixed { is_silent() } else { is_caught(path, text, &outcome) }, name, &outcome)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn each_bug_is_caught_and_each_correct_program_is_silent() {
    for_all(cases("cu"), |(path, text, is_fixed)| check_case(&path, &text, is_fixed));
}

#[test]
#[ignore = "needs a GPU, with PyTorch, Triton, CuPy, Numba and JAX"]
fn python_bugs_are_caught_and_correct_scripts_are_silent() {
    for_all(cases("py"), |(path, text, is_fixed)| {
        let outcome = run("python3", &path, if is_fixed { "fixed" } else { "" });
        let holds = if is_fixed { outcome.status == Some(0) } else { is_caught(&path, &text, &outcome) };
        expect(holds, format!("{} (fixed: {is_fixed})", path.display()), &outcome)
    });
}

#[test]
#[ignore = "needs a GPU, with PyTorch and Triton"]
fn python_kernels_without_a_mask_are_caught_with_the_lines_that_launched_and_allocated() {
    let script = Path::new("benches/triton_kernels.py");
    for_all(vec!["softmax", "layer_norm", "product", "attention"], |name| {
        let outcome = run("python3", script, name);
        let is_named = |error: &&serde_json::Value| {
            let in_script = |place: &serde_json::Value| {
                place["file"].as_str().is_some_and(|file| file.ends_with("triton_kernels.py"))
            };
            error["kind"] == "out-of-bounds"
                && error["kernel"] == name
                && in_script(error)
                && in_script(&error["stack"][0]["place"])
        };
        let is_allocated =
            outcome.stderr.lines().any(|line| line.contains("by PyTorch at") && line.contains("triton_kernels.py:"));
        expect(outcome.errors().first().is_some_and(is_named) && is_allocated, name, &outcome)
    });
}

/// A kernel and a launch of it that touches both buffers, never below their starts; with the elements that each needs.
fn well_behaved(seed: u64) -> Option<(Generated, Launch, [i128; 2])> {
    let routes = [Route::Argument, Route::Argument, Route::Field, Route::Loaded, Route::Called, Route::Shared];
    let (generated, mut rng) = (Generated::new(seed, &routes), fastrand::Rng::with_seed(seed));
    let limit = if generated.buffers[1].0 == Route::Shared { 4000 } else { 1 << 20 };
    let lengths = |launch| {
        let [first, second] =
            generated.touched(launch)?.map(|range| range.filter(|&(low, high)| low >= 0 && (1..limit).contains(&high)));
        Some((launch, [first?.1 + 1, second?.1 + 1]))
    };
    let (launch, lengths) = (0..8).map(|_| Launch::random(&mut rng, false)).find_map(lengths)?;
    Some((generated, launch, lengths))
}

fn is_at_the_end(error: &&serde_json::Value) -> bool {
    error["kind"] == "out-of-bounds" && error["extent"]["offset"] == error["extent"]["buffer_size"]
}

fn check_generated(kernels: &[(Generated, Launch, [i128; 2])]) -> Result<(), String> {
    let (mut source, mut cases) = (format!("#include {:?}\n", fixture("generated.h")), String::new());
    for (generated, Launch { grid: [gx, gy], block: [bx, by], scalars: [n, m] }, lengths) in kernels {
        let [(_, a), (route, b)] = generated.buffers;
        let (name, bytes, is_shared) =
            (&generated.name, [lengths[0] * a as i128, lengths[1] * b as i128], route == Route::Shared);
        source += &generated.to_string();
        _ = writeln!(
            cases,
            "{{{name}, {{{gx}, {gy}}}, {{{bx}, {by}}}, {n}, {m}, {{{}, {}}}, {{{a}, {b}}}, {is_shared}}},",
            bytes[0], bytes[1]
        );
    }
    let folder = tempfile::tempdir().unwrap();
    let [file, program] = ["generated.cu", "generated"].map(|name| folder.path().join(name));
    std::fs::write(
        &file,
        format!("{source}int main(int argc, char **argv) {{ return run({{{cases}}}, argc, argv); }}\n"),
    )
    .unwrap();
    nvcc(&file, "-arch=sm_90 -lineinfo", &program);
    let native = succeed(&mut Command::new(&program));
    for flags in ["", "--no-proofs", "--keep-going"] {
        let exact = run(flags, &program, "");
        expect(
            exact.status == Some(0) && exact.stdout == native && exact.launches()[2] == 0,
            format!("exact buffers, {flags}"),
            &exact,
        )?;
    }
    for buffer in 0..2 {
        let short = run("--keep-going", &program, &buffer.to_string());
        for (generated, launch, _) in kernels {
            let own: Vec<_> = short.errors().into_iter().filter(|error| error["kernel"] == *generated.name).collect();
            (!own.is_empty() && own.iter().all(is_at_the_end))
                .then_some(())
                .ok_or_else(|| format!("buffer {buffer} short in {launch:?}: {own:?}\n{generated}"))?;
        }
        // Each of these takes a process of its own.
        for position in (buffer..kernels.len()).step_by(9) {
            let stopped = run("", &program, &format!("{buffer} {position}"));
            let is_caught = stopped.errors().first().is_some_and(is_at_the_end) && stopped.stdout.is_empty();
            expect(is_caught, &kernels[position].0, &stopped)?;
        }
    }
    Ok(())
}

/// A buffer one element short also shows that no proof waves the launch through.
#[test]
#[ignore = "needs a GPU"]
fn generated_kernels_pass_with_exact_buffers_and_are_caught_one_element_short() {
    let kernels: Vec<_> = (0..).filter_map(well_behaved).take(1080).collect();
    for_all(kernels.chunks(90).collect(), check_generated);
}

#[test]
#[ignore = "needs a GPU"]
fn a_million_bad_accesses_give_one_finding_and_an_exact_count() {
    let folder = tempfile::tempdir().unwrap();
    nvcc(fixture("million.cu"), "-arch=sm_90", &folder.path().join("million"));
    for flags in ["", "--keep-going"] {
        let run = run(flags, &folder.path().join("million"), "");
        assert_eq!(
            (run.kinds(), run.log.len(), &run.log[1]["bad_accesses"]),
            (vec!["out-of-bounds"], 2, &1_000_000.into())
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_arrangement_of_checks_keeps_results_and_names_the_bad_access() {
    let (folder, source) = (tempfile::tempdir().unwrap(), fixture("indexed.cu"));
    let program = folder.path().join("indexed");
    nvcc(&source, "-arch=sm_90 -lineinfo", &program);
    let native = succeed(&mut Command::new(&program));
    let names: Vec<_> = native.lines().filter_map(|line| line.split(' ').next()).collect();
    for_all(vec!["", "--no-proofs", "--keep-going"], |flags| {
        let correct = run(flags, &program, "");
        expect(
            correct.status == Some(0) && correct.stdout == native && correct.launches() == [0, 11, 0],
            flags,
            &correct,
        )?;
        names.iter().try_for_each(|name| {
            let (wrong, line) = (run(flags, &program, name), line_of(&source, &format!("// {name}")));
            let is_named = |error| is_at_the_end(error) && error["line"] == line;
            expect(wrong.errors().first().is_some_and(is_named), format!("{name} {flags}"), &wrong)
        })
    });
}
