//! What each thread remembers about the kernels that it launches.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::context::Context;
use super::device::Lane;
use super::ffi::Handle;
use super::kernels::Loaded;
use super::markers::Run;
use super::roster::Listing;
use super::session::Session;
use super::variants::Variant;
use super::words::Search;
use super::zones::{Exposure, SeenPointers};
use super::{driver, stacks};
use crate::kernel::{Kernel, WhyWatched};
use crate::launch::{KernelLimits, Planner, Shape, is_dense};
use crate::proof::Workspace;

const MAX_DENSE_LAUNCHES: usize = 1 << 15;

/// What lets a repeated launch go by with no lock and no lookup.
pub struct Memo {
    revision: u64,
    pub loaded: Arc<Loaded>,
    pub listing: Listing,
    /// `None` if it can only be watched.
    pub kernel: Option<Arc<Kernel>>,
    /// The latest that was within the limits.
    pub valid_shape: Option<Shape>,
    pub limits: KernelLimits,
    pub is_filtered: bool,
    /// See [`is_dense`].
    pub is_dense: bool,
    pub watched_launches: u64,
    pub search: Option<Search>,
    pub variant: Option<Arc<Variant>>,
    pub planner: Planner,
    pub stack: stacks::Remembered,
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
    /// By the context and the stream.
    lanes: FxHashMap<(u64, Handle), &'static Lane>,
    latest_lane: Option<((u64, Handle), &'static Lane)>,
    pub run: Run,
    pub seen_pointers: SeenPointers,
    /// By the [`work`](super::history::Record::work) of each launch of a dense kernel.
    dense_launches: FxHashMap<u64, Exposure>,
}

thread_local! {
    static STATE: RefCell<ThreadState> = RefCell::default();
}

/// Static destructors launch after the thread's storage is gone, and get a fresh state each time.
pub fn with_thread_state<T>(mut work: impl FnMut(&mut ThreadState) -> T) -> T {
    #[cold]
    fn afresh<T>(mut work: impl FnMut(&mut ThreadState) -> T) -> T {
        work(&mut ThreadState::default())
    }
    let remembered = STATE.try_with(|state| state.try_borrow_mut().ok().map(|mut state| work(&mut state)));
    remembered.ok().flatten().unwrap_or_else(|| afresh(work))
}

impl Memo {
    fn new(session: &Session, loaded: Arc<Loaded>) -> Option<Self> {
        let (revision, kernel) = (session.revision.load(Relaxed), loaded.kernel(session));
        Some(Self {
            revision,
            listing: loaded.listing,
            kernel: kernel.ok().cloned(),
            valid_shape: None,
            limits: loaded.limits().ok()?,
            is_filtered: matches!(kernel, Err(WhyWatched::Filtered)),
            is_dense: is_dense(&loaded.name),
            watched_launches: 0,
            search: None,
            variant: None,
            planner: kernel.map(|kernel| Planner::new(&kernel.summary)).unwrap_or_default(),
            stack: stacks::Remembered::default(),
            loaded,
        })
    }

    #[cold]
    fn refresh(&mut self) -> Option<()> {
        (self.limits, self.valid_shape, self.variant) = (self.loaded.limits().ok()?, None, None);
        Some(())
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
            std::hint::cold_path();
            self.memos.retain(|_, memo| !memo.loaded.variants.lock().is_unloaded);
        }
        let memo = match self.memos.entry(key) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                std::hint::cold_path();
                new.insert(Memo::new(session, load()?)?)
            }
        };
        if std::mem::replace(&mut memo.revision, revision) != revision {
            memo.refresh()?;
        }
        Some((memo, &mut self.shared))
    }
}

impl Scratch {
    pub fn dense_launch(&self, work: u64) -> Option<Exposure> {
        self.dense_launches.get(&work).copied()
    }

    pub fn note_dense_launch(&mut self, work: u64, exposure: Exposure) {
        if self.dense_launches.len() >= MAX_DENSE_LAUNCHES {
            self.dense_launches.clear();
        }
        self.dense_launches.insert(work, exposure);
    }

    #[inline]
    pub fn lane(
        &mut self,
        session: &'static Session,
        context: &'static Context,
        stream: Handle,
    ) -> driver::Result<&'static Lane> {
        match self.latest_lane {
            Some((key, lane)) if key == (context.id, stream) => Ok(lane),
            _ => self.change_lane(session, context, stream),
        }
    }

    #[inline(never)]
    fn change_lane(
        &mut self,
        session: &'static Session,
        context: &'static Context,
        stream: Handle,
    ) -> driver::Result<&'static Lane> {
        let (key, device) = ((context.id, stream), context.device(session)?);
        let lane = *self.lanes.entry(key).or_insert_with(|| device.lane(stream));
        self.latest_lane = Some((key, lane));
        Ok(lane)
    }
}
