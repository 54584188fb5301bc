//! Rewritten forms of a kernel, compiled and loaded on first need.

use std::sync::Arc;

use smallvec::SmallVec;

use super::context::Context;
use super::device::Lane;
use super::driver::{self, RelaxedCapture};
use super::ffi::{Handle, LaidOut, Ptr, RawArguments};
use super::kernels::{Loaded, Memo};
use super::session::Session;
use crate::analysis::{Guarded, SiteSet};
use crate::instrument::abi::{CONSTANTS, Constants, HITS, Leeway};
use crate::kernel::{Kernel, WhyWatched};
use crate::launch::{Plan, Shape};
use crate::stack::{Event, Stack};

/// After this many, one more variant checks everything, so that no kernel keeps being compiled.
const MAX_PARTIAL: usize = 3;
/// Dynamic shared size, carve-out, required cluster shape, non-portable clusters, and cluster scheduling.
const COPIED_ATTRIBUTES: [u32; 7] = [8, 9, 11, 12, 13, 14, 15];
const REGISTERS_ATTRIBUTE: u32 = 4;

pub struct Variant {
    pub kernel: Arc<Kernel>,
    pub function: Handle,
    module: Handle,
    pub hits_address: u64,
    checked: SiteSet,
    registers: u32,
    passed_pointers: usize,
    /// The pointers that checked sites use directly, unless the table is needed whatever they are.
    direct_pointers: Option<Vec<usize>>,
}

#[derive(Default)]
pub struct Variants {
    list: Vec<Arc<Variant>>,
    refusal: Option<WhyWatched>,
    pub is_unloaded: bool,
}

impl Variants {
    pub fn has_any(&self) -> bool {
        !self.list.is_empty()
    }

    pub fn unload(&mut self, context: &Context) {
        self.is_unloaded = true;
        self.list.drain(..).for_each(|variant| _ = driver::inside(context.handle, || driver::unload(variant.module)));
    }
}

pub fn refused(status: super::ffi::Status) -> WhyWatched {
    WhyWatched::Refused(driver::error_name(status))
}

impl Memo {
    /// A variant that checks at least the plan's unproved sites, and that such a launch has the registers for.
    pub fn variant_for(
        &mut self,
        session: &'static Session,
        context: &'static Context,
        plan: &Plan,
        shape: &Shape,
        is_cooperative: bool,
    ) -> Result<&Arc<Variant>, WhyWatched> {
        let mut most_registers = context.limits.registers_for(shape.threads_per_block());
        if is_cooperative {
            let blocks = shape.blocks().div_ceil(context.multiprocessors.into());
            most_registers = context.limits.registers_for(shape.threads_per_block().next_multiple_of(32) * blocks);
        }
        let most_registers = most_registers.max(self.limits.registers);
        let suits = |variant: &Arc<Variant>| {
            variant.registers <= most_registers && plan.verdict.unproved.is_subset(&variant.checked)
        };
        let variant = match self.variant.take().filter(suits) {
            Some(variant) => variant,
            None => {
                let _relaxed = RelaxedCapture::enter();
                let mut variants = self.loaded.variants.lock();
                let known = variants.list.iter().find(|variant| suits(variant)).cloned();
                let variant =
                    known.map_or_else(|| variants.add(session, context, &self.loaded, plan, most_registers), Ok)?;
                variant.copy_attributes(&self.loaded);
                variant
            }
        };
        Ok(self.variant.insert(variant))
    }
}

impl Variants {
    fn add(
        &mut self,
        session: &'static Session,
        context: &'static Context,
        loaded: &Loaded,
        plan: &Plan,
        most_registers: u32,
    ) -> Result<Arc<Variant>, WhyWatched> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        let kernel = loaded.kernel(session).map_err(Clone::clone)?;
        let mut checked = plan.verdict.unproved.clone();
        self.list.iter().for_each(|earlier| checked.union_with(&earlier.checked));
        if self.list.len() >= MAX_PARTIAL {
            checked.clone_from(&kernel.summary.open_sites);
        }
        let built = Variant::build(session, context, loaded, kernel, checked, most_registers);
        self.refusal = built.as_ref().err().cloned();
        built.inspect(|variant| self.list.push(Arc::clone(variant)))
    }
}

