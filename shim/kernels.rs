//! A kernel as loaded in one context, and what each thread remembers about it.

use std::cell::RefCell;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::context::Context;
use super::device::Lane;
use super::ffi::{Handle, RawArguments};
use super::history::Words;
use super::modules::{Named, Source};
use super::session::Session;
use super::variants::{Variant, Variants};
use super::{driver, reporter};
use crate::analysis::SiteSet;
use crate::instrument::{Policy, Rewritten};
use crate::kernel::{Kernel, WhyWatched};
use crate::launch::{Arguments, KernelLimits, Plan, Planner, Shape};
use crate::proof::Workspace;
use crate::source::demangle;
use crate::tally::Counter;

const PTX_VERSION_ATTRIBUTE: u32 = 5;
/// How much of a watched kernel's arguments is searched for pointers.
const MAX_WORDS_READ: usize = 64;
/// Addresses that the driver hands out.
const PLAUSIBLE_POINTERS: std::ops::Range<u64> = 1 << 32..1 << 48;

pub struct Loaded {
    /// Mangled.
    pub name: String,
    /// A `CUfunction`, whichever kind of handle launches name.
    pub function: Handle,
    pub source: Option<Arc<Source>>,
    architectures: (u32, u32),
    analysed: OnceLock<Result<Arc<Kernel>, WhyWatched>>,
    layout: OnceLock<Layout>,
    pub variants: Mutex<Variants>,
    pub launches: Arc<reporter::TierCounts>,
    /// One bit for each tier that has been announced.
    announced: AtomicU8,
}

/// What it takes to search a watched kernel's arguments for pointers.
struct Layout {
    /// Each parameter's start, and last their end.
    offsets: Vec<u64>,
    /// Each word's parameter and its offset in that, and whether it is all of it.
    words: Vec<(u16, u16, bool)>,
}

impl Loaded {
    fn find(session: &Session, context: &Context, handle: Handle) -> Option<Self> {
        let named = session.modules.functions.lock().get(&handle).cloned();
        let function = match &named {
            Some(Named { is_kernel: false, .. }) => handle,
            Some(_) => driver::function_of_kernel(handle).ok()?,
            None if driver::function_attribute(handle, PTX_VERSION_ATTRIBUTE).is_ok() => handle,
            None => driver::function_of_kernel(handle).ok()?,
        };
        // A captured launch's node names the function, though the program may never have asked for that.
        session
            .modules
            .functions
            .lock()
            .extend(named.clone().map(|named| (function, Named { is_kernel: false, ..named })));
        let (name, source) = named.map(|named| (named.name, named.source)).unzip();
        let name = name.or_else(|| driver::function_name(function).ok()).unwrap_or_else(|| "an unnamed kernel".into());
        Some(Self {
            launches: session.reporter.tier_counts(&name),
            name,
            architectures: (driver::function_attribute(function, PTX_VERSION_ATTRIBUTE).ok()?, context.architecture),
            function,
            source,
            analysed: OnceLock::new(),
            layout: OnceLock::new(),
            variants: Mutex::default(),
            announced: AtomicU8::new(0),
        })
    }

    pub fn limits(&self) -> driver::Result<KernelLimits> {
        let [threads, shared, registers, dynamic] =
            [0, 1, 4, 8].map(|attribute| driver::function_attribute(self.function, attribute));
        Ok(KernelLimits {
            threads_per_block: threads?,
            static_shared: shared?,
            registers: registers?,
            max_dynamic_shared: dynamic?,
        })
    }

    pub fn kernel(&self, session: &Session) -> Result<&Arc<Kernel>, &WhyWatched> {
        let analyse = || {
            session.settings.wants_kernel(&self.name).then_some(()).ok_or(WhyWatched::Filtered)?;
            let (source, name) = (self.source.as_ref().ok_or(WhyWatched::UnknownModule)?, &self.name);
            let kernel = source.derive(session.cache(), self.architectures, name, |ptx| Kernel::analyse(ptx, name))?;
            if !kernel.unchecked_opcodes.is_empty() {
                session.reporter.gap(Some(&self.name), format!("not checked: {}", kernel.unchecked_opcodes.join(", ")));
            }
            Ok(Arc::new(kernel))
        };
        self.analysed.get_or_init(analyse).as_ref()
    }

