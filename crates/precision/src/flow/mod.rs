//! The graph as the precision pass sees it: units that each compute in one precision.
//!
//! An ordinary node is one unit. If, Loop and Scan have a unit for each value that they pass in or
//! out, so subgraphs need no special care in the steps that follow.

mod control_flow;
mod nodes;
mod unit;

use std::ops::Index;

use graphlathe_ir::{Graph, Name, Use, ValueId, ValueTable, name};
use graphlathe_rewrite::Legality;
use rustc_hash::FxHashMap;

use crate::options::PrecisionOptions;
use crate::selector::CustomPrecision;
pub(crate) use unit::{Role, Slot, Unit, UnitId, UnitTable, is_f32};

/// The units of a graph, and which of them writes and reads each f32 value.
#[derive(Default)]
pub(crate) struct Flow {
    units: Vec<Unit>,
    writers: ValueTable<Option<Access>>,
    readers: FxHashMap<Use, Access>,
}

/// A unit, and the type in which it reads or writes some value.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub unit: UnitId,
    pub slot: Slot,
}

impl Flow {
    pub fn new(graph: &Graph, legality: &Legality, options: &PrecisionOptions) -> Flow {
        let low = options.precision.dtype();
        let mut flow = Flow::default();
        for node in graph.walk() {
            let schema = nodes::schema_in_result(&graph[node], legality, low);
            if graph[node].blocks().next().is_some() {
                for unit in control_flow::units(graph, node, schema, low) {
                    flow.push(unit);
                }
            } else if let Some(custom) = CustomPrecision::find(&options.custom, &graph[node].op) {
                flow.push(nodes::custom_unit(graph, node, custom));
            } else {
                flow.push(nodes::unit(graph, node, schema, low));
            }
        }
        flow
    }

    /// Adds a unit, unless it touches no f32 value.
    fn push(&mut self, unit: Unit) {
        if unit.reads.is_empty() && unit.writes.is_empty() {
            return;
        }
        let id = UnitId(self.units.len());
        for read in &unit.reads {
            self.readers.insert(read.used, Access { unit: id, slot: read.slot });
        }
        for write in &unit.writes {
            self.writers[write.value] = Some(Access { unit: id, slot: write.slot });
        }
        self.units.push(unit);
    }

    /// In the order in which they run.
    pub fn units(&self) -> impl DoubleEndedIterator<Item = (UnitId, &Unit)> {
        self.units.iter().enumerate().map(|(index, unit)| (UnitId(index), unit))
    }

    /// The unit that writes an f32 value; none for inputs and constants.
    pub fn writer(&self, value: ValueId) -> Option<Access> {
        self.writers[value]
    }

    /// The unit behind a use of an f32 value; none for the model's outputs.
    pub fn reader(&self, used: Use) -> Option<Access> {
        self.readers.get(&used).copied()
    }

    /// The units that compute from an f32 value, once for each use.
    pub fn readers(&self, graph: &Graph, value: ValueId) -> impl Iterator<Item = UnitId> {
        let readers = graph[value].uses().iter().filter_map(|&used| self.reader(used));
        readers.filter(|reader| reader.slot != Slot::Any).map(|reader| reader.unit)
    }

    /// What reports and plans call each unit: the label of its node. The further units of an If,
    /// Loop or Scan get `#1`, `#2` and so on.
    pub fn names(&self, graph: &Graph) -> UnitTable<Name> {
        let mut names = UnitTable::default();
        let mut previous_node = None;
        let mut number = 0;
        for (id, unit) in self.units() {
            number = if previous_node == Some(unit.node) { number + 1 } else { 0 };
            previous_node = Some(unit.node);
            let label = graph.label(unit.node);
            names[id] = if number == 0 { label.clone() } else { name!("{label}#{number}") };
        }
        names
    }
}

impl Index<UnitId> for Flow {
    type Output = Unit;

    fn index(&self, id: UnitId) -> &Unit {
        &self.units[id.0]
    }
}
