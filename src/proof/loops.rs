//! Loops: guess what holds at the header, visit the body under that, and keep only what the back edges confirm.
//!
//! A pass under a wrong guess can leave too few sites unproved, never too many; the pass whose guesses are all
//! confirmed covers every iteration.

use smallvec::SmallVec;

use super::form::{Atom, Form, Interval};
use super::merge::{Lattice, Paths};
use super::solver::Scope;
use super::walk::Ways;
use super::{Binding, Prover};
use crate::analysis::affine::is_invariant;
use crate::analysis::flow::LoopId;
use crate::analysis::value::{Relation, Value, ValueId};

/// No loop gets this far before the hardware wears out.
pub(super) const MAX_ITERATIONS: i128 = 1 << 62;
/// A value that halves or doubles runs out within this many iterations.
const MAX_ENUMERATED: i128 = 66;
/// Enough for the stage index of a deep pipeline to settle.
const MAX_WIDENINGS: u32 = 8;
const MAX_LOOP_NESTING: u32 = 32;

/// How a header phi is described.
enum Carried {
    /// Its first value, and what each iteration adds.
    Counter(Form, Form),
    /// It stays among these values.
    Confined(Lattice),
    Unknown,
}

struct Pass {
    id: LoopId,
    entry: Scope,
    carried: SmallVec<[(usize, Carried); 4]>,
}

