//! A convolution or a matrix product whose constant weight and bias can take in a scale and a shift.

use graphlathe_ir::{DType, Graph, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Trade, Visible, ensure};
use itertools::Itertools;

use super::scaling::{self, ChannelLayout};

/// Adding and then subtracting a number this much larger than the rest is meant to round.
const CANCELLATION: f64 = 65536.0;

/// `scale * result + shift`, with one number for each channel of a layer's result.
#[derive(Default)]
pub struct Affine {
    pub scale: Option<Vec<f64>>,
    pub shift: Option<Vec<f64>>,
    /// For each channel, whether an underflow of its weights would matter. By default it would.
    pub significant: Option<Vec<bool>>,
}

impl Affine {
    /// Whether it changes no digit, and so may be done before the layer's sums as well as after.
    fn is_exact(&self) -> bool {
        let is_power_of_two = |factor: &f64| factor.log2().fract() == 0.0;
        self.shift.is_none() && self.scale.iter().flatten().all(is_power_of_two)
    }
}

/// The axis of output channels in a layer's result.
#[derive(Clone, Copy)]
pub struct Channels {
    pub count: usize,
    /// How many axes follow it.
    pub later_axes: usize,
}

impl Channels {
    fn of(graph: &Graph, layer: NodeId, weight: &Tensor) -> Option<Channels> {
        let node = &graph[layer];
        Some(match (node.kind(), weight.shape()) {
            (Op::Conv, &[count, _, ref kernel @ ..]) => {
                Channels { count, later_axes: kernel.len() }
            }
            (Op::ConvTranspose, [_, per_group, kernel @ ..]) => {
                let groups = usize::try_from(node.int("group")?).ok()?;
                Channels { count: per_group.checked_mul(groups)?, later_axes: kernel.len() }
            }
            (Op::Gemm, &[count, _]) if node.flag("transB") => Channels { count, later_axes: 0 },
            (Op::Gemm | Op::MatMul, &[_, count]) => Channels { count, later_axes: 0 },
            _ => return None,
        })
    }

    /// One number for each channel, if `value` is a constant that broadcasts so against `result`.
    pub fn numbers(self, graph: &Graph, value: ValueId, result: ValueId) -> Option<Vec<f64>> {
        let tensor = graph.constant(value)?;
        let raises_rank = tensor.shape().len() > graph[result].ty.rank().unwrap_or(1);
        let is_along_channels = tensor.len() == self.count
            && tensor.shape().iter().rev().nth(self.later_axes) == Some(&self.count);
        if raises_rank || (tensor.len() != 1 && !is_along_channels) {
            return None;
        }
        Some(tensor.to_f64s()?.into_iter().cycle().take(self.count).collect())
    }
}

/// A layer with a constant weight, and with a constant bias or none.
pub struct Layer {
    node: NodeId,
    /// The Add that gives a MatMul its bias.
    add: Option<NodeId>,
    weight_value: ValueId,
    weight: Tensor,
    /// For each channel.
    bias: Option<Vec<f64>>,
    pub channels: Channels,
}

impl Layer {
    /// The layer whose result is `value`.
    pub fn producing(graph: &Graph, value: ValueId) -> Option<Layer> {
        let dtype = graph[value].ty.dtype()?;
        if dtype != DType::F32 && !dtype.is_half() {
            return None;
        }
        let last = graph.producer(value)?;
        match graph[last].kind() {
            Op::Add => {
                let (matmul, bias) = graph.commuted(last).find_map(|(product, bias)| {
                    Some((graph.made_by(product, Op::MatMul)?, bias))
                })?;
                Some(Layer { add: Some(last), ..Layer::of(graph, matmul, Some(bias))? })
            }
            op if op.is_linear_layer() => Layer::of(graph, last, graph[last].input(2)),
            _ => None,
        }
    }

    fn of(graph: &Graph, node: NodeId, bias_value: Option<ValueId>) -> Option<Layer> {
        let weight_value = graph[node].input(1)?;
        let weight = graph.constant(weight_value)?;
        if weight.is_empty() {
            return None;
        }
        let channels = Channels::of(graph, node, &weight)?;
        let mut bias = None;
        if let Some(value) = bias_value {
            // A convolution's bias is a vector, though other axes follow the channels of its result.
            let last_axis = Channels { later_axes: 0, ..channels };
            let numbers = last_axis.numbers(graph, value, graph[node].output(0)?)?;
            let beta = f64::from(graph[node].float("beta").unwrap_or(1.0));
            bias = Some(numbers.into_iter().map(|number| number * beta).collect());
        }
        Some(Layer { node, add: None, weight_value, weight, bias, channels })
    }

