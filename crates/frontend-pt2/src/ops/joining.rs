//! Joining, repeating, padding and reordering.

use graphlathe_ir::{DType, Op, op};
use itertools::Itertools;

use super::division::remainder;
use super::rule::{Aliasing, Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::{Call, ensure};

pub const RULES: &[Rule] = &[
    one("cat concat concatenate", |c| Ok(concat(c, parts(c)?, c.or("dim", 0)?))),
    one("stack", |c| Ok(c.builder.stack(parts(c)?, c.or("dim", 0)?))),
    one("hstack", |c| Ok(concat(c, parts_of_full_rank(c)?, i64::from(c.dims().len() > 1)))),
    one("vstack row_stack", |c| Ok(concat(c, parts_of_full_rank(c)?, 0))),
    one("repeat tile", repeat),
    one("repeat_interleave", repeat_interleave),
    one("flip", |c| Ok(flip(c.val(0)?, c.axes(1)?))),
    one("flipud", |c| Ok(flip(c.val(0)?, vec![0]))),
    one("fliplr", |c| Ok(flip(c.val(0)?, vec![1]))),
    one("roll", roll),
    one("tril", |c| triangle(c, 0)),
    one("triu", |c| triangle(c, 1)),
    one("diff", diff),
    one("pad constant_pad_nd", |c| pad(c, c.or("mode", "constant")?)),
    one("reflection_pad1d reflection_pad2d reflection_pad3d", |c| pad(c, "reflect")),
    one("replication_pad1d replication_pad2d replication_pad3d", |c| pad(c, "replicate")),
    many("meshgrid", meshgrid).aliasing(Aliasing::Untracked),
    many("broadcast_tensors", broadcast_tensors).aliasing(Aliasing::Untracked),
];

fn parts<'a>(c: &Call<'a>) -> Many<'a> {
    Ok(c.vals(0)?.into_iter().map(|part| part.cast(c.dtype())).collect())
}

/// The parts, with leading axes up to the rank of the result.
fn parts_of_full_rank<'a>(c: &Call<'a>) -> Many<'a> {
    Ok(parts(c)?
        .into_iter()
        .map(|part| part.unsqueeze_ends(c.dims().len() as i64 - part.rank(), 0))
        .collect())
}

/// PyTorch lets an empty vector stand among parts of any rank.
fn concat<'a>(c: &Call<'a>, mut parts: Vec<Val<'a>>, axis: i64) -> Val<'a> {
    let takes_part = |part: &Val<'a>| !(part.rank() == 1 && part.dim(0).is(0));
    if parts.iter().any(takes_part) {
        parts.retain(takes_part);
    } else {
        parts.truncate(1);
    }
    c.builder.concat(parts, axis)
}

fn repeat<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let repeats = c.vals(1)?;
    let extra = repeats.len() as i64 - x.rank();
    let repeats = (extra..0).map(|_| c.builder.int(1)).chain(repeats).collect_vec();
    Ok(if repeats.is_empty() {
        x
    } else {
        op!(x.builder, Tile(x.unsqueeze_ends(extra, 0), c.builder.vector(&repeats)))
    })
}

fn repeat_interleave<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore(&["output_size"]);
    let repeats = c.val("repeats")?.cast(DType::I64);
    if !c.has("self") {
        return Ok(repeated_positions(repeats));
    }
    let x = if c.has("dim") { c.val(0)? } else { c.val(0)?.flat() };
    let axis = if c.has("dim") { c.axis(0)? } else { 0 };
    if repeats.rank() > 0 && !repeats.dim(0).is(1) {
        return Ok(x.gather(axis, repeated_positions(repeats)));
    }
    let sizes = [x.sizes_of(0..=axis), vec![repeats.as_scalar()], x.sizes_of(axis + 1..x.rank())];
    Ok(x.unsqueeze(axis + 1).expand(&sizes.concat()).merge(axis, axis + 1))
}

/// Each position of `lengths`, as often as its element says.
fn repeated_positions(lengths: Val<'_>) -> Val<'_> {
    let ends = op!(lengths.builder, CumSum(lengths, 0));
    segments(ends, lengths.reduce(Op::ReduceSum, &[0], false))
}

/// For each integer below `total`, how many of `cuts` are at or before it. No cut is past `total`.
pub fn segments<'a>(cuts: Val<'a>, total: Val<'a>) -> Val<'a> {
    let marks = total.like(0.0).fill(&[total + 1]).put(cuts, total.like(1.0), "add");
    op!(marks.builder, CumSum(marks.narrow(0, 0, -1), 0))
}

fn flip(x: Val<'_>, axes: Vec<i64>) -> Val<'_> {
    let all = |number: i64| vec![number; axes.len()];
    if axes.is_empty() || x.rank() == 0 {
        x
    } else {
        op!(x.builder, Slice(x, all(-1), all(i64::MIN), axes.clone(), all(-1)))
    }
}

/// Moves the elements along `axis` by `shift`, and those that pass the end to the start.
pub fn rolled<'a>(x: Val<'a>, axis: i64, shift: Val<'a>) -> Val<'a> {
    let cut = remainder(-shift, x.size(axis).max(1)).folded();
    let [start, end] = [0, i64::MAX].map(|bound| x.builder.int(bound));
    x.builder.concat([x.slice(axis, cut, end), x.slice(axis, start, cut)], axis)
}

fn roll<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let shifts = c.vals(1)?.into_iter();
    let axes = c.axes("dims")?;
    let roll_axis = |x, (shift, axis)| rolled(x, axis, shift);
    if axes.is_empty() {
        return Ok(shifts.zip([0]).fold(x.flat(), roll_axis).reshape(&x.sizes()));
    }
    Ok(shifts.zip(axes).fold(x, roll_axis))
}

fn triangle<'a>(c: &Call<'a>, upper: i64) -> One<'a> {
    Ok(op!(c.builder, Trilu(c.val(0)?, c.opt("diagonal")?.map(Val::id); upper = upper)))
}

