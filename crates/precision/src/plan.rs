//! A checked choice of precisions, which can be saved, edited, and applied with no runtime.

use std::collections::{BTreeMap, BTreeSet};

use graphlathe_ir::Name;
use itertools::Itertools;
use xxhash_rust::xxh3::Xxh3;

use crate::fingerprint::hash_text;
use crate::form::Form;
use crate::precision::LowPrecision;
use crate::report::{Decision, PrecisionReport};

/// What stands before the hash of a plan whose check has missed.
const MISSED: &str = "missed:";

/// The precision of each node, with all that is needed to repeat the run that chose them.
/// `docs/precision.md` describes the file.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// The version of the file's format.
    pub plan_version: u32,
    /// The [`fingerprint`](crate::fingerprint()) of the model that it was checked on.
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
    /// The stated limits of inputs, as `NAME=LOW..HIGH`, for a further check.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranges: Vec<String>,
    /// Likewise of dimensions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dims: Vec<String>,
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
    /// The forms of the quantized layers. `precision` and `nodes` are then of what is left in floats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantization: Option<PlannedQuantization>,
}

/// The form of each layer and table.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlannedQuantization {
    /// What was asked for.
    pub precision: LowPrecision,
    /// Whether the weights were fitted to samples, so that applying the plan needs those.
    pub fitted: bool,
    /// One that is not listed is not quantized.
    pub layers: Vec<PlannedNode>,
    /// The layers that do not share the form of others that read their input.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub apart: Vec<Name>,
}

/// The precision of one node.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlannedNode {
    /// As [`Decision::node`] names it.
    pub node: Name,
    /// Its operator. This is only looked at when the plan has to be fitted to other nodes.
    #[serde(default)]
    pub op: String,
    /// `fp32`, the plan's low precision, or that with `-weights` for a node that computes in fp32.
    pub precision: String,
    /// Free text, which the report repeats.
    #[serde(default)]
    pub reason: String,
}

impl Plan {
    /// The newest version of the format, which added quantization. A plan without that is written in
    /// the second, which added nodes with only their weights low.
    pub const VERSION: u32 = 3;

    /// The choices in `report`. The caller fills in the model, the pipeline and the settings, and
    /// then calls [`Plan::sealed`].
    pub fn of(report: &PrecisionReport) -> Plan {
        let planned = |decision: &Decision| PlannedNode {
            node: decision.node.clone(),
            op: decision.op.clone(),
            precision: decision.precision(report.precision),
            reason: decision.why.clone(),
        };
        let nodes = report.decisions.iter().map(planned).collect_vec();
        Plan {
            plan_version: Plan::VERSION - 1,
            precision: report.precision,
            generated_inputs: report.generated_inputs,
            fused_model: Some(hash_of_entries(&nodes)),
            nodes,
            peaks: report.peaks.clone(),
            ..Plan::default()
        }
    }

    /// Likewise for a quantization, and for what it left in floats if that was converted.
    pub fn quantized(layers: PlannedQuantization, rest: Option<&PrecisionReport>) -> Plan {
        let only_layers = || Plan { precision: layers.precision, ..Plan::default() };
        let rest = rest.map_or_else(only_layers, Plan::of);
        Plan { plan_version: Plan::VERSION, quantization: Some(layers), ..rest }
    }

    /// Whether it was made to hold on an envelope. One of the first version only knew its samples.
    pub(crate) fn has_envelope(&self) -> bool {
        self.plan_version > 1
    }

    /// Records that the plan, as it is now, has been checked.
    pub fn sealed(self) -> Plan {
        Plan { checked: self.hash_of_choices(), ..self }
    }

    /// Records that the plan, as it is now, has missed its check.
    pub fn marked_as_missed(self) -> Plan {
        Plan { checked: format!("{MISSED}{}", self.hash_of_choices()), ..self }
    }

    /// Whether it has missed its check, and has not been edited since.
    pub fn has_missed(&self) -> bool {
        self.checked.strip_prefix(MISSED) == Some(&self.hash_of_choices())
    }

    /// Whether anything that decides the result has changed since [`Plan::sealed`]. The reasons do
    /// not count.
    pub fn is_edited(&self) -> bool {
        self.checked != self.hash_of_choices()
    }

    /// Whether the plan was made for exactly these nodes, each given by its name and its operator.
    pub(crate) fn is_for<'a>(&self, nodes: impl Iterator<Item = (&'a Name, &'a str)>) -> bool {
        let hash = hash_of_nodes(nodes);
        match &self.fused_model {
            Some(recorded) => hash == *recorded,
            None => hash == hash_of_entries(&self.nodes),
        }
    }

    /// Saved plans hold this hash, so it must stay the same in every release.
    fn hash_of_choices(&self) -> String {
        let hash = &mut Xxh3::new();
        let names = |form: Form| {
            let precision = form.spelled(self.precision);
            let entries = self.nodes.iter().filter(move |entry| entry.precision == precision);
            entries.map(|entry| &entry.node).collect::<BTreeSet<_>>()
        };
        for name in names(Form::Low) {
            hash_text(hash, name);
        }
        for name in names(Form::Stored) {
            hash_text(hash, &format!("weights of {name}"));
        }
        for number in [self.opset, self.max_ir_version, self.stop_after.map(|count| count as i64)] {
            hash.update(&number.unwrap_or(-1).to_le_bytes());
        }
        hash_text(hash, &self.pipeline);
        hash_text(hash, &self.precision.to_string());
        hash_text(hash, &self.generated_inputs.to_string());
        for name in self.target.iter().chain(&self.skip) {
            hash_text(hash, name);
        }
        for (name, peak) in &self.peaks {
            hash_text(hash, name);
            hash.update(&peak.to_le_bytes());
        }
        if let Some(PlannedQuantization { fitted, layers, apart, .. }) = &self.quantization {
            hash_text(hash, &fitted.to_string());
            for (name, form) in layers.iter().map(|layer| (&layer.node, &layer.precision)).sorted()
            {
                hash_text(hash, name);
                hash_text(hash, form);
            }
            apart.iter().for_each(|name| hash_text(hash, name));
        }
        format!("{:016x}", hash.digest())
    }
}

fn hash_of_entries(entries: &[PlannedNode]) -> String {
    hash_of_nodes(entries.iter().map(|entry| (&entry.node, entry.op.as_str())))
}

/// A hash of names and operators, whatever their order.
fn hash_of_nodes<'a>(nodes: impl Iterator<Item = (&'a Name, &'a str)>) -> String {
    let hash = &mut Xxh3::new();
    for (name, op) in nodes.sorted() {
        hash_text(hash, name);
        hash_text(hash, op);
    }
    format!("{:016x}", hash.digest())
}
