//! A report as a summary for people.

use std::cmp::Reverse;
use std::fmt;

use graphlathe_check::Comparison;
use graphlathe_inspect::{ByteCount, printable};
use graphlathe_precision::{PrecisionReport, QuantizationReport, UsualLevel};
use graphlathe_rewrite::{Note, Remedy};
use itertools::Itertools;

use crate::report::{Lowering, Report};

/// How many of the most frequent rewrites the summary names.
const NAMED_REWRITES: usize = 8;
/// Below this share of the weights of matrix products, a conversion gains little.
const SMALL_SHARE: f64 = 0.25;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, text) in self.lines() {
            writeln!(f, "{label:<10} {}", printable(&text))?;
        }
        Ok(())
    }
}

/// Sentences, each with a label that may be empty.
#[derive(Default)]
struct Lines(Vec<(String, String)>);

impl Report {
    pub(crate) fn lines(&self) -> Vec<(String, String)> {
        let mut lines = Lines::default();
        lines.add_sizes(self);
        lines.add_rewrites(self);
        if let Some(quantization) = &self.quantization {
            lines.add_quantization(quantization);
        }
        if let Some(precision) = &self.precision {
            lines.add_precision(precision);
        }
        match &self.check {
            Some(check) => lines.add_check(check),
            None => lines.add("checked", self.why_not_run()),
        }
        if let Some(needs) = &self.needs {
            lines.add("needs", needs);
        }
        if let Some(lowering) = &self.lowering {
            lines.add_lowering(lowering);
        }
        for note in &self.findings.notes {
            lines.add("note", note);
        }
        lines.0
    }

    /// What has been checked of a result that was not run.
    fn why_not_run(&self) -> Note {
        let (text, remedy) = match self.plan_is_unedited {
            _ if self.plan_was_fitted => (
                "NOT RUN: the plan was made under other rules, and has been fitted to today's nodes; checking it needs samples",
                Remedy::Samples,
            ),
            Some(true) => return "when the plan was saved, on a model with this one's hash".into(),
            Some(false) => (
                "NOT RUN: the plan has been edited since its check; checking it again needs samples",
                Remedy::Samples,
            ),
            None if self.pipeline.is_empty() => return "by the verifier".into(),
            None => (
                "by the verifier and each rewrite's preconditions; the model was not run",
                Remedy::Verify,
            ),
        };
        let mut note = Note::with_remedy(text.into(), remedy);
        if let Some(spell) = self.spelling {
            note.spell_remedy(spell);
        }
        note
    }
}

impl Lines {
    fn add(&mut self, label: &str, text: impl fmt::Display) {
        self.0.push((label.into(), text.to_string()));
    }

    fn add_sizes(&mut self, Report { before, after, findings, .. }: &Report) {
        self.add("nodes", change(before.size.nodes, after.size.nodes));
        let [old, new] = [before, after].map(|model| ByteCount(model.size.constant_bytes as u64));
        self.add("weights", change(old, new));

        let Some(opset) = after.opset else { return };
        let mut text = change(before.opset.unwrap_or(opset), opset);
        if let Some(cause) = &findings.opset_raised_for {
            text += &format!(" for {cause}");
        }
        let ir_version = change(before.ir_version, after.ir_version);
        self.add("opset", format!("{text} (IR version {ir_version})"));
    }

    fn add_rewrites(&mut self, Report { findings, .. }: &Report) {
        let by_count = findings.rewrites.iter().sorted_by_key(|(_, count)| Reverse(**count));
        let by_count = by_count.collect_vec();
        let (named, others) = by_count.split_at(by_count.len().min(NAMED_REWRITES));
        let mut items = named.iter().map(|(rule, count)| format!("{rule} {count}")).collect_vec();
        if !others.is_empty() {
            items.push(format!("others {}", others.iter().map(|(_, count)| *count).sum::<usize>()));
        }
        if !items.is_empty() {
            self.add("rewrites", items.join(", "));
        }
        if let Some(rewrite) = &findings.last_rewrite {
            self.add("last", rewrite);
        }
    }

