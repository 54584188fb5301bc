//! Decides which sites of a launch the device must check, and remembers the answers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Shape;
use crate::instrument::abi::{Bounds, Leeway};
use crate::proof::{Inputs, SHAPE_INPUTS, Summary, Verdict, Workspace, prove};

const MAX_REMEMBERED: usize = 4096;
/// The most launches that one proof of a progression tries to cover.
const LONGEST_RUN: u32 = 1 << 16;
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
}

#[derive(Debug)]
pub struct Plan {
    pub verdict: Verdict,
    /// For each of the kernel's pointers.
    pub bounds: Vec<Bounds>,
    /// Each address that was looked up, with the answer. The plan holds while those do.
    lookups: Vec<(u64, Bounds)>,
    epoch: AtomicU64,
}

/// Launches at `first + n * steps`, for `n` up to `count`, that one plan covers.
struct Run {
    first: Vec<i64>,
    steps: Vec<i64>,
    count: u32,
    plan: Arc<Plan>,
}

/// The plans of one kernel, for one thread.
#[derive(Default)]
pub struct Planner {
    inputs: Vec<i64>,
    previous: Vec<i64>,
    latest: Option<Arc<Plan>>,
    known: FxHashMap<Box<[i64]>, Arc<Plan>>,
    run: Option<Run>,
    /// How the inputs changed at the last miss.
    last_steps: Vec<i64>,
    /// Misses to let pass before trying a progression again, and how many that was last time.
    patience: (u32, u32),
    proving: Duration,
    since: Option<Instant>,
}

impl Plan {
    fn holds(&self, buffers: &impl BufferView) -> bool {
        let epoch = buffers.epoch();
        let is_unchanged = || self.lookups.iter().all(|(pointer, bounds)| buffers.bounds(*pointer) == *bounds);
        self.epoch.load(Relaxed) == epoch || is_unchanged().then(|| self.epoch.store(epoch, Relaxed)).is_some()
    }
}

impl Run {
    fn covers(&self, inputs: &[i64]) -> bool {
        let moved = || inputs.iter().zip(&self.first).map(|(now, first)| now.wrapping_sub(*first)).zip(&self.steps);
        let nth = moved().find(|(_, step)| **step != 0).and_then(|(moved, &step)| moved.checked_div(step));
        nth.is_some_and(|nth| {
            (0..=self.count.into()).contains(&nth) && moved().all(|(moved, step)| step.checked_mul(nth) == Some(moved))
        })
    }
}

impl Planner {
    /// With no `workspace`, nothing is proved.
    pub fn plan(
        &mut self,
        summary: &Summary,
        shape: &Shape,
        arguments: &impl Arguments,
        buffers: &impl BufferView,
        workspace: Option<&mut Workspace>,
    ) -> &Arc<Plan> {
        std::mem::swap(&mut self.inputs, &mut self.previous);
        self.inputs.clear();
        self.inputs.extend(shape.grid.into_iter().chain(shape.block).chain([shape.dynamic_shared]).map(i64::from));
        self.inputs.extend(summary.scalars.iter().map(|scalar| {
            crate::analysis::value::sign_extend(
                arguments.read(scalar.index, scalar.offset, scalar.bytes).cast_signed(),
                scalar.bytes * 8,
            )
        }));
        let repeated = self.latest.take().filter(|_| self.inputs == self.previous);
        let in_run = || self.run.as_ref().filter(|run| run.covers(&self.inputs)).map(|run| Arc::clone(&run.plan));
        let valid = |plan: Option<Arc<Plan>>| plan.filter(|plan| plan.holds(buffers));
        let remembered =
            valid(repeated).or_else(|| valid(in_run())).or_else(|| valid(self.known.get(&self.inputs[..]).cloned()));
        let plan = remembered.unwrap_or_else(|| self.work_out(summary, buffers, workspace));
        self.latest.insert(plan)
    }

