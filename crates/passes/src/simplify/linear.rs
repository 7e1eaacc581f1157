//! Work that the weights of a convolution or a matrix product can do for free.

use graphlathe_ir::{DType, Graph, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::matchers::transposes::transposed;
use graphlathe_rewrite::matchers::values::uniform;
use graphlathe_rewrite::{
    Matching, OrDecline, Patch, Rewrite, Rule, Trade, Visible, ensure, matches,
};
use itertools::{Itertools, izip};

use super::scaling::{self, Channels};

pub const RULES: &[Rule] = &[
    Rule { name: "fold-batch-norm", roots: &[Op::BatchNormalization], rewrite: batch_norm },
    Rule {
        name: "fold-scale-or-shift",
        roots: &[Op::Add, Op::Div, Op::Mul, Op::Sub],
        rewrite: scale_or_shift,
    },
    Rule { name: "fold-pad", roots: &[Op::Conv], rewrite: pad },
    Rule { name: "zero-bias", roots: &[Op::Conv, Op::ConvTranspose], rewrite: zero_bias },
    Rule { name: "gemm", roots: &[Op::Add], rewrite: gemm },
    Rule { name: "gemm-transpose", roots: &[Op::Gemm], rewrite: gemm_transpose },
];

/// A layer with constant weights, whose output channels can be scaled and shifted.
struct Layer {
    node: NodeId,
    weight: (ValueId, Tensor),
    /// The Add that gives a MatMul its bias.
    add: Option<NodeId>,
    bias: Option<Vec<f64>>,
    channels: usize,
    /// How many axes of the result follow the channels.
    later_axes: usize,
}

impl Layer {
    fn producing(graph: &Graph, value: ValueId) -> Option<Layer> {
        graph[value].ty.dtype().filter(|&dtype| dtype == DType::F32 || dtype.is_half())?;
        let last = graph.producer(value)?;
        let biased = |(product, bias): (ValueId, ValueId)| {
            Some((graph.made_by(product, Op::MatMul)?, Some(bias), Some(last)))
        };
        let (node, bias, add) = match graph[last].kind() {
            Op::Add => graph.commuted(last).find_map(biased)?,
            Op::Conv | Op::ConvTranspose | Op::Gemm | Op::MatMul => {
                (last, graph[last].input(2), None)
            }
            _ => return None,
        };
        let weight = graph[node].input(1)?;
        let tensor = graph.constant(weight).filter(|tensor| !tensor.is_empty())?;
        let (channels, later_axes) = match (graph[node].kind(), tensor.shape()) {
            (Op::Conv, [channels, _, kernel @ ..]) => (*channels, kernel.len()),
            (Op::ConvTranspose, [_, each, kernel @ ..]) => {
                (each.checked_mul(graph[node].int("group")?.try_into().ok()?)?, kernel.len())
            }
            (Op::Gemm, &[channels, _]) if graph[node].flag("transB") => (channels, 0),
            (Op::Gemm | Op::MatMul, &[_, channels]) => (channels, 0),
            _ => return None,
        };
        let mut layer =
            Layer { node, weight: (weight, tensor), add, bias: None, channels, later_axes: 0 };
        if let Some(bias) = bias {
            let beta = f64::from(graph[node].float("beta").unwrap_or(1.0));
            layer.bias = Some(
                layer
                    .per_channel(graph, bias, graph[node].output(0)?)?
                    .into_iter()
                    .map(|bias| bias * beta)
                    .collect(),
            );
        }
        Some(Layer { later_axes, ..layer })
    }

    /// One number for each channel, if `value` is a constant that broadcasts so against `result`.
    fn per_channel(&self, graph: &Graph, value: ValueId, result: ValueId) -> Option<Vec<f64>> {
        let tensor = graph
            .constant(value)
            .filter(|tensor| Some(tensor.shape().len()) <= graph[result].ty.rank().or(Some(1)))?;
        let along_channels = tensor.len() == self.channels
            && tensor.shape().iter().rev().nth(self.later_axes) == Some(&self.channels);
        (tensor.len() == 1 || along_channels)
            .then(|| Some(tensor.to_f64s()?.into_iter().cycle().take(self.channels).collect()))?
    }

    fn layout(&self, graph: &Graph) -> Option<Channels> {
        let (node, weight) = (&graph[self.node], &self.weight.1);
        let in_order = (0..self.channels).collect_vec();
        Some(match (node.kind(), weight.shape()) {
            (Op::ConvTranspose, [inputs, each, kernel @ ..]) => {
                let per_group = inputs.checked_div(self.channels / each)?;
                let of_runs = in_order.chunks(*each).flat_map(|group| group.repeat(per_group));
                Channels { of_runs: of_runs.collect(), run: kernel.iter().product() }
            }
            (op, _) if op == Op::Conv || node.flag("transB") => {
                Channels { of_runs: in_order, run: weight.len() / self.channels }
            }
            _ => Channels { of_runs: in_order, run: 1 },
        })
    }

    /// Replaces `root` by this layer with `scale * result + shift`.
    fn absorb(self, patch: &mut Patch<'_>, root: NodeId, affine: Affine) -> Rewrite {
        let Affine { scale, shift, significant } = affine;
        let ([x], result) = (patch.operands(self.node)?, patch.result(root)?);
        let is_power_of_two = |factor: &f64| factor.log2().fract() == 0.0;
        let is_exact = shift.is_none() && scale.iter().flatten().all(is_power_of_two);
        if !is_exact {
            // A designed filter can meet a threshold exactly, and so can any filter on a flat input.
            patch.may_round_otherwise(self.weight.0, result, Visible::ANY)?;
            patch.may_round_otherwise(x, result, Visible::ANY)?;
        }
        let bias = self.new_bias(scale.as_deref(), shift.as_deref())?;
        let mut inputs = Vec::new();
        if let Some(scale) = &scale {
            let (value, weight) = &self.weight;
            if patch.only_consumer(*value).is_none() {
                patch.afford(Trade {
                    added_bytes: weight.byte_len(),
                    freed_bytes: 0,
                    removed_nodes: 1,
                })?;
            }
            ensure(
                scale.iter().all(|factor| (*factor as f32).is_finite()),
                "a factor is not finite",
            )?;
            let channels = self.layout(patch).or_no_match()?;
            let significant = significant.unwrap_or_else(|| vec![true; self.channels]);
            let weight = scaling::scaled(weight, &channels, scale, &significant)?;
            inputs.push((1, patch.add_constant(weight)));
        }
        let bias = bias.map(|bias| patch.add_constant(bias));
        std::iter::once(self.node).chain(self.add).for_each(|node| patch.absorb(node));
        let y = if patch[self.node].kind() == Op::MatMul {
            let product = patch.emit_like(self.node, &inputs, Vec::new());
            bias.map_or(product, |bias| op!(patch, Add(product, bias)))
        } else {
            inputs.extend(bias.map(|bias| (2, bias)));
            let attributes =
                if patch[self.node].kind() == Op::Gemm { attrs![beta = 1.0] } else { Vec::new() };
            patch.emit_like(self.node, &inputs, attributes)
        };
        patch.finish(y)
    }

    fn new_bias(&self, scale: Option<&[f64]>, shift: Option<&[f64]>) -> Rewrite<Option<Tensor>> {
        /// Adding and then subtracting a number this much larger than the rest is meant to round.
        const CANCELLATION: f64 = 65536.0;
        if self.bias.is_none() && shift.is_none() {
            return Ok(None);
        }
        let mut biases = Vec::with_capacity(self.channels);
        for channel in 0..self.channels {
            let of = |numbers: Option<&[f64]>, default| numbers.map_or(default, |all| all[channel]);
            let scaled = of(self.bias.as_deref(), 0.0) * of(scale, 1.0);
            let bias = scaled + of(shift, 0.0);
            ensure(scaled.abs() <= CANCELLATION * bias.abs().max(1.0), "its bias is cancelled")?;
            biases.push(bias);
        }
        let tensor =
            Tensor::from_f64s(self.weight.1.dtype(), &[self.channels], biases).or_no_match()?;
        let is_finite = tensor.to_f64s().is_some_and(|all| all.into_iter().all(f64::is_finite));
        ensure(is_finite, "its bias would not be finite")?;
        Ok(Some(tensor))
    }
}

/// What is done to each channel of a layer's result.
#[derive(Default)]
struct Affine {
    scale: Option<Vec<f64>>,
    shift: Option<Vec<f64>>,
    /// Where only some channels' weights count for anything, which ones.
    significant: Option<Vec<bool>>,
}

fn batch_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, gain, offset, mean, variance] = patch.operands(node)?;
    let layer = Layer::producing(patch, x).or_no_match()?;
    ensure(!patch[node].flag("training_mode"), "it is in training mode")?;
    ensure(
        patch.rank(x)? == 2 + layer.later_axes as i64,
        "it normalises another axis than the layer's channels",
    )?;
    let read =
        |value| patch.constant(value)?.to_f64s().filter(|numbers| numbers.len() == layer.channels);
    let [gain, offset, mean, variance] = [gain, offset, mean, variance]
        .map(|value| read(value).or_decline("its parameters are not constant"));
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    let (gain, variance) = (gain?, variance?);
    // Training leaves dead channels, with next to no gain or variance.
    let spreads = gain
        .iter()
        .zip(&variance)
        .map(|(gain, variance)| gain.abs() * (variance / (variance + epsilon)).sqrt())
        .collect_vec();
    let widest = spreads.iter().copied().fold(0.0, f64::max);
    let significant = spreads.iter().map(|spread| spread * 1024.0 >= widest).collect();
    let scale = gain
        .iter()
        .zip(variance)
        .map(|(gain, variance)| gain / (variance + epsilon).sqrt())
        .collect_vec();
    let shift =
        izip!(offset?, mean?, &scale).map(|(offset, mean, scale)| offset - mean * scale).collect();
    let affine = Affine { scale: Some(scale), shift: Some(shift), significant: Some(significant) };
    layer.absorb(patch, node, affine)
}

