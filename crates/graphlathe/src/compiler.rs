//! The library's front door: each task as a pipeline, with the caller's passes, samples and hooks.

use std::borrow::Cow;
use std::sync::Arc;

use graphlathe_check::{
    Checker, Comparison, Error as CheckError, Metric, RESULT, Stated, with_generated_inputs,
};
use graphlathe_ir::Model;
use graphlathe_ir::evaluate::{EvalError, Evaluator, NoEvaluator, Samples};
use graphlathe_precision as precision;
use graphlathe_precision::{Plan, PrecisionOptions, PrecisionRule, Progress, fingerprint};
use graphlathe_rewrite::manager::{Hook, Pipeline, Registry, announce};

use crate::backend::Backend;
use crate::error::PlanError;
use crate::format::Format;
use crate::report::Report;
use crate::run::{CHECK, Run, same_precision_tolerances};
use crate::settings::is_interval;
use crate::{Error, Settings};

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
    /// The caller's own measure of error, for checks and for the repair of a change of precision.
    pub metric: Option<Arc<dyn Metric>>,
    /// Called around each pass, in this order.
    pub hooks: Vec<&'a mut dyn Hook>,
    /// Hears how far the long steps of a quantization are.
    pub progress: Progress<'a>,
    /// The caller's own back ends. One takes the place of the built-in one of its format.
    pub backends: Vec<Backend>,
    pub(crate) evaluator: &'a dyn Evaluator,
}

