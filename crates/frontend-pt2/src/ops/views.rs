//! Views of a whole tensor, copies, conversions and sizes.

use graphlathe_ir::{DType, Dim, op};
use itertools::Itertools;

use super::rule::Inverse::{By, Reshape, Scatter};
use super::rule::{Aliasing, Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};
use crate::program::TensorMeta;

pub const RULES: &[Rule] = &[
    one("alias detach lift_fresh positive resolve_conj resolve_neg", |c| c.val(0))
        .aliasing(Aliasing::Same),
    one("clone _to_copy prims.convert_element_type", |c| c.val(0)),
    one("to type_as contiguous", convert).aliasing(Aliasing::ViewIfPossible),
    one("view _unsafe_view", reshape).view(Reshape),
    one("atleast_1d atleast_2d", |c| {
        c.val(0).map(|x| x.unsqueeze_ends(c.dims().len() as i64 - x.rank(), 0))
    })
    .view(Reshape),
    one("view_as", |c| Ok(c.val(0)?.reshape(&c.val(1)?.sizes()))).view(Reshape),
    one("reshape", reshape).aliasing(Aliasing::ViewIfPossible),
    one("reshape_as", |c| Ok(c.val(0)?.reshape(&c.val(1)?.sizes())))
        .aliasing(Aliasing::ViewIfPossible),
    one("flatten ravel", flatten).aliasing(Aliasing::ViewIfPossible),
    one("unflatten", |c| {
        let axis = c.axis(0)?;
        Ok(c.val(0)?.regroup(axis, axis, &c.vals("sizes")?))
    })
    .view(Reshape),
    one("unsqueeze", |c| Ok(c.val(0)?.unsqueeze(c.get("dim")?))).view(Reshape),
    one("squeeze", squeeze).view(Reshape),
    one(
        "permute transpose swapaxes swapdims t numpy_T matrix_H mT mH adjoint \
        movedim moveaxis",
        |c| Ok(c.val(0)?.permute(order(c)?)),
    )
    .view(By(|c, part| Ok(part.unpermute(&order(c)?)))),
    one("expand broadcast_to", expand).view(Scatter),
    one("expand_as", |c| Ok(c.val(0)?.expand(&c.val(1)?.sizes()))).view(Scatter),
    one("sym_size", |c| Ok(c.val(0)?.size(c.axis(0)?))),
    one("sym_numel", |c| Ok(c.val(0)?.count())),
    one("item _local_scalar_dense is_nonzero", |c| Ok(c.val(0)?.as_scalar())),
    many(
        "_assert_tensor_metadata _assert_scalar _assert_async sym_constrain_range \
        sym_constrain_range_for_size",
        assertion,
    ),
];

/// ONNX has no assertion.
fn assertion<'a>(c: &Call<'a>) -> Many<'a> {
    for arg in &c.args {
        arg.is_read.set(true);
    }
    Ok(Vec::new())
}

fn convert<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore(&["other"]);
    c.val(0)
}

fn reshape<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    if let Ok(dtype) = c.get::<DType>(1) {
        ensure(dtype == x.dtype() && !c.is_complex(), "it reads the bits as another type")?;
        return Ok(x);
    }
    let given = c.vals(1)?;
    // PyTorch rejects a size of 0 beside a -1, which could then stand for anything.
    if given.iter().any(|size| size.fixed() == Some(-1)) {
        let others = given.iter().zip(c.dims()).filter(|(size, _)| size.fixed() != Some(-1));
        c.builder.rule_out_zero(&others.map(|(_, dim)| dim.clone()).collect_vec());
    }
    // PyTorch has worked out what -1 stands for, which inference cannot always do.
    let size = |(axis, given): (usize, Val<'a>)| match c.dims().get(axis) {
        Some(&Dim::Fixed(size)) if given.fixed() == Some(-1) => c.builder.int(size),
        _ => given,
    };
    Ok(x.reshape(&given.into_iter().enumerate().map(size).collect_vec()))
}

fn flatten<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    Ok(x.merge(x.axis(c.or("start_dim", 0)?)?, x.axis(c.or("end_dim", -1)?)?))
}

/// A dynamic axis stays, as in the exported program.
fn squeeze<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let mut axes = c.axes_or_all(x)?;
    let stated: &TensorMeta = c.get(0)?;
    axes.retain(|&axis| stated.sizes.get(axis as usize).is_some_and(|size| size.dim().is(1)));
    Ok(if axes.is_empty() { x } else { op!(x.builder, Squeeze(x, axes)) })
}

/// For each axis of the result, the axis of the argument.
fn order(c: &Call<'_>) -> Lowered<Vec<i64>> {
    let x = c.val(0)?;
    let conjugates = c.is_complex() && matches!(c.name, "matrix_H" | "mH" | "adjoint");
    ensure(!conjugates, "it conjugates")?;
    let rank = x.rank();
    Ok(match c.name {
        "permute" => c.axes(1)?,
        "t" | "numpy_T" | "matrix_H" => (0..rank).rev().collect(),
        "mT" | "mH" | "adjoint" => order_swapping(rank, x.axis(-2)?, x.axis(-1)?),
        "movedim" | "moveaxis" => order_moving(rank, &c.axes(1)?, &c.axes(2)?),
        _ => order_swapping(rank, x.axis(c.get(1)?)?, x.axis(c.get(2)?)?),
    })
}

fn order_swapping(rank: i64, a: i64, b: i64) -> Vec<i64> {
    let mut order = (0..rank).collect_vec();
    // A scalar has no axes, though PyTorch lets it be asked for the axis 0.
    if rank > 0 {
        order.swap(a as usize, b as usize);
    }
    order
}

/// Puts each of `sources` at its target, and the other axes in their order between them.
fn order_moving(rank: i64, sources: &[i64], targets: &[i64]) -> Vec<i64> {
    let mut others = (0..rank).filter(|axis| !sources.contains(axis));
    let mut order = Vec::new();
    for axis in 0..rank {
        match sources.iter().zip(targets).find(|&(_, &target)| target == axis) {
            Some((&source, _)) => order.push(source),
            None => order.extend(others.next()),
        }
    }
    order
}

fn expand<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let sizes = c.vals(1)?;
    let from_back = -(sizes.len() as i64)..0;
    let size =
        |(size, axis): (Val<'a>, i64)| if size.fixed() == Some(-1) { x.size(axis) } else { size };
    Ok(x.expand(&sizes.into_iter().zip(from_back).map(size).collect_vec()))
}
