//! The copy of a counted loop that only loads and computes, and has no branch for its checks.
//!
//! ptxas overlaps the loads of several iterations, or under several conditions, only if no check's branch stands between
//! them. So this copy runs to its end whatever its checks say, and the other starts the loop again if any failed.

use std::collections::BTreeSet;
use std::ops::Range;

use super::abi::TABLE_HEADER_BYTES;
use super::emit::Emitter;
use super::gates::Passing;
use super::segments::{Group, Segment};
use super::stages::is_slow_load;
use super::writer::{Piece, Temp, put};
use crate::analysis::flow::BlockId;
use crate::analysis::value::ValueId;
use crate::program::{Instruction, Operand};

/// ptxas unrolls loops of up to about this many lines four times, but checks take them past its limit.
const MAX_UNROLLED: usize = 64;

impl Emitter<'_, '_> {
    /// In a large grid, there are no registers for more loads in flight, and other warps hide the wait.
    pub(super) fn is_worth_unrolling(&self, blocks: Range<BlockId>) -> bool {
        let lines =
            self.facts.flow.blocks[blocks].iter().flat_map(|block| self.function.instructions(block.lines.clone()));
        self.unit.policy.is_for_small_grid && lines.count() <= MAX_UNROLLED
    }

    /// `last` is the number of the last iteration, and `passes` says whether the copy may run.
    pub(super) fn emit_unbranched(&mut self, header: BlockId, body: &[Segment], last: ValueId, mut passes: Temp) {
        for group in body.iter().flat_map(|segment| &segment.groups) {
            if let Some((_, Passing { count, .. })) = self.clamp_for(group) {
                passes = self.out.compute(1, "setp.ne.and.u32", format_args!("{count}, 0, {passes}"));
            }
        }
        put!(self.out, "@!{passes} bra $cg_block{header};");
        let mut written = BTreeSet::new();
        for (_, instruction) in body.iter().flat_map(|segment| self.function.instructions(segment.lines.clone())) {
            instruction.for_each_written(|register| _ = written.insert(register));
        }
        let (saved, all_passed, last) = (self.save(written), self.out.compute(1, "mov.pred", 1), self.value(last));
        let iteration = self.iteration(header, body, all_passed);
        self.repeat(&iteration, last, if self.is_worth_unrolling(header..header + body.len()) { 4 } else { 1 });
        put!(self.out, "@{all_passed} bra {};", self.target(self.block + 1));
        self.restore(&saved);
        put!(self.out, "bra $cg_block{header};");
    }

    /// The body without its last branch, in a scope that keeps its labels to itself.
    fn iteration(&mut self, header: BlockId, body: &[Segment], all_passed: Temp) -> Piece {
        let start = self.out.text().len();
        put!(self.out, "{{");
        for (block, segment) in (header..).zip(body) {
            self.block = block;
            self.out.label(self.target(block));
            self.start_block(block);
            let load = |this: &mut Self, instruction: &Instruction, group: &Group, passes| {
                this.emit_harmless_load(instruction, group, passes, body.len() > 1);
            };
            self.emit_fast_form(segment, load, |this, all| {
                put!(this.out, "and.pred {all_passed}, {all_passed}, {all};")
            });
            let branches = self.function.instructions(segment.lines.end..self.facts.flow.blocks[block].lines.end);
            branches
                .filter(|_| block + 1 < header + body.len())
                .for_each(|(line, branch)| self.emit_plain(line, branch));
        }
        put!(self.out, "}}");
        self.out.cut(start)
    }

    /// Runs the iteration `last + 1` times: `width` at a time, which is a power of two, and then the rest by halves.
    fn repeat(&mut self, iteration: &Piece, last: Temp, width: u32) {
        let left = self.out.compute(32, "cvt.u32.u64", last);
        put!(self.out, "add.u32 {left}, {left}, 1;");
        for times in (0..=width.ilog2()).rev().map(|power| 1 << power) {
            let [again, done] = ["again", "done"].map(|purpose| self.out.new_label(purpose));
            let has_enough = self.out.compute(1, "setp.ge.u32", format_args!("{left}, {times}"));
            put!(self.out, "@!{has_enough} bra {done};");
            if times == width {
                self.out.label(&again);
                put!(self.out, ".pragma \"nounroll\";");
            }
            (0..times).for_each(|_| self.out.paste(iteration));
            put!(self.out, "sub.u32 {left}, {left}, {times};");
            if times == width {
                put!(self.out, "setp.ge.u32 {has_enough}, {left}, {times}; @{has_enough} bra {again};");
            }
            self.out.label(done);
        }
    }

    /// The group's root and the indices that pass, if a bad index can be replaced by one of those.
    fn clamp_for(&mut self, group: &Group) -> Option<(ValueId, Passing)> {
        let access = self.leader(group).0;
        let root = self.facts.origins.of(access.address, access.space.into())?.root;
        let has_elements =
            group.members.iter().all(|&member| self.as_element(root, &self.facts.ssa.accesses[member]).is_some());
        let indexed = self.as_indexed(root, access, group.span.as_ref().filter(|_| has_elements)?)?;
        Some((root, self.passing(&indexed)?))
    }

    /// Unless the check `passes`, reads some valid element, the table's header, or nothing.
    fn emit_harmless_load(&mut self, instruction: &Instruction, group: &Group, passes: Temp, has_conditions: bool) {
        let access = &self.facts.ssa.accesses[self.accesses_at(self.line).start];
        let address = if let Some((root, Passing { first, most, .. })) = self.clamp_for(group)
            && let Some(element) = self.as_element(root, access)
        {
            let index = self.value(element.index);
            let clamped = self.out.compute(32, "sub.s32", format_args!("{index}, {first}"));
            put!(self.out, "min.u32 {clamped}, {clamped}, {most}; add.s32 {clamped}, {clamped}, {first};");
            self.element_at(root, &element, clamped)
        } else if has_conditions && instruction.guard.is_none() && is_slow_load(instruction) {
            // ptxas can turn a condition into a predicate, but not on a load that has one already.
            let (own, handle) = (self.address(access, instruction), self.context().1);
            let table = self.out.compute(64, "and.b64", format_args!("{handle}, -{TABLE_HEADER_BYTES}"));
            self.out.compute(64, "selp.b64", format_args!("{own}, {table}, {passes}"))
        } else {
            return self.emit_predicated_load(instruction, group, passes);
        };
        let (mut diverted, address) = (instruction.clone(), format!("[{address}]"));
        diverted.operands[access.operand] = Operand::Text(&address);
        self.print(&diverted, &self.guard(instruction), &[]);
    }
}
