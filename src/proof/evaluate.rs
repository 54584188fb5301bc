//! Turns values into forms, and forms into the integers that they stand for.

use super::form::{Form, Interval, floor_div};
use super::{Binding, Name, Prover};
use crate::analysis::value::{Special, Value, ValueId};

/// Phis that stand for other values can chain without limit, and a proof runs on the program's stack.
pub(super) const MAX_NESTING: u32 = 64;
/// Shared, local and parameter addresses are offsets below this, and their windows are aligned to it.
const WINDOW: i128 = 1 << 24;
const ADDRESS_SPACE: i128 = 1 << 57;

impl Prover<'_> {
    /// Creates the unknowns that every thread has. Threads come last, so that their facts bound them first.
    pub(super) fn declare_indices(&mut self) -> Option<()> {
        self.launch =
            self.inputs.progression.map(|(_, count)| self.work.solver.atom(Interval::new(0, count.into()), 0));
        for position in [2, 1, 0, 5, 4, 3] {
            let last = self.input(position)?.offset(-1);
            let Interval { low, high } = self.work.solver.interval(&last);
            Interval::of_type(31, false).contains(Interval::new(low, high)).then_some(())?;
            if high > 0 {
                self.indices[position] = Form::atom(self.work.solver.atom(Interval::new(0, high), 0));
                self.work.solver.assume(last.minus(&self.indices[position])?);
            }
        }
        Some(())
    }

    pub(super) fn input(&self, position: usize) -> Option<Form> {
        let first = Form::from(i128::from(self.inputs.values[position]));
        match self.launch.zip(self.inputs.progression) {
            Some((launch, (steps, _))) => first.combine(1, &Form::atom(launch), steps[position]),
            None => Some(first),
        }
    }

    /// A form that equals the value modulo its width, in the current scope.
    pub(super) fn form(&mut self, id: ValueId) -> Form {
        let node = &self.summary.facts.ssa.values[id];
        match &self.work.memo[id] {
            _ if let Value::Const(value) = node.value => return Form::from(i128::from(value)),
            Some((scope, form)) if self.work.solver.holds(*scope) => return form.clone(),
            _ => {}
        }
        self.nesting += 1;
        let known = if self.nesting < MAX_NESTING && self.work.solver.spend(1) { self.compute(id) } else { None };
        self.nesting -= 1;
        let form = known.map_or_else(
            || self.named(Name::Value(id), Interval::of_type(node.bits, true)),
            |form| form.wrapped(node.bits),
        );
        self.work.memo[id] = Some((self.work.solver.scope(), form.clone()));
        form
    }

    fn compute(&mut self, id: ValueId) -> Option<Form> {
        let node = self.summary.facts.ssa.values[id];
        match node.value {
            Value::Phi(phi) => match &self.work.phis[phi] {
                Binding::Unknown => None,
                Binding::Form(form) => Some(form.clone()),
                &Binding::Same(value) => Some(self.form(value)),
            },
            _ if node.bits == 1 => self.truth(id).map(|truth| Form::from(-i128::from(truth))),
            Value::Special(Special::Block(axis)) => Some(self.indices[axis].clone()),
            Value::Special(Special::Thread(axis)) => Some(self.indices[3 + axis].clone()),
            Value::Special(Special::GridSize(axis)) => self.input(axis),
            Value::Special(Special::BlockSize(axis)) => self.input(3 + axis),
            Value::Special(Special::DynamicSharedSize) => self.input(6),
            Value::Special(Special::Lane) => Some(self.named(Name::Lane, Interval::new(0, 31))),
            Value::Parameter { .. } => self.input(*self.summary.input_of.get(&id)?),
            Value::Symbol(symbol) => {
                let extent = self.summary.symbols[symbol]?;
                let (align, limit) =
                    (i128::from(extent.align), if extent.is_windowed { WINDOW } else { ADDRESS_SPACE });
                self.named(Name::Symbol(symbol), Interval::new(0, limit / align)).times(align)
            }
            Value::Object { address, .. } | Value::Truncate(address) => Some(self.form(address)),
            Value::Extend { signed, value } => Some(self.integer(value, signed)),
            Value::Convert { space, to_generic, address } => {
                let window = self.named(Name::Window(space), Interval::new(0, ADDRESS_SPACE / WINDOW));
                self.form(address).combine(1, &window, if to_generic { WINDOW } else { -WINDOW } as i64)
            }
            Value::Remap { address, .. } => {
                let distance = self.unknown(Interval::new(-255, 255), 0)?;
                self.form(address).combine(1, &distance, WINDOW as i64)
            }
            Value::Binary(op, a, b) => self.binary(op, a, b, node.bits),
            Value::Select { condition, yes, no } => self.select(id, condition, yes, no),
            Value::Const(_) | Value::Undefined | Value::Opaque { .. } | Value::Compare(..) => None,
        }
    }

    pub(super) fn named(&mut self, name: Name, range: Interval) -> Form {
        let solver = &mut self.work.solver;
        let home = if let Name::Wrapped(form, ..) = &name { solver.home(form) } else { 0 };
        Form::atom(*self.work.named.entry(name).or_insert_with(|| solver.atom(range, home)))
    }

    /// Some multiple of `2^zeros` in `range`, which may rest on the current scope.
    pub(super) fn unknown(&mut self, range: Interval, zeros: u32) -> Option<Form> {
        let zeros = zeros.min(32);
        let range = Interval::new(-(-range.low >> zeros), range.high >> zeros);
        let atom = match range.point() {
            _ if range.low > range.high || !Interval::of_type(66, true).contains(range) => return None,
            Some(only) => Form::from(only),
            None => Form::atom(self.work.solver.atom(range, self.work.solver.scope())),
        };
        atom.times(1 << zeros)
    }

    /// The value as a signed or unsigned integer.
    pub(super) fn integer(&mut self, id: ValueId, signed: bool) -> Form {
        let form = self.form(id);
        self.interpret(form, self.summary.facts.ssa.values[id].bits, signed)
    }

    /// The integer of the given type that equals `form` modulo `2^bits`.
    pub(super) fn interpret(&mut self, form: Form, bits: u8, signed: bool) -> Form {
        let (range, spans) = (Interval::of_type(bits, signed), self.work.solver.interval(&form));
        let [first, last] = [spans.low, spans.high].map(|end| (end - range.low) >> bits);
        let unwrapped = form.offset(-(0.clamp(first, last.max(first)) << bits));
        if first == last || self.work.solver.within(&unwrapped, range) {
            return unwrapped;
        }
        // Compilers also compare a value that is always negative as an unsigned one.
        if (first, last) == (-1, 0) && self.work.solver.at_most(&unwrapped, range.low - 1) {
            return unwrapped.offset(1 << bits);
        }
        let zeros = unwrapped.trailing_zeros().min(u32::from(bits) - 1).min(32);
        let steps = Interval::new(range.low >> zeros, range.high >> zeros);
        let mut wrapped = self.named(Name::Wrapped(unwrapped, bits, signed), steps);
        wrapped.terms[0].1 = 1 << zeros;
        wrapped
    }

    /// `floor(form / divisor)`, for a positive divisor.
    pub(super) fn quotient(&mut self, form: &Form, divisor: i128) -> Option<Form> {
        let divisor = i64::try_from(divisor).ok()?;
        let (whole, rest) = form.split(divisor);
        let Interval { low, high } = self.work.solver.interval(&rest);
        if floor_div(low, divisor) == floor_div(high, divisor) {
            return Some(whole.offset(floor_div(low, divisor)));
        }
        if let Some(simpler) = self.simpler_quotient(&rest, divisor) {
            return simpler.plus(&whole);
        }
        let atom = self.quotient_atom(rest, divisor)?;
        let quotient = atom.plus(&whole)?;
        // The definition alone would let it fall to just above -1.
        if self.work.solver.interval(&quotient).low < 0 && self.work.solver.at_least(form, 0) {
            self.work.solver.define_here(atom.terms[0].0, quotient.clone());
        }
        Some(quotient)
    }

    /// Finds the plain division in what compilers emit for a constant divisor: a multiplication and shifts.
    fn simpler_quotient(&mut self, form: &Form, divisor: i64) -> Option<Form> {
        // floor((a + floor(b / c)) / d) is floor((c a + b) / (c d)).
        if let Some((&(latest, 1), earlier)) = form.terms.split_last()
            && let Some((inner, inner_divisor)) =
                self.work.quotients.get(&latest).filter(|(_, divisor)| *divisor >= 1 << 16)
        {
            let outer = Form { constant: form.constant, terms: earlier.into() };
            let (flat, divisor) = (outer.combine(*inner_divisor, inner, 1)?, inner_divisor.checked_mul(divisor)?);
            return self.quotient(&flat, divisor.into());
        }
        // With m d = divisor + e, (m x + c) / divisor exceeds (x + floor(c / m)) / d by less than 1 / d wherever the
        // excess below lies in 0..divisor, so both have the same floor.
        let factor = Some(form.stride()).filter(|&factor| factor > 1)?;
        let ((reduced, left_over), small) = (form.split(factor), -floor_div(-i128::from(divisor), factor));
        let Interval { low, high } = self.work.solver.interval(&reduced);
        let excess = |x: i128| {
            x.checked_mul(small * i128::from(factor) - i128::from(divisor))?.checked_add(left_over.constant * small)
        };
        (excess(low)? >= 0 && excess(high)? < divisor.into()).then(|| self.quotient(&reduced, small))?
    }

    fn quotient_atom(&mut self, form: Form, divisor: i64) -> Option<Form> {
        let name = Name::Quotient(form.clone(), divisor);
        if let Some(&atom) = self.work.named.get(&name) {
            return Some(Form::atom(atom));
        }
        let solver = &mut self.work.solver;
        let Interval { low, high } = solver.natural_range(&form);
        let range = Interval::new(floor_div(low, divisor), floor_div(high, divisor));
        let atom = Interval::of_type(66, true).contains(range).then(|| solver.atom(range, solver.home(&form)))?;
        if let Some(remainder) = form.combine(1, &Form::atom(atom), -divisor) {
            solver.define(atom, [remainder.negated().offset(i128::from(divisor) - 1), remainder]);
        }
        self.work.named.insert(name, atom);
        self.work.quotients.insert(atom, (form, divisor));
        Some(Form::atom(atom))
    }
}
