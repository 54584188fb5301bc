//! Reorders a segment whose checks all stop the thread, so that it takes one branch for each level of indirection.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::emit::Emitter;
use super::segments::{Group, Segment};
use crate::analysis::origin::Window;
use crate::program::{Effect, Instruction, Register};

/// Lines to run, and then the checks that those make possible.
#[derive(Default)]
struct Stage {
    lines: Vec<usize>,
    groups: Vec<Group>,
}

/// For each register, the bound that the instructions seen so far put on the stage of one that reads it, or writes it.
struct Order {
    bounds: FxHashMap<Register, [usize; 2]>,
    unbounded: usize,
    tighter: fn(usize, usize) -> usize,
}

const READ: usize = 0;
const WRITE: usize = 1;

impl Order {
    fn bound(&self, uses: &[(Register, usize)]) -> usize {
        let each = uses.iter().filter_map(|&(register, how)| Some(self.bounds.get(&register)?[how]));
        each.fold(self.unbounded, self.tighter)
    }

    /// Only two reads may pass each other.
    fn place(&mut self, uses: &[(Register, usize)], stage: usize) {
        for &(register, how) in uses {
            let bounds = self.bounds.entry(register).or_insert([self.unbounded; 2]);
            let bound = if how == READ { &mut bounds[WRITE..] } else { &mut bounds[..] };
            bound.iter_mut().for_each(|bound| *bound = (self.tighter)(*bound, stage));
        }
    }
}

fn uses(instruction: &Instruction) -> SmallVec<[(Register, usize); 8]> {
    let mut uses = SmallVec::new();
    instruction.for_each_read(|register| uses.push((register, READ)));
    instruction.for_each_written(|register| uses.push((register, WRITE)));
    uses
}

/// Whether the instruction takes so long that it should start as soon as it can.
pub(super) fn is_slow_load(instruction: &Instruction) -> bool {
    instruction.effect == Effect::Load && Window::from(instruction.space()) == Window::Flat
}

impl Emitter<'_, '_> {
    /// The registers that the group's check is worked out from.
    pub(super) fn inputs(&self, group: &Group) -> Vec<Register> {
        let (access, instruction) = self.leader(group);
        let mut inputs = Vec::from_iter(instruction.guard.map(|(guard, _)| guard));
        match group.span {
            Some(_) => instruction.operands[access.operand].for_each_register(&mut |register| inputs.push(register)),
            None => instruction.for_each_read(|register| inputs.push(register)),
        }
        inputs
    }

    /// Slow loads go as early as they can, and all else as late.
    fn plan_stages(&self, segment: &Segment) -> Vec<Stage> {
        let instructions: Vec<_> = self.function.instructions(segment.lines.start..segment.commit).collect();
        let reads = |group| Vec::from_iter(self.inputs(group).into_iter().map(|register| (register, READ)));
        let mut order = Order { bounds: FxHashMap::default(), unbounded: 0, tighter: usize::max };
        let (mut groups, mut checks, mut earliest) =
            (segment.groups.iter().peekable(), Vec::new(), FxHashMap::default());
        for step in instructions.iter().map(Some).chain([None]) {
            while let Some(group) = groups.next_if(|group| step.is_none_or(|step| self.leader(group).0.line == step.0))
            {
                let stage = order.bound(&reads(group));
                earliest.extend(group.members.iter().map(|&member| (self.facts.ssa.accesses[member].line, stage + 1)));
                checks.push((group, stage));
            }
            if let Some(&(line, instruction)) = step {
                let (uses, stage) = (uses(instruction), earliest.entry(line).or_default());
                *stage = order.bound(&uses).max(*stage);
                order.place(&uses, *stage);
            }
        }

        let last = checks.iter().map(|&(_, stage)| stage + 1).max().unwrap_or(0);
        let mut stages = Vec::from_iter((0..=last).map(|_| Stage::default()));
        checks.iter().for_each(|&(group, stage)| stages[stage].groups.push(group.clone()));
        let mut order = Order { bounds: FxHashMap::default(), unbounded: last, tighter: usize::min };
        for &(line, instruction) in instructions.iter().rev() {
            while let Some((group, stage)) = checks.pop_if(|(group, _)| self.leader(group).0.line > line) {
                order.place(&reads(group), stage);
            }
            let uses = uses(instruction);
            let stage = if is_slow_load(instruction) { earliest[&line] } else { order.bound(&uses) };
            order.place(&uses, stage);
            stages[stage].lines.push(line);
        }
        stages.iter_mut().for_each(|stage| stage.lines.reverse());
        stages[last].lines.extend(segment.commit..segment.lines.end);
        stages
    }

    /// Whether a branch would come between a product and a sum, which would change their rounding.
    fn parts_a_product(&self, stages: &[Stage]) -> bool {
        let (mut products, mut is_parted) = (FxHashMap::default(), false);
        for (stage, Stage { lines, .. }) in stages.iter().enumerate() {
            for instruction in lines.iter().filter_map(|&line| self.function.instruction(line)) {
                if instruction.is_unrounded(&["add", "sub"]) {
                    instruction.for_each_read(|read| is_parted |= products.get(&read).is_some_and(|&own| own < stage));
                } else if instruction.is_unrounded(&["mul"]) {
                    instruction.for_each_written(|product| _ = products.insert(product, stage));
                }
            }
        }
        is_parted
    }

    pub(super) fn emit_stages(&mut self, segment: &Segment) {
        let stages = self.plan_stages(segment);
        if self.parts_a_product(&stages) {
            return self.emit_fast_form(segment, Self::emit_predicated_load, |this, all_pass| {
                this.stop_unless(all_pass, &segment.groups)
            });
        }
        self.postponed.extend(segment.lines.start..segment.commit);
        for Stage { lines, groups } in stages {
            self.emit_lines(segment, lines, |this, line, instruction| {
                this.postponed.remove(&line);
                this.emit_plain(line, instruction);
            });
            self.move_to(segment.commit);
            self.check_or_stop(&groups);
        }
        self.postponed.clear();
    }
}
