//! Blocks, and their inputs and outputs.

use std::sync::Arc;

use crate::{Constraints, Name, NodeId, Notes, Type, ValueId};

/// The main graph or a subgraph. [`Graph::nodes`](crate::Graph::nodes) gives its nodes.
#[derive(Clone, Debug, Default)]
pub struct Block {
    /// A label, which ONNX requires of every graph.
    pub name: Name,
    /// What the file says about it.
    pub notes: Notes,
    /// Whether inference has found that every run of it ends in an error.
    pub always_fails: bool,
    /// `None` if no more is known here than in the block around it.
    pub(crate) constraints: Option<Arc<Constraints>>,
    pub(super) owner: Option<NodeId>,
    pub(super) inputs: Vec<Port>,
    pub(super) outputs: Vec<Port>,
    /// Each value that has held a weight here, in order.
    pub(super) weights: Vec<ValueId>,
    pub(super) ends: Ends,
}

/// An input or output of a block.
#[derive(Clone, Debug)]
pub struct Port {
    /// The type as the interface states it, which inference leaves alone.
    pub declared: Type,
    /// What the file says about it.
    pub notes: Option<Box<Notes>>,
    pub(super) value: ValueId,
    /// For an output, its position among the value's uses.
    pub(super) slot: u32,
}

/// The ends of a block's linked list of nodes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ends {
    pub(super) first: Option<NodeId>,
    pub(super) last: Option<NodeId>,
}

impl Block {
    /// The node that holds this block as an attribute.
    pub fn owner(&self) -> Option<NodeId> {
        self.owner
    }

    /// In order, those with a default too.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// In order. A value may occur more than once.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// For changing their declared types and notes.
    pub fn inputs_mut(&mut self) -> &mut [Port] {
        &mut self.inputs
    }

    /// For changing their declared types and notes.
    pub fn outputs_mut(&mut self) -> &mut [Port] {
        &mut self.outputs
    }
}

impl Port {
    /// The value that enters or leaves here.
    pub fn value(&self) -> ValueId {
        self.value
    }
}
