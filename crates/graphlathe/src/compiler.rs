//! Runs a pipeline, checks its result, and has a result that misses the check repaired.

use std::sync::Arc;
use std::time::Instant;

use graphlathe_ir::Model;
use graphlathe_ir::evaluate::{Evaluator, NoEvaluator, Samples};
use graphlathe_passes::check::{Checker, Tolerances, with_generated_inputs};
use graphlathe_passes::manager::{
    Hook, PassManager, PassRecord, Pipeline, Registry, Size, announce,
};
use graphlathe_passes::precision::{
    self, LowPrecision, Plan, PrecisionOptions, PrecisionRule, fingerprint,
};
use graphlathe_passes::{Context, Error as PassError};

use crate::report::{Report, Summary};
use crate::{Error, Settings};

/// The relative L2 error that `verify` allows rewrites that keep the precision.
pub(crate) const EXACT_TOLERANCE: f64 = 1e-4;

/// Folding into half weights rounds them anew, so results that multiply in a half type get its tolerance.
pub(crate) fn same_precision_tolerances<'a>(
    results: impl IntoIterator<Item = &'a Model>,
) -> Tolerances {
    let mut types = Vec::new();
    for Model { graph, .. } in results {
        let products = graph.walk().into_iter().filter(|&node| {
            matches!(graph[node].op.standard_name(), "Conv" | "ConvTranspose" | "Gemm" | "MatMul")
        });
        types.extend(products.filter_map(|node| graph[graph[node].output(0)?].ty.dtype()));
    }
    let halves = [LowPrecision::Bf16, LowPrecision::Fp16];
    match halves.into_iter().find(|half| types.contains(&half.dtype())) {
        Some(half) => PrecisionOptions::new(half).tolerances(false),
        None => Tolerances::new(EXACT_TOLERANCE, &[]),
    }
}

const UNSTABLE: &str = "this model quantizes its activations at run time, where the smallest change can flip a \
    rounding and move the output by several percent; little of it can be converted, so convert its fp32 original";

/// Runs pipelines on models. A result is only returned if it has passed its checks.
pub struct Compiler<'a> {
    /// The target, the opset and the other choices that hold for every pipeline.
    pub settings: Settings,
    /// The built-in passes, and any that the caller adds.
    pub registry: Registry,
    /// Inputs to calibrate and check on. Without them, inputs are generated where some are needed.
    pub samples: Option<&'a dyn Samples>,
    /// The caller's own say in which nodes are converted. They come before the built-in rules.
    pub precision_rules: Vec<Arc<dyn PrecisionRule>>,
    /// Called around each pass, in this order.
    pub hooks: Vec<&'a mut dyn Hook>,
    pub(crate) evaluator: &'a dyn Evaluator,
}

/// One model, and what is to be done with it.
struct Job<'a> {
    pipeline: Pipeline,
    precision: Option<PrecisionOptions>,
    plan: Option<&'a Plan>,
    checker: Option<Checker<'a>>,
}

/// A compiler that can do all but run a model, and so cannot change the precision without a plan.
impl Default for Compiler<'_> {
    fn default() -> Self {
        Compiler::new(&NoEvaluator)
    }
}

