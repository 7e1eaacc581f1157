//! Constants, clamps and single steps of a pattern.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};

use crate::matching::Matching;

/// Larger constants are not searched for being uniform.
const MAX_UNIFORM: usize = 1 << 16;

/// The number that every element of `value` is, if it is a constant or is filled with one.
pub fn uniform(graph: &Graph, value: ValueId) -> Option<f64> {
    if let Some(fill) = graph.made_by(value, Op::ConstantOfShape) {
        return match graph[fill].tensor("value") {
            Some(element) => element.item(),
            None => Some(0.0),
        };
    }
    let source = match graph.made_by(value, Op::Expand) {
        Some(expand) => graph[expand].input(0)?,
        None => value,
    };
    let tensor = graph.constant(source)?;
    if !(1..=MAX_UNIFORM).contains(&tensor.len()) {
        return None;
    }
    // The first two elements rule out most constants, without reading the rest.
    let head = tensor.head(2)?;
    if head.first() != head.last() {
        return None;
    }
    let first = head[0];
    if tensor.to_f64s()?.iter().all(|&element| element == first) { Some(first) } else { None }
}

/// The operand and the constant lower and upper limits of a node that clamps floats. A side without
/// a limit has an infinite one.
pub fn clamp(graph: &Graph, id: NodeId) -> Option<(ValueId, f64, f64)> {
    let node = &graph[id];
    let limit = |input: usize, if_absent: f64| match node.input(input) {
        Some(limit) => graph.item(limit),
        None => Some(if_absent),
    };
    let (x, low, high) = match node.kind() {
        Op::Relu => (node.input(0)?, 0.0, f64::INFINITY),
        Op::Clip => (node.input(0)?, limit(1, f64::NEG_INFINITY)?, limit(2, f64::INFINITY)?),
        Op::Max => {
            let (x, low) = operand_and_scalar(graph, id)?;
            (x, low, f64::INFINITY)
        }
        Op::Min => {
            let (x, high) = operand_and_scalar(graph, id)?;
            (x, f64::NEG_INFINITY, high)
        }
        _ => return None,
    };
    if graph[x].ty.dtype()?.is_float() && low <= high { Some((x, low, high)) } else { None }
}

/// One input of a commutative node, and the other, which is a constant of rank 0.
fn operand_and_scalar(graph: &Graph, node: NodeId) -> Option<(ValueId, f64)> {
    for (x, scalar) in graph.commuted(node) {
        if graph[scalar].ty.rank() == Some(0)
            && let Some(number) = graph.item(scalar)
        {
            return Some((x, number));
        }
    }
    None
}

/// One step of a pattern: the first `N` inputs of the `op` that makes `value`. That node is added to
/// `matched`, for the rule to absorb.
pub fn take<const N: usize>(
    graph: &Graph,
    value: ValueId,
    op: Op,
    matched: &mut Vec<NodeId>,
) -> Option<[ValueId; N]> {
    let node = graph.made_by(value, op)?;
    let operands = graph.operands(node).ok()?;
    matched.push(node);
    Some(operands)
}

/// Whether `value` is a constant of a convolution that each graph should have its own copy of. ONNX
/// Runtime only gives a convolution its fast layout if its constants are those of its own graph.
pub fn is_small_kernel(graph: &Graph, value: ValueId) -> bool {
    // Enough for any bias, and for the first layer of an image model.
    const MAX_BYTES: usize = 64 << 10;
    graph.constant(value).is_some_and(|constant| constant.byte_len() <= MAX_BYTES)
        && graph.consumers(value).any(|reader| graph[reader].kind() == Op::Conv)
}
