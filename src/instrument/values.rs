//! Gets a value of the analysis into a register: a copy where the program has computed it, or else anew.

use super::emit::Emitter;
use super::writer::{Moment, Temp};
use crate::analysis::value::{Op, REGISTER_PARAMETER, Relation, Special, Value, ValueId};

fn integer_type(signed: bool, bits: u8) -> String {
    format!("{}{bits}", if signed { 's' } else { 'u' })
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
        let mut operands: Vec<_> = value.operands().into_iter().map(|each| self.value(each).to_string()).collect();
        // ptxas only avoids a real division if the divisor is written in the instruction.
        if let Value::Binary(Op::Div(_) | Op::Rem(_), _, divisor) = value
            && let Some(divisor) = self.values.as_constant(divisor).filter(|&divisor| divisor > 0)
        {
            operands[1] = divisor.to_string();
        }
        let kind = if bits == 1 { "pred".into() } else { format!("b{}", bits.max(16)) };
        let bits_of = |id: ValueId| self.values[id].bits;
        let (opcode, sources) = match value {
            Value::Const(value) if bits == 1 => ("mov.pred".into(), (value & 1).to_string()),
            Value::Const(value) => (format!("mov.{kind}"), format!("{value:#x}")),
            Value::Undefined => (format!("mov.{kind}"), "0".into()),
            Value::Special(special) => ("mov.u32".into(), special_register(special)),
            Value::Parameter { index, offset } => {
                (format!("ld.param.u{bits}"), format!("[{}+{offset}]", self.function.text.parameters[index].name))
            }
            Value::Symbol(symbol) => return self.address_of(symbol, bits),
            Value::Phi(phi) => {
                let phi = &self.values.phis[phi];
                return self.out.capture(Moment::StartOfBlock(phi.block), phi.register, bits);
            }
            Value::Opaque { line, register } => {
                let moment = if line == REGISTER_PARAMETER { Moment::StartOfBlock(0) } else { Moment::AfterLine(line) };
                let held = self.function.registers[register].declaration.bits();
                match self.out.capture(moment, register, held) {
                    copy if held == bits => return copy,
                    wide => (format!("cvt.u{bits}.u{held}"), wide.to_string()),
                }
            }
            Value::Object { address, .. } => return self.value(address),
            Value::Select { .. } if bits == 1 => {
                let [condition, yes, no] = [0, 1, 2].map(|position| &operands[position]);
                let differ = self.out.compute(1, "xor.pred", format_args!("{yes}, {no}"));
                let flips = self.out.compute(1, "and.pred", format_args!("{differ}, {condition}"));
                ("xor.pred".into(), format!("{flips}, {no}"))
            }
            Value::Select { .. } => {
                (format!("selp.{kind}"), format!("{}, {}, {}", operands[1], operands[2], operands[0]))
            }
            Value::Binary(op, ..) => (binary_opcode(op, bits, &kind), operands.join(", ")),
            Value::Compare(relation, a, _) => {
                let (name, signed) = match relation {
                    Relation::Equal => ("eq", false),
                    Relation::NotEqual => ("ne", false),
                    Relation::Less(signed) => ("lt", signed),
                    Relation::AtMost(signed) => ("le", signed),
                };
                (format!("setp.{name}.{}", integer_type(signed, bits_of(a))), operands.join(", "))
            }
            Value::Extend { signed, value } => (
                format!("cvt.{}.{}", integer_type(signed, bits), integer_type(signed, bits_of(value))),
                operands.join(", "),
            ),
            Value::Truncate(value) => (format!("cvt.u{bits}.u{}", bits_of(value)), operands.join(", ")),
            Value::Convert { .. } | Value::Remap { .. } => (move_opcode(value, bits), operands.join(", ")),
        };
        self.out.compute(bits, opcode, sources)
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

fn binary_opcode(op: Op, bits: u8, untyped: &str) -> String {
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
    format!("{name}.{}", signed.map_or_else(|| untyped.into(), |signed| integer_type(signed, bits)))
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
