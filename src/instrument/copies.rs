//! Emits the test of a loop's whole range, and the copy of the loop that runs when it passes.

use super::emit::Emitter;
use super::hoist::{Hoist, Swept};
use super::writer::{Temp, put};
use crate::analysis::flow::LoopId;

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
        if let Some(body) = hoist.unbranched {
            self.emit_unbranched(header, &body, hoist.last, passes);
        } else {
            put!(self.out, "@!{passes} bra $cg_block{header};");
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
}
