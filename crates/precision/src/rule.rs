//! Rules that a caller of the library adds to the built-in ones.

use graphlathe_ir::{Graph, NodeId, ValueId};

use crate::ranges::Ranges;

/// A caller's own rule for which nodes are converted.
pub trait PrecisionRule: Send + Sync {
    /// `None` leaves the node to the other rules.
    fn decide(&self, node: &NodeFacts<'_>) -> Option<Verdict>;
}

/// A decision, with the reason that the report shows.
pub enum Verdict {
    /// The node stays fp32.
    KeepFp32(String),
    /// The node is converted, if its operator has the low type.
    Convert(String),
}

/// A node in canonical form, and what calibration found.
pub struct NodeFacts<'a> {
    /// The graph that is about to be converted.
    pub graph: &'a Graph,
    /// The node to decide on.
    pub node: NodeId,
    pub(crate) ranges: &'a Ranges,
}

impl NodeFacts<'_> {
    /// The largest magnitude of an f32 value on the samples, or a bound on it; infinite if unknown.
    pub fn peak(&self, value: ValueId) -> f32 {
        self.ranges.peak(value)
    }
}

impl<F: Fn(&NodeFacts<'_>) -> Option<Verdict> + Send + Sync> PrecisionRule for F {
    fn decide(&self, node: &NodeFacts<'_>) -> Option<Verdict> {
        self(node)
    }
}
