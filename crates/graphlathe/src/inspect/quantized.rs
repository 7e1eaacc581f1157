//! Tells from a model's nodes whether it is quantized, and how coarsely.

use graphlathe_ir::{DType, Graph, Model, Node, Op};

use crate::LowPrecision;

/// The default of the attribute `bits`.
const PACKED_BITS: i64 = 4;

/// Int4 if any weight has 4 bits or fewer, and int8 for all others, since fp8 has its tolerance.
/// `None` if nothing is quantized. The model's types must have been inferred.
pub(super) fn quantized_precision(model: &Model) -> Option<LowPrecision> {
    let of_graph = |graph: &Graph| {
        graph.walk().into_iter().filter_map(|node| quantized_bits(graph, &graph[node])).min()
    };
    let bits = model.graphs().filter_map(of_graph).min()?;
    Some(if bits <= 4 { LowPrecision::Int4 } else { LowPrecision::Int8 })
}

/// The width of the quantized numbers that a node reads, if it reads any.
fn quantized_bits(graph: &Graph, node: &Node) -> Option<usize> {
    let op = node.op.id();
    if matches!(op, Op::MsGatherBlockQuantized | Op::MsMatMulNBits) {
        return usize::try_from(node.int("bits").unwrap_or(PACKED_BITS)).ok();
    }
    let dtypes = node.operands().filter_map(|value| graph[value].ty.dtype());
    let narrowest = dtypes.map(DType::bits).min()?;
    let reads_codes = op.quantizes() || op.is_matmul() || scales_stored_bytes(graph, node);
    if reads_codes && narrowest <= 8 { Some(narrowest) } else { None }
}

/// Whether it is a Cast of an int8 weight, or of rows of one, whose result gets a scale.
fn scales_stored_bytes(graph: &Graph, node: &Node) -> bool {
    let (Some(mut codes), Some(floats)) = (node.input(0), node.output(0)) else { return false };
    if let Some(lookup) = graph.producer(codes)
        && graph[lookup].op.is(Op::Gather)
        && let Some(table) = graph[lookup].input(0)
    {
        codes = table;
    }
    node.op.is(Op::Cast)
        && graph.constant(codes).is_some_and(|codes| codes.dtype() == DType::I8)
        && graph.consumers(floats).any(|reader| graph[reader].op.is(Op::Mul))
}
