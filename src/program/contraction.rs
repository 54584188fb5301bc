//! Keeps results equal bit for bit.
//!
//! ptxas fuses an unrounded `mul` into `add`s and `sub`s when those are its only users and share its block. A check's
//! branch between them would stop that and change the rounding, so each user gets its own `mul` right before it.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::{Effect, Function, Instruction, Line, Operand, Register, RegisterInfo};

struct Product {
    line: usize,
    users: Vec<usize>,
    is_fusable: bool,
}

impl Instruction<'_> {
    /// Whether it is one of these floating-point operations, in the form that ptxas may fuse.
    pub fn is_unrounded(&self, names: &[&str]) -> bool {
        names.contains(&self.name())
            && self.modifiers().next_back().is_some_and(|kind| kind.contains('f'))
            && !self.modifiers().any(|modifier| matches!(modifier, "rn" | "rz" | "rm" | "rp"))
    }
}

pub(super) fn keep_fusable(function: &mut Function) {
    let mut inserted = Vec::new();
    for (register, Product { line, users, .. }) in separable_products(function) {
        let Some(mut product) = function.instruction(line).cloned() else { continue };
        // The factors may be overwritten before a user runs.
        for position in 1..product.operands.len() {
            let Operand::Register(factor) = product.operands[position] else { continue };
            let copy = Operand::Register(add_register_like(function, factor));
            let opcode = format!("mov.b{}", function.registers[factor].declaration.bits()).into();
            let operands = vec![copy.clone(), std::mem::replace(&mut product.operands[position], copy)];
            inserted.push((line, Instruction { opcode, operands, ..product.clone() }));
        }
        for user in users {
            product.operands[0] = Operand::Register(add_register_like(function, register));
            if let Line::Instruction(user) = &mut function.lines[user] {
                let uses = user.operands[1..].iter_mut().filter(|operand| **operand == Operand::Register(register));
                uses.for_each(|operand| *operand = product.operands[0].clone());
            }
            inserted.push((user, product.clone()));
        }
    }
    if inserted.is_empty() {
        return;
    }
    inserted.sort_by_key(|(line, _)| *line);
    let mut inserted = inserted.into_iter().peekable();
    for (index, line) in std::mem::take(&mut function.lines).into_iter().enumerate() {
        let before = std::iter::from_fn(|| inserted.next_if(|(at, _)| *at == index));
        function.lines.extend(before.map(|(_, instruction)| Line::Instruction(instruction)).chain([line]));
    }
}

/// Products that ptxas would fuse, with something that a check could stand beside before one of their users.
fn separable_products(function: &Function) -> Vec<(Register, Product)> {
    let mut products = FxHashMap::<Register, Product>::default();
    let (mut block_start, mut last_impure) = (0, 0);
    let mut is_separable = vec![false; function.registers.len()];
    let mut is_seen = is_separable.clone();
    for (line, content) in function.lines.iter().enumerate() {
        let Line::Instruction(instruction) = content else {
            block_start = line;
            continue;
        };
        instruction.for_each_read(|register| {
            is_seen[register] = true;
            let Some(product) = products.get_mut(&register) else { return };
            product.is_fusable &= product.line >= block_start && instruction.is_unrounded(&["add", "sub"]);
            product.users.push(line);
            is_separable[register] |= last_impure > product.line;
        });
        instruction.for_each_written(|register| {
            if std::mem::replace(&mut is_seen[register], true) {
                products.remove(&register);
            } else if instruction.guard.is_none() && instruction.is_unrounded(&["mul"]) {
                products.insert(register, Product { line, users: Vec::new(), is_fusable: true });
            }
        });
        if instruction.effect != Effect::Pure {
            last_impure = line;
        }
        if instruction.ends_block() || instruction.call().is_some() {
            block_start = line;
        }
    }
    let mut products: Vec<_> =
        products.into_iter().filter(|(register, product)| product.is_fusable && is_separable[*register]).collect();
    products.sort_by_key(|(_, product)| product.line);
    products
}

fn add_register_like(function: &mut Function, model: Register) -> Register {
    let name = Cow::Owned(format!("%cgm{}", function.registers.len()));
    function.registers.push(RegisterInfo {
        name,
        declaration: function.registers[model].declaration.clone(),
        is_parameter: false,
    });
    function.registers.len() - 1
}
