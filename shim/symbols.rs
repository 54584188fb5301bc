//! Names the frames of a stack from the debug information of the loaded files.

use std::collections::HashMap;
use std::sync::LazyLock;

use addr2line::Loader;
use parking_lot::Mutex;

use super::unwind::{self, Object};
use crate::source::Place;
use crate::stack::{Frame, Stack};

static LOADERS: LazyLock<Mutex<HashMap<String, Option<Loader>>>> = LazyLock::new(Mutex::default);

pub fn symbolize(stack: &Stack) -> Vec<Frame> {
    let loaded = unwind::loaded();
    let frames = |&address: &u64| {
        let object = loaded.objects.iter().find(|object| object.addresses.contains(&address));
        // A return address belongs to the line after the call.
        object.map(|object| frames_at(object, address.wrapping_sub(object.bias) - 1)).unwrap_or_default()
    };
    stack.addresses.iter().flat_map(frames).collect()
}

fn frames_at(object: &Object, address: u64) -> Vec<Frame> {
    let path = if object.path.is_empty() { "/proc/self/exe" } else { &object.path };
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
