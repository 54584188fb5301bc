//! Which bits of each value can ever be set. Compilers turn sums into `or` by the same reasoning.

use super::value::{Op, Value, Values, zero_extend};

/// From the lowest bit that a sum or product can have up to the highest of its largest result.
fn spanning(zeros: u32, largest: u128) -> u64 {
    let below_top =
        u64::try_from(largest).map_or(u64::MAX, |largest| u64::MAX.checked_shr(largest.leading_zeros()).unwrap_or(0));
    below_top & u64::MAX.checked_shl(zeros).unwrap_or(0)
}

/// `b` is the second operand's bits, and `constant` its value if it has only one.
fn of_binary(op: Op, a: u64, b: u64, constant: Option<u64>, bits: u8) -> u64 {
    match (op, constant) {
        (Op::And, _) => a & b,
        (Op::Or | Op::Xor, _) => a | b,
        (Op::Add, _) if a & b == 0 => a | b,
        (Op::Add, _) => spanning((a | b).trailing_zeros(), u128::from(a) + u128::from(b)),
        (Op::Mul, Some(factor)) if factor.is_power_of_two() => a << factor.trailing_zeros(),
        (Op::Mul, _) => spanning(a.trailing_zeros() + b.trailing_zeros(), u128::from(a) * u128::from(b)),
        (Op::Shr(signed), Some(by)) if by < bits.into() && (!signed || a >> (bits - 1) == 0) => a >> by,
        _ => u64::MAX,
    }
}

/// A mask for each value, within its width.
pub fn possible_ones(values: &Values) -> Vec<u64> {
    let mut ones = Vec::<u64>::with_capacity(values.count());
    for id in 0..values.count() {
        let bits = values[id].bits;
        let unmasked = match values[id].value {
            Value::Const(constant) => constant.cast_unsigned(),
            Value::Binary(op, a, b) => of_binary(op, ones[a], ones[b], values.as_constant(b).map(|_| ones[b]), bits),
            Value::Select { yes, no, .. } => ones[yes] | ones[no],
            Value::Truncate(wide) => ones[wide],
            Value::Extend { signed, value } if !signed || ones[value] >> (values[value].bits - 1) == 0 => ones[value],
            _ => u64::MAX,
        };
        ones.push(zero_extend(unmasked.cast_signed(), bits));
    }
    ones
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_result_has_a_bit_outside_its_mask() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200_000 {
            let [a_ones, b_ones] = [(); 2].map(|()| rng.u32(..) & rng.u32(..) >> rng.u32(..32) << rng.u32(..32));
            let (a, is_constant) = (a_ones & rng.u32(..), rng.bool());
            let b = if is_constant { b_ones } else { b_ones & rng.u32(..) };
            for (op, result) in [
                (Op::And, a & b),
                (Op::Or, a | b),
                (Op::Xor, a ^ b),
                (Op::Add, a.wrapping_add(b)),
                (Op::Mul, a.wrapping_mul(b)),
                (Op::Shr(false), a.checked_shr(b).unwrap_or(0)),
                (Op::Shr(true), (a.cast_signed() >> b.min(31)).cast_unsigned()),
            ] {
                let ones = of_binary(op, a_ones.into(), b_ones.into(), is_constant.then_some(b.into()), 32);
                assert_eq!(u64::from(result) & !ones, 0, "{op:?} of {a:#x} in {a_ones:#x} and {b:#x} in {b_ones:#x}");
            }
        }
    }
}