    /// Whether it is a MatMul that no Add has given a bias.
    pub fn is_bare_matmul(&self, graph: &Graph) -> bool {
        graph[self.node].kind() == Op::MatMul && self.add.is_none()
    }

    /// Replaces `root`, which applies `affine` to this layer's result, by one layer that does both.
    pub fn fold(self, patch: &mut Patch<'_>, root: NodeId, affine: Affine) -> Rewrite {
        let [x] = patch.operands(self.node)?;
        let result = patch.result(root)?;
        if !affine.is_exact() {
            // A designed filter can meet a threshold exactly, and so can any filter on a flat input.
            patch.may_round_otherwise(self.weight_value, result, Visible::ANY)?;
            patch.may_round_otherwise(x, result, Visible::ANY)?;
        }
        let bias = self.new_bias(&affine)?;
        let weight = self.new_weight(patch, affine)?;

        let mut inputs = Vec::new();
        if let Some(weight) = weight {
            inputs.push((1, patch.add_constant(weight)));
        }
        let bias = bias.map(|bias| patch.add_constant(bias));
        patch.absorb(self.node);
        if let Some(add) = self.add {
            patch.absorb(add);
        }
        let op = patch[self.node].kind();
        let folded = match bias {
            Some(bias) if op == Op::MatMul => {
                op!(patch, Add(patch.emit_like(self.node, &inputs, Vec::new()), bias))
            }
            _ => {
                inputs.extend(bias.map(|bias| (2, bias)));
                // The new bias includes a Gemm's `beta`.
                let attributes = if op == Op::Gemm { attrs![beta = 1.0] } else { Vec::new() };
                patch.emit_like(self.node, &inputs, attributes)
            }
        };
        patch.finish(folded)
    }

    /// `None` if the layer has no bias and needs none.
    fn new_bias(&self, affine: &Affine) -> Rewrite<Option<Tensor>> {
        if self.bias.is_none() && affine.shift.is_none() {
            return Ok(None);
        }
        let count = self.channels.count;
        let mut biases = Vec::with_capacity(count);
        for channel in 0..count {
            let of = |numbers: &Option<Vec<f64>>| numbers.as_ref().map(|numbers| numbers[channel]);
            let scaled = of(&self.bias).unwrap_or(0.0) * of(&affine.scale).unwrap_or(1.0);
            let bias = scaled + of(&affine.shift).unwrap_or(0.0);
            ensure(scaled.abs() <= CANCELLATION * bias.abs().max(1.0), "its bias is cancelled")?;
            biases.push(bias);
        }
        let tensor = Tensor::from_f64s(self.weight.dtype(), &[count], biases).or_no_match()?;
        let is_finite = tensor.to_f64s().is_some_and(|all| all.into_iter().all(f64::is_finite));
        ensure(is_finite, "its bias would not be finite")?;
        Ok(Some(tensor))
    }

    /// `None` if the weight stays as it is.
    fn new_weight(&self, patch: &mut Patch<'_>, affine: Affine) -> Rewrite<Option<Tensor>> {
        let Some(scale) = affine.scale else { return Ok(None) };
        let is_shared = patch.only_consumer(self.weight_value).is_none();
        if is_shared {
            let added_bytes = self.weight.byte_len();
            patch.afford(Trade { added_bytes, freed_bytes: 0, removed_nodes: 1 })?;
        }
        ensure(scale.iter().all(|&factor| (factor as f32).is_finite()), "a factor is not finite")?;
        let layout = self.weight_layout(patch).or_no_match()?;
        let significant = affine.significant.unwrap_or_else(|| vec![true; self.channels.count]);
        scaling::scaled(&self.weight, &layout, &scale, &significant).map(Some)
    }

    fn weight_layout(&self, graph: &Graph) -> Option<ChannelLayout> {
        let node = &graph[self.node];
        let count = self.channels.count;
        let in_order = (0..count).collect_vec();
        if node.kind() == Op::ConvTranspose
            && let [inputs, outputs_per_group, kernel @ ..] = self.weight.shape()
        {
            // Each input channel has one kernel for each output channel of its group.
            let inputs_per_group = inputs.checked_div(count / outputs_per_group)?;
            let groups = in_order.chunks(*outputs_per_group);
            let of_runs = groups.flat_map(|group| group.repeat(inputs_per_group)).collect();
            return Some(ChannelLayout { of_runs, run: kernel.iter().product() });
        }
        let has_channels_first = node.kind() == Op::Conv || node.flag("transB");
        let run = if has_channels_first { self.weight.len() / count } else { 1 };
        Some(ChannelLayout { of_runs: in_order, run })
    }
}