impl Prover<'_> {
    pub(super) fn visit_loop(&mut self, id: LoopId) -> Option<()> {
        let flow = &self.summary.facts.flow;
        let (blocks, header) = (&flow.loops[id].blocks, flow.loops[id].blocks[0]);
        let ways = self.ways_into(header, |from| !flow.loop_contains(id, from));
        if !self.join(&ways) {
            blocks.iter().for_each(|&block| self.work.exits[block] = [None; 2]);
            return Some(());
        }
        (self.nesting < MAX_LOOP_NESTING).then_some(())?;
        self.nesting += 1;
        let entry = self.work.solver.scope();
        let carried = self.summary.blocks[header].phis.iter().map(|&phi| (phi, self.first_guess(phi, &ways))).collect();
        let pass = Pass { id, entry, carried };
        let was_checking = self.is_checking;
        self.is_checking = was_checking && !self.enumerate(&pass)?;
        self.induct(pass)?;
        self.is_checking = was_checking;
        self.nesting -= 1;
        Some(())
    }

    fn first_guess(&mut self, phi: usize, ways: &Ways) -> Carried {
        let first = match self.incoming(phi, ways) {
            Binding::Same(value) => self.form(value),
            Binding::Form(form) => form,
            Binding::Unknown => return Carried::Unknown,
        };
        let first = self.work.solver.simplified(first, MAX_ITERATIONS - 1);
        match self.summary.facts.steps[phi].map(|step| self.form(step)) {
            Some(step) if step.terms.is_empty() => Carried::Counter(first, step),
            Some(_) => Carried::Unknown,
            None => {
                let paths = Paths::from_iter([(self.work.solver.scope(), first)]);
                self.lattice(&paths, &Form::default()).map_or(Carried::Unknown, Carried::Confined)
            }
        }
    }

    /// Starts a pass for the given iteration.
    fn bind(&mut self, pass: &Pass, iteration: &Form, confined: impl Fn(usize, Lattice) -> Option<Lattice>) {
        self.work.solver.enter(pass.entry);
        self.work.solver.branch();
        for (phi, carried) in &pass.carried {
            let form = match carried {
                Carried::Counter(first, step) => first.combine(1, iteration, step.constant as i64),
                Carried::Confined(guess) => confined(*phi, *guess).and_then(|lattice| self.unknown_on(lattice)),
                Carried::Unknown => None,
            };
            self.work.phis[*phi] = form.map_or(Binding::Unknown, Binding::Form);
        }
    }

    /// Visits the body once, and returns the ways back to the header.
    fn visit_body(&mut self, id: LoopId) -> Option<Ways> {
        let flow = &self.summary.facts.flow;
        let blocks = &flow.loops[id].blocks;
        self.work.solver.spend(1).then_some(())?;
        self.visit(blocks[0]);
        self.visit_rest(blocks, Some(id))?;
        Some(self.ways_into(blocks[0], |from| flow.loop_contains(id, from)))
    }

    /// What a phi can hold in the next iteration.
    fn next_values(&mut self, phi: usize, back: &Ways) -> Option<Lattice> {
        let inputs = &self.summary.facts.ssa.values.phis[phi].inputs;
        let paths = self.along(back.iter().map(|&(position, scope)| (scope, inputs[position])));
        self.lattice(&paths, &Form::default())
    }

    /// Checks a loop such as a tree reduction one iteration at a time, with exact strides. True if that covered it.
    fn enumerate(&mut self, pass: &Pass) -> Option<bool> {
        let recurrences = &self.summary.loops[pass.id].recurrences;
        let exact = |(phi, carried): &(usize, Carried)| match carried {
            Carried::Confined(first) if recurrences.contains(phi) => first.range.point().map(|_| (*phi, *first)),
            _ => None,
        };
        let mut known: SmallVec<[_; 2]> = pass.carried.iter().filter_map(exact).collect();
        if known.is_empty() || !self.is_checking {
            return Some(false);
        }
        for iteration in 0..MAX_ENUMERATED {
            self.bind(pass, &Form::from(iteration), |phi, _| {
                known.iter().find(|each| each.0 == phi).map(|each| each.1)
            });
            let back = self.visit_body(pass.id)?;
            if back.is_empty() {
                return Some(true);
            }
            for (phi, value) in &mut known {
                match self.next_values(*phi, &back).filter(|next| next.range.point().is_some()) {
                    Some(next) => *value = next,
                    None => return Some(false),
                }
            }
        }
        Some(false)
    }

    /// Checks all iterations at once, by induction over an unknown iteration number.
    fn induct(&mut self, mut pass: Pass) -> Option<()> {
        self.work.solver.enter(pass.entry);
        let tests = &self.summary.loops[pass.id].continues_if;
        let mut limits: SmallVec<[_; 2]> =
            tests.iter().filter_map(|&(relation, a, b)| self.guess_limit(&pass, relation, a, b)).collect();
        for round in 0.. {
            let iteration = self.work.solver.atom(Interval::new(0, MAX_ITERATIONS), 0);
            self.bind(&pass, &Form::atom(iteration), |_, guess| Some(guess));
            for left in limits.iter().filter_map(|limit| room_left(limit, iteration)) {
                self.work.solver.assume(left);
            }
            let back = self.visit_body(pass.id)?;
            let guessed = limits.len();
            limits.retain(|limit| {
                back.iter().all(|&(_, scope)| {
                    self.work.solver.enter(scope);
                    room_left(limit, iteration).is_some_and(|left| self.work.solver.at_least(&left, limit.1.into()))
                })
            });
            let mut is_confirmed = limits.len() == guessed;
            for (phi, carried) in pass.carried.iter_mut().filter(|_| !back.is_empty()) {
                let Carried::Confined(guess) = *carried else { continue };
                let wider = self.next_values(*phi, &back).map(|next| guess.hull(next));
                if wider != Some(guess) {
                    let is_settling = |wider: &Lattice| {
                        round < 1 || (round < MAX_WIDENINGS && wider.range.high - wider.range.low <= wider.stride * 16)
                    };
                    *carried = wider.filter(is_settling).map_or(Carried::Unknown, Carried::Confined);
                    is_confirmed = false;
                }
            }
            if is_confirmed {
                break;
            }
        }
        Some(())
    }

    /// From a test that keeps the loop going: `(room, pace)` with `room - pace * iteration >= 0` at the header.
    /// `room >= 0` is shown here, and the back edges must show the rest.
    fn guess_limit(&mut self, pass: &Pass, relation: Relation, a: ValueId, b: ValueId) -> Option<(Form, i64)> {
        let bits = self.summary.facts.ssa.values[a].bits;
        let ((a, a_pace), (b, b_pace)) = (self.trend(pass, a)?, self.trend(pass, b)?);
        let pace = a_pace.checked_sub(b_pace)?;
        let (room, pace) = match relation {
            Relation::NotEqual if pace != 0 => {
                let distance = b.minus(&a)?.times(pace.signum().into())?.wrapped(bits);
                (self.interpret(distance, bits, false), pace.checked_abs()?)
            }
            Relation::Less(signed) | Relation::AtMost(signed) if pace > 0 => {
                // The test passed one iteration ago; that is also where a loop's entry guard tests.
                let [a, b] = [(a, a_pace), (b, b_pace)].map(|(first, pace)| (first.offset(-i128::from(pace)), pace));
                let [a, b] = [a, b].map(|(before, pace)| {
                    match self.work.solver.within(&before, Interval::of_type(bits, signed)) {
                        true => before,
                        false => self.interpret(before.offset(pace.into()), bits, signed).offset(-i128::from(pace)),
                    }
                });
                (b.minus(&a)?.offset(-i128::from(relation == Relation::Less(signed))), pace)
            }
            _ => return None,
        };
        let shortfall = if self.work.solver.at_least(&room, 0) { 0 } else { -self.work.solver.range(&room).low };
        Some((room.offset(shortfall.max(0)), pace))
    }

    /// A value in the first iteration, and what each iteration seems to add to it.
    fn trend(&mut self, pass: &Pass, id: ValueId) -> Option<(Form, i64)> {
        let facts = &self.summary.facts;
        let (values, affine) = (&facts.ssa.values, facts.forms.get(id)?);
        let (mut first, mut pace) = (Form::from(i128::from(affine.constant)), 0i64);
        for &(term, factor) in &affine.terms {
            let (term_first, term_pace) = match values[term].value {
                _ if is_invariant(values, &facts.flow, pass.id, term) => (self.form(term), 0),
                Value::Phi(phi)
                    if let (_, Carried::Counter(first, step)) = pass.carried.iter().find(|each| each.0 == phi)? =>
                {
                    (first.clone(), step.constant as i64)
                }
                Value::Truncate(wide) => self.trend(pass, wide)?,
                Value::Extend { signed, value } => {
                    let (narrow, pace) = self.trend(pass, value)?;
                    (self.interpret(narrow, values[value].bits, signed), pace)
                }
                _ => return None,
            };
            first = first.combine(1, &term_first, factor)?;
            pace = pace.checked_add(term_pace.checked_mul(factor)?)?;
        }
        Some((first, pace))
    }
}

fn room_left((room, pace): &(Form, i64), iteration: Atom) -> Option<Form> {
    room.combine(1, &Form::atom(iteration), -pace)
}
