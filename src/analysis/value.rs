//! Integer values as a shared graph of expressions. Equal expressions are one node.

use std::hash::BuildHasher;
use std::ops::Index;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::flow::BlockId;
use crate::program::{Register, SymbolId};
use crate::ptx::Space;

pub type ValueId = usize;

/// The line of an opaque value that arrives in a `.reg` parameter.
pub const REGISTER_PARAMETER: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Value {
    /// Sign-extended from the node's width; a true predicate is -1.
    Const(i64),
    /// A register that nothing has written yet.
    Undefined,
    Special(Special),
    /// Bytes of one of the function's parameters.
    Parameter {
        index: usize,
        offset: u32,
    },
    /// A symbol's address, in its own space.
    Symbol(SymbolId),
    /// The address of one array among those that the compiler packed into a stack frame.
    Object {
        address: ValueId,
        size: u64,
    },
    Binary(Op, ValueId, ValueId),
    Compare(Relation, ValueId, ValueId),
    Select {
        condition: ValueId,
        yes: ValueId,
        no: ValueId,
    },
    Extend {
        signed: bool,
        value: ValueId,
    },
    Truncate(ValueId),
    /// `cvta` between a space and generic addresses.
    Convert {
        space: Space,
        to_generic: bool,
        address: ValueId,
    },
    /// `mapa`: the same place in another block's shared memory.
    Remap {
        generic: bool,
        address: ValueId,
        rank: ValueId,
    },
    /// By position in [`Values::phis`].
    Phi(usize),
    /// Whatever the instruction at `line` left in `register`.
    Opaque {
        line: usize,
        register: Register,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Special {
    Thread(usize),
    Block(usize),
    BlockSize(usize),
    GridSize(usize),
    Lane,
    DynamicSharedSize,
}

/// Where it matters, the flag says whether the operands are signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    Add,
    Sub,
    Mul,
    MulHigh(bool),
    Div(bool),
    Rem(bool),
    Min(bool),
    Max(bool),
    And,
    Or,
    Xor,
    Shl,
    Shr(bool),
}

/// The flag says whether the operands are signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Relation {
    Equal,
    NotEqual,
    Less(bool),
    AtMost(bool),
}

