//! Quotients and remainders, with Python's rounding.

use graphlathe_ir::{Op, op};

use super::promotion::operands;
use super::rule::{One, Rule, one};
use crate::build::Val;
use crate::call::Call;

pub const RULES: &[Rule] = &[
    one("div divide true_divide _operator.truediv", divide),
    one("floor_divide _operator.floordiv", |c| operands(c).map(|(a, b)| floor_divide(a, b))),
    one("remainder _operator.mod", |c| operands(c).map(|(a, b)| remainder(a, b))),
    one("fmod", |c| operands(c).map(|(a, b)| fmod(a, b))),
];

fn divide<'a>(c: &Call<'a>) -> One<'a> {
    let (a, b) = operands(c)?;
    match c.opt("rounding_mode")? {
        None => Ok(a / b),
        Some("trunc") => Ok(truncate(a / b)),
        Some("floor") => Ok(floor_divide(a, b)),
        Some(mode) => Err(format!("the rounding mode {mode:?} is not known")),
    }
}

/// Python's `//`. It is not the floor of the rounded quotient, which makes `1 // 0.1` 10 where
/// PyTorch gives 9.
pub fn floor_divide<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    if a.dtype().is_float() {
        let rest = fmod(a, b);
        let whole = ((a - rest) / b).apply(Op::Round);
        return b.equal(0).choose(a / b, whole - have_opposite_signs(rest, b).cast(a.dtype()));
    }
    let is_non_negative = a.symbolic().is_non_negative() && b.symbolic().is_non_negative();
    let truncated = a / b;
    if is_non_negative {
        return truncated;
    }
    // Div rounds towards 0. Taking the remainder off `a` before it could overflow.
    let was_rounded_up = !remainder(a, b).equal(a - truncated * b);
    truncated - was_rounded_up.cast(a.dtype())
}

fn have_opposite_signs<'a>(rest: Val<'a>, divisor: Val<'a>) -> Val<'a> {
    (rest * divisor.apply(Op::Sign)).less(0)
}

/// The remainder that has the sign of `a`.
fn fmod<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    if a.dtype().is_float() { op!(a.builder, Mod(a, b; fmod = 1)) } else { a - a / b * b }
}

/// The remainder that has the sign of `b`.
pub fn remainder<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    if !a.dtype().is_float() {
        return op!(a.builder, Mod(a, b));
    }
    let rest = fmod(a, b);
    have_opposite_signs(rest, b).choose(rest + b, rest)
}

/// Rounds towards 0.
pub fn truncate(x: Val<'_>) -> Val<'_> {
    if x.dtype().is_float() { x.less(0).choose(x.apply(Op::Ceil), x.apply(Op::Floor)) } else { x }
}
