//! Seeded property tests and fuzzing of the readers. `CUGUARD_TEST_SEEDS=1000000` makes the fuzzing longer.

mod support;

use cuguard::analysis::Analysis;
use cuguard::image::{Image, Wanted};
use cuguard::instrument::{Policy, Rewritten};
use cuguard::program::Program;
use cuguard::proof::{Inputs, Summary, Workspace, prove};
use cuguard::ptx::{Kind, Module, Statements};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use support::{compile, fixture, nvcc};

const STATEMENTS: &[(&str, Kind)] = &[
    ("@!%p1 ld.global.v2.f32 {%f1, %f2}, [%rd1+-8];", Kind::Instruction),
    ("call (r), f, /* ; } */\n (a, // ;\n b);", Kind::Instruction),
    ("mbarrier.try_wait.shared::cta.b64 p, [a], 0;", Kind::Instruction),
    ("$L__BB0_1 :", Kind::Label),
    (".loc 1 2 3, function_name $L__info_string0, inlined_at 1 4 5\n", Kind::Directive),
    (".file 1 \"dir/semi;colon // é.cu\"\n", Kind::Directive),
    (".global .b8 table[2][2] = {{1, 2}, {3, 4}};", Kind::Directive),
    (".pragma \"nounroll; {\";", Kind::Directive),
    (".section .debug_str { $L1: .b8 1,2\n.b32 0 }", Kind::Directive),
    (".extern .func (.param .b32 r) f(.param .b64 a);", Kind::Directive),
    ("{", Kind::Open),
    ("}", Kind::Close),
];
const TRIVIA: &[&str] = &["", " ", "\t", "\n", "\r\n", "// a; {\n", "/* } **/", "/*\n*/ \n\n"];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn parsing_finds_each_statement_and_printing_loses_nothing(
        pieces in prop::collection::vec((prop::sample::select(TRIVIA), prop::sample::select(STATEMENTS)), 0..30),
        tail in prop::sample::select(TRIVIA),
    ) {
        let source: String = pieces.iter().flat_map(|(trivia, (text, _))| [*trivia, *text]).chain([tail]).collect();
        let parsed: Vec<_> = Statements::new(&source).collect::<Result<_, _>>().unwrap();
        let expected = pieces.iter().map(|(_, (text, kind))| (text.trim_end(), *kind)).chain([("", Kind::End)]);
        prop_assert_eq!(parsed.iter().map(|each| (each.text, each.kind)).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
        prop_assert_eq!(parsed.iter().map(ToString::to_string).collect::<String>(), source.clone());
    }
}

#[test]
fn real_ptx_prints_back_byte_for_byte() {
    for flags in ["-lineinfo", "-G"] {
        let ptx = compile(&std::fs::read_to_string(fixture("provable.cu")).unwrap(), flags);
        assert!(Statements::new(&ptx).map(|statement| statement.unwrap().to_string()).collect::<String>() == ptx);
    }
}

/// Takes the bytes as far as they go, and says whether any kernel was rewritten.
fn digest(bytes: &[u8]) -> bool {
    let mut is_any_rewritten = false;
    for image in Image::all_in(bytes).unwrap_or_default() {
        _ = image.compiled_kernels();
        let modules = image.modules(Wanted::UpTo(u32::MAX)).unwrap_or_default();
        for program in modules.iter().flat_map(Module::kernels).filter_map(|name| Program::link(&modules, name).ok()) {
            let analysis = Analysis::of(&program);
            let summary = Summary::of(&program, &analysis);
            let (values, bounds) = (vec![3; 7 + summary.scalars.len()], vec![0..64; summary.pointers.len()]);
            prove(&summary, Inputs { values: &values, progression: None, bounds: &bounds }, &mut Workspace::default());
            is_any_rewritten |= Rewritten::of(&program, &analysis, &summary.open_sites, Policy::default()).is_ok();
        }
    }
    is_any_rewritten
}

fn fuzz(sample: &[u8], damage: impl Fn(&mut Vec<u8>, &mut fastrand::Rng)) {
    let seeds = support::seeds(600);
    let survives = |&seed: &u64| {
        let (mut bytes, mut rng) = (sample.to_vec(), fastrand::Rng::with_seed(seed));
        (0..rng.usize(1..4)).for_each(|_| damage(&mut bytes, &mut rng));
        std::panic::catch_unwind(|| digest(&bytes)).unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let survivors = (0..seeds).filter(survives).count() as u64;
    assert!(digest(sample) && (1..seeds).contains(&survivors), "the damage must sometimes matter and sometimes not");
}

#[test]
fn damaged_ptx_causes_no_panic() {
    const ODD: &[&str] =
        &["0", "-1", "4294967296", "9223372036854775807", "-9223372036854775808", "%tid.x", "_", "{", "[", ";"];
    for case in ["ptx/matrix_load", "ptx/recursion", "ptx/swapped_pointers", "ptx/bulk_copy", "field/traversal_stack"] {
        let ptx = compile(
            &std::fs::read_to_string(fixture(&format!("cases/{case}.cu"))).unwrap(),
            "-arch=sm_90 -lineinfo -Ifixtures/cases",
        );
        let words: Vec<_> =
            ptx.split(|c: char| c.is_whitespace() || ",;[]+".contains(c)).filter(|word| !word.is_empty()).collect();
        // Swapping one word for another mostly keeps the syntax, and so reaches the analysis.
        fuzz(ptx.as_bytes(), |bytes, rng| {
            let (old, new) =
                (rng.choice(&words).unwrap(), if rng.bool() { rng.choice(&words) } else { rng.choice(ODD) }.unwrap());
            let places: Vec<_> = memchr::memmem::find_iter(bytes, old).collect();
            rng.choice(places).into_iter().for_each(|at| drop(bytes.splice(at..at + old.len(), new.bytes())));
        });
    }
}

#[test]
fn damaged_containers_cause_no_panic() {
    let folder = tempfile::tempdir().unwrap();
    for flags in ["-fatbin -compress-mode=speed", "-fatbin -compress-mode=size", "-cubin", "-c"] {
        nvcc(fixture("fake/kernels.cu"), &format!("-arch=sm_90 -lineinfo {flags}"), &folder.path().join("built"));
        fuzz(&std::fs::read(folder.path().join("built")).unwrap(), |bytes, rng| {
            let at = rng.usize(..if rng.clone().bool() { bytes.len() } else { bytes.len().min(200) });
            if rng.u8(..20) == 0 {
                bytes.truncate(at + 1)
            } else {
                bytes[at] = rng.choice([0, 1, 0x7f, 0x80, 0xff, !bytes[at]]).unwrap()
            }
        });
    }
}
