//! A checked choice of precisions, which can be saved, edited, and applied with no runtime.

use std::collections::BTreeMap;

use graphlathe_ir::{Graph, Name, Op};
use graphlathe_rewrite::{Context, Error};
use itertools::{Itertools, izip};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::Xxh3;

use super::classify::Pin;
use super::fingerprint::text;
use super::flow::{Flow, Role};
use super::options::{LowPrecision, PrecisionOptions};
use super::ranges::Ranges;
use super::report::{PrecisionReport, Reason, unit_names};

/// `docs/precision.md` describes the file.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// The version of the file's format.
    pub plan_version: u32,
    /// The [`fingerprint`](super::fingerprint()) of the model that it was checked on.
    pub model: String,
    /// The pipeline that made it, which is run again to apply it.
    pub pipeline: String,
    /// The name of the run's target. This and the next four fields restore the run's settings.
    pub target: Option<String>,
    /// The opset that was asked for.
    pub opset: Option<i64>,
    /// The limit on the IR version.
    pub max_ir_version: Option<i64>,
    /// The passes and rules that were left out.
    #[serde(default)]
    pub skip: Vec<String>,
    /// The limit on optional rewrites.
    pub stop_after: Option<usize>,
    /// The type that nodes are converted to.
    pub precision: LowPrecision,
    /// Whether it was calibrated and checked on made-up inputs.
    pub generated_inputs: bool,
    /// A hash of the plan as it was checked, which shows whether it has been edited.
    pub checked: String,
    /// A hash of the nodes that the pipeline gave. Other rules give other nodes, to which the plan
    /// is then fitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fused_model: Option<String>,
    /// A node that is not listed stays fp32.
    pub nodes: Vec<PlannedNode>,
    /// The largest magnitudes that calibration saw, from which masks and rescaling are worked out again.
    pub peaks: BTreeMap<Name, f32>,
}

/// The precision of one node.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlannedNode {
    /// As [`Decision::node`](super::Decision::node) names it.
    pub node: Name,
    /// Only looked at where other rules have given other nodes.
    #[serde(default)]
    pub op: String,
    /// `fp32`, or the plan's low precision.
    pub precision: String,
    /// Free text, which the report repeats.
    #[serde(default)]
    pub reason: String,
}

impl Plan {
    /// The version of the format that is written.
    pub const VERSION: u32 = 1;

    /// The caller fills in the model, the pipeline and the settings, and then calls [`Plan::sealed`].
    pub fn of(report: &PrecisionReport) -> Plan {
        let node = |decision: &super::Decision| PlannedNode {
            node: decision.node.clone(),
            op: decision.op.clone(),
            precision: if decision.low { report.precision.to_string() } else { "fp32".into() },
            reason: decision.why.clone(),
        };
        Plan {
            plan_version: Plan::VERSION,
            model: String::new(),
            pipeline: String::new(),
            target: None,
            opset: None,
            max_ir_version: None,
            skip: Vec::new(),
            stop_after: None,
            precision: report.precision,
            generated_inputs: report.distrusts_samples,
            checked: String::new(),
            fused_model: Some(hash_of_nodes(
                report.decisions.iter().map(|d| (&d.node, d.op.as_str())),
            )),
            nodes: report.decisions.iter().map(node).collect(),
            peaks: report.peaks.clone(),
        }
    }

    /// Records that the plan, as it is now, has been checked.
    pub fn sealed(self) -> Plan {
        Plan { checked: self.choices(), ..self }
    }

    /// Whether anything that decides the result has changed since [`Plan::sealed`]. The reasons do
    /// not count.
    pub fn is_edited(&self) -> bool {
        self.checked != self.choices()
    }

    fn choices(&self) -> String {
        let mut hash = Xxh3::new();
        let low: std::collections::BTreeSet<_> = self
            .nodes
            .iter()
            .filter(|node| node.precision != "fp32")
            .map(|node| &node.node)
            .collect();
        low.into_iter().for_each(|name| text(&mut hash, name));
        let numbers = [self.opset, self.max_ir_version, self.stop_after.map(|count| count as i64)];
        numbers.iter().for_each(|number| hash.update(&number.unwrap_or(-1).to_le_bytes()));
        let words =
            [&self.pipeline, &self.precision.to_string(), &self.generated_inputs.to_string()];
        words
            .into_iter()
            .chain(&self.target)
            .chain(&self.skip)
            .for_each(|word| text(&mut hash, word));
        for (name, peak) in &self.peaks {
            text(&mut hash, name);
            hash.update(&peak.to_le_bytes());
        }
        format!("{:016x}", hash.digest())
    }

