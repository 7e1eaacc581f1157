//! Elementwise arithmetic, on tensors and on Python numbers.

use std::f64::consts::{LN_2, LN_10, PI};

use graphlathe_ir::DType;

use super::integers::power;
use super::logic::{join, promoted};
use super::{One, Rule, one};
use crate::build::{Val, op};
use crate::call::{Arg, Call, Lowered};

pub const RULES: &[Rule] = &[
    one("add _operator.add", |c| with_alpha(c, |a, b| a + b)),
    one("sub subtract _operator.sub", |c| with_alpha(c, |a, b| a - b)),
    one("rsub", |c| operands(c).and_then(|(a, b)| Ok(b - times(c, a, "alpha")?))),
    one("mul multiply _operator.mul", |c| operands(c).map(|(a, b)| a * b)),
    one("div divide true_divide _operator.truediv", divide),
    one("floor_divide _operator.floordiv", |c| operands(c).map(|(a, b)| floor_divide(a, b))),
    one("remainder _operator.mod", |c| operands(c).map(|(a, b)| remainder(a, b))),
    one("fmod", |c| operands(c).map(|(a, b)| fmod(a, b))),
    one("pow float_power", |c| operands(c).map(|(a, b)| power(a, b))),
    one("_operator.pow", |c| operands(c).map(|(a, b)| a.pow(b))),
    one("maximum torch.sym_max", |c| Ok(c.typed(0)?.max(c.typed(1)?))),
    one("minimum torch.sym_min", |c| Ok(c.typed(0)?.min(c.typed(1)?))),
    one("fmax", |c| operands(c).map(|(a, b)| (a.less(b) | !a.equal(a)).choose(b, a))),
    one("fmin", |c| operands(c).map(|(a, b)| (a.greater(b) | !a.equal(a)).choose(b, a))),
    one("copysign", |c| {
        operands(c).map(|(a, b)| a.apply("Abs") * is_negative(b).choose(a.like(-1.0), 1))
    }),
    one("clamp clip clamp_min clamp_max", |c| clamp(c, c.opt("min")?, c.opt("max")?)),
    one("addcmul", |c| three_operands(c).and_then(|[x, a, b]| Ok(x + times(c, a, "value")? * b))),
    one("addcdiv", |c| three_operands(c).and_then(|[x, a, b]| Ok(x + times(c, a, "value")? / b))),
    one("lerp", lerp),
    one("atan2 arctan2", |c| operands(c).map(|(y, x)| atan2(y, x))),
    one("hypot", |c| operands(c).map(|(a, b)| hypot(a, b))),
    one("logaddexp", |c| operands(c).map(|(a, b)| log_add_exp(a, b))),
    one("xlogy", |c| {
        operands(c).map(|(a, b)| (a.equal(0) & b.equal(b)).choose(0, a * b.apply("Log")))
    }),
    one("torch.sym_sum", |c| Ok(c.vals(0)?.into_iter().fold(c.scalar(0.0), |a, b| a + b))),
    one("abs absolute _operator.abs", |c| unary(c, "Abs")),
    one("neg negative _operator.neg", |c| unary(c, "Neg")),
    one("sign sgn", |c| c.typed(0).map(sign)),
    one("reciprocal", |c| unary(c, "Reciprocal")),
    one("sqrt torch._sym_sqrt", |c| unary(c, "Sqrt")),
    one("rsqrt", |c| Ok(unary(c, "Sqrt")?.apply("Reciprocal"))),
    one("square", |c| c.typed(0).map(|x| x * x)),
    one("exp", |c| unary(c, "Exp")),
    one("exp2", |c| Ok(c.scalar(2.0).pow(c.typed(0)?))),
    one("expm1 special_expm1", |c| c.typed(0).map(expm1)),
    one("log", |c| unary(c, "Log")),
    one("log2", |c| Ok(unary(c, "Log")? / LN_2)),
    one("log10", |c| Ok(unary(c, "Log")? / LN_10)),
    one("log1p special_log1p", |c| c.typed(0).map(log1p)),
    one("erf special_erf", |c| unary(c, "Erf")),
    one("erfc special_erfc", |c| c.typed(0).map(erfc)),
    one("sin", |c| unary(c, "Sin")),
    one("cos", |c| unary(c, "Cos")),
    one("tan", |c| unary(c, "Tan")),
    one("sinh", |c| unary(c, "Sinh")),
    one("cosh", |c| unary(c, "Cosh")),
    one("asin arcsin", |c| unary(c, "Asin")),
    one("acos arccos", |c| unary(c, "Acos")),
    one("atan arctan", |c| unary(c, "Atan")),
    one("asinh arcsinh", |c| unary(c, "Asinh")),
    one("acosh arccosh", |c| unary(c, "Acosh")),
    one("atanh arctanh", |c| unary(c, "Atanh")),
    one("sinc", |c| Ok(c.typed(0)? * PI).map(|x| x.equal(0).choose(1, x.apply("Sin") / x))),
    one("deg2rad", |c| Ok(c.typed(0)? * (PI / 180.0))),
    one("rad2deg", |c| Ok(c.typed(0)? * (180.0 / PI))),
    one("floor math.floor", |c| Ok(rounded(c.val(0)?, "Floor"))),
    one("ceil math.ceil", |c| Ok(rounded(c.val(0)?, "Ceil"))),
    one("round builtins.round", round),
    one("trunc fix", |c| c.val(0).map(truncate)),
    one("frac", |c| c.val(0).map(|x| x - truncate(x))),
    one("torch.sym_float torch.sym_int math.trunc _operator.pos", |c| c.typed(0)),
    one("nan_to_num", nan_to_num),
];

