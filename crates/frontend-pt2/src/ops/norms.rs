//! Normalisations. The statistics that some return, for the backward pass, are left out.

use graphlathe_ir::{DType, Op, op};
use itertools::Itertools;

use super::activations::TRAINING;
use super::promotion::join;
use super::reductions::{Moments, moments, vector_norm};
use super::rule::{One, Rule, one};
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one(
        "batch_norm native_batch_norm _native_batch_norm_legit _batch_norm_no_update \
        _native_batch_norm_legit_no_training _native_batch_norm_legit_functional",
        |c| channel_norm(c, c.flag("training")?),
    ),
    one("instance_norm", |c| channel_norm(c, c.flag("use_input_stats")?)),
    one("layer_norm native_layer_norm", layer_norm),
    one("rms_norm _fused_rms_norm", rms_norm),
    one("group_norm native_group_norm", group_norm),
    one("_weight_norm", weight_norm),
];

/// The input, in a type that holds its weight too.
fn input<'a>(c: &Call<'a>) -> One<'a> {
    let others = [c.opt::<Val>("weight")?, c.opt("running_var")?].into_iter().flatten();
    Ok(c.val(0)?.cast(others.map(Val::dtype).fold(c.dtype(), join)))
}

/// An argument in the type of `x`, or else a tensor of `sizes` that holds `neutral`.
fn parameter<'a>(c: &Call<'a>, name: &str, x: Val<'a>, sizes: &[Val<'a>], neutral: f64) -> One<'a> {
    let given = c.opt::<Val>(name)?.map(|given| given.cast(x.dtype()));
    Ok(given.unwrap_or_else(|| x.like(neutral).fill(sizes)))
}

/// A weight and a bias for each channel.
struct Affine<'a> {
    weight: Val<'a>,
    bias: Val<'a>,
}

fn affine<'a>(c: &Call<'a>, x: Val<'a>) -> Lowered<Affine<'a>> {
    let channels = [x.size(1)];
    Ok(Affine {
        weight: parameter(c, "weight", x, &channels, 1.0)?,
        bias: parameter(c, "bias", x, &channels, 0.0)?,
    })
}

fn epsilon(c: &Call<'_>) -> Lowered<f32> {
    Ok(c.or("eps", 1e-5)? as f32)
}

fn channel_norm<'a>(c: &Call<'a>, own_statistics: bool) -> One<'a> {
    let mut x = input(c)?;
    let epsilon = epsilon(c)?;
    let updates_running_statistics = own_statistics && c.has("running_mean");
    ensure(!updates_running_statistics, TRAINING)?;
    if own_statistics && c.name == "instance_norm" {
        let Affine { weight, bias } = affine(c, x.widened())?;
        return Ok(instance_norm(x.widened(), weight, bias, epsilon));
    }
    let Moments { mean, variance } = if own_statistics {
        let axes = (0..x.rank()).filter(|&axis| axis != 1).collect_vec();
        x = centred(x.widened(), &axes);
        moments(x, &axes, false)
    } else {
        Moments { mean: c.val("running_mean")?, variance: c.val("running_var")? }
    };
    let Affine { weight, bias } = affine(c, x)?;
    let [mean, variance] = [mean, variance].map(|statistic| statistic.cast(x.dtype()));
    Ok(op!(x.builder, BatchNormalization(x, weight, bias, mean, variance; epsilon = epsilon)))
}

/// `x` less its mean over `axes`, which does not change a normalisation over them.
///
/// Runtimes sum an image in f32, and in an image of one colour they would scale the rounding error
/// of the mean up to 1. The centred values are so small that their own mean comes out right. One
/// axis is averaged at a time, which keeps the sums short.
fn centred<'a>(x: Val<'a>, axes: &[i64]) -> Val<'a> {
    x - axes.iter().rev().fold(x, |means, &axis| means.reduce(Op::ReduceMean, &[axis], true))
}

fn instance_norm<'a>(x: Val<'a>, weight: Val<'a>, bias: Val<'a>, epsilon: f32) -> Val<'a> {
    let axes = (2..x.rank()).collect_vec();
    let x = centred(x, &axes);
    // ONNX Runtime lacks the operator for f64, and crashes on an empty image.
    if x.dtype() == DType::F64 || x.may_be_empty(2..x.rank()) {
        return over_root_mean_square(x, &axes, epsilon.into()) * weight.along(x, 1)
            + bias.along(x, 1);
    }
    op!(x.builder, InstanceNormalization(x, weight, bias; epsilon = epsilon))
}

