//! Visits a kernel's blocks in order, and tries each access under the facts that hold there.

use smallvec::SmallVec;

use super::form::{Form, Interval};
use super::solver::Scope;
use super::{Binding, Prover};
use crate::analysis::PointerParameter;
use crate::analysis::access::Access;
use crate::analysis::flow::{BlockId, LoopId};
use crate::analysis::value::{Value, ValueId};

/// The ways into a block that some thread can take: each one's position among the predecessors, and its scope.
pub(super) type Ways = SmallVec<[(usize, Scope); 4]>;

/// The bytes that a root may reach.
#[derive(Clone)]
pub(super) struct Reach {
    pub start: Form,
    pub length: Form,
    /// Its position among the kernel's pointers, if it is one.
    pub pointer: Option<usize>,
}

impl Prover<'_> {
    /// `None` if the kernel could not be followed to its end.
    pub(super) fn run(&mut self) -> Option<()> {
        self.summary.facts.flow.is_reducible.then_some(())?;
        self.declare_indices()?;
        self.visit(0);
        self.visit_rest(&self.summary.facts.flow.order, None)
    }

    /// Visits all of a loop's or the kernel's blocks after the first.
    pub(super) fn visit_rest(&mut self, blocks: &[BlockId], region: Option<LoopId>) -> Option<()> {
        let flow = &self.summary.facts.flow;
        for &block in &blocks[1..] {
            self.work.solver.spend(1).then_some(())?;
            match flow.loop_headed_by(block) {
                Some(inner) if flow.loops[inner].parent == region => self.visit_loop(inner)?,
                _ if flow.blocks[block].innermost_loop != region => {}
                _ => {
                    let ways = self.ways_into(block, |_| true);
                    self.work.exits[block] = [None; 2];
                    if self.join(&ways) {
                        for &phi in &self.summary.blocks[block].phis {
                            self.work.phis[phi] = self.incoming(phi, &ways);
                        }
                        self.visit(block);
                    }
                }
            }
        }
        Some(())
    }

    pub(super) fn ways_into(&self, block: BlockId, from: impl Fn(BlockId) -> bool) -> Ways {
        let blocks = &self.summary.facts.flow.blocks;
        let sources = blocks[block].predecessors.iter().enumerate().filter(|(_, (source, _))| from(*source));
        let scope = |&(source, edge): &(BlockId, usize)| {
            self.work.exits[source][usize::from(blocks[source].edges[edge].when == Some(false))]
        };
        sources.filter_map(|(position, source)| Some((position, scope(source)?))).collect()
    }

    /// Enters the scope that all the ways share; false if there are none.
    pub(super) fn join(&mut self, ways: &Ways) -> bool {
        let joint = ways.iter().map(|way| way.1).reduce(|a, b| self.work.solver.common_scope(a, b));
        joint.map(|joint| self.work.solver.enter(joint)).is_some()
    }

    /// What a phi holds after the given ways in. The solver must be in their joint scope.
    pub(super) fn incoming(&mut self, phi: usize, ways: &Ways) -> Binding {
        let inputs = &self.summary.facts.ssa.values.phis[phi].inputs;
        if ways.iter().all(|way| inputs[way.0] == inputs[ways[0].0]) {
            return Binding::Same(inputs[ways[0].0]);
        }
        let joint = self.work.solver.scope();
        let paths = self.along(ways.iter().map(|&(position, scope)| (scope, inputs[position])));
        let values: SmallVec<[_; 2]> = ways.iter().map(|way| inputs[way.0]).collect();
        self.merge_values(self.summary.facts.ssa.values.phis[phi].node, joint, &paths, &values)
            .map_or(Binding::Unknown, Binding::Form)
    }

    pub(super) fn visit(&mut self, block: BlockId) {
        let (ssa, own) = (&self.summary.facts.ssa, &self.summary.blocks[block]);
        let scope = self.work.solver.scope();
        if self.is_checking {
            for site in own.accesses.clone() {
                if self.summary.open_sites[site] && !self.verdict.unproved[site] {
                    let is_safe = self.is_safe(site, &ssa.accesses[site]).unwrap_or(false);
                    self.verdict.unproved.set(site, !is_safe);
                    self.work.solver.enter(scope);
                }
            }
            for call in &ssa.calls[own.calls.clone()] {
                self.verdict.unproved.union_with(&self.summary.reached_by_call[call.callee]);
            }
        }
        self.work.exits[block] = [true, false].map(|truth| {
            let condition = ssa.conditions[block].filter(|_| own.leads_to_access);
            self.work.solver.enter(scope);
            let is_possible = own.leads_to_access && condition.is_none_or(|condition| self.assume(condition, truth));
            is_possible.then(|| self.work.solver.scope())
        });
    }

    /// The access covers `offset..offset + size` of its root's reach. It is inside when `0 <= offset` and
    /// `offset + size <= length` hold for the forms as integers: they are then too small to have wrapped.
    fn is_safe(&mut self, site: usize, access: &Access) -> Option<bool> {
        let facts = &self.summary.facts;
        let (mut size, mut runs) = (access.size, access.guard.is_none_or(|guard| self.assume(guard, true)));
        while let Value::Select { condition, yes, no } = facts.ssa.values[size].value
            && let Some(idle) = [no, yes].iter().position(|&side| facts.ssa.values.as_constant(side) == Some(0))
        {
            runs = runs && self.assume(condition, idle == 0);
            size = [yes, no][idle];
        }
        if !runs {
            return Some(true);
        }
        let reach = self.reach(facts.origins.of(access.address, access.space.into())?.root)?;
        let (address, size) = (self.form(access.address), self.integer(size, false));
        let offset = address.minus(&reach.start)?.wrapped(facts.ssa.values[access.address].bits);
        let excess = offset.plus(&size)?.minus(&reach.length)?;
        let solver = &mut self.work.solver;
        let is_inside = solver.at_most(&excess, 0) && solver.at_least(&offset, 0);
        if let Some(pointer) = reach.pointer {
            self.verdict.used_at[pointer].get_or_insert(site);
            if !is_inside && self.verdict.strays_to[pointer].is_none() {
                let Interval { low, high } = solver.interval(&address);
                self.verdict.strays_to[pointer] = Some([low, high]);
            }
        }
        let is_aligned = |form: &Form| form.trailing_zeros() >= access.align.trailing_zeros();
        Some(is_inside && (is_aligned(&address) || is_aligned(&solver.simplified(address, 0))))
    }

    pub(super) fn reach(&mut self, root: ValueId) -> Option<Reach> {
        self.nesting += 1;
        let reach = if self.nesting < super::evaluate::MAX_NESTING { self.reach_of(root) } else { None };
        self.nesting -= 1;
        reach
    }

    fn reach_of(&mut self, root: ValueId) -> Option<Reach> {
        let facts = &self.summary.facts;
        let (source, length) = match facts.ssa.values[root].value {
            Value::Parameter { index, offset } => {
                let pointer = self
                    .summary
                    .pointers
                    .binary_search_by_key(&PointerParameter { index, offset }, |each| each.0)
                    .ok()?;
                let bounds = &self.inputs.bounds[pointer];
                let [start, length] =
                    [bounds.start, bounds.end - bounds.start].map(|number| Form::from(i128::from(number)));
                return Some(Reach { start, length, pointer: Some(pointer) });
            }
            Value::Symbol(symbol) => match self.summary.symbols[symbol]?.size {
                Some(size) => (root, Form::from(i128::from(size))),
                None => (root, self.input(6)?),
            },
            Value::Object { address, size } => (address, Form::from(i128::from(size))),
            Value::Convert { address, .. } | Value::Remap { address, .. } => {
                let inner = self.reach(facts.origins.root(address)?)?;
                return Some(Reach { start: inner.start.plus(&self.form(root))?.minus(&self.form(address))?, ..inner });
            }
            Value::Phi(phi) if let Binding::Same(value) = self.work.phis[phi] => {
                return self.reach(facts.origins.root(value)?);
            }
            Value::Select { condition, yes, no } if let Some(truth) = self.decided(condition) => {
                return self.reach(facts.origins.root(if truth { yes } else { no })?);
            }
            // A loop's header keeps none: that would only describe its first iteration.
            Value::Phi(phi) if facts.flow.loop_headed_by(facts.ssa.values.phis[phi].block).is_some() => return None,
            _ => {
                self.form(root);
                let (scope, reach) = self.work.merged_reaches.get(&root)?;
                return self.work.solver.holds(*scope).then(|| reach.clone());
            }
        };
        Some(Reach { start: self.form(source), length, pointer: None })
    }
}
