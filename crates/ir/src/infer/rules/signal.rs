//! Operators on audio and text.

use crate::Dim;
use crate::infer::outcome::{Outcome, Stop, normal_axes};
use crate::infer::site::Site;

fn one_sided(length: Dim) -> Dim {
    length.floor_div(2) + 1
}

pub fn window(site: &mut Site<'_>) -> Outcome {
    site.set_dtype(0, site.node.dtype("output_datatype"));
    site.set_shape(0, [site.scalar(0)])
}

pub fn mel_weights(site: &mut Site<'_>) -> Outcome {
    site.set_dtype(0, site.node.dtype("output_datatype"));
    site.set_shape(0, [one_sided(site.scalar(1)), site.scalar(0)])
}

pub fn dft(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape_from_rank(0, 2)?.to_vec();
    let last = shape.len() - 1;
    let halved = site.node.flag("onesided");
    let inverse = site.node.flag("inverse");
    shape[last] = Dim::Fixed(if halved && inverse { 1 } else { 2 });
    if !halved && !site.has(1) {
        return site.set_shape(0, shape);
    }
    site.set_shape(0, [vec![Dim::Unknown; last], vec![shape[last].clone()]].concat())?;
    let axes =
        normal_axes(&site.argument("axis", 2)?.unwrap_or(vec![Dim::Fixed(-2)]), shape.len())?;
    let size = &mut shape[*axes.first().ok_or(Stop::Unknown)?];
    let length = if site.has(1) {
        site.scalar(1)
    } else if halved && inverse {
        (size.clone() - 1) * 2
    } else {
        size.clone()
    };
    *size = if halved && !inverse { one_sided(length) } else { length };
    site.set_shape(0, shape)
}

pub fn stft(site: &mut Site<'_>) -> Outcome {
    let signal = site.shape_from_rank(0, 2)?;
    let frame = match site.ty(2).shape() {
        Some([length]) => length.clone(),
        _ if site.has(2) || site.has(3) => site.scalar(3),
        _ => signal[1].clone(),
    };
    let frames = (signal[1].clone() - &frame).floor_div(site.scalar(1)) + 1;
    let bins = if site.node.flag("onesided") { one_sided(frame) } else { frame };
    site.set_shape(0, [signal[0].clone(), frames, bins, Dim::Fixed(2)])
}

/// The first input's shape with another last axis.
fn with_last(site: &mut Site<'_>, size: Dim) -> Outcome {
    let shape = site.shape_from_rank(0, 1)?;
    site.set_shape(0, [&shape[..shape.len() - 1], &[size]].concat())
}

pub fn normalize_strings(site: &mut Site<'_>) -> Outcome {
    with_last(site, Dim::Unknown)
}

pub fn split_strings(site: &mut Site<'_>) -> Outcome {
    site.copy_shape(0, 1)?;
    site.set_shape(0, [site.shape(0)?, &[Dim::Unknown]].concat())
}

pub fn tf_idf(site: &mut Site<'_>) -> Outcome {
    let highest = site.node.ints("ngram_indexes").and_then(|indexes| indexes.iter().max());
    with_last(site, highest.map_or(Dim::Unknown, |&index| Dim::Fixed(index) + 1))
}
