//! Turns the conditions of branches and guards into facts.

use super::evaluate::MAX_NESTING;
use super::form::{Form, Interval};
use super::{Binding, Prover};
use crate::analysis::value::{Op, Relation, Value, ValueId};

impl Prover<'_> {
    /// Narrows the scope to where the predicate has the given truth; false if no thread gets there.
    pub(super) fn assume(&mut self, predicate: ValueId, truth: bool) -> bool {
        self.nesting += 1;
        let is_possible =
            self.nesting >= MAX_NESTING || !self.work.solver.spend(1) || self.assume_parts(predicate, truth);
        self.nesting -= 1;
        is_possible
    }

    fn assume_parts(&mut self, predicate: ValueId, truth: bool) -> bool {
        let values = &self.summary.facts.ssa.values;
        let (predicate, truth) = values.without_not(predicate, truth);
        match (values[predicate].value, truth) {
            (Value::Binary(Op::And, a, b), true) | (Value::Binary(Op::Or, a, b), false) => {
                self.assume(a, truth) && self.assume(b, truth)
            }
            // One of the two decides it, so if the first does not, the second must.
            (Value::Binary(Op::And | Op::Or, a, b), _) => match (self.decided(a), self.decided(b)) {
                (Some(first), _) if first != truth => self.assume(b, truth),
                (_, Some(second)) if second != truth => self.assume(a, truth),
                _ => true,
            },
            (Value::Compare(relation, a, b), _) => {
                let (relation, a, b) = relation.oriented(truth, a, b);
                self.assume_comparison(relation, a, b).unwrap_or(true)
            }
            (Value::Phi(phi), _) if let Binding::Same(value) = self.work.phis[phi] => self.assume(value, truth),
            _ => self.decided(predicate) != Some(!truth),
        }
    }

    /// The predicate's truth, if it is the same for all threads in the current scope.
    pub(super) fn decided(&mut self, predicate: ValueId) -> Option<bool> {
        self.form(predicate).as_constant().map(|value| value != 0)
    }

    /// Works out [`Self::decided`], which remembers it.
    pub(super) fn truth(&mut self, predicate: ValueId) -> Option<bool> {
        match self.summary.facts.ssa.values[predicate].value {
            Value::Binary(op, a, b) => match (op, self.decided(a), self.decided(b)) {
                (Op::Xor, Some(a), Some(b)) => Some(a != b),
                (Op::And, Some(false), _) | (Op::And, _, Some(false)) | (Op::Or, Some(false), Some(false)) => {
                    Some(false)
                }
                (Op::Or, Some(true), _) | (Op::Or, _, Some(true)) | (Op::And, Some(true), Some(true)) => Some(true),
                _ => None,
            },
            Value::Compare(relation @ (Relation::Equal | Relation::NotEqual), a, b) => {
                let (difference, limit) = self.difference(a, b)?;
                let Interval { low, high } = self.work.solver.interval(&difference);
                let is_apart = (low > 0 && high <= limit) || (high < 0 && low >= -limit);
                (is_apart || (low, high) == (0, 0)).then_some(is_apart == (relation == Relation::NotEqual))
            }
            Value::Compare(relation, a, b) => {
                let room = self.room(relation, a, b)?;
                let Interval { low, high } = self.work.solver.interval(&room);
                (low >= 0 || high < 0).then_some(low >= 0)
            }
            _ => None,
        }
    }

    /// `b - a` modulo their width, and the largest distance that cannot be mistaken for none.
    fn difference(&mut self, a: ValueId, b: ValueId) -> Option<(Form, i128)> {
        let bits = self.summary.facts.ssa.values[a].bits;
        Some((self.form(b).minus(&self.form(a))?.wrapped(bits), (1 << bits) - 1))
    }

    /// A form that is non-negative exactly when the ordering holds.
    fn room(&mut self, relation: Relation, a: ValueId, b: ValueId) -> Option<Form> {
        let (Relation::Less(signed) | Relation::AtMost(signed)) = relation else { return None };
        let room = self.integer(b, signed).minus(&self.integer(a, signed))?;
        Some(room.offset(-i128::from(relation == Relation::Less(signed))))
    }

    fn assume_comparison(&mut self, relation: Relation, a: ValueId, b: ValueId) -> Option<bool> {
        let values = &self.summary.facts.ssa.values;
        let bits = values[a].bits;
        match relation {
            Relation::Equal | Relation::NotEqual => {
                if let (Value::Select { condition, yes, no }, Some(wanted)) = (values[a].value, values.as_constant(b))
                    && let (Some(yes), Some(no)) = (values.as_constant(yes), values.as_constant(no))
                    && (wanted == yes || wanted == no)
                {
                    return Some(self.assume(condition, (wanted == yes) == (relation == Relation::Equal)));
                }
                let (difference, limit) = self.difference(a, b)?;
                let solver = &mut self.work.solver;
                return match relation {
                    Relation::Equal => {
                        solver.within(&difference, Interval::new(-limit, limit)).then(|| solver.assume_zero(difference))
                    }
                    _ if solver.at_least(&difference, 0) => Some(solver.assume(difference.offset(-1))),
                    _ => solver.at_most(&difference, 0).then(|| solver.assume(difference.negated().offset(-1))),
                };
            }
            // Compilers test `x >= 0 && y >= 0` as `(x | y) >= 0`.
            Relation::Less(true) | Relation::AtMost(true)
                if values.as_constant(a) == Some(-i64::from(relation == Relation::Less(true)))
                    && let Value::Binary(Op::Or, x, y) = values[b].value =>
            {
                return Some([x, y].into_iter().all(|part| self.assume_comparison(relation, a, part).unwrap_or(true)));
            }
            // And `0 <= x && x < n` as one unsigned test: a negative `x` would read as more than any such `n`.
            Relation::Less(false) | Relation::AtMost(false) => {
                let (small, limit) = (self.form(a), self.integer(b, false));
                let solver = &mut self.work.solver;
                let unmistakable = Interval::new(solver.interval(&limit).high + 1 - (1 << bits), (1 << bits) - 1);
                if unmistakable.contains(solver.interval(&small)) && !solver.assume(small) {
                    return Some(false);
                }
            }
            _ => {}
        }
        self.room(relation, a, b).map(|room| self.work.solver.assume(room))
    }
}
