//! Operators on images: sliding windows, resampling and regions.

use itertools::Itertools;

use super::layout::listed_axes;
use crate::infer::outcome::{Outcome, Stop, require};
use crate::infer::site::Site;
use crate::{Dim, Op};

/// A sliding window along one axis.
struct Window {
    /// From its first element to its last, with dilation.
    extent: Dim,
    stride: i64,
    pads: [i64; 2],
}

fn per_axis(site: &Site<'_>, name: &str, count: usize, default: i64) -> Outcome<Vec<i64>> {
    let values = match site.node.ints(name) {
        None | Some([]) => vec![default; count],
        Some(values) => values.to_vec(),
    };
    require(values.len() == count, || format!("{name} has {} values, not {count}", values.len()))?;
    require(default == 0 || values.iter().all(|&value| value > 0), || {
        format!("{name} must be positive")
    })?;
    Ok(values)
}

fn windows(site: &Site<'_>, rank: usize, kernel: Option<&[Dim]>) -> Outcome<Vec<Window>> {
    let kernel = match site.node.ints("kernel_shape") {
        Some([_, ..]) => {
            per_axis(site, "kernel_shape", rank, 1)?.into_iter().map(Dim::Fixed).collect()
        }
        _ => kernel.map_or_else(|| vec![Dim::Unknown; rank], <[Dim]>::to_vec),
    };
    require(kernel.len() == rank, || {
        format!("its kernel has {} axes, and its input {rank}", kernel.len())
    })?;
    let strides = per_axis(site, "strides", rank, 1)?;
    let dilations = per_axis(site, "dilations", rank, 1)?;
    let valid = site.node.string("auto_pad") == Some("VALID");
    let pads = if valid { vec![0; 2 * rank] } else { per_axis(site, "pads", 2 * rank, 0)? };
    let window = |axis: usize| Window {
        extent: (kernel[axis].clone() - 1) * dilations[axis] + 1,
        stride: strides[axis],
        pads: [pads[axis], pads[axis + rank]],
    };
    Ok((0..rank).map(window).collect())
}

fn pads_to_same(site: &Site<'_>) -> bool {
    site.node.string("auto_pad").is_some_and(|mode| mode.starts_with("SAME"))
}

/// The sizes of a batch of images, whatever their layout.
struct Image {
    batch: Dim,
    channels: Dim,
    spatial: Vec<Dim>,
}

/// The sizes of the first input.
fn image(site: &Site<'_>) -> Outcome<Image> {
    let mut spatial = site.shape_from_rank(0, 2)?.to_vec();
    let batch = spatial.remove(0);
    let channels = spatial.remove(if channels_last(site) { spatial.len() - 1 } else { 0 });
    Ok(Image { batch, channels, spatial })
}

fn channels_last(site: &Site<'_>) -> bool {
    site.node.flag("channels_last") || site.schema.op == Op::MsNhwcMaxPool
}

fn set_image(site: &mut Site<'_>, batch: Dim, channels: Dim, mut shape: Vec<Dim>) -> Outcome {
    shape.insert(if channels_last(site) { shape.len() } else { 0 }, channels);
    shape.insert(0, batch);
    for output in 0..site.output_count() {
        site.set_shape(output, shape.clone())?;
    }
    Ok(())
}

/// What slides a window. The two differ where the window is larger than the input.
#[derive(Clone, Copy, PartialEq)]
enum Layer {
    Convolution,
    Pool,
}

