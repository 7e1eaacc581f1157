//! One run of a pipeline, with its check.

use std::sync::Arc;
use std::time::Instant;

use graphlathe_check::{Checker, Comparison, Metric, Tolerances};
use graphlathe_ir::evaluate::{Evaluator, Samples};
use graphlathe_ir::{DType, Graph, Model, Op};
use graphlathe_precision::{
    Attempt, Conversion, Finished, LowPrecision, Plan, PrecisionOptions, PrecisionRule, Progress,
    Quantizer, Repairs, Resources, Retry, Score,
};
use graphlathe_rewrite::manager::{
    Hook, PassManager, PassRecord, Pipeline, Registry, Size, announce,
};
use graphlathe_rewrite::{Context, Findings, Gap, Note, Remedy, Restriction};

use crate::Error;
use crate::pipelines::keep_last_digits;
use crate::report::{Report, Summary};
use crate::settings::Settings;
use crate::targets::TargetKind;

/// The relative L2 error that `verify` allows rewrites that keep the precision.
pub(crate) const EXACT_TOLERANCE: f64 = 1e-4;

/// What reports and hooks call the check, among the passes.
pub(crate) const CHECK: &str = "check";

pub(super) const MISSES_IN_FP32: &str =
    "that is with no node converted, so the exact rewrites alone differ by this much";
const ASSUMES_WIDE_SUMS: &str = "the check assumes kernels that sum in fp32, as ONNX Runtime's do on the CPU \
    and on CUDA. TensorRT's may not, and a browser's do not";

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
pub(super) struct Compiled {
    pub model: Model,
    pub report: Report,
    pub repairs: Repairs,
}

/// What the passes of one run leave behind, apart from the model.
pub(super) struct Passes {
    records: Vec<PassRecord>,
    findings: Findings,
    lossy: Finished,
    rewrites_left: Option<usize>,
}

impl Run<'_, '_> {
    /// An unstable model is compared with its form before the change of precision, so the passes
    /// after that must not disturb it. Says whether the pipeline had such passes.
    pub(super) fn calm_down(&mut self, attempt: &Compiled) -> bool {
        let is_unstable = attempt.report.check.as_ref().is_some_and(|x| x.against_rewritten);
        is_unstable && keep_last_digits(&mut self.pipeline)
    }

    /// Runs the pipeline once, and checks the result if there is a checker.
    pub(super) fn attempt<'c>(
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
    pub(super) fn conclude(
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

    pub(super) fn run_passes<'c>(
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
    pub(super) fn error(&self) -> f64 {
        self.report.check.as_ref().map_or(0.0, Comparison::share_of_aim)
    }

    /// The result with `advice` among its notes, or an error with that advice if it misses its check.
    pub(super) fn unless_it_misses(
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
