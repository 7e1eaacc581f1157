//! Elementwise arithmetic, on tensors and on Python numbers.

use std::f64::consts::{LN_2, LN_10, PI};

use graphlathe_ir::{DType, Op, op};

use super::division::truncate;
use super::integers::power;
use super::promotion::{operands, three_operands};
use super::rule::{One, Rule, one};
use super::special::is_negative;
use crate::build::Val;
use crate::call::Call;

pub const RULES: &[Rule] = &[
    one("add _operator.add", |c| with_alpha(c, |a, b| a + b)),
    one("sub subtract _operator.sub", |c| with_alpha(c, |a, b| a - b)),
    one("rsub", |c| {
        let (a, b) = operands(c)?;
        Ok(b - times(c, a, "alpha")?)
    }),
    one("mul multiply _operator.mul", |c| operands(c).map(|(a, b)| a * b)),
    one("pow float_power", |c| operands(c).map(|(a, b)| power(a, b))),
    one("_operator.pow", |c| operands(c).map(|(a, b)| a.pow(b))),
    one("maximum torch.sym_max", |c| Ok(c.typed(0)?.max(c.typed(1)?))),
    one("minimum torch.sym_min", |c| Ok(c.typed(0)?.min(c.typed(1)?))),
    one("fmax", |c| operands(c).map(|(a, b)| (a.less(b) | !a.equal(a)).choose(b, a))),
    one("fmin", |c| operands(c).map(|(a, b)| (a.greater(b) | !a.equal(a)).choose(b, a))),
    one("copysign", |c| {
        operands(c).map(|(a, b)| a.apply(Op::Abs) * is_negative(b).choose(a.like(-1.0), 1))
    }),
    one("clamp clip clamp_min clamp_max", |c| clamp(c, c.opt("min")?, c.opt("max")?)),
    one("addcmul", |c| {
        let [x, a, b] = three_operands(c)?;
        Ok(x + times(c, a, "value")? * b)
    }),
    one("addcdiv", |c| {
        let [x, a, b] = three_operands(c)?;
        Ok(x + times(c, a, "value")? / b)
    }),
    one("lerp", lerp),
    one("xlogy", |c| {
        operands(c).map(|(a, b)| (a.equal(0) & b.equal(b)).choose(0, a * b.apply(Op::Log)))
    }),
    one("torch.sym_sum", |c| Ok(c.vals(0)?.into_iter().fold(c.scalar(0.0), |a, b| a + b))),
    one("abs absolute _operator.abs", |c| unary(c, Op::Abs)),
    one("neg negative _operator.neg", |c| unary(c, Op::Neg)),
    one("sign sgn", |c| c.typed(0).map(sign)),
    one("reciprocal", |c| unary(c, Op::Reciprocal)),
    one("sqrt torch._sym_sqrt", |c| unary(c, Op::Sqrt)),
    one("rsqrt", |c| Ok(unary(c, Op::Sqrt)?.apply(Op::Reciprocal))),
    one("square", |c| c.typed(0).map(|x| x * x)),
    one("exp", |c| unary(c, Op::Exp)),
    one("exp2", |c| Ok(c.scalar(2.0).pow(c.typed(0)?))),
    one("log", |c| unary(c, Op::Log)),
    one("log2", |c| Ok(unary(c, Op::Log)? / LN_2)),
    one("log10", |c| Ok(unary(c, Op::Log)? / LN_10)),
    one("erf special_erf", |c| unary(c, Op::Erf)),
    one("sin", |c| unary(c, Op::Sin)),
    one("cos", |c| unary(c, Op::Cos)),
    one("tan", |c| unary(c, Op::Tan)),
    one("sinh", |c| unary(c, Op::Sinh)),
    one("cosh", |c| unary(c, Op::Cosh)),
    one("asin arcsin", |c| unary(c, Op::Asin)),
    one("acos arccos", |c| unary(c, Op::Acos)),
    one("atan arctan", |c| unary(c, Op::Atan)),
    one("asinh arcsinh", |c| unary(c, Op::Asinh)),
    one("acosh arccosh", |c| unary(c, Op::Acosh)),
    one("atanh arctanh", |c| unary(c, Op::Atanh)),
    one("sinc", |c| {
        let x = c.typed(0)? * PI;
        Ok(x.equal(0).choose(1, x.apply(Op::Sin) / x))
    }),
    one("deg2rad", |c| Ok(c.typed(0)? * (PI / 180.0))),
    one("rad2deg", |c| Ok(c.typed(0)? * (180.0 / PI))),
    one("floor math.floor", |c| Ok(rounded(c.val(0)?, Op::Floor))),
    one("ceil math.ceil", |c| Ok(rounded(c.val(0)?, Op::Ceil))),
    one("round builtins.round", round),
    one("trunc fix", |c| c.val(0).map(truncate)),
    one("frac", |c| c.val(0).map(|x| x - truncate(x))),
    one("torch.sym_float torch.sym_int math.trunc _operator.pos", |c| c.typed(0)),
    one("nan_to_num", nan_to_num),
];

