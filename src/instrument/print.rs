//! Prints the program's own instructions, with its variables redirected to the original module's.

use std::fmt::Write;

use super::abi::CONSTANTS;
use super::emit::Emitter;
use super::stand_in;
use super::writer::{Temp, put};
use crate::program::{Instruction, Operand, SymbolId, Unsupported};
use crate::ptx::Space;

impl Emitter<'_, '_> {
    /// The instruction's own guard, as a prefix.
    pub(super) fn guard(&self, instruction: &Instruction) -> String {
        let prefix =
            |(register, wanted): (usize, bool)| format!("@{}{} ", if wanted { "" } else { "!" }, self.name(register));
        instruction.guard.map(prefix).unwrap_or_default()
    }

    /// `extra` is appended to a call's arguments.
    pub(super) fn print(&mut self, instruction: &Instruction, guard: &str, extra: &[String]) {
        let mut text = std::mem::take(&mut self.scratch);
        text.clear();
        text.extend(["\t", guard]);
        // The rewritten module has a constant bank of its own, so constants are read where the host writes them.
        match instruction.opcode.split_once(".const") {
            Some((before, after)) if instruction.name() == "ld" => text.extend([before, ".global.nc", after]),
            Some((before, after)) if instruction.name() == "cvta" => text.extend([before, ".global", after]),
            _ => text.push_str(&instruction.opcode),
        }
        self.note_short_pointers(instruction);
        let has_arguments = matches!(instruction.operands.last(), Some(Operand::List(b'(', _)));
        let own = &instruction.operands[..instruction.operands.len() - usize::from(has_arguments)];
        text.push(' ');
        self.print_list(own, ", ", &mut text);
        let arguments = instruction.operands[own.len()..].first().map_or(&[][..], Operand::elements);
        if has_arguments || !extra.is_empty() {
            text.push_str(", (");
            self.print_list(arguments, ", ", &mut text);
            text.extend([if arguments.is_empty() || extra.is_empty() { "" } else { ", " }, &extra.join(", "), ")"]);
        }
        text.truncate(text.trim_end().len());
        self.out.text().extend([&text, ";\n"]);
        self.scratch = text;
    }

    fn note_short_pointers(&mut self, instruction: &Instruction) {
        let is_short = match &instruction.operands[..] {
            [_, Operand::Symbol(symbol, _)] => {
                self.unit.constant_of(*symbol).is_some() && instruction.opcode.ends_with("32")
            }
            [_, Operand::Address(base, _), ..] if let Operand::Register(base) = **base => {
                self.function.registers[base].declaration.bits() < 64 && instruction.space() == Space::Const
            }
            _ => false,
        };
        self.obstacle = is_short.then_some(Unsupported::ShortPointers).or(self.obstacle.take());
    }

    fn print_list(&mut self, operands: &[Operand], separator: &str, text: &mut String) {
        for (position, operand) in operands.iter().enumerate() {
            text.push_str(if position == 0 { "" } else { separator });
            self.print_operand(operand, text);
        }
    }

    pub(super) fn operand_text(&mut self, operand: &Operand) -> String {
        let mut text = String::new();
        self.print_operand(operand, &mut text);
        text
    }

    fn print_operand(&mut self, operand: &Operand, text: &mut String) {
        match operand {
            Operand::Register(register) => text.push_str(self.name(*register)),
            Operand::Decorated { before, register, after } => text.extend([before, self.name(*register), after]),
            Operand::Not(register) => text.extend(["!", self.name(*register)]),
            Operand::Integer(i64::MIN) => text.push_str("0x8000000000000000"),
            Operand::Integer(value) => _ = write!(text, "{value}"),
            Operand::Text(own) => text.push_str(own),
            Operand::Label(label) => text.push_str(&self.target(self.facts.flow.label_blocks[*label])),
            Operand::Targets(labels) => {
                let targets: Vec<_> =
                    labels.iter().map(|&label| self.target(self.facts.flow.label_blocks[label])).collect();
                let list = self.out.new_label("targets");
                put!(self.out, "{list}: .branchtargets {};", targets.join(", "));
                text.push_str(&list);
            }
            Operand::Symbol(symbol, offset) if self.unit.constant_of(*symbol).is_some() => {
                let mut address = self.address_of(*symbol, 64);
                if *offset != 0 {
                    address = self.out.compute(64, "add.s64", format_args!("{address}, {offset}"));
                }
                _ = write!(text, "{address}");
            }
            Operand::Symbol(symbol, offset) => {
                let symbol = &self.unit.program.symbols[*symbol];
                text.extend([if stand_in(symbol).is_some() { "__cuguard_" } else { "" }, &symbol.name]);
                print_offset(*offset, text);
            }
            Operand::Address(base, offset) => {
                text.push('[');
                self.print_operand(base, text);
                print_offset(*offset, text);
                text.push(']');
            }
            Operand::List(b'|', items) => self.print_list(items, "|", text),
            Operand::List(open, items) => {
                text.push(*open as char);
                self.print_list(items, ", ", text);
                text.push(match open {
                    b'{' => '}',
                    b'[' => ']',
                    _ => ')',
                });
            }
        }
    }

    pub(super) fn address_of(&mut self, symbol: SymbolId, bits: u8) -> Temp {
        match self.unit.constant_of(symbol) {
            Some(offset) => {
                self.out.compute(bits, format_args!("ld.const.u{bits}"), format_args!("[{CONSTANTS}+{offset}]"))
            }
            None => self.out.compute(bits, format_args!("mov.u{bits}"), &self.unit.program.symbols[symbol].name),
        }
    }
}

fn print_offset(offset: i64, text: &mut String) {
    if offset != 0 {
        _ = write!(text, "+{offset}");
    }
}
