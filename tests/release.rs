//! Each way of installing cuguard, outside the checkout. These are slow; .ci/run runs them after scripts/wheel.

mod support;

use std::path::{Path, PathBuf};
use std::process::Command;

use support::fake::over_fake_driver;
use support::{fixture, outcome, succeed};

fn assert_runs_the_main_job(prefix: &Path) {
    let mut command = Command::new(prefix.join("bin/cuguard"));
    let run =
        outcome(over_fake_driver(&mut command).env("XDG_CACHE_HOME", prefix).args(["run", "./linked", "bad-access"]));
    assert_eq!((run.status, &*run.stdout), (Some(86), "before\n"));
    run.assert_says("error[out-of-bounds]: write of 4 bytes, 0 bytes past the end of a 4000-byte buffer");
}

/// A fresh virtual environment with the wheel in it.
fn with_wheel(others: &[&str]) -> tempfile::TempDir {
    let wheel = std::fs::read_dir("target/wheels").expect("scripts/wheel builds it").next().unwrap().unwrap().path();
    let prefix = tempfile::tempdir().unwrap();
    succeed(Command::new("python3").args(["-m", "venv"]).arg(prefix.path()));
    succeed(Command::new(prefix.path().join("bin/pip")).args(["install", "--quiet"]).arg(wheel).args(others));
    prefix
}

#[test]
#[ignore = "needs the wheel"]
fn the_wheel_runs_the_main_job_and_asks_for_glibc_2_28_at_most() {
    let prefix = with_wheel(&[]);
    assert_runs_the_main_job(prefix.path());
    let command = prefix.path().join("bin/cuguard");
    let library =
        PathBuf::from(succeed(Command::new(&command).env("XDG_CACHE_HOME", prefix.path()).arg("shim")).trim_end());
    for file in [command, library] {
        let needs = succeed(Command::new("readelf").arg("--version-info").arg(file));
        let minor = |version: &str| version.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
        assert!((2..=28).contains(&needs.split("GLIBC_2.").skip(1).filter_map(minor).max().unwrap()), "{needs}");
    }
}

#[test]
#[ignore = "needs the wheel"]
fn pytest_fails_each_test_that_causes_an_error_and_runs_the_others() {
    let prefix = with_wheel(&["pytest", "pytest-xdist"]);
    let pytest = |flags: &str| {
        let mut command = Command::new(prefix.path().join("bin/pytest"));
        over_fake_driver(&mut command).env("XDG_CACHE_HOME", prefix.path());
        outcome(
            command
                .args(["-p", "no:cacheprovider"])
                .args(flags.split_whitespace())
                .arg(fixture("fake/test_kernels.py")),
        )
    };
    for flags in ["--cuguard", "--cuguard -n 2"] {
        let judged = pytest(flags);
        let failed = judged
            .stdout
            .lines()
            .filter_map(|line| line.strip_prefix("FAILED ")?.split("::").nth(1)?.split(' ').next());
        let failed = std::collections::BTreeSet::from_iter(failed);
        assert_eq!(failed, ["test_frees_twice", "test_strays[1]", "test_strays[2]"].into(), "{}", judged.stdout);
        for text in ["3 failed, 2 passed", "error[double-free]", "called from test_strays (test_kernels.py:"] {
            assert!(judged.status == Some(1) && judged.stdout.contains(text), "{}", judged.stdout);
        }
    }
    assert_eq!([pytest("--cuguard -k good").status, pytest("").status], [Some(0); 2]);
}

fn cargo_install(source: &[&str], prefix: &Path) {
    let builds = Path::new(env!("CARGO_TARGET_TMPDIR")).join("installs");
    let mut command = Command::new("cargo");
    command.current_dir(prefix).args(["install", "--locked", "--debug", "--root", "."]);
    succeed(command.arg("--target-dir").arg(builds).args(source));
    assert_runs_the_main_job(prefix);
}

#[test]
#[ignore = "builds cuguard twice more"]
fn a_git_url_and_the_package_archive_each_install() {
    let [cloned, unpacked] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let repository = cloned.path().join("cuguard.git");
    // A repository of its own holds the files as they are now, committed or not.
    for step in
        ["init --quiet", "add --all", "-c user.name=test -c user.email=test@localhost commit --quiet -m snapshot"]
    {
        succeed(Command::new("git").env("GIT_DIR", &repository).env("GIT_WORK_TREE", ".").args(step.split(' ')));
    }
    cargo_install(&["--git", &format!("file://{}", repository.display()), "cuguard"], cloned.path());

    succeed(
        Command::new("cargo")
            .args(["package", "--locked", "--allow-dirty", "--no-verify", "--target-dir"])
            .arg(unpacked.path()),
    );
    let name = concat!("cuguard-", env!("CARGO_PKG_VERSION"));
    succeed(Command::new("tar").current_dir(&unpacked).arg("-xf").arg(format!("package/{name}.crate")));
    cargo_install(&["--path", name], unpacked.path());
}
