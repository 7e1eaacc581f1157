//! Work that a convolution or a matrix product can do for free, by its weights or its attributes.

mod layer;
mod scaling;

use graphlathe_ir::{Attribute, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::matchers::transposes::transposed;
use graphlathe_rewrite::matchers::values::uniform;
use graphlathe_rewrite::{
    Declined, Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure, matches,
};
use itertools::{Itertools, izip};

use super::arithmetic::operand_orders;
use layer::{Affine, Layer};

pub const RULES: &[Rule] = &[
    Rule { name: "fold-batch-norm", roots: &[Op::BatchNormalization], rewrite: batch_norm },
    Rule { name: "fold-scale-or-shift", roots: ARITHMETIC, rewrite: scale_or_shift },
    Rule { name: "fold-pad", roots: &[Op::Conv], rewrite: pad },
    Rule { name: "zero-bias", roots: &[Op::Conv, Op::ConvTranspose], rewrite: zero_bias },
    Rule { name: "gemm", roots: &[Op::Add], rewrite: gemm },
    Rule { name: "gemm-transpose", roots: &[Op::Gemm], rewrite: gemm_transpose },
];

const ARITHMETIC: &[Op] = &[Op::Add, Op::Div, Op::Mul, Op::Sub];
/// A channel is insignificant if another one's results vary this many times as much.
const INSIGNIFICANT_RATIO: f64 = 1024.0;

/// A BatchNormalization after a layer.
fn batch_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, gain, offset, mean, variance] = patch.operands(node)?;
    let layer = Layer::producing(patch, x).or_no_match()?;

    ensure(!patch[node].flag("training_mode"), "it is in training mode")?;
    let channels_agree = patch.rank(x)? == 2 + layer.channels.later_axes as i64;
    ensure(channels_agree, "it normalises another axis than the layer's channels")?;
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    let per_channel = |value: ValueId| {
        let numbers = patch.constant(value).and_then(|tensor| tensor.to_f64s());
        numbers
            .filter(|numbers| numbers.len() == layer.channels.count)
            .or_decline("its parameters are not constant")
    };
    let gain = per_channel(gain)?;
    let offset = per_channel(offset)?;
    let mean = per_channel(mean)?;
    let variance = per_channel(variance)?;

    let deviation = variance.iter().map(|variance| (variance + epsilon).sqrt());
    let scale = izip!(&gain, deviation).map(|(gain, deviation)| gain / deviation).collect_vec();
    let shift =
        izip!(offset, mean, &scale).map(|(offset, mean, scale)| offset - mean * scale).collect();
    let significant = significant_channels(&gain, &variance, epsilon);
    let affine = Affine { scale: Some(scale), shift: Some(shift), significant: Some(significant) };
    layer.fold(patch, node, affine)
}

/// Training leaves some channels of a BatchNormalization with next to no gain or variance. Their
/// results are all but constant, whatever their weights are.
fn significant_channels(gain: &[f64], variance: &[f64], epsilon: f64) -> Vec<bool> {
    let deviations = izip!(gain, variance)
        .map(|(gain, variance)| gain.abs() * (variance / (variance + epsilon)).sqrt())
        .collect_vec();
    let largest = deviations.iter().copied().fold(0.0, f64::max);
    deviations.iter().map(|deviation| deviation * INSIGNIFICANT_RATIO >= largest).collect()
}

/// Arithmetic on a layer's result, with one constant for each channel.
fn scale_or_shift(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (layer, numbers) = operand_orders(patch, node)
        .find_map(|(x, constant)| {
            // Most nodes fail this test, which is cheaper than reading a layer's bias.
            patch.constant(constant)?;
            let layer = Layer::producing(patch, x)?;
            let numbers = layer.channels.numbers(patch, constant, x)?;
            Some((layer, numbers))
        })
        .or_no_match()?;
    let mut affine = Affine::default();
    match patch[node].kind() {
        Op::Mul => affine.scale = Some(numbers),
        Op::Div => affine.scale = Some(numbers.into_iter().map(f64::recip).collect()),
        Op::Add => affine.shift = Some(numbers),
        _ => affine.shift = Some(numbers.into_iter().map(|number| -number).collect()),
    }
    // MatMul has no input for a bias, so the first Add after it has to stay.
    matches(affine.shift.is_none() || !layer.is_bare_matmul(patch))?;
    layer.fold(patch, node, affine)
}

