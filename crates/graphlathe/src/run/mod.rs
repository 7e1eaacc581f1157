//! One run of a pipeline with its check, repeated if the result has too much error.

mod quantized;

use std::sync::Arc;
use std::time::Instant;

use graphlathe_check::{
    Checker, Comparison, Envelope, Error as CheckError, Metric, Tolerances, with_generated_inputs,
};
use graphlathe_ir::evaluate::{Evaluator, Feeds, Samples};
use graphlathe_ir::{DType, Graph, Model, Op};
use graphlathe_precision::{
    Attempt, Conversion, Finished, LowPrecision, Plan, PrecisionOptions, PrecisionRule, Progress,
    Quantizer, Repair, Repaired, Repairs, Resources, Retry, Score,
};
use graphlathe_rewrite::manager::{
    Hook, PassManager, PassRecord, Pipeline, Registry, Size, announce,
};
use graphlathe_rewrite::{Context, Error as PassError, Findings, Gap, Note, Remedy, Restriction};

use crate::Error;
use crate::held_out::HeldOut;
use crate::pipelines::{keep_last_digits, keep_scores_exact};
use crate::report::{Report, Summary};
use crate::settings::Settings;
use crate::targets::TargetKind;

/// The relative L2 error that `verify` allows rewrites that keep the precision.
pub(crate) const EXACT_TOLERANCE: f64 = 1e-4;

/// What reports and hooks call the check, among the passes.
pub(crate) const CHECK: &str = "check";

/// How many searches may follow one another before all that can is kept in fp32.
const MAX_SEARCHES: usize = 8;
/// Scores stay in fp32 if that leaves less than this share of the error.
const SCORES_MATTER_BELOW: f64 = 0.9;
/// A note gives no larger multiple of the aim than this. The error may be infinite.
const MAX_EXCESS_SHOWN: f64 = 1e4;

const MISSES_IN_FP32: &str =
    "that is with no node converted, so the exact rewrites alone differ by this much";
const MISSES_AS_ASKED: &str = "that is with every node in fp32 that was not asked to be converted";
const ASSUMES_WIDE_SUMS: &str = "the check assumes kernels that sum in fp32, as ONNX Runtime's do on the CPU \
    and on CUDA. TensorRT's may not, and a browser's do not";
const DYNAMIC_QUANTIZATION: &str = "this model quantizes its activations at run time, where the smallest change can flip a \
    rounding and move the output by several percent; little of it can be converted, so convert its fp32 original";

/// The tolerances for results whose precision has not been changed.
///
/// Folding into half weights rounds them anew, so results that multiply in a half type get its tolerance.
pub(crate) fn same_precision_tolerances<'a>(
    results: impl IntoIterator<Item = &'a Model>,
) -> Tolerances {
    let types: Vec<DType> =
        results.into_iter().flat_map(|model| product_types(&model.graph)).collect();
    let coarsest_first = [LowPrecision::Bf16, LowPrecision::Fp16];
    match coarsest_first.into_iter().find(|half| types.contains(&half.dtype())) {
        Some(half) => Tolerances {
            aim: 1.0,
            is_lossy: false,
            ..PrecisionOptions::new(half).tolerances(false)
        },
        None => Tolerances::new(EXACT_TOLERANCE, &[]),
    }
}

/// The element type of each matrix product.
fn product_types(graph: &Graph) -> impl Iterator<Item = DType> {
    let products = graph.walk().into_iter().filter(|&node| graph[node].op.id().is_matrix_product());
    products.filter_map(|node| graph[graph[node].results().next()?].ty.dtype())
}

/// What is to be done with a model, and all that it is done with.
pub(crate) struct Run<'a, 'h> {
    pub pipeline: Pipeline,
    /// The options of the pipeline's quantization, or else of its last change of precision, which the result is checked by.
    pub precision: Option<PrecisionOptions>,
    /// Decides the precisions, in place of calibration and repair.
    pub plan: Option<&'a Plan>,
    pub settings: &'a Settings,
    pub registry: &'a Registry,
    pub precision_rules: &'a [Arc<dyn PrecisionRule>],
    pub hooks: &'a mut [&'h mut dyn Hook],
    pub evaluator: &'a dyn Evaluator,
    pub samples: Option<&'a dyn Samples>,
    pub metric: Option<&'a Arc<dyn Metric>>,
    pub progress: Progress<'a>,
}

/// The result of one run. It may have missed its check.
struct Compiled {
    model: Model,
    report: Report,
    repairs: Repairs,
}

/// What the passes of one run leave behind, apart from the model.
struct Passes {
    records: Vec<PassRecord>,
    findings: Findings,
    lossy: Finished,
    rewrites_left: Option<usize>,
}

