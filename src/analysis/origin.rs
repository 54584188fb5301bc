//! Traces each address to the value that it was derived from: a parameter, a variable, a load or a merge of those.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::access::Access;
use super::affine::Affine;
use super::ssa::Ssa;
use super::value::{Op, REGISTER_PARAMETER, Value, ValueId, Values};
use crate::program::{Program, SymbolKind};
use crate::ptx::Space;

/// Real functions settle in a few rounds; one that does not gets no origins.
const MAX_ROUNDS: usize = 48;

/// Spaces whose addresses can be compared with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Window {
    /// Generic, global and constant addresses.
    Flat,
    Shared,
    Local,
    Param,
}

impl From<Space> for Window {
    fn from(space: Space) -> Self {
        match space {
            Space::Shared | Space::Cluster => Self::Shared,
            Space::Local => Self::Local,
            Space::Param => Self::Param,
            _ => Self::Flat,
        }
    }
}

/// A value that may be an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Pointer {
    /// `None` if it cannot be traced.
    root: Option<ValueId>,
    window: Window,
    /// Otherwise it could as well be a 64-bit count.
    is_certain: bool,
}

const UNTRACED: Pointer = Pointer { root: None, window: Window::Flat, is_certain: false };

/// The masks hold one bit for each root, shared between roots: a clash only makes a check more lenient.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Fact {
    pointer: Option<Pointer>,
    /// Depends on the distance from these roots to another, as in `b - a`.
    distance_from: u64,
    /// Depends on the low bits of these roots, as in `p & 3` or `p & ~15`.
    low_bits_of: u64,
}

fn bit(root: ValueId) -> u64 {
    1 << (root % 64)
}

/// Where an access's address came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub root: ValueId,
    /// The code aligned the address down itself, so it may deliberately straddle the buffer's edge.
    pub is_rounded: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origins {
    /// `None` while a value depends only on phis that have not been reached.
    facts: Vec<Option<Fact>>,
}

struct Tracer<'t, 'a> {
    program: &'t Program<'a>,
    function: usize,
    values: &'t Values,
    forms: &'t [Affine],
    is_converted: Vec<bool>,
    facts: Vec<Option<Fact>>,
}

impl Origins {
    pub fn trace(program: &Program, function: usize, ssa: &Ssa, forms: &[Affine]) -> Self {
        let values = &ssa.values;
        let (is_converted, facts) = (vec![false; forms.len()], vec![None; forms.len()]);
        let mut tracer = Tracer { program, function, values, forms, is_converted, facts };
        for address in ssa.converted.iter().copied().chain(ssa.accesses.iter().map(|access| access.address)) {
            if let [(only, 1)] = forms[address].terms[..] {
                tracer.is_converted[only] = true;
            }
        }
        // In the order of their blocks, most phis see their inputs in the first round.
        let mut order: Vec<_> = (0..forms.len()).collect();
        order.sort_by_key(|&id| values[id].latest_rank);
        for _ in 0..MAX_ROUNDS {
            let mut changed = false;
            for &id in &order {
                let fact = tracer.fact(id);
                changed |= std::mem::replace(&mut tracer.facts[id], fact) != fact;
            }
            if !changed {
                return Self { facts: tracer.facts };
            }
        }
        Self { facts: vec![None; forms.len()] }
    }

    /// The root of a value, in whatever window it lies.
    pub fn root(&self, value: ValueId) -> Option<ValueId> {
        self.facts[value]?.pointer?.root
    }

    pub fn of(&self, address: ValueId, window: Window) -> Option<Origin> {
        let fact = self.facts[address]?;
        let root = fact.pointer.filter(|pointer| pointer.window == window)?.root?;
        Some(Origin { root, is_rounded: fact.low_bits_of & bit(root) != 0 })
    }

    /// Whether an access may straddle its buffer's edge. One that cannot be traced may have been rounded unseen.
    pub fn may_straddle(&self, access: &Access) -> bool {
        self.of(access.address, access.space.into()).is_none_or(|origin| origin.is_rounded)
    }
}