fn scale_or_shift(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let op = patch[node].kind();
    let found = patch
        .commuted(node)
        .take(if matches!(op, Op::Div | Op::Sub) { 1 } else { 2 })
        .find_map(|(x, constant)| {
            let layer = patch.constant(constant).and_then(|_| Layer::producing(patch, x))?;
            Some((layer.per_channel(patch, constant, x)?, layer))
        });
    let (numbers, layer) = found.or_no_match()?;
    // A MatMul's first Add is its bias already.
    matches(
        matches!(op, Op::Div | Op::Mul)
            || patch[layer.node].kind() != Op::MatMul
            || layer.add.is_some(),
    )?;
    let mapped = |map: fn(f64) -> f64| Some(numbers.iter().copied().map(map).collect());
    let affine = match op {
        Op::Mul => Affine { scale: mapped(|x| x), ..Affine::default() },
        Op::Div => Affine { scale: mapped(f64::recip), ..Affine::default() },
        Op::Add => Affine { shift: mapped(|x| x), ..Affine::default() },
        _ => Affine { shift: mapped(|x| -x), ..Affine::default() },
    };
    layer.absorb(patch, node, affine)
}

fn pad(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [padded] = patch.operands(node)?;
    let pad = patch.made_by(padded, Op::Pad).or_no_match()?;
    let zeros = patch[pad].string("mode") == Some("constant")
        && patch[pad].input(2).is_none_or(|value| patch.item(value) == Some(0.0));
    ensure(zeros && patch[pad].input(3).is_none(), "it does not pad all axes with zeros")?;
    ensure(patch[node].string("auto_pad") == Some("NOTSET"), "the convolution pads by itself")?;
    let pads = patch.constant_ints(pad, 1)?.or_no_match()?;
    let ([0, 0, before @ ..], [0, 0, after @ ..]) = pads.split_at(pads.len() / 2) else {
        return ensure(false, "it pads the batch or the channels");
    };
    ensure(pads.iter().all(|&pad| (0..1 << 31).contains(&pad)), "it crops")?;
    let own =
        patch[node].ints("pads").unwrap_or_default().iter().copied().chain(std::iter::repeat(0));
    let total =
        before.iter().chain(after).zip(own).map(|(pad, own)| pad.saturating_add(own)).collect_vec();
    let [x] = patch.operands(pad)?;
    let conv = patch.emit_like(node, &[(0, x)], attrs![pads = total]);
    patch.finish(conv)
}

