//! What a result may contain.

use graphlathe_ir::dialect::{MICROSOFT, NEWEST_OPSET};
use graphlathe_ir::{DType, Node, Op};

/// What a runtime or a format takes and prefers. It is plain data that no pass changes: rules ask a
/// [`Legality`](crate::Legality), which adds the opset that a run has reached.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// The opset of the result. By default it is the model's own, raised only where that pays.
    pub opset: Option<i64>,
    /// Without `opset`: a lower opset is raised to this one.
    pub min_opset: i64,
    /// Without `opset`: how far the opset may be raised.
    pub max_opset: i64,
    /// Operators that are worth a higher opset.
    pub preferred: Vec<Op>,
    /// Operators that rules may make although the target lacks them, since they decompose well.
    pub decomposed: Vec<Op>,
    /// Standard operators that the target lacks.
    pub missing: Vec<Gap>,
    /// Whether what it lacks still runs, slowly, so that a node without a decomposition may stay.
    pub has_fallback: bool,
    /// What becomes of com.microsoft operators.
    pub contrib: Contrib,
    /// The sizes of heads for which attention is faster without a mask, or in a fused form.
    pub flash_head_sizes: Vec<i64>,
}

/// An operator that a target lacks, in one version or in all, for one element type or for all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    /// A standard operator.
    pub op: Op,
    /// The first opset of the version that is lacking; `None` for all versions.
    pub version: Option<i64>,
    /// `None` for all element types.
    pub dtype: Option<DType>,
}

/// What a target does with com.microsoft operators.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contrib {
    /// It has none, so they are decomposed, or else refused.
    None,
    /// They are decomposed, or else stay.
    Avoids,
    /// They stay, and these ones are made where they can be.
    Prefers(Vec<Op>),
}

/// All of ONNX, with any com.microsoft operators left as they are.
impl Default for Target {
    fn default() -> Target {
        Target {
            opset: None,
            min_opset: 0,
            max_opset: NEWEST_OPSET,
            preferred: vec![Op::LayerNormalization],
            decomposed: Vec::new(),
            missing: Vec::new(),
            has_fallback: false,
            contrib: Contrib::Prefers(Vec::new()),
            flash_head_sizes: Vec::new(),
        }
    }
}

impl Target {
    /// The same target at exactly `opset`.
    pub fn at_opset(self, opset: i64) -> Target {
        Target { opset: Some(opset), ..self }
    }

    /// Whether it has fused forms of its own, to which standard operators are worth lowering.
    pub fn has_own_forms(&self) -> bool {
        let prefers_contrib = matches!(&self.contrib, Contrib::Prefers(ops) if !ops.is_empty());
        prefers_contrib || !self.flash_head_sizes.is_empty()
    }

    /// Whether it asks for the com.microsoft operator `op`.
    pub fn prefers_contrib(&self, op: Op) -> bool {
        matches!(&self.contrib, Contrib::Prefers(ops) if ops.contains(&op))
    }

    /// Whether com.microsoft operators are to be decomposed.
    pub fn decomposes_contrib(&self) -> bool {
        matches!(self.contrib, Contrib::None | Contrib::Avoids)
    }

    /// Whether `node` is of com.microsoft, and the result may have no such operators.
    pub fn rejects_contrib(&self, node: &Node) -> bool {
        self.contrib == Contrib::None && node.op.domain() == MICROSOFT
    }
}
