//! Transposes and reshapes among elementwise operators, Concat and Pad, arranged by equality
//! saturation. A transpose or a reshape is called a move here.
//!
//! Whether a transpose should go up or down depends on what it will meet, and some must first be
//! doubled before they cancel, so no order of one-way rules finds the best place. A region is a
//! small tree: a value that is shared is a leaf, which makes the cost of a term that of the graph.

mod search;
mod term;

use egg::{Id, RecExpr};
use graphlathe_ir::{Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::matchers::reshapes::reshaped_operand;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};

use term::{Head, Term, tensor_operands};

pub const RULE: Rule = Rule { name: "move-transposes", roots: &[], rewrite };

/// The most nodes in a region.
const MAX_NODES: usize = 24;

fn rewrite(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let result = patch.result(root)?;
    let head = Head::of(patch, root).or_no_match()?;
    let ends_a_region = parent(patch, result).is_none();
    matches(ends_a_region && has_two_moves(patch, root))?;
    let mut region = Region::default();
    region.add_node(patch, root, head);

    let best = search::with_fewer_moves(patch, &region.expression)
        .or_decline("no arrangement has fewer transposes and reshapes")?;

    for node in region.nodes {
        patch.absorb(node);
    }
    let rearranged = term::build(patch, &best)?;
    patch.finish(rearranged)
}

/// The node that reads `value` as part of the same region.
fn parent(graph: &Graph, value: ValueId) -> Option<NodeId> {
    let user = graph.only_consumer(value)?;
    if graph[user].block() != graph[value].block() {
        return None;
    }
    let is_child = !Head::of(graph, user)?.is_unary() || graph[user].input(0) == Some(value);
    if is_child { Some(user) } else { None }
}

/// A cheap test before the search: one move alone cannot cancel.
fn has_two_moves(graph: &Graph, root: NodeId) -> bool {
    let mut pending = vec![root];
    let mut moves = 0;
    for _ in 0..MAX_NODES {
        let Some(node) = pending.pop() else { break };
        if graph[node].kind() == Op::Transpose || reshaped_operand(graph, node).is_some() {
            moves += 1;
        }
        for operand in graph[node].operands() {
            if parent(graph, operand) == Some(node)
                && let Some(child) = graph.producer(operand)
                && Head::of(graph, child).is_some()
            {
                pending.push(child);
            }
        }
    }
    moves >= 2
}

/// A tree of nodes, and the expression that they compute.
#[derive(Default)]
struct Region {
    nodes: Vec<NodeId>,
    expression: RecExpr<Term>,
}

impl Region {
    fn add_node(&mut self, graph: &Graph, node: NodeId, head: Head) -> Id {
        self.nodes.push(node);
        let count = if head.is_unary() { 1 } else { usize::MAX };
        let operands = tensor_operands(graph, node).take(count);
        let children = operands.map(|(_, operand)| self.add_operand(graph, operand)).collect();
        self.expression.add(Term { head, children })
    }

    fn add_operand(&mut self, graph: &Graph, value: ValueId) -> Id {
        if self.nodes.len() < MAX_NODES
            && let Some(node) = graph.producer(value)
            && parent(graph, value).is_some()
            && let Some(head) = Head::of(graph, node)
        {
            return self.add_node(graph, node, head);
        }
        self.expression.add(Term { head: Head::Leaf(value), children: Default::default() })
    }
}
