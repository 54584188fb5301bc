//! Ends a thread whose failed check can only be a bug.

use std::mem::offset_of;

use super::Pointers;
use super::abi::{Fault, QUERY};
use super::bounds::Limits;
use super::emit::Emitter;
use super::segments::Group;
use super::writer::{Temp, put};
use crate::analysis::access::Access;
use crate::analysis::value::Value;

impl Emitter<'_, '_> {
    /// Whether a failed check of the access always ends in a report that stops the program.
    fn is_conclusive(&self, access: &Access) -> bool {
        let is_traced = |input: &usize| self.facts.origins.root(*input).is_some();
        let is_exact = |root| match self.values[root].value {
            Value::Symbol(symbol) => self.unit.program.symbols[symbol]
                .variable()
                .is_some_and(|variable| variable.size.is_some() || variable.is_extern),
            Value::Object { .. } => true,
            Value::Convert { address, .. } | Value::Remap { address, .. } => is_traced(&address),
            Value::Select { yes, no, .. } => [yes, no].iter().all(is_traced),
            Value::Phi(phi) => self.values.phis[phi].inputs.iter().all(is_traced),
            _ => self.unit.policy.pointers >= Pointers::Exact && self.passed_by_host(root).is_some(),
        };
        self.facts.origins.of(access.address, access.space.into()).is_some_and(|origin| {
            self.unit.policy.halts
                && !origin.is_rounded
                && self.facts.with_sources([origin.root]).into_iter().all(is_exact)
        })
    }

    pub(super) fn are_conclusive(&self, groups: &[Group]) -> bool {
        groups.iter().all(|group| self.is_conclusive(self.leader(group).0))
    }

    pub(super) fn check_or_stop(&mut self, groups: &[Group]) {
        let mut all_pass = None;
        groups.iter().for_each(|group| _ = self.add_check(&mut all_pass, group));
        all_pass.inspect(|&all_pass| self.stop_unless(all_pass, groups));
    }

    /// Unless `all_pass`, records the first bad access of the first group that has one, and exits.
    ///
    /// Each such branch has a dead end of its own. ptxas then moves it out of the way, and keeps no register for it.
    /// With a dead end that several branches share, it would no longer bring the warp together after the code around it.
    pub(super) fn stop_unless(&mut self, all_pass: Temp, groups: &[Group]) {
        let (accesses, forms, stop) = (&self.facts.ssa.accesses, &self.facts.forms, self.out.new_label("stop"));
        put!(self.out, "@!{all_pass} bra {stop};");
        self.out.is_cold = true;
        self.out.label(stop);
        self.move_to(self.line);
        // Going backwards, each bad access overwrites the query. The last one must be bad if no other is.
        let last = groups.last().and_then(|group| group.members.last());
        for group in groups.iter().rev() {
            let first = self.leader(group).0;
            let root = self.facts.origins.of(first.address, first.space.into()).expect("it is conclusive").root;
            let (address, limits) = (self.address_again(root, first), self.limits(root));
            let mut is_any_bad = None;
            for member in group.members.iter().rev() {
                let offset = forms[accesses[*member].address].constant - forms[first.address].constant;
                let is_bad = (Some(member) != last).then(|| self.is_bad(*member, (address, offset), limits));
                self.ask_site(is_bad, *member, offset);
                if let Some(is_bad) = is_bad.filter(|_| group.members.last() != last) {
                    let or = |any| self.out.compute(1, "or.pred", format_args!("{any}, {is_bad}"));
                    is_any_bad = Some(is_any_bad.map_or(is_bad, or));
                }
            }
            self.ask_limits(is_any_bad, limits, address.bits());
            self.ask_if(is_any_bad, offset_of!(Fault, address), address);
        }
        self.use_pending_loads(groups);
        let (launch, _) = self.context();
        self.ask(offset_of!(Fault, launch), launch);
        let query = self.out.compute(32, "mov.u32", QUERY);
        put!(self.out, "call __cuguard_stop, ({query}); exit;");
        self.out.is_cold = false;
        self.move_to(self.line);
    }

    /// Whether the access runs, and is misaligned or outside the limits.
    fn is_bad(&mut self, index: usize, address: (Temp, i64), limits: Limits) -> Temp {
        let access = &self.facts.ssa.accesses[index];
        let passes = self.is_inside(access, address, self.span_of(access).as_ref(), limits);
        let fails = self.out.compute(1, "not.pred", passes);
        let runs = access.guard.map(|guard| self.value(guard));
        runs.map_or(fails, |runs| self.out.compute(1, "and.pred", format_args!("{fails}, {runs}")))
    }
}
