//! Writes along one axis, which may combine the old values with the new.

use graphlathe_ir::DType;

use super::arithmetic::{floor_divide, times};
use super::{One, Rule, one};
use crate::build::{Val, op};
use crate::call::{Call, ensure};

pub const RULES: &[Rule] = &[
    one("scatter scatter_reduce", |c| scatter(c, c.or("reduce", "none")?)),
    one("scatter_add", |c| scatter(c, "sum")),
    one("index_copy index_fill index_reduce", |c| by_index(c, c.or("reduce", "none")?)),
    one("index_add", |c| by_index(c, "sum")),
    one("bincount", bincount),
    one("histc", histogram),
];

/// The sum of the `weights` that fall into each of `count` bins.
fn tally<'a>(bins: Val<'a>, weights: Val<'a>, count: Val<'a>) -> Val<'a> {
    weights.like(0.0).fill(&[count]).put(bins, weights, "add")
}

fn bincount<'a>(c: &Call<'a>) -> One<'a> {
    let (bins, fewest) = (c.val(0)?.cast(DType::I64), c.or("minlength", c.builder.int(0))?);
    let count = (bins.reduce("ReduceMax", &[0], false) + 1).max(fewest);
    Ok(tally(bins, c.opt_typed("weights")?.unwrap_or(c.scalar(1.0)), count))
}

fn histogram<'a>(c: &Call<'a>) -> One<'a> {
    let (x, count) = (c.val(0)?.widened().flat(), c.or("bins", 100i64)?);
    let x = if x.dtype().is_float() { x } else { x.cast(DType::F64) };
    let (low, high): (f64, f64) = (c.or("min", 0.0)?, c.or("max", 0.0)?);
    ensure(low < high, "it takes its range from the data")?;
    let inside = x.at_least(low) & x.at_most(high);
    let bins = inside.choose((x - low) * count / (high - low), 0).cast(DType::I64).min(count - 1);
    Ok(tally(bins, inside.cast(DType::I64), c.builder.int(count)))
}

/// One index for each element.
fn scatter<'a>(c: &Call<'a>, mode: &str) -> One<'a> {
    let (x, indices, mut values) = (c.val(0)?, c.val("index")?, c.typed(3)?);
    // The source may be larger than the indices.
    for axis in 0..values.rank() {
        if !values.dim(axis).same_as(&indices.dim(axis)) {
            values = values.slice(axis, c.builder.int(0), indices.size(axis));
        }
    }
    let values = values.expand(&indices.sizes());
    reduce_rows(x, c.axis(0)?, indices, values, mode, c.or("include_self", true)?)
}

/// One index for each slice.
fn by_index<'a>(c: &Call<'a>, mode: &str) -> One<'a> {
    let (x, axis, indices) = (c.val(0)?, c.axis(0)?, c.val("index")?.flat());
    let size = |index| if index == axis { indices.size(0) } else { x.size(index) };
    let sizes: Vec<_> = (0..x.rank()).map(size).collect();
    let values = times(c, c.typed(3)?, "alpha")?.expand(&sizes);
    let indices = indices.along(x, axis).expand(&sizes);
    reduce_rows(x, axis, indices, values, mode, c.or("include_self", true)?)
}

/// `mode` is PyTorch's name of the reduction. Without `keeps_old`, an element that is written
/// leaves its old value out of it.
pub fn reduce_rows<'a>(
    x: Val<'a>,
    axis: i64,
    indices: Val<'a>,
    values: Val<'a>,
    mode: &str,
    keeps_old: bool,
) -> One<'a> {
    let put =
        |x, new, how: &str| op!(ScatterElements(x, indices, new; axis = axis, reduction = how));
    let all = |number: f64| x.like(number).fill(&indices.sizes());
    // Any one of the new values is neutral for their maximum or minimum.
    let (reduction, neutral) = match mode {
        "none" => return Ok(put(x, values, "none")),
        "sum" | "add" | "mean" => ("add", all(0.0)),
        "prod" | "multiply" => ("mul", all(1.0)),
        "amax" => ("max", values),
        "amin" => ("min", values),
        _ => return Err(format!("the reduction {mode:?} is not known")),
    };
    let start = if keeps_old { x } else { put(x, neutral, "none") };
    let reduced = put(start.widened(), values.widened(), reduction);
    // ONNX Runtime skips a NaN among the new values.
    if matches!(reduction, "max" | "min") && values.bounds().nan {
        let nans = values.apply("IsNaN").choose(values, 0).widened();
        return Ok(put(reduced, nans, "add"));
    }
    if mode != "mean" {
        return Ok(reduced);
    }
    let own = reduced.like(keeps_old.into()).fill(&x.sizes());
    let counts = put(own, all(1.0).widened(), "add").max(1);
    Ok(if x.dtype().is_float() { reduced / counts } else { floor_divide(reduced, counts) })
}
