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

use graphlathe_ir::{DType, Graph, NodeId, Tensor, ValueId};
use itertools::Itertools;

use crate::opset::decompose::spell_out;
use crate::rewrite::{Declined, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use array::Call;

pub(crate) const RULE: Rule = Rule { name: "fold-constants", roots: &[], rewrite: fold };

/// How many bytes one rewrite may add to a model's weights.
pub(crate) const GROWTH_BUDGET: usize = 64 << 10;
/// The most elements of an operand or a result that a kernel computes on.
const MAX_ELEMENTS: usize = 1 << 20;

fn fold(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let is_constant = |value: ValueId| patch.constant(value).is_some();
    matches(patch[node].operands().next().is_some() && patch[node].operands().all(is_constant))?;
    // A subgraph's output has to come from a node.
    let is_needed_copy = patch[node].kind() == "Identity" && patch[node].block() != Graph::MAIN;
    matches(!is_needed_copy && patch[node].blocks().next().is_none())?;
    ensure(!narrows_large_weight(patch, node), "a weight of this size is to stay fp32")?;
    patch.retype(node)?;
    let freed = patch[node].operands().unique().filter(|&value| {
        patch.consumers(value).all(|user| user == node) && !patch.is_output(value)
    });
    let freed: usize =
        freed.filter_map(|value| patch.constant(value)).map(|tensor| tensor.byte_len()).sum();
    let bytes = |value: ValueId| {
        let count = patch[value].ty.fixed_shape()?.into_iter().try_fold(1, usize::checked_mul);
        Some(count.and_then(|count| patch[value].ty.dtype()?.byte_len(count)).unwrap_or(usize::MAX))
    };
    let within_budget = |added: usize| {
        ensure(added <= freed + GROWTH_BUDGET, "the result would make the file much larger")
    };
    within_budget(patch[node].results().filter_map(bytes).fold(0, usize::saturating_add))?;
    match evaluate(patch, node) {
        Ok(tensors) => {
            within_budget(tensors.iter().map(Tensor::byte_len).sum())?;
            let constants =
                tensors.into_iter().map(|tensor| Some(patch.add_constant(tensor))).collect_vec();
            patch.finish_all(&constants)
        }
        Err(Declined::NoMatch) => {
            patch.fold_new_nodes();
            spell_out(patch, node)
        }
        Err(declined) => Err(declined),
    }
}

fn narrows_large_weight(patch: &Patch<'_>, id: NodeId) -> bool {
    let (node, Some(limit)) = (&patch[id], patch.target.max_narrowed_bytes) else { return false };
    let narrows = node.kind() == "Cast" && node.dtype("to").is_some_and(DType::is_half);
    let mut weights = node.operands().filter_map(|value| patch.constant(value));
    narrows && weights.any(|weight| weight.dtype() == DType::F32 && weight.byte_len() > limit)
}

/// The results of a typed node whose operands are constants. `NoMatch` if it has no kernel.
pub(crate) fn evaluate(graph: &Graph, node: NodeId) -> Rewrite<Vec<Tensor>> {
    let call = Call::new(graph, node).or_no_match()?;
    if let Some(tensors) = deferred::evaluate(&call) {
        return Ok(tensors);
    }
    let kernel = [
        elementwise::kernel,
        layout::kernel,
        index::kernel,
        reduce::kernel,
        matrix::kernel,
        generate::kernel,
    ];
    let kernel = kernel.into_iter().find_map(|family| family(call.node.kind())).or_no_match()?;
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
