//! Which precision each node got, and why.

use std::collections::BTreeMap;

use graphlathe_ir::{DType, Graph, Name, Node, Op, ValueId};

use crate::flow::{Flow, UnitTable};
use crate::form::{Form, Pin, Pins};
use crate::limits::CalibratedOptions;
use crate::options::LowPrecision;
use crate::reason::Reason;
use crate::work::product_weights;

/// Which precision each node got, and why.
#[derive(Clone, Debug, serde::Serialize)]
pub struct PrecisionReport {
    /// The low type.
    pub precision: LowPrecision,
    /// Of the nodes that computed in fp32, how many now compute in the low type.
    pub low_nodes: usize,
    /// Of the weights of matrix products and convolutions, the share whose node computes in the low type.
    pub low_weight_share: Option<f64>,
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
        let mut fp32_weights = 0.0;
        for (id, unit) in flow.units().filter(|(_, unit)| unit.has_values()) {
            let form = forms[id];
            match form {
                Form::Low => low_weights += product_weights(graph, unit.node),
                Form::Fp32 => fp32_weights += product_weights(graph, unit.node),
            }
            let cause = match &pins[id] {
                Some(pin) if pin.form == form => pin,
                _ => &Pin::new(form, Reason::Placement),
            };
            decisions.push(Decision {
                node: names[id].clone(),
                op: graph[unit.node].op.to_string(),
                low: form == Form::Low,
                reason: cause.reason,
                why: cause.explanation(),
            });
        }
        let all_weights = fp32_weights + low_weights;
        PrecisionReport {
            precision: options.precision,
            low_nodes: decisions.iter().filter(|decision| decision.low).count(),
            low_weight_share: if all_weights > 0.0 {
                Some(low_weights / all_weights)
            } else {
                None
            },
            casts: 0,
            decisions,
            peaks,
            generated_inputs: options.generated_inputs,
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

    /// Whether none of the work that the low type speeds up is done in it.
    pub fn gains_nothing(&self) -> bool {
        self.low_nodes == 0 || self.low_weight_share == Some(0.0)
    }
}
