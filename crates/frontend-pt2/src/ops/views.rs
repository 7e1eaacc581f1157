//! Views of a whole tensor, copies, conversions and sizes.

use graphlathe_ir::{DType, Dim};
use itertools::Itertools;

use super::Inverse::{By, Reshape, Scatter};
use super::{Many, One, Rule, Sharing, many, one};
use crate::build::{Val, op};
use crate::call::{Call, Lowered, ensure, is_among};
use crate::program::TensorMeta;

pub const RULES: &[Rule] = &[
    one("alias detach lift_fresh positive resolve_conj resolve_neg", |c| c.val(0))
        .sharing(Sharing::Same),
    one("clone _to_copy prims.convert_element_type", |c| c.val(0)),
    one("to type_as contiguous", convert).sharing(Sharing::ViewIfPossible),
    one("view _unsafe_view", reshape).view(Reshape),
    one("atleast_1d atleast_2d", |c| {
        c.val(0).map(|x| x.framed(c.dims().len() as i64 - x.rank(), 0))
    })
    .view(Reshape),
    one("view_as", |c| Ok(c.val(0)?.reshape(&c.val(1)?.sizes()))).view(Reshape),
    one("reshape", reshape).sharing(Sharing::ViewIfPossible),
    one("reshape_as", |c| Ok(c.val(0)?.reshape(&c.val(1)?.sizes())))
        .sharing(Sharing::ViewIfPossible),
    one("flatten ravel", flatten).sharing(Sharing::ViewIfPossible),
    one("unflatten", |c| {
        c.axis(0).and_then(|axis| Ok(c.val(0)?.regroup(axis, axis, &c.vals("sizes")?)))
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
    one("item _local_scalar_dense is_nonzero", |c| Ok(c.val(0)?.only())),
    many(
        "_assert_tensor_metadata _assert_scalar _assert_async sym_constrain_range \
        sym_constrain_range_for_size",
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
        return ensure(dtype == x.dtype() && !c.is_complex(), "it reads the bits as another type")
            .map(|()| x);
    }
    let given = c.vals(1)?;
    // Beside a size of 0, -1 could stand for anything.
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
