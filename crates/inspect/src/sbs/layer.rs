//! Finds the layer that causes the error of a quantized model.
//!
//! Every layer of such a model makes an error, and some inner values miss the tolerance of the
//! outputs even when all is well. So the largest error says more than the first.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::report::{Row, Status};

/// How many other layers a culprit's line names.
const MOST_NAMED: usize = 3;

/// Of the rows that miss by themselves and last, the one that misses most.
pub(super) fn worst_own_error(rows: &[Row]) -> Option<usize> {
    let own = |row: usize| rows[row].own_rel_error.or(rows[row].rel_error).unwrap_or(0.0);
    let lasting = rows.iter().positions(|row| row.status == Status::Own && row.lasts);
    lasting.max_by(|&a, &b| own(a).total_cmp(&own(b)))
}

/// The last layer of those whose error shows first in `values[row]`, and a sentence on any others.
/// The value's own node may only add that layer's bias, or round its result.
pub(super) fn layer_behind(
    graph: &Graph,
    values: &[ValueId],
    row: usize,
) -> Option<(NodeId, Option<String>)> {
    let compared: FxHashSet<ValueId> = values.iter().copied().collect();
    // No error passes through a size, which may come from any earlier layer.
    let is_size = |value| graph.producer(value).is_some_and(|node| graph[node].op.is(Op::Shape));
    let is_cut = |value| compared.contains(&value) || is_size(value);
    let mut layers = graph.needed_for([values[row]], is_cut);
    layers.retain(|&node| is_layer(graph, node));
    let last = layers.pop()?;
    if layers.is_empty() {
        return Some((last, None));
    }
    let mut named = layers.iter().rev().take(MOST_NAMED).map(|&x| graph.describe(x)).join(", ");
    if layers.len() > MOST_NAMED {
        named += &format!(" and {} more", layers.len() - MOST_NAMED);
    }
    let others = "The cause may also be an earlier layer whose result A has no counterpart for";
    Some((last, Some(format!(". {others}: {named}"))))
}

/// The rotation of a layer's input is a product too, but with a matrix of floats.
fn is_layer(graph: &Graph, node: NodeId) -> bool {
    let op = graph[node].op.id();
    let weight = graph[node].input(1).and_then(|weight| graph.constant(weight));
    let has_float_weight = weight.is_some_and(|weight| weight.dtype().is_float());
    (op.is_linear_layer() || op.is_matmul()) && !has_float_weight
}
