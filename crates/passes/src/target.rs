//! What the result may contain.

use graphlathe_ir::dialect::{self, NEWEST_OPSET, STANDARD, Schema};
use graphlathe_ir::{DType, Graph, Model, NodeId, Type};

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
    /// Standard operators that the target lacks, for one element type or for all.
    pub missing: Vec<(&'static str, Option<DType>)>,
    /// What last raised the opset.
    pub(crate) raised_for: Option<String>,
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
        if self
            .missing
            .iter()
            .any(|&(name, only)| name == op && only.is_none_or(|only| only == dtype))
        {
            return None;
        }
        let ty = Type::of(Some(dtype), None);
        let takes = |schema: &&Schema| {
            let mut formals = schema.inputs.iter().chain(&schema.outputs);
            !schema.deprecated
                && schema.until >= self.opset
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
        let lacks = self.missing.contains(&(op, None));
        dialect::schema(STANDARD, op, self.opset).filter(|schema| !schema.deprecated && !lacks)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetKind {
    Onnx,
}
impl TargetKind {
    pub fn for_model(self, model: &Model, _: Option<i64>) -> Target {
        Target::onnx(model)
    }
}
impl std::str::FromStr for TargetKind {
    type Err = &'static str;
    fn from_str(_: &str) -> Result<Self, &'static str> {
        Ok(TargetKind::Onnx)
    }
}
impl std::fmt::Display for TargetKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("onnx")
    }
}
