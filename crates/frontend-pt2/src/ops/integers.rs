//! Sums, products and powers of integers. ONNX Runtime computes these in f64, so that they lose
//! digits above 2^53 and do not wrap. Its Add, Mul and CumSum are exact, and are used instead
//! unless the result is provably small.

use graphlathe_ir::{DType, Op, op};

use super::cumulative::running_product;
use super::division::remainder;
use crate::build::Val;

/// An f64 holds every integer up to here.
const MAX_EXACT: f64 = (1u64 << 53) as f64;

/// Whether the operator that made `result` may have given another number than PyTorch.
fn may_be_inexact(result: Val<'_>) -> bool {
    let Some((_, highest)) = result.dtype().integer_range() else { return false };
    // A result that may wrap around has the bounds of its whole type, and so fails this test too.
    result.bounds().magnitude() >= MAX_EXACT.min(highest as f64)
}

/// The sum of numbers of any type.
pub fn sum<'a>(x: Val<'a>, axes: &[i64], keep: bool) -> Val<'a> {
    let plain = x.reduce(Op::ReduceSum, axes, keep);
    if !may_be_inexact(plain) {
        return plain;
    }
    by_running(x, axes, keep, 0, |x, axis| op!(x.builder, CumSum(x, axis)))
}

/// The product of numbers of any type.
pub fn product<'a>(x: Val<'a>, axes: &[i64], keep: bool) -> Val<'a> {
    let plain = x.reduce(Op::ReduceProd, axes, keep);
    if !may_be_inexact(plain) {
        return plain;
    }
    by_running(x, axes, keep, 1, running_product)
}

/// A reduction as the last element of its running form. `neutral` is its result for no elements.
fn by_running<'a>(
    mut x: Val<'a>,
    axes: &[i64],
    keep: bool,
    neutral: i64,
    running: fn(Val<'a>, i64) -> Val<'a>,
) -> Val<'a> {
    let mut axes: Vec<i64> = axes.iter().map(|axis| axis.rem_euclid(x.rank())).collect();
    axes.sort_unstable();
    for &axis in axes.iter().rev() {
        if x.may_be_empty([axis]) {
            let pads: Vec<i64> = (0..2 * x.rank()).map(|at| i64::from(at == axis)).collect();
            x = op!(
                x.builder,
                Pad(x, x.builder.ints(&pads), x.builder.int(neutral).cast(x.dtype()))
            );
        }
        let totals = running(x, axis);
        x = if keep {
            op!(x.builder, Gather(totals, [-1]; axis = axis))
        } else {
            totals.select(axis, -1)
        };
    }
    x
}

/// The power of numbers of any type. That of integers is made by repeated squaring.
pub fn power<'a>(base: Val<'a>, exponent: Val<'a>) -> Val<'a> {
    let plain = base.pow(exponent);
    if !may_be_inexact(plain) {
        return plain;
    }
    match exponent.fixed() {
        Some(0) => plain,
        Some(exponent @ 1..) => fixed_power(base, exponent),
        _ => computed_power(base.cast(DType::I64), exponent.cast(DType::I64)),
    }
}

fn fixed_power(base: Val<'_>, exponent: i64) -> Val<'_> {
    if exponent == 1 {
        return base;
    }
    let root = fixed_power(base, exponent / 2);
    if exponent % 2 == 0 { root * root } else { root * root * base }
}

fn computed_power<'a>(base: Val<'a>, exponent: Val<'a>) -> Val<'a> {
    let bounds = exponent.bounds();
    let bits = i64::BITS - (bounds.high.max(1.0) as i64).leading_zeros();
    let mut power = base.builder.int(1);
    let mut square = base;
    for bit in 0..bits {
        let is_set = remainder(exponent / (1 << bit), base.builder.int(2)).equal(1);
        power = is_set.choose(power * square, power);
        square = square * square;
    }
    if bounds.low >= 0.0 {
        return power;
    }
    // Only 1 and -1 have a whole reciprocal.
    (exponent.less(0) & !base.apply(Op::Abs).equal(1)).choose(0, power)
}
