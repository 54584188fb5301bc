//! The emitted PTX: snapshots of its checks, and ptxas as the judge of all of it.

mod support;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use cuguard::instrument::{Pointers, Policy};
use cuguard::kernel::Kernel;
use cuguard::ptx::Module;
use support::generator::{Generated, Route};
use support::{assemble, compile, cuguard, fixture, nvcc, outcome, succeed};

const HALTING: Policy = Policy {
    halts: true,
    pointers: Pointers::Starts,
    max_registers: Some(64),
    is_for_small_grid: true,
    has_tailored_calls: true,
};
const GOING_ON: Policy = Policy { halts: false, pointers: Pointers::Any, is_for_small_grid: false, ..HALTING };

struct Analysed {
    kernel: Kernel,
    modules: Arc<[Module]>,
}

impl std::ops::Deref for Analysed {
    type Target = Kernel;

    fn deref(&self) -> &Kernel {
        &self.kernel
    }
}

fn kernels(ptx: String) -> Vec<Analysed> {
    let modules: Arc<[Module]> = Arc::new([Module::parse(ptx).unwrap()]);
    let analyse =
        |name: &String| Analysed { kernel: Kernel::analyse(&modules, name).unwrap(), modules: Arc::clone(&modules) };
    modules[0].kernels().iter().map(analyse).collect()
}

/// The kernel with all its checks, and the cubin that ptxas makes of it.
fn rewritten(kernel: &Analysed, policy: Policy, folder: &Path) -> (String, std::path::PathBuf) {
    let (ptx, path) = (
        kernel.rewrite(&kernel.modules, &kernel.summary.open_sites, policy).unwrap().to_string(),
        folder.join("rewritten.ptx"),
    );
    std::fs::write(&path, &ptx).unwrap();
    (ptx, assemble(&path))
}

#[test]
fn each_shape_of_check_has_a_snapshot() {
    let folder = tempfile::tempdir().unwrap();
    let kernels = kernels(std::fs::read_to_string(fixture("checks.ptx")).unwrap());
    assert_eq!(
        kernels.iter().map(|kernel| kernel.summary.open_sites.count_ones(..)).collect::<Vec<_>>(),
        [0, 1, 3, 1, 2]
    );
    for kernel in &kernels {
        let (ptx, _) =
            rewritten(kernel, if kernel.name == "merged_neighbours" { GOING_ON } else { HALTING }, folder.path());
        assert_eq!(ptx.contains("$cg_fast"), kernel.name == "hoisted_loop");
        insta::assert_snapshot!(kernel.name.clone(), &ptx[ptx.find(".visible .entry").unwrap()..]);
    }
}

#[test]
fn every_case_assembles_optimised_and_in_debug_builds() {
    let folder = tempfile::tempdir().unwrap();
    let [input, output] = ["in.ptx", "out.ptx"].map(|name| folder.path().join(name));
    let listing = |name| std::fs::read_dir(fixture("cases").join(name)).unwrap().map(|entry| entry.unwrap().path());
    let cases = ["core", "wide", "field", "ptx"]
        .into_iter()
        .flat_map(listing)
        .filter(|path| std::fs::read_to_string(path).unwrap().contains("__global__"));
    for case in cases {
        for flags in ["-lineinfo", "-G"] {
            nvcc(&case, &format!("-ptx -arch=sm_90 -Ifixtures/cases {flags}"), &input);
            succeed(cuguard().arg("instrument").arg(&input).arg("-o").arg(&output));
            assemble(&output);
        }
    }
}

#[test]
fn generated_kernels_assemble_in_both_forms_for_each_architecture() {
    let (folder, routes) =
        (tempfile::tempdir().unwrap(), [Route::Argument, Route::Field, Route::Loaded, Route::Called, Route::Shared]);
    for (flags, first) in
        ["-arch=sm_75", "-arch=sm_90", "-arch=sm_120", "-arch=sm_80 -G"].into_iter().zip((0..).step_by(15))
    {
        let source: String = (first..first + 15).map(|seed| Generated::new(seed, &routes).to_string()).collect();
        for kernel in kernels(compile(&format!("#include {:?}\n{source}", fixture("generated.h")), flags)) {
            assert_eq!(kernel.coverage.checked, kernel.coverage.accesses, "{}", kernel.name);
            [HALTING, GOING_ON].into_iter().for_each(|policy| drop(rewritten(&kernel, policy, folder.path())));
        }
    }
}

#[test]
fn ptxas_fuses_the_same_products_with_checks_between() {
    let in_an_address = "__global__ void k(float *out, const float *in, const int *index, float c) {
        float a = in[1], b = in[2], first = in[index[index[0]]];
        float product = a * b, result = product - first, at = product - c;
        *out = max(result, in[int(at)]);
    }";
    let under_a_condition = "__global__ void k(float *out, const float *in, const int *index, int n) {
        for (int row = 0; row < n; row++) {
            float rest = 1;
            for (int i = 0; i < n; i++)
                if (int at = index[row * n + i]; at >= 0) rest = in[at] * in[at + 9] - rest;
            out[row] = rest;
        }
    }";
    let after_a_store = std::fs::read_to_string(fixture("cases/ptx/clean_rounding.cu")).unwrap();
    for source in [&after_a_store, in_an_address, under_a_condition] {
        let (folder, ptx) = (tempfile::tempdir().unwrap(), compile(source, "-arch=sm_90 -Ifixtures/cases"));
        assert!(ptx.contains("mul.f32") && ptx.contains("sub.f32"), "the fusing is left to ptxas");
        for policy in [HALTING, GOING_ON] {
            let cubin = rewritten(&kernels(ptx.clone())[0], policy, folder.path()).1;
            let code = succeed(Command::new("nvdisasm").arg(cubin));
            assert!(code.contains("FFMA") && !code.contains("FMUL") && !code.contains("FADD"), "{source}{code}");
        }
    }
}

