//! Moves the graph to the layout of Circle's operators.
//!
//! A region is a connected set of nodes that work in any order of axes. Each of Circle's operators
//! on images stands between two transposes, so a region of a CNN has transposes all around it. A
//! region takes on the order of one of those if that leaves less data to be moved. Deciding for
//! whole regions is what carries a layout across residual connections, in either direction.

mod cost;
mod regions;

use graphlathe_ir::{Graph, Model, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::with_rank;
use graphlathe_rewrite::matchers::slices::cuts;
use graphlathe_rewrite::matchers::transposes::{compose, permutation};
use graphlathe_rewrite::{Context, Error, Legality, Matching, OrDecline, Patch, Rewrite, engine};
use itertools::Itertools;

use super::regroup::around_reshape;
use crate::passes::axes::inverse;
use crate::passes::emit::transpose;
use crate::passes::matchers::result_sizes;
use cost::{Region, transpose_after_reshape};
use regions::{operands_with_layout, regions};

/// The name under which the change of one region is counted and skipped.
pub const RULE: &str = "change-layout";

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    for nodes in regions(graph) {
        let Some(order) = Region::new(graph, &nodes).cheaper_order() else { continue };
        if context.permit(RULE, || graph.describe(nodes[0])) {
            for node in nodes {
                move_node(graph, &context.legality, node, &order);
            }
        }
    }
    Ok(())
}

/// Puts a node between transposes, and merges those with any that they meet.
fn move_node(graph: &mut Graph, legality: &Legality, node: NodeId, order: &[i64]) {
    let operands = operands_with_layout(graph, node);
    let results = graph[node].results().collect_vec();
    engine::once(graph, legality, node, RULE, |patch, node| between_transposes(patch, node, order));

    let before = operands.iter().filter_map(|&(_, x)| graph.only_used_by(x, Op::Transpose));
    for transpose in before.unique().collect_vec() {
        engine::once(graph, legality, transpose, RULE, around_reshape);
    }
    for user in results.iter().flat_map(|&result| graph.consumers(result)).collect_vec() {
        if let Some(transpose) = transpose_after_reshape(graph, user) {
            engine::once(graph, legality, transpose, RULE, around_reshape);
        } else if !graph[user].is_removed() {
            engine::once(graph, legality, user, RULE, merge_transposes);
        }
    }
}

fn merge_transposes(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let order = permutation(patch, node).or_no_match()?;
    let merged = transpose(patch, x, &order);
    patch.finish(merged)
}

/// Has a node work on operands whose axes are in `order`, and transposes its results back.
fn between_transposes(patch: &mut Patch<'_>, id: NodeId, order: &[i64]) -> Rewrite {
    let rank = order.len() as i64;
    let back = inverse(order);
    let moved = |axis: i64| back[axis.rem_euclid(rank) as usize];
    let mut inputs = Vec::new();
    for (index, operand) in operands_with_layout(patch, id) {
        let aligned = with_rank(patch, operand, rank)?;
        inputs.push((index, transpose(patch, aligned, order)));
    }

    let old_list = patch.constant_ints(id, 1).ok().flatten().unwrap_or_default();
    let mut attributes = Vec::new();
    match patch[id].kind() {
        Op::ArgMax | Op::ArgMin | Op::Concat | Op::Gather | Op::Split => {
            attributes = attrs![axis = moved(patch[id].int("axis").unwrap_or(0))];
        }
        Op::Expand => {
            let shape = compose(&result_sizes(patch, id)?, order);
            inputs.push((1, list_argument(patch, id, shape)?));
        }
        Op::Pad | Op::Tile => {
            let each_side = old_list.chunks(order.len()).flat_map(|side| compose(side, order));
            inputs.push((1, list_argument(patch, id, each_side.collect())?));
        }
        Op::Slice => {
            let (_, cuts) = cuts(patch, id).or_no_match()?;
            let axes = cuts.iter().map(|cut| moved(cut.axis)).collect();
            inputs.push((3, list_argument(patch, id, axes)?));
        }
        op if op.is_reduction() => {
            let axes = old_list.into_iter().map(moved).collect();
            inputs.push((1, list_argument(patch, id, axes)?));
        }
        _ => {}
    }

    let mut restored = Vec::new();
    for result in patch.emit_like_all(id, &inputs, attributes) {
        let aligned = with_rank(patch, result, rank).ok();
        restored.push(aligned.map(|y| op!(patch, Transpose(y; perm = back.clone()))));
    }
    patch.finish_all(&restored)
}

/// A constant in the type of the node's second input. That is the list which it replaces, or the
/// starts of a Slice, whose axes must have the same type.
fn list_argument(patch: &mut Patch<'_>, node: NodeId, list: Vec<i64>) -> Rewrite<ValueId> {
    let dtype = patch.dtype(patch[node].input(1).or_no_match()?)?;
    let list = Tensor::from_i64s(dtype, &[list.len()], list).or_no_match()?;
    Ok(patch.add_constant(list))
}
