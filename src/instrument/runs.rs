//! Emits a segment in its own order, with loads that run ahead of the one branch for all their checks.

use rustc_hash::FxHashMap;

use super::emit::Emitter;
use super::exact::Ask;
use super::segments::{Group, Segment};
use super::writer::{Temp, put};
use crate::program::{Instruction, Register};

impl Emitter<'_, '_> {
    pub(super) fn emit_segment(&mut self, segment: &Segment) {
        if self.are_conclusive(&segment.groups) {
            self.emit_stages(segment);
        } else {
            let saved = self.save(self.clobbered_inputs(segment.lines.start..segment.commit));
            let (repeat, joined) = (self.out.new_label("exact"), self.out.new_label("joined"));
            self.emit_fast_form(segment, Self::emit_predicated_load, |this, all_pass| {
                put!(this.out, "@!{all_pass} bra {repeat};")
            });
            self.out.label(&joined);
            self.out.is_cold = true;
            self.out.label(repeat);
            self.begin_queries();
            self.restore(&saved);
            self.emit_lines(segment, segment.lines.clone(), |this, line, instruction| {
                this.emit_exact(line, instruction, Ask::Always)
            });
            put!(self.out, "bra {joined};");
            self.out.is_cold = false;
        }
        // This may look a pointer up, which must wait until it is known to be right.
        self.follow_writes(segment.lines.end - 1);
    }

    pub(super) fn save(&mut self, registers: impl IntoIterator<Item = Register>) -> Vec<(Register, Temp)> {
        let save = |register: Register| {
            let copy = self.out.temp(self.function.registers[register].declaration.bits());
            put!(self.out, "mov.{} {copy}, {};", copy.kind(), self.name(register));
            (register, copy)
        };
        registers.into_iter().map(save).collect()
    }

    pub(super) fn restore(&mut self, saved: &[(Register, Temp)]) {
        saved
            .iter()
            .for_each(|&(register, copy)| put!(self.out, "mov.{} {}, {copy};", copy.kind(), self.name(register)));
    }

    /// Some of the segment's lines.
    pub(super) fn emit_lines(
        &mut self,
        segment: &Segment,
        lines: impl IntoIterator<Item = usize>,
        mut emit: impl FnMut(&mut Self, usize, &Instruction),
    ) {
        for line in lines {
            let Some(instruction) = self.function.instruction(line) else { continue };
            self.move_to(line);
            emit(self, line, instruction);
            self.note_writes(line);
            if line + 1 < segment.lines.end {
                self.follow_writes(line);
            }
        }
    }

    /// `emit_load` gets each load that runs ahead of the verdict, with its own check. `settle` gets the verdict on all.
    pub(super) fn emit_fast_form(
        &mut self,
        segment: &Segment,
        mut emit_load: impl FnMut(&mut Self, &Instruction, &Group, Temp),
        settle: impl FnOnce(&mut Self, Temp),
    ) {
        let accesses = &self.facts.ssa.accesses;
        let (mut groups, mut verdicts, mut all_pass) = (segment.groups.iter().peekable(), FxHashMap::default(), None);
        let mut settle = Some(settle);
        self.emit_lines(segment, segment.lines.clone(), |this, line, instruction| {
            while let Some(group) = groups.next_if(|group| this.leader(group).0.line == line || line == segment.commit)
            {
                let passes = this.add_check(&mut all_pass, group);
                verdicts.extend(group.members.iter().map(|&member| (accesses[member].line, (group, passes))));
            }
            if let Some((settle, all_pass)) = settle.take_if(|_| line >= segment.commit).zip(all_pass) {
                settle(this, all_pass);
            }
            match verdicts.get(&line).filter(|_| settle.is_some()) {
                Some(&(group, passes)) => emit_load(this, instruction, group, passes),
                None => this.emit_plain(line, instruction),
            }
        });
        if let Some((settle, all_pass)) = settle.zip(all_pass) {
            self.move_to(segment.lines.end);
            settle(self, all_pass);
        }
    }

    pub(super) fn emit_predicated_load(&mut self, instruction: &Instruction, _: &Group, mut passes: Temp) {
        let mut keeps_old_value = false;
        instruction.for_each_read(|read| instruction.for_each_written(|written| keeps_old_value |= read == written));
        if let Some((guard, wanted)) = instruction.guard {
            let runs = self.out.compute(1, if wanted { "mov.pred" } else { "not.pred" }, self.name(guard));
            passes = self.out.compute(1, "and.pred", format_args!("{passes}, {runs}"));
        }
        // Proofs of later accesses rely on a narrow load's range, and ptxas would keep a stale value alive.
        if !keeps_old_value {
            self.clear_results(instruction, "");
        }
        self.print(instruction, &format!("@{passes} "), &[]);
        if keeps_old_value && instruction.guard.is_none() {
            self.clear_results(instruction, &format!("@!{passes} "));
        }
    }
}
