//! Which precision each node got, and why.

use std::collections::BTreeMap;

use graphlathe_ir::{DType, Graph, Name, Node, Op, ValueId};

use crate::flow::{Flow, UnitTable};
use crate::form::{Form, Pin, Pins};
use crate::limits::CalibratedOptions;
use crate::precision::LowPrecision;
use crate::reason::Reason;
use crate::weights;

/// Which precision each node got, and why.
#[derive(Clone, Debug, serde::Serialize)]
pub struct PrecisionReport {
    /// The low type.
    pub precision: LowPrecision,
    /// Of the nodes that computed in fp32, how many now compute in the low type.
    pub low_nodes: usize,
    /// Of the weights of matrix products and convolutions, the share that reaches its node in the
    /// low type, and is computed with in that.
    pub low_weight_share: Option<f64>,
    /// The share of those weights that are stored in the low type for a node that computes in fp32.
    pub stored_weight_share: f64,
    /// How many casts between float types the result has.
    pub casts: usize,
    /// One for each node that computed in fp32. If, Loop and Scan have one for each value they pass.
    pub decisions: Vec<Decision>,
    /// The largest magnitudes that calibration saw, for a plan.
    #[serde(skip)]
    pub(crate) peaks: BTreeMap<Name, f32>,
    /// Whether calibration ran on made-up inputs, for a plan.
    #[serde(skip)]
    pub(crate) generated_inputs: bool,
    /// Whether the target only gains from a smaller file.
    #[serde(skip)]
    pub(crate) only_stores: bool,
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
    /// Whether it computes in fp32 from weights that are stored in the low type.
    pub stored_low: bool,
    /// The rule that decided it.
    pub reason: Reason,
    /// The reason as a phrase, with the figures behind it.
    pub why: String,
}

impl Decision {
    /// As a plan spells it: `fp32`, the low type, or that with `-weights`.
    pub fn precision(&self, low: LowPrecision) -> String {
        let form = match (self.low, self.stored_low) {
            (true, _) => Form::Low,
            (_, true) => Form::Stored,
            _ => Form::Fp32,
        };
        form.spelled(low)
    }
}

impl PrecisionReport {
    /// A report of `forms`, before they are applied to `graph`. The casts are not counted yet.
    pub(crate) fn new(
        graph: &Graph,
        flow: &Flow,
        pins: &Pins,
        forms: &UnitTable<Form>,
        options: &CalibratedOptions,
        peaks: BTreeMap<Name, f32>,
    ) -> PrecisionReport {
        let names = flow.names(graph);
        let mut decisions = Vec::new();
        let mut low_weights = 0.0;
        let mut stored_weights = 0.0;
        let mut all_weights = 0.0;
        // Such a weight is cast on every run, as one that a loop carries may be.
        let arrives_in_fp32 =
            |weight| flow.writer(weight).is_some_and(|writer| forms[writer.unit] != Form::Low);
        for (id, unit) in flow.units().filter(|(_, unit)| unit.has_values()) {
            let form = forms[id];
            let size = weights::product_elements(graph, unit.node);
            all_weights += size;
            match form {
                Form::Low if weights::of_product(graph, unit.node).any(arrives_in_fp32) => {}
                Form::Low => low_weights += size,
                Form::Stored => stored_weights += size,
                Form::Fp32 => {}
            }
            let cause = match &pins[id] {
                Some(pin) if pin.form == form => pin,
                _ => &Pin::new(form, Reason::Placement),
            };
            decisions.push(Decision {
                node: names[id].clone(),
                op: graph[unit.node].op.to_string(),
                low: form == Form::Low,
                stored_low: form == Form::Stored,
                reason: cause.reason,
                why: cause.explanation(),
            });
        }
        PrecisionReport {
            precision: options.precision,
            low_nodes: decisions.iter().filter(|decision| decision.low).count(),
            low_weight_share: if all_weights > 0.0 {
                Some(low_weights / all_weights)
            } else {
                None
            },
            stored_weight_share: stored_weights / f64::max(all_weights, 1.0),
            casts: 0,
            decisions,
            peaks,
            generated_inputs: options.generated_inputs,
            only_stores: false,
        }
    }

    /// Counts the casts between float types that `graph` has.
    pub fn count_casts(&mut self, graph: &Graph) {
        let is_float = |value: ValueId| graph[value].ty.dtype().is_some_and(DType::is_float);
        let is_float_cast = |node: &Node| {
            node.op.is(Op::Cast) && node.operands().chain(node.results()).all(is_float)
        };
        self.casts = graph.walk().into_iter().filter(|&node| is_float_cast(&graph[node])).count();
    }

    /// The share of the weights of matrix products that is stored in the low type, for a target
    /// that gains only from that. For any other, the share that is computed with in it.
    pub fn gained_share(&self) -> Option<f64> {
        let low = self.low_weight_share?;
        Some(if self.only_stores { low + self.stored_weight_share } else { low })
    }

    /// Whether no weight of a matrix product has the low type, or nothing at all has.
    pub fn gains_nothing(&self) -> bool {
        let converts_nothing = !self.decisions.iter().any(|x| x.low || x.stored_low);
        converts_nothing || (self.low_weight_share == Some(0.0) && self.stored_weight_share == 0.0)
    }
}
