//! Normalisations. The statistics that some return, for the backward pass, are left out.

use graphlathe_ir::DType;
use itertools::Itertools;

use super::activations::TRAINING;
use super::logic::join;
use super::reductions::{moments, vector_norm};
use super::{One, Rule, one};
use crate::build::{Val, op};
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

/// The weight and bias for each channel.
fn affine<'a>(c: &Call<'a>, x: Val<'a>) -> Lowered<(Val<'a>, Val<'a>)> {
    let channels = [x.size(1)];
    Ok((parameter(c, "weight", x, &channels, 1.0)?, parameter(c, "bias", x, &channels, 0.0)?))
}

fn epsilon(c: &Call<'_>) -> Lowered<f32> {
    Ok(c.or("eps", 1e-5)? as f32)
}

fn channel_norm<'a>(c: &Call<'a>, own_statistics: bool) -> One<'a> {
    let (x, epsilon) = (input(c)?, epsilon(c)?);
    let (weight, bias) = affine(c, x)?;
    // It would update the running statistics.
    ensure(!(own_statistics && c.has("running_mean")), TRAINING)?;
    if own_statistics && c.name == "instance_norm" {
        return Ok(op!(InstanceNormalization(x, weight, bias; epsilon = epsilon)));
    }
    let (mean, variance) = match own_statistics {
        true => moments(x.widened(), &(0..x.rank()).filter(|&axis| axis != 1).collect_vec(), false),
        false => (c.val("running_mean")?, c.val("running_var")?),
    };
    let [mean, variance] = [mean, variance].map(|statistic| statistic.cast(x.dtype()));
    Ok(op!(BatchNormalization(x, weight, bias, mean, variance; epsilon = epsilon)))
}

/// The input, its weight, and the first normalised axis, counted from the back.
fn trailing<'a>(c: &Call<'a>) -> Lowered<(Val<'a>, Val<'a>, i64)> {
    let (x, sizes) = (input(c)?, c.vals("normalized_shape")?);
    Ok((x, parameter(c, "weight", x, &sizes, 1.0)?, -(sizes.len() as i64)))
}

fn layer_norm<'a>(c: &Call<'a>) -> One<'a> {
    let (x, weight, axis) = trailing(c)?;
    let bias = c.opt::<Val>("bias")?.map(|bias| bias.cast(x.dtype()));
    Ok(op!(LayerNormalization(x, weight, bias; axis = axis, epsilon = epsilon(c)?)))
}

fn rms_norm<'a>(c: &Call<'a>) -> One<'a> {
    let (x, weight, axis) = trailing(c)?;
    let is_double = x.dtype() == DType::F64;
    let epsilon = c.or("eps", if is_double { f64::EPSILON } else { f32::EPSILON.into() })?;
    if c.builder.opset >= 23 && !is_double {
        return Ok(op!(RMSNormalization(x, weight; axis = axis, epsilon = epsilon as f32)));
    }
    let wide = x.widened();
    let power = (wide * wide).reduce("ReduceMean", &(axis..0).collect_vec(), true);
    Ok((wide / (power + epsilon).apply("Sqrt")).cast(x.dtype()) * weight)
}

fn group_norm<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore("N C HxW");
    let x = input(c)?;
    let (weight, bias) = affine(c, x)?;
    let groups: i64 = c.get(if c.has("group") { "group" } else { "num_groups" })?;
    Ok(op!(GroupNormalization(x, weight, bias; epsilon = epsilon(c)?, num_groups = groups)))
}

/// A `dim` of -1 stands for a norm over all axes.
fn weight_norm<'a>(c: &Call<'a>) -> One<'a> {
    let (direction, length, kept) = (c.typed(0)?, c.typed(1)?, c.or("dim", 0)?);
    let kept = if kept == -1 { None } else { Some(direction.axis(kept)?) };
    let axes = (0..direction.rank()).filter(|&axis| Some(axis) != kept).collect_vec();
    Ok(direction * (length / vector_norm(direction, 2.0, &axes, true)))
}
