//! Sums that must stay infinite. LiteRT's ADD clamps its result to the finite numbers, so a later
//! test for minus infinity, which is how a softmax finds fully masked rows, would never hold.

use graphlathe_ir::{Graph, NodeId, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::emit::{is_f32, leading_to};
use crate::rewrite::{self, Matching, Patch, Rewrite};
use crate::{Context, families, op};

const RULE: &str = "keep-infinities";
/// Larger constants are not searched for an infinity.
const MAX_MASK: usize = 1 << 20;

pub fn carries(kind: &str) -> bool {
    kind == "Add" || families::selects(kind)
}

pub fn keep(graph: &mut Graph, context: &mut Context<'_>) {
    let tested = graph.nodes(Graph::MAIN).filter_map(|node| tested(graph, node)).collect();
    let sums = leading_to(graph, tested, carries).into_iter().chain(masking_outputs(graph));
    for node in sums.unique().filter(|&node| graph[node].kind() == "Add").collect_vec() {
        let done = rewrite::once(graph, &context.target, node, RULE, unclamped);
        context.count(RULE, done.into());
    }
}

/// The value that a node compares with minus infinity.
pub fn tested(graph: &Graph, node: NodeId) -> Option<ValueId> {
    let mut pairs = graph.commuted(node).filter(|_| graph[node].kind() == "Equal");
    let (x, _) = pairs.find(|&(_, other)| graph.item(other) == Some(f64::NEG_INFINITY))?;
    is_f32(graph, x).then_some(x)
}

/// The nodes that carry the minus infinity of a constant to an output.
fn masking_outputs(graph: &Graph) -> FxHashSet<NodeId> {
    let outputs = graph.outputs().iter().map(|port| port.value()).collect();
    let leading: FxHashSet<_> = leading_to(graph, outputs, carries).into_iter().collect();
    let is_mask = |value: ValueId| {
        let elements =
            graph.constant(value).filter(|x| x.len() <= MAX_MASK).and_then(|x| x.to_vec());
        elements.is_some_and(|all| all.contains(&f32::NEG_INFINITY))
    };
    let mut masked = FxHashSet::default();
    for node in graph.nodes(Graph::MAIN).filter(|node| leading.contains(node)) {
        let is_masked =
            |x: ValueId| graph.producer(x).map_or_else(|| is_mask(x), |x| masked.contains(&x));
        if graph[node].operands().any(is_masked) {
            masked.insert(node);
        }
    }
    masked
}

fn unclamped(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    let is_infinite = op!(patch, Equal(op!(patch, Min(a, b)), f64::NEG_INFINITY));
    let sum = op!(patch, Where(is_infinite, f64::NEG_INFINITY, op!(patch, Add(a, b))));
    patch.finish(sum)
}
