//! Functions that ONNX lacks, composed so that they keep their precision over the whole range.

use std::f64::consts::PI;

use graphlathe_ir::{DType, Op};

use super::promotion::operands;
use super::rule::{Rule, one};
use crate::build::Val;

pub const RULES: &[Rule] = &[
    one("atan2 arctan2", |c| operands(c).map(|(y, x)| atan2(y, x))),
    one("hypot", |c| operands(c).map(|(a, b)| hypot(a, b))),
    one("logaddexp", |c| operands(c).map(|(a, b)| log_add_exp(a, b))),
    one("expm1 special_expm1", |c| c.typed(0).map(expm1)),
    one("log1p special_log1p", |c| c.typed(0).map(log1p)),
    one("erfc special_erfc", |c| c.typed(0).map(erfc)),
];

fn erfc(x: Val<'_>) -> Val<'_> {
    // A least-squares fit of `erfc(x) * exp(x^2) / t` in `t = 1 / (x + 2)`, with the highest power
    // first. It is right to 1e-7 from 1 to 10.5, where f32 ends.
    const TAIL: [f64; 8] =
        [25.170543, -30.685122, 6.2745774, 1.6424374, 2.9161091, 1.9699441, 1.1284774, 0.56418955];
    (x.like(1.0) - x.apply(Op::Erf)).or_accurate(|| {
        let x = x.widened();
        let t = (x.max(1) + 2).apply(Op::Reciprocal);
        let scaled =
            TAIL[1..].iter().fold(t * TAIL[0], |sum, &coefficient| (sum + coefficient) * t);
        x.greater(1).choose(scaled * (-(x * x)).apply(Op::Exp), x.like(1.0) - x.apply(Op::Erf))
    })
}

/// `exp(x) - 1`, in a form that keeps its precision near 0.
pub fn expm1(x: Val<'_>) -> Val<'_> {
    (x * 0.5).apply(Op::Tanh) * (x.apply(Op::Exp) + 1)
}

/// Near 0, where `1 + x` would round `x` away, this is a series.
fn log1p(x: Val<'_>) -> Val<'_> {
    let x = x.widened();
    let series = x * ((x * ((x * ((x * -0.25) + 1.0 / 3.0)) - 0.5)) + 1);
    let limit = if x.dtype() == DType::F64 { 1e-3 } else { 3e-2 };
    x.apply(Op::Abs).less(limit).choose(series, (x + 1).apply(Op::Log))
}

fn log_add_exp<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    // Equal infinities have no difference.
    let distance = a.equal(b).choose(0, (a - b).apply(Op::Abs));
    a.max(b) + (-distance).apply(Op::Softplus)
}

/// Squares only a ratio, which cannot overflow or vanish too early.
pub fn hypot<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    let a = a.widened().apply(Op::Abs);
    let b = b.widened().apply(Op::Abs);
    let ratio = a.equal(b).choose(1, a.min(b) / a.max(b));
    let length = a.max(b) * (ratio * ratio + 1).apply(Op::Sqrt);
    (a.equal(f64::INFINITY) | b.equal(f64::INFINITY)).choose(f64::INFINITY, length)
}

/// Whether the sign bit is set. The reciprocal shows the sign of a zero.
pub fn is_negative(x: Val<'_>) -> Val<'_> {
    x.less(0) | x.apply(Op::Reciprocal).less(0)
}

pub fn atan2<'a>(y: Val<'a>, x: Val<'a>) -> Val<'a> {
    // Two zeros or two infinities have no quotient.
    let diagonal = y.apply(Op::Abs).equal(x.apply(Op::Abs));
    let angle = diagonal.choose(y.apply(Op::Sign) * x.apply(Op::Sign), y / x).apply(Op::Atan);
    is_negative(x).choose(angle + is_negative(y).choose(y.like(-PI), PI), angle)
}
