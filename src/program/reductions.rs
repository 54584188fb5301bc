//! Keeps atomics whose result is unused as fast as they were.
//!
//! ptxas makes such an `atom` a `red`, which nothing waits for, unless the kernel has a fence. The slow path has some.

use rustc_hash::FxHashSet;

use super::{Function, Instruction, Line, Operand, Program};

fn acquires(instruction: &Instruction) -> bool {
    instruction.has("acquire") || instruction.has("acq_rel")
}

pub(super) fn drop_unused_results(program: &mut Program) {
    if program.uses(&["atom"]) && !program.uses(&["membar", "fence"]) {
        program.functions.iter_mut().for_each(drop_in);
    }
}

fn drop_in(function: &mut Function) {
    let mut read = FxHashSet::default();
    for (_, instruction) in function.instructions(0..function.lines.len()) {
        instruction.for_each_read(|register| _ = read.insert(register));
    }
    for line in &mut function.lines {
        if let Line::Instruction(atom) = line
            && atom.name() == "atom"
            && !(acquires(atom) || atom.has("cas") || atom.has("exch"))
            && let [Operand::Register(result), Operand::Address(..), ..] = atom.operands[..]
            && !(read.contains(&result) || function.registers[result].is_parameter)
        {
            atom.opcode = atom.opcode.replacen("atom", "red", 1).into();
            atom.operands.remove(0);
        }
    }
}
