//! Finds the accesses of an innermost loop whose whole range can be tested before it starts.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::emit::Emitter;
use super::segments::{Group, Groups, Segment};
use crate::analysis::FunctionFacts;
use crate::analysis::affine::is_invariant;
use crate::analysis::flow::LoopId;
use crate::analysis::value::{Op, Relation, Value, ValueId, Values, sign_extend};
use crate::program::{Effect, Line};

/// All values are as of the loop's first iteration.
pub(super) struct Hoist {
    /// Nothing that the ranges rest on wraps around or is misaligned, and indices stay within their arrays.
    pub assumptions: Vec<ValueId>,
    pub ranges: Vec<Swept>,
    /// The number of the last iteration, unless the loop is left early.
    pub last: ValueId,
    /// By position among the function's accesses.
    pub covered: FxHashSet<usize>,
    /// Each block from the header on, with the checks that remain, if they need no branch until the loop is over.
    pub unbranched: Option<Vec<Segment>>,
}

/// Addresses that move evenly from `ends[0]` to `ends[1]`, so that all are inside if both ends are.
pub(super) struct Swept {
    pub root: ValueId,
    pub ends: [ValueId; 2],
    /// Whether that is upwards, if it is known.
    pub ascends: Option<bool>,
    pub span: Range<i64>,
    /// What the root must be a multiple of, for every access to be aligned.
    pub align: u32,
}

/// Accesses whose range is worth testing, if it can be worked out.
struct Candidate {
    members: Vec<usize>,
    root: ValueId,
    span: Range<i64>,
    /// In an array of fixed size: the index, and the first and the last that are inside.
    indexed: Option<(ValueId, [i64; 2])>,
}

struct Planner<'h> {
    facts: &'h FunctionFacts,
    values: &'h mut Values,
    id: LoopId,
    /// The number of the last iteration, 64 bits wide and assumed below 2^31.
    last: Option<ValueId>,
    assumptions: Vec<ValueId>,
    strides: FxHashMap<ValueId, Option<ValueId>>,
}

impl Emitter<'_, '_> {
    /// Threads of one warp may take different copies, so nothing in the loop may need them together.
    /// A loop marked `nounroll` is mostly the few iterations that unrolling left over.
    fn can_copy(&self, id: LoopId) -> bool {
        let flow = &self.facts.flow;
        let can_copy = |line: usize| match &self.function.lines[line] {
            Line::Instruction(instruction) => instruction.effect != Effect::Pinned,
            Line::Pragma(pragma) => !pragma.contains("nounroll"),
            Line::Label(_) => true,
        };
        let mut blocks = flow.loops[id].blocks.iter().map(|&block| &flow.blocks[block]);
        flow.is_reducible && blocks.all(|block| block.innermost_loop == Some(id) && block.lines.clone().all(can_copy))
    }

    fn candidate(&self, group: Group) -> Option<Candidate> {
        let access = self.leader(&group).0;
        let (root, span) = (self.facts.origins.of(access.address, access.space.into())?.root, group.span?);
        // A shared address has 32 bits, and so a check in the loop costs it little.
        let is_array = self.values[access.address].bits == 64 && self.fixed_size(root, 1).is_some();
        (is_array || self.passed_by_host(root).is_some()).then_some(())?;
        let indexed = self.as_indexed(root, access, &span);
        let indexed = indexed.and_then(|indexed| Some((indexed.element.index, self.fixed_indices(&indexed)?)));
        Some(Candidate { indexed, members: group.members, root, span })
    }

