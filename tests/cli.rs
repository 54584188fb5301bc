//! The command line, on programs and files that need no driver.

mod support;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use support::fake::{BUILT, over_fake_driver};
use support::{Outcome, cuguard, fixture, outcome, succeed};

#[test]
fn input_output_arguments_and_status_pass_through_from_any_folder() {
    let (folder, name) = (tempfile::Builder::new().prefix("año 日本 ").tempdir().unwrap(), "plain.exe");
    std::fs::copy(BUILT.join(if support::is_windows() { name } else { "plain" }), folder.path().join(name)).unwrap();
    let (mut command, words) = (cuguard(), ["--log x", "", r#"say "so" \"#, "größe 日本"]);
    command.args(["run", "--"]).arg(folder.path().join(name)).arg("echo").args(words);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"typed").unwrap();
    let run = Outcome::from(child.wait_with_output().unwrap());
    assert_eq!((run.status, &*run.stdout), (Some(42), "typed"));
    let lines: Vec<_> = run.stderr.lines().collect();
    assert_eq!(lines, [&words[..], &["cuguard: nothing was checked: the program made no CUDA call"]].concat());
}

#[test]
fn ctrl_c_is_left_to_the_program() {
    let mut command = cuguard();
    over_fake_driver(&mut command).args(["run", "./plain", "interrupted"]).process_group(0);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    succeed(Command::new("sh").args(["-c", &format!("kill -INT -{}", child.id())]));
    assert_eq!(child.wait().unwrap().code(), Some(9));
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
fn damaged_and_foreign_files_get_a_clear_error_and_leave_the_output_alone() {
    let (folder, ptx) = (tempfile::tempdir().unwrap(), std::fs::read_to_string(fixture("checks.ptx")).unwrap());
    let [input, output] = ["input", "output"].map(|name| folder.path().join(name));
    std::fs::write(&output, "precious").unwrap();
    for (content, message) in [
        (&b""[..], "this is not PTX, a cubin, a fatbin or a program"),
        (b"%PDF-1.7", "this is not PTX"),
        (b"\x50\xed\x55\xba\x01\0\x10\0\xff\0\0\0\0\0\0\0", "damaged fatbin: it is cut off"),
        (b"\x7fELF\x02\x01", "damaged program or cubin"),
        (
            &std::fs::read(BUILT.join(if support::is_windows() { "plain.exe" } else { "plain" })).unwrap(),
            "the file holds no CUDA device code",
        ),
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
