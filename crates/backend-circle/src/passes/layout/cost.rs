//! What the transposes around a region cost, in each order of axes that it could have.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::Matching;
use graphlathe_rewrite::bounds::is_weight;
use graphlathe_rewrite::matchers::reshapes::reshaped_from;
use graphlathe_rewrite::matchers::transposes::{compose, permutation, transposed};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::regions::operands_with_layout;
use crate::passes::axes::{element_count, inverse, with_leading_ones};
use crate::passes::matchers::sizes;
use crate::passes::regroup::transposes_cancel;

/// How many orders are tried for one region, which keeps the pass linear.
const MAX_ORDERS: usize = 4;
/// What starting a transpose costs, in elements moved.
const TRANSPOSE_OVERHEAD: i64 = 64;
/// What a transpose costs that moves only axes of size 1, and so becomes a reshape.
const RESHAPE_COST: i64 = 1;

pub struct Region<'a> {
    graph: &'a Graph,
    members: FxHashSet<NodeId>,
    /// What it reads from outside, but for weights, which are transposed once and for all.
    inputs: Vec<ValueId>,
    results: Vec<ValueId>,
}

impl<'a> Region<'a> {
    pub fn new(graph: &'a Graph, nodes: &[NodeId]) -> Region<'a> {
        let members: FxHashSet<_> = nodes.iter().copied().collect();
        let is_input = |&value: &ValueId| {
            !is_weight(graph, value) && graph.producer(value).is_none_or(|x| !members.contains(&x))
        };
        let operands = nodes.iter().flat_map(|&node| operands_with_layout(graph, node));
        let inputs = operands.map(|(_, value)| value).filter(is_input).unique().collect();
        let results = nodes.iter().flat_map(|&node| graph[node].results()).collect();
        Region { graph, members, inputs, results }
    }

    /// The cheapest of the orders that the transposes around the region have, if it is cheaper than
    /// the present one.
    pub fn cheaper_order(&self) -> Option<Vec<i64>> {
        let graph = self.graph;
        let rank = graph.rank(*self.results.first()?).ok()?;
        let before = self.inputs.iter().filter_map(|&x| transposed(graph, x));
        let before = before.map(|(_, order)| inverse(&order));
        let users = self.results.iter().flat_map(|&result| graph.consumers(result));
        let after = users.filter_map(|user| permutation(graph, user));
        let others = before.chain(after).filter(|order| order.len() as i64 == rank);
        // The first of equally cheap orders wins, and so nothing changes without a gain.
        let present = (0..rank).collect();
        let orders = std::iter::once(present).chain(others.unique().take(MAX_ORDERS));
        let best = orders.min_by_key(|order| self.cost(order))?;
        if best.is_sorted() { None } else { Some(best) }
    }

    /// What the transposes around the region cost if it has its axes in `order`.
    fn cost(&self, order: &[i64]) -> i64 {
        let inputs = self.inputs.iter().map(|&input| self.input_cost(input, order));
        inputs.chain(self.results.iter().map(|&result| self.result_cost(result, order))).sum()
    }

    /// The users of `value` outside the region, with `None` for an output of the model.
    fn outside_users(&self, value: ValueId) -> impl Iterator<Item = Option<NodeId>> {
        let users = self.graph[value].uses().iter().map(|used| used.node());
        users.filter(|user| user.is_none_or(|user| !self.members.contains(&user)))
    }

    fn is_used_outside(&self, value: ValueId) -> bool {
        self.outside_users(value).next().is_some()
    }

    fn input_cost(&self, input: ValueId, order: &[i64]) -> i64 {
        let graph = self.graph;
        if let Some((source, first)) = transposed(graph, input)
            && first.len() == order.len()
        {
            if graph.producer(source).is_some_and(|node| self.members.contains(&node)) {
                // The transpose leads from the region back into it, and both of its ends move.
                let moved = compose(&sizes(graph, source).unwrap_or_default(), order);
                return transpose_cost(&moved, &compose(&compose(&inverse(order), &first), order));
            }
            // The transpose stays for its other users, so the present order adds nothing.
            if order.is_sorted() && self.is_used_outside(input) {
                return 0;
            }
            return reordering_cost(graph, source, &compose(&first, order));
        }
        if let Some(far) = reshaped_from(graph, input)
            && let Some((_, first)) = transposed(graph, far)
            && cancels_across_reshape(graph, input, order, far, &inverse(&first))
        {
            return 0;
        }
        reordering_cost(graph, input, order)
    }

    /// One transpose serves all users that want the same order.
    fn result_cost(&self, result: ValueId, order: &[i64]) -> i64 {
        let graph = self.graph;
        let wanted_order = |user: Option<NodeId>| {
            let own = user.and_then(|user| permutation(graph, user));
            own.unwrap_or_else(|| (0..order.len() as i64).collect())
        };
        let moved = compose(&sizes(graph, result).unwrap_or_default(), order);
        self.outside_users(result)
            .filter(|user| user.is_none_or(|user| self.needs_transpose(result, user, order)))
            .map(wanted_order)
            .unique()
            .map(|wanted| transpose_cost(&moved, &compose(&inverse(order), &wanted)))
            .sum()
    }

    /// Whether a transpose from `result` to `user` counts toward the cost of that result.
    fn needs_transpose(&self, result: ValueId, user: NodeId, order: &[i64]) -> bool {
        let graph = self.graph;
        let Some(used) = graph[user].output(0) else { return true };
        // One that only leads back into the region is counted among the inputs.
        if graph[user].kind() == Op::Transpose && !self.is_used_outside(used) {
            return false;
        }
        let Some(next) = transpose_after_reshape(graph, user) else { return true };
        let Some(onward) = permutation(graph, next) else { return true };
        !cancels_across_reshape(graph, result, order, used, &onward)
    }
}

/// Whether the transpose that `order` needs at `value` would cancel one that lies across a reshape.
/// `far` is the value on that side, and `onward` the order that leads on from it.
fn cancels_across_reshape(
    graph: &Graph,
    value: ValueId,
    order: &[i64],
    far: ValueId,
    onward: &[i64],
) -> bool {
    let Ok(own) = sizes(graph, value) else { return false };
    let Ok(far) = sizes(graph, far) else { return false };
    own.len() == order.len()
        && !order.is_sorted()
        && transposes_cancel(&compose(&own, order), &inverse(order), &far, onward)
}

/// The Transpose that alone reads the result of `node`, if `node` is a Reshape.
pub fn transpose_after_reshape(graph: &Graph, node: NodeId) -> Option<NodeId> {
    if graph[node].kind() != Op::Reshape {
        return None;
    }
    graph.only_used_by(graph[node].output(0)?, Op::Transpose)
}

/// The cost of putting the axes of `value` in `order`, which may have more axes than it.
fn reordering_cost(graph: &Graph, value: ValueId, order: &[i64]) -> i64 {
    let own = sizes(graph, value).unwrap_or_default();
    transpose_cost(&with_leading_ones(&own, order.len()), order)
}

fn transpose_cost(shape: &[i64], order: &[i64]) -> i64 {
    let long_axes = order.iter().filter(|&&axis| shape.get(axis as usize) != Some(&1));
    if order.is_sorted() {
        0
    } else if long_axes.is_sorted() {
        RESHAPE_COST
    } else {
        element_count(shape) + TRANSPOSE_OVERHEAD
    }
}
