//! Decides which sites of a launch the device must check, and remembers the answers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Shape;
use super::runs::Runs;
use crate::analysis::value::sign_extend;
use crate::instrument::Pointers;
use crate::instrument::abi::{Bounds, Leeway};
use crate::proof::{Inputs, SHAPE_INPUTS, Scalar, Summary, Verdict, Workspace, prove};

const MAX_REMEMBERED: usize = 4096;
/// Proofs that keep missing stop once they cost about as much as compiling the checks would.
const PROOF_ALLOWANCE: Duration = Duration::from_millis(100);

/// A launch's arguments.
pub trait Arguments {
    /// Up to eight bytes of a parameter, as a little-endian number.
    fn read(&self, index: usize, offset: u32, bytes: u8) -> u64;
}

/// The program's buffers.
pub trait BufferView {
    /// Changes whenever one comes or goes.
    fn epoch(&self) -> u64;
    /// What a kernel may reach through `pointer`.
    fn bounds(&self, pointer: u64) -> Bounds;
    /// The same, but quick: only if it points into a buffer that is tracked.
    fn tracked(&self, pointer: u64) -> Option<Bounds>;
    /// Whether [`Self::bounds`] still gives each of these answers.
    fn agrees_with(&self, lookups: &[(u64, Bounds)]) -> bool;
    /// See [`crate::memory::Memory::is_ambiguous`].
    fn is_ambiguous(&self, pointer: u64) -> bool;
}

#[derive(Debug)]
pub struct Plan {
    pub verdict: Verdict,
    /// The verdict leaves the device nothing to check.
    pub is_proved: bool,
    /// For each of the kernel's pointers.
    pub bounds: Vec<Bounds>,
    /// Each address that was looked up, with the answer. The plan holds while those do.
    lookups: Vec<(u64, Bounds)>,
    epoch: AtomicU64,
}

/// A launch's shape, and then its scalars.
type Values = Box<[i64]>;

/// The plans of one kernel, for one thread.
#[derive(Default)]
pub struct Planner {
    inputs: Values,
    previous: Values,
    /// The last to be worked out.
    latest: Option<Arc<Plan>>,
    known: FxHashMap<Values, Arc<Plan>>,
    runs: Runs,
    /// The plan for the proved run.
    run_plan: Option<Arc<Plan>>,
    proving: Duration,
    since: Option<Instant>,
}

impl Plan {
    fn prove(
        &mut self,
        summary: &Summary,
        values: &[i64],
        progression: Option<(&[i64], u32)>,
        workspace: &mut Workspace,
    ) {
        let bounds: SmallVec<[Range<u64>; 8]> = self.bounds.iter().map(|bounds| bounds.range.clone()).collect();
        self.verdict = prove(summary, Inputs { values, progression, bounds: &bounds }, workspace);
    }

    fn prove_once(&mut self, summary: &Summary, values: &[i64], buffers: &impl BufferView, workspace: &mut Workspace) {
        self.prove(summary, values, None, workspace);
        // A biased pointer may use any live buffer, so it is as well, and much faster, to check it against the one
        // that it does use.
        let looked_up = self.lookups.len();
        for ((bounds, &strays), position) in self.bounds.iter_mut().zip(&self.verdict.strays_to).zip(0..) {
            let (Some([low, high]), pointer) = (strays, self.lookups[position].0) else { continue };
            // A pool block has no leeway, unless all that a site can reach lies in one other block.
            let holds_all = |target: &Bounds| low >= target.range.start.into() && high < target.range.end.into();
            let is_meant = |target: &Bounds| {
                (target.range.end == pointer || pointer != bounds.range.start)
                    && holds_all(target)
                    && buffers.is_ambiguous(pointer)
            };
            if let Some(stray) = u64::try_from(low.midpoint(high)).ok().filter(|stray| !bounds.range.contains(stray))
                && let Some(target) = buffers.tracked(stray).filter(|target| target.range.contains(&stray))
                && (bounds.leeway != Leeway::None || is_meant(&target))
            {
                bounds.range = target.range.clone();
                self.lookups.push((stray, target));
            }
        }
        if self.lookups.len() > looked_up {
            self.prove(summary, values, None, workspace);
        }
    }

    /// What holds for all the pointers at these positions.
    pub fn pointers(&self, positions: &[usize]) -> Pointers {
        let each = positions.iter().map(|&position| Pointers::of(self.lookups[position].0, &self.bounds[position]));
        each.min().unwrap_or(Pointers::Starts)
    }

    /// The addresses whose buffers the plan rests on.
    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.lookups.iter().map(|(address, _)| *address)
    }

    pub fn holds(&self, buffers: &impl BufferView) -> bool {
        let epoch = buffers.epoch();
        self.epoch.load(Relaxed) == epoch
            || buffers.agrees_with(&self.lookups).then(|| self.epoch.store(epoch, Relaxed)).is_some()
    }
}

impl Planner {
    pub fn new(summary: &Summary) -> Self {
        let inputs = Values::from(vec![0; SHAPE_INPUTS + summary.scalars.len()]);
        Self { previous: inputs.clone(), inputs, ..Self::default() }
    }

