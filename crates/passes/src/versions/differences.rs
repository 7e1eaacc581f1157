//! Differences in meaning between versions, which both lifting and lowering have to know.

use graphlathe_ir::{Graph, Node, NodeId, Op};
use graphlathe_rewrite::Matching;

/// The coefficients that HammingWindow had before it took them as attributes.
pub const OLD_HAMMING: [(&str, f32); 2] = [("alpha", 25.0 / 46.0), ("beta", 21.0 / 46.0)];

/// Before MeanVarianceNormalization took an epsilon, the standard added 1e-9 and ONNX Runtime
/// nothing. This gives the runtime's results, and the standard's zeros where those would be NaN.
pub const OLD_MVN_EPSILON: f32 = f32::MIN_POSITIVE;

/// Whether no axis after a Softmax's `axis` is longer than 1. Before version 13 it normalises over
/// all axes from `axis` on, and since then over `axis` alone; for such a node the two agree.
pub fn spans_one_axis(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let Some(axis) = node.int("axis") else { return false };
    if axis == -1 {
        return true;
    }
    if let Some(x) = node.input(0)
        && let Ok(axis @ 0..) = graph.axis(x, axis)
        && let Some(shape) = graph[x].ty.shape()
        && let Some(later) = shape.get(axis as usize + 1..)
    {
        return later.iter().all(|size| size.is(1));
    }
    false
}

/// Whether this is an old Softmax over several axes, which takes four nodes from opset 13 on.
pub fn is_flattening_softmax(graph: &Graph, node: NodeId) -> bool {
    let Some(schema) = graph[node].op.schema() else { return false };
    matches!(schema.op, Op::Softmax | Op::LogSoftmax | Op::Hardmax)
        && schema.since < 13
        && !spans_one_axis(graph, node)
}

/// Whether an Attention's mask has a fixed width that may be less than the number of keys.
/// Version 23 broadcasts such a mask, and later ones pad it.
pub fn has_short_mask(graph: &Graph, node: &Node) -> bool {
    const KEYS: usize = 1;
    const MASK: usize = 3;
    const PAST_KEYS: usize = 4;
    let size = |input: usize, from_end: usize| {
        graph[node.input(input)?].ty.shape()?.iter().nth_back(from_end)?.fixed()
    };
    let Some(width) = size(MASK, 0) else { return false };
    let cached = if node.input(PAST_KEYS).is_some() { size(PAST_KEYS, 1) } else { Some(0) };
    match (size(KEYS, 1), cached) {
        (Some(new), Some(cached)) => width < new.saturating_add(cached),
        _ => width == 1,
    }
}
