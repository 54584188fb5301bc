//! Emits the fast form of a segment, and the exact form of one access.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::abi::{ALIGN_SHIFT, MAY_STRADDLE};
use super::bounds::Limits;
use super::emit::Emitter;
use super::segments::{Group, Segment};
use super::writer::{Temp, put};
use crate::analysis::access::Access;
use crate::program::{Instruction, Operand};

impl Emitter<'_, '_> {
    /// Whether `address + span` lies within the limits. Signed, so that empty limits at zero cannot wrap.
    pub(super) fn compare(&mut self, address: Temp, span: &Range<i64>, limits: Limits, also: Option<Temp>) -> Temp {
        let bits = if address.kind() == "b64" { 64 } else { 32 };
        let mut holds = also;
        for (relation, mut limit, by) in [("ge", limits.low, span.start), ("le", limits.high, span.end)] {
            if bits == 32 {
                limit = self.out.compute(32, "cvt.u32.u64", limit);
            }
            if by != 0 {
                limit = self.out.compute(bits, format_args!("add.s{bits}"), format_args!("{limit}, {}", -by));
            }
            holds = Some(match holds {
                Some(so_far) => self.out.compute(
                    1,
                    format_args!("setp.{relation}.and.s{bits}"),
                    format_args!("{address}, {limit}, {so_far}"),
                ),
                None => {
                    self.out.compute(1, format_args!("setp.{relation}.s{bits}"), format_args!("{address}, {limit}"))
                }
            });
        }
        holds.expect("two comparisons were made")
    }

    /// The base register of the access, and the offset that its operand adds.
    fn base(&mut self, access: &Access, instruction: &Instruction) -> (Temp, i64) {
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

    fn limits_for(&mut self, access: &Access, instruction: &Instruction) -> Limits {
        match self.facts.origins.of(access.address, access.space.into()) {
            Some(origin) => self.limits(origin.root),
            None => {
                let address = self.address(access, instruction);
                self.limits_around(access.address, address, access.space.into())
            }
        }
    }

    /// True if the whole group is certainly fine. False decides nothing.
    fn fast_check(&mut self, group: &Group, instruction: &Instruction) -> Temp {
        let access = &self.facts.ssa.accesses[group.members[0]];
        let (limits, (base, offset)) = (self.limits_for(access, instruction), self.base(access, instruction));
        let is_wide = base.kind() == "b64";
        let aligned = (access.align > 1).then(|| {
            let (low, mask) =
                (if is_wide { self.out.compute(32, "cvt.u32.u64", base) } else { base }, i64::from(access.align - 1));
            let phase = self.out.compute(32, "and.b32", format_args!("{low}, {mask}"));
            self.out.compute(1, "setp.eq.u32", format_args!("{phase}, {}", offset.wrapping_neg() & mask))
        });
        let offset = i64::from(offset as i32);
        if let Some(span) = &group.span {
            return self.compare(base, &(span.start + offset..span.end + offset), limits, aligned);
        }
        let size = self.value(access.size);
        let wide_size = self.out.compute(64, "cvt.u64.u32", size);
        let high = self.out.compute(64, "sub.s64", format_args!("{}, {wide_size}", limits.high));
        let inside = self.compare(base, &(offset..offset), Limits { high, ..limits }, aligned);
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
            while let Some(group) = groups.next_if(|group| accesses[group.members[0]].line == line) {
                let mut passes = self.fast_check(group, instruction);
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
        saved.iter().for_each(|(name, copy)| put!(self.out, "mov.{} {name}, {copy};", copy.kind()));
        for (line, instruction) in self.function.instructions(segment.lines.clone()) {
            self.move_to(line);
            self.emit_exact(line, instruction, false);
            self.note_writes(line);
            if line + 1 < segment.lines.end {
                self.follow_writes(line);
            }
        }
        put!(self.out, "bra {joined};");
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

    /// What a skipped instruction gives: zero, and true for a wait, so that nothing spins on it.
    fn clear_results(&mut self, instruction: &Instruction, guard: &str) {
        instruction.for_each_written(|register| {
            let (name, declared) = (self.name(register), &self.function.registers[register].declaration);
            match declared.bits() {
                _ if declared.is_vector => {}
                1 => put!(self.out, "{guard}mov.pred {name}, 1;"),
                8 => put!(self.out, "{guard}cvt.u8.u16 {name}, 0;"),
                128 => put!(self.out, "{guard}mov.b128 {name}, {{0, 0}};"),
                bits => put!(self.out, "{guard}mov.b{bits} {name}, 0;"),
            }
        });
    }

    /// Runs the instruction only if the slow path allows each of its accesses; `tries_fast` asks it only when in doubt.
    pub(super) fn emit_exact(&mut self, line: usize, instruction: &Instruction, tries_fast: bool) {
        if self.checked_at(line).next().is_none() {
            return self.emit_plain(line, instruction);
        }
        let skipped = self.out.new_label("idle");
        if let Some((guard, wanted)) = instruction.guard {
            put!(self.out, "@{}{} bra {skipped};", if wanted { "!" } else { "" }, self.name(guard));
        }
        let allowed = self.out.compute(1, "mov.pred", 1);
        for index in self.checked_at(line).collect::<Vec<_>>() {
            let next = self.out.new_label("decided");
            if tries_fast {
                let size = self.values.as_constant(self.facts.ssa.accesses[index].size);
                let passes =
                    self.fast_check(&Group { members: vec![index], span: size.map(|size| 0..size) }, instruction);
                put!(self.out, "@{passes} bra {next};");
            }
            let verdict = self.decide(index, instruction);
            put!(self.out, "setp.ne.and.u32 {allowed}, {verdict}, 0, {allowed};");
            self.out.label(next);
            self.move_to(line);
        }
        if instruction.has("aligned") {
            put!(self.out, "vote.sync.all.pred {allowed}, {allowed}, 0xffffffff;");
        }
        self.print(instruction, &format!("@{allowed} "), &[]);
        self.clear_results(instruction, &format!("@!{allowed} "));
        // Whoever waits for a skipped bulk copy would wait for ever.
        if let ("cp", [_, _, size, barrier @ Operand::Address(..), ..]) =
            (instruction.name(), &instruction.operands[..])
        {
            let (size, barrier) = (self.operand_text(size), self.operand_text(barrier));
            put!(self.out, "@!{allowed} mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 {barrier}, {size};");
        }
        self.out.label(skipped);
    }

    fn decide(&mut self, index: usize, instruction: &Instruction) -> Temp {
        let access = &self.facts.ssa.accesses[index];
        let Limits { mut low, mut high, leeway } = self.limits_for(access, instruction);
        let mut address = self.address(access, instruction);
        if address.kind() != "b64" {
            [address, low, high] = [address, low, high].map(|short| self.out.compute(64, "cvt.s64.s32", short));
        }
        let straddle = if self.facts.origins.may_straddle(access) { MAY_STRADDLE } else { 0 };
        let flags =
            self.out.compute(32, "or.b32", format_args!("{leeway}, {}", (access.align - 1) << ALIGN_SHIFT | straddle));
        let (size, (launch, table), site) =
            (self.value(access.size), self.context(), self.unit.first_site + self.facts.first_site + index);
        let verdict = self.out.temp(32);
        put!(
            self.out,
            "call ({verdict}), __cuguard_decide, ({address}, {low}, {high}, {launch}, {table}, {site}, {size}, {flags});"
        );
        verdict
    }
}
