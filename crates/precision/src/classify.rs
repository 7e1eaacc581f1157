//! The rules that pin a unit to one form. The first rule that applies decides.

use std::sync::Arc;

use graphlathe_ir::{Graph, NodeId, NodeTable, Op, Source, ValueId};
use graphlathe_rewrite::matchers::sizes::reduction_depth;
use graphlathe_rewrite::{Arithmetic, Legality};

use crate::flow::{Flow, Role, Unit};
use crate::form::{Pin, Pins};
use crate::hazards::{self, is_clamp_limit};
use crate::limits::CalibratedOptions;
use crate::options::PrecisionOptions;
use crate::precision::LowPrecision;
use crate::ranges::Ranges;
use crate::reason::Reason;
use crate::rule::{NodeFacts, PrecisionRule, Verdict};
use crate::selector::{CustomPrecision, Selector};
use crate::unchecked::Unchecked;
use crate::work::is_heavy;
use crate::{quantized, weights};

/// A sum that is rounded this often has the error of about two roundings.
const MAX_ROUNDINGS: i64 = 8;

/// What the rules look at.
pub(crate) struct Classifier<'a> {
    pub graph: &'a Graph,
    pub ranges: &'a Ranges,
    pub options: &'a CalibratedOptions,
    pub arithmetic: &'a Arithmetic,
    /// The caller's own.
    pub rules: &'a [Arc<dyn PrecisionRule>],
}

