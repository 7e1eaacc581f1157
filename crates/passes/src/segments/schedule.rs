//! The order in which nodes are run, and the places at which that can be interrupted.

use std::ops::Range;

use graphlathe_ir::{Graph, NodeId, ValueId};

/// The nodes of the main block that some values need.
pub struct Schedule {
    order: Vec<NodeId>,
    /// For each position, whether all that is alive before it can be fed to a later piece.
    may_cut: Vec<bool>,
    /// For each value, one more than the position of its last reader.
    needed_until: Vec<usize>,
}

impl Schedule {
    /// Computes `goals` one after the other, and nothing sooner than it is needed.
    pub fn new(graph: &Graph, goals: impl IntoIterator<Item = ValueId>) -> Schedule {
        let order = graph.needed_for(goals, |_| false);
        let mut needed_until = vec![0; graph.value_capacity()];
        for (position, &node) in order.iter().enumerate() {
            graph
                .dependencies(node)
                .iter()
                .for_each(|value| needed_until[value.index()] = position + 1);
        }
        let (mut may_cut, mut blocked_until) = (Vec::new(), 0);
        for (position, &node) in order.iter().enumerate() {
            may_cut.push(position >= blocked_until);
            let unfeedable =
                graph[node].results().filter(|&value| graph[value].ty.dtype().is_none());
            blocked_until =
                unfeedable.map(|value| needed_until[value.index()]).fold(blocked_until, usize::max);
        }
        Schedule { order, may_cut, needed_until }
    }

    /// Computes all results in the graph's own order, but those of constants only when they are needed.
    pub fn whole(graph: &Graph) -> Schedule {
        let mut varies = vec![false; graph.value_capacity()];
        graph.inputs().iter().for_each(|port| varies[port.value().index()] = true);
        let mut goals = Vec::new();
        for node in graph.nodes(Graph::MAIN) {
            if graph.dependencies(node).iter().any(|value| varies[value.index()]) {
                graph[node].results().for_each(|value| varies[value.index()] = true);
                goals.extend(graph[node].results());
            }
        }
        Schedule::new(
            graph,
            goals.into_iter().chain(graph.outputs().iter().map(|port| port.value())),
        )
    }

    /// The nodes, in the order in which they run.
    pub fn nodes(&self) -> &[NodeId] {
        &self.order
    }

    /// Whether a node at `position` or later reads `value`.
    pub fn is_needed_from(&self, value: ValueId, position: usize) -> bool {
        self.needed_until[value.index()] > position
    }

    /// The positions from `start` to the first cut at which the nodes' costs have added up to 1.
    pub fn segment(&self, start: usize, mut cost: impl FnMut(NodeId) -> f64) -> Range<usize> {
        let mut total = 0.0;
        let is_end = |&end: &usize| {
            total += cost(self.order[end - 1]);
            total >= 1.0 && self.may_cut[end]
        };
        start..(start + 1..self.order.len()).find(is_end).unwrap_or(self.order.len())
    }

    /// The cut inside `range` that is nearest to its middle.
    pub(super) fn middle(&self, range: &Range<usize>) -> Option<usize> {
        let cuts = (range.start + 1..range.end).filter(|&position| self.may_cut[position]);
        cuts.min_by_key(|position| position.abs_diff(range.start.midpoint(range.end)))
    }
}
