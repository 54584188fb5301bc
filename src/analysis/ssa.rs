//! Walks a function in dominator order, giving every integer register its value at every line.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::access::{self, Access};
use super::flow::{BlockId, Flow};
use super::semantics::Machine;
use super::value::{Phi, Value, ValueId, Values};
use crate::program::{Function, Instruction, Operand, Program, Register, SymbolKind};

/// A call of a device function that the program defines.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub line: usize,
    pub callee: usize,
    /// By the callee's parameter and the offset in it.
    pub arguments: FxHashMap<(usize, u32), ValueId>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ssa {
    pub values: Values,
    /// For each block that ends in a guarded branch, the predicate that makes it run.
    pub conditions: Vec<Option<ValueId>>,
    /// Every write of a register: line, register and new value, in line order.
    pub writes: Vec<(usize, Register, ValueId)>,
    /// In line order.
    pub accesses: Vec<Access>,
    /// Lines that may touch memory in a way that cuguard does not model.
    pub unchecked: Vec<usize>,
    pub calls: Vec<Call>,
    /// Values that the code itself treats as addresses.
    pub converted: Vec<ValueId>,
}

pub fn run(program: &Program, index: usize, flow: &Flow) -> Ssa {
    let function = &program.functions[index];
    let mut ssa = Ssa { conditions: vec![None; flow.blocks.len()], ..Ssa::default() };
    let mut machine = Machine::new(program, index);
    let phis = place_phis(function, flow, &mut machine.values);
    let mut open: Vec<(BlockId, usize)> = Vec::new();
    for &id in &flow.dominator_order {
        while let Some((_, mark)) = open.pop_if(|(above, _)| !flow.dominates(*above, id)) {
            machine.rewind(mark);
        }
        open.push((id, machine.mark()));
        let block = &flow.blocks[id];
        machine.rank = block.rank.unwrap_or_default();
        for &phi in &phis[id] {
            let Phi { register, node, .. } = machine.values.phis[phi];
            machine.set(register, node);
        }
        let mut stored = Vec::new();
        for (line, instruction) in function.instructions(block.lines.clone()) {
            let guard = machine.guard(instruction);
            if instruction.ends_block() {
                ssa.conditions[id] = guard;
            }
            if !access::decode(&mut machine, instruction, line, guard, &mut ssa.accesses) {
                ssa.unchecked.push(line);
            }
            ssa.calls.extend(follow_arguments(&mut machine, instruction, line, &mut stored));
            machine.execute(instruction, line, guard, &mut ssa.writes);
        }
        for (position, edge) in block.edges.iter().enumerate() {
            let input = flow.blocks[edge.to].predecessors.iter().position(|&source| source == (id, position));
            for (&phi, input) in phis[edge.to].iter().zip(input.into_iter().cycle()) {
                machine.values.phis[phi].inputs[input] = machine.get(machine.values.phis[phi].register);
            }
        }
    }
    ssa.writes.sort_by_key(|&(line, ..)| line);
    ssa.accesses.sort_by_key(|access| access.line);
    ssa.calls.sort_by_key(|call| call.line);
    Ssa { values: machine.values, converted: machine.converted, ..ssa }
}

/// Remembers 64-bit `st.param`s in `stored`, and hands them to the call that takes them.
fn follow_arguments(
    machine: &mut Machine,
    instruction: &Instruction,
    line: usize,
    stored: &mut Vec<(Operand, u32, Option<ValueId>)>,
) -> Option<Call> {
    if let ("st", [_, source]) = (instruction.name(), &instruction.operands[..])
        && instruction.modifiers().next_back().is_some_and(|kind| kind.ends_with("64"))
        && let Some((slot, offset)) = instruction.parameter_slot()
    {
        for (element, offset) in source.elements().iter().zip((offset as u32..=u32::MAX).step_by(8)) {
            let value = machine.operand(element, 64).filter(|_| instruction.guard.is_none());
            stored.push((Operand::Symbol(slot, 0), offset, value));
        }
    }
    let (callee, slots) = instruction.call()?;
    let mut arguments = FxHashMap::default();
    for (slot, offset, value) in stored.drain(..) {
        match (slots.iter().position(|passed| *passed == slot), value) {
            (Some(index), Some(value)) => arguments.insert((index, offset), value),
            (Some(index), None) => arguments.remove(&(index, offset)),
            (None, _) => None,
        };
    }
    let SymbolKind::Function(callee) = machine.program.symbols[callee].kind else { return None };
    Some(Call { line, callee, arguments })
}

/// The phis of each block, at the iterated dominance frontier of each register's writes.
fn place_phis(function: &Function, flow: &Flow, values: &mut Values) -> Vec<Vec<usize>> {
    let mut writers = vec![smallvec::SmallVec::<[BlockId; 1]>::new(); function.registers.len()];
    let mut needs_phis = vec![false; function.registers.len()];
    // In dominator order, a register needs none if each read follows a write in its block or its only write.
    let mut crosses_blocks = needs_phis.clone();
    for &id in &flow.dominator_order {
        for (_, instruction) in function.instructions(flow.blocks[id].lines.clone()) {
            instruction.for_each_read(|register| {
                let last = writers[register].last();
                crosses_blocks[register] |= last != Some(&id);
                needs_phis[register] |= !last.is_some_and(|&writer| flow.dominates(writer, id));
            });
            instruction.for_each_written(|register| writers[register].push(id));
        }
    }
    let frontiers = dominance_frontiers(flow);
    let mut phis = vec![Vec::new(); flow.blocks.len()];
    let mut placed_for = vec![None; flow.blocks.len()];
    for (register, mut pending) in writers.into_iter().enumerate() {
        let is_needed = needs_phis[register] || (crosses_blocks[register] && pending.len() > 1);
        let Some(bits) = Machine::tracked_bits(function, register).filter(|_| is_needed) else { continue };
        while let Some(writer) = pending.pop() {
            for &block in &frontiers[writer] {
                if placed_for[block].replace(register) != Some(register) {
                    let (phi, joined) = (values.phis.len(), &flow.blocks[block]);
                    let node = values.add_at_rank(Value::Phi(phi), bits, joined.rank.unwrap_or_default());
                    values.phis.push(Phi { node, block, register, inputs: vec![node; joined.predecessors.len()] });
                    phis[block].push(phi);
                    pending.push(block);
                }
            }
        }
    }
    phis
}

fn dominance_frontiers(flow: &Flow) -> Vec<Vec<BlockId>> {
    let mut frontiers = vec![Vec::new(); flow.blocks.len()];
    for (id, block) in flow.blocks.iter().enumerate().filter(|(_, block)| block.predecessors.len() > 1) {
        for &(mut runner, _) in &block.predecessors {
            while runner != block.dominator && frontiers[runner].last() != Some(&id) {
                frontiers[runner].push(id);
                runner = flow.blocks[runner].dominator;
            }
        }
    }
    frontiers
}
