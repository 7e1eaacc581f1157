//! Resizing, sampling and shuffling of images, and torchvision's detection operators.

use graphlathe_ir::{DType, Tensor, attrs};
use itertools::Itertools;

use super::pooling::spatial_axes;
use super::{One, Rule, one};
use crate::build::{Operand, Val, op};
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one("upsample_nearest1d upsample_nearest2d upsample_nearest3d", |c| nearest(c, 0.0)),
    one("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", |c| {
        nearest(c, 0.5)
    }),
    one(
        "upsample_linear1d upsample_bilinear2d upsample_trilinear3d _upsample_bilinear2d_aa",
        |c| interpolate(c, "linear"),
    ),
    one("upsample_bicubic2d _upsample_bicubic2d_aa", |c| interpolate(c, "cubic")),
    one("grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample),
    one("affine_grid_generator", |c| {
        let corners = i64::from(c.flag("align_corners")?);
        Ok(op!(AffineGrid(c.val(0)?, c.vals(1)?; align_corners = corners)))
    }),
    one("pixel_shuffle", pixel_shuffle),
    one("pixel_unshuffle", pixel_unshuffle),
    one("channel_shuffle", channel_shuffle),
    one("torchvision.nms", nms),
    one("torchvision.roi_align", roi_align).older_opset(),
];

/// What one spatial axis is resized to.
struct Target<'a> {
    axis: i64,
    size: Val<'a>,
    /// If there is one, coordinates follow it, and not the ratio of the sizes.
    factor: Option<f64>,
}

fn targets<'a>(c: &Call<'a>) -> Lowered<Vec<Target<'a>>> {
    let (x, axes) = (c.val(0)?, spatial_axes(c) as usize);
    let sizes = c.or::<Vec<Val>>("output_size", Vec::new())?;
    let factors = c.or::<Vec<f64>>("scale_factors", Vec::new())?;
    let names =
        if axes == 1 { &["scales"] } else { &["scales_d", "scales_h", "scales_w"][3 - axes..] };
    let target = |(index, name): (usize, &&str)| {
        let (axis, factor) = (index as i64 + 2, factors.get(index).copied().or(c.opt(*name)?));
        let size =
            match (sizes.get(index), c.dims().get(index + 2).and_then(|dim| dim.fixed()), factor) {
                (Some(&size), ..) => size,
                (_, Some(size), _) => c.builder.int(size),
                (.., Some(factor)) if factor.fract() == 0.0 => x.size(axis) * factor,
                (.., Some(factor)) => (x.size(axis).cast(DType::F64) * factor).cast(DType::I64),
                _ => return Err("it has neither sizes nor scale factors".to_string()),
            };
        Ok(Target { axis, size, factor })
    };
    names.iter().enumerate().map(target).collect()
}

/// Each is rounded up, so that no axis comes out shorter than in PyTorch.
fn scales<'a>(x: Val<'a>, factors: Vec<f64>) -> Val<'a> {
    let at_least = |factor: f64| {
        if f64::from(factor as f32) < factor { (factor as f32).next_up() } else { factor as f32 }
    };
    let all = [1.0, 1.0].into_iter().chain(factors).map(at_least).collect_vec();
    x.builder.constant(Tensor::vector(&all))
}

/// `shift` is where in a pixel its position is taken.
fn nearest<'a>(c: &Call<'a>, shift: f64) -> One<'a> {
    let (x, targets) = (c.val(0)?, targets(c)?);
    let whole = |target: &Target<'a>| {
        let ratio = || Some(target.size.symbolic().exact_div(&x.dim(target.axis))?.fixed()? as f64);
        target.factor.or_else(ratio).filter(|factor| factor.fract() == 0.0)
    };
    if let Some(factors) = targets.iter().map(whole).collect() {
        return Ok(op!(Resize(x, None, scales(x, factors);
            coordinate_transformation_mode = "asymmetric",
            mode = "nearest",
            nearest_mode = "floor")));
    }
    // Resize divides where PyTorch multiplies, and at other ratios that can pick another pixel.
    Ok(targets.into_iter().fold(x, |x, Target { axis, size, factor }| {
        let step = match factor {
            Some(factor) => c.builder.scalar(DType::F32, 1.0 / factor),
            None => x.size(axis).cast(DType::F32) / size.cast(DType::F32),
        };
        let sources = ((size.range().cast(DType::F32) + shift) * step).cast(DType::I64);
        x.gather(axis, sources.min((x.size(axis) - 1).settled()))
    }))
}

