//! Constants, clamps and single steps of a pattern.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};

use crate::matching::Matching;

/// Larger constants are not searched for being uniform.
const MAX_UNIFORM: usize = 1 << 16;

/// The number that all elements of `value` are.
pub fn uniform(graph: &Graph, value: ValueId) -> Option<f64> {
    if let Some(fill) = graph.made_by(value, Op::ConstantOfShape) {
        return graph[fill].tensor("value").map_or(Some(0.0), |value| value.item());
    }
    let source =
        graph.made_by(value, Op::Expand).and_then(|expand| graph[expand].input(0)).unwrap_or(value);
    let tensor =
        graph.constant(source).filter(|tensor| (1..=MAX_UNIFORM).contains(&tensor.len()))?;
    let first = tensor.head(2)?;
    (first.first() == first.last() && tensor.to_f64s()?.iter().all(|&element| element == first[0]))
        .then_some(first[0])
}

/// The operand and the constant limits of a node that clamps floats.
pub fn clamp(graph: &Graph, id: NodeId) -> Option<(ValueId, f64, f64)> {
    let node = &graph[id];
    let limit =
        |input: usize, open: f64| node.input(input).map_or(Some(open), |limit| graph.item(limit));
    let with_number = || {
        graph.commuted(id).find_map(|(x, limit)| {
            Some((x, graph.item(limit).filter(|_| graph[limit].ty.rank() == Some(0))?))
        })
    };
    let (x, low, high) = match node.kind() {
        Op::Relu => (node.input(0)?, 0.0, f64::INFINITY),
        Op::Clip => (node.input(0)?, limit(1, f64::NEG_INFINITY)?, limit(2, f64::INFINITY)?),
        Op::Max => with_number().map(|(x, low)| (x, low, f64::INFINITY))?,
        Op::Min => with_number().map(|(x, high)| (x, f64::NEG_INFINITY, high))?,
        _ => return None,
    };
    (graph[x].ty.dtype()?.is_float() && low <= high).then_some((x, low, high))
}

/// The producer of `value` and its first `N` inputs, if it is an `op`.
pub fn take<const N: usize>(
    graph: &Graph,
    value: ValueId,
    op: Op,
    inner: &mut Vec<NodeId>,
) -> Option<[ValueId; N]> {
    let node = graph.made_by(value, op)?;
    let operands = graph.operands(node).ok()?;
    inner.push(node);
    Some(operands)
}
