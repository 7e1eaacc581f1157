//! Constant folding. Small tensors are computed here; large weights become deferred recipes.
//!
//! There are no kernels for random operators or for DequantizeLinear, and an input's default is not
//! a constant, so none of those is ever folded.

mod array;
mod deferred;
mod elementwise;
mod generate;
mod index;
mod layout;
mod matrix;
mod reduce;
mod region;

use graphlathe_ir::{DType, Graph, NodeId, Op, Tensor, ValueId};
use graphlathe_rewrite::matchers::tables::is_tied_transpose;
use graphlathe_rewrite::{
    Declined, Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure, is_short, matches,
};
use itertools::Itertools;

use crate::decompose::spell_out;
use array::{Call, Kernel};

pub(crate) const RULE: Rule = Rule { name: "fold-constants", roots: &[], rewrite: fold };

/// The most elements of an operand or a result that a kernel computes on.
const MAX_ELEMENTS: usize = 1 << 20;

fn fold(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let is_constant = |value: ValueId| patch.constant(value).is_some();
    matches(patch[node].operands().next().is_some() && patch[node].operands().all(is_constant))?;
    // A subgraph's output has to come from a node.
    let is_needed_copy = patch[node].kind() == Op::Identity && patch[node].block() != Graph::MAIN;
    matches(!is_needed_copy && patch[node].blocks().next().is_none())?;
    ensure(!narrows_large_weight(patch, node), "a weight of this size is to stay fp32")?;
    ensure(!is_tied_transpose(patch, node), "the table would be stored twice")?;
    patch.retype(node)?;
    let results = patch[node].results().filter_map(|value| byte_len(patch, value));
    if patch.afford_fold(results.fold(0, usize::saturating_add)).is_err() {
        return region::fold(patch, node);
    }
    match evaluate(patch, node) {
        Ok(tensors) => {
            patch.afford_fold(tensors.iter().map(Tensor::byte_len).sum())?;
            ensure(is_exact_or_unseen(patch, node, &tensors), "its last digit would be seen")?;
            let constants =
                tensors.into_iter().map(|tensor| Some(patch.add_constant(tensor))).collect_vec();
            patch.finish_all(&constants)
        }
        Err(Declined::NoMatch) => {
            let [operand] = patch.operands(node)?;
            patch.fold_new_nodes(evaluate);
            spell_out(patch, node)?;
            patch.may_round_otherwise(operand, patch.result(node)?, Visible::LAST_DIGIT)
        }
        Err(declined) => Err(declined),
    }
}

/// The size of a value whose shape is fixed.
fn byte_len(graph: &Graph, value: ValueId) -> Option<usize> {
    let count = graph[value].ty.fixed_shape()?.into_iter().try_fold(1, usize::checked_mul);
    Some(count.and_then(|count| graph[value].ty.dtype()?.byte_len(count)).unwrap_or(usize::MAX))
}

/// The last digit of a logarithm or a long sum is the runtime's own, so such a node is left to the
/// runtime where a later one rounds or compares its result.
fn is_exact_or_unseen(patch: &Patch<'_>, id: NodeId, results: &[Tensor]) -> bool {
    let node = &patch[id];
    // ONNX Runtime's Sigmoid is 0 far out in its tail.
    let change = if node.kind() == Op::Sigmoid { Visible::ANY } else { Visible::LAST_DIGIT };
    let is_seen = |(operand, result)| patch.may_round_otherwise(operand, result, change).is_err();
    let has_short_numbers = |tensor: &Tensor| {
        let is_small = tensor.len() <= MAX_ELEMENTS;
        is_small && tensor.to_f64s().is_some_and(|numbers| numbers.into_iter().all(is_short))
    };
    let mut operands = node.operands().filter_map(|value| patch.constant(value));
    node.kind().rounds_correctly()
        || !results.iter().any(|tensor| tensor.dtype().is_float())
        || !node.input(0).zip(node.output(0)).is_some_and(is_seen)
        || (results.iter().all(has_short_numbers) && operands.all(|x| has_short_numbers(&x)))
}

fn kernel(op: Op) -> Option<Kernel> {
    let families = [
        elementwise::kernel,
        layout::kernel,
        index::kernel,
        reduce::kernel,
        matrix::kernel,
        generate::kernel,
    ];
    families.into_iter().find_map(|family| family(op))
}

fn has_kernel(op: Op) -> bool {
    kernel(op).is_some() || deferred::only_reshapes(op)
}

fn narrows_large_weight(patch: &Patch<'_>, id: NodeId) -> bool {
    let node = &patch[id];
    let narrows = node.kind() == Op::Cast && node.dtype("to").is_some_and(DType::is_half);
    let mut weights = node.operands().filter_map(|value| patch.constant(value));
    narrows && weights.any(|weight| patch.must_stay_wide(&weight))
}

/// The results of a typed node whose operands are constants. `NoMatch` if it has no kernel.
pub fn evaluate(graph: &Graph, node: NodeId) -> Rewrite<Vec<Tensor>> {
    let call = Call::new(graph, node).or_no_match()?;
    if let Some(tensors) = deferred::evaluate(&call) {
        return Ok(tensors);
    }
    let kernel = kernel(call.node.kind()).or_no_match()?;
    ensure(call.largest() <= MAX_ELEMENTS, "it is too large to compute")?;
    let tensors = kernel(&call).or_decline("its types or values are not supported")?;
    let fits = |(tensor, value): (&Tensor, &Option<ValueId>)| {
        value.is_none_or(|value| !tensor.ty().conflicts_with(&graph[value].ty))
    };
    let outputs = call.node.outputs();
    ensure(
        tensors.len() >= outputs.len() && tensors.iter().zip(outputs).all(fits),
        "the result has another type than was inferred",
    )?;
    Ok(tensors)
}
