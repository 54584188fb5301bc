//! Takes host stacks. Each distinct one is kept once, so that launches and buffers only hold its number.

use std::hash::BuildHasher;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{os, python, symbols};
use crate::source::file_name;
use crate::stack::{Frame, Stack};

pub const MAX_FRAMES: usize = 20;
/// Return addresses, innermost first, padded with zeros.
pub type Addresses = [u64; MAX_FRAMES];

/// Of each language. Further ones are reported as an unknown place, which bounds memory.
const MAX_KEPT: usize = 1 << 16;
const RECENT: usize = 4096;
/// Without the `lib` that Linux puts first.
const VENDOR_LIBRARIES: &[&str] =
    &["cublas", "cudnn", "cufft", "curand", "cusolver", "cusparse", "cutensor", "npp", "nvjpeg", "nvinfer", "nccl"];

struct Kept<T> {
    by_number: LazyLock<Mutex<FxHashMap<u64, T>>>,
    /// Some of the numbers, which spares a repeated stack the lock. In place of the low bits, which its position gives,
    /// each has the position that was wanted next, so that a loop can fetch that ahead.
    recent: [AtomicU64; RECENT],
    latest: AtomicUsize,
}

static NATIVE: Kept<Addresses> = Kept::new();
static PYTHON: Kept<Vec<Frame>> = Kept::new();

impl<T: Clone> Kept<T> {
    const fn new() -> Self {
        let recent = [const { AtomicU64::new(0) }; RECENT];
        Self { by_number: LazyLock::new(Mutex::default), recent, latest: AtomicUsize::new(0) }
    }

    #[inline]
    fn keep(&self, number: u64, make: impl FnOnce() -> T) -> u64 {
        let (position, latest) = (number as usize % RECENT, self.latest.load(Relaxed) % RECENT);
        if number == 0 {
            return 0;
        }
        let known = self.recent[position].load(Relaxed);
        if known ^ number >= RECENT as u64 {
            self.add(number, make);
        }
        if position != latest {
            os::prefetch(&self.recent[known as usize % RECENT]);
            let before = &self.recent[latest];
            before.store(before.load(Relaxed) & !(RECENT as u64 - 1) | position as u64, Relaxed);
            self.latest.store(position, Relaxed);
        }
        number
    }

    #[cold]
    fn add(&self, number: u64, make: impl FnOnce() -> T) {
        let mut by_number = self.by_number.lock();
        if by_number.len() < MAX_KEPT {
            by_number.entry(number).or_insert_with(make);
        }
        self.recent[number as usize % RECENT].store(number, Relaxed);
    }

    fn get(&self, number: u64) -> Option<T> {
        self.by_number.lock().get(&number).cloned()
    }
}

/// The stack that was last taken at one place, with what it takes to tell quickly that it is the same again.
#[derive(Default)]
pub struct Remembered {
    trail: os::Trail,
    native: u64,
}

impl Remembered {
    #[inline(never)]
    fn native(&mut self) -> u64 {
        if let Some(addresses) = self.trail.walk_if_changed() {
            self.native = NATIVE.keep(FxBuildHasher.hash_one(addresses), || addresses);
        }
        self.native
    }

    /// Under Python, the native frames are many, slow to take, and tell the programmer little.
    pub fn capture(&mut self) -> Stack {
        if python::is_present() { in_python() } else { Stack { native: self.native(), python: 0 } }
    }
}

/// The stack in the language that the program is written in.
pub fn in_program() -> Stack {
    if python::is_present() { in_python() } else { capture() }
}

fn in_python() -> Stack {
    Stack { native: 0, python: PYTHON.keep(python::fingerprint(), python::frames) }
}

#[inline(never)]
pub fn capture() -> Stack {
    Stack { native: Remembered::default().native(), ..in_python() }
}

pub fn symbolize(stack: &Stack) -> Vec<Frame> {
    PYTHON.get(stack.python).unwrap_or_else(|| symbols::name(&addresses(stack)))
}

pub fn addresses(stack: &Stack) -> Addresses {
    NATIVE.get(stack.native).unwrap_or_default()
}

pub fn is_vendor_library(object: &os::Object) -> bool {
    let name = file_name(&object.path).trim_start_matches("lib");
    VENDOR_LIBRARIES.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether one of NVIDIA's libraries made the call.
pub fn is_vendors(stack: &Stack) -> bool {
    addresses(stack).into_iter().filter_map(os::object_at).any(|object| is_vendor_library(&object))
}
