//! What each integer instruction computes. Anything else gives an opaque value, which is always safe.

use super::value::{Op, REGISTER_PARAMETER, Relation, Special, Value, ValueId, Values};
use crate::program::{Effect, Function, Instruction, Operand, Program, Register, SymbolKind};
use crate::ptx::{Space, type_bits};

/// Deeper expressions become opaque, which bounds every recursion over the graph.
const MAX_DEPTH: u16 = 96;

/// The registers of one function at one line.
pub(super) struct Machine<'p, 'a> {
    pub program: &'p Program<'a>,
    function: &'p Function<'a>,
    pub values: Values,
    pub converted: Vec<ValueId>,
    /// The rank of the current block.
    pub rank: usize,
    current: Vec<Option<ValueId>>,
    undo: Vec<(Register, Option<ValueId>)>,
    /// Where the arrays of the stack frame start, sorted.
    frame_offsets: Vec<i64>,
    parameters_are_constant: bool,
}

/// An integer type: its width, and whether it is signed.
fn integer_type(modifier: &str) -> Option<(u8, bool)> {
    let is_integer = !modifier.contains('f') && modifier != "b128";
    type_bits(modifier).filter(|_| is_integer).map(|bits| (bits, modifier.starts_with('s')))
}

/// NVVM takes the address of each object in the frame, and of nothing inside one, with `add.u64 r, %SP, offset`.
fn frame_offset(function: &Function, instruction: &Instruction) -> Option<i64> {
    match (&*instruction.opcode, &instruction.operands[..]) {
        ("add.u64", [_, Operand::Register(base), Operand::Integer(offset)]) => {
            matches!(&*function.registers[*base].name, "%SP" | "%SPL").then_some(*offset)
        }
        _ => None,
    }
}

impl<'p, 'a> Machine<'p, 'a> {
    pub fn new(program: &'p Program<'a>, index: usize) -> Self {
        let function = &program.functions[index];
        let instructions = || function.instructions(0..function.lines.len()).map(|(_, instruction)| instruction);
        let mut frame_offsets: Vec<_> = instructions().filter_map(|each| frame_offset(function, each)).collect();
        frame_offsets.sort_unstable();
        let mut may_change_parameters = false;
        for instruction in instructions().filter(|each| !function.text.is_kernel && each.name() != "ld") {
            for operand in &instruction.operands {
                operand.for_each_leaf(&mut |leaf| {
                    may_change_parameters |=
                        matches!(leaf, Operand::Symbol(id, _) if matches!(program.symbols[*id].kind, SymbolKind::Parameter(_)));
                });
            }
        }
        Self {
            program,
            function,
            values: Values::default(),
            converted: Vec::new(),
            rank: 0,
            current: vec![None; function.registers.len()],
            undo: Vec::new(),
            frame_offsets,
            parameters_are_constant: !may_change_parameters,
        }
    }

    pub fn tracked_bits(function: &Function, register: Register) -> Option<u8> {
        let declaration = &function.registers[register].declaration;
        integer_type(declaration.element).filter(|_| !declaration.is_vector).map(|(bits, _)| bits)
    }

    pub fn mark(&self) -> usize {
        self.undo.len()
    }

    pub fn rewind(&mut self, mark: usize) {
        self.undo.drain(mark..).rev().for_each(|(register, value)| self.current[register] = value);
    }

    pub fn set(&mut self, register: Register, value: ValueId) {
        self.undo.push((register, self.current[register].replace(value)));
    }

    pub fn get(&mut self, register: Register) -> ValueId {
        let bits = Self::tracked_bits(self.function, register).unwrap_or(64);
        self.current[register].unwrap_or_else(|| match self.function.registers[register].is_parameter {
            true => self.values.add(Value::Opaque { line: REGISTER_PARAMETER, register }, bits),
            false => self.values.add(Value::Undefined, bits),
        })
    }

    pub fn register_bits(&self, operand: &Operand) -> Option<u8> {
        let Operand::Register(register) = operand else { return None };
        Self::tracked_bits(self.function, *register)
    }

