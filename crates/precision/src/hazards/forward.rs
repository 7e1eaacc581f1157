//! Follows a value that the low type may not hold, as far as the hazard lasts.

use graphlathe_ir::{DType, Graph, Op, ValueId, ValueTable};

use super::sources::biases_scores;
use crate::flow::{Flow, Unit, UnitId};
use crate::masks::ATTENTION_MASK;
use crate::ranges::Ranges;
use crate::reason::Reason;
use crate::work::is_heavy;

/// How many nodes may lie between positions and a Softmax, for them to count as a bias of its scores.
const STEPS_FROM_POSITIONS: usize = 4;

pub(super) struct Forward<'a> {
    graph: &'a Graph,
    flow: &'a Flow,
    ranges: &'a Ranges,
    /// Whether a value is computed from weights and shapes alone.
    from_weights: ValueTable<bool>,
}

/// A unit that the hazard has reached.
struct Visit {
    unit: UnitId,
    is_source: bool,
}

impl<'a> Forward<'a> {
    pub fn new(graph: &'a Graph, flow: &'a Flow, ranges: &'a Ranges) -> Forward<'a> {
        Forward { graph, flow, ranges, from_weights: from_weights(graph) }
    }

    /// The sources of a hazard, and the units that compute from them until it ends. A unit may be
    /// listed more than once.
    pub fn spread(&self, hazard: Reason, is_source: impl Fn(&Unit) -> bool) -> Vec<UnitId> {
        let Forward { graph, flow, .. } = *self;
        let sources = flow.units().filter(|(_, unit)| is_source(unit));
        let mut pending: Vec<_> =
            sources.map(|(unit, _)| Visit { unit, is_source: true }).collect();
        let mut carriers = ValueTable::default();
        let mut reached = Vec::new();
        while let Some(visit) = pending.pop() {
            let unit = &flow[visit.unit];
            if self.is_exempt(hazard, unit, &carriers) {
                continue;
            }
            reached.push(visit.unit);
            if !self.passes_on(hazard, &visit, &carriers) {
                continue;
            }
            for value in unit.results() {
                if carriers.insert(value) {
                    let readers = flow.readers(graph, value);
                    pending.extend(readers.map(|unit| Visit { unit, is_source: false }));
                }
            }
        }
        reached
    }

    /// A matrix product is worth converting in spite of a hazard, unless that is a mask, or reaches
    /// an Attention as the bias of its scores.
    fn is_exempt(&self, hazard: Reason, unit: &Unit, carriers: &ValueTable<bool>) -> bool {
        let graph = self.graph;
        let is_bias = unit.op(graph) == Op::Attention
            && graph[unit.node].input(ATTENTION_MASK).is_some_and(|bias| carriers[bias]);
        is_heavy(graph, unit.node) && hazard != Reason::Mask && !is_bias
    }

    /// Whether the results of a unit carry the hazard too.
    fn passes_on(&self, hazard: Reason, visit: &Visit, carriers: &ValueTable<bool>) -> bool {
        let graph = self.graph;
        let unit = &self.flow[visit.unit];
        // The nodes that `masks` has added replace the huge number by one that fits.
        if hazard == Reason::Mask && unit.results().all(|value| self.ranges.is_new(value)) {
            return false;
        }
        if visit.is_source {
            return true;
        }
        let op = unit.op(graph);
        if is_heavy(graph, unit.node) || op.is_bounded() || op.normalises() {
            return false;
        }
        let is_bias = |value| biases_scores(graph, value, STEPS_FROM_POSITIONS);
        match hazard {
            // A mask stays huge whatever is added to it, until an exponential makes it zero.
            Reason::Mask => op != Op::Exp,
            // A Softmax sees differences, so a large bias costs the scores their precision.
            Reason::Positions if unit.results().any(is_bias) => true,
            // The other hazards end where they meet ordinary data.
            _ => unit.operands().all(|value| carriers[value] || self.from_weights[value]),
        }
    }
}

/// For each value, whether it is computed from weights and shapes alone.
fn from_weights(graph: &Graph) -> ValueTable<bool> {
    let mut from_weights: ValueTable<bool> =
        graph.values().map(|value| (value, graph[value].weight.is_some())).collect();
    for id in graph.walk() {
        let node = &graph[id];
        // Integer operands are taken for shapes and axes, except where they become float data.
        let is_float_data = |value: ValueId| {
            !from_weights[value] && graph[value].ty.leaf_dtype().is_none_or(DType::is_float)
        };
        let reads_data = match node.kind() {
            Op::Cast => node.operands().any(|value| !from_weights[value]),
            Op::Gather => true,
            _ => node.blocks().next().is_some() || node.operands().any(is_float_data),
        };
        for value in node.results() {
            from_weights[value] = !reads_data;
        }
    }
    from_weights
}