impl Run<'_, '_> {
    /// Runs the pipeline and, where that is due, checks the result on the samples or on generated inputs.
    pub fn on(mut self, model: Model) -> Result<(Model, Report), Error> {
        let trusts_plan = self.plan.is_some() && self.samples.is_none();
        let is_checked = self.settings.verify || (self.precision.is_some() && !trusts_plan);
        let Run { settings, samples, .. } = self;
        if self.precision.is_none() && !settings.stated()?.is_empty() {
            let why = "limits of inputs and dimensions only apply to a change of precision";
            return Err(PassError::Pipeline(why.into()).into());
        }
        let quantizes = self.precision.as_ref().is_some_and(|x| x.precision.is_quantized());
        let progress = self.progress;
        let quantizer = |fitted: Vec<Feeds>| {
            if quantizes { Some(Quantizer::new(fitted, &quantized::stow, progress)) } else { None }
        };
        if !is_checked {
            return self.run_and_repair(model, None, quantizer(Vec::new()));
        }
        let envelope = self.envelope()?;
        let (evaluator, metric) = (self.evaluator, self.metric.cloned());
        let mut check_on = |samples: &dyn Samples, fitted: Vec<Feeds>| {
            let mut checker = Checker::new(evaluator, &model, samples);
            checker.envelope = envelope.clone();
            checker.metric = metric.clone();
            checker.arithmetic = settings.target_for(&model).arithmetic;
            checker.will_repair = self.precision.is_some() && self.plan.is_none();
            self.run_and_repair(model.clone(), Some(checker), quantizer(fitted))
        };
        if let Some(samples) = samples.filter(|_| !quantizes) {
            return check_on(samples, Vec::new());
        }
        let shaped = settings.with_fixed_shapes(&model)?;
        if let Some(samples) = samples {
            let (held_out, fitted) = HeldOut::split(samples, &shaped.graph)?;
            return check_on(&held_out, fitted);
        }
        envelope.stated.check_names(&shaped.graph)?;
        let outcome = with_generated_inputs(evaluator, &shaped, &envelope.stated, |inputs| {
            check_on(inputs, Vec::new())
        });
        outcome.map_err(|error| match error {
            Error::Check(cause @ CheckError::Evaluation { .. }) => {
                CheckError::OnGeneratedInputs { cause: cause.into() }.into()
            }
            _ => error,
        })
    }

    fn envelope(&self) -> Result<Envelope, Error> {
        let with_low_io = self.precision.as_ref().filter(|options| !options.low_io.is_empty());
        let interface = with_low_io.map(|options| match options.precision {
            precision if precision.is_quantized() => DType::F16,
            precision => precision.dtype(),
        });
        Ok(Envelope { stated: self.settings.stated()?, interface })
    }