    /// The value that the latest launch gave one of the kernel's pointers.
    pub fn pointer(&self, summary: &Summary, position: usize) -> u64 {
        self.inputs[summary.pointers[position].1].cast_unsigned()
    }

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
        let mut plan = Plan { verdict: Verdict::default(), bounds, lookups, epoch };
        self.allow_for_distances(summary, &mut plan, buffers);
        let started = Instant::now();
        let age = started - *self.since.get_or_insert(started);
        let is_worth_it = self.proving < PROOF_ALLOWANCE || self.proving * 5 < age;
        let run = match workspace.filter(|_| is_worth_it) {
            Some(workspace) => {
                let run = self.prove_run(summary, &mut plan, workspace);
                if run.is_none() {
                    self.prove_once(summary, &mut plan, buffers, workspace);
                }
                self.proving += started.elapsed();
                run
            }
            None => {
                plan.verdict.unproved.clone_from(&summary.open_sites);
                None
            }
        };
        let plan = Arc::new(plan);
        if let Some(count) = run {
            self.run = Some(Run {
                first: self.inputs.clone(),
                steps: self.last_steps.clone(),
                count,
                plan: Arc::clone(&plan),
            });
        }
        if self.known.len() >= MAX_REMEMBERED {
            self.known.clear();
        }
        self.known.insert(self.inputs[..].into(), Arc::clone(&plan));
        plan
    }

    /// A 64-bit argument that is exactly the distance to another buffer's start is meant to reach it: `a[b - a]`.
    fn allow_for_distances(&self, summary: &Summary, plan: &mut Plan, buffers: &impl BufferView) {
        for &(position, count, scale) in &summary.displacements {
            let reached = self.pointer(summary, position).wrapping_add_signed(self.inputs[count].wrapping_mul(scale));
            let Bounds { range, leeway } = &mut plan.bounds[position];
            if *leeway == Leeway::None
                && !(range.start..=range.end).contains(&reached)
                && buffers.bounds(reached).leeway == Leeway::None
            {
                *leeway = Leeway::LiveBuffers;
            }
        }
    }

    fn prove(&self, summary: &Summary, plan: &Plan, count: Option<u32>, workspace: &mut Workspace) -> Verdict {
        let bounds: smallvec::SmallVec<[Range<u64>; 8]> =
            plan.bounds.iter().map(|bounds| bounds.range.clone()).collect();
        let progression = count.map(|count| (&self.last_steps[..], count));
        prove(summary, Inputs { values: &self.inputs, progression, bounds: &bounds }, workspace)
    }

    fn prove_once(&self, summary: &Summary, plan: &mut Plan, buffers: &impl BufferView, workspace: &mut Workspace) {
        plan.verdict = self.prove(summary, plan, None, workspace);
        // A biased pointer may use any live buffer, so it is as well, and much faster, to check it against the one it uses.
        let mut is_rebased = false;
        for (bounds, &stray) in plan.bounds.iter_mut().zip(&plan.verdict.strays_to) {
            if let Some(stray) = stray.filter(|stray| bounds.leeway != Leeway::None && !bounds.range.contains(stray))
                && let target = buffers.bounds(stray)
                && target.range.contains(&stray)
            {
                bounds.range = target.range.clone();
                plan.lookups.push((stray, target));
                is_rebased = true;
            }
        }
        if is_rebased {
            plan.verdict = self.prove(summary, plan, None, workspace);
        }
    }

    /// When arguments keep changing by the same steps, as a loop's counter makes them, proves many launches at once.
    fn prove_run(&mut self, summary: &Summary, plan: &mut Plan, workspace: &mut Workspace) -> Option<u32> {
        let steps: Vec<_> =
            self.inputs.iter().zip(&self.previous).map(|(now, before)| now.wrapping_sub(*before)).collect();
        // A grid that shrinks now and then breaks a run, which then goes on as before.
        let resumes =
            self.run.as_ref().filter(|run| run.steps[SHAPE_INPUTS..] == steps[SHAPE_INPUTS..]).map(|run| run.count);
        let repeats = steps == self.last_steps && steps.iter().any(|&step| step != 0);
        self.last_steps = self.run.take().filter(|_| resumes.is_some() && !repeats).map_or(steps, |run| run.steps);
        if !repeats && resumes.is_none() {
            return None;
        }
        if self.patience.0 > 0 {
            self.patience.0 -= 1;
            return None;
        }
        let longest = resumes.map_or(LONGEST_RUN, |count| (count * 4).min(LONGEST_RUN));
        for count in std::iter::successors(Some(longest), |count| Some(count / 4)).take_while(|&count| count >= 4) {
            plan.verdict = self.prove(summary, plan, Some(count), workspace);
            if plan.verdict.unproved.is_clear() {
                return Some(count);
            }
        }
        let wait = (self.patience.1 * 4).clamp(16, 1 << 20);
        self.patience = (wait, wait);
        None
    }
}