/// Applies `op` to the first argument, in the type of the result.
pub fn unary<'a>(c: &Call<'a>, op: Op) -> One<'a> {
    Ok(c.typed(0)?.apply(op))
}

/// Starts from the nearer end, so that a weight of 1 gives `end` whatever `start` is.
fn lerp<'a>(c: &Call<'a>) -> One<'a> {
    let [start, end, weight] = three_operands(c)?;
    let span = end - start;
    Ok(match weight.item() {
        Some(-0.5..0.5) => start + weight * span,
        Some(number) if weight.rank() == 0 => end + span * (number - 1.0),
        _ => {
            let is_near_start = weight.apply(Op::Abs).less(0.5);
            is_near_start.choose(start, end) + is_near_start.choose(weight, weight - 1) * span
        }
    })
}

/// `x` times an argument that is 1 by default.
pub fn times<'a>(c: &Call<'a>, x: Val<'a>, name: &str) -> One<'a> {
    Ok(match c.opt::<Val>(name)? {
        Some(factor) if factor.item() != Some(1.0) => x * factor.cast(x.dtype()),
        _ => x,
    })
}

fn with_alpha<'a>(c: &Call<'a>, combine: fn(Val<'a>, Val<'a>) -> Val<'a>) -> One<'a> {
    let (a, b) = operands(c)?;
    Ok(combine(a, times(c, b, "alpha")?))
}

/// The first argument, between limits. It is clamped in i64 if its own integer type may not hold
/// a limit.
pub fn clamp<'a>(c: &Call<'a>, low: Option<Val<'a>>, high: Option<Val<'a>>) -> One<'a> {
    let needs_i64 = low.iter().chain(&high).any(|&limit| may_overflow(limit, c.dtype()));
    let dtype = if needs_i64 { DType::I64 } else { c.dtype() };
    let mut x = c.val(0)?.cast(dtype);
    let low = low.map(|low| low.cast(dtype));
    let high = high.map(|high| high.cast(dtype));
    if let (Some(low), Some(high)) = (low, high)
        && low.rank() == 0
        && high.rank() == 0
    {
        return Ok(op!(x.builder, Clip(x, low, high)));
    }
    if let Some(low) = low {
        x = x.max(low);
    }
    if let Some(high) = high {
        x = x.min(high);
    }
    Ok(x)
}

/// Whether `dtype` is an integer type that may not hold `limit`.
fn may_overflow(limit: Val<'_>, dtype: DType) -> bool {
    let Some((least, most)) = dtype.integer_range() else { return false };
    match limit.fixed() {
        Some(limit) => !(least..=most).contains(&limit.into()),
        None => limit.rank() > 0 && limit.dtype() != dtype,
    }
}

fn rounded<'a>(x: Val<'a>, op: Op) -> Val<'a> {
    if x.dtype().is_float() { x.apply(op) } else { x }
}

fn round<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let decimals = c.or(1, 0i64)?;
    let unit = 10f64.powf(decimals.abs() as f64);
    Ok(match decimals {
        0 => rounded(x, Op::Round),
        1.. => (x.widened() * unit).apply(Op::Round) / unit,
        _ => (x.widened() / unit).apply(Op::Round) * unit,
    })
}

/// To PyTorch the sign of NaN is 0.
fn sign(x: Val<'_>) -> Val<'_> {
    if x.bounds().nan { x.apply(Op::IsNaN).choose(0, x.apply(Op::Sign)) } else { x.apply(Op::Sign) }
}

/// The top of a float type's range.
pub struct LargestFloat {
    /// The largest finite number.
    pub value: f64,
    /// Its distance from the number before it.
    pub step: f64,
}

/// `None` for a type that is not a float of at least 16 bits.
pub fn largest_float(dtype: DType) -> Option<LargestFloat> {
    let (exponent, digits) = match dtype {
        DType::F16 => (15, 10),
        DType::BF16 => (127, 7),
        DType::F32 => (127, 23),
        DType::F64 => (1023, 52),
        _ => return None,
    };
    Some(LargestFloat {
        value: (2.0 - 2f64.powi(-digits)) * 2f64.powi(exponent),
        step: 2f64.powi(exponent - digits),
    })
}

fn nan_to_num<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let Some(largest) = largest_float(x.dtype()) else {
        c.ignore(&["nan", "posinf", "neginf"]);
        return Ok(x);
    };
    let nan = c.or("nan", 0.0)?;
    let high = c.or("posinf", largest.value)?;
    let low = c.or("neginf", -largest.value)?;
    let finite = x.equal(f64::INFINITY).choose(high, x.equal(f64::NEG_INFINITY).choose(low, x));
    Ok(x.apply(Op::IsNaN).choose(nan, finite))
}
