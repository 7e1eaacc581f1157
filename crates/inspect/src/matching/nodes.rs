//! What matching needs to know of single nodes.

use graphlathe_ir::{AttrValue, Graph, Node, NodeId, Op, Tensor, ValueId};

/// How many copies in a row are followed. A graph that has not been verified may hold a cycle.
const MOST_COPIES: usize = 63;

/// Whether a node only passes its operand on, perhaps as another float type.
pub(crate) fn is_copy(graph: &Graph, node: NodeId) -> bool {
    let node = &graph[node];
    let is_float = |value: ValueId| graph[value].ty.dtype().is_some_and(|dtype| dtype.is_float());
    match node.op.id() {
        Op::Cast | Op::CastLike => node.operands().chain(node.results()).all(is_float),
        op => op == Op::Identity,
    }
}

/// The value that `value` is a copy or a cast of, or else itself.
pub(crate) fn through_copies(graph: &Graph, mut value: ValueId) -> ValueId {
    for _ in 0..MOST_COPIES {
        if let Some(node) = graph.producer(value)
            && is_copy(graph, node)
            && let Some(source) = graph[node].input(0)
        {
            value = source;
        } else {
            break;
        }
    }
    value
}

/// The constant that `value` is, or is a copy or a cast of.
pub(super) fn constant(graph: &Graph, value: ValueId) -> Option<Tensor> {
    graph.constant(through_copies(graph, value))
}

/// Whether two nodes have one operator and, subgraphs aside, the same attributes.
pub(crate) fn same_operator(a: &Node, b: &Node) -> bool {
    let mut names = a.attributes().iter().chain(b.attributes()).map(|attribute| &attribute.name);
    let is_body = |value: Option<&AttrValue>| value.is_some_and(|value| !value.blocks().is_empty());
    (a.op.domain(), a.op.name()) == (b.op.domain(), b.op.name())
        && names.all(|name| a.attribute(name) == b.attribute(name) || is_body(a.attribute(name)))
}
