//! Emits the test of a loop's whole range, and the copy of the loop that runs when it passes.

use std::collections::BTreeSet;

use super::abi::TABLE_HEADER_BYTES;
use super::emit::Emitter;
use super::hoist::{Hoist, Swept};
use super::segments::Segment;
use super::stages::is_slow_load;
use super::writer::{Temp, put};
use crate::analysis::flow::{BlockId, LoopId};
use crate::program::{Instruction, Operand};

impl Emitter<'_, '_> {
    pub(super) fn emit_copy(&mut self, id: LoopId, hoist: Hoist) {
        let mut blocks = self.facts.flow.loops[id].blocks.clone();
        let header = blocks[0];
        self.out.label(format_args!("$cg_test{header}"));
        self.start_block(header);
        self.inside_copy = Some((id, hoist.covered));
        let mut passes = self.out.compute(1, "mov.pred", 1);
        for assumption in hoist.assumptions {
            let holds = self.value(assumption);
            passes = self.out.compute(1, "and.pred", format_args!("{passes}, {holds}"));
        }
        for swept in &hoist.ranges {
            passes = self.test_range(swept, passes);
        }
        put!(self.out, "@!{passes} bra $cg_block{header};");
        if let Some(body) = hoist.unbranched {
            self.emit_unbranched(header, &body);
        } else {
            blocks[1..].sort_unstable();
            for (position, &block) in blocks.iter().enumerate() {
                self.emit_block(block, blocks.get(position + 1).copied());
            }
        }
        self.inside_copy = None;
    }

    fn test_range(&mut self, swept: &Swept, mut passes: Temp) -> Temp {
        let [from, to] = swept.ends.map(|end| self.value(end));
        let ordered = swept.ascends.map(|ascends| if ascends { [from, to] } else { [to, from] });
        if let Some(passes) = ordered.and_then(|ordered| self.gate_sweep(swept, ordered, passes)) {
            return passes;
        }
        for address in [from, to] {
            passes =
                self.gate_address(swept.root, address, &swept.span, swept.align, |_| passes).unwrap_or_else(|| {
                    if swept.align > 1 {
                        let (pointer, mask) = (self.value(swept.root), swept.align - 1);
                        let phase = self.out.compute(64, "and.b64", format_args!("{pointer}, {mask}"));
                        passes = self.out.compute(1, "setp.eq.and.u64", format_args!("{phase}, 0, {passes}"));
                    }
                    let limits = self.limits(swept.root);
                    self.compare(address, &swept.span, limits, passes)
                });
        }
        passes
    }

    /// ptxas overlaps loads under different conditions only if it can predicate them, which a check's branch prevents.
    /// So this copy runs to its end whatever its checks say, and the other starts the loop again if any failed.
    fn emit_unbranched(&mut self, header: BlockId, body: &[Segment]) {
        let mut written = BTreeSet::new();
        for (_, instruction) in body.iter().flat_map(|segment| self.function.instructions(segment.lines.clone())) {
            instruction.for_each_written(|register| _ = written.insert(register));
        }
        let (saved, all_passed) = (self.save(written), self.out.compute(1, "mov.pred", 1));
        for (block, segment) in (header..).zip(body) {
            self.block = block;
            self.out.label(self.target(block));
            self.start_block(block);
            self.emit_fast_form(segment, Self::emit_diverted_load, |this, all| {
                put!(this.out, "and.pred {all_passed}, {all_passed}, {all};")
            });
            for (line, branch) in self.function.instructions(segment.lines.end..self.facts.flow.blocks[block].lines.end)
            {
                self.emit_plain(line, branch);
            }
        }
        put!(self.out, "@{all_passed} bra {};", self.target(self.block + 1));
        self.restore(&saved);
        put!(self.out, "bra $cg_block{header};");
    }

    /// Unless the check `passes`, reads the table's header instead. ptxas can predicate that, but not a predicated load.
    fn emit_diverted_load(&mut self, instruction: &Instruction, passes: Temp) {
        if instruction.guard.is_some() || !is_slow_load(instruction) {
            return self.emit_predicated_load(instruction, passes);
        }
        let access = &self.facts.ssa.accesses[self.accesses_at(self.line).start];
        let (own, handle) = (self.address(access, instruction), self.context().1);
        let table = self.out.compute(64, "and.b64", format_args!("{handle}, -{TABLE_HEADER_BYTES}"));
        let address = format!("[{}]", self.out.compute(64, "selp.b64", format_args!("{own}, {table}, {passes}")));
        let mut diverted = instruction.clone();
        diverted.operands[access.operand] = Operand::Text(&address);
        self.print(&diverted, "", &[]);
    }
}
