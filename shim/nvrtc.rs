//! Has NVRTC keep the PTX inside the cubins that it makes. Line information does that, and leaves the code as it is.

use std::ffi::c_int;
use std::sync::OnceLock;

use super::ffi::{Handle, Ptr};
use super::{os, stacks};

pub const COMPILE: &std::ffi::CStr = c"nvrtcCompileProgram";

type Compile = extern "C" fn(Handle, c_int, Ptr<Ptr<u8>>) -> c_int;

/// A process may hold several versions of the library.
static REAL: [OnceLock<usize>; 4] = [const { OnceLock::new() }; 4];
const WRAPPERS: [Compile; 4] = [wrapper::<0>, wrapper::<1>, wrapper::<2>, wrapper::<3>];

extern "C" fn wrapper<const SLOT: usize>(program: Handle, count: c_int, options: Ptr<Ptr<u8>>) -> c_int {
    compile(os::past_hook(*REAL[SLOT].wait()), program, count, options)
}

/// What to hand out in place of one library's function.
pub fn wrap(real: usize) -> Option<usize> {
    let slot = REAL.iter().position(|slot| *slot.get_or_init(|| real) == real);
    slot.map(|slot| (WRAPPERS[slot] as *const ()).expose_provenance())
}

pub fn compile(real: usize, program: Handle, count: c_int, options: Ptr<Ptr<u8>>) -> c_int {
    // SAFETY: `real` is NVRTC's function of that name, and nvrtc.h gives it this signature.
    let real = unsafe { std::mem::transmute::<usize, Compile>(real) };
    let mut all: Vec<_> = (0..count.max(0) as usize).map_while(|index| options.nth(index)).collect();
    let has_lines = |option: &Ptr<u8>| {
        matches!(option.string().trim_start_matches('-'), "lineinfo" | "generate-line-info" | "G" | "device-debug")
    };
    if usize::try_from(count) != Ok(all.len()) || all.iter().any(has_lines) || stacks::is_vendors(&stacks::capture()) {
        return real(program, count, options);
    }
    all.push(Ptr::lend(b"-lineinfo\0"));
    real(program, count + 1, Ptr::lend(&all))
}
