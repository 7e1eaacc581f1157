//! `interpolate`, in each of its modes.

use graphlathe_ir::{DType, Op, Operand, Tensor, attrs, op};
use itertools::Itertools;

use super::pooling::spatial_axes;
use super::rule::{One, Rule, one};
use crate::build::Val;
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
    /// Whether the factor is just above `whole`, and may give the size that `whole` would. Kernels
    /// then differ in which of the two they follow, unless the axis has a single pixel.
    fn may_round_to(&self, x: Val<'a>, whole: f64) -> bool {
        let Some(factor) = self.factor else { return false };
        let shortest = x.dim(self.axis).fixed().unwrap_or(2) as f64;
        let is_above = f64::from(factor as f32) > whole;
        shortest > 1.0 && is_above && (shortest * factor).floor() == shortest * whole
    }

    /// Whether `x` is known to have the target's size along its axis.
    fn is_size_of(&self, x: Val<'a>) -> bool {
        x.dim(self.axis).same_as(&self.size.symbolic())
    }

    /// The factor, or else the ratio of the sizes, if that is an integer.
    fn whole_factor(&self, x: Val<'a>) -> Option<f64> {
        let factor = match self.factor {
            Some(factor) => factor,
            None => self.size.symbolic().exact_div(&x.dim(self.axis))?.fixed()? as f64,
        };
        if factor.fract() == 0.0 { Some(factor) } else { None }
    }
}

fn targets<'a>(c: &Call<'a>) -> Lowered<Vec<Target<'a>>> {
    let x = c.val(0)?;
    let axes = spatial_axes(c) as usize;
    let sizes = c.or::<Vec<Val>>("output_size", Vec::new())?;
    let factors = c.or::<Vec<f64>>("scale_factors", Vec::new())?;
    let names =
        if axes == 1 { &["scales"] } else { &["scales_d", "scales_h", "scales_w"][3 - axes..] };
    let mut targets = Vec::new();
    for (index, &name) in names.iter().enumerate() {
        let axis = index as i64 + 2;
        let factor = factors.get(index).copied().or(c.opt(name)?);
        let size = if let Some(&size) = sizes.get(index) {
            size
        } else if let Some(size) = c.dims().get(index + 2).and_then(|dim| dim.fixed()) {
            c.builder.int(size)
        } else {
            scaled_size(x, axis, factor.ok_or("it has neither sizes nor scale factors")?)
        };
        targets.push(Target { axis, size, factor });
    }
    Ok(targets)
}

/// The size of an axis times `factor`, rounded down.
fn scaled_size(x: Val<'_>, axis: i64, factor: f64) -> Val<'_> {
    let size = x.size(axis);
    if factor.fract() == 0.0 {
        size * factor
    } else {
        (size.cast(DType::F64) * factor).cast(DType::I64)
    }
}

/// The sizes of all axes of the result.
fn result_sizes<'a>(x: Val<'a>, targets: &[Target<'a>]) -> Vec<Val<'a>> {
    x.sizes_of(0..2).into_iter().chain(targets.iter().map(|target| target.size)).collect()
}

/// Resize's scales. Each is rounded up to an f32, so that no axis comes out shorter than in
/// PyTorch.
fn scales<'a>(x: Val<'a>, factors: Vec<f64>) -> Val<'a> {
    let round_up = |factor: f64| {
        if f64::from(factor as f32) < factor { (factor as f32).next_up() } else { factor as f32 }
    };
    let all = [1.0, 1.0].into_iter().chain(factors).map(round_up).collect_vec();
    x.builder.constant(Tensor::vector(&all))
}

/// `shift` is where in a pixel its position is taken.
fn nearest<'a>(c: &Call<'a>, shift: f64) -> One<'a> {
    let x = c.val(0)?;
    let targets = targets(c)?;
    let is_ambiguous =
        |target: &Target<'a>| target.may_round_to(x, 1.0) || target.may_round_to(x, 2.0);
    ensure(
        shift > 0.0 || targets.len() == 1 || !targets.iter().any(is_ambiguous),
        "its scale_factor can give the size that 1 or 2 would, where PyTorch's own kernels \
        disagree; pass size instead",
    )?;
    if let Some(factors) = targets.iter().map(|target| target.whole_factor(x)).collect() {
        return Ok(op!(x.builder, Resize(x, Operand::Absent, scales(x, factors);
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
        x.gather(axis, sources.min((x.size(axis) - 1).folded()))
    }))
}

