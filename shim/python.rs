//! Reads the calling thread's Python frames.
//!
//! Frameworks release the interpreter's lock before they launch or allocate, and taking it there could deadlock. A
//! thread's own frames stand still while it is in native code, so they are read directly, without touching any count.

use std::ffi::{CStr, c_int};
use std::hash::{BuildHasher, Hasher};
use std::sync::LazyLock;

use rustc_hash::{FxBuildHasher, FxHasher};

use super::ffi::Ptr;
use super::os;
use crate::source::Place;
use crate::stack::{Frame, PYTHON_OBJECT};

const MAX_DEPTH: usize = 48;

/// Offsets in CPython's private structures, from its headers.
#[derive(Clone, Copy)]
struct Layout {
    /// From the thread's state to its innermost frame, through each pointer in turn.
    innermost: &'static [usize],
    previous: usize,
    code: usize,
    position: usize,
    /// In the code object. Without it, the position is an index instead of a pointer.
    instructions: Option<usize>,
    /// In the code object; the function's name follows it.
    file: usize,
}

fn layout(version: &str) -> Option<Layout> {
    let newest = Layout { innermost: &[72], previous: 8, code: 0, position: 56, instructions: Some(208), file: 112 };
    Some(match version.get(..5).filter(|_| !version.contains("free-threading"))? {
        "3.10." => Layout { innermost: &[24], previous: 24, code: 32, position: 96, instructions: None, file: 104 },
        "3.11." => Layout { innermost: &[56, 8], previous: 48, code: 32, instructions: Some(184), ..newest },
        "3.12." => Layout { innermost: &[56, 0], instructions: Some(192), ..newest },
        "3.13." => Layout { instructions: Some(200), ..newest },
        "3.14." => newest,
        _ => return None,
    })
}

/// None of these functions needs the lock, or changes anything.
struct Interpreter {
    layout: Layout,
    code_type: usize,
    none: usize,
    is_running: extern "C" fn() -> c_int,
    this_thread: extern "C" fn() -> usize,
    line_at: extern "C" fn(usize, c_int) -> c_int,
    length_of: extern "C" fn(usize) -> isize,
    character_of: extern "C" fn(usize, isize) -> u32,
}

static INTERPRETER: LazyLock<Option<Interpreter>> = LazyLock::new(|| {
    fn function<F>(name: &CStr) -> Option<F> {
        // SAFETY: each use gives the signature that Python.h declares for that name.
        os::symbol_anywhere(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
    // Up to 3.12, a build that traces references has longer objects.
    os::symbol_anywhere(c"PyModule_Create2TraceRefs").is_none().then_some(())?;
    Some(Interpreter {
        layout: layout(&function::<extern "C" fn() -> Ptr<u8>>(c"Py_GetVersion")?().string())?,
        code_type: os::symbol_anywhere(c"PyCode_Type")?,
        none: os::symbol_anywhere(c"_Py_NoneStruct")?,
        is_running: function(c"Py_IsInitialized")?,
        this_thread: function(c"PyGILState_GetThisThreadState")?,
        line_at: function(c"PyCode_Addr2Line")?,
        length_of: function(c"PyUnicode_GetLength")?,
        character_of: function(c"PyUnicode_ReadChar")?,
    })
});

/// The word at `offset` in a structure; zero if there is no structure.
fn field(structure: usize, offset: usize) -> usize {
    // SAFETY: the structures are the thread's own state and frames, and the code that those keep alive.
    if structure == 0 { 0 } else { unsafe { ((structure + offset) as *const usize).read() } }
}

impl Interpreter {
    /// Calls `visit` with each frame's code and its position in that, innermost first.
    fn each_frame(&self, mut visit: impl FnMut(usize, usize)) {
        let Layout { innermost, previous, code, position, .. } = self.layout;
        let thread = if (self.is_running)() == 0 { 0 } else { (self.this_thread)() };
        let (mut frame, mut depth) = (innermost.iter().fold(thread, |outer, &at| field(outer, at)), 0);
        while frame != 0 && depth < MAX_DEPTH {
            // The low bits may be a tag, and from 3.13 the interpreter's own frames hold `None`.
            let code = field(frame, code) & !7;
            if code != self.none {
                visit(code, field(frame, position));
            }
            (frame, depth) = (field(frame, previous), depth + 1);
        }
    }

    fn frame(&self, code: usize, position: usize) -> Option<Frame> {
        (field(code, 8) == self.code_type).then_some(())?;
        let [file, symbol] = [0, 8].map(|after| self.text(code, self.layout.file + after));
        let byte =
            self.layout.instructions.map_or(position.wrapping_mul(2), |start| position.wrapping_sub(code + start));
        let line = (self.line_at)(code, byte as c_int).try_into().ok().filter(|_| file != "<shim>")?;
        Some(Frame { symbol, place: Some(Place { file, line }), object: PYTHON_OBJECT.into() })
    }

    fn text(&self, code: usize, offset: usize) -> String {
        let string = field(code, offset);
        let character = |index| char::from_u32((self.character_of)(string, index)).unwrap_or('?');
        (0..(self.length_of)(string)).map(character).collect()
    }
}

pub fn is_present() -> bool {
    INTERPRETER.is_some()
}

/// A number that differs between stacks; zero on a thread that runs no Python.
pub fn fingerprint() -> u64 {
    // One for each of a frame's words, so that none waits for another.
    let mut hashers: [FxHasher; 3] = Default::default();
    if let Some(interpreter) = INTERPRETER.as_ref() {
        let Layout { file, instructions, .. } = interpreter.layout;
        // Before 3.11, half of the position's word is some other number.
        let mask = if instructions.is_some() { usize::MAX } else { u32::MAX as usize };
        interpreter.each_frame(|code, position| {
            // Another function's code can take a freed one's place.
            let words = [code, position & mask, field(code, file)];
            hashers.iter_mut().zip(words).for_each(|(hasher, word)| hasher.write_usize(word));
        });
    }
    FxBuildHasher.hash_one(<(u64, u64, u64)>::from(hashers.each_ref().map(Hasher::finish)))
}

pub fn frames() -> Vec<Frame> {
    let mut frames = Vec::new();
    if let Some(interpreter) = INTERPRETER.as_ref() {
        interpreter.each_frame(|code, position| frames.extend(interpreter.frame(code, position)));
    }
    frames
}