/// How many positions the window has along each spatial axis.
fn slide(
    site: &Site<'_>,
    layer: Layer,
    spatial: &[Dim],
    kernel: Option<&[Dim]>,
) -> Outcome<Vec<Dim>> {
    let positions = |(size, Window { extent, stride, pads }): (&Dim, Window)| {
        let room = size.clone() + pads[0] + pads[1] - extent;
        if pads_to_same(site) {
            size.ceil_div(stride)
        } else if site.node.flag("ceil_mode") {
            // A window that would start in the padding at the end is left out.
            let all = room.ceil_div(stride) + 1;
            let kept = all.clone().minimum((size.clone() + pads[0]).ceil_div(stride));
            // Before opset 22 `onnx` counts it, and with a dynamic axis no padding can settle that.
            let is_dynamic = spatial.iter().any(|size| size.fixed().is_none());
            if is_dynamic && all.fixed() != kept.fixed() { Dim::Unknown } else { kept }
        } else if layer == Layer::Pool && stride > 1 && !room.is_non_negative() {
            // Where the window does not fit, a convolution fails, but a pool rounds toward zero.
            (room.floor_div(stride) + 1).maximum(room.ceil_div(stride).minimum(0) + 1)
        } else {
            room.floor_div(stride) + 1
        }
    };
    Ok(spatial.iter().zip(windows(site, spatial.len(), kernel)?).map(positions).collect())
}

/// The weights are input `weights`; quantized forms have parameters in between.
pub fn conv(site: &mut Site<'_>, weights: usize) -> Outcome {
    let Image { batch, channels, spatial } = image(site)?;
    let weights = site.ty(weights).shape().filter(|shape| shape.len() >= 2);
    if let Some(weights) = weights {
        let expected = weights[1].clone() * site.node.int("group").unwrap_or(1);
        site.require_equal(&channels, &expected, "the channels of its input and of its weights")?;
    }
    let spatial = slide(site, Layer::Convolution, &spatial, weights.map(|shape| &shape[2..]))?;
    if site.schema.op == Op::Conv {
        for size in &spatial {
            site.require_positive(size);
        }
    }
    set_image(site, batch, weights.map_or(Dim::Unknown, |shape| shape[0].clone()), spatial)
}

pub fn pool(site: &mut Site<'_>) -> Outcome {
    let Image { batch, channels, spatial } = image(site)?;
    // ONNX Runtime leaves the dilation out of the padding, and so gives less than the standard does.
    let is_dilated =
        site.node.ints("dilations").is_some_and(|all| all.iter().any(|&each| each > 1));
    if is_dilated && pads_to_same(site) {
        return set_image(site, batch, channels, vec![Dim::Unknown; spatial.len()]);
    }
    set_image(site, batch, channels, slide(site, Layer::Pool, &spatial, None)?)
}

pub fn global_pool(site: &mut Site<'_>) -> Outcome {
    let Image { batch, channels, spatial } = image(site)?;
    set_image(site, batch, channels, vec![Dim::ONE; spatial.len()])
}

/// The spatial sizes that a transposed convolution or an unpooling gives.
fn transposed_sizes(site: &Site<'_>, spatial: &[Dim], kernel: Option<&[Dim]>) -> Outcome<Vec<Dim>> {
    let extra = per_axis(site, "output_padding", spatial.len(), 0)?;
    let size = |((size, Window { extent, stride, pads }), extra): ((&Dim, Window), i64)| {
        let full = (size.clone() - 1) * stride + extent + extra;
        if !pads_to_same(site) {
            return full - pads[0] - pads[1];
        }
        // ONNX Runtime counts the output padding as part of that size, and `onnx` adds it.
        if extra != 0 {
            return Dim::Unknown;
        }
        // With a kernel shorter than the stride, runtimes do not pad outwards as the standard does.
        let same = size.clone() * stride;
        if same.at_most(&full) { same } else { Dim::Unknown }
    };
    Ok(spatial.iter().zip(windows(site, spatial.len(), kernel)?).zip(extra).map(size).collect())
}

pub fn conv_transpose(site: &mut Site<'_>) -> Outcome {
    let Image { batch, spatial, .. } = image(site)?;
    let weights = site.shape_from_rank(1, 2)?;
    let spatial = match site.argument("output_shape", usize::MAX)? {
        Some(stated) if stated.len() >= spatial.len() => {
            stated[stated.len() - spatial.len()..].to_vec()
        }
        _ => transposed_sizes(site, &spatial, Some(&weights[2..]))?,
    };
    set_image(site, batch, weights[1].clone() * site.int("group")?, spatial)
}

