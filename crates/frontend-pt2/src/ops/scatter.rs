//! Writes along one axis, which may combine the old values with the new.

use graphlathe_ir::{DType, Op, attrs};

use super::arithmetic::times;
use super::division::floor_divide;
use super::rule::{One, Rule, one};
use crate::build::Val;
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
fn sum_by_bin<'a>(bins: Val<'a>, weights: Val<'a>, count: Val<'a>) -> Val<'a> {
    weights.like(0.0).fill(&[count]).put(bins, weights, "add")
}

fn bincount<'a>(c: &Call<'a>) -> One<'a> {
    let bins = c.val(0)?.cast(DType::I64);
    let fewest = c.or("minlength", c.builder.int(0))?;
    let count = (bins.reduce(Op::ReduceMax, &[0], false) + 1).max(fewest);
    Ok(sum_by_bin(bins, c.opt_typed("weights")?.unwrap_or(c.scalar(1.0)), count))
}

fn histogram<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?.widened().flat();
    let count = c.or("bins", 100i64)?;
    let x = if x.dtype().is_float() { x } else { x.cast(DType::F64) };
    let low: f64 = c.or("min", 0.0)?;
    let high: f64 = c.or("max", 0.0)?;
    ensure(low < high, "it takes its range from the data")?;
    let inside = x.at_least(low) & x.at_most(high);
    let bins = inside.choose((x - low) * count / (high - low), 0).cast(DType::I64).min(count - 1);
    Ok(sum_by_bin(bins, inside.cast(DType::I64), c.builder.int(count)))
}

/// One index for each element.
fn scatter<'a>(c: &Call<'a>, mode: &str) -> One<'a> {
    let x = c.val(0)?;
    let indices = c.val("index")?;
    let mut values = c.typed(3)?;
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
    let x = c.val(0)?;
    let axis = c.axis(0)?;
    let indices = c.val("index")?.flat();
    let size = |index| if index == axis { indices.size(0) } else { x.size(index) };
    let sizes: Vec<_> = (0..x.rank()).map(size).collect();
    let values = times(c, c.typed(3)?, "alpha")?.expand(&sizes);
    let indices = indices.along(x, axis).expand(&sizes);
    reduce_rows(x, axis, indices, values, mode, c.or("include_self", true)?)
}

/// `mode` is PyTorch's name of the reduction. With `include_self`, the old value of an element
/// that is written takes part in it.
pub fn reduce_rows<'a>(
    x: Val<'a>,
    axis: i64,
    indices: Val<'a>,
    values: Val<'a>,
    mode: &str,
    include_self: bool,
) -> One<'a> {
    let put = |old: Val<'a>, new: Val<'a>, reduction: &str| {
        let attributes = attrs![axis = axis, reduction = reduction];
        x.builder.emit(
            Op::ScatterElements,
            vec![old.into(), indices.into(), new.into()],
            attributes,
        )
    };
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
    let start = if include_self { x } else { put(x, neutral, "none") };
    let reduced = put(start.widened(), values.widened(), reduction);
    // ONNX Runtime skips a NaN among the new values.
    if matches!(reduction, "max" | "min") && values.bounds().nan {
        let nans = values.apply(Op::IsNaN).choose(values, 0).widened();
        return Ok(put(reduced, nans, "add"));
    }
    if mode != "mean" {
        return Ok(reduced);
    }
    let own = reduced.like(include_self.into()).fill(&x.sizes());
    let counts = put(own, all(1.0).widened(), "add").max(1);
    Ok(if x.dtype().is_float() { reduced / counts } else { floor_divide(reduced, counts) })
}
