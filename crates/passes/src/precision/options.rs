//! What the user can say about a change of precision.

use std::fmt;
use std::str::FromStr;

use graphlathe_ir::{DType, Graph, NodeId, ValueId};
use regex::Regex;

use super::ranges::Ranges;
use crate::Error;
use crate::manager::Options;

pub(super) const DESCRIPTIONS: [(&str, &str); 7] = [
    ("type", "fp16 or bf16"),
    ("tolerance", "the largest relative L2 error of any output; 0.01 for fp16, 0.05 for bf16"),
    (
        "keep",
        "an operator type, or a pattern for the start of node names, that stays fp32; repeatable",
    ),
    ("force", "likewise, for nodes that are converted whatever other rules say; repeatable"),
    ("weight-max", "nodes with a larger weight stay fp32; 65504 for fp16"),
    ("activation-max", "nodes with a larger input or output stay fp32; 16384 for fp16"),
    ("depth-max", "nodes that sum more terms stay fp32; no limit by default"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LowPrecision {
    Fp16,
    Bf16,
}

#[derive(Clone, Debug)]
pub struct PrecisionOptions {
    pub precision: LowPrecision,
    pub tolerance: Option<f64>,
    pub keep: Vec<Selector>,
    pub force: Vec<Selector>,
    pub weight_max: Option<f32>,
    pub activation_max: Option<f32>,
    pub depth_max: Option<i64>,
}

/// Picks nodes by operator type, or by a regular expression for the start of their names. A fused
/// node answers to the names of the nodes that it was made from.
#[derive(Clone, Debug)]
pub struct Selector {
    text: String,
    pattern: Regex,
}

/// A caller's own say in which nodes are converted.
pub trait PrecisionRule: Send + Sync {
    /// `None` leaves the node to the other rules.
    fn decide(&self, node: &NodeFacts<'_>) -> Option<Verdict>;
}

/// A decision, with the reason that the report shows.
pub enum Verdict {
    KeepFp32(String),
    Convert(String),
}

/// A node in canonical form, and what calibration found.
pub struct NodeFacts<'a> {
    pub graph: &'a Graph,
    pub node: NodeId,
    pub(super) ranges: &'a Ranges,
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

impl LowPrecision {
    pub fn dtype(self) -> DType {
        match self {
            LowPrecision::Fp16 => DType::F16,
            LowPrecision::Bf16 => DType::BF16,
        }
    }

    pub fn default_tolerance(self) -> f64 {
        match self {
            LowPrecision::Fp16 => 0.01,
            LowPrecision::Bf16 => 0.05,
        }
    }

    /// The smallest magnitude that keeps the type's full precision.
    pub(super) fn smallest(self) -> f32 {
        match self {
            LowPrecision::Fp16 => 2f32.powi(-14),
            LowPrecision::Bf16 => 0.0,
        }
    }
}

/// The largest finite value of fp16.
pub(super) const FP16_MAX: f32 = 65504.0;

impl PrecisionOptions {
    pub fn new(precision: LowPrecision) -> PrecisionOptions {
        PrecisionOptions {
            precision,
            tolerance: None,
            keep: Vec::new(),
            force: Vec::new(),
            weight_max: None,
            activation_max: None,
            depth_max: None,
        }
    }

    pub fn tolerance(&self) -> f64 {
        self.tolerance.unwrap_or(self.precision.default_tolerance())
    }

    pub(super) fn weight_limit(&self) -> f32 {
        self.weight_max.unwrap_or(if self.precision == LowPrecision::Fp16 {
            FP16_MAX
        } else {
            f32::INFINITY
        })
    }

    /// A quarter of fp16's range, which leaves room for inputs that calibration has not seen.
    pub(super) fn activation_limit(&self) -> f32 {
        self.activation_max.unwrap_or(if self.precision == LowPrecision::Fp16 {
            16384.0
        } else {
            f32::INFINITY
        })
    }

    pub(super) fn parse(options: &Options) -> Result<PrecisionOptions, Error> {
        let parsed = PrecisionOptions {
            precision: options.required("type")?,
            tolerance: options.get("tolerance")?,
            keep: options.all("keep")?,
            force: options.all("force")?,
            weight_max: options.get("weight-max")?,
            activation_max: options.get("activation-max")?,
            depth_max: options.get("depth-max")?,
        };
        let limits =
            [parsed.tolerance(), parsed.weight_limit().into(), parsed.activation_limit().into()];
        if limits.iter().all(|limit| *limit >= 0.0) && parsed.tolerance().is_finite() {
            return Ok(parsed);
        }
        Err(Error::Pipeline("the tolerance and the limits must be numbers from 0 up".into()))
    }

    /// These options as a pipeline spells them.
    pub fn to_options(&self) -> Options {
        Options::default()
            .with("type", [self.precision])
            .with("tolerance", self.tolerance)
            .with("keep", &self.keep)
            .with("force", &self.force)
            .with("weight-max", self.weight_max)
            .with("activation-max", self.activation_max)
            .with("depth-max", self.depth_max)
    }

    /// A misspelt name must not pass for a node that was kept.
    pub(super) fn check_selectors(&self, graph: &Graph) -> Result<(), Error> {
        let nodes =
            if self.keep.is_empty() && self.force.is_empty() { Vec::new() } else { graph.walk() };
        let is_operator =
            |selector: &Selector| graphlathe_ir::Op::standard(&selector.text).schema().is_some();
        let idle = |selector: &&Selector| {
            !is_operator(selector) && !nodes.iter().any(|&node| selector.matches(graph, node))
        };
        match self.keep.iter().chain(&self.force).find(idle) {
            Some(selector) => Err(Error::Refused(format!(
                "{:?} is no operator type, and no node's name starts with it",
                selector.text
            ))),
            None => Ok(()),
        }
    }
}

impl Selector {
    pub(super) fn matches(&self, graph: &Graph, node: NodeId) -> bool {
        let sources = graph[node].origin.iter().flat_map(|origin| &origin.sources);
        let mut names = std::iter::once(graph.label(node)).chain(sources);
        graph[node].op.name() == self.text
            || names.any(|name| *name == self.text || self.pattern.is_match(name))
    }
}

impl FromStr for Selector {
    type Err = regex::Error;

    fn from_str(text: &str) -> Result<Selector, regex::Error> {
        Ok(Selector { text: text.into(), pattern: Regex::new(&format!("^(?:{text})"))? })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl FromStr for LowPrecision {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<LowPrecision, &'static str> {
        match text {
            "fp16" => Ok(LowPrecision::Fp16),
            "bf16" => Ok(LowPrecision::Bf16),
            _ => Err("expected fp16 or bf16"),
        }
    }
}

impl fmt::Display for LowPrecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == LowPrecision::Fp16 { "fp16" } else { "bf16" })
    }
}
