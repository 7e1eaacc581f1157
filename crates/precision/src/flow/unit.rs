//! A part of the graph that computes in one precision.

use graphlathe_ir::{DType, Graph, Id, NodeId, Op, SideTable, Use, ValueId};
use smallvec::SmallVec;

/// The number of a unit. Units are numbered in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct UnitId(pub(super) usize);

impl Id for UnitId {
    fn position(self) -> usize {
        self.0
    }
}

/// One `T` for each unit.
pub(crate) type UnitTable<T> = SideTable<UnitId, T>;

/// A node, or one of the values that an If, Loop or Scan passes. Only f32 values are listed.
pub(crate) struct Unit {
    pub node: NodeId,
    pub reads: SmallVec<[Read; 3]>,
    pub writes: SmallVec<[Write; 1]>,
    pub role: Role,
}

#[derive(Clone, Copy)]
pub(crate) struct Read {
    pub used: Use,
    pub value: ValueId,
    pub slot: Slot,
}

#[derive(Clone, Copy)]
pub(crate) struct Write {
    pub value: ValueId,
    pub slot: Slot,
}

/// The type in which a unit reads or writes one f32 value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    /// The unit's own precision.
    Follows,
    /// f32, whatever the unit's precision.
    Fixed,
    /// Whichever type the value has: the input of a Cast or a Shape.
    Any,
}

/// What a unit stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A node that can compute in either type.
    Node,
    /// A value on its way into or out of a subgraph.
    Passage,
    /// The state of a loop.
    State,
    /// Any of the above that has no form in the low type.
    Fp32Only,
}

/// Whether a value is a tensor of f32, or a sequence or an optional of such tensors.
pub(crate) fn is_f32(graph: &Graph, value: ValueId) -> bool {
    graph[value].ty.leaf_dtype() == Some(DType::F32)
}

impl Unit {
    /// Whether it computes from or writes any f32 value.
    pub fn has_values(&self) -> bool {
        self.operands().chain(self.results()).next().is_some()
    }

    /// The f32 values that it computes from.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> {
        self.reads.iter().filter(|read| read.slot != Slot::Any).map(|read| read.value)
    }

    /// The f32 values that it writes.
    pub fn results(&self) -> impl Iterator<Item = ValueId> {
        self.writes.iter().map(|write| write.value)
    }

    /// The values that would have the low type if the unit did.
    pub fn followers(&self) -> impl Iterator<Item = ValueId> {
        let reads = self.reads.iter().filter(|read| read.slot == Slot::Follows);
        let writes = self.writes.iter().filter(|write| write.slot == Slot::Follows);
        reads.map(|read| read.value).chain(writes.map(|write| write.value))
    }

    /// The operator that it applies. The units of an If, Loop or Scan only copy.
    pub fn op(&self, graph: &Graph) -> Op {
        let node = &graph[self.node];
        if node.blocks().next().is_some() { Op::Identity } else { node.kind() }
    }
}
