//! Emits the comparisons that say whether accesses are aligned and inside their bounds.

use std::ops::Range;

use super::bounds::Limits;
use super::emit::Emitter;
use super::segments::Group;
use super::writer::{Temp, put};
use crate::analysis::access::Access;
use crate::analysis::value::{Op, Value};
use crate::program::{Instruction, Operand};

/// An operand's offset has 32 bits.
fn shifted(span: &Range<i64>, offset: i64) -> Range<i64> {
    let offset = i64::from(offset as i32);
    span.start + offset..span.end + offset
}

impl Emitter<'_, '_> {
    /// Whether `address + span` lies within the limits, and `also` holds.
    pub(super) fn compare(
        &mut self,
        address: Temp,
        span: &Range<i64>,
        Limits { low, high, size, .. }: Limits,
        also: Temp,
    ) -> Temp {
        let [start, end] = [span.start, span.end].map(|offset| -offset);
        if address.bits() == 64 {
            // Signed, so that empty limits at zero cannot wrap.
            let [first, last] = [(low, start), (high, end)]
                .map(|(limit, by)| self.out.compute(64, "add.s64", format_args!("{limit}, {by}")));
            let above = self.out.compute(1, "setp.ge.and.s64", format_args!("{address}, {first}, {also}"));
            return self.out.compute(1, "setp.le.and.s64", format_args!("{address}, {last}, {above}"));
        }
        // An address below the start wraps to a large distance, so one comparison does; ptxas folds the rest.
        let size = size.unwrap_or_else(|| self.out.compute(64, "sub.s64", format_args!("{high}, {low}")));
        let [first, room] = [low, size].map(|wide| self.out.compute(32, "cvt.u32.u64", wide));
        put!(self.out, "add.s32 {room}, {room}, {}; max.s32 {room}, {room}, 0;", end - start + 1);
        put!(self.out, "add.s32 {first}, {first}, {start};");
        let distance = self.out.compute(32, "sub.s32", format_args!("{address}, {first}"));
        self.out.compute(1, "setp.lt.and.u32", format_args!("{distance}, {room}, {also}"))
    }

    fn is_aligned(&mut self, access: &Access, base: Temp, offset: i64) -> Temp {
        let root = self.facts.origins.of(access.address, access.space.into()).map(|origin| origin.root);
        // Testing the pointer itself is the same for all threads, and for a variable ptxas knows the answer.
        let (tested, offset) = match root.filter(|&root| self.facts.keeps_alignment(access.address, root, access.align))
        {
            _ if access.align == 1 => return self.out.compute(1, "mov.pred", 1),
            Some(root)
                if let Value::Symbol(symbol) = self.values[root].value
                    && self.unit.program.symbols[symbol]
                        .variable()
                        .is_some_and(|variable| variable.align >= access.align.into()) =>
            {
                return self.out.compute(1, "mov.pred", 1);
            }
            Some(root) if matches!(self.values[root].value, Value::Parameter { .. }) => (self.value(root), 0),
            _ => (base, offset),
        };
        let low = if tested.bits() == 64 { self.out.compute(32, "cvt.u32.u64", tested) } else { tested };
        let mask = i64::from(access.align - 1);
        let phase = self.out.compute(32, "and.b32", format_args!("{low}, {mask}"));
        self.out.compute(1, "setp.eq.u32", format_args!("{phase}, {}", offset.wrapping_neg() & mask))
    }

    /// The base register of the access, and the offset that its operand adds.
    pub(super) fn base(&mut self, access: &Access, instruction: &Instruction) -> (Temp, i64) {
        let bits = self.values[access.address].bits;
        let Operand::Address(base, offset) = &instruction.operands[access.operand] else {
            unreachable!("accesses have addresses")
        };
        let base = self.operand_text(base);
        (self.out.compute(bits, format_args!("mov.b{bits}"), base), *offset)
    }

    pub(super) fn address(&mut self, access: &Access, instruction: &Instruction) -> Temp {
        let bits = self.values[access.address].bits;
        match self.base(access, instruction) {
            (base, 0) => base,
            (base, offset) => self.out.compute(bits, format_args!("add.s{bits}"), format_args!("{base}, {offset}")),
        }
    }

