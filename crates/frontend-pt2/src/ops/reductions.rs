//! Reductions, running sums and sorting.

use graphlathe_ir::DType;

use super::extremes::extreme;
use super::integers::{product, sum};
use super::{Many, One, Rule, many, one};
use crate::build::{Val, op};
use crate::call::{Call, Lowered};

pub const RULES: &[Rule] = &[
    one("sum", |c| Ok(sum(c.typed(0)?, &axes(c)?, c.flag("keepdim")?))),
    one("mean", |c| Ok(mean(c.typed(0)?, &axes(c)?, c.flag("keepdim")?))),
    one("prod", |c| Ok(product(c.typed(0)?, &axes(c)?, c.flag("keepdim")?))),
    one("logsumexp special_logsumexp", |c| {
        Ok(c.typed(0)?.reduce("ReduceLogSumExp", &axes(c)?, c.flag("keepdim")?))
    }),
    one("any", |c| Ok(any(c.val(0)?, &listed_axes(c)?, c.flag("keepdim")?))),
    one("all", |c| Ok(!any(!c.val(0)?.cast(DType::Bool), &listed_axes(c)?, c.flag("keepdim")?))),
    one("count_nonzero", |c| {
        Ok(c.val(0)?.cast(DType::Bool).cast(DType::I64).reduce("ReduceSum", &axes(c)?, false))
    }),
    many("var var_mean", variance),
    many("std std_mean", |c| variance(c).map(|results| vec![results[0].apply("Sqrt"), results[1]])),
    one("linalg_vector_norm", |c| norm(c, "ord")),
    one("norm frobenius_norm", |c| norm(c, "p")),
    one("linalg_norm", linalg_norm),
    one("cumsum", cumsum),
    one("cumprod", |c| Ok(running_product(c.typed(0)?.widened(), c.axis(0)?))),
    many("topk", |c| top(c, Some(c.val("k")?), c.or("largest", true)?)),
    many("sort", |c| top(c, None, c.flag("descending")?)),
    one("argsort", |c| Ok(top(c, None, c.flag("descending")?)?[1])),
    one("bucketize", |c| search(c, c.val(1)?, c.val(0)?)),
    one("searchsorted", |c| search(c, c.val(0)?, c.val(1)?)),
];

/// No list, or an empty one, means all axes.
pub fn axes(c: &Call<'_>) -> Lowered<Vec<i64>> {
    let (listed, rank) = (c.axes("dim")?, c.val(0)?.rank());
    Ok(if listed.is_empty() || rank == 0 { (0..rank).collect() } else { listed })
}

/// For `any` and `all`, an empty list means no axis.
fn listed_axes(c: &Call<'_>) -> Lowered<Vec<i64>> {
    if c.has("dim") && c.axes("dim")?.is_empty() { Ok(Vec::new()) } else { axes(c) }
}

/// The mean of nothing is NaN, where ONNX Runtime's ReduceMean gives 0.
pub fn mean<'a>(x: Val<'a>, axes: &[i64], keep: bool) -> Val<'a> {
    if !x.may_be_empty(axes.iter().copied()) {
        return x.reduce("ReduceMean", axes, keep);
    }
    let total = x.widened().reduce("ReduceSum", axes, keep);
    total / x.builder.product(&x.sizes_of(axes.iter().copied())).cast(total.dtype())
}

pub fn any<'a>(x: Val<'a>, axes: &[i64], keep: bool) -> Val<'a> {
    // Over no elements the maximum is the type's lowest value.
    x.cast(DType::Bool).cast(DType::I32).reduce("ReduceMax", axes, keep).greater(0)
}

/// The mean and the uncorrected variance.
pub fn moments<'a>(x: Val<'a>, axes: &[i64], keep: bool) -> (Val<'a>, Val<'a>) {
    let deviation = x - x.reduce("ReduceMean", axes, true);
    (mean(x, axes, keep), mean(deviation * deviation, axes, keep))
}