    pub(super) fn restore(
        &self,
        graph: &Graph,
        ranges: &mut Ranges,
        options: &mut PrecisionOptions,
    ) {
        options.distrusts_samples = self.generated_inputs;
        for value in graph.values() {
            self.peaks
                .get(&graph[value].name)
                .into_iter()
                .for_each(|&peak| ranges.set_measured(value, peak));
        }
    }

    /// A pin for each unit. If the plan was made for other nodes, it is fitted to these, with a note.
    pub(super) fn pins(
        &self,
        graph: &Graph,
        flow: &Flow,
        was_fitted: &std::cell::Cell<bool>,
        context: &mut Context<'_>,
    ) -> Result<Vec<Option<Pin>>, Error> {
        let refuse = |node: &Name, problem: &str| {
            Err(Error::Refused(format!("the plan's node {node:?} {problem}")))
        };
        let names = unit_names(graph, flow);
        let ops = flow.units.iter().map(|unit| graph[unit.node].op.to_string()).collect_vec();
        let units: FxHashMap<&Name, usize> = names.iter().zip(0..).collect();
        let is_current = self.is_for(flow, &names, &ops);
        let mut pins = vec![None; flow.units.len()];
        for PlannedNode { node, op, precision, reason } in &self.nodes {
            let low = *precision == self.precision.to_string();
            if !low && precision != "fp32" {
                return refuse(
                    node,
                    &format!("has the precision {precision:?}, not fp32 or {}", self.precision),
                );
            }
            let unit = units.get(node).copied();
            let has_low_form = |unit: usize| flow.units[unit].role != Role::WideOnly;
            match unit {
                None if is_current => return refuse(node, "is not in the model"),
                None => {}
                Some(unit) if pins[unit].is_some() => return refuse(node, "is listed twice"),
                Some(unit) if is_current && low && !has_low_form(unit) => {
                    return refuse(node, &format!("has no {} form", self.precision));
                }
                Some(unit) => {
                    // What is left of a node that is no longer fused has its name, but was never checked.
                    let is_same = is_current || op.is_empty() || *op == ops[unit];
                    let detail = Some(reason.clone()).filter(|text| is_same && !text.is_empty());
                    pins[unit] = Some(Pin {
                        low: low && is_same && has_low_form(unit),
                        reason: Reason::Plan,
                        detail,
                    });
                }
            }
        }
        let unknown = self.nodes.iter().filter(|entry| !units.contains_key(&entry.node));
        let unknown = unknown.map(|entry| format!("{:?}", entry.node)).collect_vec();
        if !unknown.is_empty() {
            let (count, some) = (unknown.len(), unknown.iter().take(5).join(", "));
            context.note(format!(
                "{count} of the plan's entries name no node, and are ignored: {some}"
            ));
        }
        was_fitted.set(!is_current);
        pin_unlisted(graph, flow, &mut pins, is_current);
        Ok(pins)
    }

    /// Whether the pipeline has given the nodes that it gave when the plan was made.
    fn is_for(&self, flow: &Flow, names: &[Name], ops: &[String]) -> bool {
        let nodes = izip!(&flow.units, names, ops).filter(|(unit, ..)| unit.has_values());
        let nodes = hash_of_nodes(nodes.map(|(_, name, op)| (name, op.as_str())));
        let listed = || hash_of_nodes(self.nodes.iter().map(|node| (&node.node, node.op.as_str())));
        nodes == self.fused_model.clone().unwrap_or_else(listed)
    }
}

/// A node that is not listed stays fp32, unless other rules added it to move converted data.
fn pin_unlisted(graph: &Graph, flow: &Flow, pins: &mut [Option<Pin>], is_current: bool) {
    for (index, unit) in flow.units.iter().enumerate() {
        let is_low = |value| {
            let pin = flow.writer(value).and_then(|(writer, _)| pins[writer].as_ref());
            pin.is_some_and(|pin| pin.low)
        };
        let low = !is_current
            && unit.role == Role::Node
            && Op::moves_data(unit.op(graph))
            && unit.operands().all(is_low);
        pins[index].get_or_insert(Pin { low, reason: Reason::Plan, detail: None });
    }
}

fn hash_of_nodes<'a>(nodes: impl Iterator<Item = (&'a Name, &'a str)>) -> String {
    let mut hash = Xxh3::new();
    for (name, op) in nodes.sorted() {
        text(&mut hash, name);
        text(&mut hash, op);
    }
    format!("{:016x}", hash.digest())
}
