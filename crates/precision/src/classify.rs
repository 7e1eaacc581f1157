//! The rules that pin a unit to one form. The first rule that applies decides.

use std::sync::Arc;

use graphlathe_ir::{Graph, NodeId, NodeTable, Op, Source, ValueId};
use graphlathe_rewrite::Matching;

use crate::flow::{Flow, Role, Unit};
use crate::form::{Pin, Pins};
use crate::hazards::{self, is_clamp_limit};
use crate::limits::CalibratedOptions;
use crate::ranges::Ranges;
use crate::reason::Reason;
use crate::rule::{NodeFacts, PrecisionRule, Verdict};
use crate::selector::{CustomPrecision, Selector};
use crate::work::{is_heavy, reduction_depth};

/// What the rules look at.
pub(crate) struct Classifier<'a> {
    pub graph: &'a Graph,
    pub ranges: &'a Ranges,
    pub options: &'a CalibratedOptions,
    /// The caller's own.
    pub rules: &'a [Arc<dyn PrecisionRule>],
}

impl Classifier<'_> {
    /// `unchecked` holds the nodes that the check cannot run.
    pub fn pins(&self, flow: &Flow, unchecked: &[NodeId]) -> Pins {
        let unchecked = with_inner_nodes(self.graph, unchecked);
        let hazards = hazards::find(self.graph, flow, self.ranges, self.options);
        flow.units()
            .map(|(id, unit)| (id, self.pin(unit, unchecked[unit.node], hazards[id])))
            .collect()
    }

    fn pin(&self, unit: &Unit, is_unchecked: bool, hazard: Option<Reason>) -> Option<Pin> {
        let node = unit.node;
        if let Some(pin) = self.without_low_form(unit).or_else(|| self.by_request(node)) {
            return Some(pin);
        }
        if is_unchecked {
            return Some(Pin::fp32(Reason::Unchecked));
        }
        if self.is_quantized(node) {
            return Some(Pin::fp32(Reason::Quantized));
        }
        // Another type would draw other numbers from the same seed.
        if self.graph[node].is_random() {
            return Some(Pin::fp32(Reason::Random));
        }
        if let Some(reason) = hazard {
            return Some(Pin::fp32(reason));
        }
        let by_range = unit.followers().find_map(|value| self.by_range(unit, value));
        if let Some(pin) = by_range.or_else(|| self.by_depth(node)) {
            return Some(pin);
        }
        if is_heavy(self.graph, node) { Some(Pin::low(Reason::Heavy)) } else { None }
    }

    fn without_low_form(&self, unit: &Unit) -> Option<Pin> {
        let has_only_fixed_types = unit.has_values() && unit.followers().next().is_none();
        if unit.role != Role::Fp32Only && !has_only_fixed_types {
            return None;
        }
        let is_custom = self.graph[unit.node].op.schema().is_none();
        Some(Pin::fp32(if is_custom { Reason::CustomOperator } else { Reason::NoLowForm }))
    }

    /// What the options or the caller's rules ask for.
    fn by_request(&self, node: NodeId) -> Option<Pin> {
        let Classifier { graph, ranges, options, rules } = *self;
        if let Some(custom) = CustomPrecision::find(&options.custom, &graph[node].op) {
            return Some(Pin::low(Reason::Requested).with_detail(custom.to_string()));
        }
        let first_match = |selectors: &[Selector]| {
            let selector = selectors.iter().find(|selector| selector.matches(graph, node))?;
            Some(format!("it matches {:?}", selector.to_string()))
        };
        if let Some(detail) = first_match(&options.force) {
            return Some(Pin::low(Reason::Requested).with_detail(detail));
        }
        if let Some(detail) = first_match(&options.keep) {
            return Some(Pin::fp32(Reason::Requested).with_detail(detail));
        }
        let facts = NodeFacts { graph, node, ranges };
        Some(match rules.iter().find_map(|rule| rule.decide(&facts))? {
            Verdict::KeepFp32(why) => Pin::fp32(Reason::CallersRule).with_detail(why),
            Verdict::Convert(why) => Pin::low(Reason::CallersRule).with_detail(why),
        })
    }

    /// Whether a node quantizes or dequantizes, or is a product of dequantized operands, which
    /// runtimes fuse into an integer kernel.
    ///
    /// Names play no part. A custom operator that quantizes, such as TensorRT's
    /// `TRT_FP8QuantizeLinear`, is decided before this rule is asked, like any custom operator: it
    /// stays fp32 unless the options give its precisions.
    fn is_quantized(&self, node: NodeId) -> bool {
        let graph = self.graph;
        if graph[node].op.id().quantizes() {
            return true;
        }
        let is_dequantized = |value| graph.made_by(value, Op::DequantizeLinear).is_some();
        is_heavy(graph, node) && graph[node].operands().take(2).all(is_dequantized)
    }

    /// Pins a unit to fp32 if `value`, which it reads or writes, may not fit the low type.
    fn by_range(&self, unit: &Unit, value: ValueId) -> Option<Pin> {
        let name = &self.graph[value].name;
        let peak = self.ranges.peak(value);
        let is_measured = self.ranges.is_measured(value);
        let reason = if self.graph[value].source() == Source::Constant {
            self.weight_problem(unit, value)?
        } else {
            self.activation_problem(value)?
        };
        let detail = if reason == Reason::Unreached {
            format!("nothing bounds {name:?}")
        } else if is_measured {
            format!("{name:?} reaches {peak:.3e}")
        } else {
            format!("{name:?} may reach {peak:.3e}")
        };
        Some(Pin::fp32(reason).with_detail(detail))
    }

    fn weight_problem(&self, unit: &Unit, weight: ValueId) -> Option<Reason> {
        if self.ranges.peak(weight) > self.options.weight_limit() {
            let may_saturate = is_clamp_limit(self.graph, unit.node, weight);
            return if may_saturate { None } else { Some(Reason::WeightRange) };
        }
        // A tiny term of a sum is harmless, but a tiny factor is not.
        if self.underflows(weight) && self.is_factor(unit, weight) {
            return Some(Reason::Underflow);
        }
        None
    }

    fn activation_problem(&self, value: ValueId) -> Option<Reason> {
        let peak = self.ranges.peak(value);
        // The default limit leaves headroom for unseen inputs. A value that the weights bound needs none.
        let needs_no_headroom =
            self.options.activation_max.is_none() && self.ranges.always_fits(value);
        if peak > self.options.activation_limit() && !needs_no_headroom {
            let is_known = peak.is_finite() || self.ranges.is_measured(value);
            return Some(if is_known { Reason::ActivationRange } else { Reason::Unreached });
        }
        if self.underflows(value) { Some(Reason::Underflow) } else { None }
    }

    /// Whether even the largest element is too small for the low type's full precision.
    fn underflows(&self, value: ValueId) -> bool {
        let peak = self.ranges.peak(value);
        peak > 0.0 && peak < self.options.precision.smallest()
    }

    /// Whether the unit multiplies or divides by `value`.
    fn is_factor(&self, unit: &Unit, value: ValueId) -> bool {
        let graph = self.graph;
        if matches!(unit.op(graph), Op::Div | Op::Mul) {
            return true;
        }
        let mut matrices = graph[unit.node].inputs().iter().take(2);
        is_heavy(graph, unit.node) && matrices.any(|&input| input == Some(value))
    }

    fn by_depth(&self, node: NodeId) -> Option<Pin> {
        let limit = self.options.depth_max?;
        let depth = reduction_depth(self.graph, node)?;
        if depth <= limit {
            return None;
        }
        Some(Pin::fp32(Reason::ReductionDepth).with_detail(format!("it sums {depth} terms")))
    }
}

/// The set of `nodes`, and of all nodes in their subgraphs.
fn with_inner_nodes(graph: &Graph, nodes: &[NodeId]) -> NodeTable<bool> {
    let mut all = nodes.to_vec();
    for block in nodes.iter().flat_map(|&node| graph[node].blocks()) {
        graph.walk_into(block, &mut all);
    }
    all.into_iter().map(|node| (node, true)).collect()
}