    pub fn guard(&mut self, instruction: &Instruction) -> Option<ValueId> {
        let (register, wanted) = instruction.guard?;
        self.operand(&if wanted { Operand::Register(register) } else { Operand::Not(register) }, 1)
    }

    /// The operand as a value of the given width.
    pub fn operand(&mut self, operand: &Operand, bits: u8) -> Option<ValueId> {
        let value = match *operand {
            Operand::Register(register) => self.register_bits(operand).map(|_| self.get(register))?,
            Operand::Not(register) => self.operand(&Operand::Register(register), 1).map(|p| self.values.not(p))?,
            Operand::Integer(value) if bits == 1 => self.values.constant(-i64::from(value != 0), 1),
            Operand::Integer(value) => self.values.constant(value, bits),
            Operand::Text("WARP_SZ") => self.values.constant(32, bits),
            Operand::Text(name) => self.values.add(Value::Special(special(name)?), 32),
            Operand::Symbol(symbol, offset) => {
                let address = self.values.add(Value::Symbol(symbol), bits);
                self.values.with_constant(Op::Add, address, offset)
            }
            _ => return None,
        };
        Some(self.values.resize(value, bits, false))
    }

    /// The value of a `[base + offset]` operand.
    pub fn address(&mut self, operand: &Operand) -> Option<ValueId> {
        let Operand::Address(base, offset) = operand else { return None };
        let base = self.operand(base, self.register_bits(base).unwrap_or(64))?;
        Some(self.values.with_constant(Op::Add, base, *offset))
    }

    pub fn execute(
        &mut self,
        instruction: &Instruction,
        line: usize,
        guard: Option<ValueId>,
        writes: &mut Vec<(usize, Register, ValueId)>,
    ) {
        let first = writes.len();
        let elements = instruction.destinations().first().map_or(&[][..], Operand::elements);
        let element_of = |register| elements.iter().rposition(|element| *element == Operand::Register(register));
        let is_modelled = instruction.effect == Effect::Pure || instruction.name() == "ld";
        instruction.for_each_written(|register| {
            let Some(bits) = Self::tracked_bits(self.function, register) else { return };
            let opaque = |machine: &mut Self, bits| {
                machine.values.add_at_rank(Value::Opaque { line, register }, bits, machine.rank)
            };
            // A write to part of a register, or through a nested list, is not modelled.
            let computed = match (instruction.effect, is_modelled.then(|| element_of(register)).flatten()) {
                (Effect::Pure, Some(element)) => self.compute(instruction, element, bits),
                (_, Some(element)) => self.load(instruction, element, bits, opaque),
                (_, None) => None,
            };
            let old = self.get(register);
            let value = computed.map(|new| guard.map_or(new, |guard| self.values.select(guard, new, old)));
            let value = value.filter(|&value| self.values[value].bits == bits && self.values[value].depth <= MAX_DEPTH);
            // An opaque value is whatever the register holds afterwards, so it covers a skipped instruction too.
            writes.push((line, register, value.unwrap_or_else(|| opaque(self, bits))));
        });
        for &(line, register, value) in &writes[first..] {
            self.values.note_definition(value, line, register);
            self.set(register, value);
        }
    }

    fn load(
        &mut self,
        instruction: &Instruction,
        element: usize,
        register_bits: u8,
        opaque: impl Fn(&mut Self, u8) -> ValueId,
    ) -> Option<ValueId> {
        let (bits, signed) = integer_type(instruction.modifiers().next_back()?)?;
        let address =
            if instruction.space() == Space::Param { self.address(instruction.operands.get(1)?) } else { None };
        let loaded = match address.map(|address| self.values.base_and_offset(address)) {
            Some((base, offset))
                if let Value::Symbol(symbol) = self.values[base].value
                    && let SymbolKind::Parameter(index) = self.program.symbols[symbol].kind
                    && let Some(size) =
                        self.function.text.parameters[index].size.filter(|_| self.parameters_are_constant)
                    && let Ok(offset) = u32::try_from(offset.saturating_add(element as i64 * i64::from(bits / 8)))
                    && u64::from(offset) + u64::from(bits / 8) <= size =>
            {
                self.values.add(Value::Parameter { index, offset }, bits)
            }
            _ if bits < register_bits => opaque(self, bits),
            _ => return None,
        };
        Some(self.values.resize(loaded, register_bits, signed))
    }

