//! Each value as a constant plus multiples of other values, exact modulo its width.

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use super::flow::{Flow, LoopId};
use super::value::{Op, Phi, Value, ValueId, Values, sign_extend};

/// A longer sum stands for itself, which keeps the analysis linear.
const MAX_TERMS: usize = 12;

pub type Terms = SmallVec<[(ValueId, i64); 3]>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Affine {
    pub constant: i64,
    /// Sorted by value, with no zero coefficient.
    pub terms: Terms,
}

pub fn run(values: &Values) -> Vec<Affine> {
    let mut forms: Vec<Affine> = Vec::with_capacity(values.count());
    let zero = Affine { constant: 0, terms: Terms::new() };
    for id in 0..values.count() {
        let bits = values[id].bits;
        let form = match values[id].value {
            Value::Const(constant) => Some(Affine { constant, ..zero.clone() }),
            Value::Binary(Op::Add, a, b) => forms[a].plus(&forms[b], 1, bits),
            Value::Binary(Op::Sub, a, b) => forms[a].plus(&forms[b], -1, bits),
            Value::Binary(Op::Mul, a, b) => values.as_constant(b).and_then(|factor| zero.plus(&forms[a], factor, bits)),
            Value::Binary(Op::Xor, a, b) if values.as_constant(b) == Some(-1) => forms[b].plus(&forms[a], -1, bits),
            _ => None,
        };
        forms.push(form.unwrap_or_else(|| Affine { constant: 0, terms: smallvec![(id, 1)] }));
    }
    forms
}

impl Affine {
    fn plus(&self, other: &Self, factor: i64, bits: u8) -> Option<Self> {
        let scaled = |own: i64, other: i64| sign_extend(own.wrapping_add(other.wrapping_mul(factor)), bits);
        let mut terms = self.terms.clone();
        for &(value, coefficient) in &other.terms {
            match terms.binary_search_by_key(&value, |term| term.0) {
                Ok(found) => terms[found].1 = scaled(terms[found].1, coefficient),
                Err(place) => terms.insert(place, (value, scaled(0, coefficient))),
            }
        }
        terms.retain(|term| term.1 != 0);
        (terms.len() <= MAX_TERMS).then(|| Self { constant: scaled(self.constant, other.constant), terms })
    }
}

/// Whether a value that is used inside the loop is the same in all its iterations.
pub fn is_invariant(values: &Values, flow: &Flow, id: LoopId, value: ValueId) -> bool {
    !flow.loop_contains(id, flow.order[values[value].latest_rank])
}

/// For each phi that grows by the same amount in every iteration of its loop, that amount.
pub fn steps(values: &mut Values, flow: &Flow, forms: &[Affine]) -> Vec<Option<ValueId>> {
    let step_of = |values: &Values, phi: &Phi| {
        let id = flow.loop_headed_by(phi.block).filter(|_| values[phi.node].bits > 1)?;
        let sources = phi.inputs.iter().zip(&flow.blocks[phi.block].predecessors);
        let mut carried =
            sources.filter(|(_, (from, _))| flow.loop_contains(id, *from)).map(|(&input, _)| &forms[input]);
        let next = carried.next().filter(|&first| carried.all(|other| other == first))?;
        let step = next.plus(&forms[phi.node], -1, values[phi.node].bits)?;
        step.terms.iter().all(|&(term, _)| is_invariant(values, flow, id, term)).then_some(step)
    };
    let steps: Vec<_> = values.phis.iter().map(|phi| Some((step_of(values, phi)?, values[phi.node].bits))).collect();
    let mut build = |(step, bits): (Affine, u8)| {
        step.terms.into_iter().fold(values.constant(step.constant, bits), |sum, (term, coefficient)| {
            let scaled = values.with_constant(Op::Mul, term, coefficient);
            values.binary(Op::Add, scaled, sum)
        })
    };
    steps.into_iter().map(|step| step.map(&mut build)).collect()
}
