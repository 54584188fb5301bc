//! Checks of a kernel's arguments against limits that the host works out at each launch, so that a thread only compares.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Pointers;
use super::abi::{ARGUMENT_HEADER_WORDS, Bounds, WORDS_PER_POINTER};
use super::emit::Emitter;
use super::hoist::Swept;
use super::writer::{Temp, put};
use crate::analysis::access::Access;
use crate::analysis::value::{Value, ValueId};

/// More would make each launch's arguments noticeably longer.
pub(super) const MAX_GATE_WORDS: usize = 48;
/// Below this, no offset or scaled index can wrap.
const MAX_REACH: i64 = 1 << 30;

/// What a gate lets through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Tested {
    /// Two words: the first and the last address.
    Address,
    /// One word: the first and the last 32-bit index.
    Index { scale: i64, signed: bool },
    /// One word: how many indices there are, and one less. For [`Pointers::Starts`], where the first is known beforehand.
    Count { scale: i64, signed: bool },
}

/// The values for which `span`, counted from the address or from the indexed element, is inside a pointer's bounds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gate {
    /// By position among the kernel's pointers.
    pub pointer: usize,
    tested: Tested,
    span: Range<i64>,
    /// Nothing passes unless the pointer is a multiple of this.
    align: u32,
}

/// The address `root + scale * index + offset`, with a 32-bit index.
pub(super) struct Element {
    pub index: ValueId,
    pub signed: bool,
    pub scale: i64,
    pub offset: i64,
}

/// Accesses to an [`Element`] whose alignment only depends on the root's.
pub(super) struct Indexed {
    root: ValueId,
    pub element: Element,
    /// The bytes touched, counted from `root + scale * index`.
    span: Range<i64>,
    align: u32,
}

/// The indices of an [`Element`] that pass: `count` of them from `first` on.
pub(super) struct Passing {
    pub first: i64,
    pub count: Temp,
    /// One less than `count`.
    pub most: Temp,
}

/// The first and the last 32-bit index whose multiple of `scale` lies between two offsets.
fn indices([low, high]: [i64; 2], scale: i64, signed: bool) -> [i64; 2] {
    let (least, most) = if signed { (i32::MIN.into(), i32::MAX.into()) } else { (0, u32::MAX.into()) };
    [low.saturating_add(scale - 1).div_euclid(scale).max(least), high.div_euclid(scale).min(most)]
}

impl Gate {
    fn words(&self) -> usize {
        if self.tested == Tested::Address { 2 } else { 1 }
    }

    /// What must hold for the gate to be right.
    pub fn needs(&self) -> Pointers {
        if matches!(self.tested, Tested::Count { .. }) { Pointers::Starts } else { Pointers::Any }
    }

    /// Appends the gate's words for one launch.
    pub fn encode(&self, pointer: u64, Bounds { range, .. }: &Bounds, words: &mut impl Extend<u64>) {
        let range = if pointer.is_multiple_of(self.align.into()) { range } else { &(0..0) };
        let [first, last] = [(range.start, self.span.start), (range.end, self.span.end)]
            .map(|(limit, offset)| limit.cast_signed().wrapping_sub(offset));
        let (Tested::Index { scale, signed } | Tested::Count { scale, signed }) = self.tested else {
            return words.extend(if first <= last { [first, last] } else { [i64::MAX, 0] }.map(i64::cast_unsigned));
        };
        let [first, last] = indices([first, last].map(|address| address.wrapping_sub_unsigned(pointer)), scale, signed);
        let halves = |low: i64, high: i64| u64::from(low as u32) | u64::from(high as u32) << 32;
        words.extend([match self.tested {
            Tested::Count { .. } if first <= last => halves(last - first + 1, last - first),
            Tested::Count { .. } => 0,
            _ if first <= last => halves(first, last),
            _ => 1,
        }]);
    }
}

pub(super) fn words(gates: &[Gate]) -> usize {
    gates.iter().map(Gate::words).sum()
}

impl Emitter<'_, '_> {
    /// Where the gate's words are among the added arguments, if there is room for them.
    fn place_gate(&mut self, root: ValueId, tested: Tested, span: Range<i64>, align: u32) -> Option<usize> {
        let gate = Gate { pointer: self.passed_by_host(root)?, tested, span, align };
        let position = self.gates.iter().position(|known| *known == gate).or_else(|| {
            let is_wanted = !self.out.is_cold && !self.is_in_fallback();
            (is_wanted && words(&self.gates) + gate.words() <= self.unit.room_for_gates).then(|| {
                self.gates.push(gate);
                self.gates.len() - 1
            })
        })?;
        let before = ARGUMENT_HEADER_WORDS + WORDS_PER_POINTER * self.unit.passed_pointers;
        Some(8 * (before + words(&self.gates[..position])))
    }