impl Tracer<'_, '_> {
    fn fact(&self, id: ValueId) -> Option<Fact> {
        let node = self.values[id];
        if let Value::Phi(phi) = node.value {
            return self.merge(id, &self.values.phis[phi].inputs);
        }
        if self.forms[id].terms[..] != [(id, 1)] {
            return self.sum(&self.forms[id]);
        }
        let mut fact = Fact::default();
        let mut pointers = SmallVec::<[Option<Pointer>; 3]>::new();
        for operand in node.value.operands() {
            let operand = self.facts[operand]?;
            fact.distance_from |= operand.distance_from;
            fact.low_bits_of |= operand.low_bits_of;
            pointers.push(operand.pointer);
        }
        let root = |window, is_certain| Some(Pointer { root: Some(id), window, is_certain });
        let first = pointers.first().copied().flatten();
        let traced_in = |window| first.is_some_and(|first| first.root.is_some() && first.window == window);
        fact.pointer = match node.value {
            Value::Symbol(symbol) => match (&self.program.symbols[symbol], self.function) {
                (symbol, _) if let Some(variable) = symbol.variable() => root(variable.space.into(), true),
                (symbol, 0) if matches!(symbol.kind, SymbolKind::Parameter(_)) => root(Window::Param, true),
                _ => None,
            },
            Value::Parameter { index, .. } if node.bits == 64 => {
                let declared = &self.program.functions[self.function].text.parameters[index];
                root(Window::Flat, declared.is_pointer || self.is_converted[id])
            }
            Value::Opaque { line: REGISTER_PARAMETER, .. } if node.bits == 64 => Some(UNTRACED),
            Value::Opaque { .. } if node.bits == 64 => root(Window::Flat, self.is_converted[id]),
            Value::Object { .. } => first.and_then(|frame| root(frame.window, true)),
            Value::Convert { space, to_generic: true, .. } if traced_in(space.into()) => root(Window::Flat, true),
            Value::Convert { space, to_generic: false, .. } if traced_in(Window::Flat) => root(space.into(), true),
            Value::Remap { generic: true, .. } if traced_in(Window::Flat) => root(Window::Flat, true),
            Value::Remap { generic: false, .. } if traced_in(Window::Shared) => root(Window::Shared, true),
            Value::Convert { .. } | Value::Remap { .. } => Some(Pointer { is_certain: true, ..UNTRACED }),
            Value::Select { yes, no, .. } => return self.merge(id, &[yes, no]),
            Value::Extend { value, .. } | Value::Truncate(value) => match first {
                Some(pointer) if pointer.window != Window::Flat => {
                    first.filter(|_| node.bits.min(self.values[value].bits) >= 32)
                }
                _ => None,
            },
            Value::Binary(op, a, b) => {
                if op == Op::And || matches!(op, Op::Rem(_)) {
                    fact.low_bits_of |= self.roots_under(a);
                }
                bitwise(op, first, pointers[1], self.values.as_constant(b))
            }
            _ => None,
        };
        // A rounded address stays rounded in another window.
        if matches!(node.value, Value::Convert { .. } | Value::Remap { .. }) && fact.low_bits_of != 0 {
            fact.low_bits_of |= bit(id);
        }
        Some(fact)
    }

    /// The roots whose bits `value` holds, also through negation and truncation.
    fn roots_under(&self, value: ValueId) -> u64 {
        let roots = self.forms[value].terms.iter().map(|&(term, _)| match self.values[term].value {
            Value::Truncate(wide) | Value::Convert { address: wide, .. } => self.roots_under(wide) | bit(term),
            _ => self.facts[term].and_then(|fact| fact.pointer?.root).map_or(0, bit),
        });
        roots.fold(0, |all, each| all | each)
    }

