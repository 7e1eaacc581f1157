//! The order in which nodes are run, and the places at which that can be interrupted.

use std::ops::Range;

use graphlathe_ir::{Graph, NodeId, ValueId};
use itertools::Itertools;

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
    /// An output that is a mere function of one value, such as a probe, follows that value at once.
    pub fn whole(graph: &Graph) -> Schedule {
        let source = |value: &ValueId| {
            let is_private = graph[*value].uses().len() == 1;
            graph
                .dependencies(graph.producer(*value).filter(|_| is_private)?)
                .into_iter()
                .exactly_one()
                .ok()
        };
        let anchor = |output: ValueId| std::iter::successors(Some(output), source).last();
        let outputs = graph.outputs().iter().map(|port| port.value());
        let tails = outputs.clone().into_group_map_by(|&output| anchor(output));
        let with_tails = |value: ValueId| {
            std::iter::once(value).chain(tails.get(&Some(value)).into_iter().flatten().copied())
        };
        let mut varies = vec![false; graph.value_capacity()];
        graph.inputs().iter().for_each(|port| varies[port.value().index()] = true);
        let mut goals =
            graph.inputs().iter().flat_map(|port| with_tails(port.value())).collect_vec();
        for node in graph.nodes(Graph::MAIN) {
            if graph.dependencies(node).iter().any(|value| varies[value.index()]) {
                graph[node].results().for_each(|value| varies[value.index()] = true);
                goals.extend(graph[node].results().flat_map(with_tails));
            }
        }
        Schedule::new(graph, goals.into_iter().chain(outputs))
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
