//! Views, copies and conversions: operators that share memory with their argument, or may.

use graphlathe_ir::{DType, Dim};
use itertools::Itertools;

use super::Inverse::{By, Reshape, Scatter};
use super::{Many, One, Rule, Sharing, many, one};
use crate::build::{Val, op};
use crate::call::{Arg, Call, Lowered, ensure, is_among};
use crate::layout;
use crate::program::{SymInt, TensorMeta};

pub const RULES: &[Rule] = &[
    one("alias detach lift_fresh positive resolve_conj resolve_neg", |c| c.val(0)).sharing(Sharing::Same),
    one("clone _to_copy prims.convert_element_type", |c| c.val(0)),
    one("to type_as contiguous", convert).sharing(Sharing::ViewIfPossible),
    one("view _unsafe_view", reshape).view(Reshape),
    one("atleast_1d atleast_2d", |c| c.val(0).map(|x| x.framed(c.dims().len() as i64 - x.rank(), 0))).view(Reshape),
    one("view_as", |c| Ok(c.val(0)?.reshape(&c.val(1)?.sizes()))).view(Reshape),
    one("reshape", reshape).sharing(Sharing::ViewIfPossible),
    one("reshape_as", |c| Ok(c.val(0)?.reshape(&c.val(1)?.sizes()))).sharing(Sharing::ViewIfPossible),
    one("flatten ravel", flatten).sharing(Sharing::ViewIfPossible),
    one("unflatten", |c| c.axis(0).and_then(|axis| Ok(c.val(0)?.regroup(axis, axis, &c.vals("sizes")?)))).view(Reshape),
    one("unsqueeze", |c| Ok(c.val(0)?.unsqueeze(c.get("dim")?))).view(Reshape),
    one("squeeze", squeeze).view(Reshape),
    one("permute transpose swapaxes swapdims t numpy_T matrix_H mT mH adjoint movedim moveaxis", |c| Ok(c.val(0)?.permute(order(c)?)))
        .view(By(|c, part| Ok(part.unpermute(&order(c)?)))),
    one("expand broadcast_to", expand).view(Scatter),
    one("expand_as", |c| Ok(c.val(0)?.expand(&c.val(1)?.sizes()))).view(Scatter),
    one("slice", |c| slice(c, c.val(0)?, c.axis(0)?)).view(By(slice_scatter)),
    one("slice_scatter", |c| slice_scatter(c, c.typed(1)?)),
    one("narrow", narrow).view(By(|c, part| Ok(c.val(0)?.splice(c.axis(0)?, c.val("start")?.only(), part)))),
    one("select", |c| Ok(c.val(0)?.gather(c.axis(0)?, c.val("index")?))).view(By(select_scatter)),
    one("select_scatter", |c| select_scatter(c, c.typed(1)?)),
    many("split unsafe_split split_with_sizes unsafe_split_with_sizes chunk unsafe_chunk tensor_split", split).view(Scatter),
    many("unbind", unbind).view(Scatter),
    one("diagonal", |c| diagonal(c, c.val(0)?)).view(Scatter),
    one("diagonal_scatter", |c| c.val(0).and_then(|x| Ok(x.put(diagonal(c, x.positions())?, c.typed(1)?, "none")))),
    one("trace", |c| Ok(diagonal(c, c.typed(0)?)?.reduce("ReduceSum", &[0], false))),
one("diag", |c| if c.val(0)?.rank() == 1 { embed_diagonal(c) } else { diagonal(c, c.val(0)?) }),
one("diag_embed", embed_diagonal),
one("unfold", unfold).view(Scatter),
    one("as_strided", as_strided).view(Scatter),
    one("sym_size", |c| Ok(c.val(0)?.size(c.axis(0)?))),
    one("sym_stride", stride),
one("sym_storage_offset", |c| known(c, &c.get::<&TensorMeta>(0)?.storage_offset)),
one("sym_numel", |c| Ok(c.val(0)?.count())),
    one("item _local_scalar_dense is_nonzero", |c| Ok(c.val(0)?.only())),
    many(
        "_assert_tensor_metadata _assert_scalar _assert_async sym_constrain_range sym_constrain_range_for_size",
        assertion,
    ),
];

/// ONNX has no assertion.
fn assertion<'a>(c: &Call<'a>) -> Many<'a> {
    c.args.iter().for_each(|(name, ..)| c.ignore(name));
    Ok(Vec::new())
}

fn convert<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore("other");
    c.val(0)
}

fn reshape<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    if let Ok(dtype) = c.get::<DType>(1) {
        return ensure(dtype == x.dtype() && !c.is_complex(), "it reads the bits as another type").map(|()| x);
    }
    // PyTorch has worked out what -1 stands for, which helps inference where other sizes are dynamic.
    let size = |(axis, given): (usize, Val<'a>)| match c.dims().get(axis) {
        Some(&Dim::Fixed(size)) if given.fixed() == Some(-1) => c.builder.int(size),
        _ => given,
    };
    Ok(x.reshape(&c.vals(1)?.into_iter().enumerate().map(size).collect_vec()))
}

fn flatten<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    Ok(x.merge(x.axis(c.or("start_dim", 0)?)?, x.axis(c.or("end_dim", -1)?)?))
}

/// A dynamic axis stays, as in the exported program.
fn squeeze<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let mut axes = if c.has("dim") { c.axes("dim")? } else { (0..x.rank()).collect() };
    let stated: &TensorMeta = c.get(0)?;
    axes.retain(|&axis| stated.sizes.get(axis as usize).is_some_and(|size| size.dim().is(1)));
    Ok(if axes.is_empty() { x } else { op!(Squeeze(x, axes)) })
}

/// For each axis of the result, the axis of the argument.
fn order(c: &Call<'_>) -> Lowered<Vec<i64>> {
    let x = c.val(0)?;
    ensure(!(c.is_complex() && is_among("matrix_H mH adjoint", c.name)), "it conjugates")?;
    let all = 0..x.rank();
    let swapped = |a: i64, b: i64| {
        let other = move |axis| {
            if axis == a {
                b
            } else if axis == b {
                a
            } else {
                axis
            }
        };
        all.clone().map(other).collect()
    };
    Ok(match c.name {
        "permute" => c.axes(1)?,
        "t" | "numpy_T" | "matrix_H" => all.rev().collect(),
        "mT" | "mH" | "adjoint" => swapped(x.axis(-2)?, x.axis(-1)?),
        "movedim" | "moveaxis" => {
            let (sources, targets) = (c.axes(1)?, c.axes(2)?);
            let mut others = all.clone().filter(|axis| !sources.contains(axis));
            let moved_to = |axis| sources.iter().zip(&targets).find(|(_, target)| **target == axis);
            all.filter_map(|axis| {
                moved_to(axis).map(|(source, _)| *source).or_else(|| others.next())
            })
            .collect()
        }
        _ => swapped(x.axis(c.get(1)?)?, x.axis(c.get(2)?)?),
    })
}

fn expand<'a>(c: &Call<'a>) -> One<'a> {
    let (x, sizes) = (c.val(0)?, c.vals(1)?);
    let from_back = -(sizes.len() as i64)..0;
    let size =
        |(size, axis): (Val<'a>, i64)| if size.fixed() == Some(-1) { x.size(axis) } else { size };
    Ok(x.expand(&sizes.into_iter().zip(from_back).map(size).collect_vec()))
}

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
