//! Bounds linear forms under a tree of assumptions.
//!
//! Every answer is a true bound: the search only adds non-negative multiples of facts, and rounds where the
//! unknowns being integers allows. It may miss the best one.

use std::ops::Range;

use num_integer::Integer;
use smallvec::SmallVec;

use super::form::{Atom, Form, Interval, floor_div};

/// A set of assumptions: one fact, and all of its parent's. A child is numbered after its parent.
pub type Scope = usize;

const MAX_CHAIN: u32 = 6;
const STEPS_PER_QUERY: u32 = 400;
/// About ten milliseconds, after which only plain intervals are used.
const STEPS_PER_PROOF: u32 = 200_000;

struct AtomInfo {
    /// What holds by the atom's meaning alone.
    natural: Interval,
    /// Where its meaning was derived; only there is its range known to be attainable.
    scope: Scope,
    /// Forms, in `Solver::relations`, that are non-negative by its meaning.
    definition: Range<usize>,
    /// A further form that is non-negative, but only in that scope.
    local: Option<(Scope, usize)>,
    /// Where the definition was added to the facts.
    exported: Option<Scope>,
}

struct Fact {
    parent: Scope,
    depth: usize,
    /// A form, in `Solver::relations`, that is non-negative.
    relation: Option<usize>,
    /// The form that was assumed, even if a range says all of it.
    assumed: Option<usize>,
    narrows: Option<(Atom, Interval)>,
    /// This atom equals this form, in `Solver::relations`.
    pins: Option<(Atom, usize)>,
}

#[derive(Default)]
pub struct Solver {
    atoms: Vec<AtomInfo>,
    relations: Vec<Form>,
    facts: Vec<Fact>,
    /// The current scope and its ancestors, outermost first, each with the range that it narrowed.
    path: Vec<(Scope, Option<Interval>)>,
    /// In the current scope.
    ranges: Vec<Interval>,
    active: Vec<usize>,
    spent: u32,
}

struct Search {
    used: SmallVec<[usize; MAX_CHAIN as usize]>,
    steps_left: u32,
    was_cut_short: bool,
    /// Any bound short of the goal is useless.
    needs_goal: bool,
}

impl Solver {
    /// Forgets everything, and keeps the memory.
    pub fn reset(&mut self) {
        self.atoms.clear();
        self.relations.clear();
        self.facts.clear();
        self.path.clear();
        self.ranges.clear();
        self.active.clear();
        self.spent = 0;
        self.facts.push(Fact { parent: 0, depth: 0, relation: None, assumed: None, narrows: None, pins: None });
        self.path.push((0, None));
    }

    /// Counts work against the proof's budget; false once that is gone.
    pub fn spend(&mut self, steps: u32) -> bool {
        self.spent = self.spent.saturating_add(steps);
        self.spent < STEPS_PER_PROOF
    }

    pub fn scope(&self) -> Scope {
        self.path[self.path.len() - 1].0
    }

    pub fn holds(&self, scope: Scope) -> bool {
        self.path.get(self.facts[scope].depth).is_some_and(|step| step.0 == scope)
    }

    pub fn common_scope(&self, mut a: Scope, mut b: Scope) -> Scope {
        while a != b {
            if a > b { a = self.facts[a].parent } else { b = self.facts[b].parent }
        }
        a
    }

    pub fn enter(&mut self, scope: Scope) {
        let mut descent = SmallVec::<[Scope; 16]>::new();
        let mut ancestor = scope;
        while !self.holds(ancestor) {
            descent.push(ancestor);
            ancestor = self.facts[ancestor].parent;
        }
        while let Some((left, wider)) = self.path.pop_if(|step| step.0 != ancestor) {
            let fact = &self.facts[left];
            self.active.truncate(self.active.len() - usize::from(fact.relation.is_some()));
            if let Some(((atom, _), wider)) = fact.narrows.zip(wider) {
                self.ranges[atom as usize] = wider;
            }
        }
        descent.into_iter().rev().for_each(|scope| self.descend(scope));
    }

