//! A kernel as loaded in one context.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::context::Context;
use super::ffi::Handle;
use super::modules::{Named, Source};
use super::roster::Listing;
use super::session::Session;
use super::variants::Variants;
use super::{driver, reporter};
use crate::analysis::SiteSet;
use crate::instrument::{Policy, Rewritten};
use crate::kernel::{Kernel, WhyWatched};
use crate::launch::{KernelLimits, Plan};
use crate::source::demangle;
use crate::tally::Counter;

const PTX_VERSION_ATTRIBUTE: u32 = 5;

pub struct Loaded {
    /// Mangled.
    pub name: String,
    /// A `CUfunction`, whichever kind of handle launches name.
    pub function: Handle,
    pub source: Option<Arc<Source>>,
    architectures: (u32, u32),
    analysed: OnceLock<Result<Arc<Kernel>, WhyWatched>>,
    pub variants: Mutex<Variants>,
    pub listing: Listing,
    /// One bit for each tier that has been announced.
    announced: AtomicU8,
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
            listing: session.reporter.roster.list(&name),
            name,
            architectures: (driver::function_attribute(function, PTX_VERSION_ATTRIBUTE).ok()?, context.architecture),
            function,
            source,
            analysed: OnceLock::new(),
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