    pub fn rewrite(&self, session: &Session, checked: &SiteSet, policy: Policy) -> Result<Rewritten, WhyWatched> {
        let kernel = self.kernel(session).map_err(Clone::clone)?;
        let (source, inputs) = (self.source.as_ref().ok_or(WhyWatched::UnknownModule)?, (&self.name, checked, policy));
        source.derive(session.cache(), self.architectures, inputs, |ptx| kernel.rewrite(ptx, checked, policy))
    }

    /// From the driver, so it is also known with no PTX. Empty before CUDA 12.4.
    #[cold]
    fn ask_layout(&self) -> Layout {
        let parameters: Vec<_> = (0..).map_while(|index| driver::parameter(self.function, index).ok()).collect();
        let end = parameters.last().map_or(0, |(offset, size)| offset + size);
        let words = (0..)
            .zip(&parameters)
            .flat_map(|(index, &(_, size))| (0..size / 8).map(move |word| (index, 8 * word as u16, size == 8)));
        Layout {
            offsets: parameters.iter().map(|parameter| parameter.0).chain([end]).collect(),
            words: words.take(MAX_WORDS_READ).collect(),
        }
    }

    /// The words among the arguments that are null or may be pointers.
    pub fn argument_words(&self, raw: RawArguments) -> Words {
        let layout = self.layout.get_or_init(|| self.ask_layout());
        let Some(arguments) = raw.laid_out(&layout.offsets) else { return Words::new() };
        // With no branch: which words are kept differs from one launch to the next, and would be mispredicted.
        let (mut kept, mut count) = ([(0, 0); MAX_WORDS_READ], 0);
        for &(index, offset, is_whole) in &layout.words {
            let word = arguments.read(index.into(), offset.into(), 8);
            kept[count] = (index, word);
            count += usize::from(PLAUSIBLE_POINTERS.contains(&word) | ((word == 0) & is_whole));
        }
        Words::from_slice(&kept[..count])
    }

    fn is_news(&self, tier: Counter) -> bool {
        let bit = 1 << tier as u8;
        self.announced.load(Relaxed) & bit == 0 && self.announced.fetch_or(bit, Relaxed) & bit == 0
    }

    pub fn announce_watched(&self, session: &Session, why: &WhyWatched) {
        if self.is_news(Counter::Watched) {
            session.reporter.gap(Some(&self.name), format!("only watched: {why}"));
            if *why != WhyWatched::VendorLibrary {
                session.buffers.distrust_heap();
            }
            if session.settings.verbose {
                reporter::say(&format!("watched {}: {why}", demangle(&self.name)));
            }
        }
    }

    /// For `--verbose`.
    pub fn announce(&self, kernel: &Kernel, plan: &Plan, tier: Counter) {
        if !self.is_news(tier) {
            return;
        }
        let (name, unproved) = (demangle(&self.name), &plan.verdict.unproved);
        reporter::say(&match unproved.ones().next() {
            None if tier == Counter::Proved => format!("proved {name}"),
            None => format!("checked {name}: it uses the device heap"),
            Some(site) => {
                let place =
                    kernel.place(site, 0).map(|place| format!(" at {}:{}", place.file, place.line)).unwrap_or_default();
                let (count, all, first) = (unproved.count_ones(..), kernel.sites.len(), &kernel.sites[site]);
                format!("checked {name}: {count} of {all} accesses are unproved, first the {}{place}", first.direction)
            }
        });
    }
}

impl Session {
    pub fn loaded(&self, context: &Context, handle: Handle) -> Option<Arc<Loaded>> {
        let known = context.kernels.lock().get(&handle).cloned();
        known.or_else(|| {
            let _relaxed = driver::RelaxedCapture::enter();
            let found = Arc::new(Loaded::find(self, context, handle)?);
            Some(Arc::clone(context.kernels.lock().entry(handle).or_insert(found)))
        })
    }
}

