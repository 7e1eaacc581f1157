//! Views of a part of a tensor, and the operators that overwrite such a part.

use graphlathe_ir::{DType, Dim};
use itertools::Itertools;

use super::Inverse::{By, Scatter};
use super::integers::sum;
use super::{Many, One, Rule, many, one};
use crate::build::{Val, op};
use crate::call::{Arg, Call, Lowered, ensure};
use crate::layout;
use crate::program::{SymInt, TensorMeta};

pub const RULES: &[Rule] = &[
    one("slice", |c| slice(c, c.val(0)?, c.axis(0)?)).view(By(slice_scatter)),
    one("slice_scatter", |c| slice_scatter(c, c.typed(1)?)),
    one("narrow", narrow)
        .view(By(|c, part| Ok(c.val(0)?.splice(c.axis(0)?, c.val("start")?.only(), part)))),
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
        c.val(0).and_then(|x| Ok(x.put(diagonal(c, x.positions())?, c.typed(1)?, "none")))
    }),
    one("trace", |c| Ok(sum(diagonal(c, c.typed(0)?)?, &[0], false))),
    one("diag", |c| if c.val(0)?.rank() == 1 { embed_diagonal(c) } else { diagonal(c, c.val(0)?) }),
    one("diag_embed", embed_diagonal),
    one("unfold", unfold).view(Scatter),
    one("as_strided", as_strided).view(Scatter),
    one("sym_stride", stride),
    one("sym_storage_offset", |c| known(c, &c.get::<&TensorMeta>(0)?.storage_offset)),
];

fn slice<'a>(c: &Call<'a>, x: Val<'a>, axis: i64) -> One<'a> {
    let bound = |name, default| {
        c.opt::<Val>(name).map(|given| given.unwrap_or_else(|| c.builder.int(default)))
    };
    let (start, end, step) = (bound("start", 0)?, bound("end", i64::MAX)?, bound("step", 1)?);
    Ok(match [start, end, step].map(Val::fixed) {
        [Some(0), Some(i64::MAX), Some(1)] => x,
        [_, _, Some(1)] => x.slice(axis, start, end),
        _ => op!(Slice(x, vec![start], vec![end], [axis], vec![step])),
    })
}

fn slice_scatter<'a>(c: &Call<'a>, part: Val<'a>) -> One<'a> {
    let (x, axis) = (c.val(0)?, c.axis(0)?);
    let rows = slice(c, x.size(axis).range(), 0)?;
    if part.dim(axis).same_as(&x.dim(axis)) {
        return Ok(part);
    }
    if c.opt::<Val>("step")?.is_none_or(|step| step.fixed() == Some(1)) {
        return Ok(x.splice(axis, c.or("start", c.builder.int(0))?, part));
    }
    Ok(op!(ScatterElements(x, rows.along(x, axis).expand(&part.sizes()), part; axis = axis)))
}

fn select_scatter<'a>(c: &Call<'a>, part: Val<'a>) -> One<'a> {
    let axis = c.axis(0)?;
    Ok(c.val(0)?.splice(axis, c.val("index")?, part.unsqueeze(axis)))
}

fn narrow<'a>(c: &Call<'a>) -> One<'a> {
    let (x, axis, start) = (c.val(0)?, c.axis(0)?, c.val("start")?.only().cast(DType::I64));
    let start = match start.symbolic().is_non_negative() {
        true => start,
        false => start.less(0).choose(start + x.size(axis), start),
    };
    Ok(x.slice(axis, start, start + c.val("length")?))
}

fn split<'a>(c: &Call<'a>) -> Many<'a> {
    let (x, axis, count) = (c.val(0)?, c.axis(0)?, c.outputs.len());
    let (given, total) = (c.vals(1)?, x.size(axis));
    let stated = c.outputs.iter().map(|output| output.ty.leaf_dims().get(axis as usize)?.fixed());
    let stated = stated.map(|size| Some(c.builder.int(size?))).collect::<Option<Vec<_>>>();
    let is_list = matches!(c.arg(1), Some(Arg::List(_)));
    let number = |n: usize| c.builder.int(n as i64);
    let sizes = match (c.name, stated, &given[..]) {
        ("tensor_split", ..) if is_list => {
            let cuts = [number(0)].into_iter().chain(given).chain([total]);
            return Ok(cuts
                .tuple_windows()
                .map(|(start, end)| x.slice(axis, start, end))
                .collect());
        }
        (_, Some(stated), _) => stated,
        _ if is_list => given,
        ("tensor_split", _, [parts]) if parts.rank() == 0 => {
            (0..count).map(|index| (total + number(count - 1 - index)) / *parts).collect()
        }
        (name, _, &[given]) if given.rank() == 0 && count > 0 => {
            let size = if name.ends_with("chunk") { (total + (given - 1)) / given } else { given };
            std::iter::repeat_n(size, count - 1).chain([total - size * number(count - 1)]).collect()
        }
        _ => return Err("its sizes are in a tensor".into()),
    };
    Ok(op!(count of Split(x, sizes; axis = axis)))
}

fn unbind<'a>(c: &Call<'a>) -> Many<'a> {
    let (x, axis) = (c.val(0)?, c.axis(0)?);
    Ok((0..c.outputs.len() as i64).map(|index| x.select(axis, index)).collect())
}

