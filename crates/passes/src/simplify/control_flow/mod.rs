//! If, Loop and Scan nodes that do less than they seem to.

mod branches;
mod loops;

use graphlathe_ir::{Graph, Model, NodeId, Op};
use graphlathe_rewrite::{Context, Error};

use crate::sanitize::dead_code::remove_dead;
use loops::Loop;

/// The rewrites of this pass that can be skipped.
pub const REWRITES: &[&str] =
    &[branches::CONSTANT_IF, branches::UNUSED_RESULT, loops::INVARIANT_STATE, loops::UNUSED_STATE];

/// It is essential, and so is not among [`REWRITES`].
const FAILING_SUBGRAPH: &str = "failing-subgraph";

/// The pass `resolve-control-flow`.
pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    let before = context.changes();
    for node in graph.walk() {
        if graph[node].is_removed() || drop_failing_block(graph, node, context) {
            continue;
        }
        if graph[node].kind() == Op::If {
            branches::simplify(graph, node, context);
        } else if let Some(found) = Loop::of(graph, node) {
            found.simplify(graph, context);
        }
    }
    if context.changes() > before {
        remove_dead(graph);
    }
    Ok(())
}

/// Removes each subgraph that can only fail, since no run that succeeds enters it. A runtime would
/// refuse the whole model for it, once the shapes around it are written down.
pub(crate) fn drop_failing_blocks(graph: &mut Graph, context: &mut Context<'_>) {
    for node in graph.walk() {
        drop_failing_block(graph, node, context);
    }
}

/// Says whether `node` was replaced.
fn drop_failing_block(graph: &mut Graph, node: NodeId, context: &mut Context<'_>) -> bool {
    if !graph[node].blocks().any(|block| graph[block].always_fails) {
        return false;
    }
    let is_replaced = if let Some(branch) = graph.taken_branch(node)
        && branches::can_inline(graph, node, branch)
    {
        branches::inline(graph, node, branch, FAILING_SUBGRAPH);
        true
    } else if let Some(found) = Loop::of(graph, node) {
        found.replace_by_initial_state(graph, FAILING_SUBGRAPH)
    } else {
        false
    };
    context.count(FAILING_SUBGRAPH, usize::from(is_replaced));
    is_replaced
}
