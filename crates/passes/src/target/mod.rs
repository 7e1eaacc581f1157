//! What the result may contain.

mod known;

use graphlathe_ir::dialect::{self, NEWEST_OPSET, STANDARD, Schema};
use graphlathe_ir::{DType, Graph, Model, NodeId, Type};

pub use known::TargetKind;

/// The opset for a model that imports none.
const DEFAULT_OPSET: i64 = 17;

/// A target is data. Rules ask [`Target::allows`], and only `legalize` looks at versions.
#[derive(Clone, Debug)]
pub struct Target {
    /// The opset that the result will have, unless something raises it.
    pub opset: i64,
    /// How far it may be raised.
    pub max_opset: i64,
    /// Operators that are worth a higher opset.
    pub preferred: Vec<&'static str>,
    /// Operators that rules may make although the target lacks them, since `legalize` spells them out well.
    pub spelled_out: Vec<&'static str>,
    /// Standard operators that the target lacks.
    pub missing: Vec<Gap>,
    /// Whether what it lacks still runs, slowly, so that a node that cannot be spelled out may stay.
    pub has_fallback: bool,
    /// What becomes of com.microsoft operators.
    pub contrib: Contrib,
    /// The sizes of heads for which attention is faster without a mask, or in a fused form.
    pub flash_head_sizes: Vec<i64>,
    /// Larger weights stay f32 in the file, so a Cast of one to a half type is not folded.
    pub(crate) max_narrowed_bytes: Option<usize>,
    /// What last raised the opset.
    pub(crate) raised_for: Option<String>,
}

/// An operator that a target lacks, in one version or in all, for one element type or for all.
#[derive(Clone, Copy, Debug)]
pub struct Gap {
    /// The name of a standard operator.
    pub op: &'static str,
    /// The first opset of the version that is lacking; `None` for all versions.
    pub version: Option<i64>,
    /// `None` for all element types.
    pub dtype: Option<DType>,
}

/// What a target does with com.microsoft operators.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contrib {
    /// It has none, so they are spelled out.
    None,
    /// They stay, and these ones are made where they can be.
    Prefers(Vec<&'static str>),
}

impl Target {
    /// Standard ONNX at the model's own opset, or higher where that pays.
    pub fn onnx(model: &Model) -> Target {
        let imports = || model.functions.iter().find_map(|function| function.opsets.get(STANDARD));
        Target {
            opset: model.opset().or_else(imports).unwrap_or(DEFAULT_OPSET),
            max_opset: NEWEST_OPSET,
            preferred: vec!["LayerNormalization"],
            spelled_out: Vec::new(),
            missing: Vec::new(),
            has_fallback: false,
            contrib: Contrib::Prefers(Vec::new()),
            flash_head_sizes: Vec::new(),
            max_narrowed_bytes: None,
            raised_for: None,
        }
    }

    /// The same target at exactly `opset`.
    pub fn at_opset(self, opset: i64) -> Target {
        Target { opset, max_opset: opset, raised_for: None, ..self }
    }

    /// Whether the result may hold the standard operator `op` on tensors of `dtype`.
    pub fn allows(&self, op: &str, dtype: DType) -> bool {
        self.spelled_out.contains(&op)
            || self
                .opset_for(op, dtype)
                .is_some_and(|opset| opset == self.opset || self.preferred.contains(&op))
    }

    /// The lowest opset that the result may have and at which `op` takes `dtype`.
    pub(crate) fn opset_for(&self, op: &str, dtype: DType) -> Option<i64> {
        let ty = Type::of(Some(dtype), None);
        let takes = |schema: &&Schema| {
            let mut formals = schema.inputs.iter().chain(&schema.outputs);
            !schema.deprecated
                && schema.until >= self.opset
                && !self.has_gap(schema, Some(dtype))
                && formals.any(|formal| formal.types.allows(&ty))
        };
        let first = dialect::find(STANDARD)?.versions(op).iter().find(takes)?;
        Some(first.since.max(self.opset)).filter(|&opset| opset <= self.max_opset.max(self.opset))
    }

    /// Raises the opset as far as `op` on `dtype` needs, if it may.
    pub(crate) fn raise_for(&mut self, op: &str, dtype: DType) {
        if let Some(opset) = self.opset_for(op, dtype).filter(|&opset| opset > self.opset) {
            self.opset = opset;
            self.raised_for = Some(if self.preferred.contains(&op) {
                op.into()
            } else {
                format!("{op} on {dtype}")
            });
        }
    }

    /// Raises the opset for a new node of a preferred operator.
    pub(crate) fn admit(&mut self, graph: &Graph, node: NodeId) {
        let dtype = graph[node].operands().next().and_then(|value| graph[value].ty.dtype());
        if let Some(dtype) = dtype.filter(|_| self.preferred.contains(&graph[node].kind())) {
            self.raise_for(graph[node].kind(), dtype);
        }
    }

    /// The version of a standard operator that the result would hold.
    pub(crate) fn schema(&self, op: &str) -> Option<&'static Schema> {
        dialect::schema(STANDARD, op, self.opset)
            .filter(|schema| !schema.deprecated && !self.has_gap(schema, None))
    }

    /// Whether the target lacks the version of `op` that its opset has, for `dtype`.
    pub(crate) fn lacks(&self, op: &str, dtype: DType) -> bool {
        !self.missing.is_empty()
            && dialect::schema(STANDARD, op, self.opset)
                .is_some_and(|schema| self.has_gap(schema, Some(dtype)))
    }

    fn has_gap(&self, schema: &Schema, dtype: Option<DType>) -> bool {
        self.missing.iter().any(|gap| {
            gap.op == schema.name
                && gap.version.is_none_or(|version| version == schema.since)
                && (gap.dtype.is_none() || gap.dtype == dtype)
        })
    }

    pub(crate) fn prefers_contrib(&self, op: &str) -> bool {
        matches!(&self.contrib, Contrib::Prefers(ops) if ops.contains(&op))
    }
}
