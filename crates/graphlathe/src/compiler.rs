//! The standard pipelines, and the checks that follow any pipeline.

use std::sync::Arc;
use std::time::Instant;

use graphlathe_ir::Model;
use graphlathe_ir::evaluate::{Evaluator, Feeds};
use graphlathe_passes::check::{Checker, generate_inputs};
use graphlathe_passes::manager::{
    Hook, Options, PassManager, PassRecord, Pipeline, Registry, Size,
};
use graphlathe_passes::precision::{self, PrecisionOptions, PrecisionRule};
use graphlathe_passes::{Context, Target, newest_opset_at};

use crate::Error;
use crate::report::{Report, Summary};

/// What `optimize` does before any change of precision.
const CLEAN: &str = "canonicalize,remove-dead,standardize-contrib,\
    fixpoint(simplify,resolve-control-flow,fuse-layer-norm,fuse,share,infer-shapes{outputs=false}),\
    fixpoint(fold-linear,move-transposes,simplify,share),remove-dead,suggest-opset";
/// The relative L2 error that `verify` allows rewrites that keep the precision.
pub(crate) const EXACT_TOLERANCE: f64 = 1e-4;

/// The choices that all pipelines share.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The opset of the result. By default it rises only as far as a fusion or the precision needs.
    pub opset: Option<i64>,
    pub max_ir_version: Option<i64>,
    /// `NAME=1,3,224,224` for each input whose shape is fixed.
    pub input_shapes: Vec<String>,
    /// `batch=1` or `batch=N` for each dimension that is fixed or renamed.
    pub dims: Vec<String>,
    /// Runs the result against the original even if the precision stays.
    pub verify: bool,
    /// Runs the verifier after every pass.
    pub verify_each: bool,
    /// Makes no optional rewrite after this many.
    pub stop_after: Option<usize>,
    /// Passes and rules to leave out.
    pub skip: Vec<String>,
    /// Records why rules decline.
    pub trace: bool,
}

/// Runs pipelines on models. A result is only returned if it has passed its checks.
pub struct Compiler<'a> {
    pub settings: Settings,
    /// The built-in passes, and any that the caller adds.
    pub registry: Registry,
    /// Inputs to calibrate and check on. A change of precision needs them.
    pub samples: Option<&'a [Feeds]>,
    pub precision_rules: Vec<Arc<dyn PrecisionRule>>,
    pub hooks: Vec<&'a mut dyn Hook>,
    evaluator: &'a dyn Evaluator,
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
        let mut pipeline: Pipeline = CLEAN.parse()?;
        if let Some(options) = precision {
            pipeline.push(precision::PASS, options.to_options());
            pipeline.push("simplify", Options::default());
        }
        pipeline.0.extend("report-custom-ops,legalize,unique-names".parse::<Pipeline>()?.0);
        self.run(model, pipeline, true)
    }

    /// Changes only what the settings ask for. With none, nothing changes.
    pub fn convert(&mut self, model: Model) -> Result<(Model, Report), Error> {
        self.transform(model, Pipeline::default())
    }

    /// Runs a pipeline of the caller's, and then does what the settings ask for.
    pub fn transform(
        &mut self,
        model: Model,
        mut pipeline: Pipeline,
    ) -> Result<(Model, Report), Error> {
        let converts = self.settings.opset.is_some() || pipeline.contains("convert-opset");
        if self.settings.opset.is_some()
            || (!pipeline.0.is_empty() && self.settings.max_ir_version.is_some())
        {
            pipeline.push("legalize", Options::default());
        }
        self.run(model, pipeline, converts)
    }

    fn run(
        &mut self,
        mut model: Model,
        middle: Pipeline,
        lowest_ir: bool,
    ) -> Result<(Model, Report), Error> {
        let settings = &self.settings;
        let mut pipeline = Pipeline::default();
        if !settings.input_shapes.is_empty() || !settings.dims.is_empty() {
            pipeline.push(
                "fix-shapes",
                Options::default()
                    .with("input", &settings.input_shapes)
                    .with("dim", &settings.dims),
            );
        }
        pipeline.0.extend(middle.0);
        if lowest_ir || settings.max_ir_version.is_some() {
            pipeline
                .push("set-ir-version", Options::default().with("max", settings.max_ir_version));
        }

        let lowers = pipeline.contains(precision::PASS);
        let generated = (settings.verify && !lowers && self.samples.is_none())
            .then(|| generate_inputs(&model.graph))
            .transpose()?;
        let generated = generated.map(|feeds| [feeds]);
        let samples = self
            .samples
            .or(generated.as_ref().map(|batch| batch.as_slice()))
            .filter(|_| lowers || settings.verify);

        let mut context = Context::new(self.target(&model));
        context.checker = samples.map(|samples| Checker::new(self.evaluator, &model, samples));
        context.precision_rules.clone_from(&self.precision_rules);
        (context.rewrites_left, context.skip, context.trace) =
            (settings.stop_after, settings.skip.clone(), settings.trace);
        let before = Summary::of(&model);
        let mut manager = PassManager::new(&self.registry);
        manager.verify_each = settings.verify_each;
        manager.hooks = self.hooks.iter_mut().map(|hook| &mut **hook as &mut dyn Hook).collect();
        manager.run(&pipeline, &mut model, &mut context)?;

        let mut check = None;
        if let Some(checker) = &mut context.checker {
            manager.hooks.iter_mut().for_each(|hook| hook.before_pass("check", &model));
            let (start, tolerance) = (
                Instant::now(),
                context
                    .findings
                    .precision
                    .as_ref()
                    .map_or(EXACT_TOLERANCE, |report| report.tolerance),
            );
            let comparison = checker.compare(&model, tolerance)?;
            if !comparison.passed() {
                return Err(graphlathe_passes::Error::Miss(Box::new(comparison)).into());
            }
            let seconds = start.elapsed().as_secs_f64();
            manager.records.push(PassRecord {
                pass: "check".into(),
                seconds,
                rewrites: 0,
                size: Size::of(&model),
            });
            check = Some(comparison);
        }
        let report = Report {
            pipeline: pipeline.to_string(),
            before,
            after: Summary::of(&model),
            passes: manager.records,
            findings: context.findings,
            check,
            generated_inputs: generated.is_some(),
        };
        Ok((model, report))
    }

    fn target(&self, model: &Model) -> Target {
        let mut target = Target::onnx(model);
        target.max_opset =
            self.settings.max_ir_version.and_then(newest_opset_at).unwrap_or(target.max_opset);
        match self.settings.opset {
            Some(opset) => target.at_opset(opset),
            None => target,
        }
    }
}