impl Classifier<'_> {
    /// For each node, what the user has asked for, or else the rule that keeps it from being quantized.
    pub fn for_quantization(
        graph: &Graph,
        ranges: &Ranges,
        options: &PrecisionOptions,
        legality: &Legality,
        rules: &[Arc<dyn PrecisionRule>],
        unchecked: &Unchecked,
    ) -> NodeTable<Option<Pin>> {
        // Scales give it any range, so its hazards are those of bf16.
        let options = PrecisionOptions { precision: LowPrecision::Bf16, ..options.clone() };
        let options = &CalibratedOptions { options, generated_inputs: false };
        let flow = Flow::new(graph, legality, options);
        let hazards = hazards::find(graph, &flow, ranges, options);
        let arithmetic = &legality.target().arithmetic;
        let classifier = Classifier { graph, ranges, options, arithmetic, rules };
        let pin = |(id, unit): (_, &Unit)| {
            let reason = unchecked.reason(unit.node).or(hazards[id]);
            let by_rule = || reason.map(Pin::fp32).or_else(|| classifier.by_depth(unit.node));
            (unit.node, classifier.by_request(unit.node).or_else(by_rule))
        };
        flow.units().map(pin).collect()
    }

    pub fn pins(&self, flow: &Flow, unchecked: &Unchecked) -> Pins {
        let hazards = hazards::find(self.graph, flow, self.ranges, self.options);
        let pin =
            |(id, unit): (_, &Unit)| (id, self.pin(unit, unchecked.reason(unit.node), hazards[id]));
        let mut pins = flow.units().map(pin).collect();
        quantized::keep_together(self.graph, flow, &mut pins);
        pins
    }

    fn pin(&self, unit: &Unit, unchecked: Option<Reason>, hazard: Option<Reason>) -> Option<Pin> {
        let (graph, node) = (self.graph, unit.node);
        if let Some(pin) = self.without_low_form(unit) {
            let is_for_target = pin.reason == Reason::NoLowForm && self.computes_apart();
            let is_free = unchecked.or(hazard).is_none() && self.by_request(node).is_none();
            let may_store = is_for_target && is_free;
            return Some(if may_store { self.stored_if_possible(unit, pin) } else { pin });
        }
        if let Some(pin) = self.by_request(node) {
            return Some(pin);
        }
        if let Some(reason) = unchecked {
            return Some(Pin::fp32(reason));
        }
        // A custom operator that quantizes, such as TensorRT's `TRT_FP8QuantizeLinear`, has been
        // decided above like any other.
        let quantizes = graph[node].op.id().quantizes();
        if quantizes && !quantized::has_half_form(graph, node) {
            return Some(Pin::fp32(Reason::Quantized));
        }
        // Another type would draw other numbers from the same seed.
        if graph[node].is_random() {
            return Some(Pin::fp32(Reason::Random));
        }
        if let Some(reason) = hazard {
            return Some(Pin::fp32(reason));
        }
        if self.arithmetic.only_stores_halves {
            let pin = Pin::fp32(Reason::Target);
            return Some(if quantizes { pin } else { self.stored_if_possible(unit, pin) });
        }
        if let Some(pin) = unit.followers().find_map(|value| self.by_range(unit, value)) {
            return Some(if self.may_store_low(unit, pin.reason) { pin.stored() } else { pin });
        }
        if let Some(pin) = self.by_depth(node) {
            return Some(pin);
        }
        let is_fp16 = self.options.precision == LowPrecision::Fp16;
        let is_inexact = self.arithmetic.inexact_in_fp16.contains(&graph[node].kind())
            || self.arithmetic.may_lose_coordinates(graph, node);
        if is_fp16 && is_inexact {
            return Some(self.stored_if_possible(unit, Pin::fp32(Reason::InexactKernel)));
        }
        if is_fp16 && self.has_unchecked_low_sum(node) {
            return Some(self.stored_if_possible(unit, Pin::fp32(Reason::LowSum)));
        }
        if quantizes {
            return Some(Pin::low(Reason::Quantized));
        }
        if is_heavy(graph, node) { Some(Pin::low(Reason::Heavy)) } else { None }
    }

    /// Whether the weights of a unit can be low though its values are out of range. A limit that the
    /// user has set is a request for fp32.
    fn may_store_low(&self, unit: &Unit, reason: Reason) -> bool {
        let is_for_values = matches!(reason, Reason::ActivationRange | Reason::Underflow);
        is_for_values && self.has_storable_weights(unit) && self.options.activation_max.is_none()
    }

    fn has_storable_weights(&self, unit: &Unit) -> bool {
        weights::storable(self.graph, self.ranges, self.options, unit).next().is_some()
    }

    fn stored_if_possible(&self, unit: &Unit, pin: Pin) -> Pin {
        if self.has_storable_weights(unit) { pin.stored() } else { pin }
    }

    /// Whether the target has an arithmetic of its own, and so is asked for a small file too.
    fn computes_apart(&self) -> bool {
        *self.arithmetic != Arithmetic::default()
    }

    /// Whether the target keeps the node's sum in fp16, and the check would not show what that loses.
    /// It does for a product of a fixed length. Any other sum must be short, and must not overflow.
    fn has_unchecked_low_sum(&self, node: NodeId) -> bool {
        let op = self.graph[node].kind();
        let Some(terms) = self.arithmetic.terms_per_rounding(op) else {
            // The runtime's own operators multiply as its MatMul does.
            let op = self.graph[node].op.id();
            let is_own_product =
                !op.is_standard() && (op.is_any_product() || op.is_any_attention());
            return is_own_product && self.arithmetic.terms_per_rounding(Op::MatMul).is_some();
        };
        if op.is_attention() {
            return false;
        }
        let Some(depth) = reduction_depth(self.graph, node) else { return true };
        if op.is_linear_layer() {
            return false;
        }
        let largest_term = match self.graph[node].input(0) {
            Some(x) if op != Op::Softmax => self.ranges.peak(x),
            _ => 1.0,
        };
        depth > MAX_ROUNDINGS * terms
            || largest_term * depth as f32 > self.options.activation_limit()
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
        let Classifier { graph, ranges, options, rules, .. } = *self;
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
        let op = unit.op(graph);
        if op.quantizes() || matches!(op, Op::Div | Op::MsMatMulNBits | Op::Mul) {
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
