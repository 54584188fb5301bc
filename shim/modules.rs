//! Which image each module, library and kernel handle came from.

use std::borrow::Cow;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ffi::Handle;
use crate::cache::{Cache, Key};
use crate::image::{Image, Wanted};
use crate::kernel::WhyWatched;
use crate::program::Unsupported;
use crate::ptx::Module;

/// Borrowed from the program's own file where it lies there; the program may free any other copy once it is loaded.
pub type Part = Cow<'static, [u8]>;

type Parsed = Result<Arc<[Module]>, WhyWatched>;

pub struct Source {
    /// The module's or library's handle.
    pub owner: Handle,
    pub is_library: bool,
    pub parts: Result<Vec<Part>, WhyWatched>,
    parsed: Mutex<FxHashMap<Wanted, Parsed>>,
    keys: Mutex<FxHashMap<Wanted, Key>>,
}

#[derive(Clone)]
pub struct Named {
    pub name: String,
    pub source: Arc<Source>,
    /// The handle is a `CUkernel`, which stands for a function in each context.
    pub is_kernel: bool,
}

#[derive(Default)]
pub struct Modules {
    pub sources: Mutex<FxHashMap<Handle, Arc<Source>>>,
    pub functions: Mutex<FxHashMap<Handle, Named>>,
    /// What was last set, so that setting it again costs nothing.
    pub attributes: Mutex<FxHashMap<(Handle, u32), u32>>,
    /// The modules and libraries whose variables are known buffers.
    pub with_variables: Mutex<rustc_hash::FxHashSet<Handle>>,
    /// The inputs of each JIT link, and where its cubin is once complete.
    pub links: Mutex<FxHashMap<Handle, (Vec<Part>, usize)>>,
}

impl Source {
    pub fn new(owner: Handle, is_library: bool, parts: Result<Vec<Part>, WhyWatched>) -> Self {
        Self { owner, is_library, parts, parsed: Mutex::default(), keys: Mutex::default() }
    }

    fn image(&self) -> Result<Image<'_>, WhyWatched> {
        Ok(Image::parse(self.parts.as_ref().map_err(Clone::clone)?.iter().map(|part| &**part))?)
    }

    /// Makes something of the PTX that kernels of this `architecture` were compiled from, unless the cache has it.
    /// `inputs` is all else that it depends on.
    pub fn derive<T: Serialize + DeserializeOwned>(
        &self,
        cache: &Cache,
        (architecture, device): (u32, u32),
        inputs: impl Hash,
        make: impl FnOnce(&[Module]) -> Result<T, Unsupported>,
    ) -> Result<T, WhyWatched> {
        let (wanted, image) = (Wanted::Source { architecture, device }, self.image()?);
        let parse = || match image.modules(wanted)? {
            modules if !modules.is_empty() => Ok(modules.into()),
            _ if image.has_ptx() => Err(WhyWatched::NoPtxFor(architecture)),
            _ => Err(WhyWatched::NoPtx),
        };
        let key = *self.keys.lock().entry(wanted).or_insert_with(|| image.key(wanted));
        let derive = || {
            cache.get_or_make(Key::of((key, inputs)), || {
                let modules = self.parsed.lock().entry(wanted).or_insert_with(parse).clone()?;
                Ok(make(&modules)?)
            })
        };
        // A fault over one kernel need not cost the others their checks.
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(derive)).unwrap_or(Err(WhyWatched::Internal))
    }
}
