//! Emits one instruction at a time, with the slow path deciding each of its accesses.

use std::mem::offset_of;

use super::abi::{ALIGN_SHIFT, Fault, MAY_STRADDLE, NARROW, QUERY, Query};
use super::bounds::Limits;
use super::emit::Emitter;
use super::writer::{Temp, put};
use crate::program::{Instruction, Operand};

/// When the slow path is asked about an access.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ask {
    Always,
    IfCheckFails,
}

fn prefix(condition: Option<Temp>) -> String {
    condition.map(|condition| format!("@{condition} ")).unwrap_or_default()
}

impl Emitter<'_, '_> {
    /// What a skipped instruction gives: zero, and true for a wait, so that nothing spins on it.
    pub(super) fn clear_results(&mut self, instruction: &Instruction, guard: &str) {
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

    /// Runs the instruction only if each of its accesses is allowed.
    pub(super) fn emit_exact(&mut self, line: usize, instruction: &Instruction, ask: Ask) {
        let groups: Vec<_> = self.checked_at(line).map(|index| self.alone(index)).collect();
        if groups.is_empty() {
            return self.emit_plain(line, instruction);
        }
        if ask == Ask::IfCheckFails && self.are_conclusive(&groups) {
            self.check_or_stop(&groups);
            return self.emit_plain(line, instruction);
        }
        let skipped = self.out.new_label("idle");
        if let Some((guard, wanted)) = instruction.guard {
            put!(self.out, "@{}{} bra {skipped};", if wanted { "!" } else { "" }, self.name(guard));
        }
        let allowed = self.out.compute(1, "mov.pred", 1);
        for group in groups {
            let next = self.out.new_label("decided");
            if ask == Ask::IfCheckFails {
                let passes = self.fast_check(&group);
                put!(self.out, "@{passes} bra {next};");
            }
            let passes_now = self.resolve_bounds(self.leader(&group).0, instruction);
            passes_now.inspect(|passes| put!(self.out, "@{passes} bra {next};"));
            if ask == Ask::IfCheckFails || passes_now.is_some() {
                self.begin_queries();
            }
            let verdict = self.decide(group.members[0], instruction);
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
        let bits = self.values[access.address].bits;
        let about = self.facts.origins.of(access.address, access.space.into()).map(|origin| (origin.root, bits));
        if about.is_none() || self.asked_about != about {
            let limits = self.limits_for(access, instruction);
            self.ask_limits(None, limits, bits);
        }
        // What a guard may skip cannot be counted on.
        self.asked_about = about.filter(|_| instruction.guard.is_none());
        let (address, offset) = self.base(access, instruction);
        self.ask_site(None, index, offset);
        self.ask(offset_of!(Fault, address), address);
        let (query, verdict) = (self.out.compute(32, "mov.u32", QUERY), self.out.temp(32));
        put!(self.out, "call ({verdict}), __cuguard_decide, ({query});");
        self.slow_calls += 1;
        verdict
    }

    /// Sets a field of the query.
    pub(super) fn ask(&mut self, field: usize, value: Temp) {
        self.ask_if(None, field, value);
    }

    pub(super) fn ask_if(&mut self, condition: Option<Temp>, field: usize, value: Temp) {
        put!(self.out, "{}st.local.{} [{QUERY}+{field}], {value};", prefix(condition), value.kind());
    }

    /// For an address of so many `bits`.
    pub(super) fn ask_limits(&mut self, condition: Option<Temp>, limits: Limits, bits: u8) {
        for (field, wide) in [(offset_of!(Fault, low), limits.low), (offset_of!(Fault, high), limits.high)] {
            let limit = if bits == 32 { self.out.compute(32, "cvt.u32.u64", wide) } else { wide };
            self.ask_if(condition, field, limit);
        }
        self.ask_if(condition, offset_of!(Query, leeway), limits.leeway);
    }

    /// ptxas takes its time over this code, so it is kept short: constants go in pairs.
    pub(super) fn ask_site(&mut self, condition: Option<Temp>, index: usize, offset: i64) {
        let access = &self.facts.ssa.accesses[index];
        let mut flags = (access.align - 1) << ALIGN_SHIFT;
        flags |= if self.values[access.address].bits == 32 { NARROW } else { 0 };
        flags |= if self.facts.origins.may_straddle(access) { MAY_STRADDLE } else { 0 };
        let (site, size) = (self.facts.first_site + index, self.values.as_constant(access.size));
        for (field, [first, second]) in [
            (offset_of!(Fault, site), [site as u32, size.unwrap_or(0) as u32]),
            (offset_of!(Fault, flags), [flags, offset as u32]),
        ] {
            put!(self.out, "{}st.local.v2.b32 [{QUERY}+{field}], {{{first}, {second}}};", prefix(condition));
        }
        if size.is_none() {
            let size = self.value(access.size);
            self.ask_if(condition, offset_of!(Fault, size), size);
        }
    }
}