impl<'a> Compiler<'a> {
    /// `evaluator` is only used if a model has to be run.
    pub fn new(evaluator: &'a dyn Evaluator) -> Compiler<'a> {
        let (settings, registry) = Default::default();
        Compiler {
            settings,
            registry,
            samples: None,
            precision_rules: Vec::new(),
            hooks: Vec::new(),
            evaluator,
        }
    }

    /// Cleans and fuses a model, and converts it to a low precision if one is given.
    pub fn optimize(
        &mut self,
        model: Model,
        precision: Option<&PrecisionOptions>,
    ) -> Result<(Model, Report), Error> {
        self.run(model, self.settings.optimize(precision)?, None)
    }

    /// Changes only what the settings ask for. With none, nothing changes.
    pub fn convert(&mut self, model: Model) -> Result<(Model, Report), Error> {
        self.transform(model, Pipeline::default())
    }

    /// Runs a pipeline of the caller's, and then does what the settings ask for.
    pub fn transform(&mut self, model: Model, passes: Pipeline) -> Result<(Model, Report), Error> {
        self.run(model, self.settings.transform(passes)?, None)
    }

    /// The plan of a run of this compiler on `original`, if that run changed the precision.
    pub fn plan(&self, original: &Model, report: &Report) -> Option<Plan> {
        let plan = Plan {
            model: fingerprint(original),
            pipeline: report.pipeline.clone(),
            target: self.settings.target.map(|target| target.to_string()),
            opset: self.settings.opset,
            max_ir_version: self.settings.max_ir_version,
            skip: self.settings.skip.clone(),
            stop_after: self.settings.stop_after,
            ..Plan::of(report.findings.precision.as_ref()?)
        };
        Some(plan.sealed())
    }

    /// Repeats the run that made `plan`, with the plan's precisions. Nothing is run unless there are samples.
    pub fn apply_plan(&mut self, model: Model, plan: &Plan) -> Result<(Model, Report), Error> {
        let refuse = |message: String| Error::Compile(PassError::Refused(message));
        if plan.model != fingerprint(&model) {
            return Err(refuse(
                "the plan was checked on another model: the nodes or the weights differ".into(),
            ));
        }
        let pipeline = self.settings.restore(plan)?;
        let (model, mut report) = self.run(model, pipeline, Some(plan))?;
        report.plan_is_unedited = Some(!plan.is_edited());
        Ok((model, report))
    }

    fn run(
        &mut self,
        model: Model,
        pipeline: Pipeline,
        plan: Option<&Plan>,
    ) -> Result<(Model, Report), Error> {
        let precision = pipeline
            .find(precision::PASS)
            .map(|call| PrecisionOptions::parse(&call.options))
            .transpose()?;
        let runs = self.settings.verify
            || (precision.is_some() && (plan.is_none() || self.samples.is_some()));
        let given = self.samples;
        let shaped = (runs && given.is_none()).then(|| self.settings.with_fixed_shapes(&model));
        let shaped = shaped.transpose()?.map(|shaped| shaped.graph.clone());
        let mut compile = |model: Model, samples: Option<&dyn Samples>| {
            let checker = samples.map(|samples| Checker::new(self.evaluator, &model, samples));
            let (pipeline, precision) = (pipeline.clone(), precision.clone());
            self.run_and_repair(model, &mut Job { pipeline, precision, plan, checker })
        };
        let Some(shaped) = shaped else {
            return Ok(compile(model, if runs { given } else { None })?);
        };
        let outcome = with_generated_inputs(&shaped, |inputs| compile(model.clone(), Some(inputs)));
        outcome.map_err(|error| match error {
            PassError::Evaluation { .. } => PassError::Refused(format!(
                "{error}\nThe inputs were generated. Give real ones with --calibration."
            ))
            .into(),
            _ => error.into(),
        })
    }

    fn run_and_repair(
        &mut self,
        model: Model,
        job: &mut Job<'_>,
    ) -> Result<(Model, Report), PassError> {
        let generated = job.checker.as_ref().is_some_and(Checker::has_generated_inputs);
        let aim = job
            .precision
            .as_ref()
            .filter(|_| job.plan.is_none())
            .map(|options| options.precision.aim(generated));
        let spare = aim.map(|_| model.clone());
        let unstable = aim.is_some()
            && model
                .graph
                .walk()
                .iter()
                .any(|&node| model.graph[node].op.name().starts_with("DynamicQuantize"));
        let share = |(_, report): &(Model, Report)| {
            report.check.as_ref().map_or(0.0, |check| check.strain(aim.unwrap_or(1.0)))
        };
        let mut best = self.attempt(model, job, None)?;
        let mut advice = None;
        if let Some(model) = spare.filter(|_| Some(share(&best)) > aim) {
            let repaired = self.attempt(model, job, Some(share(&best)))?;
            match repaired
                .1
                .findings
                .precision
                .as_ref()
                .is_some_and(|report| report.gains_nothing())
            {
                false if share(&repaired) < share(&best) => best = repaired,
                false => advice = Some("keeping more nodes in fp32 did not help"),
                true => {
                    advice = Some(
                        "to do better, every matrix product and convolution would have to stay fp32",
                    )
                }
            }
        }
        let advice = advice.into_iter().chain(unstable.then_some(UNSTABLE)).map(String::from);
        match best.1.check.take_if(|check| !check.passed()) {
            Some(check) => {
                Err(PassError::Miss { check: Box::new(check), advice: advice.collect() })
            }
            None => {
                best.1.findings.notes.extend(advice);
                Ok(best)
            }
        }
    }

    fn attempt(
        &mut self,
        mut model: Model,
        job: &mut Job<'_>,
        repair: Option<f64>,
    ) -> Result<(Model, Report), PassError> {
        let settings = &self.settings;
        let mut context = Context::new(settings.target_for(&model));
        if job.precision.is_some() {
            // A fused norm shows that its input's scale does not matter, and is spelled out again around fp32 statistics.
            context.target.spelled_out.push("RMSNormalization");
        }
        (context.checker, context.plan, context.repair) = (job.checker.take(), job.plan, repair);
        context.precision_rules.clone_from(&self.precision_rules);
        (context.rewrites_left, context.skip, context.trace) =
            (settings.stop_after, settings.skip.clone(), settings.trace);
        let before = Summary::of(&model);
        let mut manager = PassManager::new(&self.registry);
        manager.verify_each = settings.verify_each;
        manager.hooks = self.hooks.iter_mut().map(|hook| &mut **hook as &mut dyn Hook).collect();
        manager.run(&job.pipeline, &mut model, &mut context)?;

        if let Some(precision) = &mut context.findings.precision {
            precision.count_casts(&model.graph);
        }
        job.checker = context.checker;
        let mut check = None;
        if let Some(checker) = &mut job.checker {
            announce(&mut manager.hooks, "check", &model)?;
            let start = Instant::now();
            let tolerances = match &job.precision {
                Some(options) => options.tolerances(checker.has_generated_inputs()),
                None => same_precision_tolerances([&model]),
            };
            check = Some(checker.compare(&model, &tolerances)?);
            let seconds = start.elapsed().as_secs_f64();
            manager.records.push(PassRecord {
                pass: "check".into(),
                seconds,
                rewrites: 0,
                size: Size::of(&model),
            });
        }
        let (pipeline, after, passes) =
            (job.pipeline.to_string(), Summary::of(&model), manager.records);
        Ok((
            model,
            Report {
                pipeline,
                before,
                after,
                passes,
                findings: context.findings,
                check,
                plan_is_unedited: None,
            },
        ))
    }
}