fn variance<'a>(c: &Call<'a>) -> Many<'a> {
    let (x, axes) = (c.typed(0)?.widened(), axes(c)?);
    let (mean, variance) = moments(x, &axes, c.flag("keepdim")?);
    let correction = c.or("correction", c.or("unbiased", 1.0)?)?;
    if correction == 0.0 {
        return Ok(vec![variance, mean]);
    }
    let count = c.builder.product(&x.sizes_of(axes)).cast(x.dtype());
    Ok(vec![variance * (count / (count - correction).max(0)), mean])
}

pub fn vector_norm<'a>(x: Val<'a>, order: f64, axes: &[i64], keep: bool) -> Val<'a> {
    let (size, reduce) = (x.apply("Abs"), |x: Val<'a>, name| x.reduce(name, axes, keep));
    match order {
        0.0 => reduce(x.cast(DType::Bool).cast(x.dtype()), "ReduceSum"),
        _ if axes.is_empty() => size,
        1.0 => reduce(x, "ReduceL1"),
        2.0 => reduce(x, "ReduceL2"),
        f64::INFINITY => extreme(size, "Max", axes, keep),
        f64::NEG_INFINITY => extreme(size, "Min", axes, keep),
        _ => reduce(size.pow(order), "ReduceSum").pow(1.0 / order),
    }
}

fn norm<'a>(c: &Call<'a>, order: &str) -> One<'a> {
    let order = if c.get(order) == Ok("fro") { 2.0 } else { c.or(order, 2.0)? };
    Ok(vector_norm(c.typed(0)?.widened(), order, &axes(c)?, c.flag("keepdim")?))
}

/// Over two axes, a numbered order means a matrix norm.
fn linalg_norm<'a>(c: &Call<'a>) -> One<'a> {
    let is_matrix_norm = axes(c)?.len() == 2 && c.has("ord") && c.get("ord") != Ok("fro");
    if is_matrix_norm {
        Err("of the matrix norms, only Frobenius' is supported".into())
    } else {
        norm(c, "ord")
    }
}

fn cumsum<'a>(c: &Call<'a>) -> One<'a> {
    let (x, axis) = (c.typed(0)?.widened(), c.axis(0)?);
    Ok(if x.rank() == 0 { x } else { op!(CumSum(x, axis)) })
}

/// Each step doubles the run of elements that every product covers.
pub fn running_product<'a>(x: Val<'a>, axis: i64) -> Val<'a> {
    let length = if x.rank() == 0 { 1 } else { x.dim(axis).fixed().unwrap_or(1 << 31) };
    let step = |x: Val<'a>, run: i64| {
        let longer = x.narrow(axis, run, i64::MAX) * x.narrow(axis, 0, -run);
        x.builder.concat([x.narrow(axis, 0, run), longer], axis)
    };
    let runs = (0..63).map(|power| 1 << power).take_while(|&run| run < length);
    runs.fold(x, step).reshape(&x.sizes())
}

/// The first `count` elements in order, or all. TopK is stable.
fn top<'a>(c: &Call<'a>, count: Option<Val<'a>>, largest: bool) -> Many<'a> {
    c.ignore("sorted");
    let (x, axis) = (c.val(0)?, c.axis(-1)?);
    if x.rank() == 0 {
        return Ok(vec![x, c.builder.int(0)]);
    }
    let count = count.unwrap_or_else(|| x.size(axis));
    Ok(op!(2 of TopK(x, vec![count]; axis = axis, largest = i64::from(largest))))
}

/// How many of the `sorted` come before each of `values`.
fn search<'a>(c: &Call<'a>, sorted: Val<'a>, values: Val<'a>) -> One<'a> {
    let dtype = super::logic::promoted(c).unwrap_or(sorted.dtype());
    let (sorted, values) = (sorted.cast(dtype), values.cast(dtype).unsqueeze(-1));
    let sorted = if sorted.rank() > 1 { sorted.unsqueeze(-2) } else { sorted };
    let right = c.flag("right")? | (c.or("side", "left")? == "right");
    // Negated, so that NaN comes last.
    let before = if right { !sorted.greater(values) } else { !sorted.at_least(values) };
    Ok(before.cast(DType::I64).reduce("ReduceSum", &[-1], false))
}
