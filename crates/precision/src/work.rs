//! How much arithmetic a node does.

use graphlathe_ir::{Dim, Graph, NodeId, Op};

/// Whether a node multiplies matrices: where the time goes, and what the low type is for.
pub(super) fn is_heavy(graph: &Graph, node: NodeId) -> bool {
    let op = &graph[node].op;
    let multiplies = op.schema().is_some()
        && matches!(
            op.name(),
            "Attention"
                | "Conv"
                | "ConvTranspose"
                | "DeformConv"
                | "Einsum"
                | "FusedConv"
                | "FusedGemm"
                | "FusedMatMul"
                | "GRU"
                | "Gemm"
                | "GroupQueryAttention"
                | "GroupedMatMul"
                | "LSTM"
                | "MatMul"
                | "MultiHeadAttention"
                | "RNN"
        );
    // An outer product, such as positions times frequencies, is elementwise work.
    let is_outer = op.name() == "MatMul" && reduction_depth(graph, node) == Some(1);
    let is_outer_sum = graph[node]
        .string("equation")
        .and_then(|text| text.split_once("->"))
        .is_some_and(|(terms, result)| {
            terms.chars().all(|letter| !letter.is_alphabetic() || result.contains(letter))
        });
    multiplies && !is_outer && !is_outer_sum
}

/// How many terms are summed for one element of the result, if that is fixed.
pub(super) fn reduction_depth(graph: &Graph, id: NodeId) -> Option<i64> {
    let node = &graph[id];
    let shape = |input: usize| graph[node.input(input)?].ty.shape();
    let from_back = |input: usize, back: usize| shape(input)?.iter().rev().nth(back)?.fixed();
    let from = |axis: i64| {
        shape(0)?.get(
            usize::try_from(if axis < 0 { axis + shape(0)?.len() as i64 } else { axis }).ok()?..,
        )
    };
    match node.kind() {
        Op::MatMul => from_back(0, 0).or(from_back(1, 1)),
        Op::Gemm => from_back(1, usize::from(!node.flag("transB"))),
        Op::Conv => Dim::product(shape(1)?.get(1..)?).fixed(),
        Op::ConvTranspose => (Dim::product(shape(1)?.get(2..)?) * shape(1)?.first()?)
            .floor_div(node.int("group")?)
            .fixed(),
        Op::LayerNormalization | Op::RMSNormalization => {
            Dim::product(from(node.int("axis")?)?).fixed()
        }
        Op::LogSoftmax | Op::Softmax => from(node.int("axis")?)?.first()?.fixed(),
        Op::AveragePool => node
            .ints("kernel_shape")?
            .iter()
            .try_fold(1, |count: i64, &size| count.checked_mul(size)),
        op if op == Op::GlobalAveragePool
            || (op.is_reduction() && !matches!(op, Op::ReduceMax | Op::ReduceMin)) =>
        {
            Dim::product(shape(0)?)
                .exact_div(&Dim::product(graph[node.output(0)?].ty.shape()?))?
                .fixed()
        }
        _ => None,
    }
}
