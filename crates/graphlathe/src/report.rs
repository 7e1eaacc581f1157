//! What a run did, as data.

use std::collections::BTreeMap;

use graphlathe_check::Comparison;
use graphlathe_ir::Model;
use graphlathe_precision::{PrecisionReport, QuantizationReport};
use graphlathe_rewrite::manager::{PassRecord, Size};
use graphlathe_rewrite::{Findings, Spelling};

use crate::format::Format;

/// What a run did. It displays as the command's summary.
#[derive(Debug, serde::Serialize)]
pub struct Report {
    /// As `transform --passes` takes it.
    pub pipeline: String,
    /// The model that was given.
    pub before: Summary,
    /// The result.
    pub after: Summary,
    /// Each run of a pass in order, and then the check.
    pub passes: Vec<PassRecord>,
    /// What the passes rewrote, and what they have to say.
    #[serde(flatten)]
    pub findings: Findings,
    /// Whether a plan was made under rules that gave other nodes, and had to be fitted to these.
    pub plan_was_fitted: bool,
    /// `None` unless the pipeline quantized.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantization: Option<QuantizationReport>,
    /// `None` unless the pipeline converted to fp16 or bf16.
    pub precision: Option<PrecisionReport>,
    /// `None` if the model was not run.
    pub check: Option<Comparison>,
    /// If a plan was applied: whether its precisions are the ones that were checked.
    pub plan_is_unedited: Option<bool>,
    /// The oldest runtime and device on which the result is known to be right, for a named target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs: Option<String>,
    /// What a back end then made of the result, for a format that has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lowering: Option<Lowering>,
    /// What the run has left of a limit on rewrites.
    #[serde(skip)]
    pub(crate) rewrites_left: Option<usize>,
    #[serde(skip)]
    pub(crate) spelling: Option<Spelling>,
}

/// What a back end made of a result. Its passes and its trace are among those of the [`Report`].
#[derive(Debug, serde::Serialize)]
pub struct Lowering {
    /// What was written.
    pub format: Format,
    /// The back end's pipeline.
    pub pipeline: String,
    /// The model that was written.
    pub after: Size,
    /// How often each rule was applied.
    pub rewrites: BTreeMap<&'static str, usize>,
    /// The lowered model against the result; `None` if it was not run.
    pub check: Option<Comparison>,
}

/// A model in a few numbers.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Summary {
    /// Its nodes and weights.
    #[serde(flatten)]
    pub size: Size,
    /// Of the standard domain; `None` if the model does not import that.
    pub opset: Option<i64>,
    /// The version of the ONNX file format.
    pub ir_version: i64,
}

impl Summary {
    /// Counts without reading any weight.
    pub fn of(model: &Model) -> Summary {
        Summary { size: Size::of(model), opset: model.opset(), ir_version: model.info.ir_version }
    }
}

impl Report {
    /// Adds to each note what the user could do about it, in the words of one interface.
    pub fn spell_remedies(&mut self, spell: Spelling) {
        for note in &mut self.findings.notes {
            note.spell_remedy(spell);
        }
        self.spelling = Some(spell);
    }

    /// Takes in the report of the back end's run on the result.
    pub(crate) fn add_lowering(&mut self, format: Format, mut lowering: Report) {
        self.passes.append(&mut lowering.passes);
        self.findings.trace.append(&mut lowering.findings.trace);
        if lowering.findings.last_rewrite.is_some() {
            self.findings.last_rewrite = lowering.findings.last_rewrite;
        }
        self.lowering = Some(Lowering {
            format,
            pipeline: lowering.pipeline,
            after: lowering.after.size,
            rewrites: lowering.findings.rewrites,
            check: lowering.check,
        });
    }
}