    fn descend(&mut self, scope: Scope) {
        let fact = &self.facts[scope];
        self.active.extend(fact.relation);
        let wider = fact.narrows.map(|(atom, range)| std::mem::replace(&mut self.ranges[atom as usize], range));
        self.path.push((scope, wider));
    }

    fn push(&mut self, relation: Option<usize>, narrows: Option<(Atom, Interval)>, pins: Option<(Atom, usize)>) {
        self.facts.push(Fact { parent: self.scope(), depth: self.path.len(), relation, assumed: None, narrows, pins });
        self.descend(self.facts.len() - 1);
    }

    /// Starts a scope that assumes nothing more, so that what is remembered in it can be left behind.
    pub fn branch(&mut self) {
        self.push(None, None, None);
    }

    fn store(&mut self, form: Form) -> usize {
        self.relations.push(form);
        self.relations.len() - 1
    }

    /// A new unknown. `range` must be that of a 64-bit type or narrower.
    pub fn atom(&mut self, range: Interval, scope: Scope) -> Atom {
        self.atoms.push(AtomInfo { natural: range, scope, definition: 0..0, local: None, exported: None });
        self.ranges.push(range);
        self.atoms.len() as Atom - 1
    }

    /// Records forms that are non-negative wherever `atom` means anything.
    pub fn define(&mut self, atom: Atom, forms: impl IntoIterator<Item = Form>) {
        let start = self.relations.len();
        self.relations.extend(forms);
        self.atoms[atom as usize].definition = start..self.relations.len();
    }

    /// The innermost scope that one of the form's atoms depends on.
    pub fn home(&self, form: &Form) -> Scope {
        form.terms.iter().map(|term| self.atoms[term.0 as usize].scope).max().unwrap_or(0)
    }

    pub fn interval(&self, form: &Form) -> Interval {
        Self::span(form, |atom| self.ranges[atom])
    }

    /// The range under no assumption.
    pub fn natural_range(&mut self, form: &Form) -> Interval {
        if form.terms.iter().all(|term| self.atoms[term.0 as usize].definition.is_empty()) {
            return Self::span(form, |atom| self.atoms[atom].natural);
        }
        let scope = self.scope();
        self.enter(0);
        let range = self.range(form);
        self.enter(scope);
        range
    }

    fn span(form: &Form, range: impl Fn(usize) -> Interval) -> Interval {
        form.terms.iter().fold(Interval::new(form.constant, form.constant), |sum, &(atom, factor)| {
            let Interval { low, high } = range(atom as usize);
            let (low, high) = if factor > 0 { (low, high) } else { (high, low) };
            Interval::new(sum.low + low * i128::from(factor), sum.high + high * i128::from(factor))
        })
    }

    /// The interval, improved by a short search.
    pub fn range(&mut self, form: &Form) -> Interval {
        if form.terms.is_empty() {
            return self.interval(form);
        }
        Interval::new(-self.upper(&form.negated(), None), self.upper(form, None))
    }

    pub fn at_most(&mut self, form: &Form, limit: i128) -> bool {
        self.upper(form, Some(limit)) <= limit
            || self.with_guards_applied(form).is_some_and(|larger| self.upper(&larger, Some(limit)) <= limit)
    }

    /// A form that is at least as large, with whole multiples of the assumed facts added to cancel their earliest atoms.
    ///
    /// A tile's row and column each have a guard and a block index of their own, but share the atoms made from the
    /// thread's index. The search starts from those, and runs out of steps before it finds the right multiples.
    fn with_guards_applied(&self, form: &Form) -> Option<Form> {
        let guards = self.path.iter().rev().filter_map(|&(scope, _)| self.facts[scope].assumed);
        let mut larger = None;
        for guard in guards.map(|guard| &self.relations[guard]).filter(|guard| guard.terms.len() > 1) {
            let (current, (atom, factor)) = (larger.as_ref().unwrap_or(form), guard.terms[0]);
            let wanted = current.coefficient(atom).checked_neg()?;
            if wanted.checked_rem(factor)? == 0 && wanted / factor > 0 {
                larger = Some(current.combine(1, guard, wanted / factor)?);
            }
        }
        larger
    }

