//! Comparisons, Boolean and bitwise operators, and selection by a mask.

use graphlathe_ir::{DType, Op};

use super::arithmetic::unary;
use super::division::floor_divide;
use super::indexing::coordinates;
use super::promotion::promoted;
use super::rule::{Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::Call;

pub const RULES: &[Rule] = &[
    one("eq _operator.eq", |c| compare(c, Op::Equal)),
    one("ne not_equal _operator.ne", |c| Ok(!compare(c, Op::Equal)?)),
    one("lt less _operator.lt", |c| compare(c, Op::Less)),
    one("le less_equal _operator.le", |c| compare(c, Op::LessOrEqual)),
    one("gt greater _operator.gt", |c| compare(c, Op::Greater)),
    one("ge greater_equal _operator.ge", |c| compare(c, Op::GreaterOrEqual)),
    one("logical_and", |c| Ok(as_bool(c, 0)? & as_bool(c, 1)?)),
    one("logical_or", |c| Ok(as_bool(c, 0)? | as_bool(c, 1)?)),
    one("logical_xor", |c| Ok(as_bool(c, 0)?.combine(Op::Xor, as_bool(c, 1)?))),
    one("logical_not torch.sym_not", |c| Ok(!as_bool(c, 0)?)),
    one("bitwise_and __and__ _operator.and_", |c| bitwise(c, Op::And, Op::BitwiseAnd)),
    one("bitwise_or __or__ _operator.or_", |c| bitwise(c, Op::Or, Op::BitwiseOr)),
    one("bitwise_xor __xor__", |c| bitwise(c, Op::Xor, Op::BitwiseXor)),
    one("bitwise_not", |c| {
        unary(c, if c.dtype() == DType::Bool { Op::Not } else { Op::BitwiseNot })
    }),
    one("bitwise_left_shift __lshift__ _operator.lshift", |c| shift(c, |x, factor| x * factor)),
    one("bitwise_right_shift __rshift__ _operator.rshift", |c| shift(c, floor_divide)),
    one("isnan", |c| Ok(as_float(c)?.apply(Op::IsNaN))),
    one("isinf", |c| Ok(as_float(c)?.apply(Op::IsInf))),
    one("isposinf", |c| Ok(as_float(c)?.equal(f64::INFINITY))),
    one("isneginf", |c| Ok(as_float(c)?.equal(f64::NEG_INFINITY))),
    one("isfinite", |c| Ok(as_float(c)?.apply(Op::Abs).less(f64::INFINITY))),
    one("isin", is_in),
    many("where torch.sym_ite", select),
    one("masked_fill", |c| Ok(as_bool(c, 1)?.choose(c.typed(2)?, c.typed(0)?))),
];

fn compare<'a>(c: &Call<'a>, op: Op) -> One<'a> {
    let a = c.val(0)?;
    let b = c.val(1)?;
    let dtype = promoted(c).unwrap_or(a.dtype());
    Ok(a.cast(dtype).combine(op, b.cast(dtype)))
}

fn as_bool<'a>(c: &Call<'a>, position: usize) -> One<'a> {
    Ok(c.val(position)?.cast(DType::Bool))
}

/// ONNX has one operator for bools and another for integers.
fn bitwise<'a>(c: &Call<'a>, for_bools: Op, for_integers: Op) -> One<'a> {
    let op = if c.dtype() == DType::Bool { for_bools } else { for_integers };
    Ok(c.typed(0)?.combine(op, c.typed(1)?))
}

/// Applies a power of two, since BitShift takes no signed integers. An i64 holds 2^62 at most, so
/// a longer shift takes two steps.
fn shift<'a>(c: &Call<'a>, apply: fn(Val<'a>, Val<'a>) -> Val<'a>) -> One<'a> {
    let x = c.val(0)?.cast(DType::I64);
    let bits = c.val(1)?.cast(DType::I64);
    if let Some(bits @ 0..=62) = bits.fixed() {
        return Ok(apply(x, c.builder.int(1 << bits)));
    }
    // To PyTorch a negative count shifts everything out.
    let bits = (bits.less(0) | bits.greater(64)).choose(64, bits);
    let first = bits.min(62);
    let second = bits - first;
    let step = |x, bits| apply(x, c.builder.int(2).pow(bits));
    Ok(step(step(x, first), second))
}

fn as_float<'a>(c: &Call<'a>) -> One<'a> {
    c.val(0).map(|x| if x.dtype().is_float() { x } else { x.cast(DType::F32) })
}

fn is_in<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore(&["assume_unique"]);
    let x = c.val(0)?;
    let set = c.val(1)?;
    let dtype = promoted(c).unwrap_or(x.dtype());
    let matches = x.cast(dtype).unsqueeze(-1).equal(set.cast(dtype).flat());
    let found = matches.any(&[-1], false);
    Ok(if c.flag("invert")? { !found } else { found })
}

/// With a condition alone, `where` lists the coordinates at which it holds.
fn select<'a>(c: &Call<'a>) -> Many<'a> {
    if !c.has(1) {
        return Ok(coordinates(c.val(0)?));
    }
    let condition = as_bool(c, 0)?;
    let yes = c.typed(1)?;
    let no = c.typed(2)?;
    Ok(vec![match c.dtype() {
        DType::Bool => (condition & yes) | (!condition & no),
        _ => condition.choose(yes, no),
    }])
}