    pub(super) fn plan_hoist(&mut self, id: LoopId) -> Option<Hoist> {
        let (facts, mut groups) = (self.facts, Groups::default());
        self.can_copy(id).then_some(())?;
        for line in facts.flow.loops[id].blocks.iter().flat_map(|&block| facts.flow.blocks[block].lines.clone()) {
            self.checked_at(line).for_each(|index| self.add_to_groups(&mut groups, index, None));
        }
        let candidates = Vec::from_iter(groups.list.into_iter().filter_map(|group| self.candidate(group)));
        let values = self.values.to_mut();
        let mut planner =
            Planner { facts, values, id, last: None, assumptions: Vec::new(), strides: FxHashMap::default() };
        let last = planner.last_iteration()?;
        planner.last = Some(last);
        let (mut ranges, mut covered) = (Vec::new(), FxHashSet::default());
        for Candidate { members, root, span, indexed } in candidates {
            let access = &facts.ssa.accesses[members[0]];
            let is_kept = facts.keeps_alignment(access.address, root, access.align);
            if !planner.has_fixed_bounds(root) {
                continue;
            }
            if indexed.and_then(|(index, limits)| planner.assume_between(index, limits)).is_none() {
                let Some(ends) = planner.sweep(access.address, if is_kept { 1 } else { access.align }) else {
                    continue;
                };
                let stride = planner.stride(access.address).and_then(|stride| planner.values.as_constant(stride));
                let ascends = stride.map(|stride| stride >= 0);
                ranges.push(Swept { root, ends, ascends, span, align: if is_kept { access.align } else { 1 } });
            }
            covered.extend(members);
        }
        planner.assumptions.sort_unstable();
        planner.assumptions.dedup();
        let assumptions = planner.assumptions;
        let unbranched = self.plan_unbranched(id, &covered);
        (!covered.is_empty() || unbranched.is_some()).then_some(Hoist {
            assumptions,
            ranges,
            last,
            covered,
            unbranched,
        })
    }
}