pub fn unary<'a>(c: &Call<'a>, name: &str) -> One<'a> {
    Ok(c.typed(0)?.apply(name))
}

/// The first two arguments, in the type that PyTorch computes in. It does not round a number
/// or a scalar tensor to a half type, so one that such a type cannot nearly hold makes the operator run in f32.
fn operands<'a>(c: &Call<'a>) -> Lowered<(Val<'a>, Val<'a>)> {
    const F16_NORMAL: std::ops::RangeInclusive<f64> = 6.2e-5..=65504.0;
    let unfit = |position: usize| match c.arg(position) {
        Some(Arg::Float(number)) => number.is_normal() && !F16_NORMAL.contains(&number.abs()),
        Some(Arg::Int(number)) => number.unsigned_abs() > 65504,
        Some(Arg::Tensor(x, _)) => x.rank() == 0 && x.dtype() != DType::F16,
        other => matches!(other, Some(Arg::Symbol(_))),
    };
    let wide = c.dtype() == DType::F16 && (unfit(0) || unfit(1));
    let dtype = if wide { DType::F32 } else { c.dtype() };
    // An in-place operator computes in the promoted type too, and only then narrows.
    let dtype = promoted(c)
        .filter(|d| d.is_float() == dtype.is_float() && d.bits() > dtype.bits())
        .unwrap_or(dtype);
    Ok((c.val(0)?.cast(dtype), c.val(1)?.cast(dtype)))
}

/// The first three arguments, in the type that holds them all. An in-place operator narrows only
/// its result, and a half type is computed in f32.
fn three_operands<'a>(c: &Call<'a>) -> Lowered<[Val<'a>; 3]> {
    let operands = [c.val(0)?, c.val(1)?, c.val(2)?];
    let with_axes = operands.iter().filter(|x| x.rank() > 0).map(|x| x.dtype());
    let dtype = with_axes.fold(c.dtype(), join);
    Ok(operands.map(|x| x.cast(if dtype.is_half() { DType::F32 } else { dtype })))
}

/// Starts from the nearer end, so that a weight of 1 gives `end` whatever `start` is.
fn lerp<'a>(c: &Call<'a>) -> One<'a> {
    let [start, end, weight] = three_operands(c)?;
    let span = end - start;
    Ok(match weight.item() {
        Some(-0.5..0.5) => start + weight * span,
        Some(number) if weight.rank() == 0 => end + span * (number - 1.0),
        _ => {
            let is_near_start = weight.apply("Abs").less(0.5);
            is_near_start.choose(start, end) + is_near_start.choose(weight, weight - 1) * span
        }
    })
}

