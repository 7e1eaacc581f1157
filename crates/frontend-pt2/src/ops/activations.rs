//! Activation functions, softmax and dropout.

use graphlathe_ir::{DType, Op, op};

use super::arithmetic::{clamp, unary};
use super::rule::{Aliasing, Many, One, Rule, many, one};
use super::special::expm1;
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one("relu", relu),
    one("relu6", |c| clamp_between(c, 0.0, 6.0)),
    one("hardtanh", hardtanh),
    one("leaky_relu", |c| {
        Ok(op!(c.builder, LeakyRelu(c.val(0)?; alpha = c.or("negative_slope", 0.01)? as f32)))
    }),
    one("prelu", prelu),
    one("_prelu_kernel", |c| Ok(op!(c.builder, PRelu(c.typed(0)?, c.typed(1)?)))),
    one("elu", elu),
    one("selu", selu),
    one("celu", celu),
    one("gelu", |c| {
        Ok(op!(c.builder, Gelu(c.val(0)?; approximate = c.or("approximate", "none")?)))
    }),
    one("sigmoid special_expit", |c| c.typed(0).map(sigmoid)),
    one("tanh", |c| unary(c, Op::Tanh)),
    one("silu", |c| c.val(0).map(|x| x * sigmoid(x))),
    one("mish", |c| unary(c, Op::Mish)),
    one("hardsigmoid", |c| {
        Ok(op!(c.builder, HardSigmoid(c.val(0)?; alpha = 1f32 / 6.0, beta = 0.5f32)))
    }),
    one("hardswish", |c| unary(c, Op::HardSwish)),
    one("softplus", softplus),
    one("log_sigmoid", |c| Ok(-(-c.val(0)?).apply(Op::Softplus))),
    one("logit special_logit", logit),
    one("threshold", threshold),
    one("hardshrink", hardshrink),
    one("softshrink", softshrink),
    one("glu", glu),
    one("softmax _softmax special_softmax", |c| {
        along_axis(c, |x, axis| op!(x.builder, Softmax(x; axis = axis)))
    }),
    one("log_softmax _log_softmax special_log_softmax", |c| {
        along_axis(c, |x, axis| op!(x.builder, LogSoftmax(x; axis = axis)))
    }),
    one("_safe_softmax", |c| along_axis(c, safe_softmax)),
    one("dropout feature_dropout alpha_dropout feature_alpha_dropout", |c| {
        ensure_no_dropout(c)?;
        c.val(0)
    })
    .aliasing(Aliasing::Same),
    many("native_dropout", native_dropout),
];

/// Why an operator that acts otherwise in training has no translation.
pub const TRAINING: &str = "it was exported in training mode; call eval() on the module first";

fn relu<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    Ok(if x.dtype().is_float() { x.apply(Op::Relu) } else { x.max(0) })
}

fn hardtanh<'a>(c: &Call<'a>) -> One<'a> {
    let low = c.or("min_val", c.builder.int(-1))?;
    let high = c.or("max_val", c.builder.int(1))?;
    clamp(c, Some(low), Some(high))
}

fn threshold<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    Ok(x.at_most(c.typed(1)?).choose(c.typed(2)?, x))
}

fn hardshrink<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    Ok(x.apply(Op::Abs).at_most(c.or("lambd", 0.5)?).choose(0, x))
}

fn softshrink<'a>(c: &Call<'a>) -> One<'a> {
    let limit: f64 = c.or("lambd", 0.5)?;
    Ok(c.val(0)? - clamp_between(c, -limit, limit)?)
}

fn clamp_between<'a>(c: &Call<'a>, low: f64, high: f64) -> One<'a> {
    clamp(c, Some(c.scalar(low)), Some(c.scalar(high)))
}

fn prelu<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.typed(0)?;
    let slope = c.typed(1)?.flat();
    Ok(op!(x.builder, PRelu(x, if x.rank() == 0 { slope.as_scalar() } else { slope.along(x, 1) })))
}