impl Planner<'_> {
    fn is_invariant(&self, value: ValueId) -> bool {
        is_invariant(self.values, &self.facts.flow, self.id, value)
    }

    fn has_fixed_bounds(&self, root: ValueId) -> bool {
        match self.values[root].value {
            Value::Convert { address, .. } => {
                self.facts.origins.root(address).is_some_and(|inner| self.has_fixed_bounds(inner))
            }
            _ => self.is_invariant(root),
        }
    }

    /// Assumes that `value - low`, unsigned, is at most `count`.
    fn assume_among(&mut self, value: ValueId, low: i64, count: i64) {
        if self.values.as_constant(value).is_none_or(|value| !(low..=low + count).contains(&value)) {
            let above = self.values.with_constant(Op::Sub, value, low);
            let count = self.values.constant(count, self.values[value].bits);
            self.assumptions.push(self.values.compare(Relation::AtMost(false), above, count));
        }
    }

    /// Assumes that a 32-bit index stays between the limits, if it moves by a constant.
    fn assume_between(&mut self, index: ValueId, [first, last]: [i64; 2]) -> Option<()> {
        let stride = self.stride(index).and_then(|stride| self.values.as_constant(stride))?;
        // With no more steps than there are indices, it cannot wrap round.
        let count = Some(last - first).filter(|&count| count >= 0 && count * stride.abs() < 1 << 30)?;
        let steps = self.values.resize(self.last?, 32, false);
        let travel = self.values.with_constant(Op::Mul, steps, stride);
        let end = self.values.binary(Op::Add, index, travel);
        self.assume_among(steps, 0, if stride == 0 { i32::MAX.into() } else { count });
        [index, end].into_iter().for_each(|each| self.assume_among(each, first, count));
        Some(())
    }

    /// The unsigned quotient and remainder. ptxas would emit a whole division even for a power of two.
    fn divided(&mut self, value: ValueId, by: i64) -> [ValueId; 2] {
        let steps = match by.count_ones() {
            1 => [(Op::Shr(false), by.ilog2().into()), (Op::And, by - 1)],
            _ => [(Op::Div(false), by), (Op::Rem(false), by)],
        };
        steps.map(|(op, constant)| self.values.with_constant(op, value, constant))
    }

    /// From the test at the loop's end, whose counter must move by a constant towards a fixed limit.
    fn last_iteration(&mut self) -> Option<ValueId> {
        let flow = &self.facts.flow;
        let &[latch] = &flow.loops[self.id].latches[..] else { return None };
        let mut back = flow.blocks[latch].edges.iter().filter(|edge| flow.loop_contains(self.id, edge.to));
        let truth = back.next().filter(|_| back.next().is_none())?.when?;
        let (condition, truth) = self.values.without_not(self.facts.ssa.conditions[latch]?, truth);
        let Value::Compare(relation, a, b) = self.values[condition].value else { return None };
        let (relation, mut a, mut b) = relation.oriented(truth, a, b);
        let bits = Some(self.values[a].bits).filter(|&bits| bits >= 32)?;
        let [a_pace, b_pace] = [a, b].map(|side| self.stride(side).and_then(|stride| self.values.as_constant(stride)));
        let mut pace = a_pace?.checked_sub(b_pace?).filter(|pace| (1..1 << 30).contains(&pace.unsigned_abs()))?;
        if relation == Relation::NotEqual && pace < 0 {
            (a, b, pace) = (b, a, -pace);
        }
        let distance = self.values.binary(Op::Sub, b, a);
        let last = match relation {
            Relation::NotEqual => {
                let left_over = self.divided(distance, pace)[1];
                self.assume_among(left_over, 0, 0);
                self.divided(distance, pace)[0]
            }
            Relation::Less(signed) | Relation::AtMost(signed) if pace > 0 && (a_pace? == 0 || b_pace? == 0) => {
                // The counter must not wrap in the step that takes it past the limit.
                let lowest = if signed { sign_extend(1 << (bits - 1), bits) } else { 0 };
                let [floor, ceiling] = [lowest.wrapping_add(pace), lowest.wrapping_sub(1 + pace)]
                    .map(|end| self.values.constant(end, bits));
                let (small, large) = if b_pace? == 0 { (b, ceiling) } else { (floor, a) };
                self.assumptions.push(self.values.compare(Relation::AtMost(signed), small, large));
                let room = self.values.with_constant(Op::Sub, distance, (relation == Relation::Less(signed)).into());
                let steps = self.divided(room, pace)[0];
                let (goes_on, more, none) = (
                    self.values.compare(relation, a, b),
                    self.values.with_constant(Op::Add, steps, 1),
                    self.values.constant(0, bits),
                );
                self.values.select(goes_on, more, none)
            }
            _ => return None,
        };
        self.assume_among(last, 0, i32::MAX.into());
        Some(self.values.resize(last, 64, false))
    }

    /// How far a value with this stride moves in all, 64 bits wide.
    fn travel(&mut self, stride: ValueId) -> Option<ValueId> {
        let stride = self.values.resize(stride, 64, true);
        Some(self.values.binary(Op::Mul, self.last?, stride))
    }

    fn sweep(&mut self, address: ValueId, align: u32) -> Option<[ValueId; 2]> {
        let stride = self.stride(address)?;
        let (travel, bits) = (self.travel(stride)?, self.values[address].bits);
        // Neither the product nor the last address may wrap.
        self.assume_among(if bits == 64 { stride } else { travel }, -(1 << 30), 1 << 31);
        if align > 1 {
            let either = self.values.binary(Op::Or, address, stride);
            let phase = self.values.with_constant(Op::And, either, i64::from(align - 1));
            self.assume_among(phase, 0, 0);
        }
        let travel = self.values.resize(travel, bits, true);
        Some([address, self.values.binary(Op::Add, address, travel)])
    }

    /// What each iteration adds to the value, modulo its width.
    fn stride(&mut self, id: ValueId) -> Option<ValueId> {
        if let Some(&known) = self.strides.get(&id) {
            return known;
        }
        let stride = self.work_out_stride(id);
        // Before the trip count is known, an extension fails only for now.
        self.strides.extend(self.last.map(|_| (id, stride)));
        stride
    }

    fn work_out_stride(&mut self, id: ValueId) -> Option<ValueId> {
        let node = self.values[id];
        match node.value {
            _ if self.is_invariant(id) => Some(self.values.constant(0, node.bits)),
            _ if self.last.is_none() && node.depth > 12 => None,
            Value::Phi(phi) => self.facts.steps[phi],
            Value::Binary(op @ (Op::Add | Op::Sub), a, b) => {
                let (a, b) = (self.stride(a)?, self.stride(b)?);
                Some(self.values.binary(op, a, b))
            }
            Value::Binary(Op::Mul, a, b) => {
                let (moving, fixed) = if self.is_invariant(a) { (b, a) } else { (a, b) };
                let stride = self.stride(moving).filter(|_| self.is_invariant(fixed))?;
                Some(self.values.binary(Op::Mul, stride, fixed))
            }
            Value::Truncate(wide) => self.stride(wide).map(|stride| self.values.resize(stride, node.bits, true)),
            Value::Convert { address, .. } => self.stride(address),
            // The extension moves evenly as long as the narrow value's last is still in its type.
            Value::Extend { signed, value } if self.values[value].bits == 32 && node.bits == 64 => {
                let stride = self.stride(value)?;
                let travel = self.travel(stride)?;
                let last = self.values.binary(Op::Add, id, travel);
                self.assume_among(last, if signed { i32::MIN.into() } else { 0 }, u32::MAX.into());
                Some(self.values.resize(stride, 64, true))
            }
            _ => None,
        }
    }
}
