//! The command line, on programs and files that need no driver.

mod support;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use support::{Outcome, cuguard, fixture, outcome, succeed};

#[test]
fn input_output_arguments_and_status_pass_through() {
    let mut command = cuguard();
    command.args(["run", "--", "sh", "-c", "cat; echo \"$1\" >&2; exit 42", "sh", "--log x"]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"typed").unwrap();
    let run = Outcome::from(child.wait_with_output().unwrap());
    assert_eq!((run.status, &*run.stdout), (Some(42), "typed"));
    assert_eq!(run.stderr, "--log x\ncuguard: nothing was checked: the program made no CUDA call\n");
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
fn a_program_that_cannot_start_and_a_bad_flag_have_their_own_statuses() {
    let status = |arguments: &[&str]| outcome(cuguard().args(arguments)).status;
    assert_eq!(status(&["run", "./no-such-program"]), Some(127));
    assert_eq!(status(&["run", "./Cargo.toml"]), Some(126));
    assert_eq!(status(&["run", "--watchdog", "soon", "true"]), Some(125));
    assert_eq!(status(&["run", "--no-such-flag", "true"]), Some(125));
    assert_eq!(status(&["run", "--log", "/no/such/folder/log", "true"]), Some(125));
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
fn damaged_and_foreign_files_get_a_clear_error_and_leave_the_output_alone() {
    let (folder, ptx) = (tempfile::tempdir().unwrap(), std::fs::read_to_string(fixture("checks.ptx")).unwrap());
    let [input, output] = ["input", "output"].map(|name| folder.path().join(name));
    std::fs::write(&output, "precious").unwrap();
    for (content, message) in [
        (&b""[..], "this is not PTX, a cubin, a fatbin or an ELF program"),
        (b"%PDF-1.7", "this is not PTX"),
        (b"\x50\xed\x55\xba\x01\0\x10\0\xff\0\0\0\0\0\0\0", "damaged fatbin: it is cut off"),
        (b"\x7fELF\x02\x01", "damaged ELF file"),
        (&std::fs::read("/bin/sh").unwrap(), "the file holds no CUDA device code"),
        (ptx.trim_end().trim_end_matches('}').as_bytes(), "PTX line 49: the function's body is cut off"),
        (ptx.replace("[%at+4]", "[%at+]").as_bytes(), "PTX line 26: expected an integer"),
    ] {
        std::fs::write(&input, content).unwrap();
        for run in [
            outcome(cuguard().arg("inspect").arg(&input)),
            outcome(cuguard().arg("instrument").arg(&input).arg("-o").arg(&output)),
        ] {
            assert_eq!((run.status, &*run.stdout), (Some(125), ""));
            run.assert_says(&format!("cuguard: {}: {message}", input.display()));
        }
    }
    assert_eq!(std::fs::read_to_string(&output).unwrap(), "precious");
}

#[test]
fn ptx_saved_by_an_editor_reads_like_a_clean_file() {
    let (folder, ptx) = (tempfile::tempdir().unwrap(), std::fs::read_to_string(fixture("checks.ptx")).unwrap());
    let (clean, saved) =
        (succeed(cuguard().arg("inspect").arg(fixture("checks.ptx"))), folder.path().join("saved.ptx"));
    let utf16 = format!("\u{feff}{ptx}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        format!("\u{feff}{}", ptx.replace('\n', "\r\n")).into_bytes(),
        [b"// caf\xe9\n", ptx.trim_end().as_bytes()].concat(),
        utf16,
    ] {
        std::fs::write(&saved, bytes).unwrap();
        assert_eq!(succeed(cuguard().arg("inspect").arg(&saved)), clean);
    }
}
