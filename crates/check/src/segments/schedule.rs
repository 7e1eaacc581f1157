//! The order in which nodes are run, and the places at which that can be interrupted.

use std::ops::Range;

use graphlathe_ir::{Graph, NodeId, Op, Source, ValueId, ValueTable};
use itertools::Itertools;

/// What turns a stored weight into the one that a layer reads.
const WIDENING: [Op; 6] =
    [Op::Cast, Op::DequantizeLinear, Op::Identity, Op::Mul, Op::Reshape, Op::Transpose];

/// The nodes of the main block that some values need.
pub struct Schedule {
    order: Vec<NodeId>,
    /// For each position, whether a piece can start there: all values that are live across it are
    /// tensors, which can be fed.
    may_cut: Vec<bool>,
    /// For each value, one more than the position of its last reader.
    needed_until: ValueTable<usize>,
}

impl Schedule {
    /// Computes `goals` one after the other, and nothing sooner than it is needed.
    pub fn new(graph: &Graph, goals: impl IntoIterator<Item = ValueId>) -> Schedule {
        let order = graph.needed_for(goals, |_| false);
        let mut needed_until = ValueTable::filled(0);
        for (position, &node) in order.iter().enumerate() {
            for value in graph.dependencies(node) {
                needed_until[value] = position + 1;
            }
        }
        let mut may_cut = Vec::with_capacity(order.len());
        let mut blocked_until = 0;
        let mut is_widened = ValueTable::filled(false);
        for (position, &node) in order.iter().enumerate() {
            may_cut.push(position >= blocked_until);
            // A widened weight stays with its reader, or it would be held once for each batch.
            let is_weight = |x: ValueId| graph[x].source() == Source::Constant || is_widened[x];
            if WIDENING.contains(&graph[node].op.id()) && graph[node].operands().all(is_weight) {
                blocked_until = blocked_until.max(position + 2);
                graph[node].results().for_each(|value| is_widened[value] = true);
            }
            for value in graph[node].results() {
                if graph[value].ty.dtype().is_none() {
                    blocked_until = blocked_until.max(needed_until[value]);
                }
            }
        }
        Schedule { order, may_cut, needed_until }
    }

    /// Computes all results in the graph's own order, with two exceptions that save memory. What
    /// depends only on constants waits until it is needed. An output that is computed from a single
    /// value, as a probe is, comes right after that value.
    pub fn whole(graph: &Graph) -> Schedule {
        let outputs = graph.outputs().iter().map(|port| port.value());
        let outputs_after =
            outputs.clone().into_group_map_by(|&output| start_of_chain(graph, output));

        let mut goals = Vec::new();
        let mut add_goal = |value: ValueId| {
            goals.push(value);
            if let Some(outputs) = outputs_after.get(&value) {
                goals.extend_from_slice(outputs);
            }
        };
        let mut depends_on_inputs = ValueTable::filled(false);
        for port in graph.inputs() {
            depends_on_inputs[port.value()] = true;
            add_goal(port.value());
        }
        for node in graph.nodes(Graph::MAIN) {
            if graph.dependencies(node).iter().any(|&value| depends_on_inputs[value]) {
                for value in graph[node].results() {
                    depends_on_inputs[value] = true;
                    add_goal(value);
                }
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
        self.needed_until[value] > position
    }

    /// Whether a piece can start at `position`.
    pub(crate) fn may_cut(&self, position: usize) -> bool {
        self.may_cut[position]
    }

    /// The last position up to `position` at which one can.
    pub(crate) fn last_cut(&self, position: usize) -> usize {
        (0..=position).rfind(|&position| self.may_cut[position]).unwrap_or(0)
    }

    /// The positions from `start` to the first cut at which the nodes' costs have added up to 1.
    /// `None` if no node is left.
    pub(super) fn segment(
        &self,
        start: usize,
        cost: impl Fn(NodeId) -> f64,
    ) -> Option<Range<usize>> {
        if start >= self.order.len() {
            return None;
        }
        let mut total = 0.0;
        for end in start + 1..self.order.len() {
            total += cost(self.order[end - 1]);
            if total >= 1.0 && self.may_cut[end] {
                return Some(start..end);
            }
        }
        Some(start..self.order.len())
    }

    /// The cut inside `range` that is nearest to its middle.
    pub(super) fn middle(&self, range: &Range<usize>) -> Option<usize> {
        let cuts = (range.start + 1..range.end).filter(|&position| self.may_cut[position]);
        cuts.min_by_key(|position| position.abs_diff(range.start.midpoint(range.end)))
    }
}

/// Goes back from `value` for as long as it has one use and is computed from one other value.
fn start_of_chain(graph: &Graph, mut value: ValueId) -> ValueId {
    while graph[value].uses().len() == 1
        && let Some(node) = graph.producer(value)
        && let [operand] = graph.dependencies(node)[..]
    {
        value = operand;
    }
    value
}