    pub fn at_least(&mut self, form: &Form, limit: i128) -> bool {
        self.interval(form).low >= limit || self.at_most(&form.negated(), -limit)
    }

    pub fn within(&mut self, form: &Form, range: Interval) -> bool {
        self.at_least(form, range.low) && self.at_most(form, range.high)
    }

    /// Assumes `form >= 0`; false if that cannot be.
    pub fn assume(&mut self, form: Form) -> bool {
        let Interval { low, high } = self.interval(&form);
        if high < 0 || low >= 0 {
            return high >= 0;
        }
        let form = form.split(form.stride()).0;
        let &(latest, factor) = form.terms.last().expect("a constant was decided above");
        self.export_definitions(&form);
        // Counting in steps of a factor can round what the other terms leave: the latest atom's after a loop's remainder
        // is peeled, and the earliest's at a tile's edge.
        let earliest = Some(form.terms[0].1.abs()).filter(|&earliest| earliest > factor.abs());
        let rounded = [Some(factor.abs()), earliest].map(|step| self.in_steps(&form, step?));
        let mut range = self.ranges[latest as usize];
        let slack = floor_div(self.interval(&form).high, factor.abs());
        if factor > 0 {
            range.low = range.low.max(range.high - slack)
        } else {
            range.high = range.high.min(range.low + slack)
        }
        if range.low > range.high {
            return false;
        }
        let (is_relation, stored) = (form.terms.len() > 1, self.store(form));
        self.push(is_relation.then_some(stored), Some((latest, range)), None);
        self.facts.last_mut().into_iter().for_each(|fact| fact.assumed = Some(stored));
        rounded.into_iter().flatten().all(|rounded| self.assume(rounded))
    }

    /// A form that is non-negative wherever `form` is, without the derived terms that are smaller than `step`.
    fn in_steps(&mut self, form: &Form, step: i64) -> Option<Form> {
        let (steps, rest) = form.split(step);
        let is_derived = |term: &(Atom, i64)| !self.atoms[term.0 as usize].definition.is_empty();
        rest.terms.iter().any(is_derived).then(|| steps.offset(floor_div(self.upper(&rest, None), step)))
    }

    /// A fact about a derived atom is also one about what it derives from, which the search must be able to find.
    fn export_definitions(&mut self, form: &Form) {
        let mut pending: SmallVec<[Atom; 8]> = form.terms.iter().map(|term| term.0).collect();
        while let Some(atom) = pending.pop() {
            for relation in self.private_definition(atom) {
                self.push(Some(relation), None, None);
                self.atoms[atom as usize].exported = Some(self.scope());
                pending.extend(self.relations[relation].terms.iter().map(|term| term.0));
            }
        }
    }

    fn private_definition(&self, atom: Atom) -> impl Iterator<Item = usize> + use<> {
        let atom = &self.atoms[atom as usize];
        let local = atom.local.filter(|&(scope, _)| self.holds(scope)).map(|(_, relation)| relation);
        let is_private = !atom.exported.is_some_and(|scope| self.holds(scope));
        atom.definition.clone().chain(local).filter(move |_| is_private)
    }

    /// Records a form about `atom` that is non-negative in the current scope.
    pub fn define_here(&mut self, atom: Atom, form: Form) {
        self.atoms[atom as usize].local = Some((self.scope(), self.store(form)));
    }

    /// The facts that lead from `outer` to `inner`, outermost first.
    pub fn facts_between(&self, outer: Scope, inner: Scope) -> SmallVec<[Form; 2]> {
        let scopes = std::iter::successors(Some(inner), |&scope| Some(self.facts[scope].parent))
            .take_while(|&scope| scope > outer);
        let mut facts: SmallVec<[_; 2]> =
            scopes.filter_map(|scope| self.facts[scope].assumed).map(|form| self.relations[form].clone()).collect();
        facts.reverse();
        facts
    }

