//! Linear forms over integer unknowns.

use num_integer::Integer;
use smallvec::{SmallVec, smallvec};

use crate::analysis::value::sign_extend;

/// An unknown integer, such as a thread's index or a loop's iteration. Later ones may depend on earlier ones.
pub type Atom = u32;

/// With atoms below 2^65, these limits keep every bound far from overflowing an `i128`.
const MAX_COEFFICIENT: u64 = 1 << 50;
const MAX_CONSTANT: u128 = 1 << 110;
const MAX_TERMS: usize = 24;

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Form {
    pub constant: i128,
    /// Sorted by atom, with no zero coefficient.
    pub terms: SmallVec<[(Atom, i64); 5]>,
}

impl Clone for Form {
    fn clone(&self) -> Self {
        Self { constant: self.constant, terms: SmallVec::from_slice(&self.terms) }
    }
}

/// Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub low: i128,
    pub high: i128,
}

impl Interval {
    pub fn new(low: i128, high: i128) -> Self {
        Self { low, high }
    }

    pub fn of_type(bits: u8, signed: bool) -> Self {
        let low = if signed { -(1 << (bits - 1)) } else { 0 };
        Self { low, high: low + (1 << bits) - 1 }
    }

    pub fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    pub fn hull(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    pub fn point(self) -> Option<i128> {
        (self.low == self.high).then_some(self.low)
    }
}

/// Rounds down. Most operands fit a machine word, where division is many times faster.
pub fn floor_div(value: i128, divisor: i64) -> i128 {
    match i64::try_from(value) {
        _ if divisor.count_ones() == 1 => value >> divisor.trailing_zeros(),
        Ok(small) => small.div_euclid(divisor).into(),
        Err(_) => value.div_euclid(divisor.into()),
    }
}

impl From<i128> for Form {
    fn from(constant: i128) -> Self {
        Self { constant, terms: SmallVec::new() }
    }
}

impl Form {
    pub fn atom(atom: Atom) -> Self {
        Self { constant: 0, terms: smallvec![(atom, 1)] }
    }

    pub fn as_constant(&self) -> Option<i128> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub fn coefficient(&self, atom: Atom) -> i64 {
        self.terms.iter().find(|term| term.0 == atom).map_or(0, |term| term.1)
    }

    pub fn offset(mut self, by: i128) -> Self {
        self.constant += by;
        self
    }

    pub fn negated(&self) -> Self {
        Self { constant: -self.constant, terms: self.terms.iter().map(|&(atom, factor)| (atom, -factor)).collect() }
    }

    /// `own * self + factor * other`, unless that outgrows the limits.
    pub fn combine(&self, own: i64, other: &Self, factor: i64) -> Option<Self> {
        let scale = |constant: i128, by: i64| if by == 1 { Some(constant) } else { constant.checked_mul(by.into()) };
        let constant = scale(self.constant, own)?.checked_add(scale(other.constant, factor)?)?;
        let mut terms = SmallVec::new();
        let (mut left, mut right) = (self.terms.iter().peekable(), other.terms.iter().peekable());
        while let Some(atom) = left.peek().into_iter().chain(right.peek()).map(|term| term.0).min() {
            let [a, b] =
                [&mut left, &mut right].map(|side| side.next_if(|term| term.0 == atom).map_or(0, |term| term.1));
            match a.checked_mul(own)?.checked_add(b.checked_mul(factor)?)? {
                0 => {}
                sum if sum.unsigned_abs() <= MAX_COEFFICIENT => terms.push((atom, sum)),
                _ => return None,
            }
        }
        (constant.unsigned_abs() <= MAX_CONSTANT && terms.len() <= MAX_TERMS).then_some(Self { constant, terms })
    }

    pub fn plus(&self, other: &Self) -> Option<Self> {
        self.combine(1, other, 1)
    }

    pub fn minus(&self, other: &Self) -> Option<Self> {
        self.combine(1, other, -1)
    }

    pub fn times(&self, factor: i128) -> Option<Self> {
        self.combine(factor.try_into().ok()?, &Self::default(), 0)
    }

    pub fn substitute(&self, atom: Atom, replacement: &Self) -> Option<Self> {
        let mut rest = self.clone();
        rest.terms.retain(|term| term.0 != atom);
        rest.combine(1, replacement, self.coefficient(atom))
    }

    /// The form with the smallest numbers that equals this one modulo `2^bits`.
    pub fn wrapped(mut self, bits: u8) -> Self {
        self.constant = sign_extend(self.constant as i64, bits).into();
        self.terms.retain(|term| {
            term.1 = sign_extend(term.1, bits);
            term.1 != 0
        });
        self
    }

    /// The greatest common divisor of the coefficients; zero if there are none.
    pub fn stride(&self) -> i64 {
        self.terms.iter().fold(0, |divisor, term| if divisor == 1 { 1 } else { term.1.gcd(&divisor) })
    }

    /// How many low bits are zero whatever the atoms are.
    pub fn trailing_zeros(&self) -> u32 {
        self.terms.iter().fold(self.constant as i64, |bits, term| bits | term.1).trailing_zeros()
    }

    /// `(whole, rest)` with `self == divisor * whole + rest`, and all that `divisor` divides in `whole`.
    pub fn split(&self, divisor: i64) -> (Self, Self) {
        let mut whole = Self::from(floor_div(self.constant, divisor));
        let mut rest = Self::from(self.constant - whole.constant * i128::from(divisor));
        for &(atom, factor) in &self.terms {
            if factor % divisor == 0 {
                whole.terms.push((atom, factor / divisor))
            } else {
                rest.terms.push((atom, factor))
            }
        }
        (whole, rest)
    }
}
