//! The targets that have names.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use graphlathe_ir::dialect::STANDARD;
use graphlathe_ir::{DType, Op};
use graphlathe_rewrite::{Contrib, Gap, Target};

/// A target that has a name, from which it parses and as which it displays, or a caller's own.
#[derive(Clone, Debug, PartialEq)]
pub enum TargetKind {
    /// Standard operators only.
    Onnx,
    /// The CUDA provider of ONNX Runtime 1.30.
    OrtCuda,
    /// A caller's own. What is fused, lowered and decomposed for it follows from what it holds.
    Custom(Arc<Target>),
}

impl From<Target> for TargetKind {
    fn from(target: Target) -> TargetKind {
        TargetKind::Custom(target.into())
    }
}

impl TargetKind {
    /// What a caller's own target displays as.
    pub(crate) const CUSTOM: &str = "custom";

    /// What the name stands for.
    pub fn target(&self) -> Target {
        let standard = Target::default();
        match self {
            TargetKind::Custom(target) => Target::clone(target),
            TargetKind::Onnx => Target { contrib: Contrib::None, ..standard },
            TargetKind::OrtCuda => Target {
                preferred: vec![
                    Op::Attention,
                    Op::Gelu,
                    Op::LayerNormalization,
                    Op::RMSNormalization,
                    Op::RotaryEmbedding,
                ],
                decomposed: vec![Op::Swish],
                missing: gaps(include_str!("ort-cuda.tsv")),
                has_fallback: true,
                contrib: Contrib::Prefers(vec![
                    Op::MsAttention,
                    Op::MsBiasGelu,
                    Op::MsFastGelu,
                    Op::MsMultiHeadAttention,
                    Op::MsQuickGelu,
                    Op::MsSkipLayerNormalization,
                    Op::MsSkipSimplifiedLayerNormalization,
                ]),
                flash_head_sizes: (8..=256).step_by(8).collect(),
                ..standard
            },
        }
    }
}

/// Reads lines of an operator, a version and element types.
fn gaps(table: &'static str) -> Vec<Gap> {
    let row = |line: &'static str| {
        let (op, rest) = line.split_once('\t')?;
        let op = Op::named(STANDARD, op);
        let (version, dtypes) = rest.split_once('\t')?;
        let version = Some(version.parse().ok()?);
        Some(dtypes.split(',').map(move |name| Gap { op, version, dtype: DType::from_name(name) }))
    };
    table.lines().filter_map(row).flatten().collect()
}

impl FromStr for TargetKind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<TargetKind, &'static str> {
        match text {
            "onnx" => Ok(TargetKind::Onnx),
            "ort-cuda" => Ok(TargetKind::OrtCuda),
            _ => Err("expected onnx or ort-cuda"),
        }
    }
}

impl fmt::Display for TargetKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            TargetKind::Onnx => "onnx",
            TargetKind::OrtCuda => "ort-cuda",
            TargetKind::Custom(_) => TargetKind::CUSTOM,
        })
    }
}

#[cfg(test)]
mod tests {
    use graphlathe_ir::dialect;

    use super::*;

    #[test]
    fn every_gap_names_a_version_and_a_type_that_exist() {
        let gaps = TargetKind::OrtCuda.target().missing;
        assert!(gaps.len() > 100);
        for gap in gaps {
            let schema = dialect::schema(STANDARD, gap.op.name(), gap.version.unwrap());
            assert_eq!(schema.map(|schema| schema.since), gap.version, "{gap:?}");
            assert!(gap.dtype.is_some(), "{gap:?}");
        }
    }
}