pub fn unpool(site: &mut Site<'_>) -> Outcome {
    if site.has(2) {
        return site.set_shape(0, site.vector(2)?);
    }
    let Image { batch, channels, spatial } = image(site)?;
    set_image(site, batch, channels, transposed_sizes(site, &spatial, None)?)
}

pub fn regions(site: &mut Site<'_>) -> Outcome {
    let [_, channels, _, _] = site.dims(0)?.clone();
    let [count, _] = site.dims(1)?.clone();
    let spatial = match site.argument("pooled_shape", usize::MAX)? {
        Some(spatial) => spatial,
        None => vec![site.int("output_height")?.into(), site.int("output_width")?.into()],
    };
    set_image(site, count, channels, spatial)
}

pub fn resize(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape(0)?.to_vec();
    let axes = listed_axes(site, shape.len())?;
    let old = axes.iter().map(|&axis| shape[axis].clone()).collect_vec();
    let new = resized(site, &old).unwrap_or_else(|| vec![Dim::Unknown; old.len()]);
    require(new.len() == old.len(), || {
        format!("it has {} scales or sizes for {} axes", new.len(), old.len())
    })?;
    for (axis, size) in axes.into_iter().zip(new) {
        shape[axis] = size;
    }
    site.set_shape(0, shape)
}

fn resized(site: &Site<'_>, old: &[Dim]) -> Option<Vec<Dim>> {
    if let Some(sizes) = site.vector(3).ok().filter(|sizes| !sizes.is_empty()) {
        let pick = match site.node.string("keep_aspect_ratio_policy") {
            None | Some("stretch") => return Some(sizes),
            Some("not_larger") => f32::min,
            Some(_) => f32::max,
        };
        let old: Vec<f32> =
            old.iter().map(|size| Some(size.fixed()? as f32)).collect::<Option<_>>()?;
        let ratios: Vec<f32> = sizes
            .iter()
            .zip(&old)
            .map(|(new, old)| Some(new.fixed()? as f32 / old))
            .collect::<Option<_>>()?;
        let scale = ratios.into_iter().reduce(pick)?;
        return Some(old.iter().map(|size| Dim::Fixed((size * scale).round() as i64)).collect());
    }
    let scales = match site.node.floats("scales") {
        Some(scales) => scales.iter().copied().map(f64::from).collect(),
        None => site.floats(if site.schema.since >= 11 { 2 } else { 1 })?,
    };
    // Whether the region of interest changes the size differs between runtimes.
    let crops = site.node.string("coordinate_transformation_mode") == Some("tf_crop_and_resize");
    let scaled = |(size, &scale): (&Dim, &f64)| match size.fixed() {
        Some(n) if (n as f64 * scale).floor() == f64::from((n as f32 * scale as f32).floor()) => {
            Dim::Fixed((n as f64 * scale) as i64)
        }
        // Short binary fractions multiply exactly.
        None if (scale * 64.0).fract() == 0.0 => {
            (size.clone() * (scale * 64.0) as i64).floor_div(64)
        }
        _ => Dim::Unknown,
    };
    if scales.len() != old.len() || crops {
        return None;
    }
    Some(old.iter().zip(&scales).map(scaled).collect())
}

pub fn grid_sample(site: &mut Site<'_>) -> Outcome {
    let Image { batch, channels, .. } = image(site)?;
    let grid = site.shape_from_rank(1, 2)?;
    set_image(site, batch, channels, grid[1..grid.len() - 1].to_vec())
}

pub fn affine_grid(site: &mut Site<'_>) -> Outcome {
    let size = site.vector(1)?;
    let [batch, _, spatial @ ..] = size.as_slice() else { return Err(Stop::Unknown) };
    site.set_shape(
        0,
        [std::slice::from_ref(batch), spatial, &[Dim::Fixed(spatial.len() as i64)]].concat(),
    )
}

pub fn col2im(site: &mut Site<'_>) -> Outcome {
    let [batch, columns, _] = site.dims(0)?.clone();
    let block = site.vector(2).map_or(Dim::Unknown, |block| Dim::product(&block));
    set_image(site, batch, columns.floor_div(block), site.vector(1)?)
}
