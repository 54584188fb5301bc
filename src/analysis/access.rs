//! Decodes the bytes that each memory instruction touches.

use serde::{Deserialize, Serialize};

use super::semantics::Machine;
use super::value::{Op, Relation, Special, Value, ValueId};
use crate::program::{Instruction, Operand};
use crate::ptx::{Space, type_bits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    Read,
    Write,
    Atomic,
}

impl std::fmt::Display for Direction {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Atomic => "atomic update",
        })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Access {
    pub line: usize,
    /// The position of the address among the instruction's operands.
    pub operand: usize,
    pub space: Space,
    pub direction: Direction,
    pub address: ValueId,
    /// In bytes, 32 bits wide. Zero means that this thread touches nothing.
    pub size: ValueId,
    pub align: u32,
    pub guard: Option<ValueId>,
}

/// What one address operand touches.
struct Touch {
    space: Space,
    direction: Direction,
    size: ValueId,
    align: u32,
}

/// Appends the instruction's accesses. False if it may also touch memory in a way not described.
pub(super) fn decode(
    machine: &mut Machine,
    instruction: &Instruction,
    line: usize,
    guard: Option<ValueId>,
    accesses: &mut Vec<Access>,
) -> bool {
    if !instruction.operands.iter().any(Operand::is_bracketed) || cannot_stray(instruction) {
        return true;
    }
    let addresses = instruction.operands.iter().enumerate().filter(|(_, operand)| operand.is_bracketed());
    let mut complete = true;
    for (nth, (operand, bracketed)) in addresses.enumerate() {
        match machine.address(bracketed).and_then(|address| Some((address, touch(machine, instruction, nth)?))) {
            Some((address, Touch { space, direction, size, align })) if machine.values[address].bits >= 32 => {
                accesses.push(Access { line, operand, space, direction, address, size, align, guard });
            }
            _ => complete = false,
        }
    }
    complete
}

/// Hints, parameters, and textures, whose coordinates the hardware bounds.
fn cannot_stray(instruction: &Instruction) -> bool {
    let name = instruction.name();
    matches!(name, "prefetch" | "prefetchu" | "applypriority" | "createpolicy" | "fence")
        || matches!(name, "tex" | "tld4" | "txq" | "suq")
        || (matches!(name, "suld" | "sust" | "sured") && !instruction.has("trap"))
        || instruction.has("prefetch")
        || instruction.space() == Space::Param
}

/// What the instruction does at its `nth` address.
fn touch(machine: &mut Machine, instruction: &Instruction, nth: usize) -> Option<Touch> {
    let (name, space) = (instruction.name(), instruction.space());
    let fixed = |machine: &mut Machine, direction, bytes: u32| {
        Some(Touch { space, direction, size: machine.values.constant(bytes.into(), 32), align: bytes })
    };
    let direction = match name {
        "ld" | "ldu" | "ldmatrix" => Direction::Read,
        "st" | "stmatrix" => Direction::Write,
        "wmma" if instruction.has("load") => Direction::Read,
        "wmma" => Direction::Write,
        _ => Direction::Atomic,
    };
    match (name, nth) {
        ("mbarrier", 0) | ("st" | "red", 1) | ("cp", 2) => fixed(machine, Direction::Atomic, 8),
        ("cp", 0) if instruction.has("mbarrier") => fixed(machine, Direction::Atomic, 8),
        ("cp", _) if !instruction.has("tensor") => copy(machine, instruction, nth),
        ("st", 0) if instruction.has("bulk") => {
            Some(Touch { space, direction, size: machine.operand(instruction.operands.get(1)?, 32)?, align: 8 })
        }
        ("ld" | "ldu" | "st" | "atom" | "red", 0) => {
            let lanes = ["v2", "v4", "v8"].iter().position(|vector| instruction.has(vector)).map_or(1, |log| 2 << log);
            let element = instruction.modifiers().rev().find_map(type_bits).filter(|&bits| bits >= 8)?;
            fixed(machine, direction, lanes * u32::from(element / 8))
        }
        ("ldmatrix" | "stmatrix", 0) => {
            // Only one lane for each row supplies an address; the others' may hold anything.
            let matrices = 1 << ["x1", "x2", "x4"].iter().position(|count| instruction.has(count))?;
            let rows = matrices * if instruction.has("m16n16") { 16 } else { 8 };
            let values = &mut machine.values;
            let (lane, [limit, row, nothing]) =
                (values.add(Value::Special(Special::Lane), 32), [rows, 16, 0].map(|n| values.constant(n, 32)));
            let supplies = values.compare(Relation::Less(false), lane, limit);
            let size = if rows >= 32 { row } else { values.select(supplies, row, nothing) };
            Some(Touch { space, direction, size, align: 16 })
        }
        ("wmma", 0) => Some(Touch { space, direction, size: matrix_extent(machine, instruction)?, align: 1 }),
        _ => None,
    }
}

/// The destination or the source of `cp.async`, plain or bulk.
fn copy(machine: &mut Machine, instruction: &Instruction, nth: usize) -> Option<Touch> {
    let mut size = machine.operand(instruction.operands.get(2)?, 32)?;
    let is_bulk = instruction.has("bulk");
    let align = if is_bulk { 16 } else { u32::try_from(machine.values.as_constant(size)?).ok()? };
    let before_policy = instruction.operands.len() - usize::from(instruction.has("L2::cache_hint"));
    if !is_bulk && nth == 1 && before_policy == 4 {
        // Either the number of bytes really read, or a predicate that says to read none.
        let limit = &instruction.operands[3];
        size = if matches!(limit, Operand::Not(_)) || machine.register_bits(limit) == Some(1) {
            let (ignores, nothing) = (machine.operand(limit, 1)?, machine.values.constant(0, 32));
            machine.values.select(ignores, nothing, size)
        } else {
            machine.operand(limit, 32)?
        };
    }
    let direction = *[Direction::Write, Direction::Read].get(nth)?;
    Some(Touch {
        space: instruction.spaces().nth(nth)?,
        direction,
        size,
        align: align.is_power_of_two().then_some(align)?,
    })
}

/// From a `wmma` matrix's first byte to its last: all rows but one at the stride, and then one row.
fn matrix_extent(machine: &mut Machine, instruction: &Instruction) -> Option<ValueId> {
    let shape = instruction.modifiers().find_map(|modifier| modifier.strip_prefix('m'))?;
    let dimensions: Vec<u8> = shape.split(['n', 'k']).map(str::parse).collect::<Result<_, _>>().ok()?;
    let [m, n, k] = <[u8; 3]>::try_from(dimensions).ok()?.map(i64::from);
    let (rows, columns) = match instruction.modifiers().nth(1)? {
        "a" => (m, k),
        "b" => (k, n),
        _ => (m, n),
    };
    let (lines, length) = if instruction.has("row") { (rows, columns) } else { (columns, rows) };
    let element_bits = match instruction.modifiers().next_back()? {
        "b1" => 1,
        "s4" | "u4" => 4,
        element => i64::from(type_bits(element)?),
    };
    let stride = machine.operand(instruction.operands.get(2).unwrap_or(&Operand::Integer(length)), 32)?;
    let leading = machine.values.with_constant(Op::Mul, stride, lines - 1);
    let elements = machine.values.with_constant(Op::Add, leading, length);
    Some(match element_bits {
        8.. => machine.values.with_constant(Op::Mul, elements, element_bits / 8),
        _ => machine.values.with_constant(Op::Div(false), elements, 8 / element_bits),
    })
}
