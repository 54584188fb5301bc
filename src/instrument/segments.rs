//! Plans a run of instructions that shares one branch to the slow path, and merges its neighbouring accesses.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::emit::Emitter;
use crate::analysis::Guarded;
use crate::analysis::access::Access;
use crate::analysis::affine::Terms;
use crate::analysis::flow::{BlockId, Loop, LoopId};
use crate::analysis::origin::{Origin, Window};
use crate::analysis::value::{Value, ValueId};
use crate::program::{Effect, Instruction, Register};

/// Further apart than this, merged offsets could overflow a 32-bit comparison.
const MAX_SPREAD: i64 = 1 << 28;

/// Accesses a constant distance apart, which one comparison covers.
#[derive(Clone, Debug)]
pub(super) struct Group {
    /// By position among the function's accesses.
    pub members: Vec<usize>,
    /// The bytes touched, from the first member's address; `None` if its size is only known at run time.
    pub span: Option<Range<i64>>,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    terms: Terms,
    origin: Option<Origin>,
    guard: Option<ValueId>,
    /// Alignment, and the offset's remainder by it. The check of a chain's node covers all its fields.
    phase: Option<(u32, i64)>,
}

#[derive(Default)]
pub(super) struct Groups {
    pub list: Vec<Group>,
    by_key: FxHashMap<Key, usize>,
}

pub(super) struct Segment {
    pub lines: Range<usize>,
    /// Lines before this only load and compute, so they can run ahead of the verdict and be repeated after it.
    pub commit: usize,
    pub groups: Vec<Group>,
}

impl<'e, 'a> Emitter<'e, 'a> {
    /// The group's first access, with its instruction.
    pub(super) fn leader(&self, group: &Group) -> (&'e Access, &'e Instruction<'a>) {
        let access = &self.facts.ssa.accesses[group.members[0]];
        (access, self.function.instruction(access.line).expect("accesses are instructions"))
    }

    /// As [`Group::span`], for one access.
    pub(super) fn span_of(&self, access: &Access) -> Option<Range<i64>> {
        self.values.as_constant(access.size).filter(|size| (1..MAX_SPREAD).contains(size)).map(|size| 0..size)
    }

    pub(super) fn alone(&self, index: usize) -> Group {
        Group { members: vec![index], span: self.span_of(&self.facts.ssa.accesses[index]) }
    }

    fn key(&self, access: &Access, guard: Option<ValueId>) -> Option<Key> {
        self.values.as_constant(access.size)?;
        let (form, origin) =
            (&self.facts.forms[access.address], self.facts.origins.of(access.address, access.space.into()));
        let is_field = origin.is_some_and(|origin| self.chains.has_node(origin.root));
        Some(Key {
            terms: form.terms.clone(),
            origin,
            guard,
            phase: (!is_field).then_some((access.align, form.constant & i64::from(access.align - 1))),
        })
    }

    /// The group that could take the access, and the access's distance from its first member.
    fn group_for(&self, groups: &Groups, index: usize, guard: Option<ValueId>) -> Option<(usize, i64)> {
        let (accesses, forms) = (&self.facts.ssa.accesses, &self.facts.forms);
        let group = *groups.by_key.get(&self.key(&accesses[index], guard)?)?;
        let (access, first) = (&accesses[index], &accesses[groups.list[group].members[0]]);
        let distance = forms[access.address].constant.checked_sub(forms[first.address].constant)?;
        let is_near = (-MAX_SPREAD..MAX_SPREAD).contains(&distance);
        (is_near && Window::from(access.space) == first.space.into()).then_some((group, distance))
    }

    /// Only accesses with the same `guard` are merged.
    pub(super) fn add_to_groups(&self, groups: &mut Groups, index: usize, guard: Option<ValueId>) {
        let access = &self.facts.ssa.accesses[index];
        let size = self.span_of(access).map(|span| span.end);
        match self.group_for(groups, index, guard).zip(size) {
            Some(((group, distance), size)) if let Group { members, span: Some(span) } = &mut groups.list[group] => {
                *span = span.start.min(distance)..span.end.max(distance + size);
                members.push(index);
            }
            _ => {
                groups
                    .by_key
                    .extend(self.key(access, guard).filter(|_| size.is_some()).map(|key| (key, groups.list.len())));
                groups.list.push(self.alone(index));
            }
        }
    }

    /// Whether the instruction may run on values that a failed check left wrong.
    fn is_speculable(&self, line: usize, instruction: &Instruction) -> bool {
        let mut can_save = matches!(instruction.effect, Effect::Pure | Effect::Load);
        instruction.for_each_written(|register| {
            let declared = &self.function.registers[register].declaration;
            can_save &= !declared.is_vector && !matches!(declared.bits(), 8 | 128);
        });
        let is_unbounded =
            |index: usize| self.unit.analysis.sites[self.facts.first_site + index].guarded == Guarded::Nothing;
        let is_known_load = || self.accesses_at(line).len() == 1 || instruction.parameter_slot().is_some();
        can_save
            && (instruction.effect == Effect::Pure || (is_known_load() && !self.accesses_at(line).any(is_unbounded)))
    }