fn diff<'a>(c: &Call<'a>) -> One<'a> {
    let axis = c.axis(-1)?;
    let order = c.or("n", 1i64)?;
    ensure((1..=64).contains(&order), "its order is not from 1 to 64")?;
    let parts = [c.opt_typed("prepend")?, Some(c.typed(0)?), c.opt_typed("append")?];
    let joined = c.builder.concat(parts.into_iter().flatten(), axis);
    let step = |x: Val<'a>, _| x.narrow(axis, 1, i64::MAX) - x.narrow(axis, 0, -1);
    // The difference of two bools is whether they differ, which the cast of the result gives.
    Ok((0..order).fold(joined, step))
}

/// PyTorch lists a pair of amounts for each axis, from the last axis backwards.
fn pad<'a>(c: &Call<'a>, mode: &str) -> One<'a> {
    let x = c.val(0)?;
    let amounts = c.vals(1)?;
    let value = c.opt_typed("value")?;
    let amount = |axis: i64, side: i64| {
        let given = amounts.get((2 * (x.rank() - 1 - axis) + side) as usize);
        given.copied().unwrap_or_else(|| c.builder.int(0))
    };
    let mut pads = Vec::new();
    for side in [0, 1] {
        pads.extend((0..x.rank()).map(|axis| amount(axis, side)));
    }
    let mode = match mode {
        "replicate" => "edge",
        "circular" => "wrap",
        same => same,
    };
    // PyTorch pads before it crops, and ONNX after.
    let crops = pads.iter().any(|amount| amount.fixed().is_some_and(|amount| amount < 0));
    if crops && matches!(mode, "edge" | "reflect") {
        let growth = pads.iter().map(|amount| amount.max(0)).collect_vec();
        let grown = op!(x.builder, Pad(x, c.builder.vector(&growth); mode = mode));
        let cuts = pads.iter().map(|amount| amount.min(0)).collect_vec();
        return Ok(op!(c.builder, Pad(grown, c.builder.vector(&cuts))));
    }
    // ONNX Runtime cannot wrap an empty batch.
    if mode == "wrap" && x.dims().iter().any(|size| c.builder.was_exported_for_zero(size)) {
        let padded = x.rank() - amounts.len() as i64 / 2..x.rank();
        return Ok(padded.fold(x, |x, axis| wrapped(x, axis, amount(axis, 0), amount(axis, 1))));
    }
    Ok(op!(x.builder, Pad(x, c.builder.vector(&pads), value.map(Val::id); mode = mode)))
}

/// One axis, cropped by the negative amounts and then continued periodically by the others.
fn wrapped<'a>(x: Val<'a>, axis: i64, before: Val<'a>, after: Val<'a>) -> Val<'a> {
    let start = (-before).max(0);
    let length = x.size(axis) - start + after.min(0);
    let places = op!(x.builder, Range(-before.max(0), length + after.max(0), 1));
    x.gather(axis, remainder(places, length.max(1)) + start)
}

fn meshgrid<'a>(c: &Call<'a>) -> Many<'a> {
    let mut vectors = c.vals(0)?;
    let swaps_first_two = c.or("indexing", "ij")? == "xy" && vectors.len() > 1;
    if swaps_first_two {
        vectors.swap(0, 1);
    }
    let sizes = vectors.iter().map(|vector| vector.count()).collect_vec();
    let mut grids = Vec::new();
    for (axis, vector) in vectors.iter().enumerate() {
        let later_axes = (vectors.len() - 1 - axis) as i64;
        grids.push(vector.flat().unsqueeze_ends(0, later_axes).expand(&sizes));
    }
    if swaps_first_two {
        grids.swap(0, 1);
    }
    Ok(grids)
}

fn broadcast_tensors<'a>(c: &Call<'a>) -> Many<'a> {
    let tensors = c.vals(0)?;
    let widest = tensors
        .iter()
        .copied()
        .reduce(|a, b| op!(c.builder, Expand(a, c.builder.vector(&b.sizes()))));
    let sizes = widest.map(Val::sizes).unwrap_or_default();
    Ok(tensors.into_iter().map(|tensor| tensor.expand(&sizes)).collect())
}