/// A model in the form that one format's writer takes.
pub struct Lowered<'a> {
    /// The format that it is for.
    pub format: Format,
    /// The model itself, if the format has no back end.
    pub model: Cow<'a, Model>,
    /// What the back end's pipeline did.
    pub report: Option<Report>,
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
        Compiler {
            settings: Settings::default(),
            registry: crate::registry(),
            samples: None,
            precision_rules: Vec::new(),
            metric: None,
            hooks: Vec::new(),
            progress: &|_, _| {},
            backends: Vec::new(),
            evaluator,
        }
    }

    /// Cleans and fuses a model, and converts it to a low precision if one is given.
    pub fn optimize(
        &mut self,
        model: Model,
        precision: Option<&PrecisionOptions>,
    ) -> Result<(Model, Report), Error> {
        if let Some(options) = precision {
            options.check_limits()?;
        }
        let pipeline = self.settings.optimize(precision)?;
        Run { precision: precision.cloned(), ..self.run(pipeline) }.on(model)
    }

    /// Changes only what the settings ask for. With none, nothing changes.
    pub fn convert(&mut self, model: Model) -> Result<(Model, Report), Error> {
        self.transform(model, Pipeline::default())
    }

    /// Runs a pipeline of the caller's, and then does what the settings ask for.
    pub fn transform(&mut self, model: Model, passes: Pipeline) -> Result<(Model, Report), Error> {
        let pipeline = self.settings.transform(passes)?;
        let precision = precision_in(&pipeline)?;
        Run { precision, ..self.run(pipeline) }.on(model)
    }

    /// Runs the back end of `format` on a copy of `model`, with this compiler's passes and hooks and
    /// its settings for debugging. With `verify`, the result is held against `model` if it can be run.
    pub fn lower<'m>(&mut self, model: &'m Model, format: Format) -> Result<Lowered<'m>, Error> {
        let own = self.backends.iter().find(|backend| backend.format == format);
        let backend = if own.is_some() { own.cloned() } else { format.backend()? };
        let Some(backend) = backend else {
            return Ok(Lowered { format, model: Cow::Borrowed(model), report: None });
        };
        let pipeline = backend.pipeline_for(model);
        let is_checked = self.settings.verify && backend.can_be_checked(model);
        let settings = Settings {
            target: Some(backend.target.into()),
            trace: self.settings.trace,
            verify_each: self.settings.verify_each,
            stop_after: self.settings.stop_after,
            skip: self.settings.skip.clone(),
            ..Settings::default()
        };
        let (lowered, mut report) =
            Run { settings: &settings, ..self.run(pipeline) }.on(model.clone())?;
        if is_checked {
            report.check = self.check_lowering(model, &lowered, format)?;
        }
        Ok(Lowered { format, model: Cow::Owned(lowered), report: Some(report) })
    }

    /// `None` if the evaluator does not load the lowered model, which is meant for another runtime.
    fn check_lowering(
        &mut self,
        model: &Model,
        lowered: &Model,
        format: Format,
    ) -> Result<Option<Comparison>, Error> {
        announce(&mut self.hooks, CHECK, lowered)?;
        let tolerances = same_precision_tolerances([lowered]);
        let compare = |samples: &dyn Samples| {
            Checker::new(self.evaluator, model, samples).compare(lowered, &tolerances)
        };
        let outcome = match self.samples {
            Some(samples) => compare(samples),
            None => with_generated_inputs(self.evaluator, model, &Stated::default(), |inputs| {
                compare(inputs)
            }),
        };
        match outcome {
            Ok(check) if check.is_within_tolerance() => Ok(Some(check)),
            Ok(check) => {
                let advice =
                    vec![format!("it is the lowering to {format} that changes the model so")];
                Err(Error::Miss { check: Box::new(check), advice, remedy: None, rejected: None })
            }
            Err(CheckError::Evaluation { model: RESULT, error: EvalError::Load(_) }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// The plan of a run of this compiler on `original`, if that run changed the precision.
    pub fn plan(&self, original: &Model, report: &Report) -> Option<Plan> {
        let choices = match &report.quantization {
            Some(quantization) => {
                Plan::quantized(quantization.planned(), report.precision.as_ref())
            }
            None => Plan::of(report.precision.as_ref()?),
        };
        let plan = Plan {
            model: fingerprint(original),
            pipeline: report.pipeline.clone(),
            target: self.settings.target.as_ref().map(ToString::to_string),
            opset: self.settings.opset,
            max_ir_version: self.settings.max_ir_version,
            skip: self.settings.skip.clone(),
            stop_after: self.settings.stop_after,
            ranges: self.settings.ranges.iter().map(ToString::to_string).collect(),
            dims: self.settings.dims.iter().filter(|dim| is_interval(dim)).cloned().collect(),
            ..choices
        };
        let has_missed = report.check.as_ref().is_some_and(|check| !check.passed());
        Some(if has_missed { plan.marked_as_missed() } else { plan.sealed() })
    }

    /// Repeats the run that made `plan`, with the plan's precisions. Nothing is run unless there are samples.
    pub fn apply_plan(&mut self, model: Model, plan: &Plan) -> Result<(Model, Report), Error> {
        if plan.model != fingerprint(&model) {
            return Err(PlanError::OtherModel.into());
        }
        if plan.has_missed() && self.samples.is_none() {
            return Err(PlanError::Missed.into());
        }
        let pipeline = self.settings.restore(plan)?;
        let precision = precision_in(&pipeline)?;
        Run { precision, plan: Some(plan), ..self.run(pipeline) }.on(model)
    }

    /// A run that keeps the precision, with all that this compiler has.
    fn run(&mut self, pipeline: Pipeline) -> Run<'_, 'a> {
        Run {
            pipeline,
            precision: None,
            plan: None,
            settings: &self.settings,
            registry: &self.registry,
            precision_rules: &self.precision_rules,
            hooks: &mut self.hooks,
            evaluator: self.evaluator,
            samples: self.samples,
            metric: self.metric.as_ref(),
            progress: self.progress,
        }
    }
}

/// The options that the result of a pipeline which came as text is checked by.
fn precision_in(pipeline: &Pipeline) -> Result<Option<PrecisionOptions>, Error> {
    let call = pipeline.find(precision::QUANTIZE).or_else(|| pipeline.find(precision::PASS));
    let Some(call) = call else { return Ok(None) };
    Ok(Some(PrecisionOptions::parse(&call.options)?))
}
