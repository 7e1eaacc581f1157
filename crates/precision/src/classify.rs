//! The rules that pin a unit to one precision. The first that has something to say decides.

use std::sync::Arc;

use graphlathe_ir::{Graph, NodeId, Op, Source, ValueId};
use graphlathe_rewrite::Matching;

use super::flow::{Flow, Role, Unit};
use super::hazards::{self, is_limit};
use super::options::PrecisionOptions;
use super::ranges::Ranges;
use super::report::Reason;
use super::selector::{NodeFacts, PrecisionRule, Selector, Verdict};
use super::work::{is_heavy, reduction_depth};

#[derive(Clone, Debug)]
pub(super) struct Pin {
    pub low: bool,
    pub reason: Reason,
    pub detail: Option<String>,
}

fn wide(reason: Reason, detail: Option<String>) -> Pin {
    Pin { low: false, reason, detail }
}

/// `unchecked` holds the nodes that the check cannot run.
pub(super) fn classify(
    graph: &Graph,
    flow: &Flow,
    ranges: &Ranges,
    unchecked: &[NodeId],
    options: &PrecisionOptions,
    rules: &[Arc<dyn PrecisionRule>],
) -> Vec<Option<Pin>> {
    let mut is_unchecked = vec![false; graph.node_capacity()];
    let mut nodes = unchecked.to_vec();
    unchecked
        .iter()
        .flat_map(|&node| graph[node].blocks())
        .for_each(|block| graph.walk_into(block, &mut nodes));
    nodes.into_iter().for_each(|node| is_unchecked[node.index()] = true);

    let classifier = Classifier { graph, ranges, options, rules };
    let pin = |(unit, hazard): (&Unit, Option<Reason>)| {
        (classifier.impossible(unit))
            .or_else(|| classifier.requested(unit))
            .or_else(|| is_unchecked[unit.node.index()].then(|| wide(Reason::Unchecked, None)))
            .or_else(|| classifier.by_nature(unit))
            .or_else(|| hazard.map(|reason| wide(reason, None)))
            .or_else(|| unit.followers().find_map(|value| classifier.by_range(unit, value)))
            .or_else(|| classifier.by_depth(unit))
            .or_else(|| {
                is_heavy(graph, unit.node).then_some(Pin {
                    low: true,
                    reason: Reason::Heavy,
                    detail: None,
                })
            })
    };
    flow.units.iter().zip(hazards::find(graph, flow, ranges, options)).map(pin).collect()
}

struct Classifier<'a> {
    graph: &'a Graph,
    ranges: &'a Ranges,
    options: &'a PrecisionOptions,
    rules: &'a [Arc<dyn PrecisionRule>],
}

impl Classifier<'_> {
    fn impossible(&self, unit: &Unit) -> Option<Pin> {
        let reason = if self.graph[unit.node].op.schema().is_some() {
            Reason::NoLowForm
        } else {
            Reason::CustomOperator
        };
        let only_fixed = unit.followers().next().is_none() && unit.has_values();
        (unit.role == Role::WideOnly || only_fixed).then(|| wide(reason, None))
    }

    fn requested(&self, unit: &Unit) -> Option<Pin> {
        let by = |selectors: &[Selector], low| {
            let selector =
                selectors.iter().find(|selector| selector.matches(self.graph, unit.node))?;
            Some(Pin {
                low,
                reason: Reason::Requested,
                detail: Some(format!("it matches {:?}", selector.to_string())),
            })
        };
        let facts = NodeFacts { graph: self.graph, node: unit.node, ranges: self.ranges };
        let by_rule = || match self.rules.iter().find_map(|rule| rule.decide(&facts))? {
            Verdict::KeepFp32(why) => Some(wide(Reason::CallersRule, Some(why))),
            Verdict::Convert(why) => {
                Some(Pin { low: true, reason: Reason::CallersRule, detail: Some(why) })
            }
        };
        let given =
            self.options.custom.iter().find(|given| given.is_for(&self.graph[unit.node].op));
        let given = given.map(|given| Pin {
            low: true,
            reason: Reason::Requested,
            detail: Some(given.to_string()),
        });
        given
            .or_else(|| by(&self.options.force, true))
            .or_else(|| by(&self.options.keep, false))
            .or_else(by_rule)
    }

    fn by_nature(&self, unit: &Unit) -> Option<Pin> {
        let (graph, node) = (self.graph, &self.graph[unit.node]);
        // Runtimes fuse these with their quantized operands into integer kernels.
        let dequantized = |value| graph.made_by(value, Op::DequantizeLinear).is_some();
        let all_quantized = is_heavy(graph, unit.node) && node.operands().take(2).all(dequantized);
        if node.op.name().contains("uantize") || all_quantized {
            return Some(wide(Reason::Quantized, None));
        }
        // Other types would draw other numbers from the same seed.
        node.is_random().then(|| wide(Reason::Random, None))
    }

    fn by_range(&self, unit: &Unit, value: ValueId) -> Option<Pin> {
        let (graph, peak) = (self.graph, self.ranges.peak(value));
        let is_weight = graph[value].source() == Source::Constant;
        let limit =
            if is_weight { self.options.weight_limit() } else { self.options.activation_limit() };
        // A tiny term of a sum is harmless, but a tiny factor is not.
        let scales = is_heavy(graph, unit.node)
            && graph[unit.node].inputs().iter().take(2).any(|&input| input == Some(value));
        let matters = !is_weight || scales || matches!(unit.op(graph), Op::Div | Op::Mul);
        // Headroom is for the unknown, so a value that the weights bound needs none.
        let is_proved =
            self.options.activation_max.is_none() && !is_weight && self.ranges.always_fits(value);
        let reason = if peak > limit && !is_proved {
            match (is_weight, peak.is_finite() || self.ranges.is_measured(value)) {
                (true, _) if is_limit(graph, unit.node, value) => return None,
                (true, _) => Reason::WeightRange,
                (false, true) => Reason::ActivationRange,
                (false, false) => {
                    return Some(wide(
                        Reason::Unreached,
                        Some(format!("nothing bounds {:?}", graph[value].name)),
                    ));
                }
            }
        } else if matters && peak > 0.0 && peak < self.options.precision.smallest() {
            Reason::Underflow
        } else {
            return None;
        };
        let verb = if self.ranges.is_measured(value) { "reaches" } else { "may reach" };
        Some(wide(reason, Some(format!("{:?} {verb} {peak:.3e}", graph[value].name))))
    }

    fn by_depth(&self, unit: &Unit) -> Option<Pin> {
        let depth = self.options.depth_max.and_then(|limit| {
            reduction_depth(self.graph, unit.node).filter(|&depth| depth > limit)
        })?;
        Some(wide(Reason::ReductionDepth, Some(format!("it sums {depth} terms"))))
    }
}
