//! `cuguard shim`, and unpacking the embedded library where no other user can replace it.

use std::fs::{self, DirBuilder};
use std::hash::BuildHasher;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const LIBRARY_NAME: &str = "libcuguard.so";
static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));

static PYTHON_STARTUP: &[u8] = include_bytes!("../../python/startup/sitecustomize.py");

pub fn run() -> Result<()> {
    super::print(&[in_cache()?.as_os_str().as_bytes(), b"\n"].concat())
}

pub fn in_cache() -> Result<PathBuf> {
    let folder = dirs::cache_dir().context("there is no cache folder; set HOME or XDG_CACHE_HOME")?.join("cuguard");
    unpack(&folder).with_context(|| format!("cannot keep the library in {}", folder.display()))
}

/// Returns the library's path. Its folder also holds what Python runs as it starts.
pub fn unpack(folder: &Path) -> Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let folder = folder.canonicalize()?;
    ensure!(
        !folder.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)),
        "LD_PRELOAD cannot name a path with a space, `:` or `$`"
    );
    for (height, ancestor) in folder.ancestors().enumerate() {
        ensure!(is_private(&ancestor.metadata()?, height > 0), "another user could write to {}", ancestor.display());
    }
    let path = folder.join(format!("{:016x}", rustc_hash::FxBuildHasher.hash_one([LIBRARY, PYTHON_STARTUP])));
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    for (name, content) in [("sitecustomize.py", PYTHON_STARTUP), (LIBRARY_NAME, LIBRARY)] {
        let file = path.join(name);
        if !file.symlink_metadata().is_ok_and(|file| is_private(&file, false))
            || !fs::read(&file).is_ok_and(|bytes| bytes == content)
        {
            let mut fresh = tempfile::NamedTempFile::new_in(&path)?;
            fresh.write_all(content)?;
            fresh.persist(&file)?;
        }
    }
    Ok(path.join(LIBRARY_NAME))
}

/// In a folder with the sticky bit, such as /tmp, others can add entries but not replace ours.
fn is_private(entry: &fs::Metadata, may_be_sticky: bool) -> bool {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    // Many systems give each user a group of the same number, and make their folders writable by it.
    let others = if entry.gid() == group && group == user { 0o002 } else { 0o022 };
    [0, user].contains(&entry.uid()) && (entry.mode() & others == 0 || (may_be_sticky && entry.mode() & 0o1000 != 0))
}