    fn add_quantization(&mut self, report: &QuantizationReport) {
        let label = report.precision.to_string();
        if report.layers.is_empty() {
            let why = "no product, convolution or table has a constant fp32 weight";
            return self.add(&label, format!("NOTHING was quantized: {why}"));
        }
        let [weights, work] =
            [report.quantized_weight_share, report.quantized_work_share].map(percent);
        let mut text = format!("{weights} of the weights");
        if report.quantized_work_share > 0.0 {
            text += &format!(", and the activations for {work} of the work");
        }
        if report.gains_nothing() {
            text = "NOTHING was quantized".into();
        } else if report.quantized_weight_share < SMALL_SHARE {
            text = format!("LITTLE was quantized: {text}");
        }
        self.add(&label, text);
        let forms = report.layers.iter().counts_by(|layer| &layer.form);
        let forms = forms.into_iter().sorted_by_key(|&(form, count)| (Reverse(count), form));
        self.add("forms", forms.map(|(form, count)| format!("{form} {count}")).join(", "));

        let wider = report.layers.iter().filter(|layer| layer.is_wider);
        let mut by_reason = Vec::from_iter(wider.into_group_map_by(|layer| layer.reason));
        by_reason.sort_by_key(|(reason, layers)| (Reverse(layers.len()), *reason));
        for (index, (reason, layers)) in by_reason.iter().enumerate() {
            let (count, phrase, first) = (layers.len(), reason.phrase(), layers[0]);
            let text = format!("{count:>4}  {phrase}, such as {} {:?}", first.op, first.node);
            self.add(if index == 0 { "wider" } else { "" }, text);
        }
        if report.fitted_batches > 0 {
            let count = report.fitted_batches;
            let unit = if count == 1 { "batch" } else { "batches" };
            self.add(
                "fitted",
                format!("to {count} {unit} of the samples; the check has the others"),
            );
        }
        for UsualLevel { input, range: [low, high], least_peak } in &report.levels {
            let when =
                format!("{input:?} is within {low:.3}..{high:.3} and reaches {least_peak:.3}");
            self.add(
                "level",
                format!("convolutions run on integers while {when}, and else on floats"),
            );
        }
    }

    fn add_precision(&mut self, report: &PrecisionReport) {
        let label = report.precision.to_string();
        let (low, all) = (report.low_nodes, report.decisions.len());
        let stored = report.decisions.iter().filter(|decision| decision.stored_low).count();
        if low == 0 && stored == 0 {
            let why = format!("none of the {all} fp32 nodes can safely gain from it");
            self.add(&label, format!("NOTHING was converted: {why}"));
        } else {
            let mut text = format!("{low} of {all} float nodes");
            if let Some(share) = report.low_weight_share {
                text += &format!(", {} of the weights of matrix products", percent(share));
            }
            self.add(&label, format!("{text}; casts: {}", report.casts));
            if stored > 0 {
                let share = percent(report.stored_weight_share);
                self.add("", format!("{share} more of those weights are stored in {label}, and computed with in fp32"));
            }
            if report.gained_share().is_some_and(|share| share < SMALL_SHARE) {
                self.add("", "LITTLE was converted: most of the work is still done in fp32");
            }
        }

        let wide = report.decisions.iter().filter(|decision| !decision.low);
        let mut by_reason = Vec::from_iter(wide.into_group_map_by(|decision| decision.reason));
        by_reason.sort_by_key(|(reason, nodes)| (Reverse(nodes.len()), *reason));
        for (index, (reason, nodes)) in by_reason.iter().enumerate() {
            let (count, phrase, first) = (nodes.len(), reason.phrase(), nodes[0]);
            let text = format!("{count:>4}  {phrase}, such as {} {:?}", first.op, first.node);
            self.add(if index == 0 { "fp32" } else { "" }, text);
        }
    }

    fn add_check(&mut self, check: &Comparison) {
        self.add("checked", check.summary());
        let details = check.worst().map(|output| output.details()).unwrap_or_default();
        if !details.is_empty() {
            self.add("", details);
        }
        // The worst output of a language model is often a cache, and its logits matter more.
        if check.worst().is_some_and(|worst| worst.kl_divergence.is_none())
            && let Some(scores) = check.outputs.iter().find(|x| x.kl_divergence.is_some())
        {
            self.add("", format!("on {:?}: {}", scores.name, scores.details()));
        }
        if let Some(coverage) = check.coverage() {
            self.add("covered", coverage);
        }
        if !check.not_covered.is_empty() {
            self.add("uncovered", check.not_covered.join(", "));
        }
        for caveat in check.caveats() {
            self.add("note", caveat);
        }
    }

    fn add_lowering(&mut self, Lowering { format, after, check, .. }: &Lowering) {
        self.add("lowered", format!("to {format}; nodes: {}", after.nodes));
        match check {
            Some(check) => self.add("", format!("checked against the result: {}", check.summary())),
            None => self.add("", "this step was checked by the verifier, and was not run"),
        }
    }
}

/// Rounded down, so that 100% means all.
fn percent(share: f64) -> String {
    format!("{:.1}%", (1000.0 * share).floor() / 10.0)
}

fn change<T: fmt::Display>(before: T, after: T) -> String {
    let (before, after) = (before.to_string(), after.to_string());
    if before == after { before } else { format!("{before} -> {after}") }
}
