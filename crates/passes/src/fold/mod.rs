//! Constant folding. Small tensors are computed here; large weights become deferred recipes.
//!
//! There are no kernels for random operators or for DequantizeLinear, and an input's default is not
//! a constant, so none of those is ever folded.

mod call;
mod checks;
mod deferred;
mod dispatch;
mod elementwise;
mod generate;
mod index;
mod layout;
mod matrix;
mod number;
mod reduce;
mod region;

use graphlathe_ir::{Graph, NodeId, Op, Tensor};
use graphlathe_rewrite::matchers::tables::is_tied_view;
use graphlathe_rewrite::{Declined, Matching, Patch, Rewrite, Rule, Visible, ensure, matches};
use itertools::Itertools;

use crate::decompose::decompose_node;
use checks::{check_rounding, total_bytes};
pub use dispatch::evaluate;

pub(crate) const RULE: Rule = Rule { name: "fold-constants", roots: &[], rewrite: fold };

fn fold(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let node = &patch[id];
    let has_operands = node.operands().next().is_some();
    matches(has_operands && node.operands().all(|value| patch.constant(value).is_some()))?;
    // A subgraph's output has to come from a node.
    let is_needed_copy = node.kind() == Op::Identity && node.block() != Graph::MAIN;
    matches(!is_needed_copy && node.blocks().next().is_none())?;

    ensure(!retypes_settled_weight(patch, id), "the weight is to keep its type in the file")?;
    ensure(!is_tied_view(patch, id), "the table would be stored twice")?;
    patch.retype(id)?;
    let is_too_large = patch.afford_fold(total_bytes(patch, patch[id].results())).is_err();
    if is_too_large {
        // Later nodes may make it small again.
        return region::fold(patch, id);
    }

    match evaluate(patch, id) {
        Ok(results) => replace_by_constants(patch, id, results),
        Err(Declined::NoMatch) => fold_decomposition(patch, id),
        Err(declined) => Err(declined),
    }
}

fn replace_by_constants(patch: &mut Patch<'_>, node: NodeId, results: Vec<Tensor>) -> Rewrite {
    // The size of some results, such as NonZero's, is only known now.
    patch.afford_fold(results.iter().map(Tensor::byte_len).sum())?;
    check_rounding(patch, node, &results)?;
    let constants =
        results.into_iter().map(|tensor| Some(patch.add_constant(tensor))).collect_vec();
    patch.finish_all(&constants)
}

/// For an operator without a kernel: folds the simpler ones that it decomposes into.
fn fold_decomposition(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [operand] = patch.operands(node)?;
    patch.fold_new_nodes(evaluate);
    decompose_node(patch, node)?;
    patch.may_round_otherwise(operand, patch.result(node)?, Visible::LAST_DIGIT)
}

fn retypes_settled_weight(patch: &Patch<'_>, id: NodeId) -> bool {
    let node = &patch[id];
    let Some(to) = node.dtype("to").filter(|_| node.kind() == Op::Cast) else { return false };
    let mut weights = node.operands().filter_map(|value| patch.constant(value));
    weights.any(|weight| patch.must_keep_type(&weight, to))
}
