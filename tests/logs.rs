//! `cuguard report` and `cuguard explain`. fixtures/logs holds a log of each released format.

mod support;

use cuguard::report::merge::Report;
use cuguard::report::{ci, html, log};
use serde_json::{Value, json};
use support::{Outcome, cuguard, fixture, outcome, succeed};

const FORMATS: [&str; 5] = ["text", "json", "sarif", "junit", "html"];

fn sample() -> String {
    std::fs::read_to_string(fixture("logs/format-1.jsonl")).unwrap()
}

fn report(format: &str, logs: &[&str]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let paths = logs.iter().enumerate().map(|(index, text)| {
        let path = folder.path().join(format!("{index}.jsonl"));
        std::fs::write(&path, text).map(|()| path).unwrap()
    });
    outcome(cuguard().args(["report", "--format", format]).args(paths))
}

#[test]
fn a_released_log_opens_whole() {
    let merged: Value = serde_json::from_str(&report("json", &[&sample()]).stdout).unwrap();
    let logged: Value = serde_json::from_str(sample().lines().next().unwrap()).unwrap();
    for (field, value) in logged.as_object().unwrap() {
        assert!(["format", "pid", "time"].contains(&&**field) || merged["findings"][0][field] == *value, "{field}");
    }
    assert_eq!((&merged["errors"], &merged["launches"]["checked"]), (&json!(1), &json!(1)));
}

#[test]
fn a_log_as_people_save_it_reads_like_a_clean_one() {
    let (clean, expected) = (sample(), report("text", &[&sample()]).stdout);
    assert!(expected.contains("if (i <= n) values[i]"), "{expected}");
    for saved in [
        clean.replace('\n', "\r\n"),
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\n \n\n"),
        clean.replace("\"pid\"", "\"added\":[1],\"pid\""),
        format!("{clean}{}", &clean[..70]),
    ] {
        assert_eq!(report("text", &[&saved]).stdout, expected, "{saved}");
    }
}

#[test]
fn a_record_cut_off_anywhere_costs_none_that_is_appended_after_it() {
    let clean = sample();
    let first = clean.lines().next().unwrap();
    for length in 1..=first.len() {
        let (records, cut_off) = log::read(&[&first.as_bytes()[..length], clean.as_bytes()].concat()).unwrap();
        let expected = if length < first.len() { (2, vec![1]) } else { (3, vec![]) };
        assert_eq!((records.len(), cut_off), expected, "{length}");
    }
}

#[test]
fn an_empty_log_is_not_a_clean_verdict() {
    assert!(report("text", &[""]).stdout.contains("nothing was checked"));
}

#[test]
fn anything_else_is_refused_with_its_file_and_line() {
    for (text, message) in [
        (sample().replacen('\n', "\nnot json\n", 1), "0.jsonl:2: not a JSON object"),
        (sample().replace("\"format\":1", "\"format\":2"), "0.jsonl:1: format 2 needs a newer cuguard"),
    ] {
        let refused = report("text", &[&text]);
        assert_eq!((refused.status, &*refused.stdout), (Some(125), ""));
        refused.assert_says(message);
    }
}

#[test]
fn repeats_are_grouped_and_the_first_cause_comes_first() {
    let cause = json!({"format": 1, "pid": 9, "time": 1, "kind": "failed-call", "severity": "warning", "message": "m"});
    let logs = [&*sample(), &sample().replace("\"pid\":650", "\"pid\":651"), &cause.to_string()];
    let merged: Value = serde_json::from_str(&report("json", &logs).stdout).unwrap();
    let groups = merged["findings"].as_array().unwrap().iter().map(|group| json!([group["kind"], group["count"]]));
    assert_eq!(Value::from_iter(groups), json!([["failed-call", 1], ["out-of-bounds", 2]]));
    assert_eq!((&merged["errors"], &merged["warnings"]), (&json!(2), &json!(1)));
}

#[test]
fn names_stay_text_in_every_format() {
    let hostile = sample().replace("scale", r"<script>\u001b[2J").replace("off_by_one", r"]]><b>\u001b[1m");
    for format in FORMATS {
        let output = report(format, &[&hostile]).stdout;
        assert!(output.contains("script") && !output.contains('\x1b'), "{format}");
        let has_markup = ["<script>", "<b>", "]]>"].iter().any(|markup| output.contains(markup));
        assert!(!has_markup || !["junit", "html"].contains(&format), "{format}");
    }
}

#[test]
fn sarif_places_a_finding_in_the_repository() {
    let sarif: Value = serde_json::from_str(&report("sarif", &[&sample()]).stdout).unwrap();
    let place = json!({"artifactLocation": {"uri": "examples/off_by_one.cu"}, "region": {"startLine": 6}});
    assert_eq!(sarif["runs"][0]["results"][0]["locations"][0]["physicalLocation"], place);
}

#[test]
fn damaged_logs_never_panic() {
    let (clean, mut rng, mut read) = (sample().into_bytes(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..support::seeds(3000) {
        let mut bytes = clean.clone();
        for _ in 0..rng.usize(1..4) {
            let (from, to) = (rng.usize(..bytes.len() - 8), rng.usize(..bytes.len() - 8));
            bytes.splice(to..to + rng.usize(..3), clean[from..from + rng.usize(..6)].iter().copied());
        }
        if let Ok((records, _)) = log::read(&bytes) {
            let report = Report::of(records);
            _ = (ci::sarif(&report), ci::junit(&report), html::page(&report));
            read += 1;
        }
    }
    assert!(read > 0);
}

#[test]
fn explain_knows_each_kind_and_lists_them_for_a_wrong_one() {
    assert!(succeed(cuguard().args(["explain", "misaligned"])).contains("float4"));
    outcome(cuguard().args(["explain", "nonsense"])).assert_says("use-after-free");
}

#[test]
fn sarif_validates_against_its_schema() {
    let metadata: Value =
        serde_json::from_str(&succeed(std::process::Command::new("cargo").args(["metadata", "--locked"]))).unwrap();
    let holder =
        metadata["packages"].as_array().unwrap().iter().find(|package| package["name"] == "serde-sarif").unwrap();
    let path = std::path::Path::new(holder["manifest_path"].as_str().unwrap()).with_file_name("src/schema.json");
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.enable_format_assertions();
    let schema = compiler.compile(path.to_str().unwrap(), &mut schemas).unwrap();
    let placeless = json!({"format": 1, "pid": 9, "time": 1, "kind": "leak", "severity": "warning", "message": "m"});
    let odd_paths =
        [r"C:\\My Code\\é.cu", "/a b/#1.cu", "<frozen x>"].map(|path| sample().replace("examples/off_by_one.cu", path));
    for log in [sample(), String::new(), placeless.to_string()].into_iter().chain(odd_paths) {
        let mut sarif: Value = serde_json::from_str(&report("sarif", &[&log]).stdout).unwrap();
        schemas.validate(&sarif, schema).unwrap_or_else(|error| panic!("{error:#}"));
        sarif["runs"][0]["results"] = json!([{}]);
        assert!(schemas.validate(&sarif, schema).is_err());
    }
}
