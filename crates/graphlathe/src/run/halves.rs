//! Repeats a conversion to fp16 or bf16 until its result passes its check.

use graphlathe_check::{Checker, Comparison};
use graphlathe_ir::{Graph, Model};
use graphlathe_precision::{Attempt, Repair, Repaired, Repairs, Retry};
use graphlathe_rewrite::Remedy;

use crate::Error;
use crate::pipelines::keep_scores_exact;
use crate::report::Report;

use super::attempt::{Compiled, MISSES_IN_FP32, Run};

/// How many searches may follow one another before all that can is kept in fp32.
const MAX_SEARCHES: usize = 8;
/// Scores stay in fp32 if that leaves less than this share of the error.
const SCORES_MATTER_BELOW: f64 = 0.9;
/// A note gives no larger multiple of the aim than this. The error may be infinite.
const MAX_EXCESS_SHOWN: f64 = 1e4;

const MISSES_AS_ASKED: &str = "that is with every node in fp32 that was not asked to be converted";
const DYNAMIC_QUANTIZATION: &str = "this model quantizes its activations at run time, where the smallest change can flip a \
    rounding and move the output by several percent; little of it can be converted, so convert its fp32 original";

impl Run<'_, '_> {
    pub(super) fn convert_and_repair(
        &mut self,
        model: &Model,
        mut checker: Option<Checker<'_>>,
    ) -> Result<(Model, Report), Error> {
        let first = self.first_attempt(model, checker.as_mut())?;
        let first_error = first.error();

        // Each search goes on from the last, on the batches that still miss.
        let mut repairs = Repairs::default();
        let mut searches_left = MAX_SEARCHES;
        let mut has_tried_fp32 = false;
        let retry = |best: &Compiled| {
            let retry = if searches_left > 0 {
                searches_left -= 1;
                Retry::Search(&repairs)
            } else if !best.score().passed() && !has_tried_fp32 {
                has_tried_fp32 = true;
                Retry::Fp32
            } else {
                return None;
            };
            let attempt = self.attempt(model.clone(), checker.as_mut(), None, Some(retry));
            Some(attempt.inspect(|attempt| {
                let is_calmer = self.calm_down(attempt);
                let has_changed = is_calmer || attempt.repairs.go_beyond(&repairs);
                if attempt.score().is_reached() || !has_changed {
                    searches_left = 0;
                }
                repairs = attempt.repairs.clone();
            }))
        };
        let Repaired { mut best, advice } = Repair::LeastError.run(first, retry)?;

        if !best.repairs.is_empty() {
            let excess = match first_error {
                ..MAX_EXCESS_SHOWN => format!("{first_error:.1} times the error aimed for"),
                _ => "far too much error".into(),
            };
            best.report
                .findings
                .notes
                .push(format!("the first result had {excess}, and was repaired").into());
        }
        let mut advice = Vec::from_iter(advice.map(|advice| advice.to_string()));
        let mut remedy = None;
        if !best.score().passed() {
            let converts_nodes = best.report.precision.as_ref().is_some_and(|x| x.low_nodes > 0);
            let converts_ports = self.precision.as_ref().is_some_and(|x| !x.low_io.is_empty());
            let holds_on_samples =
                best.report.check.as_ref().is_some_and(Comparison::holds_on_samples);
            if converts_nodes || converts_ports {
                advice = vec![MISSES_AS_ASKED.into()];
                remedy =
                    Some(if holds_on_samples { Remedy::StateEnvelope } else { Remedy::ForceLess });
            } else {
                advice = vec![MISSES_IN_FP32.into()];
            }
        }
        if quantizes_dynamically(&model.graph) {
            advice.insert(0, DYNAMIC_QUANTIZATION.into());
        }
        best.unless_it_misses(advice, remedy)
    }

    /// If attention with scores in fp16 is a large part of too much error, the pipeline goes without
    /// it from here on.
    fn first_attempt(
        &mut self,
        model: &Model,
        mut checker: Option<&mut Checker<'_>>,
    ) -> Result<Compiled, Error> {
        let fast = self.attempt(model.clone(), checker.as_deref_mut(), None, None)?;
        let arithmetic = self.settings.target_for(model).arithmetic;
        let graph = &fast.model.graph;
        let mut ops = graph.walk().into_iter().map(|node| graph[node].op.id());
        let has_low_scores =
            ops.any(|op| op.is_attention() && arithmetic.terms_per_rounding(op).is_some());
        if fast.score().is_reached() || !has_low_scores {
            return Ok(fast);
        }
        let fast_pipeline = self.pipeline.clone();
        keep_scores_exact(&mut self.pipeline);
        let exact = self.attempt(model.clone(), checker.as_deref_mut(), None, None)?;
        if exact.score().is_reached() || exact.error() < SCORES_MATTER_BELOW * fast.error() {
            return Ok(exact);
        }
        // The search starts from what the checker has seen last.
        self.pipeline = fast_pipeline;
        self.attempt(model.clone(), checker, None, None)
    }
}

fn quantizes_dynamically(graph: &Graph) -> bool {
    graph.walk().into_iter().any(|node| graph[node].op.id().quantizes_dynamically())
}
