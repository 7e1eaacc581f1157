//! Views of a part of a tensor, and the operators that overwrite such a part.

use std::cmp::Reverse;

use graphlathe_ir::{DType, Dim, Op, attrs, op};
use itertools::Itertools;

use super::integers::sum;
use super::rule::Inverse::{By, Scatter};
use super::rule::{Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::{Arg, Call, Lowered, Output, ensure};
use crate::layout::{Axis, is_contiguous};
use crate::program::{SymInt, TensorMeta};

pub const RULES: &[Rule] = &[
    one("slice", |c| slice(c, c.val(0)?, c.axis(0)?)).view(By(slice_scatter)),
    one("slice_scatter", |c| slice_scatter(c, c.typed(1)?)),
    one("narrow", narrow)
        .view(By(|c, part| Ok(c.val(0)?.splice(c.axis(0)?, c.val("start")?.as_scalar(), part)))),
    one("select", |c| Ok(c.val(0)?.gather(c.axis(0)?, c.val("index")?))).view(By(select_scatter)),
    one("select_scatter", |c| select_scatter(c, c.typed(1)?)),
    many(
        "split unsafe_split split_with_sizes unsafe_split_with_sizes chunk unsafe_chunk \
        tensor_split",
        split,
    )
    .view(Scatter),
    many("unbind", unbind).view(Scatter),
    one("diagonal", |c| diagonal(c, c.val(0)?)).view(Scatter),
    one("diagonal_scatter", |c| {
        let x = c.val(0)?;
        Ok(x.put(diagonal(c, x.positions())?, c.typed(1)?, "none"))
    }),
    one("trace", |c| Ok(sum(diagonal(c, c.typed(0)?)?, &[0], false))),
    one("diag", |c| if c.val(0)?.rank() == 1 { embed_diagonal(c) } else { diagonal(c, c.val(0)?) }),
    one("diag_embed", embed_diagonal),
    one("unfold", unfold).view(Scatter),
    one("as_strided", as_strided).view(Scatter),
    one("sym_stride", stride),
    one("sym_storage_offset", |c| fixed_layout_number(c, &c.get::<&TensorMeta>(0)?.storage_offset)),
];

fn slice<'a>(c: &Call<'a>, x: Val<'a>, axis: i64) -> One<'a> {
    let bound = |name, default| {
        c.opt::<Val>(name).map(|given| given.unwrap_or_else(|| c.builder.int(default)))
    };
    let start = bound("start", 0)?;
    let end = bound("end", i64::MAX)?;
    let step = bound("step", 1)?;
    Ok(match [start, end, step].map(Val::fixed) {
        [Some(0), Some(i64::MAX), Some(1)] => x,
        [_, _, Some(1)] => x.slice(axis, start, end),
        _ => {
            let starts = c.builder.vector(&[start]);
            let ends = c.builder.vector(&[end]);
            op!(
                x.builder,
                Slice(x, starts, ends, c.builder.ints(&[axis]), c.builder.vector(&[step]))
            )
        }
    })
}

fn slice_scatter<'a>(c: &Call<'a>, part: Val<'a>) -> One<'a> {
    let x = c.val(0)?;
    let axis = c.axis(0)?;
    let rows = slice(c, x.size(axis).range(), 0)?;
    if part.dim(axis).same_as(&x.dim(axis)) {
        return Ok(part);
    }
    if c.opt::<Val>("step")?.is_none_or(|step| step.fixed() == Some(1)) {
        return Ok(x.splice(axis, c.or("start", c.builder.int(0))?, part));
    }
    let indices = rows.along(x, axis).expand(&part.sizes());
    Ok(op!(x.builder, ScatterElements(x, indices, part; axis = axis)))
}

fn select_scatter<'a>(c: &Call<'a>, part: Val<'a>) -> One<'a> {
    let axis = c.axis(0)?;
    Ok(c.val(0)?.splice(axis, c.val("index")?, part.unsqueeze(axis)))
}

fn narrow<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let axis = c.axis(0)?;
    let start = c.val("start")?.as_scalar().cast(DType::I64);
    let start = if start.symbolic().is_non_negative() {
        start
    } else {
        start.less(0).choose(start + x.size(axis), start)
    };
    Ok(x.slice(axis, start, start + c.val("length")?))
}

fn split<'a>(c: &Call<'a>) -> Many<'a> {
    let x = c.val(0)?;
    let axis = c.axis(0)?;
    let count = c.outputs.len();
    let given = c.vals(1)?;
    let total = x.size(axis);
    let fixed_size = |output: &Output<'a>| {
        Some(c.builder.int(output.ty.leaf_dims().get(axis as usize)?.fixed()?))
    };
    let stated = c.outputs.iter().map(fixed_size).collect::<Option<Vec<_>>>();
    let is_list = matches!(c.arg(1), Some(Arg::List(_)));
    if is_list && c.name == "tensor_split" {
        // The list holds positions, not sizes.
        let cuts = [c.builder.int(0)].into_iter().chain(given).chain([total]);
        return Ok(cuts.tuple_windows().map(|(start, end)| x.slice(axis, start, end)).collect());
    }
    let sizes = match stated {
        Some(stated) => stated,
        None if is_list => given,
        None => dynamic_split_sizes(c, &given, total)?,
    };
    let operands = vec![x.into(), c.builder.vector(&sizes).into()];
    Ok(c.builder.emit_results(Op::Split, operands, attrs![axis = axis], count))
}

