//! Gets a value of the analysis into a register: a copy where the program has computed it, or else anew.

use std::fmt;

use smallvec::SmallVec;

use super::emit::Emitter;
use super::writer::{Moment, Temp};
use crate::analysis::value::{Op, REGISTER_PARAMETER, Relation, Special, Value, ValueId};

fn integer_type(signed: bool, bits: u8) -> impl fmt::Display {
    fmt::from_fn(move |out| write!(out, "{}{bits}", if signed { 's' } else { 'u' }))
}

impl Emitter<'_, '_> {
    /// The value just before the current line. Inside a loop's header test, that is its first iteration.
    pub(super) fn value(&mut self, id: ValueId) -> Temp {
        if let Some(&known) = self.computed.get(&id) {
            return known;
        }
        let node = self.values[id];
        let is_behind = |&(line, _): &(usize, usize)| match self.facts.flow.block_of(line) {
            block if block == self.block => line < self.line && !self.postponed.contains(&line),
            block => self.facts.flow.dominates(block, self.block),
        };
        let result = match node.definition.filter(is_behind).filter(|_| node.depth > 0) {
            Some((line, register)) => self.out.capture(Moment::AfterLine(line), register, node.bits),
            None => self.recompute(node.value, node.bits),
        };
        self.computed.insert(id, result);
        result
    }

    fn recompute(&mut self, value: Value, bits: u8) -> Temp {
        let operands: SmallVec<[_; 3]> = value.operands().into_iter().map(|each| self.value(each)).collect();
        let listed = |f: &mut fmt::Formatter<'_>| {
            operands.iter().zip(["", ", ", ", "]).try_for_each(|(each, comma)| write!(f, "{comma}{each}"))
        };
        let (listed, kind) = (fmt::from_fn(listed), Temp::kind_for(bits));
        let bits_of = |id: ValueId| self.values[id].bits;
        match value {
            Value::Const(value) if bits == 1 => self.out.compute(1, "mov.pred", value & 1),
            Value::Const(value) => self.out.compute(bits, format_args!("mov.{kind}"), format_args!("{value:#x}")),
            Value::Undefined => self.out.compute(bits, format_args!("mov.{kind}"), 0),
            Value::Special(special) => self.out.compute(bits, "mov.u32", special_register(special)),
            Value::Parameter { index, offset } => {
                let name = self.function.text.parameters[index].name;
                self.out.compute(bits, format_args!("ld.param.u{bits}"), format_args!("[{name}+{offset}]"))
            }
            Value::Symbol(symbol) => self.address_of(symbol, bits),
            Value::Phi(phi) => {
                let phi = &self.values.phis[phi];
                self.out.capture(Moment::StartOfBlock(phi.block), phi.register, bits)
            }
            Value::Opaque { line, register } => {
                let moment = if line == REGISTER_PARAMETER { Moment::StartOfBlock(0) } else { Moment::AfterLine(line) };
                let held = self.function.registers[register].declaration.bits();
                match self.out.capture(moment, register, held) {
                    copy if held == bits => copy,
                    wide => self.out.compute(bits, format_args!("cvt.u{bits}.u{held}"), wide),
                }
            }
            Value::Object { address, .. } => self.value(address),
            Value::Select { .. } if bits == 1 => {
                let [condition, yes, no] = [0, 1, 2].map(|position| operands[position]);
                let differ = self.out.compute(1, "xor.pred", format_args!("{yes}, {no}"));
                let flips = self.out.compute(1, "and.pred", format_args!("{differ}, {condition}"));
                self.out.compute(1, "xor.pred", format_args!("{flips}, {no}"))
            }
            Value::Select { .. } => {
                let [condition, yes, no] = [0, 1, 2].map(|position| operands[position]);
                self.out.compute(bits, format_args!("selp.{kind}"), format_args!("{yes}, {no}, {condition}"))
            }
            // ptxas only avoids a real division if the divisor is written in the instruction.
            Value::Binary(op @ (Op::Div(_) | Op::Rem(_)), _, divisor)
                if let Some(divisor @ 1..) = self.values.as_constant(divisor) =>
            {
                self.out.compute(bits, binary_opcode(op, bits), format_args!("{}, {divisor}", operands[0]))
            }
            Value::Binary(op, ..) => self.out.compute(bits, binary_opcode(op, bits), listed),
            Value::Compare(relation, a, _) => {
                let (name, signed) = match relation {
                    Relation::Equal => ("eq", false),
                    Relation::NotEqual => ("ne", false),
                    Relation::Less(signed) => ("lt", signed),
                    Relation::AtMost(signed) => ("le", signed),
                };
                self.out.compute(bits, format_args!("setp.{name}.{}", integer_type(signed, bits_of(a))), listed)
            }
            Value::Extend { signed, value } => {
                let [to, from] = [bits, bits_of(value)].map(|bits| integer_type(signed, bits));
                self.out.compute(bits, format_args!("cvt.{to}.{from}"), listed)
            }
            Value::Truncate(value) => self.out.compute(bits, format_args!("cvt.u{bits}.u{}", bits_of(value)), listed),
            Value::Convert { .. } | Value::Remap { .. } => self.out.compute(bits, move_opcode(value, bits), listed),
        }
    }
}

/// The instruction that moves an address as a `Convert` or `Remap` does.
pub(super) fn move_opcode(value: Value, bits: u8) -> String {
    match value {
        Value::Convert { space, to_generic, .. } => {
            format!("cvta{}{space}.u{bits}", if to_generic { "" } else { ".to" })
        }
        Value::Remap { generic: true, .. } => format!("mapa.u{bits}"),
        _ => format!("mapa.shared::cluster.u{bits}"),
    }
}

fn binary_opcode(op: Op, bits: u8) -> impl fmt::Display {
    let (name, signed) = match op {
        Op::And => ("and", None),
        Op::Or => ("or", None),
        Op::Xor => ("xor", None),
        Op::Shl => ("shl", None),
        Op::Add => ("add", Some(true)),
        Op::Sub => ("sub", Some(true)),
        Op::Mul => ("mul.lo", Some(true)),
        Op::MulHigh(signed) => ("mul.hi", Some(signed)),
        Op::Div(signed) => ("div", Some(signed)),
        Op::Rem(signed) => ("rem", Some(signed)),
        Op::Min(signed) => ("min", Some(signed)),
        Op::Max(signed) => ("max", Some(signed)),
        Op::Shr(signed) => ("shr", Some(signed)),
    };
    fmt::from_fn(move |out| match signed {
        Some(signed) => write!(out, "{name}.{}", integer_type(signed, bits)),
        None => write!(out, "{name}.{}", Temp::kind_for(bits)),
    })
}

fn special_register(special: Special) -> String {
    let (name, axis) = match special {
        Special::Thread(axis) => ("tid", axis),
        Special::Block(axis) => ("ctaid", axis),
        Special::BlockSize(axis) => ("ntid", axis),
        Special::GridSize(axis) => ("nctaid", axis),
        Special::Lane => return "%laneid".into(),
        Special::DynamicSharedSize => return "%dynamic_smem_size".into(),
    };
    format!("%{name}.{}", ["x", "y", "z"][axis])
}
