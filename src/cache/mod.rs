//! Analyses and rewritten kernels, kept on disk between runs.
//!
//! Each entry is a file of its own, so processes need no lock. Whatever goes wrong with one is only a miss.

pub mod private;

use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;
use twox_hash::XxHash3_128;

pub const MAX_BYTES: u64 = 256 << 20;
/// A file takes at least this much of the disk.
const BLOCK_BYTES: u64 = 4096;
/// Listing the folder is slow, so it is trimmed about each time that this share of its limit has been written.
const TRIM_SHARE: u64 = 16;

/// Stands for everything that an entry depends on, this build of cuguard included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u128);

impl Key {
    pub fn of(inputs: impl Hash) -> Self {
        struct Wide(XxHash3_128);
        impl Hasher for Wide {
            fn write(&mut self, bytes: &[u8]) {
                self.0.write(bytes);
            }

            fn finish(&self) -> u64 {
                self.0.finish_128() as u64
            }
        }
        let mut hasher = Wide(XxHash3_128::new());
        (env!("CUGUARD_SOURCE_HASH"), inputs).hash(&mut hasher);
        Self(hasher.0.finish_128())
    }

    pub fn name(self) -> String {
        format!("{:032x}", self.0)
    }
}

pub struct Cache {
    /// With none, everything is a miss.
    folder: Option<PathBuf>,
    max_bytes: u64,
    written: AtomicU64,
}

impl Cache {
    pub fn at_home() -> Self {
        Self::new(private::home().ok().map(|home| home.join("kernels")).as_deref(), MAX_BYTES)
    }

    pub fn new(folder: Option<&Path>, max_bytes: u64) -> Self {
        // Starting anywhere lets many short processes share the trimming.
        let written = (Key::of(SystemTime::now()).0 as u64 / 2).into();
        Self { folder: folder.and_then(|folder| private::folder(folder).ok()), max_bytes, written }
    }

    pub fn get_or_make<T: Serialize + DeserializeOwned>(&self, key: Key, make: impl FnOnce() -> T) -> T {
        let Some(folder) = &self.folder else { return make() };
        load(&folder.join(key.name()), key).unwrap_or_else(|| {
            let made = make();
            self.store(folder, key, &made);
            made
        })
    }

    fn store(&self, folder: &Path, key: Key, value: &impl Serialize) -> Option<()> {
        let mut bytes = postcard::to_stdvec(value).ok()?;
        bytes.extend(Key::of((key, &bytes)).0.to_le_bytes());
        private::write(folder, &key.name(), &bytes).ok()?;
        let (size, period) = ((bytes.len() as u64).next_multiple_of(BLOCK_BYTES), self.max_bytes / TRIM_SHARE);
        (self.written.fetch_add(size, Relaxed) % period + size >= period).then(|| self.trim(folder))?
    }

    /// Removes what was used longest ago. That includes whatever a killed process left half written.
    fn trim(&self, folder: &Path) -> Option<()> {
        let describe = |entry: std::fs::DirEntry| {
            let facts = entry.metadata().ok()?;
            Some((facts.modified().ok()?, facts.len().next_multiple_of(BLOCK_BYTES), entry.path()))
        };
        let mut files: Vec<_> = std::fs::read_dir(folder).ok()?.flatten().filter_map(describe).collect();
        files.sort_unstable();
        let mut kept = 0;
        for (_, size, path) in files.into_iter().rev() {
            kept += size;
            if kept > self.max_bytes - self.max_bytes / TRIM_SHARE {
                _ = std::fs::remove_file(path);
            }
        }
        Some(())
    }
}

/// A damaged analysis could give a wrong proof, so each entry ends in a checksum.
fn load<T: DeserializeOwned>(path: &Path, key: Key) -> Option<T> {
    let bytes = private::read(path)?;
    let (content, checksum) = bytes.split_last_chunk()?;
    (Key::of((key, content)).0 == u128::from_le_bytes(*checksum)).then_some(())?;
    _ = std::fs::File::options().write(true).open(path).and_then(|file| file.set_modified(SystemTime::now()));
    postcard::from_bytes(content).ok()
}