fn elu<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let input_scale = c.or("input_scale", 1.0)?;
    let x = if input_scale == 1.0 { x } else { x.greater(0).choose(x, x * input_scale) };
    let alpha = c.or("alpha", 1.0)?;
    // Elu's exponent sees the scaled input, which is negative only if the scale is positive.
    ensure(input_scale > 0.0, "its input scale is not positive")?;
    let plain = op!(x.builder, Elu(x; alpha = alpha as f32));
    Ok(plain.or_accurate(|| accurate_elu(x, alpha)).scaled(c.or("scale", 1.0)?))
}

fn selu<'a>(c: &Call<'a>) -> One<'a> {
    const ALPHA: f64 = 1.6732632423543772;
    const SCALE: f64 = 1.0507009873554805;
    let x = c.typed(0)?;
    Ok(x.apply(Op::Selu).or_accurate(|| accurate_elu(x, ALPHA) * SCALE))
}

fn celu<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?.widened();
    let alpha = c.or("alpha", 1.0)?;
    let accurate = || x.greater(0).choose(x, expm1(x / alpha) * alpha);
    // Celu is another function for a negative alpha.
    Ok(if alpha > 0.0 {
        op!(x.builder, Celu(x; alpha = alpha as f32)).or_accurate(accurate)
    } else {
        accurate()
    })
}

/// Runtimes compute `exp(x) - 1`, which is 0 just below 0.
fn accurate_elu(x: Val<'_>, alpha: f64) -> Val<'_> {
    let x = x.widened();
    x.greater(0).choose(x, expm1(x).scaled(alpha))
}

fn sigmoid(x: Val<'_>) -> Val<'_> {
    // The accurate form ends in a power: with a division it would be fused into a Sigmoid again.
    x.apply(Op::Sigmoid).or_accurate(|| ((-x.widened()).apply(Op::Exp) + 1).pow(-1.0))
}

fn softplus<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let beta = c.or("beta", 1.0)?;
    let threshold = c.or("threshold", 20.0)?;
    let smooth = x.scaled(beta).apply(Op::Softplus).scaled(1.0 / beta);
    // From 20 on the two sides round to the same f32.
    let rounds_alike = threshold >= 20.0 && x.dtype() != DType::F64;
    Ok(if rounds_alike { smooth } else { x.scaled(beta).greater(threshold).choose(x, smooth) })
}

fn logit<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.typed(0)?;
    let eps = c.opt::<f64>("eps")?;
    ensure(eps.is_none_or(|eps| eps <= 0.5), "its eps is above 0.5")?;
    let x = match eps {
        Some(eps) => op!(x.builder, Clip(x, x.like(eps), x.like(1.0 - eps))),
        None => x,
    };
    Ok((x / (x.like(1.0) - x)).apply(Op::Log))
}

fn glu<'a>(c: &Call<'a>) -> One<'a> {
    let halves = c.val(0)?.split_evenly(c.axis(-1)?, 2);
    Ok(halves[0] * sigmoid(halves[1]))
}

fn along_axis<'a>(c: &Call<'a>, apply: fn(Val<'a>, i64) -> Val<'a>) -> One<'a> {
    let x = c.typed(0)?;
    let axis = c.axis(-1)?;
    Ok(if x.rank() == 0 { apply(x.flat(), 0).as_scalar() } else { apply(x, axis) })
}

/// Gives zeros, not NaN, for a row that is all minus infinity.
pub fn safe_softmax(x: Val<'_>, axis: i64) -> Val<'_> {
    let is_fully_masked = x.reduce(Op::ReduceMax, &[axis], true).equal(f64::NEG_INFINITY);
    is_fully_masked.choose(0, op!(x.builder, Softmax(x; axis = axis)))
}

fn ensure_no_dropout(c: &Call<'_>) -> Lowered<()> {
    let rate = c.get::<f64>("p")?;
    let training = c.or("train", true)?;
    ensure(rate == 0.0 || !training, TRAINING)
}

fn native_dropout<'a>(c: &Call<'a>) -> Many<'a> {
    ensure_no_dropout(c)?;
    let x = c.val(0)?;
    Ok(vec![x, c.builder.scalar(DType::Bool, 1.0).fill(&x.sizes())])
}
