//! Sums that must stay infinite. LiteRT's ADD clamps its result to the finite numbers, so a later
//! test for minus infinity, which is how a softmax finds fully masked rows, would never hold.

use graphlathe_ir::{Graph, NodeId, ValueId};

use super::emit::{is_f32, leading_to, sizes};
use crate::rewrite::{self, Matching, Patch, Rewrite};
use crate::{Context, families, op};

const RULE: &str = "keep-infinities";

pub fn keep(graph: &mut Graph, context: &mut Context<'_>) {
    let tested = graph.nodes(Graph::MAIN).filter_map(|node| tested(graph, node)).collect();
    for node in leading_to(graph, tested, |kind| kind == "Add" || families::selects(kind)) {
        if graph[node].kind() == "Add" {
            let done = rewrite::once(graph, &context.target, node, RULE, unclamped);
            context.count(RULE, done.into());
        }
    }
}

/// The value that a node compares with an infinity.
fn tested(graph: &Graph, node: NodeId) -> Option<ValueId> {
    let mut pairs = graph.commuted(node).filter(|_| graph[node].kind() == "Equal");
    let (x, _) = pairs.find(|&(_, other)| graph.item(other).is_some_and(f64::is_infinite))?;
    is_f32(graph, x).then_some(x)
}

/// ADD_N does not clamp, and does not broadcast.
fn unclamped(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let to = sizes(patch, patch.result(node)?)?;
    let [a, b] = patch.operands(node)?.map(|x| op!(patch, Expand(x, to.clone())));
    let sum = circle!(patch, ADD_N(a, b));
    patch.finish(sum)
}