    fn sum(&self, form: &Affine) -> Option<Fact> {
        let mut fact = Fact::default();
        let mut net = SmallVec::<[(Pointer, i64); 4]>::new();
        for &(term, coefficient) in &form.terms {
            let term_fact = self.facts[term]?;
            fact.distance_from |= term_fact.distance_from;
            fact.low_bits_of |= term_fact.low_bits_of;
            if coefficient < 0 && form.terms.len() > 1 && term_fact.pointer.is_none() {
                fact.distance_from |= self.roots_under(term);
            }
            let Some(pointer) = term_fact.pointer else { continue };
            match net.iter_mut().find(|(other, _)| other.root.is_some() && other.root == pointer.root) {
                Some((_, sum)) => *sum = sum.wrapping_add(coefficient),
                None => net.push((pointer, coefficient)),
            }
        }
        net.retain(|(_, coefficient)| *coefficient != 0);
        for (pointer, _) in net.iter().filter(|(_, coefficient)| *coefficient < 0 && net.len() > 1) {
            fact.distance_from |= pointer.root.map_or(0, bit);
        }
        let has_certain = net.iter().any(|(pointer, _)| pointer.is_certain);
        net.retain(|(pointer, coefficient)| if has_certain { pointer.is_certain } else { *coefficient == 1 });
        fact.pointer = match net[..] {
            // `a + (b - a)` may mean to reach `b`.
            [(pointer, 1)] if pointer.root.is_some_and(|root| fact.distance_from & bit(root) != 0) => {
                Some(Pointer { root: None, ..pointer })
            }
            [(pointer, 1)] => Some(pointer),
            _ if net.iter().fold(0i64, |sum, term| sum.wrapping_add(term.1)) > 0 => Some(UNTRACED),
            _ => None,
        };
        Some(fact)
    }

    /// One root if all inputs share it; otherwise the merge is a root of its own, whose bounds travel beside it.
    fn merge(&self, id: ValueId, inputs: &[ValueId]) -> Option<Fact> {
        let reached = || inputs.iter().filter_map(|&input| Some((input, self.facts[input]?)));
        let earlier = self.facts[id].unwrap_or_default();
        let mut fact = Fact { pointer: None, ..earlier };
        reached().next()?;
        for (_, input) in reached() {
            fact.distance_from |= input.distance_from;
            fact.low_bits_of |= input.low_bits_of;
        }
        let pointers = || reached().filter_map(|(_, input)| input.pointer).chain(earlier.pointer);
        let Some(first) = pointers().next() else { return Some(fact) };
        let is_null = |input: ValueId| matches!(self.values[input].value, Value::Const(_) | Value::Undefined);
        let is_traced = pointers().all(|pointer| pointer.root.is_some() && pointer.window == first.window)
            && reached().all(|(input, fact)| fact.pointer.is_some() || is_null(input));
        let agrees =
            pointers().all(|pointer| pointer.root == first.root) && !reached().any(|(input, _)| is_null(input));
        if !agrees && pointers().any(|pointer| pointer.root.is_some_and(|root| fact.low_bits_of & bit(root) != 0)) {
            fact.low_bits_of |= bit(id);
        }
        let root = if agrees { first.root } else { Some(id) }.filter(|_| is_traced);
        let is_certain = self.is_converted[id] || pointers().any(|pointer| pointer.is_certain);
        Some(Fact { pointer: Some(Pointer { root, window: first.window, is_certain }), ..fact })
    }
}

/// Masks that keep an address near its buffer keep its root; tags and the like lose it.
fn bitwise(op: Op, a: Option<Pointer>, b: Option<Pointer>, mask: Option<i64>) -> Option<Pointer> {
    match (op, a, b, mask) {
        (_, None, None, _) | (Op::And, _, _, Some(0..=0xffff)) => None,
        (Op::And, _, _, Some(-0x10000..0)) | (Op::Or | Op::Xor, _, _, Some(0..=0xffff)) => a,
        (Op::Or | Op::Xor, Some(swizzled), None, None) | (Op::Or | Op::Xor, None, Some(swizzled), None)
            if swizzled.window == Window::Shared =>
        {
            Some(swizzled)
        }
        (Op::And | Op::Or | Op::Xor | Op::Min(_) | Op::Max(_) | Op::Add | Op::Sub, ..) => Some(UNTRACED),
        _ => None,
    }
}