fn zero_bias(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, weight, bias] = patch.operands(node)?;
    matches(uniform(patch, bias) == Some(0.0))?;
    patch.may_round_otherwise(x, patch.result(node)?, Visible::ZERO_SIGN)?;
    let (op, attributes) = (patch[node].kind(), patch[node].attributes().to_vec());
    let unbiased = patch.emit(op, vec![x.into(), weight.into()], attributes);
    patch.finish(unbiased)
}

fn gemm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let with_product = |(product, bias): (ValueId, ValueId)| {
        Some((patch.made_by(product, Op::MatMul)?, product, patch.constant(bias).map(|_| bias)?))
    };
    let (matmul, product, bias) = patch.commuted(node).find_map(with_product).or_no_match()?;
    let [a, b] = patch.operands(matmul)?;
    matches([a, b].iter().all(|&x| patch[x].ty.rank() == Some(2)) && patch.dtype(a)?.is_float())?;
    ensure(patch.same_shape(product, patch.result(node)?), "the bias may broadcast the result")?;
    // Quantized runtimes match a MatMul between DequantizeLinear nodes, and a Gemm only with a quantized bias.
    ensure(patch.made_by(b, Op::DequantizeLinear).is_none(), "its weight is quantized")?;
    // A Gemm starts its sums from the bias.
    patch.may_round_otherwise(a, patch.result(node)?, Visible::LAST_DIGIT)?;
    patch.absorb(matmul);
    let gemm = op!(patch, Gemm(a, b, bias));
    patch.finish(gemm)
}

fn gemm_transpose(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let swapped = |(index, flag): (usize, &'static str)| {
        let (x, _) =
            transposed(patch, patch[node].input(index)?).filter(|(_, order)| *order == [1, 0])?;
        Some((index, flag, x))
    };
    let (index, flag, x) =
        [(0, "transA"), (1, "transB")].into_iter().find_map(swapped).or_no_match()?;
    let flipped = graphlathe_ir::Attribute::new(flag, i64::from(!patch[node].flag(flag)));
    let gemm = patch.emit_like(node, &[(index, x)], vec![flipped]);
    patch.finish(gemm)
}