fn interpolate<'a>(c: &Call<'a>, mode: &str) -> One<'a> {
    let (x, mut targets, corners) = (c.val(0)?, targets(c)?, c.flag("align_corners")?);
    // PyTorch's linear modes leave an axis alone if it keeps its size, whatever the factor.
    for target in targets.iter_mut().filter(|_| mode == "linear" && !c.name.ends_with("_aa")) {
        if x.dim(target.axis).same_as(&target.size.symbolic()) {
            target.factor = target.factor.and(Some(1.0));
        }
    }
    ensure(x.dtype().is_float(), "it interpolates integers")?;
    let coordinates = if corners { "align_corners" } else { "half_pixel" };
    let mut attributes = attrs![coordinate_transformation_mode = coordinates, mode = mode];
    if c.name.ends_with("_aa") {
        ensure(!corners, "it has both antialias and align_corners")?;
        attributes.extend(attrs![antialias = 1, cubic_coeff_a = -0.5f32, exclude_outside = 1]);
    }
    let sizes = x.sizes_of(0..2).into_iter().chain(targets.iter().map(|target| target.size));
    let goal = match targets.iter().map(|target| target.factor).collect::<Option<Vec<_>>>() {
        Some(factors) if !corners => [scales(x, factors).into(), Operand::Absent],
        _ => [Operand::Absent, sizes.collect_vec().into()],
    };
    let inputs = [x.into(), Operand::Absent].into_iter().chain(goal).collect();
    let trim = |x: Val<'a>, target: &Target<'a>| {
        let rounded = target.factor.is_some_and(|factor| f64::from(factor as f32) != factor);
        let fits = !rounded || x.dim(target.axis).same_as(&target.size.symbolic());
        if fits { x } else { x.slice(target.axis, c.builder.int(0), target.size) }
    };
    Ok(targets.iter().fold(c.builder.emit("Resize", inputs, attributes, 1)[0], trim))
}

fn grid_sample<'a>(c: &Call<'a>) -> One<'a> {
    let choice = |name: &str, options: [&'static str; 3]| -> Lowered<&str> {
        let chosen = usize::try_from(c.get::<i64>(name)?).ok().and_then(|code| options.get(code));
        chosen.copied().ok_or_else(|| format!("its {name} is not known"))
    };
    let mode = choice("interpolation_mode", ["linear", "nearest", "cubic"])?;
    let padding = choice("padding_mode", ["zeros", "border", "reflection"])?;
    let corners = i64::from(c.flag("align_corners")?);
    let (x, grid) = (c.typed(0)?, c.typed(1)?);
    Ok(op!(GridSample(x, grid; align_corners = corners, mode = mode, padding_mode = padding)))
}

/// Applies what needs four axes to images with any number of leading ones.
fn on_images<'a>(x: Val<'a>, apply: impl FnOnce(Val<'a>) -> Val<'a>) -> Val<'a> {
    let leading = x.rank() - 3;
    apply(x.merge(0, leading - 1)).regroup(0, 0, &x.sizes_of(0..leading))
}

fn pixel_shuffle<'a>(c: &Call<'a>) -> One<'a> {
    let factor: i64 = c.get(1)?;
    Ok(on_images(c.val(0)?, |x| op!(DepthToSpace(x; blocksize = factor, mode = "CRD"))))
}

/// SpaceToDepth orders the channels another way.
fn pixel_unshuffle<'a>(c: &Call<'a>) -> One<'a> {
    let factor = c.val(1)?;
    Ok(on_images(c.val(0)?, |x| {
        let blocks = x.regroup(2, 3, &[x.size(2) / factor, factor, x.size(3) / factor, factor]);
        blocks.permute([0, 1, 3, 5, 2, 4]).merge(1, 3)
    }))
}

fn channel_shuffle<'a>(c: &Call<'a>) -> One<'a> {
    let (x, groups) = (c.val(0)?, c.val(1)?);
    let grouped = x.regroup(1, 1, &[groups, x.size(1) / groups]);
    Ok(grouped.permute([0, 2, 1].into_iter().chain(3..=x.rank())).merge(1, 2))
}

fn nms<'a>(c: &Call<'a>) -> One<'a> {
    let [boxes, scores, overlap] = [c.val(0)?, c.val(1)?, c.val(2)?].map(|x| x.cast(DType::F32));
    let kept = op!(NonMaxSuppression(
        boxes.framed(1, 0),
        scores.framed(2, 0),
        vec![scores.size(0)],
        overlap.flat()
    ));
    Ok(kept.select(1, 2))
}

fn roi_align<'a>(c: &Call<'a>) -> One<'a> {
    let (x, regions) = (c.typed(0)?, c.typed(1)?);
    let coordinates = if c.flag("aligned")? { "half_pixel" } else { "output_half_pixel" };
    Ok(op!(RoiAlign(x, regions.narrow(1, 1, 5), regions.select(1, 0).cast(DType::I64);
        coordinate_transformation_mode = coordinates,
        output_height = c.get::<i64>("pooled_height")?,
        output_width = c.get::<i64>("pooled_width")?,
        sampling_ratio = c.get::<i64>("sampling_ratio")?.max(0),
        spatial_scale = c.get::<f64>("spatial_scale")? as f32)))
}
