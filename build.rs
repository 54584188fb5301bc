//! Builds this crate a second time, as the preloaded library, for the binary to embed.

use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

/// Set for the inner build, which must not start another.
const INNER: &str = "CUGUARD_BUILDING_SHIM";

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) {
    let mut entries = Vec::from_iter(std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
    entries.sort();
    entries.iter().for_each(|entry| hash_tree(entry, hasher));
    std::fs::read(path).ok().hash(hasher);
}

fn main() {
    println!("cargo::rerun-if-env-changed={INNER}");
    let mut hasher = DefaultHasher::new();
    for input in ["src", "shim", "kernels", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
        hash_tree(Path::new(input), &mut hasher);
    }
    // What one build has cached means nothing to another.
    println!("cargo::rustc-env=CUGUARD_SOURCE_HASH={:x}", hasher.finish());
    if env::var_os(INNER).is_some() {
        println!("cargo::rustc-cfg=cuguard_shim");
        return;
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
    let library = if env::var_os("CARGO_CFG_WINDOWS").is_some() { "cuguard.dll" } else { "libcuguard.so" };
    std::fs::copy(folder.join(target).join(profile).join(library), out.join("shim")).expect("the library was built");
}
