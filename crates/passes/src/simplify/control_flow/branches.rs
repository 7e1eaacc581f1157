//! If nodes with a known condition, or with results that nothing uses.

use graphlathe_ir::{BlockId, Graph, NodeId, Port};
use graphlathe_rewrite::{Context, Matching, forward};
use itertools::Itertools;

pub const CONSTANT_IF: &str = "constant-if";
pub const UNUSED_RESULT: &str = "unused-branch-result";

pub fn simplify(graph: &mut Graph, node: NodeId, context: &mut Context<'_>) {
    if let Some(branch) = graph.taken_branch(node)
        && can_inline(graph, node, branch)
        && context.permit(CONSTANT_IF, || graph.describe(node))
    {
        inline(graph, node, branch, CONSTANT_IF);
    } else {
        drop_unused_results(graph, node, context);
    }
}

/// An If can turn a branch's tensor into an optional, and must then stay.
pub fn can_inline(graph: &Graph, node: NodeId, branch: BlockId) -> bool {
    let mut results = graph[node].results().zip(graph[branch].outputs());
    results.all(|(old, new)| !graph[old].ty.kind_differs(&graph[new.value()].ty))
}

/// Replaces an If by the nodes of one branch. `rule` goes into their origins.
pub fn inline(graph: &mut Graph, node: NodeId, branch: BlockId, rule: &str) {
    let results = graph[branch].outputs().iter().map(Port::value).collect_vec();
    graph.retain_outputs(branch, |_, _| false);
    graph.hoist(branch);
    forward(graph, node, &results, rule);
}

fn drop_unused_results(graph: &mut Graph, node: NodeId, context: &mut Context<'_>) {
    let used =
        (0..graph[node].outputs().len()).map(|index| graph.uses_result(node, index)).collect_vec();
    // If none is used, the whole node is dead code.
    if used.iter().all_equal() || !context.permit(UNUSED_RESULT, || graph.describe(node)) {
        return;
    }
    for branch in graph[node].blocks().collect_vec() {
        graph.retain_outputs(branch, |index, _| used.get(index) == Some(&true));
    }
    graph.retain_results(node, |index| used[index]);
}
