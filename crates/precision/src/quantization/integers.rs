//! The values between quantized convolutions that stay integers.

use graphlathe_ir::{DType, Graph, Node, NodeId, NodeTable, Op, ValueId};
use graphlathe_rewrite::matchers::values::clamp;
use rustc_hash::{FxHashMap, FxHashSet};

use super::layer::{Layer, only_reader};

/// Where these activations have reached their limit on the negative side.
const HARD_SWISH_FLOOR: f32 = -3.0;
const SIGMOID_LIMIT: f32 = 12.0;

/// Whether runtimes compute the node on integers if its operands and its result are quantized, and
/// get the same numbers.
fn has_integer_kernel(node: &Node) -> bool {
    match node.kind() {
        Op::Add | Op::Concat | Op::GlobalAveragePool | Op::MaxPool => true,
        // ONNX Runtime's kernel counts an overhanging window otherwise, and has no dilations.
        Op::AveragePool => !node.flag("ceil_mode") && node.given("dilations").is_none(),
        // Other modes compute new numbers, and cropping brings in one from outside.
        Op::Resize => {
            node.string("mode") == Some("nearest")
                && node.string("coordinate_transformation_mode") != Some("tf_crop_and_resize")
        }
        _ => false,
    }
}

/// Those whose result must have the scale of their operand.
fn keeps_scale(op: Op) -> bool {
    matches!(op, Op::MaxPool | Op::Resize)
}

/// Which nodes work on integers, given the convolutions that do.
#[derive(Default)]
pub(super) struct Integers {
    /// The results of those nodes, in the order of the graph. Each of them exists only as integers.
    pub results: Vec<ValueId>,
    /// Those of the nodes that are no convolutions.
    pub between: Vec<NodeId>,
    /// For a result that must have the scale of another value, that value.
    pub scale_from: FxHashMap<ValueId, ValueId>,
}

impl Integers {
    pub fn around<'a>(graph: &Graph, convolutions: impl Iterator<Item = &'a Layer>) -> Integers {
        let mut is_convolution = NodeTable::filled(false);
        let mut quantized = FxHashSet::default();
        for layer in convolutions {
            is_convolution[layer.node] = true;
            quantized.insert(layer.input);
        }
        let nodes: Vec<_> = graph.nodes(Graph::MAIN).collect();
        // Rounding a result is only worth it on the way to another convolution.
        let mut leads_on = quantized.clone();
        for &node in nodes.iter().rev().filter(|&&node| has_integer_kernel(&graph[node])) {
            if activated(graph, node).is_some_and(|result| leads_on.contains(&result)) {
                leads_on.extend(data_operands(graph, node));
            }
        }

        let mut integers = Integers::default();
        for node in nodes {
            let Some(result) = activated(graph, node) else { continue };
            let op = graph[node].kind();
            let is_between = has_integer_kernel(&graph[node])
                && leads_on.contains(&result)
                && data_operands(graph, node).all(|operand| quantized.contains(&operand));
            if graph.is_output(result) || !(is_convolution[node] || is_between) {
                continue;
            }
            if is_between {
                integers.between.push(node);
            }
            if keeps_scale(op) {
                integers.scale_from.extend(graph[node].input(0).map(|operand| (result, operand)));
            }
            integers.results.push(result);
            quantized.insert(result);
        }
        integers
    }
}

/// The operands that hold activations, and not sizes or scales.
pub(super) fn data_operands(graph: &Graph, node: NodeId) -> impl Iterator<Item = ValueId> {
    let count = if graph[node].kind() == Op::Resize { 1 } else { usize::MAX };
    graph[node].operands().take(count)
}

/// A node's only result, after the clamp that follows it. The range of the integers then does that clamping.
fn activated(graph: &Graph, node: NodeId) -> Option<ValueId> {
    let result = graph[node].output(0)?;
    if graph[node].results().count() > 1 || graph[result].ty.dtype() != Some(DType::F32) {
        return None;
    }
    match only_reader(graph, result) {
        Some(reader) if !keeps_scale(graph[node].kind()) && limits(graph, reader).is_some() => {
            graph[reader].output(0)
        }
        _ => Some(result),
    }
}

/// The limits of a Relu or a Clip, if they hold 0.
fn limits(graph: &Graph, node: NodeId) -> Option<[f32; 2]> {
    let (_, low, high) = clamp(graph, node)?;
    let is_fused = matches!(graph[node].kind(), Op::Clip | Op::Relu) && low <= 0.0 && high > 0.0;
    if is_fused { Some([low as f32, high as f32]) } else { None }
}

/// The part of `range` that `value` can reach, and in which its readers tell numbers apart.
/// `top` gives the largest number that another value holds.
pub(super) fn needed_range(
    graph: &Graph,
    value: ValueId,
    [mut low, mut high]: [f32; 2],
    top: impl Fn(ValueId) -> Option<f32>,
) -> [f32; 2] {
    if let Some([least, greatest]) = graph.producer(value).and_then(|node| limits(graph, node)) {
        // A runtime only drops the clamp if the last step, as it is rounded, lies within it.
        low = low.max(least);
        high = high.min(greatest * (1.0 - 4.0 * f32::EPSILON));
    }
    let Some(reader) = only_reader(graph, value) else { return [low, high] };
    match graph[reader].kind() {
        Op::HardSwish => low = low.max(HARD_SWISH_FLOOR),
        Op::Sigmoid => [low, high] = [low.max(-SIGMOID_LIMIT), high.min(SIGMOID_LIMIT)],
        // What is below minus the other term's top becomes 0 in any case.
        Op::Add if is_rectified(graph, reader) => {
            let other = graph[reader].operands().find(|&other| other != value);
            low = other.and_then(top).map_or(low, |top| low.max(-top));
        }
        _ => {}
    }
    [low, high]
}

fn is_rectified(graph: &Graph, node: NodeId) -> bool {
    let reader = graph[node].output(0).and_then(|result| only_reader(graph, result));
    reader.and_then(|reader| limits(graph, reader)).is_some_and(|[low, _]| low == 0.0)
}