fn interpolate<'a>(c: &Call<'a>, mode: &str) -> One<'a> {
    let x = c.val(0)?;
    let targets = targets(c)?;
    let corners = c.flag("align_corners")?;
    let antialias = c.name.ends_with("_aa");
    ensure(x.dtype().is_float(), "it interpolates integers")?;
    ensure(!(antialias && corners), "it has both antialias and align_corners")?;
    let coordinates = if corners { "align_corners" } else { "half_pixel" };
    let mut attributes = attrs![coordinate_transformation_mode = coordinates, mode = mode];
    if antialias {
        attributes.extend(attrs![antialias = 1, cubic_coeff_a = -0.5f32, exclude_outside = 1]);
    }
    let resize = |x: Val<'a>, scales: Operand, sizes: Operand| {
        c.builder.emit(Op::Resize, vec![x.into(), Operand::Absent, scales, sizes], attributes)
    };
    let factors = match targets.iter().map(|target| target.factor).collect::<Option<Vec<_>>>() {
        Some(factors) if !corners => factors,
        // Coordinates then follow the ratio of the sizes.
        _ => {
            let sizes = c.builder.vector(&result_sizes(x, &targets));
            return Ok(resize(x, Operand::Absent, sizes.into()));
        }
    };
    let mut resized = if mode == "linear" || antialias {
        resize(x, scales_of_changing_axes(x, &targets, factors).into(), Operand::Absent)
    } else {
        resize(with_margin(x, &targets)?, scales(x, factors).into(), Operand::Absent)
    };
    // A scale that was rounded up, or a margin, can leave an axis too long.
    for target in &targets {
        let is_rounded = target.factor.is_some_and(|factor| f64::from(factor as f32) != factor);
        let may_be_longer = is_rounded || target.may_round_to(x, 1.0);
        if may_be_longer && !target.is_size_of(resized) {
            resized = resized.slice(target.axis, c.builder.int(0), target.size);
        }
    }
    Ok(resized)
}

/// Scales that leave an axis alone if it keeps its size, as PyTorch does in all but plain bicubic.
fn scales_of_changing_axes<'a>(
    x: Val<'a>,
    targets: &[Target<'a>],
    mut factors: Vec<f64>,
) -> Val<'a> {
    for (target, factor) in targets.iter().zip(&mut factors) {
        if target.is_size_of(x) {
            *factor = 1.0;
        }
    }
    let scales = scales(x, factors);
    let is_known_only_at_run_time =
        |target: &Target<'a>| !target.is_size_of(x) && target.may_round_to(x, 1.0);
    if !targets.iter().any(is_known_only_at_run_time) {
        return scales;
    }
    let sizes = result_sizes(x, targets);
    x.apply(Op::Shape).equal(x.builder.vector(&sizes)).choose(1.0, scales)
}

/// ONNX Runtime copies a tensor whose shape stays, whatever the scales. Repeats of the last pixel
/// make an axis grow, and change no result.
fn with_margin<'a>(x: Val<'a>, targets: &[Target<'a>]) -> One<'a> {
    let is_unchanged = |target: &Target<'a>| {
        target.factor.is_some_and(|factor| factor as f32 == 1.0) || x.dim(target.axis).is(1)
    };
    let may_keep_shape =
        targets.iter().all(|target| is_unchanged(target) || target.may_round_to(x, 1.0));
    if !may_keep_shape {
        return Ok(x);
    }
    let changed = targets.iter().find(|target| !is_unchanged(target));
    let Some(&Target { axis, factor: Some(factor), .. }) = changed else { return Ok(x) };
    let margin = (1.0 / (factor - 1.0)).ceil();
    ensure(margin <= MAX_MARGIN, "its scale_factor is too near 1; pass size instead")?;
    let pad = |index| if index == x.rank() + axis { margin as i64 } else { 0 };
    Ok(op!(x.builder, Pad(x, (0..2 * x.rank()).map(pad).collect_vec(); mode = "edge")))
}
