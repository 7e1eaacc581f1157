//! Embedding tables.

use graphlathe_ir::{DType, Graph, NodeId, Op, Tensor, ValueId};

use crate::matching::Matching;

/// A smaller copy takes about as much room as the node that would replace it.
const FEWEST_BYTES: usize = 1 << 10;

/// Whether `node` transposes an embedding table, as where a language model ties its output weights
/// to it. Or it reshapes a table in blocks for that. Folding the node would store the table a second time.
pub fn is_tied_view(graph: &Graph, node: NodeId) -> bool {
    if graph[node].kind() == Op::Reshape {
        let mut readers = graph[node].input(0).into_iter().flat_map(|table| graph.consumers(table));
        return readers.any(|reader| graph[reader].op.is(Op::MsGatherBlockQuantized));
    }
    let is_large_table = |value: ValueId| {
        graph.constant(value).is_some_and(|tensor| is_large_matrix(&tensor))
            && is_table(graph, value)
    };
    graph[node].kind() == Op::Transpose && graph[node].operands().all(is_large_table)
}

/// Whether `tensor` is a matrix of weights that is worth storing only once.
pub fn is_large_matrix(tensor: &Tensor) -> bool {
    let holds_weights = tensor.dtype().is_float() || tensor.dtype() == DType::I8;
    tensor.shape().len() == 2 && tensor.byte_len() >= FEWEST_BYTES && holds_weights
}

/// Whether rows of `value` are looked up at run time.
pub fn is_table(graph: &Graph, value: ValueId) -> bool {
    let looks_up = |user: NodeId| {
        if graph[user].kind() != Op::Gather {
            return false;
        }
        let Ok([data, indices]) = graph.operands(user) else { return false };
        data == value && graph.constant(indices).is_none()
    };
    graph.consumers(value).any(looks_up)
}
