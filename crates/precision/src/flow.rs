//! The graph as the precision pass sees it: units that each compute in one precision.
//!
//! An ordinary node is one unit. If, Loop and Scan have a unit for each value that they pass in or
//! out, so subgraphs need no special care in the steps that follow.

use graphlathe_ir::dialect::{Formal, Schema};
use graphlathe_ir::{BlockId, DType, Graph, NodeId, Op, Use, ValueId};
use graphlathe_rewrite::Legality;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{CustomPrecision, PrecisionOptions};

/// How a unit reads or writes one f32 value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Slot {
    /// In the unit's own precision.
    Follows,
    /// In f32, whatever the unit's precision.
    Fixed,
    /// In whichever type the value has: the input of a Cast or a Shape.
    Any,
}

pub(super) struct Unit {
    pub node: NodeId,
    pub reads: SmallVec<[(Use, ValueId, Slot); 3]>,
    pub writes: SmallVec<[(ValueId, Slot); 1]>,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Node,
    /// A node that has no form in the low type.
    WideOnly,
    /// A value on its way into or out of a subgraph.
    Passage,
    /// The state of a loop.
    State,
}

pub(super) struct Flow {
    pub units: Vec<Unit>,
    writer: Vec<Option<(usize, Slot)>>,
    reader: FxHashMap<Use, (usize, Slot)>,
}

pub(super) fn is_f32(graph: &Graph, value: ValueId) -> bool {
    graph[value].ty.leaf_dtype() == Some(DType::F32)
}

/// The f32 ones among a node's inputs or outputs, with their positions.
fn floats(graph: &Graph, values: &[Option<ValueId>]) -> impl Iterator<Item = (usize, ValueId)> {
    values
        .iter()
        .enumerate()
        .filter_map(|(index, value)| Some((index, value.filter(|&value| is_f32(graph, value))?)))
}

impl Flow {
    pub fn new(graph: &Graph, legality: &Legality, options: &PrecisionOptions) -> Flow {
        let low = options.precision.dtype();
        let mut flow = Flow {
            units: Vec::new(),
            writer: vec![None; graph.value_capacity()],
            reader: FxHashMap::default(),
        };
        for node in graph.walk() {
            let schema = match graph[node].kind() {
                op if !op.is_standard() => {
                    graph[node].op.schema().filter(|_| !graph[node].op.id().is_standard())
                }
                // What the target lacks is spelled out in operators that take the same types.
                op => legality
                    .schema(op)
                    .or(graph[node].op.schema())
                    .filter(|_| !legality.lacks(op, low)),
            };
            if graph[node].blocks().next().is_some() {
                flow.control_flow(graph, node, schema, low);
            } else if let Some(given) =
                options.custom.iter().find(|given| given.is_for(&graph[node].op))
            {
                flow.custom(graph, node, given);
            } else {
                flow.node(graph, node, schema, low);
            }
        }
        flow
    }

    /// The unit that writes an f32 value; none for inputs and constants.
    pub fn writer(&self, value: ValueId) -> Option<(usize, Slot)> {
        *self.writer.get(value.index())?
    }

    /// The unit behind a use of an f32 value; none for the model's outputs.
    pub fn reader(&self, used: Use) -> Option<(usize, Slot)> {
        self.reader.get(&used).copied()
    }

    pub fn readers(&self, graph: &Graph, value: ValueId) -> impl Iterator<Item = usize> {
        graph[value]
            .uses()
            .iter()
            .filter_map(|&used| Some(self.reader(used).filter(|(_, slot)| *slot != Slot::Any)?.0))
    }

    fn push(&mut self, unit: Unit) {
        if unit.reads.is_empty() && unit.writes.is_empty() {
            return;
        }
        let index = self.units.len();
        self.reader.extend(unit.reads.iter().map(|&(used, _, slot)| (used, (index, slot))));
        unit.writes
            .iter()
            .for_each(|&(value, slot)| self.writer[value.index()] = Some((index, slot)));
        self.units.push(unit);
    }

    fn node(&mut self, graph: &Graph, id: NodeId, schema: Option<&Schema>, low: DType) {
        let node = &graph[id];
        let op = node.kind();
        let typed = node
            .operands()
            .chain(node.results())
            .all(|value| graph[value].ty.leaf_dtype().is_some());
        let mut possible = typed && schema.is_some();
        let mut slot = |formal: Option<&Formal>, value: ValueId, fixed: bool| match formal {
            Some(formal) if fixed || formal.types.only_dtype().is_some() => Slot::Fixed,
            _ => {
                possible &= formal
                    .is_some_and(|formal| formal.types.allows(&graph[value].ty.with_dtype(low)));
                Slot::Follows
            }
        };
        // An argument that the target's version holds as an attribute is checked against the newest.
        let formal = |index: usize| {
            schema.and_then(|schema| schema.input(index)).or_else(|| node.op.schema()?.input(index))
        };
        let read = |(index, value): (usize, ValueId)| match op {
            Op::Cast | Op::Shape | Op::Size => (Use::by_node(id, index), value, Slot::Any),
            _ => (
                Use::by_node(id, index),
                value,
                slot(formal(index), value, index > 0 && matches!(op, Op::Dropout | Op::Resize)),
            ),
        };
        let reads: SmallVec<[_; 3]> = floats(graph, node.inputs()).map(read).collect();
        let write = |(index, value): (usize, ValueId)| {
            (
                value,
                slot(
                    schema.and_then(|schema| schema.output(index)),
                    value,
                    index > 0 && op == Op::LayerNormalization,
                ),
            )
        };
        let writes: SmallVec<[_; 1]> = floats(graph, node.outputs()).map(write).collect();
        // A result's type must follow from an operand's, or from an attribute that `apply` can set.
        let driven = reads.iter().any(|read| read.2 == Slot::Follows)
            || matches!(op, Op::Cast | Op::ConstantOfShape | Op::SequenceEmpty);
        let names_its_type = ["dtype", "output_datatype", "output_dtype", "to", "type"]
            .iter()
            .any(|name| node.attribute(name).is_some());
        let by_attribute = names_its_type && !matches!(op, Op::Cast | Op::SequenceEmpty);
        let possible = possible && !by_attribute && (driven || writes.is_empty());
        self.push(Unit {
            node: id,
            reads,
            writes,
            role: if possible { Role::Node } else { Role::WideOnly },
        });
    }