impl Variant {
    fn build(
        session: &'static Session,
        context: &'static Context,
        loaded: &Loaded,
        kernel: &Arc<Kernel>,
        checked: SiteSet,
        most_registers: u32,
    ) -> Result<Arc<Self>, WhyWatched> {
        let rewritten = std::panic::catch_unwind(|| kernel.rewrite(&checked)).map_err(|_| WhyWatched::Internal)??;
        let (device, variables) =
            (context.device(session).map_err(refused)?, shared_variables(session, loaded, &rewritten.variables)?);
        let compile = |limit| {
            // Optimising a debug build could change its rounding, and break code that only works unoptimised.
            let module = driver::load_ptx(&rewritten.ptx(), limit, !kernel.is_debug).map_err(WhyWatched::Refused)?;
            let function = driver::function(module, &kernel.name).map_err(refused)?;
            Ok::<_, WhyWatched>((
                module,
                function,
                driver::function_attribute(function, REGISTERS_ATTRIBUTE).map_err(refused)?,
            ))
        };
        let (mut module, mut function, mut registers) = compile(None)?;
        if registers > most_registers {
            // Unloading would wait for running kernels, so the first attempt stays loaded.
            (module, function, registers) = compile(Some(most_registers))?;
        }
        if registers > most_registers {
            return Err(WhyWatched::Refused(format!(
                "it needs {registers} registers, and the launch allows {most_registers}"
            )));
        }
        let position = |site: usize| match &kernel.sites[site].guarded {
            Guarded::Argument(pointer) => {
                Some(kernel.summary.pointers.iter().position(|each| each.0 == *pointer).into_iter().collect())
            }
            Guarded::Travelling => Some((0..kernel.summary.pointers.len()).collect()),
            _ => None::<Vec<usize>>,
        };
        let direct = std::collections::BTreeSet::from_iter(checked.ones().filter_map(position).flatten());
        let variant = Arc::new(Self {
            kernel: Arc::clone(kernel),
            function,
            module,
            hits_address: driver::variable(module, HITS).map_err(refused)?.0,
            registers,
            passed_pointers: rewritten.passed_pointers,
            direct_pointers: (!rewritten.looks_up).then(|| direct.into_iter().collect()),
            checked,
        });
        let constants = Constants {
            log: device.log_address,
            state: device.state_address,
            module: session.faults.register(&variant),
        };
        let (address, _) = driver::variable(module, CONSTANTS).map_err(refused)?;
        driver::upload(address, &constants.encode(&variables), device.stream)
            .and_then(|()| driver::finish_stream(device.stream))
            .map_err(refused)?;
        Ok(variant)
    }

    fn copy_attributes(&self, original: &Loaded) {
        for attribute in COPIED_ATTRIBUTES {
            if let Ok(value) = driver::function_attribute(original.function, attribute)
                && driver::function_attribute(self.function, attribute) != Ok(value)
            {
                // If this one matters, the launch fails and the original runs instead.
                _ = driver::set_function_attribute(self.function, attribute, value);
            }
        }
    }

    /// The handle of a table that serves the next launch of this plan in the lane.
    pub fn table(
        &self,
        session: &'static Session,
        context: &'static Context,
        lane: &Lane,
        plan: &Plan,
    ) -> driver::Result<u64> {
        let are_exact =
            |direct: &Vec<usize>| direct.iter().all(|&position| plan.bounds[position].leeway == Leeway::None);
        if self.direct_pointers.as_ref().is_some_and(are_exact) {
            Ok(context.device(session)?.empty_table)
        } else {
            lane.table(session, context)
        }
    }

    /// Runs `submit` on the program's arguments followed by cuguard's.
    pub fn with_arguments<T>(
        &self,
        own: &LaidOut,
        plan: &Plan,
        launch: u32,
        table: u64,
        submit: impl FnOnce(RawArguments) -> T,
    ) -> T {
        let mut added = SmallVec::<[u64; 64]>::from_slice(&[launch.into(), table]);
        plan.bounds[..self.passed_pointers].iter().for_each(|bounds| added.extend_from_slice(&bounds.encode()));
        let mut each: SmallVec<[_; 32]> =
            (0..self.kernel.parameter_sizes.len()).map(|index| own.pointer(index)).collect();
        each.push(Ptr::lend(&added).cast());
        submit(RawArguments { each: Ptr::lend(&each), extra: Ptr::default() })
    }
}

/// The addresses of the original module's variables, which also become known buffers.
fn shared_variables(session: &Session, loaded: &Loaded, names: &[String]) -> Result<Vec<u64>, WhyWatched> {
    let Some(source) = loaded.source.as_ref().filter(|_| !names.is_empty()) else { return Ok(Vec::new()) };
    let module =
        if source.is_library { driver::module_of_library(source.owner).map_err(refused)? } else { source.owner };
    let address_of = |name: &String| {
        let (start, size) = driver::variable(module, name).map_err(|_| WhyWatched::HiddenVariable(name.clone()))?;
        session
            .note_variable(start, size, source.owner, || Event { call: "cuModuleGetGlobal", stack: Stack::default() });
        Ok(start)
    };
    names.iter().map(address_of).collect()
}
