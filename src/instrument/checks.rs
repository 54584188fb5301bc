//! Emits the fast form of a segment, with the copy that repeats it exactly.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::bounds::Limits;
use super::emit::Emitter;
use super::exact::Decision;
use super::segments::{Group, Segment};
use super::writer::{Temp, put};
use crate::analysis::access::Access;
use crate::analysis::value::Value;
use crate::program::{Instruction, Operand};

impl Emitter<'_, '_> {
    /// Whether `address + span` lies within the limits, and `also` holds.
    pub(super) fn compare(
        &mut self,
        address: Temp,
        span: &Range<i64>,
        Limits { low, high, size, .. }: Limits,
        also: Temp,
    ) -> Temp {
        let [start, end] = [span.start, span.end].map(|offset| -offset);
        if address.bits() == 64 {
            // Signed, so that empty limits at zero cannot wrap.
            let [first, last] = [(low, start), (high, end)]
                .map(|(limit, by)| self.out.compute(64, "add.s64", format_args!("{limit}, {by}")));
            let above = self.out.compute(1, "setp.ge.and.s64", format_args!("{address}, {first}, {also}"));
            return self.out.compute(1, "setp.le.and.s64", format_args!("{address}, {last}, {above}"));
        }
        // An address below the start wraps to a large distance, so one comparison does; ptxas folds the rest.
        let size = size.unwrap_or_else(|| self.out.compute(64, "sub.s64", format_args!("{high}, {low}")));
        let [first, room] = [low, size].map(|wide| self.out.compute(32, "cvt.u32.u64", wide));
        put!(self.out, "add.s32 {room}, {room}, {}; max.s32 {room}, {room}, 0;", end - start + 1);
        put!(self.out, "add.s32 {first}, {first}, {start};");
        let distance = self.out.compute(32, "sub.s32", format_args!("{address}, {first}"));
        self.out.compute(1, "setp.lt.and.u32", format_args!("{distance}, {room}, {also}"))
    }

    fn is_aligned(&mut self, access: &Access, base: Temp, offset: i64) -> Temp {
        let root = self.facts.origins.of(access.address, access.space.into()).map(|origin| origin.root);
        // Testing the pointer itself is the same for all threads, and for a variable ptxas knows the answer.
        let (tested, offset) = match root.filter(|&root| self.facts.keeps_alignment(access.address, root, access.align))
        {
            _ if access.align == 1 => return self.out.compute(1, "mov.pred", 1),
            Some(root)
                if let Value::Symbol(symbol) = self.values[root].value
                    && self.unit.program.symbols[symbol]
                        .variable()
                        .is_some_and(|variable| variable.align >= access.align.into()) =>
            {
                return self.out.compute(1, "mov.pred", 1);
            }
            Some(root) if matches!(self.values[root].value, Value::Parameter { .. }) => (self.value(root), 0),
            _ => (base, offset),
        };
        let low = if tested.bits() == 64 { self.out.compute(32, "cvt.u32.u64", tested) } else { tested };
        let mask = i64::from(access.align - 1);
        let phase = self.out.compute(32, "and.b32", format_args!("{low}, {mask}"));
        self.out.compute(1, "setp.eq.u32", format_args!("{phase}, {}", offset.wrapping_neg() & mask))
    }

    /// The base register of the access, and the offset that its operand adds.
    pub(super) fn base(&mut self, access: &Access, instruction: &Instruction) -> (Temp, i64) {
        let bits = self.values[access.address].bits;
        let Operand::Address(base, offset) = &instruction.operands[access.operand] else {
            unreachable!("accesses have addresses")
        };
        let base = self.operand_text(base);
        (self.out.compute(bits, format_args!("mov.b{bits}"), base), *offset)
    }

    fn address(&mut self, access: &Access, instruction: &Instruction) -> Temp {
        let bits = self.values[access.address].bits;
        match self.base(access, instruction) {
            (base, 0) => base,
            (base, offset) => self.out.compute(bits, format_args!("add.s{bits}"), format_args!("{base}, {offset}")),
        }
    }

    pub(super) fn limits_for(&mut self, access: &Access, instruction: &Instruction) -> Limits {
        match self.facts.origins.of(access.address, access.space.into()) {
            Some(origin) => self.limits(origin.root),
            None => {
                let address = self.address(access, instruction);
                self.limits_around(access.address, address, access.space.into())
            }
        }
    }