/// The sizes of the parts of an axis of size `total`, where one number is `given`: the size of a
/// part for `split`, and the number of parts for `chunk` and `tensor_split`.
fn dynamic_split_sizes<'a>(c: &Call<'a>, given: &[Val<'a>], total: Val<'a>) -> Many<'a> {
    let count = c.outputs.len();
    let given = match *given {
        [only] if only.rank() == 0 && count > 0 => only,
        _ => return Err("its sizes are in a tensor".into()),
    };
    let number = |n: usize| c.builder.int(n as i64);
    let size = match c.name {
        // The first parts each take one element of the remainder.
        "tensor_split" => {
            return Ok((0..count)
                .map(|index| (total + number(count - 1 - index)) / given)
                .collect());
        }
        "chunk" | "unsafe_chunk" => (total + (given - 1)) / given,
        _ => given,
    };
    let last = total - size * number(count - 1);
    Ok(std::iter::repeat_n(size, count - 1).chain([last]).collect())
}

fn unbind<'a>(c: &Call<'a>) -> Many<'a> {
    let x = c.val(0)?;
    let axis = c.axis(0)?;
    Ok((0..c.outputs.len() as i64).map(|index| x.select(axis, index)).collect())
}

fn diagonal<'a>(c: &Call<'a>, x: Val<'a>) -> One<'a> {
    let rows = x.axis(c.or("dim1", 0)?)?;
    let columns = x.axis(c.or("dim2", 1)?)?;
    let others = (0..x.rank()).filter(|axis| ![rows, columns].contains(axis));
    let offset = diagonal_offset(c)?;
    let last = x.rank() - 1;
    let down = (-offset).max(0);
    let right = offset.max(0);
    let width = x.size(columns);
    let length = (x.size(rows) - down).min(width - right).max(0);
    let positions = length.range() * (width + 1).folded() + (width * down + right).folded();
    Ok(x.permute(others.chain([rows, columns])).merge(last - 1, last).gather(last - 1, positions))
}

fn diagonal_offset(c: &Call<'_>) -> Lowered<i64> {
    c.or("offset", c.or("diagonal", 0)?)
}

fn embed_diagonal<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let offset = diagonal_offset(c)?;
    let side = x.size(-1) + offset.abs();
    let matrices = x.like(0.0).fill(&[x.sizes_of(0..x.rank() - 1), vec![side, side]].concat());
    let rows = matrices.axis(c.or("dim1", -2)?)?;
    let columns = matrices.axis(c.or("dim2", -1)?)?;
    let places = x.size(-1).range() * (side + 1) + (side * (-offset).max(0) + offset.max(0));
    let flat = matrices.merge(x.rank() - 1, x.rank());
    let filled = op!(c.builder, ScatterElements(flat, places.expand(&x.sizes()), x; axis = -1));
    let others = (0..=x.rank()).filter(|axis| ![rows, columns].contains(axis));
    Ok(filled.reshape(&matrices.sizes()).unpermute(&others.chain([rows, columns]).collect_vec()))
}

/// A stride or an offset as a constant. Fails if it depends on the sizes.
fn fixed_layout_number<'a>(c: &Call<'a>, number: &SymInt) -> One<'a> {
    Ok(c.builder.int(number.dim().fixed().ok_or("the tensor's layout depends on its sizes")?))
}

fn stride<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let axis = c.axis(0)?;
    let meta: &TensorMeta = c.get(0)?;
    let stated = meta.strides.get(axis as usize).ok_or("a scalar has no stride")?;
    let inner = c.builder.product(&x.sizes_of(axis + 1..x.rank()));
    if inner.symbolic().same_as(&stated.dim()) { Ok(inner) } else { fixed_layout_number(c, stated) }
}

/// The positions in each window: one row for each of `count` windows.
pub fn windows<'a>(count: Val<'a>, step: i64, size: Val<'a>, dilation: i64) -> Val<'a> {
    (count.range() * step).unsqueeze(1) + size.range() * dilation
}

fn unfold<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let size = c.val("size")?;
    let step = c.get::<i64>("step")?;
    let axis = x.axis(c.get("dimension")?)?;
    let picked = x.gather(axis, windows((x.size(axis) - size) / step + 1, step, size, 1));
    Ok(picked.permute((0..=x.rank()).filter(|&other| other != axis + 1).chain([axis + 1])))
}

/// Strides count elements of the storage, so the argument must show all of that.
fn as_strided<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let source: &TensorMeta = c.get(0)?;
    let sizes = c.vals("size")?;
    let strides = c.vals("stride")?;
    let offset = c.opt::<Val>("storage_offset")?;
    let axes = source.example_axes().ok_or("the layout of its argument depends on data")?;
    let outermost_first =
        (0..axes.len()).sorted_by_key(|&axis| Reverse(&axes[axis].stride)).collect_vec();
    let is_dense = is_contiguous(outermost_first.iter().map(|&axis| axes[axis].clone()));
    let at_start = offset.is_none() || source.storage_offset.dim().is(0);
    ensure(is_dense && at_start, "its argument is only a part of a storage")?;
    let stored = x.permute(outermost_first.into_iter().map(|axis| axis as i64));
    let offset = offset.unwrap_or(c.builder.int(0));

    let wanted = sizes.iter().zip(&strides);
    let wanted_axes = wanted
        .clone()
        .map(|(size, stride)| Axis { size: size.symbolic(), stride: stride.symbolic() });
    let stored_count = Dim::product(&x.dims());
    let is_whole = stored_count.same_as(&Dim::product(c.dims()));
    if is_whole && is_contiguous(wanted_axes.clone()) && offset.fixed() == Some(0) {
        return Ok(stored.reshape(&sizes));
    }
    let last_position =
        wanted_axes.fold(offset.symbolic(), |sum, axis| sum + (axis.size - 1) * axis.stride);
    ensure(!stored_count.at_most(&last_position), "it reads outside its argument")?;
    let positions =
        wanted.fold(offset, |outer, (size, &stride)| outer.unsqueeze(-1) + size.range() * stride);
    Ok(stored.flat().gather(0, positions))
}