    /// With no `workspace`, nothing is proved.
    pub fn plan(
        &mut self,
        summary: &Summary,
        shape: &Shape,
        arguments: &impl Arguments,
        buffers: &impl BufferView,
        workspace: Option<&mut Workspace>,
    ) -> Arc<Plan> {
        let (Shape { grid: [gx, gy, gz], block: [bx, by, bz], dynamic_shared }, inputs) = (*shape, &mut *self.inputs);
        self.previous.copy_from_slice(inputs);
        inputs[..SHAPE_INPUTS].copy_from_slice(&[gx, gy, gz, bx, by, bz, dynamic_shared].map(i64::from));
        for (input, &Scalar { index, offset, bytes }) in inputs[SHAPE_INPUTS..].iter_mut().zip(&summary.scalars) {
            *input = sign_extend(arguments.read(index, offset, bytes).cast_signed(), bytes * 8);
        }
        if workspace.is_none() {
            self.forget_all_but_pointers(summary);
        }
        let in_run = self.run_plan.as_ref().filter(|plan| self.runs.covers(&self.inputs) && plan.holds(buffers));
        match in_run.or_else(|| self.known.get(&self.inputs).filter(|plan| plan.holds(buffers))) {
            Some(plan) => Arc::clone(plan),
            None => self.work_out(summary, buffers, workspace),
        }
    }

    /// With no proofs, launches that only differ in the rest share a plan.
    fn forget_all_but_pointers(&mut self, summary: &Summary) {
        let ignored = self.inputs.iter_mut().enumerate().filter(|(position, _)| !summary.decides_bounds(*position));
        ignored.for_each(|(_, input)| *input = 0);
    }

    /// The value that the latest launch gave one of the kernel's pointers.
    pub fn pointer(&self, summary: &Summary, position: usize) -> u64 {
        self.inputs[summary.pointers[position].1].cast_unsigned()
    }

    #[cold]
    fn work_out(
        &mut self,
        summary: &Summary,
        buffers: &impl BufferView,
        workspace: Option<&mut Workspace>,
    ) -> Arc<Plan> {
        let epoch = buffers.epoch().into();
        let pointers = (0..summary.pointers.len()).map(|position| self.pointer(summary, position));
        let lookups: Vec<_> = pointers.map(|pointer| (pointer, buffers.bounds(pointer))).collect();
        let bounds = lookups.iter().map(|(_, bounds)| bounds.clone()).collect();
        let mut plan = Plan { verdict: Verdict::default(), is_proved: false, bounds, lookups, epoch };
        self.allow_for_distances(summary, &mut plan, buffers);
        let started = Instant::now();
        let age = started - *self.since.get_or_insert(started);
        let is_worth_it = self.proving < PROOF_ALLOWANCE || self.proving * 5 < age;
        let mut is_run = false;
        match workspace.filter(|_| is_worth_it) {
            Some(workspace) => {
                plan.prove_once(summary, &self.inputs, buffers, workspace);
                is_run = self.widen_to_run(summary, &mut plan, workspace);
                self.proving += started.elapsed();
            }
            None => plan.verdict = Verdict::without_proof(summary),
        }
        let plan = Arc::new(Plan { is_proved: plan.verdict.unproved.is_clear(), ..plan });
        self.latest = Some(Arc::clone(&plan));
        if is_run {
            self.run_plan = Some(Arc::clone(&plan));
        }
        if self.known.len() >= MAX_REMEMBERED {
            self.known.clear();
        }
        self.known.insert(self.inputs.clone(), Arc::clone(&plan));
        plan
    }

    /// Makes the plan hold for a whole run of launches, if that leaves the device no more to check.
    fn widen_to_run(&mut self, summary: &Summary, plan: &mut Plan, workspace: &mut Workspace) -> bool {
        let own = plan.verdict.clone();
        // What is unproved twice running mostly depends on data, and so will be again.
        let is_steady = self.latest.as_ref().is_some_and(|latest| latest.verdict.unproved == own.unproved);
        let has_own_bounds = plan.lookups.len() == plan.bounds.len();
        let is_run = self.runs.extend(&self.inputs, &self.previous, |run| {
            let keeps_bounds = run.changed().all(|position| !summary.decides_bounds(position));
            has_own_bounds && (own.unproved.is_clear() || (is_steady && keeps_bounds)) && {
                plan.prove(summary, &run.first, Some((&run.steps, run.count)), workspace);
                plan.verdict.unproved.is_subset(&own.unproved)
            }
        });
        if !is_run {
            plan.verdict = own;
        }
        is_run
    }

    /// A 64-bit argument that is exactly the distance to another buffer's start is meant to reach it: `a[b - a]`.
    fn allow_for_distances(&self, summary: &Summary, plan: &mut Plan, buffers: &impl BufferView) {
        for &(position, count, scale) in &summary.displacements {
            let reached = self.pointer(summary, position).wrapping_add_signed(self.inputs[count].wrapping_mul(scale));
            let Bounds { range, leeway } = &mut plan.bounds[position];
            if *leeway == Leeway::None
                && !(range.start..=range.end).contains(&reached)
                && buffers.tracked(reached).is_some_and(|other| other.leeway == Leeway::None)
            {
                *leeway = Leeway::LiveBuffers;
            }
        }
    }
}