    /// True if the whole group is certainly fine. False decides nothing, unless the check `must_be_exact`.
    pub(super) fn fast_check(&mut self, group: &Group, instruction: &Instruction, must_be_exact: bool) -> Temp {
        let access = &self.facts.ssa.accesses[group.members[0]];
        let root = self.facts.origins.of(access.address, access.space.into()).map(|origin| origin.root);
        let gated = root.zip(group.span.as_ref());
        if let Some(passes) = gated.and_then(|(root, span)| self.gate_index(root, access, span, must_be_exact)) {
            return passes;
        }
        let (base, full_offset) = match self.values.base_and_offset(access.address) {
            (base, offset) if access.line > self.line => (self.value(base), offset),
            _ => self.base(access, instruction),
        };
        let offset = i64::from(full_offset as i32);
        let span = group.span.as_ref().map(|span| span.start + offset..span.end + offset);
        if let Some((root, span)) = root.zip(span.as_ref()) {
            let is_kept = self.facts.keeps_alignment(access.address, root, access.align);
            let is_aligned = |this: &mut Self| match is_kept {
                true => this.out.compute(1, "mov.pred", 1),
                false => this.is_aligned(access, base, full_offset),
            };
            let align = if is_kept { access.align } else { 1 };
            if let Some(passes) = self.gate_address(root, base, span, align, is_aligned) {
                return passes;
            }
        }
        let (limits, aligned) = (self.limits_for(access, instruction), self.is_aligned(access, base, full_offset));
        if let Some(span) = span {
            return self.compare(base, &span, limits, aligned);
        }
        let size = self.value(access.size);
        let wide_size = self.out.compute(64, "cvt.u64.u32", size);
        let high = self.out.compute(64, "sub.s64", format_args!("{}, {wide_size}", limits.high));
        let inside = self.compare(base, &(offset..offset), Limits { high, size: None, ..limits }, aligned);
        self.out.compute(1, "setp.eq.or.u32", format_args!("{size}, 0, {inside}"))
    }

    pub(super) fn emit_segment(&mut self, segment: &Segment) {
        let accesses = &self.facts.ssa.accesses;
        let saved: Vec<_> = segment
            .saved
            .iter()
            .map(|&register| {
                let copy = self.out.temp(self.function.registers[register].declaration.bits());
                put!(self.out, "mov.{} {copy}, {};", copy.kind(), self.name(register));
                (self.name(register), copy)
            })
            .collect();
        let (repeat, joined) = (self.out.new_label("exact"), self.out.new_label("joined"));
        let (mut groups, mut verdicts, mut all_pass) = (segment.groups.iter().peekable(), FxHashMap::default(), None);
        let mut has_branched = false;
        for (line, instruction) in self.function.instructions(segment.lines.clone()) {
            self.move_to(line);
            while let Some(group) =
                groups.next_if(|group| accesses[group.members[0]].line == line || line == segment.commit)
            {
                let mut passes = self.fast_check(group, instruction, false);
                verdicts.extend(group.members.iter().map(|&member| (accesses[member].line, passes)));
                if let Some((guard, wanted)) = instruction.guard {
                    let idle = self.out.compute(1, if wanted { "not.pred" } else { "mov.pred" }, self.name(guard));
                    passes = self.out.compute(1, "or.pred", format_args!("{passes}, {idle}"));
                }
                all_pass = Some(
                    all_pass.map_or(passes, |all| self.out.compute(1, "and.pred", format_args!("{all}, {passes}"))),
                );
            }
            if line >= segment.commit && !std::mem::replace(&mut has_branched, true) {
                all_pass.inspect(|all| put!(self.out, "@!{all} bra {repeat};"));
            }
            match verdicts.get(&line).filter(|_| !has_branched) {
                Some(&passes) => self.emit_predicated_load(instruction, passes),
                None => self.emit_plain(line, instruction),
            }
            self.note_writes(line);
            if line + 1 < segment.lines.end {
                self.follow_writes(line);
            }
        }
        all_pass.filter(|_| !has_branched).inspect(|all| put!(self.out, "@!{all} bra {repeat};"));
        self.out.label(&joined);

        self.out.is_cold = true;
        self.out.label(repeat);
        let is_conclusive = segment.groups.iter().all(|group| self.is_conclusive(&accesses[group.members[0]]));
        let decision = if is_conclusive {
            Decision::StopAt(self.out.new_label("stop"))
        } else {
            self.begin_queries();
            Decision::Ask
        };
        saved.iter().for_each(|(name, copy)| put!(self.out, "mov.{} {name}, {copy};", copy.kind()));
        for (line, instruction) in self.function.instructions(segment.lines.clone()) {
            self.move_to(line);
            self.emit_exact(line, instruction, &decision);
            self.note_writes(line);
            if line + 1 < segment.lines.end {
                self.follow_writes(line);
            }
        }
        put!(self.out, "bra {joined};");
        if let Decision::StopAt(stop) = decision {
            self.out.label(stop);
            self.emit_stop();
            put!(self.out, "bra {joined};");
        }
        self.out.is_cold = false;
        // This may look a pointer up, which must wait until it is known to be right.
        self.follow_writes(segment.lines.end - 1);
    }

    fn emit_predicated_load(&mut self, instruction: &Instruction, mut passes: Temp) {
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
