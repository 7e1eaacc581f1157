//! `interpolate`, in each of its modes.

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
];

/// The most pixels that are added to an axis to make it grow.
const MAX_MARGIN: f64 = 65536.0;

/// What one spatial axis is resized to.
struct Target<'a> {
    axis: i64,
    size: Val<'a>,
    /// If there is one, coordinates follow it, and not the ratio of the sizes.
    factor: Option<f64>,
}

impl<'a> Target<'a> {
    /// Whether the factor is just above `whole`, and may give the size that `whole` would.
    /// Kernels then differ in which of the two they follow. For a single pixel that is all one.
    fn may_pass_for(&self, x: Val<'a>, whole: f64) -> bool {
        let above = |factor: &f64| f64::from(*factor as f32) > whole;
        let shortest = x.dim(self.axis).fixed().unwrap_or(2) as f64;
        let fits = |factor: f64| (shortest * factor).floor() == shortest * whole;
        shortest > 1.0 && self.factor.filter(above).is_some_and(fits)
    }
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
    let is_doubtful =
        |target: &Target<'a>| target.may_pass_for(x, 1.0) || target.may_pass_for(x, 2.0);
    ensure(
        shift > 0.0 || targets.len() == 1 || !targets.iter().any(is_doubtful),
        "its scale_factor can give the size that 1 or 2 would, where PyTorch's own kernels \
        disagree; pass size instead",
    )?;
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
    let (x, targets, corners) = (c.val(0)?, targets(c)?, c.flag("align_corners")?);
    let antialias = c.name.ends_with("_aa");
    ensure(x.dtype().is_float(), "it interpolates integers")?;
    ensure(!(antialias && corners), "it has both antialias and align_corners")?;
    let coordinates = if corners { "align_corners" } else { "half_pixel" };
    let mut attributes = attrs![coordinate_transformation_mode = coordinates, mode = mode];
    if antialias {
        attributes.extend(attrs![antialias = 1, cubic_coeff_a = -0.5f32, exclude_outside = 1]);
    }
    let resize = |x: Val<'a>, scales: Option<Val<'a>>, sizes: Operand<'a>| {
        let inputs = vec![x.into(), Operand::Absent, scales.into(), sizes];
        c.builder.emit("Resize", inputs, attributes, 1)[0]
    };
    let factors = targets.iter().map(|target| target.factor).collect::<Option<Vec<_>>>();
    let Some(factors) = factors.filter(|_| !corners) else {
        let sizes = x.sizes_of(0..2).into_iter().chain(targets.iter().map(|target| target.size));
        return Ok(resize(x, None, sizes.collect_vec().into()));
    };
    let resized = match mode == "linear" || antialias {
        true => resize(x, Some(sparing_scales(x, &targets, factors)), Operand::Absent),
        false => resize(with_margin(x, &targets)?, Some(scales(x, factors)), Operand::Absent),
    };
    let trim = |y: Val<'a>, target: &Target<'a>| {
        let rounded = target.factor.is_some_and(|factor| f64::from(factor as f32) != factor);
        let may_be_longer = rounded || target.may_pass_for(x, 1.0);
        let fits = !may_be_longer || y.dim(target.axis).same_as(&target.size.symbolic());
        if fits { y } else { y.slice(target.axis, c.builder.int(0), target.size) }
    };
    Ok(targets.iter().fold(resized, trim))
}

/// Scales that leave an axis alone if it keeps its size, as PyTorch does in all but plain bicubic.
fn sparing_scales<'a>(x: Val<'a>, targets: &[Target<'a>], factors: Vec<f64>) -> Val<'a> {
    let stays = |target: &Target<'a>| x.dim(target.axis).same_as(&target.size.symbolic());
    let known = |(target, factor)| if stays(target) { 1.0 } else { factor };
    let scales = scales(x, targets.iter().zip(factors).map(known).collect());
    if targets.iter().all(|target| stays(target) || !target.may_pass_for(x, 1.0)) {
        return scales;
    }
    let sizes = x.sizes_of(0..2).into_iter().chain(targets.iter().map(|target| target.size));
    x.apply("Shape").equal(sizes.collect_vec()).choose(1.0, scales)
}

/// ONNX Runtime copies a tensor whose shape stays, whatever the scales. Repeats of the last pixel
/// make an axis grow, and change no result.
fn with_margin<'a>(x: Val<'a>, targets: &[Target<'a>]) -> One<'a> {
    let is_idle = |target: &Target<'a>| {
        target.factor.is_some_and(|factor| factor as f32 == 1.0) || x.dim(target.axis).is(1)
    };
    let may_stay = targets.iter().all(|target| is_idle(target) || target.may_pass_for(x, 1.0));
    let Some(&Target { axis, factor: Some(factor), .. }) =
        targets.iter().find(|target| may_stay && !is_idle(target))
    else {
        return Ok(x);
    };
    let margin = (1.0 / (factor - 1.0)).ceil();
    ensure(margin <= MAX_MARGIN, "its scale_factor is too near 1; pass size instead")?;
    let pad = |index| if index == x.rank() + axis { margin as i64 } else { 0 };
    Ok(op!(Pad(x, (0..2 * x.rank()).map(pad).collect_vec(); mode = "edge")))
}
