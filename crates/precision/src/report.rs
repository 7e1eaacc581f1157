//! Which precision each node got, and why.

use std::collections::BTreeMap;

use graphlathe_ir::{Graph, Name, Op, name};
use itertools::{Itertools, izip};

use super::classify::Pin;
use super::flow::Flow;
use super::options::{LowPrecision, PrecisionOptions};
use super::placement::multiplied_weights;

/// Which precision each node got, and why.
#[derive(Clone, Debug, serde::Serialize)]
pub struct PrecisionReport {
    /// The low type.
    pub precision: LowPrecision,
    /// Of the nodes that computed in fp32, how many now compute in the low type.
    pub low_nodes: usize,
    /// The share of the weights of matrix products and convolutions that are multiplied in the low type.
    pub low_weight_share: Option<f64>,
    /// How many casts between float types the result has.
    pub casts: usize,
    /// One for each node that computed in fp32. If, Loop and Scan have one for each value they pass.
    pub decisions: Vec<Decision>,
    #[serde(skip)]
    pub(super) peaks: BTreeMap<Name, f32>,
    #[serde(skip)]
    pub(super) distrusts_samples: bool,
}

/// The precision that one node got.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Decision {
    /// Its label; the further values of an If, Loop or Scan get `#1`, `#2` and so on.
    pub node: Name,
    /// Its operator.
    pub op: String,
    /// Whether it computes in the low type.
    pub low: bool,
    /// The rule that decided it.
    pub reason: Reason,
    /// The reason as a phrase, with the figures behind it.
    pub why: String,
}

macro_rules! reasons {
    ($($variant:ident => $phrase:literal,)*) => {
        /// Why a node has its precision.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Reason { $(#[doc = $phrase] $variant),* }

        impl Reason {
            /// As the summary words it.
            pub fn phrase(self) -> &'static str {
                match self { $(Reason::$variant => $phrase),* }
            }
        }
    };
}

reasons! {
    NoLowForm => "the operator has no such form at this opset",
    CustomOperator => "custom operator",
    Requested => "asked for",
    CallersRule => "the caller's rule",
    Unchecked => "follows a custom operator, so it cannot be checked",
    Quantized => "part of a quantized computation",
    Random => "draws random numbers",
    Shape => "a shape is computed from it",
    Positions => "arithmetic on positions or counts",
    Statistics => "a sum of squares",
    GrowingSum => "a sum over a dynamic axis",
    Epsilon => "depends on an epsilon that would vanish",
    Mask => "carries a mask value that would overflow",
    LoopState => "the state of a loop, where errors add up",
    Angles => "computes an angle",
    Rounding => "feeds a rounding",
    Logarithm => "feeds a logarithm",
    RunningSum => "a running sum",
    Coordinates => "computes coordinates or scales",
    WeightRange => "a weight is too large",
    ActivationRange => "a value is too large",
    Underflow => "a value is too small",
    Unreached => "the samples do not reach it",
    ReductionDepth => "the sum is too long",
    Repair => "its rounding cost too much of the tolerance",
    Plan => "the plan says so",
    Heavy => "a matrix product or convolution",
    Placement => "fewest bytes moved, given its neighbours",
}

/// The label of each unit's node; the further units of an If, Loop or Scan get `#1`, `#2` and so on.
pub(super) fn unit_names(graph: &Graph, flow: &Flow) -> Vec<Name> {
    let numbered = |(count, node)| {
        (0..count).map(move |index| {
            if index == 0 {
                graph.label(node).clone()
            } else {
                name!("{}#{index}", graph.label(node))
            }
        })
    };
    flow.units.iter().map(|unit| unit.node).dedup_with_count().flat_map(numbered).collect()
}

impl PrecisionReport {
    /// Counts the casts between float types that `graph` has.
    pub fn count_casts(&mut self, graph: &Graph) {
        let is_float_cast = |node: &graphlathe_ir::Node| {
            let mut values = node.operands().chain(node.results());
            node.op.id() == Op::Cast
                && values.all(|value| graph[value].ty.dtype().is_some_and(|dtype| dtype.is_float()))
        };
        self.casts = graph.walk().into_iter().filter(|&node| is_float_cast(&graph[node])).count();
    }

    pub(super) fn new(
        graph: &Graph,
        flow: &Flow,
        pins: Vec<Option<Pin>>,
        is_low: &[bool],
        options: &PrecisionOptions,
        peaks: BTreeMap<Name, f32>,
    ) -> PrecisionReport {
        let (mut decisions, mut weights) = (Vec::new(), [0.0; 2]);
        for (unit, node, pin, &low) in izip!(&flow.units, unit_names(graph, flow), pins, is_low) {
            if !unit.has_values() {
                continue;
            }
            weights[usize::from(low)] += multiplied_weights(graph, unit.node);
            let (reason, detail) = pin
                .filter(|pin| pin.low == low)
                .map_or((Reason::Placement, None), |pin| (pin.reason, pin.detail));
            let why = detail.map_or(reason.phrase().into(), |detail| {
                if reason == Reason::Plan {
                    detail
                } else {
                    format!("{}: {detail}", reason.phrase())
                }
            });
            decisions.push(Decision {
                node,
                op: graph[unit.node].op.to_string(),
                low,
                reason,
                why,
            });
        }
        let total = weights[0] + weights[1];
        PrecisionReport {
            precision: options.precision,
            low_nodes: decisions.iter().filter(|decision| decision.low).count(),
            low_weight_share: (total > 0.0).then(|| weights[1] / total),
            casts: 0,
            decisions,
            peaks,
            distrusts_samples: options.distrusts_samples,
        }
    }

    /// Whether none of the work that the low type speeds up is done in it.
    pub fn gains_nothing(&self) -> bool {
        self.low_nodes == 0 || self.low_weight_share == Some(0.0)
    }
}
