//! What the matchers of all fusions share: backtracking, and arithmetic with a number.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::Matching;

/// The nodes that matchers have recognised. The rule absorbs them once its checks have passed.
pub type Nodes = Vec<NodeId>;

/// Runs a matcher. If it fails, the nodes that it added to `inner` are removed again.
pub fn attempt<T>(inner: &mut Nodes, matcher: impl FnOnce(&mut Nodes) -> Option<T>) -> Option<T> {
    let length_before = inner.len();
    let found = matcher(inner);
    if found.is_none() {
        inner.truncate(length_before);
    }
    found
}

/// The number in a one-element constant, unless broadcasting it would raise the rank of `beside`.
pub fn plain_number(graph: &Graph, value: ValueId, beside: ValueId) -> Option<f64> {
    let number = graph.item(value)?;
    let raises_rank = graph[value].ty.rank().unwrap_or(0) > graph[beside].ty.rank().unwrap_or(0);
    if raises_rank { None } else { Some(number) }
}

/// The operands of a binary node, one of which is a [`plain_number`].
#[derive(Clone, Copy)]
pub struct WithNumber {
    pub x: ValueId,
    pub number: f64,
}

/// Reads a commutative node that has a number on either side.
pub fn with_number(graph: &Graph, node: NodeId) -> Option<WithNumber> {
    graph
        .commuted(node)
        .find_map(|(x, other)| Some(WithNumber { x, number: plain_number(graph, other, x)? }))
}

/// Reads a Mul or a Div as `x * number`.
pub fn times_number(graph: &Graph, node: NodeId) -> Option<WithNumber> {
    match graph[node].kind() {
        Op::Mul => with_number(graph, node),
        Op::Div => {
            let [x, divisor] = graph.operands(node).ok()?;
            Some(WithNumber { x, number: plain_number(graph, divisor, x)?.recip() })
        }
        _ => None,
    }
}
