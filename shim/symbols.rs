//! Names the frames of a stack from the debug information of the loaded files.

use std::collections::HashMap;
use std::sync::LazyLock;

use addr2line::Loader;
use parking_lot::Mutex;

use super::os::{self, Object};
use crate::source::Place;
use crate::stack::Frame;

static LOADERS: LazyLock<Mutex<HashMap<String, Option<Loader>>>> = LazyLock::new(Mutex::default);

pub fn name(return_addresses: &[u64]) -> Vec<Frame> {
    // A return address belongs to the line after the call.
    let frames =
        |&address: &u64| os::object_at(address).map(|object| frames_at(&object, address.wrapping_sub(object.bias) - 1));
    return_addresses.iter().filter_map(frames).flatten().collect()
}

fn frames_at(Object { path, .. }: &Object, address: u64) -> Vec<Frame> {
    let name = std::fs::read_link(path).unwrap_or_else(|_| path.into());
    let mut outermost =
        Frame { object: name.file_name().unwrap_or_default().to_string_lossy().into(), ..Frame::default() };
    let mut loaders = LOADERS.lock();
    let Some(loader) = loaders.entry(path.into()).or_insert_with(|| Loader::new(path).ok()) else {
        return vec![outermost];
    };
    outermost.symbol = loader.find_symbol(address).unwrap_or_default().into();
    let (mut frames, mut inlined) = (Vec::new(), loader.find_frames(address).ok());
    while let Some(frame) = inlined.as_mut().and_then(|inlined| inlined.next().ok()?) {
        let symbol = frame.function.and_then(|function| Some(function.raw_name().ok()?.into_owned()));
        let place = frame.location.and_then(|at| Some(Place { file: at.file?.into(), line: at.line? }));
        frames.push(Frame {
            symbol: symbol.unwrap_or_else(|| outermost.symbol.clone()),
            place,
            object: outermost.object.clone(),
        });
    }
    if frames.is_empty() { vec![outermost] } else { frames }
}
