//! Emits one instruction at a time, with the slow path deciding each of its accesses.

use std::mem::offset_of;

use super::abi::{ALIGN_SHIFT, CONSTANTS, Fault, MAY_STRADDLE, NARROW, QUERY, Query};
use super::bounds::Limits;
use super::emit::Emitter;
use super::segments::Group;
use super::writer::{Temp, put};
use crate::analysis::access::Access;
use crate::analysis::value::Value;
use crate::program::{Instruction, Operand};

/// How an instruction's accesses are decided.
pub(super) enum Decision {
    /// The slow path is asked about each.
    Ask,
    /// Each is checked. If that fails, the thread is stopped or the slow path asked, right there.
    InPlace,
    /// Each is checked. If that fails, the thread goes to this label to be stopped.
    StopAt(String),
}

impl Emitter<'_, '_> {
    /// Whether a failed fast check of the access always ends in a report that stops the program.
    pub(super) fn is_conclusive(&self, access: &Access) -> bool {
        let origin = self.facts.origins.of(access.address, access.space.into());
        let is_traced = |input: &usize| self.facts.origins.root(*input).is_some();
        let is_exact = |root| match self.values[root].value {
            Value::Symbol(symbol) => self.unit.program.symbols[symbol]
                .variable()
                .is_some_and(|variable| variable.size.is_some() || variable.is_extern),
            Value::Object { .. } => true,
            Value::Convert { address, .. } | Value::Remap { address, .. } => is_traced(&address),
            Value::Select { yes, no, .. } => [yes, no].iter().all(is_traced),
            Value::Phi(phi) => self.values.phis[phi].inputs.iter().all(is_traced),
            _ => self.unit.policy.has_exact_pointers && self.passed_by_host(root).is_some(),
        };
        self.unit.policy.halts
            && origin.is_some_and(|origin| {
                !origin.is_rounded && self.facts.with_sources([origin.root]).into_iter().all(is_exact)
            })
    }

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
    pub(super) fn emit_exact(&mut self, line: usize, instruction: &Instruction, decision: &Decision) {
        if self.checked_at(line).next().is_none() {
            return self.emit_plain(line, instruction);
        }
        let skipped = self.out.new_label("idle");
        if let Some((guard, wanted)) = instruction.guard {
            put!(self.out, "@{}{} bra {skipped};", if wanted { "!" } else { "" }, self.name(guard));
        }
        let checked: Vec<_> = self.checked_at(line).collect();
        let tries_fast = !matches!(decision, Decision::Ask);
        let halts = tries_fast && checked.iter().all(|&index| self.is_conclusive(&self.facts.ssa.accesses[index]));
        let allowed = self.out.compute(1, "mov.pred", 1);
        for index in checked {
            let next = self.out.new_label("decided");
            if tries_fast {
                let size = self.values.as_constant(self.facts.ssa.accesses[index].size);
                let group = Group { members: vec![index], span: size.map(|size| 0..size) };
                let passes = self.fast_check(&group, instruction, true);
                put!(self.out, "@{passes} bra {next};");
                self.asked_about = None;
            }
            if halts {
                self.fill_query(index, instruction);
                match decision {
                    Decision::StopAt(label) => put!(self.out, "bra {label};"),
                    _ => self.emit_stop(),
                }
            } else {
                tries_fast.then(|| self.begin_queries());
                self.fill_query(index, instruction);
                let verdict = self.decide();
                put!(self.out, "setp.ne.and.u32 {allowed}, {verdict}, 0, {allowed};");
            }
            self.out.label(next);
            self.move_to(line);
        }
        if halts {
            self.print(instruction, "", &[]);
            return self.out.label(skipped);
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

    /// Puts the access's bounds in the query, unless they are there from the access before.
    fn ask_limits(&mut self, access: &Access, instruction: &Instruction) {
        let bits = self.values[access.address].bits;
        let about = self.facts.origins.of(access.address, access.space.into()).map(|origin| (origin.root, bits));
        if about.is_none() || self.asked_about != about {
            let Limits { mut low, mut high, leeway, .. } = self.limits_for(access, instruction);
            if bits == 32 {
                [low, high] = [low, high].map(|wide| self.out.compute(32, "cvt.u32.u64", wide));
            }
            self.ask(offset_of!(Fault, low), low);
            self.ask(offset_of!(Fault, high), high);
            self.ask(offset_of!(Query, leeway), leeway);
        }
        // What a guard may skip cannot be counted on.
        self.asked_about = about.filter(|_| instruction.guard.is_none());
    }

    /// ptxas takes its time over this code, so it is kept short: constants go in pairs.
    fn fill_query(&mut self, index: usize, instruction: &Instruction) {
        let access = &self.facts.ssa.accesses[index];
        self.ask_limits(access, instruction);
        let (address, offset) = self.base(access, instruction);
        let mut flags = (access.align - 1) << ALIGN_SHIFT;
        flags |= if address.bits() == 32 { NARROW } else { 0 };
        flags |= if self.facts.origins.may_straddle(access) { MAY_STRADDLE } else { 0 };
        let (site, size) = (self.unit.first_site + self.facts.first_site + index, self.values.as_constant(access.size));
        for (field, pair) in [
            (offset_of!(Fault, site), [site as u32, size.unwrap_or(0) as u32]),
            (offset_of!(Fault, flags), [flags, offset as u32]),
        ] {
            put!(self.out, "st.local.v2.b32 [{QUERY}+{field}], {{{}, {}}};", pair[0], pair[1]);
        }
        if size.is_none() {
            let size = self.value(access.size);
            self.ask(offset_of!(Fault, size), size);
        }
        self.ask(offset_of!(Fault, address), address);
    }

    fn decide(&mut self) -> Temp {
        let (query, verdict) = (self.out.compute(32, "mov.u32", QUERY), self.out.temp(32));
        put!(self.out, "call ({verdict}), __cuguard_decide, ({query});");
        self.slow_calls += 1;
        verdict
    }

    /// Records the query as a bad access and ends the thread. ptxas must not see that it does: with a dead end inside a
    /// branch or loop, it no longer brings the warp together again after it.
    pub(super) fn emit_stop(&mut self) {
        let (launch, _) = self.context();
        self.ask(offset_of!(Fault, launch), launch);
        let query = self.out.compute(32, "mov.u32", QUERY);
        put!(self.out, "call __cuguard_stop, ({query});");
        let log = self.out.compute(64, "ld.const.u64", format_args!("[{CONSTANTS}]"));
        let always = self.out.compute(1, "setp.ne.u64", format_args!("{log}, 0"));
        put!(self.out, "@{always} exit;");
    }
}
