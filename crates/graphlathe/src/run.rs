//! One run of a pipeline with its check, repeated if the result has too much error.

use std::sync::Arc;
use std::time::Instant;

use graphlathe_check::{
    Checker, Comparison, Error as CheckError, Tolerances, with_generated_inputs,
};
use graphlathe_ir::evaluate::{Evaluator, Samples};
use graphlathe_ir::{DType, Graph, Model, Op};
use graphlathe_precision::{
    Attempt, Conversion, Converted, Fallback, LowPrecision, Plan, PrecisionOptions, PrecisionRule,
    Repair, Repaired, Resources, Score,
};
use graphlathe_rewrite::manager::{
    Hook, PassManager, PassRecord, Pipeline, Registry, Size, announce,
};
use graphlathe_rewrite::{Context, Findings, Note};

use crate::Error;
use crate::report::{Report, Summary};
use crate::settings::Settings;

/// The relative L2 error that `verify` allows rewrites that keep the precision.
pub(crate) const EXACT_TOLERANCE: f64 = 1e-4;

/// What reports and hooks call the check, among the passes.
pub(crate) const CHECK: &str = "check";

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
        Some(half) => PrecisionOptions::new(half).tolerances(false),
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
    /// The options of the pipeline's last change of precision, which the result is checked by.
    pub precision: Option<PrecisionOptions>,
    /// Decides the precisions, in place of calibration and repair.
    pub plan: Option<&'a Plan>,
    pub settings: &'a Settings,
    pub registry: &'a Registry,
    pub precision_rules: &'a [Arc<dyn PrecisionRule>],
    pub hooks: &'a mut [&'h mut dyn Hook],
    pub evaluator: &'a dyn Evaluator,
    pub samples: Option<&'a dyn Samples>,
}

/// The result of one run. It may have missed its check.
struct Compiled {
    model: Model,
    report: Report,
}

/// What the passes of one run leave behind, apart from the model.
struct Passes {
    records: Vec<PassRecord>,
    findings: Findings,
    converted: Option<Converted>,
    rewrites_left: Option<usize>,
}

impl Run<'_, '_> {
    /// Runs the pipeline and, where that is due, checks the result on the samples or on generated inputs.
    pub fn on(mut self, model: Model) -> Result<(Model, Report), Error> {
        let trusts_plan = self.plan.is_some() && self.samples.is_none();
        let is_checked = self.settings.verify || (self.precision.is_some() && !trusts_plan);
        if !is_checked {
            return self.run_and_repair(model, None);
        }
        if let Some(samples) = self.samples {
            let checker = Checker::new(self.evaluator, &model, samples);
            return self.run_and_repair(model, Some(checker));
        }
        let shaped = self.settings.with_fixed_shapes(&model)?;
        let outcome = with_generated_inputs(&shaped.graph, |inputs| {
            let checker = Checker::new(self.evaluator, &model, inputs);
            self.run_and_repair(model.clone(), Some(checker))
        });
        outcome.map_err(|error| match error {
            Error::Check(cause @ CheckError::Evaluation { .. }) => {
                CheckError::OnGeneratedInputs { cause: cause.into() }.into()
            }
            _ => error,
        })
    }

    /// Runs the pipeline, and again with a search if a change of precision has too much error.
    /// A result that still misses its tolerance is an error.
    fn run_and_repair(
        &mut self,
        model: Model,
        mut checker: Option<Checker<'_>>,
    ) -> Result<(Model, Report), Error> {
        let Some(aim) = self.repair_aim(checker.as_ref()) else {
            return self.attempt(model, checker.as_mut(), None)?.unless_it_misses(Vec::new());
        };
        let quantizes_dynamically = quantizes_dynamically(&model.graph);
        let first = self.attempt(model.clone(), checker.as_mut(), None)?;
        // There is one retry, and it starts from the original again.
        let retry = |original, error| self.attempt(original, checker.as_mut(), Some(error));
        let repair = Repair { aim, fallback: Fallback::LeastError };
        let Repaired { best, advice } = repair.run(first, [model], retry)?;

        let mut advice = Vec::from_iter(advice.map(|advice| advice.to_string()));
        if quantizes_dynamically {
            advice.push(DYNAMIC_QUANTIZATION.into());
        }
        best.unless_it_misses(advice)
    }