    fn custom(&mut self, graph: &Graph, node: NodeId, given: &CustomPrecision) {
        let slot = |is_output, index| {
            if given.is_low(is_output, index) { Slot::Follows } else { Slot::Fixed }
        };
        let reads = floats(graph, graph[node].inputs())
            .map(|(index, value)| (Use::by_node(node, index), value, slot(false, index)));
        let writes =
            floats(graph, graph[node].outputs()).map(|(index, value)| (value, slot(true, index)));
        self.push(Unit {
            node,
            reads: reads.collect(),
            writes: writes.collect(),
            role: Role::Node,
        });
    }

    fn control_flow(&mut self, graph: &Graph, id: NodeId, schema: Option<&Schema>, low: DType) {
        let node = &graph[id];
        let blocks: Vec<BlockId> = node.blocks().collect();
        let (inputs, outputs) = (graph[blocks[0]].inputs(), graph[blocks[0]].outputs());
        let mut unit = |role: Role, uses: &[Use], values: &[Option<ValueId>]| {
            let reads =
                uses.iter().filter_map(|&used| Some((used, graph.used(used)?, Slot::Follows)));
            let reads: SmallVec<[_; 3]> = reads.filter(|read| is_f32(graph, read.1)).collect();
            let writes: SmallVec<[_; 1]> = values
                .iter()
                .flatten()
                .filter(|&&v| is_f32(graph, v))
                .map(|&v| (v, Slot::Follows))
                .collect();
            let complete =
                reads.len() == uses.len() && writes.len() == values.iter().flatten().count();
            let takes_low = |&(value, _): &(ValueId, Slot)| {
                schema
                    .and_then(|schema| schema.output(0))
                    .is_some_and(|formal| formal.types.allows(&graph[value].ty.with_dtype(low)))
            };
            let role = if complete && writes.iter().all(takes_low) { role } else { Role::WideOnly };
            self.push(Unit { node: id, reads, writes, role });
        };
        let yielded = |index: usize| blocks.iter().map(move |&block| Use::by_block(block, index));
        let input = |index: usize| inputs.get(index).map(|port| port.value());
        // The state starts at `first` among the inputs of the node and the body, and at `skipped` among the body's outputs.
        let (first, skipped, state) = match node.kind() {
            Op::If => (1, 0, 0),
            Op::Loop => (2, 1, node.inputs().len().saturating_sub(2)),
            Op::Scan => (
                0,
                0,
                node.inputs()
                    .len()
                    .saturating_sub(node.int("num_scan_inputs").unwrap_or(0) as usize),
            ),
            _ => {
                let ports = blocks.iter().flat_map(|&block| {
                    (0..graph[block].outputs().len()).map(move |index| Use::by_block(block, index))
                });
                let uses: Vec<_> = (0..node.inputs().len())
                    .map(|index| Use::by_node(id, index))
                    .chain(ports)
                    .collect();
                let parameters = blocks
                    .iter()
                    .flat_map(|&block| graph[block].inputs())
                    .map(|port| Some(port.value()));
                return unit(
                    Role::WideOnly,
                    &uses,
                    &parameters.chain(node.outputs().iter().copied()).collect::<Vec<_>>(),
                );
            }
        };
        for index in 0..state {
            let uses: Vec<_> =
                yielded(skipped + index).chain([Use::by_node(id, first + index)]).collect();
            unit(Role::State, &uses, &[input(first + index), node.output(index)]);
        }
        for index in first + state..node.inputs().len() {
            unit(Role::Passage, &[Use::by_node(id, index)], &[input(index)]);
        }
        for index in state..outputs.len().saturating_sub(skipped) {
            unit(
                Role::Passage,
                &yielded(skipped + index).collect::<Vec<_>>(),
                &[node.output(index)],
            );
        }
    }
}

impl Unit {
    /// Whether it reads or writes any float.
    pub fn has_values(&self) -> bool {
        self.operands().chain(self.results()).next().is_some()
    }

    /// The f32 values that it computes from.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> + Clone {
        self.reads.iter().filter(|read| read.2 != Slot::Any).map(|read| read.1)
    }

    pub fn results(&self) -> impl Iterator<Item = ValueId> + Clone {
        self.writes.iter().map(|write| write.0)
    }

    /// The values that would have the low type if the unit did.
    pub fn followers(&self) -> impl Iterator<Item = ValueId> + Clone {
        let reads = self.reads.iter().map(|read| (read.1, read.2));
        reads
            .chain(self.writes.iter().copied())
            .filter(|(_, slot)| *slot == Slot::Follows)
            .map(|(value, _)| value)
    }

    /// The operator that it applies; passages only copy.
    pub fn op(&self, graph: &Graph) -> Op {
        if graph[self.node].blocks().next().is_some() {
            Op::Identity
        } else {
            graph[self.node].kind()
        }
    }
}