/// `x` times an argument that is 1 by default.
pub fn times<'a>(c: &Call<'a>, x: Val<'a>, name: &str) -> One<'a> {
    let factor = c.opt::<Val>(name)?.filter(|factor| factor.item() != Some(1.0));
    Ok(factor.map_or(x, |factor| x * factor.cast(x.dtype())))
}

fn with_alpha<'a>(c: &Call<'a>, combine: fn(Val<'a>, Val<'a>) -> Val<'a>) -> One<'a> {
    let (a, b) = operands(c)?;
    Ok(combine(a, times(c, b, "alpha")?))
}

fn divide<'a>(c: &Call<'a>) -> One<'a> {
    let (a, b) = operands(c)?;
    match c.opt("rounding_mode")? {
        None => Ok(a / b),
        Some("trunc") => Ok(truncate(a / b)),
        Some("floor") => Ok(floor_divide(a, b)),
        Some(mode) => Err(format!("the rounding mode {mode:?} is not known")),
    }
}

/// Not the floor of the rounded quotient, which makes `1 // 0.1` 10 where PyTorch gives 9.
pub fn floor_divide<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    if a.dtype().is_float() {
        let rest = fmod(a, b);
        let whole = ((a - rest) / b).apply("Round");
        return b.equal(0).choose(a / b, whole - is_against(rest, b).cast(a.dtype()));
    }
    let natural = a.symbolic().is_non_negative() && b.symbolic().is_non_negative();
    let truncated = a / b;
    // Taking the remainder off `a` first could overflow.
    let was_raised = || !remainder(a, b).equal(a - truncated * b);
    if natural { truncated } else { truncated - was_raised().cast(a.dtype()) }
}

/// Whether the two have opposite signs.
fn is_against<'a>(rest: Val<'a>, divisor: Val<'a>) -> Val<'a> {
    (rest * divisor.apply("Sign")).less(0)
}

/// Has the sign of `a`.
fn fmod<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    if a.dtype().is_float() { op!(Mod(a, b; fmod = 1)) } else { a - a / b * b }
}

/// Has the sign of `b`.
pub fn remainder<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    if !a.dtype().is_float() {
        return op!(Mod(a, b));
    }
    let rest = fmod(a, b);
    is_against(rest, b).choose(rest + b, rest)
}

/// The first argument, between limits that an integer type of its own need not hold.
pub fn clamp<'a>(c: &Call<'a>, low: Option<Val<'a>>, high: Option<Val<'a>>) -> One<'a> {
    let exceeds = |limit: &Val<'a>| {
        c.dtype().integer_range().is_some_and(|(least, most)| match limit.fixed() {
            Some(limit) => !(least..=most).contains(&limit.into()),
            None => limit.rank() > 0 && limit.dtype() != c.dtype(),
        })
    };
    let dtype = if low.iter().chain(&high).any(exceeds) { DType::I64 } else { c.dtype() };
    let (x, [low, high]) =
        (c.val(0)?.cast(dtype), [low, high].map(|limit| Some(limit?.cast(dtype))));
    Ok(match low.zip(high) {
        Some((low, high)) if low.rank() == 0 && high.rank() == 0 => op!(Clip(x, low, high)),
        _ => {
            let raised = low.map_or(x, |low| x.max(low));
            high.map_or(raised, |high| raised.min(high))
        }
    })
}

fn rounded<'a>(x: Val<'a>, name: &str) -> Val<'a> {
    if x.dtype().is_float() { x.apply(name) } else { x }
}

fn truncate(x: Val<'_>) -> Val<'_> {
    if x.dtype().is_float() { x.less(0).choose(x.apply("Ceil"), x.apply("Floor")) } else { x }
}

fn round<'a>(c: &Call<'a>) -> One<'a> {
    let (x, decimals) = (c.val(0)?, c.or(1, 0i64)?);
    let unit = 10f64.powf(decimals.abs() as f64);
    Ok(match decimals {
        0 => rounded(x, "Round"),
        1.. => op!(Round(x.widened() * unit)) / unit,
        _ => op!(Round(x.widened() / unit)) * unit,
    })
}