    /// The segment that begins with the checked access at `start`, in a block that ends at `end`.
    pub(super) fn plan_segment(&self, start: usize, end: usize) -> Segment {
        let accesses = &self.facts.ssa.accesses;
        let (mut groups, mut commit, mut last) = (Groups::default(), None, start);
        for (line, instruction) in self.function.instructions(start..end) {
            let is_new = |&index: &usize| self.group_for(&groups, index, accesses[index].guard).is_none();
            let mut new = self.checked_at(line).filter(is_new).map(|index| &accesses[index]).peekable();
            let needs_new_check = new.peek().is_some();
            // A lookup branches, and must not see a wrong address.
            let needs_lookup =
                line > start && new.any(|each| self.facts.origins.of(each.address, each.space.into()).is_none());
            if matches!(instruction.effect, Effect::Branch | Effect::Pinned)
                || needs_lookup
                || (needs_new_check && commit.is_some())
            {
                break;
            }
            let is_checked = self.checked_at(line).next().is_some();
            let is_speculable = commit.is_none() && self.is_speculable(line, instruction);
            self.checked_at(line).for_each(|index| self.add_to_groups(&mut groups, index, accesses[index].guard));
            if !is_speculable {
                commit.get_or_insert(if is_checked { line } else { last + 1 });
            }
            if is_checked || (is_speculable && instruction.effect == Effect::Load) {
                last = line;
            }
            if self.writes_at(line).iter().any(|&(_, _, value)| self.is_looked_up(value, line)) {
                break;
            }
        }
        // One check has no others to wait for. And ptxas only widens neighbouring shared loads if they are not
        // predicated, so those are checked up front too.
        let is_early = groups.list.len() == 1 || groups.list.iter().all(|group| self.can_check_at(start, group));
        let commit = if is_early { start } else { commit.unwrap_or(last + 1) };
        Segment { lines: start..last + 1, commit, groups: groups.list }
    }

    /// For a loop that only loads and computes, and is only left at its end: each block in source
    /// order, with the checks that are not `covered`. Unless it is unrolled, a loop of one block gains nothing.
    pub(super) fn plan_unbranched(&self, id: LoopId, covered: &FxHashSet<usize>) -> Option<Vec<Segment>> {
        let flow = &self.facts.flow;
        let Loop { blocks, latches, .. } = &flow.loops[id];
        let mut sorted = blocks.clone();
        sorted.sort_unstable();
        let (first, last) = (blocks[0], latches[0]);
        let stays = |block: BlockId| {
            let mut targets = flow.blocks[block].edges.iter().filter(|edge| block != last || edge.when != Some(false));
            targets.all(|edge| flow.loop_contains(id, edge.to))
        };
        let is_simple = sorted.iter().copied().eq(first..=last) && (first..=last).all(stays);
        let gains = first < last || self.is_worth_unrolling(first..last + 1);
        (is_simple && flow.blocks[last].falls_through && gains).then_some(())?;
        let body: Vec<_> = (first..=last).map(|block| self.plan_speculation(block, covered)).collect::<Option<_>>()?;
        body.iter().any(|segment| !segment.groups.is_empty()).then_some(body)
    }

    /// The block up to its branch, if all of that can run before its checks are settled.
    fn plan_speculation(&self, block: BlockId, covered: &FxHashSet<usize>) -> Option<Segment> {
        let (accesses, mut lines) = (&self.facts.ssa.accesses, self.facts.flow.blocks[block].lines.clone());
        let last = self.function.instruction(lines.end - 1);
        lines.end -= usize::from(last.is_some_and(|last| last.name() == "bra"));
        let mut groups = Groups::default();
        for (line, instruction) in self.function.instructions(lines.clone()) {
            let moves_bounds = |&(_, register, value): &(usize, Register, ValueId)| {
                self.is_looked_up(value, line) || self.merging.contains(&register)
            };
            (self.is_speculable(line, instruction) && !self.writes_at(line).iter().any(moves_bounds)).then_some(())?;
            for index in self.checked_at(line).filter(|index| !covered.contains(index)) {
                self.facts.origins.of(accesses[index].address, accesses[index].space.into())?;
                self.add_to_groups(&mut groups, index, accesses[index].guard);
            }
        }
        Some(Segment { commit: lines.end, lines, groups: groups.list })
    }

    /// Whether the group is in a shared variable, at an address that can be worked out before line `start`.
    fn can_check_at(&self, start: usize, group: &Group) -> bool {
        let access = &self.facts.ssa.accesses[group.members[0]];
        let root = self.facts.origins.of(access.address, Window::Shared).map(|origin| self.values[origin.root].value);
        let (mut seen, mut pending) = (FxHashSet::default(), vec![access.address]);
        while let Some(value) = pending.pop().map(|id| self.values[id].value) {
            match value {
                Value::Opaque { line, .. } if (start..access.line).contains(&line) => return false,
                _ => pending.extend(value.operands().into_iter().filter(|&operand| seen.insert(operand))),
            }
        }
        let is_plain = |line| self.function.instruction(line).is_some_and(|instruction| instruction.guard.is_none());
        let is_near = self.values.base_and_offset(access.address).1.unsigned_abs() < MAX_SPREAD as u64;
        matches!(root, Some(Value::Symbol(_)))
            && group.span.is_some()
            && is_near
            && is_plain(access.line)
            && is_plain(start)
    }

    pub(super) fn clobbered_inputs(&self, lines: Range<usize>) -> Vec<Register> {
        let (mut inputs, mut written, mut clobbered) = (FxHashSet::default(), FxHashSet::default(), Vec::new());
        for (_, instruction) in self.function.instructions(lines) {
            instruction.for_each_read(|register| _ = written.contains(&register) || inputs.insert(register));
            instruction.for_each_written(|register| {
                clobbered.extend((written.insert(register) && inputs.contains(&register)).then_some(register))
            });
        }
        clobbered
    }
}