fn over_root_mean_square<'a>(x: Val<'a>, axes: &[i64], epsilon: f64) -> Val<'a> {
    x / ((x * x).reduce(Op::ReduceMean, axes, true) + epsilon).apply(Op::Sqrt)
}

/// The operands of a normalisation over the last axes.
struct Trailing<'a> {
    x: Val<'a>,
    weight: Val<'a>,
    /// The first normalised axis, counted from the back.
    axis: i64,
}

fn trailing<'a>(c: &Call<'a>) -> Lowered<Trailing<'a>> {
    let x = input(c)?;
    let sizes = c.vals("normalized_shape")?;
    let weight = parameter(c, "weight", x, &sizes, 1.0)?;
    Ok(Trailing { x, weight, axis: -(sizes.len() as i64) })
}

fn layer_norm<'a>(c: &Call<'a>) -> One<'a> {
    let Trailing { x, weight, axis } = trailing(c)?;
    let bias = c.opt::<Val>("bias")?.map(|bias| bias.cast(x.dtype()));
    let epsilon = epsilon(c)?;
    // ONNX Runtime's fused norms reject an empty axis.
    if !x.may_be_empty(axis..0) {
        let bias = bias.map(Val::id);
        return Ok(op!(x.builder, LayerNormalization(x, weight, bias;
            axis = axis, epsilon = epsilon)));
    }
    let axes = (axis..0).collect_vec();
    let deviations = centred(centred(x.widened(), &axes), &axes);
    let normalised = over_root_mean_square(deviations, &axes, epsilon.into());
    Ok((normalised.cast(x.dtype()) * weight).plus(bias))
}

fn rms_norm<'a>(c: &Call<'a>) -> One<'a> {
    let Trailing { x, weight, axis } = trailing(c)?;
    let is_double = x.dtype() == DType::F64;
    let epsilon = c.or("eps", if is_double { f64::EPSILON } else { f32::EPSILON.into() })?;
    if c.builder.opset >= 23 && !is_double && !x.may_be_empty(axis..0) {
        return Ok(
            op!(x.builder, RMSNormalization(x, weight; axis = axis, epsilon = epsilon as f32)),
        );
    }
    let normalised = over_root_mean_square(x.widened(), &(axis..0).collect_vec(), epsilon);
    Ok(normalised.cast(x.dtype()) * weight)
}

/// An instance norm of the groups. GroupNormalization is defined to take the variance as a
/// difference of squares, which loses every digit on an image of one colour.
fn group_norm<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore(&["N", "C", "HxW"]);
    let x = input(c)?.widened();
    let groups: i64 = c.get(if c.has("group") { "group" } else { "num_groups" })?;
    ensure(groups > 0, "it has no groups")?;
    let groups = c.builder.int(groups);
    let members = [vec![(x.size(1) / groups).folded()], x.sizes_of(2..x.rank())].concat();
    // An image keeps its width as an axis, so that `centred` sums it row by row.
    let width_axes = if x.rank() > 3 { 1 } else { 0 };
    let (rows, width) = members.split_at(members.len() - width_axes);
    let grouped = x.reshape(&[&[x.size(0), groups, c.builder.product(rows)], width].concat());
    let [ones, zeros] = [1.0, 0.0].map(|number| x.like(number).fill(&[groups]));
    let normalised = instance_norm(grouped, ones, zeros, epsilon(c)?).reshape(&x.sizes());
    let by_channel = |name| -> Lowered<_> {
        Ok(c.opt::<Val>(name)?.map(|vector| vector.cast(x.dtype()).along(x, 1)))
    };
    let scaled = match by_channel("weight")? {
        Some(weight) => normalised * weight,
        None => normalised,
    };
    Ok(scaled.plus(by_channel("bias")?))
}

/// A `dim` of -1 stands for a norm over all axes.
fn weight_norm<'a>(c: &Call<'a>) -> One<'a> {
    let direction = c.typed(0)?;
    let length = c.typed(1)?;
    let kept = c.or("dim", 0)?;
    let kept = if kept == -1 { None } else { Some(direction.axis(kept)?) };
    let axes = (0..direction.rank()).filter(|&axis| Some(axis) != kept).collect_vec();
    Ok(direction * (length / vector_norm(direction, 2.0, &axes, true)))
}
