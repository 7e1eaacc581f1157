//! Reductions, sorting and searching.

use graphlathe_ir::{DType, Op, attrs};

use super::extremes::{MAXIMUM, MINIMUM, extreme};
use super::integers::{product, sum};
use super::promotion::promoted;
use super::rule::{Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::{Call, Lowered};

pub const RULES: &[Rule] = &[
    one("sum", |c| Ok(sum(c.typed(0)?, &c.reduced_axes()?, c.flag("keepdim")?))),
    one("mean", |c| Ok(mean(c.typed(0)?, &c.reduced_axes()?, c.flag("keepdim")?))),
    one("prod", |c| Ok(product(c.typed(0)?, &c.reduced_axes()?, c.flag("keepdim")?))),
    one("logsumexp special_logsumexp", |c| {
        Ok(c.typed(0)?.reduce(Op::ReduceLogSumExp, &c.reduced_axes()?, c.flag("keepdim")?))
    }),
    one("any", |c| Ok(c.val(0)?.any(&listed_axes(c)?, c.flag("keepdim")?))),
    one("all", |c| {
        let is_zero = !c.val(0)?.cast(DType::Bool);
        Ok(!is_zero.any(&listed_axes(c)?, c.flag("keepdim")?))
    }),
    one("count_nonzero", |c| {
        Ok(c.val(0)?.cast(DType::Bool).cast(DType::I64).reduce(
            Op::ReduceSum,
            &c.reduced_axes()?,
            false,
        ))
    }),
    many("var var_mean", variance),
    many("std std_mean", |c| {
        variance(c).map(|results| vec![results[0].apply(Op::Sqrt), results[1]])
    }),
    one("linalg_vector_norm", |c| norm(c, "ord")),
    one("norm frobenius_norm", |c| norm(c, "p")),
    one("linalg_norm", linalg_norm),
    many("topk", |c| top(c, Some(c.val("k")?), c.or("largest", true)?)),
    many("sort", |c| top(c, None, c.flag("descending")?)),
    one("argsort", |c| Ok(top(c, None, c.flag("descending")?)?[1])),
    one("bucketize", |c| search(c, c.val(1)?, c.val(0)?)),
    one("searchsorted", |c| search(c, c.val(0)?, c.val(1)?)),
];

/// For `any` and `all`, an empty list means no axis.
fn listed_axes(c: &Call<'_>) -> Lowered<Vec<i64>> {
    if c.has("dim") && c.axes("dim")?.is_empty() { Ok(Vec::new()) } else { c.reduced_axes() }
}

/// The mean of nothing is NaN, where ONNX Runtime's ReduceMean gives 0.
pub fn mean<'a>(x: Val<'a>, axes: &[i64], keep: bool) -> Val<'a> {
    if !x.may_be_empty(axes.iter().copied()) {
        return x.reduce(Op::ReduceMean, axes, keep);
    }
    let total = x.widened().reduce(Op::ReduceSum, axes, keep);
    total / x.builder.product(&x.sizes_of(axes.iter().copied())).cast(total.dtype())
}

pub struct Moments<'a> {
    pub mean: Val<'a>,
    /// Without Bessel's correction.
    pub variance: Val<'a>,
}

pub fn moments<'a>(x: Val<'a>, axes: &[i64], keep: bool) -> Moments<'a> {
    let deviation = x - x.reduce(Op::ReduceMean, axes, true);
    Moments { mean: mean(x, axes, keep), variance: mean(deviation * deviation, axes, keep) }
}

/// The variance, and then the mean.
fn variance<'a>(c: &Call<'a>) -> Many<'a> {
    let x = c.typed(0)?.widened();
    let axes = c.reduced_axes()?;
    let Moments { mean, variance } = moments(x, &axes, c.flag("keepdim")?);
    let correction = c.or("correction", c.or("unbiased", 1.0)?)?;
    if correction == 0.0 {
        return Ok(vec![variance, mean]);
    }
    let count = c.builder.product(&x.sizes_of(axes)).cast(x.dtype());
    Ok(vec![variance * (count / (count - correction).max(0)), mean])
}

pub fn vector_norm<'a>(x: Val<'a>, order: f64, axes: &[i64], keep: bool) -> Val<'a> {
    let magnitude = x.apply(Op::Abs);
    let reduce = |x: Val<'a>, op| x.reduce(op, axes, keep);
    match order {
        0.0 => reduce(x.cast(DType::Bool).cast(x.dtype()), Op::ReduceSum),
        _ if axes.is_empty() => magnitude,
        1.0 => reduce(x, Op::ReduceL1),
        2.0 => reduce(x, Op::ReduceL2),
        f64::INFINITY => extreme(magnitude, MAXIMUM, axes, keep),
        f64::NEG_INFINITY => extreme(magnitude, MINIMUM, axes, keep),
        _ => reduce(magnitude.pow(order), Op::ReduceSum).pow(1.0 / order),
    }
}

/// `order_name` is the argument that holds the order.
fn norm<'a>(c: &Call<'a>, order_name: &str) -> One<'a> {
    let order = if c.get(order_name) == Ok("fro") { 2.0 } else { c.or(order_name, 2.0)? };
    Ok(vector_norm(c.typed(0)?.widened(), order, &c.reduced_axes()?, c.flag("keepdim")?))
}

/// Over two axes, a numbered order means a matrix norm.
fn linalg_norm<'a>(c: &Call<'a>) -> One<'a> {
    let is_matrix_norm = c.reduced_axes()?.len() == 2 && c.has("ord") && c.get("ord") != Ok("fro");
    if is_matrix_norm {
        Err("of the matrix norms, only Frobenius' is supported".into())
    } else {
        norm(c, "ord")
    }
}

/// The first `count` elements in order, or all. TopK is stable.
fn top<'a>(c: &Call<'a>, count: Option<Val<'a>>, largest: bool) -> Many<'a> {
    c.ignore(&["sorted"]);
    let x = c.val(0)?;
    let axis = c.axis(-1)?;
    if x.rank() == 0 {
        return Ok(vec![x, c.builder.int(0)]);
    }
    let count = count.unwrap_or_else(|| x.size(axis));
    let operands = vec![x.into(), c.builder.vector(&[count]).into()];
    let attributes = attrs![axis = axis, largest = i64::from(largest)];
    Ok(c.builder.emit_results(Op::TopK, operands, attributes, 2))
}

/// How many of the `sorted` come before each of `values`.
fn search<'a>(c: &Call<'a>, sorted: Val<'a>, values: Val<'a>) -> One<'a> {
    let dtype = promoted(c).unwrap_or(sorted.dtype());
    let sorted = sorted.cast(dtype);
    let values = values.cast(dtype).unsqueeze(-1);
    let sorted = if sorted.rank() > 1 { sorted.unsqueeze(-2) } else { sorted };
    let by_flag = c.flag("right")?;
    let by_side = c.or("side", "left")? == "right";
    let right = by_flag || by_side;
    // Negated, so that NaN comes last.
    let before = if right { !sorted.greater(values) } else { !sorted.at_least(values) };
    Ok(before.cast(DType::I64).reduce(Op::ReduceSum, &[-1], false))
}