fn diagonal<'a>(c: &Call<'a>, x: Val<'a>) -> One<'a> {
    let (rows, columns) = (x.axis(c.or("dim1", 0)?)?, x.axis(c.or("dim2", 1)?)?);
    let others = (0..x.rank()).filter(|axis| ![rows, columns].contains(axis));
    let (offset, last) = (diagonal_offset(c)?, x.rank() - 1);
    let (down, right, width) = ((-offset).max(0), offset.max(0), x.size(columns));
    let length = (x.size(rows) - down).min(width - right).max(0);
    let positions = length.range() * (width + 1).settled() + (width * down + right).settled();
    Ok(x.permute(others.chain([rows, columns])).merge(last - 1, last).gather(last - 1, positions))
}

fn diagonal_offset(c: &Call<'_>) -> Lowered<i64> {
    c.or("offset", c.or("diagonal", 0)?)
}

fn embed_diagonal<'a>(c: &Call<'a>) -> One<'a> {
    let (x, offset) = (c.val(0)?, diagonal_offset(c)?);
    let side = x.size(-1) + offset.abs();
    let matrices = x.like(0.0).fill(&[x.sizes_of(0..x.rank() - 1), vec![side, side]].concat());
    let (rows, columns) = (matrices.axis(c.or("dim1", -2)?)?, matrices.axis(c.or("dim2", -1)?)?);
    let places = x.size(-1).range() * (side + 1) + (side * (-offset).max(0) + offset.max(0));
    let flat = matrices.merge(x.rank() - 1, x.rank());
    let filled = op!(ScatterElements(flat, places.expand(&x.sizes()), x; axis = -1));
    let others = (0..=x.rank()).filter(|axis| ![rows, columns].contains(axis));
    Ok(filled.reshape(&matrices.sizes()).unpermute(&others.chain([rows, columns]).collect_vec()))
}

fn known<'a>(c: &Call<'a>, number: &SymInt) -> One<'a> {
    Ok(c.builder.int(number.dim().fixed().ok_or("the tensor's layout depends on its sizes")?))
}

fn stride<'a>(c: &Call<'a>) -> One<'a> {
    let (x, axis, meta): (_, _, &TensorMeta) = (c.val(0)?, c.axis(0)?, c.get(0)?);
    let stated = meta.strides.get(axis as usize).ok_or("a scalar has no stride")?;
    let inner = c.builder.product(&x.sizes_of(axis + 1..x.rank()));
    if inner.symbolic().same_as(&stated.dim()) { Ok(inner) } else { known(c, stated) }
}

/// The positions in each window: one row for each of `count` windows.
pub fn windows<'a>(count: Val<'a>, step: i64, size: Val<'a>, dilation: i64) -> Val<'a> {
    (count.range() * step).unsqueeze(1) + size.range() * dilation
}

fn unfold<'a>(c: &Call<'a>) -> One<'a> {
    let (x, size, step) = (c.val(0)?, c.val("size")?, c.get::<i64>("step")?);
    let axis = x.axis(c.get("dimension")?)?;
    let picked = x.gather(axis, windows((x.size(axis) - size) / step + 1, step, size, 1));
    Ok(picked.permute((0..=x.rank()).filter(|&other| other != axis + 1).chain([axis + 1])))
}

/// Strides count elements of the storage, so the argument must show all of that.
fn as_strided<'a>(c: &Call<'a>) -> One<'a> {
    let (x, source): (_, &TensorMeta) = (c.val(0)?, c.get(0)?);
    let (sizes, strides) = (c.vals("size")?, c.vals("stride")?);
    let offset = c.opt::<Val>("storage_offset")?;
    let axes = source.example_axes().ok_or("the layout of its argument depends on data")?;
    let order =
        (0..axes.len()).sorted_by_key(|&axis| std::cmp::Reverse(&axes[axis].1)).collect_vec();
    let is_dense =
        layout::is_contiguous(&layout::runs(order.iter().map(|&axis| axes[axis].clone())));
    let at_start = offset.is_none() || source.storage_offset.dim().is(0);
    ensure(is_dense && at_start, "its argument is only a part of a storage")?;
    let stored = x.permute(order.into_iter().map(|axis| axis as i64));
    let (wanted, offset) = (sizes.iter().zip(&strides), offset.unwrap_or(c.builder.int(0)));
    let runs =
        layout::runs(wanted.clone().map(|(size, stride)| (size.symbolic(), stride.symbolic())));
    let is_whole = Dim::product(&x.dims()).same_as(&Dim::product(c.dims()));
    if is_whole && layout::is_contiguous(&runs) && offset.fixed() == Some(0) {
        return Ok(stored.reshape(&sizes));
    }
    let reach = wanted.clone().map(|(size, stride)| (size.symbolic() - 1) * stride.symbolic());
    let last = reach.fold(offset.symbolic(), |sum, reach| sum + reach);
    ensure(!Dim::product(&x.dims()).at_most(&last), "it reads outside its argument")?;
    let positions =
        wanted.fold(offset, |outer, (size, &stride)| outer.unsqueeze(-1) + size.range() * stride);
    Ok(stored.flat().gather(0, positions))
}