    /// Runs the pipeline once, and checks the result if there is a checker.
    fn attempt(
        &mut self,
        mut model: Model,
        mut checker: Option<&mut Checker<'_>>,
        error_to_repair: Option<f64>,
    ) -> Result<Compiled, Error> {
        let before = Summary::of(&model);
        let mut passes = self.run_passes(&mut model, checker.as_deref_mut(), error_to_repair)?;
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
            plan_was_fitted: false,
            precision: None,
            check,
            plan_is_unedited: None,
            lowering: None,
            rewrites_left: passes.rewrites_left,
            spelling: None,
        };
        if let Some(mut converted) = passes.converted {
            // Later passes have removed some casts.
            converted.report.count_casts(&model.graph);
            report.precision = Some(converted.report);
            report.plan_was_fitted = converted.plan_was_fitted;
        }
        Ok(Compiled { model, report })
    }

    fn run_passes(
        &mut self,
        model: &mut Model,
        checker: Option<&mut Checker<'_>>,
        error_to_repair: Option<f64>,
    ) -> Result<Passes, Error> {
        let settings = self.settings;
        let mut target = settings.target_for(model);
        if self.precision.is_some() {
            // Fusing the norm shows that its input's scale does not matter. Where the target lacks
            // it, it is decomposed again afterwards, with its statistics in fp32.
            target.decomposed.push(Op::RMSNormalization);
        }
        let mut context = Context::new(target, model);
        context.rewrites_left = settings.stop_after;
        context.skip = &settings.skip;
        context.trace = settings.trace;

        let resources =
            Resources { checker, rules: self.precision_rules, plan: self.plan, error_to_repair };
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
        let converted = conversion.and_then(Conversion::finish);
        Ok(Passes {
            records,
            findings: context.findings,
            converted,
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
        let tolerances = match &self.precision {
            Some(options) => options.tolerances(checker.has_generated_inputs()),
            None => same_precision_tolerances([model]),
        };
        let comparison = checker.compare(model, &tolerances)?;
        let seconds = start.elapsed().as_secs_f64();
        let size = Size::of(model);
        passes.records.push(PassRecord { pass: CHECK.into(), seconds, rewrites: 0, size });
        Ok(comparison)
    }

    /// The share of the tolerance that a repair aims for; `None` if there is nothing to repair.
    fn repair_aim(&self, checker: Option<&Checker<'_>>) -> Option<f64> {
        if self.plan.is_some() {
            return None;
        }
        let generated_inputs = checker.is_some_and(Checker::has_generated_inputs);
        Some(self.precision.as_ref()?.precision.aim(generated_inputs))
    }
}

impl Compiled {
    /// The result with `advice` among its notes, or an error with that advice if it misses its check.
    fn unless_it_misses(self, advice: Vec<String>) -> Result<(Model, Report), Error> {
        let Compiled { model, mut report } = self;
        if let Some(check) = &report.check
            && !check.passed()
        {
            return Err(Error::Miss { check: Box::new(check.clone()), advice });
        }
        report.findings.notes.extend(advice.into_iter().map(Note::from));
        Ok((model, report))
    }
}

impl Attempt for Compiled {
    fn score(&self, aim: f64) -> Score {
        Score::new(self.report.check.as_ref(), &self.report.precision, aim)
    }
}

fn quantizes_dynamically(graph: &Graph) -> bool {
    graph.walk().into_iter().any(|node| graph[node].op.id().quantizes_dynamically())
}
