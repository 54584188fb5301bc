//! The state of one process, made at its first driver call.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Once, OnceLock};

use super::buffers::Buffers;
use super::context::Contexts;
use super::failures::Failures;
use super::faults::Faults;
use super::history::History;
use super::hooks::graphs::Graphs;
use super::markers::Debts;
use super::modules::Modules;
use super::pool_uses::PoolUses;
use super::reporter::{self, Reporter};
use super::zones::Zones;
use super::{os, stacks};
use crate::cache::Cache;
use crate::finding::{Finding, Narrator};
use crate::settings::{FAILURE_STATUS, Settings};
use crate::tally::Counter;

/// A forked child starts a session of its own in the next slot; deeper forks than this run unchecked.
const GENERATIONS: usize = 16;
static SESSIONS: [OnceLock<Option<Session>>; GENERATIONS] = [const { OnceLock::new() }; GENERATIONS];
static GENERATION: AtomicUsize = AtomicUsize::new(0);

pub struct Session {
    pub process: u32,
    pub settings: Settings,
    pub reporter: Reporter,
    pub buffers: Buffers,
    pub contexts: Contexts,
    pub modules: Modules,
    pub graphs: Graphs,
    pub history: History,
    pub owed_markers: Debts,
    pub faults: Faults,
    pub failures: Failures,
    pub zones: Zones,
    pub pool_uses: PoolUses,
    /// Raised when a kernel's handle or attributes may have changed, which makes each thread look again.
    pub revision: AtomicU64,
    /// How many stream captures are under way.
    pub captures: AtomicUsize,
    cache: OnceLock<Cache>,
    /// How many launches the kernel filters have allowed.
    allowed_launches: AtomicU64,
    is_broken: AtomicBool,
}

extern "C" fn after_fork() {
    if Session::existing().is_some() {
        GENERATION.fetch_add(1, Relaxed);
    }
}

impl Session {
    #[inline]
    pub fn get() -> Option<&'static Self> {
        SESSIONS.get(GENERATION.load(Relaxed))?.get_or_init(Self::start).as_ref()
    }

    pub fn existing() -> Option<&'static Self> {
        SESSIONS.get(GENERATION.load(Relaxed))?.get()?.as_ref()
    }

    /// `None` in a process that is not to be checked.
    fn start() -> Option<Self> {
        static HOOKED: Once = Once::new();
        HOOKED.call_once(|| {
            os::in_forked_child(after_fork);
            // The library has its own copy of the standard library, so this is not the program's hook.
            std::panic::set_hook(Box::new(|panic| reporter::say(&format!("internal error: {panic}"))));
        });
        os::watch_pools();
        let settings = Settings::from_environment().unwrap_or_else(|error| {
            reporter::say(&format!(
                "a CUGUARD_* variable is wrong: {}",
                error.to_string().lines().next().unwrap_or_default()
            ));
            os::exit_now(FAILURE_STATUS)
        });
        (!settings.no_children || !os::is_descendant()).then(|| Self {
            process: std::process::id(),
            cache: OnceLock::new(),
            allowed_launches: AtomicU64::new(0),
            reporter: Reporter::new(&settings),
            settings,
            buffers: Buffers::default(),
            contexts: Contexts::default(),
            modules: Modules::default(),
            graphs: Graphs::default(),
            history: History::default(),
            owed_markers: Debts::default(),
            faults: Faults::default(),
            failures: Failures::default(),
            zones: Zones::default(),
            pool_uses: PoolUses::default(),
            revision: AtomicU64::new(0),
            captures: AtomicUsize::new(0),
            is_broken: AtomicBool::new(false),
        })
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
    }

    /// Runs `work`, unless cuguard is out of order. After a panic the state cannot be trusted, and so it is.
    #[inline]
    pub fn guarded<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        (!self.is_broken()).then_some(())?;
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).inspect_err(|_| self.give_up()).ok()
    }

    #[cold]
    fn give_up(&self) {
        self.is_broken.store(true, Relaxed);
        self.reporter.count(Counter::Failures, 1);
        self.reporter.gap(None, "cuguard failed, and nothing after that was checked".into());
    }

    pub fn cache(&self) -> &Cache {
        self.cache.get_or_init(Cache::at_home)
    }

    /// Counts a launch that the filters allow, and says whether it is among those to be checked.
    pub fn takes_turn(&self) -> bool {
        let Settings { launch_skip, launch_count, .. } = self.settings;
        let turn = || self.allowed_launches.fetch_add(1, Relaxed).checked_sub(launch_skip);
        (launch_skip, launch_count) == (0, None)
            || turn().is_some_and(|turn| launch_count.is_none_or(|count| turn < count))
    }

    pub fn is_capturing(&self, stream: super::ffi::Handle) -> bool {
        self.captures.load(Relaxed) > 0 && super::driver::is_capturing(stream)
    }

    /// Words a finding against the buffers as they are now.
    pub fn narrate<T>(&self, word: impl FnOnce(Narrator) -> T) -> T {
        word(Narrator { memory: &self.buffers.read(), symbolize: &stacks::symbolize })
    }

    /// Counts an error, and reports it unless one with the same `site` was.
    pub fn error(&self, site: impl std::hash::Hash, word: impl FnOnce(Narrator) -> Finding) {
        self.reporter.report(Counter::Errors, site, || self.narrate(word));
    }
}
