//! `cuguard shim`, and unpacking the embedded library where no other user can replace it.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cuguard::cache::{Key, private};

static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim"));
static PYTHON_STARTUP: &[u8] = include_bytes!("../../python/startup/sitecustomize.py");

pub fn run() -> Result<()> {
    super::print(&[in_cache()?.as_os_str().as_encoded_bytes(), b"\n"].concat())
}

pub fn in_cache() -> Result<PathBuf> {
    let folder = private::home()?;
    unpack(&folder).with_context(|| format!("cannot keep the library in {}", folder.display()))
}

/// Returns the library's path. Its folder also holds what Python runs as it starts.
pub fn unpack(folder: &Path) -> Result<PathBuf> {
    let folder = private::folder(&private::folder(folder)?.join(Key::of([LIBRARY, PYTHON_STARTUP]).name()))?;
    ensure!(
        cfg!(windows) || !folder.as_os_str().as_encoded_bytes().iter().any(|byte| b" :$".contains(byte)),
        "LD_PRELOAD cannot name a path with a space, `:` or `$`"
    );
    let library = format!("{DLL_PREFIX}cuguard{DLL_SUFFIX}");
    for (name, content) in [("sitecustomize.py", PYTHON_STARTUP), (&library, LIBRARY)] {
        let is_there = || private::read(&folder.join(name)).is_some_and(|bytes| bytes == content);
        // Windows cannot replace a library that another run has just unpacked and loaded.
        if !is_there() {
            private::write(&folder, name, content).or_else(|error| is_there().then_some(()).ok_or(error))?;
        }
    }
    Ok(folder.join(library))
}