/// What lets a repeated launch go by with no lock and no lookup.
pub struct Memo {
    pub loaded: Arc<Loaded>,
    pub limits: KernelLimits,
    /// The latest that was within the limits.
    pub valid_shape: Option<Shape>,
    pub planner: Planner,
    pub variant: Option<Arc<Variant>>,
    pub stack: super::stacks::Remembered,
    pub watched_launches: u64,
    revision: u64,
}

#[derive(PartialEq, Eq, Hash)]
enum Use {
    /// By the context and the handle.
    Launched(u64, Handle),
    /// By the address of its [`Loaded`]. A graph's nodes see pool blocks as they were when captured.
    Replayed(usize),
}

#[derive(Default)]
pub struct ThreadState {
    memos: FxHashMap<Use, Memo>,
    shared: Scratch,
    revision: u64,
}

/// The part of a thread's state that all kernels use.
#[derive(Default)]
pub struct Scratch {
    pub workspace: Workspace,
    pub lanes: FxHashMap<(u64, Handle), &'static Lane>,
    pub run: super::markers::Run,
    pub seen_pointers: super::zones::SeenPointers,
}

thread_local! {
    static STATE: RefCell<ThreadState> = RefCell::default();
}

/// Static destructors launch after the thread's storage is gone, and get a fresh state each time.
pub fn with_thread_state<T>(mut work: impl FnMut(&mut ThreadState) -> T) -> T {
    let remembered = STATE.try_with(|state| state.try_borrow_mut().ok().map(|mut state| work(&mut state)));
    remembered.ok().flatten().unwrap_or_else(|| work(&mut ThreadState::default()))
}

impl Memo {
    fn new(session: &Session, loaded: Arc<Loaded>) -> Option<Self> {
        let revision = session.revision.load(Relaxed);
        let (limits, planner, stack) = (loaded.limits().ok()?, Planner::default(), Default::default());
        Some(Self { loaded, limits, valid_shape: None, planner, variant: None, stack, watched_launches: 0, revision })
    }

    pub fn kernel(&mut self, session: &Session) -> Result<Arc<Kernel>, WhyWatched> {
        self.loaded.kernel(session).cloned().map_err(Clone::clone)
    }
}

impl ThreadState {
    pub fn memo(&mut self, session: &Session, context: &Context, handle: Handle) -> Option<(&mut Memo, &mut Scratch)> {
        self.find(session, Use::Launched(context.id, handle), || session.loaded(context, handle))
    }

    pub fn node_memo(&mut self, session: &Session, loaded: &Arc<Loaded>) -> Option<(&mut Memo, &mut Scratch)> {
        self.find(session, Use::Replayed(Arc::as_ptr(loaded).addr()), || Some(Arc::clone(loaded)))
    }

    fn find(
        &mut self,
        session: &Session,
        key: Use,
        load: impl FnOnce() -> Option<Arc<Loaded>>,
    ) -> Option<(&mut Memo, &mut Scratch)> {
        let revision = session.revision.load(Relaxed);
        if std::mem::replace(&mut self.revision, revision) != revision {
            self.memos.retain(|_, memo| !memo.loaded.variants.lock().is_unloaded);
        }
        let memo = match self.memos.entry(key) {
            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::hash_map::Entry::Vacant(new) => new.insert(Memo::new(session, load()?)?),
        };
        if std::mem::replace(&mut memo.revision, revision) != revision {
            (memo.limits, memo.valid_shape, memo.variant) = (memo.loaded.limits().ok()?, None, None);
        }
        Some((memo, &mut self.shared))
    }
}

impl Scratch {
    pub fn lane(
        &mut self,
        session: &'static Session,
        context: &'static Context,
        stream: Handle,
    ) -> driver::Result<&'static Lane> {
        if let Some(lane) = self.lanes.get(&(context.id, stream)) {
            return Ok(lane);
        }
        let lane = context.device(session)?.lane(stream);
        self.lanes.insert((context.id, stream), lane);
        Ok(lane)
    }
}