/// To PyTorch the sign of NaN is 0.
fn sign(x: Val<'_>) -> Val<'_> {
    if x.bounds().nan { x.apply("IsNaN").choose(0, x.apply("Sign")) } else { x.apply("Sign") }
}

fn erfc(x: Val<'_>) -> Val<'_> {
    // A least-squares fit of `erfc(x) * exp(x^2) / t` in `t = 1 / (x + 2)`, with the highest power
    // first. It is right to 1e-7 from 1 to 10.5, where f32 ends.
    const TAIL: [f64; 8] =
        [25.170543, -30.685122, 6.2745774, 1.6424374, 2.9161091, 1.9699441, 1.1284774, 0.56418955];
    (x.like(1.0) - x.apply("Erf")).or_accurate(|| {
        let x = x.widened();
        let t = (x.max(1) + 2).apply("Reciprocal");
        let scaled =
            TAIL[1..].iter().fold(t * TAIL[0], |sum, &coefficient| (sum + coefficient) * t);
        x.greater(1).choose(scaled * (-(x * x)).apply("Exp"), x.like(1.0) - x.apply("Erf"))
    })
}

/// Keeps its precision near 0, unlike `exp(x) - 1`.
pub fn expm1(x: Val<'_>) -> Val<'_> {
    (x * 0.5).apply("Tanh") * (x.apply("Exp") + 1)
}

/// Near 0, where `1 + x` would round `x` away, this is a series.
fn log1p(x: Val<'_>) -> Val<'_> {
    let x = x.widened();
    let series = x * ((x * ((x * ((x * -0.25) + 1.0 / 3.0)) - 0.5)) + 1);
    let limit = if x.dtype() == DType::F64 { 1e-3 } else { 3e-2 };
    x.apply("Abs").less(limit).choose(series, (x + 1).apply("Log"))
}

fn log_add_exp<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    // Equal infinities have no difference.
    let distance = a.equal(b).choose(0, (a - b).apply("Abs"));
    a.max(b) + (-distance).apply("Softplus")
}

/// Squares only a ratio, which cannot overflow or vanish too early.
pub fn hypot<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    let (a, b) = (a.widened().apply("Abs"), b.widened().apply("Abs"));
    let ratio = a.equal(b).choose(1, a.min(b) / a.max(b));
    let length = a.max(b) * (ratio * ratio + 1).apply("Sqrt");
    (a.equal(f64::INFINITY) | b.equal(f64::INFINITY)).choose(f64::INFINITY, length)
}

/// The reciprocal shows the sign of a zero.
fn is_negative(x: Val<'_>) -> Val<'_> {
    x.less(0) | x.apply("Reciprocal").less(0)
}

pub fn atan2<'a>(y: Val<'a>, x: Val<'a>) -> Val<'a> {
    // Two zeros or two infinities have no quotient.
    let diagonal = y.apply("Abs").equal(x.apply("Abs"));
    let angle = diagonal.choose(y.apply("Sign") * x.apply("Sign"), y / x).apply("Atan");
    is_negative(x).choose(angle + is_negative(y).choose(y.like(-PI), PI), angle)
}

/// The largest finite number of a float type, and its distance from the one before.
pub fn largest_float(dtype: DType) -> Option<(f64, f64)> {
    let (exponent, digits) = match dtype {
        DType::F16 => (15, 10),
        DType::BF16 => (127, 7),
        DType::F32 => (127, 23),
        DType::F64 => (1023, 52),
        _ => return None,
    };
    Some(((2.0 - 2f64.powi(-digits)) * 2f64.powi(exponent), 2f64.powi(exponent - digits)))
}

fn nan_to_num<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let Some((largest, _)) = largest_float(x.dtype()) else {
        c.ignore("nan posinf neginf");
        return Ok(x);
    };
    let (nan, high, low) = (c.or("nan", 0.0)?, c.or("posinf", largest)?, c.or("neginf", -largest)?);
    let finite = x.equal(f64::INFINITY).choose(high, x.equal(f64::NEG_INFINITY).choose(low, x));
    Ok(x.apply("IsNaN").choose(nan, finite))
}
