//! What a run did, as data and as a summary for people.

use std::fmt;

use graphlathe_check::{Comparison, OutputError};
use graphlathe_inspect::{ByteCount, printable};
use graphlathe_ir::Model;
use graphlathe_precision::PrecisionReport;
use graphlathe_rewrite::Findings;
use graphlathe_rewrite::manager::{PassRecord, Size};
use itertools::Itertools;

/// How many of the most frequent rewrites the summary names.
const NAMED_REWRITES: usize = 8;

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
    /// `None` unless the pipeline changed the precision.
    pub precision: Option<PrecisionReport>,
    /// `None` if the model was not run.
    pub check: Option<Comparison>,
    /// If a plan was applied: whether its precisions are the ones that were checked.
    pub plan_is_unedited: Option<bool>,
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

fn change<T: fmt::Display>(before: T, after: T) -> String {
    let (before, after) = (before.to_string(), after.to_string());
    if before == after { before } else { format!("{before} -> {after}") }
}

/// Sentences, each with a label that may be empty.
type Lines = Vec<(String, String)>;

fn row(lines: &mut Lines, label: &str, text: impl fmt::Display) {
    lines.push((label.into(), text.to_string()));
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines()
            .iter()
            .try_for_each(|(label, text)| writeln!(f, "{label:<10} {}", printable(text)))
    }
}

impl Report {
    pub(crate) fn lines(&self) -> Lines {
        let mut all = Lines::new();
        let lines = &mut all;
        let (before, after) = (&self.before, &self.after);
        let weights = |summary: &Summary| ByteCount(summary.size.constant_bytes as u64);
        row(lines, "nodes", change(before.size.nodes, after.size.nodes));
        row(lines, "weights", change(weights(before), weights(after)));
        if let Some((old, new)) = before.opset.or(after.opset).zip(after.opset) {
            let why = self
                .findings
                .opset_raised_for
                .as_ref()
                .map(|cause| format!(" for {cause}"))
                .unwrap_or_default();
            row(
                lines,
                "opset",
                format!(
                    "{}{why} (IR version {})",
                    change(old, new),
                    change(before.ir_version, after.ir_version)
                ),
            );
        }
        let mut rewrites =
            self.findings.rewrites.iter().sorted_by_key(|(_, count)| std::cmp::Reverse(**count));
        let named = rewrites
            .by_ref()
            .take(NAMED_REWRITES)
            .map(|(rule, count)| format!("{rule} {count}"))
            .collect_vec();
        let others =
            Some(rewrites.map(|(_, count)| count).sum::<usize>()).filter(|&others| others > 0);
        if !named.is_empty() {
            row(
                lines,
                "rewrites",
                named
                    .into_iter()
                    .chain(others.map(|others| format!("others {others}")))
                    .format(", "),
            );
        }
        self.findings.last_rewrite.iter().for_each(|rewrite| row(lines, "last", rewrite));
        self.precision.iter().for_each(|precision| add_precision(lines, precision));
        match &self.check {
            Some(check) => {
                row(lines, "checked", check.summary());
                check
                    .worst()
                    .map(OutputError::details)
                    .iter()
                    .filter(|rows| !rows.is_empty())
                    .for_each(|rows| row(lines, "", rows));
            }
            None if self.plan_was_fitted => row(
                lines,
                "checked",
                "NOT RUN: the plan was made under other rules, and has been fitted to today's nodes; add --calibration to check it",
            ),
            None if self.plan_is_unedited == Some(true) => {
                row(lines, "checked", "when the plan was saved, on a model with this one's hash")
            }
            None if self.plan_is_unedited.is_some() => row(
                lines,
                "checked",
                "NOT RUN: the plan has been edited since its check; add --calibration to check it",
            ),
            None if self.passes.is_empty() => row(lines, "checked", "by the verifier"),
            None => row(
                lines,
                "checked",
                "by the verifier and each rewrite's preconditions; the model was not run (see --verify)",
            ),
        }
        self.findings.notes.iter().for_each(|note| row(lines, "note", note));
        all
    }
}

fn add_precision(lines: &mut Lines, report: &PrecisionReport) {
    let share = report.low_weight_share.map(|share| {
        format!(", {:.1}% of the multiplied weights", (1000.0 * share).floor() / 10.0)
    });
    let (low, all, casts) = (report.low_nodes, report.decisions.len(), report.casts);
    match low {
        0 => row(
            lines,
            &report.precision.to_string(),
            format!("NOTHING was converted: none of the {all} fp32 nodes can safely gain from it"),
        ),
        _ => row(
            lines,
            &report.precision.to_string(),
            format!("{low} of {all} float nodes{}; casts: {casts}", share.unwrap_or_default()),
        ),
    }
    if low > 0 && report.low_weight_share.is_some_and(|share| share < 0.25) {
        row(lines, "", "LITTLE was converted: most of the work is still done in fp32");
    }
    let wide = report
        .decisions
        .iter()
        .filter(|decision| !decision.low)
        .into_group_map_by(|decision| decision.reason);
    for (index, (reason, nodes)) in wide
        .iter()
        .sorted_by_key(|(reason, nodes)| (std::cmp::Reverse(nodes.len()), **reason))
        .enumerate()
    {
        let text = format!(
            "{:>4}  {}, such as {} {:?}",
            nodes.len(),
            reason.phrase(),
            nodes[0].op,
            nodes[0].node
        );
        row(lines, if index == 0 { "fp32" } else { "" }, text);
    }
}
