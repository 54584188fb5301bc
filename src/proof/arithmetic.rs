//! Forms for the results of binary operations. `None` means that nothing is known.

use super::Prover;
use super::form::{Form, Interval};
use crate::analysis::value::{Op, ValueId, zero_extend};

/// More than any block's shared memory.
const MAX_SWIZZLED: u64 = 1 << 18;

impl Prover<'_> {
    pub(super) fn binary(&mut self, op: Op, a: ValueId, b: ValueId, bits: u8) -> Option<Form> {
        match op {
            Op::Add => self.form(a).plus(&self.form(b)),
            Op::Sub => self.form(a).minus(&self.form(b)),
            Op::Mul => {
                let (a, b) = (self.form(a), self.form(b));
                self.product(&a, &b)
            }
            Op::MulHigh(signed) => {
                let (a, b) = (self.integer(a, signed), self.integer(b, signed));
                match self.product(&a, &b).and_then(|product| self.quotient(&product, 1 << bits)) {
                    None => self
                        .product_range(&a, &b)
                        .and_then(|all| self.unknown(Interval::new(all.low >> bits, all.high >> bits), 0)),
                    exact => exact,
                }
            }
            Op::Div(signed) | Op::Rem(signed) => {
                let (a, b) = (self.integer(a, signed), self.integer(b, signed));
                self.divide(&a, &b, op == Op::Rem(signed))
            }
            Op::Min(signed) => {
                let (a, b) = (self.integer(a, signed), self.integer(b, signed));
                self.minimum(a, b)
            }
            Op::Max(signed) => {
                let (a, b) = (self.integer(a, signed).negated(), self.integer(b, signed).negated());
                self.minimum(a, b).map(|least| least.negated())
            }
            Op::Shl => {
                let (a, Interval { low, high }) = (self.form(a), self.shift_range(b, bits));
                let power = self.unknown(Interval::new(1 << low, 1 << high), low as u32)?;
                self.product(&a, &power)
            }
            Op::Shr(signed) => match (self.integer(a, signed), self.shift_range(b, bits)) {
                (a, shift) if shift.low == shift.high && shift.low < 63 => self.quotient(&a, 1 << shift.low),
                (a, shift) => {
                    let Interval { low, high } = self.work.solver.range(&a);
                    let by = |shift: i128| Interval::new(low >> shift, high >> shift);
                    self.unknown(by(shift.low).hull(by(shift.high)), 0)
                }
            },
            Op::Or | Op::Xor if self.summary.ones[a] & self.summary.ones[b] == 0 => {
                let sum = self.form(a).plus(&self.form(b));
                self.within_mask(sum, self.summary.ones[a] | self.summary.ones[b])
            }
            Op::And | Op::Or | Op::Xor => {
                let [first, second] = [a, b].map(|side| self.summary.ones[side]);
                let (a, b) = (self.form(a), self.form(b));
                let (a, b) = if a.as_constant().is_some() { (b, a) } else { (a, b) };
                let result = self.bitwise(op, a, b, bits);
                if op == Op::And { result } else { self.within_mask(result, first | second) }
            }
        }
    }

    /// A swizzled offset into shared memory is bounded better by its bits than by its parts.
    fn within_mask(&mut self, form: Option<Form>, ones: u64) -> Option<Form> {
        let all = Interval::new(0, ones.into());
        let is_as_good =
            |form: &Form| form.trailing_zeros() >= ones.trailing_zeros().min(32) && self.work.solver.within(form, all);
        if ones >= MAX_SWIZZLED || form.as_ref().is_some_and(is_as_good) {
            form
        } else {
            self.unknown(all, ones.trailing_zeros())
        }
    }

    /// A shift by the width or more acts as one by the width.
    fn shift_range(&mut self, amount: ValueId, bits: u8) -> Interval {
        let amount = self.integer(amount, false);
        let Interval { low, high } = self.work.solver.range(&amount);
        let high = high.clamp(0, bits.into());
        Interval::new(low.clamp(0, high), high)
    }

    fn product(&mut self, a: &Form, b: &Form) -> Option<Form> {
        match (self.work.solver.interval(a).point(), self.work.solver.interval(b).point()) {
            (_, Some(factor)) => a.times(factor),
            (Some(factor), _) => b.times(factor),
            _ => {
                self.product_range(a, b).and_then(|range| self.unknown(range, a.trailing_zeros() + b.trailing_zeros()))
            }
        }
    }

    fn product_range(&mut self, a: &Form, b: &Form) -> Option<Interval> {
        let (a, b) = (self.work.solver.range(a), self.work.solver.range(b));
        let corners = [
            a.low.checked_mul(b.low)?,
            a.low.checked_mul(b.high)?,
            a.high.checked_mul(b.low)?,
            a.high.checked_mul(b.high)?,
        ];
        Some(Interval::new(*corners.iter().min()?, *corners.iter().max()?))
    }

    /// Division rounds towards zero, and by zero gives anything.
    fn divide(&mut self, a: &Form, b: &Form, wants_remainder: bool) -> Option<Form> {
        // On a path that no thread takes, a range can be empty.
        let divisor = Some(self.work.solver.range(b)).filter(|divisor| (1..=divisor.high).contains(&divisor.low))?;
        if let Some(divisor) = divisor.point()
            && self.work.solver.at_least(a, 0)
        {
            let quotient = self.quotient(a, divisor)?;
            return if wants_remainder { a.minus(&quotient.times(divisor)?) } else { Some(quotient) };
        }
        let Interval { low, high } = self.work.solver.range(a);
        if !wants_remainder {
            let by = |divisor: i128| Interval::new(low / divisor, high / divisor);
            return self.unknown(by(divisor.low).hull(by(divisor.high)), 0);
        }
        let remainder =
            self.unknown(Interval::new(low.clamp(1 - divisor.high, 0), high.clamp(0, divisor.high - 1)), 0)?;
        self.define(&remainder, [b.minus(&remainder).map(|room| room.offset(-1))]);
        Some(remainder)
    }

    fn minimum(&mut self, a: Form, b: Form) -> Option<Form> {
        let difference = a.minus(&b)?;
        let apart = self.work.solver.range(&difference);
        if apart.high <= 0 || apart.low >= 0 {
            return Some(if apart.high <= 0 { a } else { b });
        }
        let (first, second) = (self.work.solver.range(&a), self.work.solver.range(&b));
        let range = Interval::new(first.low.min(second.low), first.high.min(second.high));
        let least = self.unknown(range, a.trailing_zeros().min(b.trailing_zeros()))?;
        // It is below each, and no further below than the two can be apart.
        let near = |side: &Form, gap: i128| least.minus(side).map(|below| below.offset(gap));
        self.define(&least, [a.minus(&least), b.minus(&least), near(&a, apart.high), near(&b, -apart.low)]);
        Some(least)
    }

    /// Records non-negative forms about what [`Self::unknown`] just returned.
    pub(super) fn define(&mut self, unknown: &Form, forms: impl IntoIterator<Item = Option<Form>>) {
        if let [(atom, _)] = unknown.terms[..] {
            self.work.solver.define(atom, forms.into_iter().flatten().filter(|form| form.terms.len() > 1));
        }
    }

    fn bitwise(&mut self, op: Op, a: Form, b: Form, bits: u8) -> Option<Form> {
        match (op, a.as_constant(), b.as_constant()) {
            (Op::And, Some(a), Some(b)) => Some(Form::from(a & b)),
            (Op::Or, Some(a), Some(b)) => Some(Form::from(a | b)),
            (Op::Xor, Some(a), Some(b)) => Some(Form::from(a ^ b)),
            (Op::And, _, Some(mask)) => self.masked(&a, mask as i64, bits),
            (Op::Xor, _, Some(-1)) => b.minus(&a),
            // With no bit in common, either is a sum.
            (_, _, Some(mask)) if self.masked(&a, mask as i64, bits) == Some(Form::default()) => Some(a.offset(mask)),
            (Op::And, ..) => {
                let zeros = a.trailing_zeros().max(b.trailing_zeros());
                let (a, b) = (self.interpret(a, bits, false), self.interpret(b, bits, false));
                let high = self.work.solver.range(&a).high.min(self.work.solver.range(&b).high);
                let both = self.unknown(Interval::new(0, high), zeros)?;
                self.define(&both, [a.minus(&both), b.minus(&both)]);
                Some(both)
            }
            _ => self.mixed_low_bits(a, b),
        }
    }

    /// `a | b` or `a ^ b`: the smaller operand can only change the bits that it spans.
    fn mixed_low_bits(&mut self, a: Form, b: Form) -> Option<Form> {
        let mut width = |form: &Form| {
            Some(self.work.solver.range(form))
                .filter(|range| range.low >= 0)
                .map(|range| 128 - range.high.leading_zeros())
        };
        let (wide, narrow, width) = match (width(&a), width(&b)) {
            (Some(first), second) if second.is_none_or(|second| first < second) => (b, a, first),
            (_, second) => (a, b, second?),
        };
        if wide.trailing_zeros() >= width {
            return wide.plus(&narrow);
        }
        let span = 1i128.checked_shl(width).filter(|_| width < 62)?;
        let kept = self.quotient(&wide, span)?.times(span)?;
        kept.plus(&self.unknown(Interval::new(0, span - 1), wide.trailing_zeros().min(narrow.trailing_zeros()))?)
    }

    /// `form & mask`, as the sum over each run of ones in the mask. Any form equal modulo `2^bits` gives the same.
    fn masked(&mut self, form: &Form, mask: i64, bits: u8) -> Option<Form> {
        let (mut left, mut sum) = (zero_extend(mask, bits), Form::default());
        if (left ^ (left << 1)).count_ones() > 6 {
            return self.unknown(Interval::new(0, left.into()), left.trailing_zeros());
        }
        // Each quotient is taken from the one before, so that their definitions tie them to each other.
        let (mut above, mut dropped) = (form.clone(), 0);
        let mut rounded = |bit: u32| {
            if bit >= bits.into() {
                return Some(Form::default());
            }
            above = self.quotient(&above, 1 << (bit - std::mem::replace(&mut dropped, bit)))?;
            above.times(1 << bit)
        };
        while left != 0 {
            let start = left.trailing_zeros();
            let end = start + (left >> start).trailing_ones();
            sum = sum.plus(&rounded(start)?)?.minus(&rounded(end)?)?;
            left &= u64::MAX.checked_shl(end).unwrap_or(0);
        }
        Some(sum)
    }
}