    fn gate_value(&mut self, bits: u8, at: usize) -> Temp {
        self.out.compute(bits, format_args!("ld.param.u{bits}"), format_args!("[__cuguard_arguments+{at}]"))
    }

    fn is_between(&mut self, value: Temp, kind: &str, at: usize, also: Temp) -> Temp {
        let [first, last] = [at, at + usize::from(value.bits() / 8)].map(|at| self.gate_value(value.bits(), at));
        let above = self.out.compute(1, format_args!("setp.ge.and.{kind}"), format_args!("{value}, {first}, {also}"));
        self.out.compute(1, format_args!("setp.le.and.{kind}"), format_args!("{value}, {last}, {above}"))
    }

    /// Whether `address + span` is inside the bounds of `root`, that is a multiple of `align`, and `also` holds.
    pub(super) fn gate_address(
        &mut self,
        root: ValueId,
        address: Temp,
        span: &Range<i64>,
        align: u32,
        also: impl FnOnce(&mut Self) -> Temp,
    ) -> Option<Temp> {
        let is_counted = self.unit.policy.pointers == Pointers::Starts && span.start == 0;
        let tested = if is_counted { Tested::Count { scale: 1, signed: false } } else { Tested::Address };
        let at = (address.bits() == 64).then(|| self.place_gate(root, tested, span.clone(), align))??;
        let also = also(self);
        if !is_counted {
            return Some(self.is_between(address, "s64", at, also));
        }
        let [[low, high], [root_low, root_high]] = [address, self.value(root)].map(|wide| {
            let [low, high] = [32; 2].map(|bits| self.out.temp(bits));
            put!(self.out, "mov.b64 {{{low}, {high}}}, {wide};");
            [low, high]
        });
        let (count, distance) =
            (self.gate_value(32, at), self.out.compute(32, "sub.s32", format_args!("{low}, {root_low}")));
        let is_near = self.out.compute(1, "setp.eq.and.u32", format_args!("{high}, {root_high}, {also}"));
        Some(self.out.compute(1, "setp.lt.and.u32", format_args!("{distance}, {count}, {is_near}")))
    }

    /// As [`Self::gate_address`], for all the addresses from `lowest` up to `highest`, which is less than 2^62 further.
    pub(super) fn gate_sweep(&mut self, swept: &Swept, [lowest, highest]: [Temp; 2], also: Temp) -> Option<Temp> {
        let place = || self.place_gate(swept.root, Tested::Address, swept.span.clone(), swept.align);
        let at = (lowest.bits() == 64).then(place)??;
        let [first, last] = [at, at + 8].map(|at| self.gate_value(64, at));
        // The span starts at or before the address, so no limit is negative, and an end that wrapped fails one of these.
        let above = self.out.compute(1, "setp.ge.and.s64", format_args!("{lowest}, {first}, {also}"));
        Some(self.out.compute(1, "setp.le.and.u64", format_args!("{highest}, {last}, {above}")))
    }

    /// The size of an array that the PTX declares, if its start is a multiple of `align`. Its limits need no gate.
    pub(super) fn fixed_size(&self, root: ValueId, align: u32) -> Option<i64> {
        let (start, own_size) = match self.values[root].value {
            Value::Object { address, size } => (address, Some(size)),
            _ => (root, None),
        };
        let (base, offset) = self.values.base_and_offset(start);
        let Value::Symbol(symbol) = self.values[base].value else { return None };
        let variable = self.unit.program.symbols[symbol].variable()?;
        (variable.align >= align.into() && offset % i64::from(align) == 0).then_some(())?;
        own_size.or(variable.size)?.try_into().ok().filter(|&size| size < MAX_REACH)
    }

    pub(super) fn as_element(&self, root: ValueId, access: &Access) -> Option<Element> {
        let form = &self.facts.forms[access.address];
        let &[a, b] = &form.terms[..] else { return None };
        let (extended, scale) = [(a, b), (b, a)].into_iter().find(|(base, _)| *base == (root, 1))?.1;
        let Value::Extend { signed, value: index } = self.values[extended].value else { return None };
        let is_near = (1..MAX_REACH).contains(&scale) && (-MAX_REACH..MAX_REACH).contains(&form.constant);
        let is_wide = self.values[index].bits == 32 && self.values[access.address].bits == 64;
        (is_near && is_wide).then_some(Element { index, signed, scale, offset: form.constant })
    }

    pub(super) fn as_indexed(&self, root: ValueId, access: &Access, span: &Range<i64>) -> Option<Indexed> {
        let (element, align) = (self.as_element(root, access)?, access.align);
        let span = span.start + element.offset..span.end + element.offset;
        self.facts.keeps_alignment(access.address, root, align).then_some(Indexed { root, element, span, align })
    }