impl Relation {
    /// The comparison that is true exactly when this one has the given truth.
    pub fn oriented(self, truth: bool, left: ValueId, right: ValueId) -> (Self, ValueId, ValueId) {
        match self {
            _ if truth => (self, left, right),
            Self::Equal => (Self::NotEqual, left, right),
            Self::NotEqual => (Self::Equal, left, right),
            Self::Less(signed) => (Self::AtMost(signed), right, left),
            Self::AtMost(signed) => (Self::Less(signed), right, left),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Node {
    pub value: Value,
    pub bits: u8,
    pub depth: u16,
    /// The rank of the latest block that defines one of its leaves.
    pub latest_rank: usize,
    /// The first line found to leave this value in a register.
    pub definition: Option<(usize, Register)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Phi {
    pub node: ValueId,
    pub block: BlockId,
    pub register: Register,
    /// One for each predecessor of the block.
    pub inputs: Vec<ValueId>,
}

/// Operands always come before the nodes that use them, except for the inputs of a phi.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Values {
    nodes: Vec<Node>,
    /// Only needed while values are added, which those of a cached analysis never are.
    #[serde(skip)]
    interned: HashTable<u32>,
    pub phis: Vec<Phi>,
}

impl Index<ValueId> for Values {
    type Output = Node;

    fn index(&self, id: ValueId) -> &Node {
        &self.nodes[id]
    }
}

impl Value {
    pub fn operands(self) -> SmallVec<[ValueId; 3]> {
        match self {
            Self::Binary(_, a, b) | Self::Compare(_, a, b) | Self::Remap { address: a, rank: b, .. } => smallvec![a, b],
            Self::Select { condition, yes, no } => smallvec![condition, yes, no],
            Self::Extend { value, .. } | Self::Truncate(value) => smallvec![value],
            Self::Convert { address, .. } | Self::Object { address, .. } => smallvec![address],
            _ => SmallVec::new(),
        }
    }
}

pub fn sign_extend(value: i64, bits: u8) -> i64 {
    value << (64 - bits) >> (64 - bits)
}

pub fn zero_extend(value: i64, bits: u8) -> u64 {
    value.cast_unsigned() << (64 - bits) >> (64 - bits)
}

impl Values {
    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    pub fn add(&mut self, value: Value, bits: u8) -> ValueId {
        self.add_at_rank(value, bits, 0)
    }

    pub fn add_at_rank(&mut self, value: Value, bits: u8, rank: usize) -> ValueId {
        let key = |&id: &u32| (self.nodes[id as usize].value, self.nodes[id as usize].bits);
        let (hash, next) = (|key: (Value, u8)| FxBuildHasher.hash_one(key), self.nodes.len());
        let entry = self.interned.entry(hash((value, bits)), |id| key(id) == (value, bits), |id| hash(key(id)));
        let id = *entry.or_insert(next as u32).get() as ValueId;
        if id == next {
            let mut node = Node { value, bits, depth: 0, latest_rank: rank, definition: None };
            for operand in value.operands() {
                node.depth = node.depth.max(self.nodes[operand].depth + 1);
                node.latest_rank = node.latest_rank.max(self.nodes[operand].latest_rank);
            }
            self.nodes.push(node);
        }
        id
    }

    pub fn note_definition(&mut self, id: ValueId, line: usize, register: Register) {
        self.nodes[id].definition.get_or_insert((line, register));
    }

    pub fn constant(&mut self, value: i64, bits: u8) -> ValueId {
        self.add(Value::Const(sign_extend(value, bits)), bits)
    }

    pub fn as_constant(&self, id: ValueId) -> Option<i64> {
        match self[id].value {
            Value::Const(value) => Some(value),
            _ => None,
        }
    }

    /// Splits off a constant that is added last.
    pub fn base_and_offset(&self, id: ValueId) -> (ValueId, i64) {
        match self[id].value {
            Value::Binary(Op::Add, base, offset) if let Some(offset) = self.as_constant(offset) => (base, offset),
            _ => (id, 0),
        }
    }

    pub fn binary(&mut self, op: Op, a: ValueId, b: ValueId) -> ValueId {
        let bits = self[a].bits;
        match (op, self.as_constant(a), self.as_constant(b)) {
            (Op::Add, Some(a), Some(b)) => self.constant(a.wrapping_add(b), bits),
            (Op::Mul, Some(a), Some(b)) => self.constant(a.wrapping_mul(b), bits),
            (Op::Add | Op::Mul | Op::And | Op::Or | Op::Xor, Some(_), None) => self.binary(op, b, a),
            (Op::Add | Op::Shl | Op::Shr(_) | Op::Or | Op::Xor, _, Some(0)) | (Op::Mul, _, Some(1)) => a,
            (Op::And, _, Some(-1)) => a,
            (Op::Mul, _, Some(0)) => b,
            (Op::Sub, _, Some(b)) => self.with_constant(Op::Add, a, b.wrapping_neg()),
            (Op::Shl, _, Some(b)) if (0..i64::from(bits)).contains(&b) => self.with_constant(Op::Mul, a, 1 << b),
            (Op::Add, _, Some(b))
                if let (base, offset) = self.base_and_offset(a)
                    && base != a =>
            {
                self.with_constant(Op::Add, base, offset.wrapping_add(b))
            }
            _ => self.add(Value::Binary(op, a, b), bits),
        }
    }

    pub fn with_constant(&mut self, op: Op, a: ValueId, b: i64) -> ValueId {
        let b = self.constant(b, if matches!(op, Op::Shl | Op::Shr(_)) { 32 } else { self[a].bits });
        self.binary(op, a, b)
    }

    pub fn compare(&mut self, relation: Relation, a: ValueId, b: ValueId) -> ValueId {
        self.add(Value::Compare(relation, a, b), 1)
    }

    pub fn not(&mut self, value: ValueId) -> ValueId {
        self.with_constant(Op::Xor, value, -1)
    }

    /// Peels negations off a predicate: the result has the returned truth when `predicate` has `truth`.
    pub fn without_not(&self, mut predicate: ValueId, mut truth: bool) -> (ValueId, bool) {
        while let Value::Binary(Op::Xor, inner, mask) = self[predicate].value
            && self.as_constant(mask) == Some(-1)
        {
            (predicate, truth) = (inner, !truth);
        }
        (predicate, truth)
    }

    pub fn select(&mut self, condition: ValueId, yes: ValueId, no: ValueId) -> ValueId {
        if yes == no { yes } else { self.add(Value::Select { condition, yes, no }, self[yes].bits) }
    }

    pub fn resize(&mut self, id: ValueId, bits: u8, signed: bool) -> ValueId {
        let own = self[id];
        match own.value {
            _ if own.bits == bits => id,
            Value::Const(value) if signed => self.constant(value, bits),
            Value::Const(value) => self.constant(zero_extend(value, own.bits).cast_signed(), bits),
            Value::Extend { value, signed } if own.bits > bits => self.resize(value, bits, signed),
            _ if own.bits > bits => self.add(Value::Truncate(id), bits),
            _ => self.add(Value::Extend { signed, value: id }, bits),
        }
    }
}
