//! Comparisons, Boolean and bitwise operators, and selection by a mask.

use graphlathe_ir::DType;

use super::arithmetic::floor_divide;
use super::{Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::{Arg, Call};

pub const RULES: &[Rule] = &[
    one("eq _operator.eq", |c| compare(c, "Equal")),
    one("ne not_equal _operator.ne", |c| Ok(!compare(c, "Equal")?)),
    one("lt less _operator.lt", |c| compare(c, "Less")),
    one("le less_equal _operator.le", |c| compare(c, "LessOrEqual")),
    one("gt greater _operator.gt", |c| compare(c, "Greater")),
    one("ge greater_equal _operator.ge", |c| compare(c, "GreaterOrEqual")),
    one("logical_and", |c| Ok(truth(c, 0)? & truth(c, 1)?)),
    one("logical_or", |c| Ok(truth(c, 0)? | truth(c, 1)?)),
    one("logical_xor", |c| Ok(truth(c, 0)?.combine("Xor", truth(c, 1)?))),
    one("logical_not torch.sym_not", |c| Ok(!truth(c, 0)?)),
    one("bitwise_and __and__ _operator.and_", |c| {
        Ok(c.typed(0)?.combine(&bitwise(c, "And"), c.typed(1)?))
    }),
    one("bitwise_or __or__ _operator.or_", |c| {
        Ok(c.typed(0)?.combine(&bitwise(c, "Or"), c.typed(1)?))
    }),
    one("bitwise_xor __xor__", |c| Ok(c.typed(0)?.combine(&bitwise(c, "Xor"), c.typed(1)?))),
    one("bitwise_not", |c| Ok(c.typed(0)?.apply(&bitwise(c, "Not")))),
    one("bitwise_left_shift __lshift__ _operator.lshift", |c| shift(c, |x, factor| x * factor)),
    one("bitwise_right_shift __rshift__ _operator.rshift", |c| shift(c, floor_divide)),
    one("isnan", |c| Ok(as_float(c)?.apply("IsNaN"))),
    one("isinf", |c| Ok(as_float(c)?.apply("IsInf"))),
    one("isposinf", |c| Ok(as_float(c)?.equal(f64::INFINITY))),
    one("isneginf", |c| Ok(as_float(c)?.equal(f64::NEG_INFINITY))),
    one("isfinite", |c| Ok(as_float(c)?.apply("Abs").less(f64::INFINITY))),
    one("isin", is_in),
    many("where torch.sym_ite", select),
    one("masked_fill", |c| Ok(truth(c, 1)?.choose(c.typed(2)?, c.typed(0)?))),
];

/// The type that PyTorch promotes the first two arguments to. Python numbers count least and
/// tensors with axes most; one that counts less decides only if it is of a higher kind.
pub fn promoted(c: &Call<'_>) -> Option<DType> {
    let weighed = |position: usize| {
        Some(match *c.arg(position)? {
            Arg::Tensor(value, _) => (if value.rank() > 0 { 2 } else { 1 }, value.dtype()),
            Arg::Symbol(value) => (0, value.dtype()),
            Arg::Bool(_) => (0, DType::Bool),
            Arg::Int(_) => (0, DType::I64),
            _ => (0, DType::F64),
        })
    };
    let (a, b) = (weighed(0)?, weighed(1)?);
    let ((major_weight, major), (minor_weight, minor)) = (a.max(b), a.min(b));
    Some(match minor_weight {
        _ if major_weight == minor_weight => join(major, minor),
        _ if kind(minor) <= kind(major) => major,
        0 if minor.is_float() => DType::F32,
        _ => minor,
    })
}

fn kind(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

/// The narrowest type that holds both.
pub fn join(a: DType, b: DType) -> DType {
    match (a.min(b), a.max(b)) {
        (DType::F16, DType::BF16) => DType::F32,
        (DType::U8, DType::I8) => DType::I16,
        _ => std::cmp::max_by_key(a, b, |&dtype| (kind(dtype), dtype.bits())),
    }
}

fn compare<'a>(c: &Call<'a>, name: &str) -> One<'a> {
    let (a, b) = (c.val(0)?, c.val(1)?);
    let dtype = promoted(c).unwrap_or(a.dtype());
    Ok(a.cast(dtype).combine(name, b.cast(dtype)))
}

fn truth<'a>(c: &Call<'a>, position: usize) -> One<'a> {
    Ok(c.val(position)?.cast(DType::Bool))
}

fn bitwise(c: &Call<'_>, name: &str) -> String {
    if c.dtype() == DType::Bool { name.into() } else { format!("Bitwise{name}") }
}

/// Applies a power of two, since BitShift takes no signed integers. An i64 holds 2^62 at most, so
/// a longer shift takes two steps.
fn shift<'a>(c: &Call<'a>, apply: fn(Val<'a>, Val<'a>) -> Val<'a>) -> One<'a> {
    let (x, bits) = (c.val(0)?.cast(DType::I64), c.val(1)?.cast(DType::I64));
    if let Some(bits @ 0..=62) = bits.fixed() {
        return Ok(apply(x, c.builder.int(1 << bits)));
    }
    // To PyTorch a negative count shifts everything out.
    let bits = (bits.less(0) | bits.greater(64)).choose(64, bits);
    let first = bits.min(62);
    Ok([first, bits - first].into_iter().fold(x, |x, bits| apply(x, c.builder.int(2).pow(bits))))
}

fn as_float<'a>(c: &Call<'a>) -> One<'a> {
    c.val(0).map(|x| if x.dtype().is_float() { x } else { x.cast(DType::F32) })
}

fn is_in<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore("assume_unique");
    let (x, set) = (c.val(0)?, c.val(1)?);
    let dtype = promoted(c).unwrap_or(x.dtype());
    let matches = x.cast(dtype).unsqueeze(-1).equal(set.cast(dtype).flat());
    let found = super::reductions::any(matches, &[-1], false);
    Ok(if c.flag("invert")? { !found } else { found })
}

/// With a condition alone, `where` lists the coordinates at which it holds.
fn select<'a>(c: &Call<'a>) -> Many<'a> {
    if !c.has(1) {
        return Ok(super::indexing::coordinates(c.val(0)?));
    }
    let (condition, yes, no): (_, Val, Val) = (truth(c, 0)?, c.typed(1)?, c.typed(2)?);
    Ok(vec![match c.dtype() {
        DType::Bool => (condition & yes) | (!condition & no),
        _ => condition.choose(yes, no),
    }])
}