    /// Element `element` of a pure instruction's result.
    fn compute(&mut self, instruction: &Instruction, element: usize, result_bits: u8) -> Option<ValueId> {
        let (bits, signed) = integer_type(instruction.modifiers().next_back()?)?;
        let (name, operands) = (instruction.name(), &instruction.operands);
        if instruction.has("sat") || instruction.has("relu") {
            return None;
        }
        let source = |machine: &mut Self, position: usize, bits| machine.operand(operands.get(position)?, bits);
        let a = source(self, 1, bits)?;
        let op = match name {
            "mov" if operands[0].elements().len() > 1 => {
                let shifted = self.values.with_constant(Op::Shr(false), a, element as i64 * i64::from(result_bits));
                return Some(self.values.resize(shifted, result_bits, false));
            }
            "mov" => return Some(a),
            "not" => return Some(self.values.not(a)),
            "neg" => return Some(self.values.with_constant(Op::Mul, a, -1)),
            "abs" => {
                let negated = self.values.with_constant(Op::Mul, a, -1);
                return Some(self.values.binary(Op::Max(true), a, negated));
            }
            "cvt" => {
                let (to_bits, to_signed) = integer_type(instruction.modifiers().nth_back(1)?)?;
                let converted = self.values.resize(a, to_bits, signed);
                return Some(self.values.resize(converted, result_bits, to_signed));
            }
            "cvta" => return Some(self.convert(instruction, a)),
            "mapa" => {
                let (generic, rank) = (instruction.space() == Space::Generic, source(self, 2, 32)?);
                return Some(self.values.add(Value::Remap { generic, address: a, rank }, bits));
            }
            "setp" => return source(self, 2, bits).and_then(|b| self.predicate(instruction, element, a, b, signed)),
            "selp" => {
                let (no, condition) = (source(self, 2, bits)?, source(self, 3, 1)?);
                return Some(self.values.select(condition, a, no));
            }
            "bfe" | "bfi" => return self.bit_field(instruction, a, signed),
            "mul" | "mad" | "mul24" | "mad24" => return self.product(instruction, a, signed),
            "add" if let Some(offset) = frame_offset(self.function, instruction) => {
                return self.frame_object(a, offset);
            }
            "add" => Op::Add,
            "sub" => Op::Sub,
            "div" => Op::Div(signed),
            "rem" => Op::Rem(signed),
            "min" => Op::Min(signed),
            "max" => Op::Max(signed),
            "and" => Op::And,
            "or" => Op::Or,
            "xor" => Op::Xor,
            "shl" => Op::Shl,
            "shr" => Op::Shr(signed),
            _ => return None,
        };
        let b = source(self, 2, if matches!(op, Op::Shl | Op::Shr(_)) { 32 } else { bits })?;
        Some(self.values.binary(op, a, b))
    }

    fn convert(&mut self, instruction: &Instruction, address: ValueId) -> ValueId {
        let (space, to_generic) = (instruction.space(), !instruction.has("to"));
        self.converted.push(address);
        match space {
            // A rewritten kernel reaches constants by their global address, and that is also the generic one.
            Space::Global | Space::Const => address,
            _ => self.values.add(Value::Convert { space, to_generic, address }, self.values[address].bits),
        }
    }

    fn frame_object(&mut self, frame: ValueId, offset: i64) -> Option<ValueId> {
        let depot = self.values[frame].value.operands().first().copied().unwrap_or(frame);
        let address = self.values.with_constant(Op::Add, frame, offset);
        let Value::Symbol(depot) = self.values[depot].value else { return Some(address) };
        let frame_size = self.program.symbols[depot].variable()?.size? as i64;
        let next = self.frame_offsets.get(self.frame_offsets.partition_point(|&start| start <= offset));
        let size = next.map_or(frame_size, |&next| next.min(frame_size)).checked_sub(offset).filter(|_| offset >= 0)?;
        Some(self.values.add(Value::Object { address, size: size.try_into().ok()? }, 64))
    }