    pub(super) fn limits_for(&mut self, access: &Access, instruction: &Instruction) -> Limits {
        match self.facts.origins.of(access.address, access.space.into()) {
            Some(origin) => self.limits(origin.root),
            None => {
                let address = self.address(access, instruction);
                self.limits_around(access.address, address, access.space.into())
            }
        }
    }

    /// Whether every access of the group is aligned and inside its bounds.
    pub(super) fn fast_check(&mut self, group: &Group) -> Temp {
        let (access, instruction) = self.leader(group);
        let root = self.facts.origins.of(access.address, access.space.into()).map(|origin| origin.root);
        let gated = root.zip(group.span.as_ref());
        if let Some(passes) =
            gated.and_then(|(root, span)| self.node_verdict(root).or_else(|| self.gate_index(root, access, span)))
        {
            return passes;
        }
        let (base, offset) = match self.values.base_and_offset(access.address) {
            (base, offset) if access.line > self.line => (self.value(base), offset),
            _ => self.base(access, instruction),
        };
        if let Some((root, span)) = gated {
            let is_kept = self.facts.keeps_alignment(access.address, root, access.align);
            let is_aligned = |this: &mut Self| match is_kept {
                true => this.out.compute(1, "mov.pred", 1),
                false => this.is_aligned(access, base, offset),
            };
            let align = if is_kept { access.align } else { 1 };
            if let Some(passes) = self.gate_address(root, base, &shifted(span, offset), align, is_aligned) {
                return passes;
            }
        }
        let limits = self.limits_for(access, instruction);
        // ptxas would not cancel a shared variable's address out, and working that out takes long.
        if let Some((root, span)) = gated.filter(|_| base.bits() == 32 && limits.size.is_some())
            && let (sum, constant) = self.values.base_and_offset(access.address)
            && let Value::Binary(Op::Add, a, b) = self.values[sum].value
            && let Some((_, distance)) = [(a, b), (b, a)].into_iter().find(|&(start, _)| start == root)
            && matches!(self.values[root].value, Value::Symbol(_))
        {
            let (aligned, low) = (self.is_aligned(access, base, offset), self.out.compute(64, "mov.b64", 0));
            let distance = self.value(distance);
            return self.compare(distance, &shifted(span, constant), Limits { low, ..limits }, aligned);
        }
        self.is_inside(access, (base, offset), group.span.as_ref(), limits)
    }

    /// With no `span`, the access's size is only known at run time.
    pub(super) fn is_inside(
        &mut self,
        access: &Access,
        (base, offset): (Temp, i64),
        span: Option<&Range<i64>>,
        limits: Limits,
    ) -> Temp {
        let aligned = self.is_aligned(access, base, offset);
        if let Some(span) = span {
            return self.compare(base, &shifted(span, offset), limits, aligned);
        }
        let size = self.value(access.size);
        let wide_size = self.out.compute(64, "cvt.u64.u32", size);
        let high = self.out.compute(64, "sub.s64", format_args!("{}, {wide_size}", limits.high));
        let inside = self.compare(base, &shifted(&(0..0), offset), Limits { high, size: None, ..limits }, aligned);
        self.out.compute(1, "setp.eq.or.u32", format_args!("{size}, 0, {inside}"))
    }

    /// The group's check. It also goes into `all_pass`, where it counts as passed if the instruction does not run.
    pub(super) fn add_check(&mut self, all_pass: &mut Option<Temp>, group: &Group) -> Temp {
        let passes = self.fast_check(group);
        let is_fine = self.leader(group).1.guard.map_or(passes, |(guard, wanted)| {
            let idle = self.out.compute(1, if wanted { "not.pred" } else { "mov.pred" }, self.name(guard));
            self.out.compute(1, "or.pred", format_args!("{passes}, {idle}"))
        });
        *all_pass =
            Some(all_pass.map_or(is_fine, |all| self.out.compute(1, "and.pred", format_args!("{all}, {is_fine}"))));
        passes
    }
}
