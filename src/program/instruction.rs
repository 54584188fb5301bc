//! An instruction with resolved operands, and what it does to registers and memory.

use std::borrow::Cow;

use super::{Label, Location, Register, SymbolId};
use crate::ptx::Space;

#[derive(Clone, Debug, PartialEq)]
pub enum Operand<'a> {
    Register(Register),
    /// A register with a sign or selector that cuguard does not model: `-a`, `v.x`, `a.b0`.
    Decorated {
        before: &'a str,
        register: Register,
        after: &'a str,
    },
    /// `!p`
    Not(Register),
    Integer(i64),
    /// The address of a symbol, plus an offset.
    Symbol(SymbolId, i64),
    Label(Label),
    /// The labels of a `.branchtargets` list.
    Targets(Vec<Label>),
    /// A special register, a floating-point literal or the sink `_`.
    Text(&'a str),
    /// `[base + offset]`
    Address(Box<Operand<'a>>, i64),
    /// Operands inside `{}`, `()` or `[]`, or joined by `|`; the byte says which.
    List(u8, Vec<Operand<'a>>),
}

#[derive(Clone, Debug)]
pub struct Instruction<'a> {
    /// The predicate, and the value it must have for the instruction to run.
    pub guard: Option<(Register, bool)>,
    /// With all its modifiers.
    pub opcode: Cow<'a, str>,
    pub operands: Vec<Operand<'a>>,
    pub effect: Effect,
    pub location: Option<Location<'a>>,
}

/// How freely an instruction may be repeated or copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Only computes registers.
    Pure,
    /// Only reads memory, so doing it twice is harmless.
    Load,
    /// Must run exactly once, but needs no other thread.
    Once,
    Branch,
    /// Involves other threads, calls out or is unknown: it must stay in one place.
    Pinned,
}

impl Effect {
    pub(super) fn of(opcode: &str) -> Self {
        let has = |wanted: &[&str]| opcode.split(['.']).any(|modifier| wanted.contains(&modifier));
        match opcode.split(['.']).next().unwrap_or_default() {
            "add" | "sub" | "mad" if has(&["cc"]) => Self::Once,
            "mov" | "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rem" | "abs" | "neg" | "min" | "max" | "and"
            | "or" | "xor" | "not" | "cnot" | "lop3" | "shl" | "shr" | "shf" | "setp" | "set" | "selp" | "slct"
            | "cvt" | "cvta" | "isspacep" | "mul24" | "mad24" | "sad" | "popc" | "clz" | "bfind" | "fns" | "brev"
            | "bfe" | "bfi" | "bmsk" | "szext" | "prmt" | "dp4a" | "dp2a" | "rcp" | "sqrt" | "rsqrt" | "sin"
            | "cos" | "lg2" | "ex2" | "tanh" | "testp" | "copysign" | "createpolicy" | "mapa" | "getctarank" => {
                Self::Pure
            }
            // A texture's handle is not checked, so it must not be used speculatively.
            "tex" | "tld4" | "txq" => Self::Once,
            "ld" if has(&["volatile", "relaxed", "acquire", "mmio"]) => Self::Once,
            "ld" | "ldu" => Self::Load,
            "st" | "atom" | "red" | "addc" | "subc" | "madc" | "prefetch" | "membar" | "nanosleep" => Self::Once,
            "cp" if has(&["ca", "cg"]) => Self::Once,
            "bra" | "ret" | "exit" | "trap" => Self::Branch,
            _ => Self::Pinned,
        }
    }
}

impl<'a> Instruction<'a> {
    /// The opcode without modifiers.
    pub fn name(&self) -> &str {
        let length = self.opcode.bytes().position(|byte| byte == b'.');
        &self.opcode[..length.unwrap_or(self.opcode.len())]
    }

    pub fn modifiers(&self) -> impl DoubleEndedIterator<Item = &str> {
        // A search for a `char` takes longer to set up than these take to scan.
        self.opcode[self.name().len()..].split(['.']).filter(|modifier| !modifier.is_empty())
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers().any(|own| own == modifier)
    }

    pub fn spaces(&self) -> impl Iterator<Item = Space> {
        self.modifiers().filter_map(Space::named)
    }

    pub fn space(&self) -> Space {
        self.spaces().next().unwrap_or(Space::Generic)
    }

    pub fn ends_block(&self) -> bool {
        self.effect == Effect::Branch || self.opcode.starts_with("brx")
    }

    /// The operands that receive results: all before the first address, or else the first.
    pub fn destinations(&self) -> &[Operand<'a>] {
        let writes_nothing = self.effect != Effect::Pure
            && match self.name() {
                "bar" | "barrier" => !self.has("red"),
                name => matches!(name, "brx" | "nanosleep" | "stackrestore"),
            };
        let count = self.operands.iter().position(Operand::is_bracketed).unwrap_or(self.operands.len().min(1));
        &self.operands[..if writes_nothing { 0 } else { count }]
    }

    pub fn for_each_written(&self, mut visit: impl FnMut(Register)) {
        self.destinations().iter().for_each(|operand| operand.for_each_register(&mut visit));
    }

    /// Includes the destination wherever its old value may survive.
    pub fn for_each_read(&self, mut visit: impl FnMut(Register)) {
        self.guard.into_iter().for_each(|(predicate, _)| visit(predicate));
        let overwrites = self.guard.is_none() && self.effect != Effect::Pinned && !self.destinations().is_empty();
        self.operands[usize::from(overwrites)..].iter().for_each(|operand| operand.for_each_register(&mut visit));
    }

    /// The callee and its arguments, if this is a call.
    pub fn call(&self) -> Option<(SymbolId, &[Operand<'a>])> {
        let mut operands = self.operands.iter().skip_while(|operand| matches!(operand, Operand::List(..)));
        match (self.effect == Effect::Pinned && self.name() == "call").then(|| (operands.next(), operands.next()))? {
            (Some(Operand::Symbol(callee, _)), Some(Operand::List(_, arguments))) => Some((*callee, arguments)),
            (Some(Operand::Symbol(callee, _)), None) => Some((*callee, &[])),
            _ => None,
        }
    }

    /// The parameter or call argument that an `ld.param` or `st.param` names directly, and the offset in it.
    pub fn parameter_slot(&self) -> Option<(SymbolId, i64)> {
        let slot = self.operands.iter().find_map(|operand| match operand {
            Operand::Address(base, offset) => match **base {
                Operand::Symbol(symbol, _) => Some((symbol, *offset)),
                _ => None,
            },
            _ => None,
        });
        slot.filter(|_| self.space() == Space::Param)
    }
}

impl Operand<'_> {
    /// An address, or a texture with its coordinates.
    pub fn is_bracketed(&self) -> bool {
        matches!(self, Self::Address(..) | Self::List(b'[', _))
    }

    /// Visits every operand that holds no other.
    pub fn for_each_leaf(&self, visit: &mut impl FnMut(&Self)) {
        match self {
            Self::Address(base, _) => base.for_each_leaf(visit),
            Self::List(_, items) => items.iter().for_each(|item| item.for_each_leaf(visit)),
            leaf => visit(leaf),
        }
    }

    pub fn for_each_register(&self, visit: &mut impl FnMut(Register)) {
        self.for_each_leaf(&mut |leaf| {
            if let Self::Register(register) | Self::Not(register) | Self::Decorated { register, .. } = leaf {
                visit(*register);
            }
        });
    }

    /// The elements of a vector, or the operand itself.
    pub fn elements(&self) -> &[Self] {
        match self {
            Self::List(_, items) => items,
            single => std::slice::from_ref(single),
        }
    }
}