    fn product(&mut self, instruction: &Instruction, mut a: ValueId, signed: bool) -> Option<ValueId> {
        let mut bits = self.values[a].bits;
        let mut b = self.operand(instruction.operands.get(2)?, bits)?;
        let is_24 = instruction.name().ends_with("24");
        let op = match instruction.modifiers().next()? {
            "lo" if is_24 => {
                [a, b] = [a, b].map(|factor| {
                    let raised = self.values.with_constant(Op::Shl, factor, 8);
                    self.values.with_constant(Op::Shr(signed), raised, 8)
                });
                Op::Mul
            }
            "lo" => Op::Mul,
            "hi" if !is_24 => Op::MulHigh(signed),
            "wide" if bits <= 32 => {
                bits *= 2;
                [a, b] = [a, b].map(|factor| self.values.resize(factor, bits, signed));
                Op::Mul
            }
            _ => return None,
        };
        let product = self.values.binary(op, a, b);
        let Some(addend) = instruction.operands.get(3) else { return Some(product) };
        self.operand(addend, bits).map(|addend| self.values.binary(Op::Add, product, addend))
    }

    fn bit_field(&mut self, instruction: &Instruction, a: ValueId, signed: bool) -> Option<ValueId> {
        let [_, _, inserted_into @ .., Operand::Integer(start), Operand::Integer(length)] = &instruction.operands[..]
        else {
            return None;
        };
        let bits = self.values[a].bits;
        if !(0..64).contains(start) || !(1..63).contains(length) || start + length > bits.into() {
            return None;
        }
        if signed {
            let raised = self.values.with_constant(Op::Shl, a, i64::from(bits) - start - length);
            return Some(self.values.with_constant(Op::Shr(true), raised, i64::from(bits) - length));
        }
        let mask = (1 << length) - 1;
        let [base] = inserted_into else {
            let shifted = self.values.with_constant(Op::Shr(false), a, *start);
            return Some(self.values.with_constant(Op::And, shifted, mask));
        };
        let base = self.operand(base, bits)?;
        let (kept, field) =
            (self.values.with_constant(Op::And, base, !(mask << start)), self.values.with_constant(Op::And, a, mask));
        let placed = self.values.with_constant(Op::Shl, field, *start);
        Some(self.values.binary(Op::Add, kept, placed))
    }

    fn predicate(
        &mut self,
        instruction: &Instruction,
        element: usize,
        a: ValueId,
        b: ValueId,
        signed: bool,
    ) -> Option<ValueId> {
        let mut modifiers = instruction.modifiers();
        let (relation, truth) = match modifiers.next()? {
            "eq" => (Relation::Equal, true),
            "ne" => (Relation::Equal, false),
            "lt" | "lo" => (Relation::Less(signed), true),
            "le" | "ls" => (Relation::AtMost(signed), true),
            "gt" | "hi" => (Relation::AtMost(signed), false),
            "ge" | "hs" => (Relation::Less(signed), false),
            _ => return None,
        };
        // In `p|q`, `q` gets the opposite comparison.
        let (relation, a, b) = relation.oriented(truth == (element == 0), a, b);
        let comparison = self.values.compare(relation, a, b);
        let Some(other) = instruction.operands.get(3) else { return Some(comparison) };
        let op = match modifiers.next()? {
            "and" => Op::And,
            "or" => Op::Or,
            "xor" => Op::Xor,
            _ => return None,
        };
        self.operand(other, 1).map(|other| self.values.binary(op, comparison, other))
    }
}

fn special(name: &str) -> Option<Special> {
    let (name, axis) = name.split_once('.').unwrap_or((name, "x"));
    let axis = ["x", "y", "z"].iter().position(|known| *known == axis)?;
    Some(match name {
        "%tid" => Special::Thread(axis),
        "%ctaid" => Special::Block(axis),
        "%ntid" => Special::BlockSize(axis),
        "%nctaid" => Special::GridSize(axis),
        "%laneid" => Special::Lane,
        "%dynamic_smem_size" => Special::DynamicSharedSize,
        _ => return None,
    })
}