    /// In an array that the PTX declares: the first and the last index that pass.
    pub(super) fn fixed_indices(&self, Indexed { root, element, span, align }: &Indexed) -> Option<[i64; 2]> {
        Some(indices([-span.start, self.fixed_size(*root, *align)? - span.end], element.scale, element.signed))
    }

    /// If the first index is known beforehand.
    pub(super) fn passing(&mut self, indexed: &Indexed) -> Option<Passing> {
        if let Some([first, last]) = self.fixed_indices(indexed) {
            let [count, most] = [last + 1, last].map(|end| self.out.compute(32, "mov.u32", (end - first).max(0)));
            return Some(Passing { first, count, most });
        }
        let Indexed { root, element: Element { signed, scale, .. }, ref span, align } = *indexed;
        (self.unit.policy.pointers == Pointers::Starts).then_some(())?;
        let [first, _] = indices([-span.start, 0], scale, signed);
        let at = self.place_gate(root, Tested::Count { scale, signed }, span.clone(), align)?;
        let [count, most] = [at, at + 4].map(|at| self.gate_value(32, at));
        Some(Passing { first, count, most })
    }

    /// The whole check of an [`Element`].
    pub(super) fn gate_index(&mut self, root: ValueId, access: &Access, span: &Range<i64>) -> Option<Temp> {
        let indexed = self.as_indexed(root, access, span)?;
        let Element { index, signed, scale, .. } = indexed.element;
        if let Some(Passing { first, count, .. }) = self.passing(&indexed) {
            let index = self.value(index);
            let above = self.out.compute(32, "sub.s32", format_args!("{index}, {first}"));
            return Some(self.out.compute(1, "setp.lt.u32", format_args!("{above}, {count}")));
        }
        let at = self.place_gate(root, Tested::Index { scale, signed }, indexed.span, indexed.align)?;
        let (index, always) = (self.value(index), self.out.compute(1, "mov.pred", 1));
        Some(self.is_between(index, if signed { "s32" } else { "u32" }, at, always))
    }

    /// The element's address, with another index.
    pub(super) fn element_at(&mut self, root: ValueId, element: &Element, index: Temp) -> Temp {
        let (Element { signed, scale, offset, .. }, root) = (element, self.value(root));
        let opcode = if *signed { "mul.wide.s32" } else { "mul.wide.u32" };
        let distance = self.out.compute(64, opcode, format_args!("{index}, {scale}"));
        let start = self.out.compute(64, "add.s64", format_args!("{root}, {distance}"));
        self.out.compute(64, "add.s64", format_args!("{start}, {offset}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::instrument::abi::Leeway;

    #[test]
    fn a_gate_passes_exactly_the_indices_that_are_inside() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let (scale, signed, start) = (rng.i64(1..20), rng.bool(), rng.i64(-40..40));
            let (span, low) = (start..start + rng.i64(1..20), 1u64 << 40);
            let size =
                rng.u64(..100) + rng.choice([0, 0, scale.cast_unsigned() << 31, scale.cast_unsigned() << 32]).unwrap();
            let near = rng.choice([low, low + size, low - (scale.cast_unsigned() << 31), 0]).unwrap();
            let pointer = if rng.bool() { low } else { near + 2 * rng.u64(..30) };
            let (bounds, align) =
                (Bounds { range: low..low + size, leeway: Leeway::None }, rng.choice([1, 4]).unwrap());
            let encode = |tested| {
                let mut words = Vec::new();
                Gate { pointer: 0, tested, span: span.clone(), align }.encode(pointer, &bounds, &mut words);
                words
            };
            let [between, count] =
                [Tested::Index { scale, signed }, Tested::Count { scale, signed }].map(|each| encode(each)[0]);
            let addresses = encode(Tested::Address);
            let widen = |bits: u32| if signed { i64::from(bits.cast_signed()) } else { bits.into() };
            for index in
                [0, 1 << 31].into_iter().flat_map(|near: u32| (-120..120).map(move |by| near.wrapping_add_signed(by)))
            {
                let address = pointer.cast_signed() + widen(index) * scale;
                let is_good = pointer.is_multiple_of(align.into())
                    && address + span.start >= low.cast_signed()
                    && address + span.end <= (low + size).cast_signed();
                assert_eq!((widen(between as u32)..=widen((between >> 32) as u32)).contains(&widen(index)), is_good);
                assert_eq!((addresses[0].cast_signed()..=addresses[1].cast_signed()).contains(&address), is_good);
                if Pointers::of(pointer, &bounds) == Pointers::Starts {
                    let [first, _] = indices([-span.start, 0], scale, signed);
                    assert_eq!(index.wrapping_sub(first as u32) < count as u32, is_good);
                    assert_eq!(count >> 32, u64::from((count as u32).saturating_sub(1)));
                }
            }
        }
    }
}
