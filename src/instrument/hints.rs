//! Code that changes no result, but keeps ptxas from making the main path slower for the sake of a dead end.

use std::mem::offset_of;

use rustc_hash::FxHashSet;

use super::abi::Query;
use super::emit::Emitter;
use super::segments::Group;
use super::stages::is_slow_load;
use super::writer::{Temp, put};
use crate::analysis::access::Access;
use crate::analysis::value::ValueId;
use crate::program::{Effect, Instruction, Operand, Register};

/// More loads than this are rarely in flight, and each that is held takes a register.
const MAX_PENDING: usize = 8;

impl Emitter<'_, '_> {
    /// False, which ptxas cannot know.
    fn never(&mut self) -> Temp {
        let table = self.context().1;
        self.out.compute(1, "setp.eq.u64", format_args!("{table}, 0"))
    }

    /// Where it can, from the index: that holds one register until the branch, and the address would hold two.
    pub(super) fn address_again(&mut self, root: ValueId, access: &Access) -> Temp {
        let Some(element) = self.as_element(root, access) else { return self.value(access.address) };
        let (index, never) = (self.value(element.index), self.never());
        let hidden = self.out.compute(32, "selp.b32", format_args!("0, {index}, {never}"));
        self.element_at(root, &element, hidden)
    }

    /// The results of the latest slow loads that neither the checks nor anything before them has to wait for.
    fn pending_loads(&self, groups: &[Group]) -> Vec<Register> {
        let mut awaited: FxHashSet<_> = groups.iter().flat_map(|group| self.inputs(group)).collect();
        let mut pending = Vec::new();
        for instruction in self.recent.iter().rev().filter_map(|&line| self.function.instruction(line)) {
            let mut is_awaited = instruction.effect != Effect::Pure;
            instruction.for_each_written(|register| {
                let is_needed = awaited.remove(&register);
                pending.extend((is_slow_load(instruction) && !is_needed).then_some(register));
                is_awaited |= is_needed;
            });
            instruction.for_each_read(|register| _ = is_awaited && awaited.insert(register));
        }
        pending.truncate(MAX_PENDING);
        pending
    }

    /// ptxas moves a load that only one side of a branch uses to that side, where it would start late.
    pub(super) fn use_pending_loads(&mut self, groups: &[Group]) {
        let mut all = None;
        for register in self.pending_loads(groups) {
            let (name, declared) = (self.name(register), &self.function.registers[register].declaration);
            let (bits @ (16 | 32 | 64), false) = (declared.bits(), declared.is_vector) else { continue };
            let word = self.out.compute(bits, format_args!("mov.b{bits}"), name);
            let wide = self.out.compute(64, format_args!("cvt.u64.u{bits}"), word);
            all = Some(all.map_or(wide, |all| self.out.compute(64, "xor.b64", format_args!("{all}, {wide}"))));
        }
        all.inspect(|&all| self.ask(offset_of!(Query, found), all));
        self.recent.clear();
    }

    /// Writes the branch and says so, if it returns from a function whose loops may have dead ends.
    ///
    /// ptxas brings a warp together at just one of a loop's exits: the one followed by the most work, which may be a dead
    /// end. A warp barrier counts for more than any, even if it never runs. Early returns go round it.
    pub(super) fn emit_return(&mut self, branch: &Instruction) -> bool {
        let flow = &self.facts.flow;
        let is_bare_return = |block: usize| {
            let first = self.function.instructions(flow.blocks[block].lines.clone()).next();
            first.is_some_and(|(_, first)| first.name() == "ret" && first.guard.is_none())
        };
        match (branch.name(), branch.guard, &branch.operands[..]) {
            _ if !self.unit.policy.halts || flow.loops.is_empty() => return false,
            ("bra", Some(_), &[Operand::Label(label)]) if is_bare_return(flow.label_blocks[label]) => {
                put!(self.out, "{}ret;", self.guard(branch));
            }
            ("ret", None, _) => {
                let never = self.never();
                put!(self.out, "@!{never} ret; bar.warp.sync -1; ret;");
            }
            _ => return false,
        }
        true
    }
}
