//! A node that multiplies an activation by a constant weight, with its bias.

use graphlathe_ir::{DType, Graph, NodeId, Op, Tensor, Use, ValueId};
use graphlathe_quantize::{Layout, Weights, Window};
use graphlathe_rewrite::matchers::transposes::transposed;

/// A Conv, a Gemm, or a MatMul with the Add of its bias.
#[derive(Clone, Debug)]
pub(super) struct Layer {
    pub node: NodeId,
    pub input: ValueId,
    /// The constant, which a MatMul may read through a Transpose.
    pub weight: ValueId,
    /// Which node reads the bias, and as which of its inputs.
    pub bias: Option<(NodeId, usize)>,
    /// With the bias added.
    pub result: ValueId,
    pub layout: Layout,
}

impl Layer {
    /// The layer that `node` is, and its weight as a matrix.
    pub fn of(graph: &Graph, id: NodeId) -> Option<(Layer, Weights)> {
        let node = &graph[id];
        let (input, mut weight, result) = (node.input(0)?, node.input(1)?, node.output(0)?);
        if graph.constant(input).is_some() || graph[input].ty.dtype() != Some(DType::F32) {
            return None;
        }
        let mut is_transposed = node.kind() == Op::Gemm && node.flag("transB");
        if node.kind() == Op::MatMul
            && let Some((table, order)) = transposed(graph, weight)
            && order == [1, 0]
        {
            weight = table;
            is_transposed = true;
        }
        let tensor = graph.constant(weight)?;
        let is_plain_gemm = || {
            !node.flag("transA")
                && node.float("alpha") == Some(1.0)
                && node.float("beta") == Some(1.0)
        };
        let weights = match node.kind() {
            Op::Conv => Weights::of_kernel(tensor, node.int("group")?.try_into().ok()?)?,
            Op::Gemm if !is_plain_gemm() => return None,
            Op::Gemm | Op::MatMul if tensor.shape().len() != 2 => return None,
            Op::Gemm | Op::MatMul if is_transposed => Weights::outputs_first(tensor)?,
            Op::Gemm | Op::MatMul => Weights::outputs_last(tensor)?,
            _ => return None,
        };
        let layout = if node.kind() == Op::Conv { Layout::Image } else { Layout::Rows };
        let mut layer = Layer { node: id, input, weight, bias: None, result, layout };

        let is_bias = |value: ValueId, most_axes: usize| {
            graph.constant(value).is_some_and(|bias| {
                let is_row = bias.shape().last() == Some(&bias.len());
                is_row && bias.len() == weights.outputs && bias.shape().len() <= most_axes
            })
        };
        if let Some(bias) = node.input(2) {
            if !is_bias(bias, 2) {
                return None;
            }
            layer.bias = Some((id, 2));
        } else if node.kind() == Op::MatMul
            && let Some(add) = only_reader(graph, result)
            && graph[add].kind() == Op::Add
            && let Some(index) = graph[add].operands().position(|value| is_bias(value, 1))
        {
            layer.bias = Some((add, index));
            layer.result = graph[add].output(0)?;
        }
        Some((layer, weights))
    }

    /// The bias, as the graph has it now.
    pub fn bias(&self, graph: &Graph) -> Option<Tensor> {
        let (node, index) = self.bias?;
        graph.constant(graph[node].input(index)?)
    }

    /// The use through which it reads its input.
    pub fn input_use(&self) -> Use {
        Use::by_node(self.node, 0)
    }

    /// How its kernel moves along each axis of the image; none for a product.
    pub fn windows(&self, graph: &Graph) -> Vec<Window> {
        let node = &graph[self.node];
        let kernel = graph[self.weight].ty.fixed_shape().unwrap_or_default();
        let kernel = kernel.get(2..).unwrap_or_default();
        let entry = |name: &str, index: usize, least: usize| {
            let given = node.ints(name).and_then(|list| list.get(index));
            given.and_then(|&entry| entry.try_into().ok()).unwrap_or(least).max(least)
        };
        let pads_itself = node.string("auto_pad").is_some_and(|mode| mode.starts_with("SAME"));
        let window = |(axis, &size): (usize, &usize)| {
            let (stride, dilation) = (entry("strides", axis, 1), entry("dilations", axis, 1));
            let mut pads = [entry("pads", axis, 0), entry("pads", kernel.len() + axis, 0)];
            // Near enough for statistics.
            if pads_itself {
                pads = [(size - 1) * dilation / 2, ((size - 1) * dilation).div_ceil(2)];
            }
            Window { size, stride, dilation, pads }
        };
        kernel.iter().enumerate().map(window).collect()
    }
}

/// The node that has the only use of `value`, if it is in the same block.
pub(super) fn only_reader(graph: &Graph, value: ValueId) -> Option<NodeId> {
    let [only] = graph[value].uses() else { return None };
    let reader = only.node()?;
    if graph[reader].block() == graph[value].block() { Some(reader) } else { None }
}
