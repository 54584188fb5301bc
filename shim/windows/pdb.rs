//! Names frames from the PDB that a program or library was linked with.

use std::fs::File;
use std::path::Path;

use object::Object;
use pdb_addr2line::{ContextPdbData, pdb};

use crate::source::{Place, file_name};

/// Where the linker wrote it, or else beside the image. One from another build would give wrong lines.
fn open(image: &str) -> Option<pdb::PDB<'static, File>> {
    let cache = object::ReadCache::new(File::open(image).ok()?);
    let file = object::File::parse(&cache).ok()?;
    let wanted = file.pdb_info().ok()??;
    let written = String::from_utf8_lossy(wanted.path());
    [Path::new(&*written).into(), Path::new(image).with_file_name(file_name(&written))].into_iter().find_map(|path| {
        let mut found = pdb::PDB::open(File::open(path).ok()?).ok()?;
        (found.pdb_information().ok()?.guid.to_bytes_le() == wanted.guid()).then_some(found)
    })
}

/// Each function at `offset` in the image with its place, innermost first.
pub fn frames_in_pdb(image: &str, offset: u64) -> Option<Vec<(String, Option<Place>)>> {
    let data = ContextPdbData::try_from_pdb(open(image)?).ok()?;
    let context = data.make_context().ok()?;
    let describe = |frame: pdb_addr2line::Frame| {
        let place = frame.file.zip(frame.line).map(|(file, line)| Place { file: file.into(), line });
        (frame.function.unwrap_or_default(), place)
    };
    Some(context.find_frames(offset.try_into().ok()?).ok()??.frames.into_iter().map(describe).collect())
}
