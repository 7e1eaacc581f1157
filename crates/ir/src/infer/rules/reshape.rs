//! Operators that change the shape of a tensor, and keep its elements in their order.

use itertools::Itertools;

use crate::Dim;
use crate::infer::outcome::{Outcome, Stop, normal_axes, require, unknown_dims};
use crate::infer::site::Site;

pub fn reshape(site: &mut Site<'_>) -> Outcome {
    let target = site.argument("shape", 1)?.ok_or(Stop::Unknown)?;
    let source = site.ty(0).shape();
    let copies_zeros = !site.node.flag("allowzero");
    let mut shape = if copies_zeros { with_zeros_copied(site, &target) } else { target.clone() };

    let minus_ones: Vec<usize> = target.iter().positions(|size| size.is(-1)).collect();
    require(minus_ones.len() < 2, || format!("the shape {target:?} has more than one -1"))?;
    if let Some(&axis) = minus_ones.first() {
        // Beside a 0 there is no telling what -1 means. With `allowzero`, ONNX Runtime guesses.
        for size in other_sizes(&shape, axis) {
            if copies_zeros {
                site.require_positive(size);
            } else {
                site.require_positive_by_standard(size);
            }
        }
        shape[axis] = remaining_size(site, &shape, axis);
    } else {
        allow_for_computed_minus_one(site, &target, &mut shape);
    }

    if let Some(source) = source {
        let fits = site.require_equal(&Dim::product(source), &Dim::product(&shape), "").is_ok();
        require(fits, || format!("{source:?} cannot be reshaped to {target:?}"))?;
    }
    set_reshaped(site, shape)
}

/// `target`, in which a 0 stands for the input's size at that axis.
fn with_zeros_copied(site: &Site<'_>, target: &[Dim]) -> Vec<Dim> {
    let Some(source) = site.ty(0).shape() else {
        return target.iter().map(|size| size.nonzero_or(&Dim::Unknown)).collect();
    };
    let mut shape = Vec::with_capacity(target.len());
    for (axis, size) in target.iter().enumerate() {
        if let Some(own) = source.get(axis) {
            shape.push(size.nonzero_or(own));
            continue;
        }
        // There is no size to copy, so a 0 would be an error.
        if size.is_non_negative() {
            site.require_positive(size);
        }
        shape.push(size.clone());
    }
    shape
}

/// A size that is computed at run time may turn out to be -1, if no other is.
fn allow_for_computed_minus_one(site: &Site<'_>, target: &[Dim], shape: &mut [Dim]) {
    let may_be_negative = |size: &Dim| size.fixed().is_none() && !size.is_non_negative();
    let axes: Vec<usize> = target.iter().positions(may_be_negative).collect();
    if axes.is_empty() {
        return;
    }
    // If no other size may be 0, the number of elements leaves it no choice.
    if let [axis] = axes[..]
        && other_sizes(shape, axis).all(|size| size.bounds().0 > 0)
    {
        shape[axis] = remaining_size(site, shape, axis);
        return;
    }
    let has_all_elements = |source: &[Dim]| Dim::product(source).same_as(&Dim::product(&*shape));
    if !site.ty(0).shape().is_some_and(has_all_elements) {
        for axis in axes {
            shape[axis] = Dim::Unknown;
        }
    }
}

/// The size at `axis` with which `shape` has as many elements as the input.
fn remaining_size(site: &Site<'_>, shape: &[Dim], axis: usize) -> Dim {
    match site.ty(0).shape() {
        Some(source) => quotient(site, source, other_sizes(shape, axis)),
        None => Dim::Unknown,
    }
}

fn other_sizes(shape: &[Dim], axis: usize) -> impl Iterator<Item = &Dim> {
    shape[..axis].iter().chain(&shape[axis + 1..])
}

/// The product of `source` over that of `others`. Equal factors cancel first, to keep it small.
fn quotient<'a>(site: &Site<'_>, source: &[Dim], others: impl Iterator<Item = &'a Dim>) -> Dim {
    let mut factors = source.to_vec();
    let mut divisor = Dim::ONE;
    for other in others {
        let is_equal = |factor: &Dim| factor.same_as(other) && !other.is(0);
        if let Some(index) = factors.iter().position(is_equal) {
            factors.remove(index);
        } else if let Some(wider) = factors.iter_mut().find(|factor| factor.is_broadcast_of(other))
        {
            *wider = site.exact_quotient(wider.clone(), other.clone());
        } else {
            divisor = divisor * other;
        }
    }
    site.exact_quotient(Dim::product(&factors), divisor)
}

pub fn flatten(site: &mut Site<'_>) -> Outcome {
    site.set_shape(0, [Dim::Unknown, Dim::Unknown])?;
    let shape = site.shape(0)?;
    let axis =
        if site.int("axis")? == shape.len() as i64 { shape.len() } else { site.axis(shape.len())? };
    set_reshaped(site, vec![Dim::product(&shape[..axis]), Dim::product(&shape[axis..])])
}

pub fn squeeze(site: &mut Site<'_>) -> Outcome {
    let shape = site.shape(0)?;
    let axes = match site.argument("axes", 1)? {
        Some(axes) if axes.iter().any(|axis| axis.fixed().is_none()) => {
            return site
                .set_shape(0, unknown_dims(&Dim::Fixed(shape.len() as i64 - axes.len() as i64))?);
        }
        Some(axes) if !axes.is_empty() => normal_axes(&axes, shape.len())?,
        // The standard and ONNX Runtime disagree on what an empty list of axes means.
        Some(_) if shape.iter().any(|dim| dim.equals(&Dim::ONE) != Some(false)) => {
            return Err(Stop::Unknown);
        }
        _ if shape.iter().any(|dim| dim.equals(&Dim::ONE).is_none()) => return Err(Stop::Unknown),
        _ => shape.iter().positions(|dim| dim.is(1)).collect(),
    };
    for &axis in &axes {
        site.require_equal(&shape[axis], &Dim::ONE, "a squeezed axis and 1")?;
    }
    set_reshaped(
        site,
        (0..shape.len())
            .filter(|axis| !axes.contains(axis))
            .map(|axis| shape[axis].clone())
            .collect(),
    )
}

pub fn unsqueeze(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape(0)?.to_vec();
    let axes = site.argument("axes", 1)?.ok_or(Stop::Unknown)?;
    let rank = shape.len() + axes.len();
    site.set_shape(0, vec![Dim::Unknown; rank])?;
    let axes = normal_axes(&axes, rank)?;
    require(axes.iter().all_unique(), || format!("the axes {axes:?} repeat"))?;
    for axis in axes.into_iter().sorted() {
        shape.insert(axis, Dim::ONE);
    }
    set_reshaped(site, shape)
}

/// Gives the result `shape`, and the elements of the input.
fn set_reshaped(site: &mut Site<'_>, shape: Vec<Dim>) -> Outcome {
    site.set_contents(0, site.contents(0));
    site.set_shape(0, shape)
}