    /// Runs the pipeline, and again with a search while a change of precision has too much error.
    /// A result that still misses its tolerance is an error.
    fn run_and_repair<'c>(
        &mut self,
        model: Model,
        mut checker: Option<Checker<'c>>,
        mut quantizer: Option<Quantizer<'c>>,
    ) -> Result<(Model, Report), Error> {
        if self.precision.is_none() || self.plan.is_some() {
            let remedy = if self.plan.is_some() { Some(Remedy::EditPlan) } else { None };
            return self
                .attempt(model, checker.as_mut(), quantizer.as_mut(), None)?
                .unless_it_misses(Vec::new(), remedy);
        }
        if let (Some(quantizer), Some(options)) = (&mut quantizer, self.precision.clone()) {
            return self.quantize_and_repair(&model, &options, checker.as_mut(), quantizer);
        }
        let first = self.first_attempt(&model, checker.as_mut())?;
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

    /// An unstable model is compared with its form before the change of precision, so the passes
    /// after that must not disturb it. Says whether the pipeline had such passes.
    fn calm_down(&mut self, attempt: &Compiled) -> bool {
        let is_unstable = attempt.report.check.as_ref().is_some_and(|x| x.against_rewritten);
        is_unstable && keep_last_digits(&mut self.pipeline)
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

    /// Runs the pipeline once, and checks the result if there is a checker.
    fn attempt<'c>(
        &mut self,
        mut model: Model,
        mut checker: Option<&mut Checker<'c>>,
        quantizer: Option<&mut Quantizer<'c>>,
        retry: Option<Retry<'_>>,
    ) -> Result<Compiled, Error> {
        let before = Summary::of(&model);
        let passes = self.run_passes(&mut model, checker.as_deref_mut(), quantizer, retry)?;
        self.conclude(before, model, passes, checker)
    }

    /// Checks the result of `passes` if there is a checker, and reports on both.
    fn conclude(
        &mut self,
        before: Summary,
        model: Model,
        mut passes: Passes,
        checker: Option<&mut Checker<'_>>,
    ) -> Result<Compiled, Error> {
        let mut check = None;
        if let Some(checker) = checker {
            check = Some(self.check(&model, checker, &mut passes)?);
        }

        let mut report = Report {
            pipeline: self.pipeline.to_string(),
            before,
            after: Summary::of(&model),
            passes: passes.records,
            findings: passes.findings,
            plan_was_fitted: passes.lossy.layers_were_fitted,
            quantization: passes.lossy.quantization,
            precision: None,
            check,
            plan_is_unedited: self.plan.map(|plan| !plan.is_edited()),
            needs: self.settings.target.as_ref().and_then(|target| target.needs(&model)),
            lowering: None,
            rewrites_left: passes.rewrites_left,
            spelling: None,
        };
        let mut repairs = Repairs::default();
        if let Some(mut converted) = passes.lossy.converted {
            repairs = converted.repairs;
            // Later passes have removed some casts.
            converted.report.count_casts(&model.graph);
            let is_fp16 = converted.report.precision == LowPrecision::Fp16;
            let names_runtime = !matches!(self.settings.target, None | Some(TargetKind::Onnx));
            let is_emulated = report.check.as_ref().is_some_and(|check| check.emulated);
            if is_fp16 && is_emulated && !names_runtime && converted.report.low_nodes > 0 {
                let note = Note::with_remedy(ASSUMES_WIDE_SUMS.into(), Remedy::Target);
                report.findings.notes.push(note);
            }
            report.precision = Some(converted.report);
            report.plan_was_fitted |= converted.plan_was_fitted;
        }
        Ok(Compiled { model, report, repairs })
    }

    fn run_passes<'c>(
        &mut self,
        model: &mut Model,
        checker: Option<&mut Checker<'c>>,
        quantizer: Option<&mut Quantizer<'c>>,
        retry: Option<Retry<'_>>,
    ) -> Result<Passes, Error> {
        let settings = self.settings;
        let mut target = settings.target_for(model);
        if self.precision.is_some() {
            // Fusing the norm shows that its input's scale does not matter. Where the target lacks
            // it, it is decomposed again afterwards, with its statistics in fp32.
            target.decomposed.push(Op::RMSNormalization);
        } else if target.has(Restriction::PlainAttention) {
            // It would only be spelled out again.
            target.missing.push(Gap { op: Op::Attention, version: None, dtype: Some(DType::F32) });
        }
        let mut context = Context::new(target, model);
        context.rewrites_left = settings.stop_after;
        context.skip = &settings.skip;
        context.trace = settings.trace;

        let (rules, plan) = (self.precision_rules, self.plan);
        let resources = Resources { checker, rules, plan, retry, quantizer, tolerances: None };
        let conversion = self.precision.as_ref().map(|options| Conversion::new(options, resources));
        let records = {
            let mut manager = PassManager::new(self.registry);
            manager.verify_each = settings.verify_each;
            manager.hooks =
                self.hooks.iter_mut().map(|hook| &mut **hook as &mut dyn Hook).collect();
            if let Some(conversion) = &conversion {
                conversion.bind(&mut manager);
            }
            manager.run(&self.pipeline, model, &mut context)?;
            manager.records
        };
        let lossy = conversion.map(Conversion::finish).unwrap_or_default();
        Ok(Passes {
            records,
            findings: context.findings,
            lossy,
            rewrites_left: context.rewrites_left,
        })
    }

    /// Compares `model` with the original, and records that among the passes.
    fn check(
        &mut self,
        model: &Model,
        checker: &mut Checker<'_>,
        passes: &mut Passes,
    ) -> Result<Comparison, Error> {
        announce(self.hooks, CHECK, model)?;
        let start = Instant::now();
        checker.vary_padding(&passes.findings.branching_masks)?;
        let tolerances = match (&passes.lossy.tolerances, &self.precision) {
            (Some(tolerances), _) => tolerances.clone(),
            (None, Some(options)) => options.tolerances(checker.has_generated_inputs()),
            (None, None) => same_precision_tolerances([model]),
        };
        let comparison = checker.compare(model, &tolerances)?;
        let seconds = start.elapsed().as_secs_f64();
        let size = Size::of(model);
        passes.records.push(PassRecord { pass: CHECK.into(), seconds, rewrites: 0, size });
        Ok(comparison)
    }
}

impl Compiled {
    /// As a share of the aim.
    fn error(&self) -> f64 {
        self.report.check.as_ref().map_or(0.0, Comparison::share_of_aim)
    }

    /// The result with `advice` among its notes, or an error with that advice if it misses its check.
    fn unless_it_misses(
        self,
        advice: Vec<String>,
        remedy: Option<Remedy>,
    ) -> Result<(Model, Report), Error> {
        let Compiled { model, mut report, .. } = self;
        if let Some(check) = &report.check
            && !check.passed()
        {
            let check = Box::new(check.clone());
            return Err(Error::Miss {
                check,
                advice,
                remedy,
                rejected: Some(Box::new((model, report))),
            });
        }
        report.findings.notes.extend(advice.into_iter().map(Note::from));
        Ok((model, report))
    }
}

impl Attempt for Compiled {
    fn score(&self) -> Score {
        let Report { check, precision, quantization, .. } = &self.report;
        let score = Score::new(check.as_ref(), precision);
        // If its search has found that nothing can be quantized, no further one will do better.
        if quantization.is_some() { score.with_gain() } else { score }
    }
}

fn quantizes_dynamically(graph: &Graph) -> bool {
    graph.walk().into_iter().any(|node| graph[node].op.id().quantizes_dynamically())
}
