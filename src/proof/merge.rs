//! One form for a value that comes from several paths.

use num_integer::Integer;
use smallvec::SmallVec;

use super::Prover;
use super::form::{Form, Interval};
use super::loops::MAX_ITERATIONS;
use super::solver::Scope;
use super::walk::Reach;
use crate::analysis::value::ValueId;

/// Each candidate is tried against every path, so a wide switch only gets a range.
const MAX_CANDIDATES: usize = 3;
const MAX_SWITCH_WIDTH: i128 = 16;

/// Each path's scope, with the value's form there.
pub(super) type Paths = SmallVec<[(Scope, Form); 2]>;

/// The integers in `range` that are a multiple of `stride` from its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Lattice {
    pub range: Interval,
    pub stride: i128,
}

impl Lattice {
    pub fn hull(self, other: Self) -> Self {
        let stride = self.stride.gcd(&other.stride).gcd(&(self.range.low - other.range.low));
        Self { range: self.range.hull(other.range), stride }
    }
}

impl Prover<'_> {
    pub(super) fn select(&mut self, id: ValueId, condition: ValueId, yes: ValueId, no: ValueId) -> Option<Form> {
        if let Some(truth) = self.decided(condition) {
            return Some(self.form(if truth { yes } else { no }));
        }
        let (joint, mut paths, mut sides) = (self.work.solver.scope(), Paths::new(), SmallVec::<[_; 2]>::new());
        // Both are worked out here first, so that the unknowns in them outlive the two sides.
        for (truth, side, form) in [(true, yes, self.form(yes)), (false, no, self.form(no))] {
            if self.assume(condition, truth) {
                paths.push((self.work.solver.scope(), form));
                sides.push(side);
            }
            self.work.solver.enter(joint);
        }
        self.merge_values(id, joint, &paths, &sides)
    }

    /// As [`Self::merge`], for the node `id` and the values on its paths, which may point into different buffers.
    pub(super) fn merge_values(
        &mut self,
        id: ValueId,
        joint: Scope,
        paths: &Paths,
        values: &[ValueId],
    ) -> Option<Form> {
        self.work.merged_reaches.remove(&id);
        let pointer =
            (self.summary.facts.origins.root(id) == Some(id)).then(|| self.merge_pointers(id, joint, paths, values));
        pointer.flatten().or_else(|| self.merge(joint, paths))
    }

    /// An unknown address, of which only its distances from the two ends of its buffer are known.
    fn merge_pointers(&mut self, id: ValueId, joint: Scope, paths: &Paths, values: &[ValueId]) -> Option<Form> {
        let (mut behind, mut ahead, mut zeros) = (Paths::new(), Paths::new(), u32::MAX);
        for ((scope, form), &value) in paths.iter().zip(values) {
            self.work.solver.enter(*scope);
            let reach = self.reach(self.summary.facts.origins.root(value)?)?;
            let offset = form.minus(&reach.start)?;
            ahead.push((*scope, reach.length.minus(&offset)?));
            behind.push((*scope, offset));
            zeros = zeros.min(form.trailing_zeros());
        }
        let (behind, ahead) = (self.merge(joint, &behind)?, self.merge(joint, &ahead)?);
        let address = self.unknown(Interval::of_type(self.summary.facts.ssa.values[id].bits, true), zeros)?;
        let reach = Reach { start: address.minus(&behind)?, length: behind.plus(&ahead)?, pointer: None };
        self.work.merged_reaches.insert(id, (joint, reach));
        Some(address)
    }

    /// The value on each path, ready for [`Self::merge`]. Leaves the solver in the last path's scope.
    pub(super) fn along(&mut self, paths: impl IntoIterator<Item = (Scope, ValueId)>) -> Paths {
        let form = |(scope, value)| {
            self.work.solver.enter(scope);
            let form = self.form(value);
            (scope, self.work.solver.simplified(form, MAX_ITERATIONS - 1))
        };
        paths.into_iter().map(form).collect()
    }

    /// A form that holds in `joint` whichever path was taken. Leaves the solver in `joint`.
    pub(super) fn merge(&mut self, joint: Scope, paths: &Paths) -> Option<Form> {
        let merged = self
            .common_form(joint, paths)
            .or_else(|| self.switched_form(joint, paths))
            .or_else(|| self.enclosing_form(joint, paths));
        self.work.solver.enter(joint);
        merged
    }

    /// Atoms from inside one path mean nothing on the others.
    fn outlives(&self, form: &Form, joint: Scope) -> bool {
        self.work.solver.home(form) <= joint
    }

    /// One path's form, if it is also right on the others, as after a loop that may run no times.
    fn common_form(&mut self, joint: Scope, paths: &Paths) -> Option<Form> {
        let mut candidates = paths.iter().map(|(_, form)| form).rev().take(MAX_CANDIDATES);
        let fits_all = |candidate: &&Form| {
            self.outlives(candidate, joint)
                && paths.iter().all(|(scope, form)| match candidate.minus(form) {
                    Some(difference) if difference.terms.is_empty() => difference.constant == 0,
                    Some(difference) => {
                        self.work.solver.enter(*scope);
                        self.work.solver.within(&difference, Interval::new(0, 0))
                    }
                    None => false,
                })
        };
        candidates.find(fits_all).cloned()
    }

    /// Two paths a constant apart, chosen by a test of a few low bits, as when a loop's remainder is done in halves.
    fn switched_form(&mut self, joint: Scope, paths: &Paths) -> Option<Form> {
        let [(skipped_scope, skipped), (taken_scope, taken)] = &paths[..] else { return None };
        let distance = taken.minus(skipped)?.as_constant().filter(|_| self.outlives(skipped, joint))?;
        let test = self
            .work
            .solver
            .facts_between(joint, *taken_scope)
            .into_iter()
            .next()
            .filter(|test| self.outlives(test, joint))?;
        self.work.solver.enter(*skipped_scope);
        self.work.solver.at_most(&test, -1).then_some(())?;
        self.work.solver.enter(joint);
        let Interval { low, high } = self.work.solver.range(&test);
        // floor(test / width) is then 0 where the test passed, and -1 where it did not.
        let width = Some((-low).max(high + 1)).filter(|width| (1..=MAX_SWITCH_WIDTH).contains(width))?;
        self.quotient(&test, width)?.times(distance)?.plus(taken)
    }

    /// A new unknown over all paths' values, tied to the terms that they share.
    fn enclosing_form(&mut self, joint: Scope, paths: &Paths) -> Option<Form> {
        let mut shared = Form { constant: 0, terms: paths.first()?.1.terms.clone() };
        shared.terms.retain(|&mut (atom, factor)| {
            self.outlives(&Form::atom(atom), joint) && paths.iter().all(|(_, form)| form.coefficient(atom) == factor)
        });
        let whole = self.lattice(paths, &Form::default())?;
        let beyond_shared = if shared.terms.is_empty() { None } else { self.lattice(paths, &shared) };
        self.work.solver.enter(joint);
        let merged = self.unknown_on(whole)?;
        if let Some((Lattice { range, .. }, beyond)) = beyond_shared.zip(merged.minus(&shared)) {
            self.define(&merged, [Some(beyond.negated().offset(range.high)), Some(beyond.offset(-range.low))]);
        }
        Some(merged)
    }

    /// What the paths' forms, less `base`, can be.
    pub(super) fn lattice(&mut self, paths: &Paths, base: &Form) -> Option<Lattice> {
        let mut all: Option<Lattice> = None;
        for (scope, form) in paths {
            self.work.solver.enter(*scope);
            let form = form.minus(base)?;
            let (range, stride) = (self.work.solver.range(&form), form.stride().into());
            let own = Lattice { range: Interval::new(range.low, range.high.max(range.low)), stride };
            all = Some(all.map_or(own, |all| all.hull(own)));
        }
        all
    }

    pub(super) fn unknown_on(&mut self, Lattice { range, stride }: Lattice) -> Option<Form> {
        let steps = self.unknown(Interval::new(0, (range.high - range.low) / stride.max(1)), 0)?;
        Some(steps.times(stride)?.offset(range.low))
    }
}
