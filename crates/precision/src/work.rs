//! How much arithmetic a node does, and how much data a value holds.

use graphlathe_ir::{Dim, Graph, NodeId, Op, ValueId};

/// The size that is assumed for a dynamic axis.
const DYNAMIC_SIZE: i64 = 64;
/// The number of elements that is assumed for a value of unknown rank.
const UNKNOWN_ELEMENTS: i64 = 1 << 16;
/// Estimates stop here, so that sums of them cannot overflow.
const MAX_ELEMENTS: i64 = 1 << 36;

/// Whether a node multiplies matrices: where the time goes, and what the low type is for.
pub(crate) fn is_heavy(graph: &Graph, node: NodeId) -> bool {
    graph[node].op.id().is_matrix_product() && !is_outer_product(graph, node)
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

/// How many elements the weight of a heavy node has, which is its second operand; 0 for other nodes.
pub(crate) fn product_weights(graph: &Graph, node: NodeId) -> f64 {
    if !is_heavy(graph, node) {
        return 0.0;
    }
    match graph[node].input(1) {
        Some(weight) if graph[weight].ty.fixed_shape().is_some() => elements(graph, weight) as f64,
        // An operand of a dynamic shape is data, not a weight, but the product is still some work.
        Some(_) => 1.0,
        None => 0.0,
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

/// How many terms are summed for one element of the result, if that is fixed.
pub(crate) fn reduction_depth(graph: &Graph, id: NodeId) -> Option<i64> {
    let node = &graph[id];
    let shape = |input: usize| graph[node.input(input)?].ty.shape();
    let size_from_back = |input: usize, back: usize| shape(input)?.iter().rev().nth(back)?.fixed();
    let dims_from_axis = || {
        let dims = shape(0)?;
        let axis = node.int("axis")?;
        let axis = if axis < 0 { axis + dims.len() as i64 } else { axis };
        dims.get(usize::try_from(axis).ok()?..)
    };
    let inputs_per_result = || {
        let result = graph[node.output(0)?].ty.shape()?;
        Dim::product(shape(0)?).exact_div(&Dim::product(result))?.fixed()
    };
    match node.kind() {
        Op::MatMul => size_from_back(0, 0).or(size_from_back(1, 1)),
        Op::Gemm => size_from_back(1, if node.flag("transB") { 0 } else { 1 }),
        Op::Conv => Dim::product(shape(1)?.get(1..)?).fixed(),
        Op::ConvTranspose => {
            let kernel = Dim::product(shape(1)?.get(2..)?);
            let channels = shape(1)?.first()?;
            (kernel * channels).floor_div(node.int("group")?).fixed()
        }
        Op::LayerNormalization | Op::RMSNormalization => Dim::product(dims_from_axis()?).fixed(),
        Op::LogSoftmax | Op::Softmax => dims_from_axis()?.first()?.fixed(),
        Op::AveragePool => node.ints("kernel_shape")?.iter().copied().try_fold(1, i64::checked_mul),
        Op::GlobalAveragePool => inputs_per_result(),
        Op::ReduceMax | Op::ReduceMin => None,
        op if op.is_reduction() => inputs_per_result(),
        _ => None,
    }
}
