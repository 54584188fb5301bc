//! Names the frames of a stack from the debug information of the loaded files.

use std::sync::LazyLock;

use addr2line::Loader;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::os::{self, Object};
use crate::source::Place;
use crate::stack::Frame;

/// Each function at one address with its place, innermost first.
type Functions = Vec<(String, Option<Place>)>;

/// By the file, and the offset in it as it is loaded.
static NAMED: LazyLock<Mutex<FxHashMap<(String, u64), Functions>>> = LazyLock::new(Mutex::default);
static LOADERS: LazyLock<Mutex<FxHashMap<String, Option<Loader>>>> = LazyLock::new(Mutex::default);

pub fn name(return_addresses: &[u64]) -> Vec<Frame> {
    let frames = |&address: &u64| os::object_at(address).map(|object| frames_at(object, address));
    return_addresses.iter().filter_map(frames).flatten().collect()
}

fn frames_at(Object { path, bias, .. }: Object, return_address: u64) -> Vec<Frame> {
    // A return address belongs to the line after the call.
    let offset = return_address.wrapping_sub(bias) - 1;
    let target = std::fs::read_link(&path).unwrap_or_else(|_| (&path).into());
    let object = target.file_name().unwrap_or_default().to_string_lossy();
    let find = || {
        os::frames_in_pdb(&path, offset).or_else(|| in_dwarf(&path, offset)).unwrap_or_else(|| vec![Default::default()])
    };
    let functions = NAMED.lock().entry((path.clone(), offset)).or_insert_with(find).clone();
    functions.into_iter().map(|(symbol, place)| Frame { symbol, place, object: object.to_string() }).collect()
}

fn in_dwarf(path: &str, offset: u64) -> Option<Functions> {
    let mut loaders = LOADERS.lock();
    let loader = loaders.entry(path.into()).or_insert_with(|| Loader::new(path).ok()).as_ref()?;
    let address = loader.relative_address_base() + offset;
    let outermost = loader.find_symbol(address).unwrap_or_default();
    let (mut functions, mut inlined) = (Vec::new(), loader.find_frames(address).ok());
    while let Some(frame) = inlined.as_mut().and_then(|inlined| inlined.next().ok()?) {
        let symbol = frame.function.and_then(|function| Some(function.raw_name().ok()?.into_owned()));
        let place = frame.location.and_then(|at| Some(Place { file: at.file?.into(), line: at.line? }));
        functions.push((symbol.unwrap_or_else(|| outermost.into()), place));
    }
    Some(if functions.is_empty() { vec![(outermost.into(), None)] } else { functions })
}