/// The instructions of a kernel of `indexed.cu`, with all its checks, up to the first that ends every thread.
fn main_path(name: &str) -> Vec<String> {
    let ptx = compile(&std::fs::read_to_string(fixture("indexed.cu")).unwrap(), "-arch=sm_90 -Ifixtures");
    let (folder, kernel) = (tempfile::tempdir().unwrap(), kernels(ptx).into_iter().find(|kernel| kernel.name == name));
    let code = succeed(Command::new("nvdisasm").arg("-c").arg(rewritten(&kernel.unwrap(), HALTING, folder.path()).1));
    let instructions = code.lines().filter_map(|line| Some(line.split_once("*/")?.1.trim().to_owned()));
    instructions.take_while(|instruction| !instruction.starts_with("EXIT")).collect()
}

#[test]
fn a_warp_comes_together_after_a_checked_loop_and_stops_are_out_of_the_way() {
    let code = main_path("walk");
    let last = |name| code.iter().rposition(|instruction| instruction.contains(name));
    assert!(last("LDG") < last("BSYNC") && last("BSYNC") < last("STG") && last("CALL").is_none(), "{code:#?}");
}

#[test]
fn nothing_waits_for_an_atomic_whose_result_is_unused_and_loads_start_together() {
    let code = main_path("count");
    let names =
        code.iter().filter_map(|line| ["LDG", "BRA", "REDG", "ATOMG"].into_iter().find(|name| line.contains(name)));
    assert_eq!(Vec::from_iter(names), ["BRA", "LDG", "LDG", "BRA", "REDG"], "{code:#?}");
}

#[test]
fn an_atomic_stays_one_where_a_fence_may_order_it() {
    let source = |fence| format!("__global__ void k(int *p) {{ atomicAdd(p + *p, 1); {fence} }}");
    let is_reduced = |fence| {
        let kernel = kernels(compile(&source(fence), "-arch=sm_90")).remove(0);
        rewritten(&kernel, HALTING, tempfile::tempdir().unwrap().path()).0.contains("red.global.add.u32")
    };
    assert_eq!(["", "__threadfence();"].map(is_reduced), [true, false]);
}

#[test]
fn an_unknown_instruction_is_kept_and_counted_as_unchecked() {
    let ptx = std::fs::read_to_string(fixture("checks.ptx"))
        .unwrap()
        .replace("st.u8 [%row], 1;", "teleport.far.b8 [%row], 1;");
    let kernel = kernels(ptx).pop().unwrap();
    assert_eq!(
        (kernel.coverage.accesses, kernel.coverage.checked, &kernel.unchecked_opcodes[..]),
        (2, 1, &["teleport.far".to_owned()][..])
    );
    assert!(
        kernel.may_fault
            && kernel
                .rewrite(&kernel.modules, &kernel.summary.open_sites, HALTING)
                .unwrap()
                .to_string()
                .contains("teleport.far.b8 [%row], 1;")
    );
}

#[test]
fn rewritten_ptx_is_not_rewritten_again() {
    let once = tempfile::NamedTempFile::new().unwrap();
    succeed(cuguard().arg("instrument").arg(fixture("checks.ptx")).arg("-o").arg(once.path()));
    let twice = outcome(cuguard().arg("instrument").arg(once.path()));
    assert_eq!((twice.status, &*twice.stdout), (Some(125), ""));
    twice.assert_says("it already has cuguard's checks");
}

#[test]
fn ptx_is_found_in_every_container() {
    let (folder, case) = (tempfile::tempdir().unwrap(), fixture("cases/ptx/separate_compilation.cu"));
    let [built, output] = ["built", "out.ptx"].map(|name| folder.path().join(name));
    for flags in [
        "-arch=sm_90 -lineinfo",
        "-arch=sm_90 -lineinfo -c",
        "-arch=sm_90 -lineinfo -rdc=true",
        "-arch=sm_90 -lineinfo -cubin",
        "-arch=sm_90a -lineinfo -fatbin -compress-mode=none",
        "-arch=sm_90 -lineinfo -fatbin -compress-mode=speed",
        "-arch=sm_90 -lineinfo -fatbin -compress-mode=size",
    ] {
        nvcc(&case, &format!("-Ifixtures/cases {flags}"), &built);
        let listing = succeed(cuguard().arg("inspect").arg(&built));
        assert!(
            listing.starts_with("count(int const*)\n  can be checked (sm_90") && !listing.contains("-lineinfo"),
            "{flags}:\n{listing}"
        );
        assert!(listing.ends_with("4 accesses: 4 checked, 4 against their own buffer\n"), "{flags}:\n{listing}");
        succeed(cuguard().args(["instrument", "--arch", "sm_90"]).arg(&built).arg("-o").arg(&output));
        assemble(&output);
    }
    nvcc(&case, "-Ifixtures/cases -gencode arch=compute_90,code=sm_90", &built);
    assert!(
        succeed(cuguard().arg("inspect").arg(&built))
            .contains("can only be watched: it has machine code only; build with")
    );
    assert_eq!(outcome(cuguard().arg("instrument").arg(&built)).status, Some(125));
}
