//! Builds this crate a second time, as the preloaded library, for the binary to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// Set for the inner build, which must not start another.
const INNER: &str = "CUGUARD_BUILDING_SHIM";

fn main() {
    println!("cargo::rerun-if-env-changed={INNER}");
    if env::var_os(INNER).is_some() {
        println!("cargo::rustc-cfg=cuguard_shim");
        return;
    }
    for input in ["src", "shim", "kernels", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let (target, profile, out) = (variable("TARGET"), variable("PROFILE"), PathBuf::from(variable("OUT_DIR")));
    // Beside the build scripts' own folders, so that `cargo clippy` and `cargo test` share one inner build.
    let folder = out.ancestors().nth(2).unwrap_or(&out).join("cuguard-shim");
    let status = Command::new(variable("CARGO"))
        .args(["rustc", "--lib", "--crate-type", "cdylib", "--target", &target, "--target-dir"])
        .arg(&folder)
        .args((profile == "release").then_some("--release"))
        .env(INNER, "1")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "building the preloaded library failed");
    std::fs::copy(folder.join(target).join(profile).join("libcuguard.so"), out.join("shim.so"))
        .expect("the library was built");
}
