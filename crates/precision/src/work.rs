//! How much arithmetic a node does, and how much data a value holds.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::matchers::sizes::reduction_depth;

/// The size that is assumed for a dynamic axis.
const DYNAMIC_SIZE: i64 = 64;
/// The number of elements that is assumed for a value of unknown rank.
const UNKNOWN_ELEMENTS: i64 = 1 << 16;
/// Estimates stop here, so that sums of them cannot overflow.
const MAX_ELEMENTS: i64 = 1 << 36;

/// Whether a node multiplies matrices: where the time goes, and what the low type is for.
pub(crate) fn is_heavy(graph: &Graph, node: NodeId) -> bool {
    let op = graph[node].op.id();
    (op.is_matrix_product() || op == Op::MsMatMulNBits) && !is_outer_product(graph, node)
}

/// Whether a product sums nothing. Such a one, like positions times frequencies, is elementwise work.
fn is_outer_product(graph: &Graph, node: NodeId) -> bool {
    match graph[node].op.id() {
        Op::MatMul => reduction_depth(graph, node) == Some(1),
        Op::Einsum => {
            let equation = graph[node].string("equation").unwrap_or_default();
            let Some((terms, result)) = equation.split_once("->") else { return false };
            terms.chars().filter(|c| c.is_alphabetic()).all(|axis| result.contains(axis))
        }
        _ => false,
    }
}

/// An estimate of how many elements a value has.
pub(crate) fn elements(graph: &Graph, value: ValueId) -> i64 {
    let Some(shape) = graph[value].ty.leaf().and_then(|leaf| leaf.shape.as_ref()) else {
        return UNKNOWN_ELEMENTS;
    };
    let sizes = shape.iter().map(|dim| dim.fixed().unwrap_or(DYNAMIC_SIZE));
    sizes.fold(1, i64::saturating_mul).clamp(1, MAX_ELEMENTS)
}
