//! The units of a node with subgraphs: one for each value that it passes in or out.

use graphlathe_ir::dialect::Schema;
use graphlathe_ir::{DType, Graph, Node, NodeId, Op, Use, ValueId};
use itertools::Itertools;

use super::nodes::accepts;
use super::unit::{Read, Role, Slot, Unit, Write, is_f32};

/// Uses and values that must all have the same element type.
struct Channel {
    role: Role,
    uses: Vec<Use>,
    values: Vec<ValueId>,
}

/// Where the operands and results of an If, Loop or Scan lie.
struct Layout {
    /// How many inputs of the node and of its body come before the data: conditions and counts.
    control_inputs: usize,
    /// Likewise, among the outputs of the body.
    control_outputs: usize,
    /// How many values are carried from one iteration to the next. They come first among the data.
    states: usize,
}

pub(super) fn units(graph: &Graph, node: NodeId, schema: Option<&Schema>, low: DType) -> Vec<Unit> {
    let channels = match Layout::of(&graph[node]) {
        Some(layout) => layout.channels(graph, node),
        None => vec![opaque_channel(graph, node)],
    };
    channels.into_iter().map(|channel| channel.into_unit(graph, node, schema, low)).collect()
}

impl Layout {
    fn of(node: &Node) -> Option<Layout> {
        let inputs = node.inputs().len();
        match node.kind() {
            Op::If => Some(Layout { control_inputs: 1, control_outputs: 0, states: 0 }),
            Op::Loop => {
                let states = inputs.saturating_sub(2);
                Some(Layout { control_inputs: 2, control_outputs: 1, states })
            }
            Op::Scan => {
                let scanned = node.int("num_scan_inputs").unwrap_or(0) as usize;
                let states = inputs.saturating_sub(scanned);
                Some(Layout { control_inputs: 0, control_outputs: 0, states })
            }
            _ => None,
        }
    }

    /// The states, then the other inputs, then the other outputs.
    fn channels(&self, graph: &Graph, id: NodeId) -> Vec<Channel> {
        let node = &graph[id];
        // The branches of an If agree in their ports, so the first stands for both.
        let Some(body) = node.blocks().next() else { return Vec::new() };
        let parameter = |input: usize| graph[body].inputs().get(input).map(|port| port.value());
        let yields = |result: usize| {
            node.blocks().map(move |block| Use::by_block(block, self.control_outputs + result))
        };

        let mut channels = Vec::new();
        for state in 0..self.states {
            let input = self.control_inputs + state;
            channels.push(Channel {
                role: Role::State,
                uses: yields(state).chain([Use::by_node(id, input)]).collect(),
                values: parameter(input).into_iter().chain(node.output(state)).collect(),
            });
        }
        for input in self.control_inputs + self.states..node.inputs().len() {
            channels.push(Channel {
                role: Role::Passage,
                uses: vec![Use::by_node(id, input)],
                values: parameter(input).into_iter().collect(),
            });
        }
        let results = graph[body].outputs().len().saturating_sub(self.control_outputs);
        for result in self.states..results {
            channels.push(Channel {
                role: Role::Passage,
                uses: yields(result).collect(),
                values: node.output(result).into_iter().collect(),
            });
        }
        channels
    }
}

/// All that a node passes, for an operator whose layout is not known. It stays fp32.
fn opaque_channel(graph: &Graph, id: NodeId) -> Channel {
    let node = &graph[id];
    let mut uses = (0..node.inputs().len()).map(|index| Use::by_node(id, index)).collect_vec();
    let mut values = Vec::new();
    for block in node.blocks() {
        uses.extend((0..graph[block].outputs().len()).map(|index| Use::by_block(block, index)));
        values.extend(graph[block].inputs().iter().map(|port| port.value()));
    }
    values.extend(node.results());
    Channel { role: Role::Fp32Only, uses, values }
}

impl Channel {
    fn into_unit(self, graph: &Graph, node: NodeId, schema: Option<&Schema>, low: DType) -> Unit {
        let mut unit =
            Unit { node, reads: Default::default(), writes: Default::default(), role: self.role };
        for &used in &self.uses {
            if let Some(value) = graph.used(used)
                && is_f32(graph, value)
            {
                unit.reads.push(Read { used, value, slot: Slot::Follows });
            }
        }
        for &value in &self.values {
            if is_f32(graph, value) {
                unit.writes.push(Write { value, slot: Slot::Follows });
            }
        }
        let is_all_f32 =
            unit.reads.len() == self.uses.len() && unit.writes.len() == self.values.len();
        let formal = schema.and_then(|schema| schema.output(0));
        let has_low_form =
            is_all_f32 && unit.results().all(|value| accepts(graph, formal, value, low));
        if !has_low_form {
            unit.role = Role::Fp32Only;
        }
        unit
    }
}