    /// Assumes `form == 0`; false if that cannot be.
    pub fn assume_zero(&mut self, form: Form) -> bool {
        if let Some(&(latest, factor)) = form.terms.last()
            && let (mut solved, rest) = form.split(factor.abs())
            && rest.as_constant() == Some(0)
        {
            solved.terms.pop();
            let solved = self.store(if factor > 0 { solved.negated() } else { solved });
            self.push(None, None, Some((latest, solved)));
        }
        self.assume(form.negated()) && self.assume(form)
    }

    /// The same value, with atoms that the current scope fixes replaced by what they equal. Those whose natural range
    /// is at most `kept` wide stay even if they are one number here, since they may vary on other paths.
    pub fn simplified(&self, mut form: Form, kept: i128) -> Form {
        for &(scope, _) in self.path.iter().rev() {
            if let Some((atom, equal)) = self.facts[scope].pins.filter(|&(atom, _)| form.coefficient(atom) != 0) {
                form = form.substitute(atom, &self.relations[equal]).unwrap_or(form);
            }
        }
        let mut fixed = 0;
        form.terms.retain(|&mut (atom, factor)| {
            let Interval { low, high } = self.atoms[atom as usize].natural;
            self.ranges[atom as usize]
                .point()
                .filter(|_| high - low > kept)
                .inspect(|value| fixed += value * i128::from(factor))
                .is_none()
        });
        form.offset(fixed)
    }

    /// An upper bound. The search deepens until it reaches `goal`; with none it stays shallow.
    fn upper(&mut self, form: &Form, goal: Option<i128>) -> i128 {
        let Interval { low, high: mut best } = self.interval(form);
        let needs_goal = goal.is_some();
        let (depths, goal) = goal.map_or((2..=2, low), |goal| (1..=MAX_CHAIN, goal));
        if best <= goal || goal < low || !self.spend(1) {
            return best;
        }
        let mut search = Search { used: SmallVec::new(), steps_left: STEPS_PER_QUERY, was_cut_short: true, needs_goal };
        for depth in depths {
            if best > goal && std::mem::take(&mut search.was_cut_short) {
                best = best.min(self.search(form.clone(), goal, depth, &mut search));
            }
        }
        self.spend(STEPS_PER_QUERY - search.steps_left);
        best
    }

    /// Removes the latest atom, by a fact that bounds it or else by its range, until none is left.
    fn search(&self, mut form: Form, goal: i128, depth: u32, search: &mut Search) -> i128 {
        let Interval { low, high: mut best } = self.interval(&form);
        if best <= goal || best == low || (search.needs_goal && low > goal) {
            return best;
        }
        if depth == 0 {
            search.was_cut_short = true;
            return best;
        }
        // The form only takes values a stride apart, so any bound can be rounded down to one of them.
        let (stride, residue) = (form.stride(), form.constant);
        let rounded = |bound: i128| floor_div(bound - residue, stride) * i128::from(stride) + residue;
        let goal = rounded(goal) + i128::from(stride) - 1;
        while let Some(&(atom, factor)) = form.terms.last() {
            for relation in self.active.iter().rev().copied().chain(self.private_definition(atom)) {
                let opposing = self.relations[relation].coefficient(atom);
                if opposing.signum() != -factor.signum() || search.steps_left == 0 || search.used.contains(&relation) {
                    continue;
                }
                search.steps_left -= 1;
                let common = factor.gcd(&opposing);
                let (own, other) = (opposing.abs() / common, factor.abs() / common);
                let scaled_goal = (goal + 1).checked_mul(own.into()).filter(|goal| goal.unsigned_abs() < 1 << 120);
                if let Some((sum, scaled_goal)) = form.combine(own, &self.relations[relation], other).zip(scaled_goal) {
                    search.used.push(relation);
                    best = best.min(floor_div(self.search(sum, scaled_goal - 1, depth - 1, search), own));
                    search.used.pop();
                    if best <= goal {
                        return rounded(best);
                    }
                }
            }
            let range = self.ranges[atom as usize];
            form.terms.pop();
            form.constant += i128::from(factor) * if factor > 0 { range.high } else { range.low };
            if search.needs_goal && self.interval(&form).low > goal {
                break;
            }
        }
        rounded(best)
    }
}