/// Zeros that are padded before a convolution.
fn pad(patch: &mut Patch<'_>, conv: NodeId) -> Rewrite {
    let [padded] = patch.operands(conv)?;
    let pad = patch.made_by(padded, Op::Pad).or_no_match()?;
    let [x] = patch.operands(pad)?;

    let pads_with_zeros = patch[pad].string("mode") == Some("constant")
        && patch[pad].input(2).is_none_or(|value| patch.item(value) == Some(0.0));
    let lists_axes = patch[pad].input(3).is_some();
    ensure(pads_with_zeros && !lists_axes, "it does not pad all axes with zeros")?;
    ensure(patch[conv].string("auto_pad") == Some("NOTSET"), "the convolution pads by itself")?;
    let pads = patch.constant_ints(pad, 1)?.or_no_match()?;
    let ([0, 0, before @ ..], [0, 0, after @ ..]) = pads.split_at(pads.len() / 2) else {
        return Err(Declined::Because("it pads the batch or the channels".into()));
    };
    ensure(pads.iter().all(|&pad| (0..1 << 31).contains(&pad)), "it crops")?;

    let mut total = [before, after].concat();
    for (total, &own) in total.iter_mut().zip(patch[conv].ints("pads").unwrap_or_default()) {
        *total = total.saturating_add(own);
    }
    let padding_conv = patch.emit_like(conv, &[(0, x)], attrs![pads = total]);
    patch.finish(padding_conv)
}

/// A convolution's bias that is all zeros.
fn zero_bias(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, weight, bias] = patch.operands(node)?;
    matches(uniform(patch, bias) == Some(0.0))?;
    patch.may_round_otherwise(x, patch.result(node)?, Visible::ZERO_SIGN)?;
    let attributes = patch[node].attributes().to_vec();
    let unbiased = patch.emit(patch[node].kind(), vec![x.into(), weight.into()], attributes);
    patch.finish(unbiased)
}

/// A product of two matrices plus a constant, as Gemm.
fn gemm(patch: &mut Patch<'_>, add: NodeId) -> Rewrite {
    let (matmul, bias) = patch
        .commuted(add)
        .filter_map(|(product, bias)| Some((patch.made_by(product, Op::MatMul)?, bias)))
        .find(|&(_, bias)| patch.constant(bias).is_some())
        .or_no_match()?;
    let [a, b] = patch.operands(matmul)?;
    let is_matrix = |x: ValueId| patch[x].ty.rank() == Some(2);
    matches(is_matrix(a) && is_matrix(b) && patch.dtype(a)?.is_float())?;

    let result = patch.result(add)?;
    ensure(patch.same_shape(patch.result(matmul)?, result), "the bias may broadcast the result")?;
    // Quantized runtimes match a MatMul between DequantizeLinear nodes, and a Gemm only with a
    // quantized bias.
    ensure(patch.made_by(b, Op::DequantizeLinear).is_none(), "its weight is quantized")?;
    // A Gemm starts its sums from the bias.
    patch.may_round_otherwise(a, result, Visible::LAST_DIGIT)?;

    patch.absorb(matmul);
    let gemm = op!(patch, Gemm(a, b, bias));
    patch.finish(gemm)
}

/// A Transpose of one of a Gemm's matrices.
fn gemm_transpose(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    for (index, flag) in [(0, "transA"), (1, "transB")] {
        if let Some(matrix) = patch[node].input(index)
            && let Some((x, order)) = transposed(patch, matrix)
            && order == [1, 0]
        {
            let toggled = Attribute::new(flag, i64::from(!patch[node].flag(flag)));
            let gemm = patch.emit_like(node, &[(index, x)], vec![toggled]);
            return patch.finish(gemm);
        }
    }
    Err(Declined::NoMatch)
}
