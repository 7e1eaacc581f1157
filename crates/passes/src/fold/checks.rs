//! What folding one node and folding a region both ask: how large the results are, and whether a
//! runtime would compute the same.

use graphlathe_ir::{Graph, NodeId, Op, Tensor, ValueId};
use graphlathe_rewrite::{Patch, Rewrite, Visible, ensure, is_short};

use super::call::MAX_ELEMENTS;

/// The bytes of those of `values` whose shapes are fixed.
pub fn total_bytes(graph: &Graph, values: impl IntoIterator<Item = ValueId>) -> usize {
    let mut total = 0usize;
    for value in values {
        let ty = &graph[value].ty;
        let Some(shape) = ty.fixed_shape() else { continue };
        let count = shape.into_iter().try_fold(1, usize::checked_mul);
        let bytes = count.and_then(|count| ty.dtype()?.byte_len(count));
        total = total.saturating_add(bytes.unwrap_or(usize::MAX));
    }
    total
}

/// The last digit of a logarithm or a long sum differs between runtimes, so such a node is left to
/// the runtime where a later one rounds or compares its result.
pub fn check_rounding(patch: &Patch<'_>, id: NodeId, results: &[Tensor]) -> Rewrite {
    let node = &patch[id];
    if node.kind().rounds_correctly() || !results.iter().any(|tensor| tensor.dtype().is_float()) {
        return Ok(());
    }
    let Some(operand) = node.input(0) else { return Ok(()) };
    let Some(result) = node.output(0) else { return Ok(()) };
    // ONNX Runtime's Sigmoid is 0 far out in its tail.
    let change = if node.kind() == Op::Sigmoid { Visible::ANY } else { Visible::LAST_DIGIT };
    if patch.may_round_otherwise(operand, result, change).is_ok() {
        return Ok(());
    }
    let mut operands = node.operands().filter_map(|value| patch.constant(value));
    let is_exact = results.iter().all(has_few_digits) && operands.all(|x| has_few_digits(&x));
    ensure(is_exact, "its last digit would be seen")
}

/// Whether its numbers have so few binary digits that arithmetic on them does not round.
fn has_few_digits(tensor: &Tensor) -> bool {
    tensor.len() <= MAX_ELEMENTS
        && tensor.to_f64s().is_some_and(|numbers| numbers.into_iter().all(is_short))
}
