//! Folders and files that no other user can have written.

use std::fs::{DirBuilder, Metadata};
use std::io::{Error, Result, Write};
use std::path::{Path, PathBuf};

/// Where cuguard keeps its files between runs.
pub fn home() -> Result<PathBuf> {
    let base = dirs::cache_dir().ok_or_else(|| Error::other("there is no cache folder; set HOME or XDG_CACHE_HOME"))?;
    Ok(base.join("cuguard"))
}

/// Makes the folder if need be, and returns its real path.
pub fn folder(path: &Path) -> Result<PathBuf> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)?;
    let path = dunce::canonicalize(path)?;
    for (height, ancestor) in path.ancestors().enumerate() {
        if !is_private(&ancestor.metadata()?, height > 0) {
            return Err(Error::other(format!("another user could write to {}", ancestor.display())));
        }
    }
    Ok(path)
}

/// The content of a file in such a folder, unless another user could have written it.
pub fn read(file: &Path) -> Option<Vec<u8>> {
    file.symlink_metadata().ok().filter(|entry| is_private(entry, false))?;
    std::fs::read(file).ok()
}

/// Whoever reads the file, and whenever this process is killed, finds it whole or not at all.
pub fn write(folder: &Path, name: &str, content: &[u8]) -> Result<()> {
    let mut fresh = tempfile::NamedTempFile::new_in(folder)?;
    fresh.write_all(content)?;
    fresh.persist(folder.join(name)).map(drop).map_err(|failure| failure.error)
}

/// In a folder with the sticky bit, such as /tmp, others can add entries but not replace ours.
#[cfg(unix)]
fn is_private(entry: &Metadata, may_be_sticky: bool) -> bool {
    use std::os::unix::fs::MetadataExt;
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    // Many systems give each user a group of the same number, and make their folders writable by it.
    let others = if entry.gid() == group && group == user { 0o002 } else { 0o022 };
    [0, user].contains(&entry.uid()) && (entry.mode() & others == 0 || (may_be_sticky && entry.mode() & 0o1000 != 0))
}

/// The folder lies in the user's profile, whose access list it inherits.
#[cfg(windows)]
fn is_private(entry: &Metadata, _: bool) -> bool {
    !entry.is_symlink()
}
