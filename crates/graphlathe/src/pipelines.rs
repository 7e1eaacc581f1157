//! The standard pipelines.

use std::borrow::Cow;

use graphlathe_ir::Model;
use graphlathe_precision::{self as precision, Plan, PrecisionError, PrecisionOptions};
use graphlathe_rewrite::manager::{Declared, Options, PassManager, Pipeline, Step};
use graphlathe_rewrite::{Context, Target};

use crate::error::{Error, PlanError};
use crate::settings::{Settings, is_interval};
use crate::targets::TargetKind;

/// Fusions come before `share`, which could tie two of their patterns together, and before
/// `fold-linear`, which could take their constants. They can raise the opset, hence the second `canonicalize`.
pub(crate) const CLEAN: &str = "canonicalize,remove-dead,standardize-contrib,\
    fixpoint(simplify,resolve-control-flow,fuse-layer-norm,fuse,share,infer-shapes{outputs=false}),\
    canonicalize,fixpoint(fold-linear,move-transposes,simplify,share),remove-dead";
/// For a target with fused forms of its own.
const LOWER: &str = "pack-projections,branch-on-mask,fixpoint(simplify,resolve-control-flow),\
    lower-to-target,share,remove-dead";
/// The pass in it whose attention may keep its scores in fp16.
const LOWER_TO_TARGET: &str = "lower-to-target";
const FINISH: &str = "legalize,report-custom-ops,suggest-freezing,unique-names";

impl Settings {
    pub(crate) fn optimize(&self, precision: Option<&PrecisionOptions>) -> Result<Pipeline, Error> {
        let mut pipeline = self.fix_shapes();
        pipeline.append(CLEAN)?;
        let target = self.target.as_ref().map(TargetKind::target).unwrap_or_default();
        let quantized = precision.filter(|options| options.precision.is_quantized());
        let rest = quantized.map(PrecisionOptions::for_the_rest);
        let halved = match quantized {
            Some(_) if target.quantization.rest_in_fp16 => rest.as_ref(),
            Some(options) if !options.low_io.is_empty() => {
                let (option, precision) =
                    ("converting inputs and outputs, except for a GPU,", options.precision);
                return Err(PrecisionError::NotForPrecision { option, precision }.into());
            }
            Some(_) => None,
            None => precision,
        };
        if target.is_restricted() {
            let computed = halved.filter(|_| !target.arithmetic.only_stores_halves);
            let low = computed.map(|options| options.precision.dtype());
            pipeline.push("choose-opset", Options::default().with("for", low));
        } else {
            pipeline.append("suggest-opset")?;
        }
        if precision.is_some() && (self.narrow_fp64 || target.arithmetic.narrows_fp64) {
            pipeline.append(precision::NARROW_FP64)?;
        }
        if let Some(options) = quantized {
            pipeline.push(precision::QUANTIZE, options.to_options());
        }
        if let Some(options) = halved {
            pipeline.push(precision::PASS, options.to_options());
            pipeline.append("simplify")?;
        }
        if target.has_own_forms() {
            pipeline.append(LOWER)?;
        }
        pipeline.append("pad-empty-attention")?;
        if target.is_restricted() {
            pipeline.append("fit-target")?;
        }
        pipeline.append(FINISH)?;
        self.set_ir_version(&mut pipeline);
        Ok(pipeline)
    }

    /// `passes`, with what the settings ask for around them.
    pub(crate) fn transform(&self, passes: Pipeline) -> Result<Pipeline, Error> {
        let converts = self.opset.is_some() || self.target.is_some();
        let limits_ir_version = self.max_ir_version.is_some();
        let legalizes = converts || (limits_ir_version && !passes.0.is_empty());
        let sets_ir_version =
            converts || limits_ir_version || passes.find("convert-opset").is_some();

        let mut pipeline = self.fix_shapes();
        pipeline.0.extend(passes.0);
        if self.target.as_ref().is_some_and(|kind| kind.target().is_restricted()) {
            pipeline.append("choose-opset,fit-target")?;
        }
        if legalizes {
            pipeline.append("legalize")?;
        }
        if sets_ir_version {
            self.set_ir_version(&mut pipeline);
        }
        Ok(pipeline)
    }

    /// Takes on the settings of the run that made `plan`, and gives that run's pipeline. A plan
    /// does not hold a caller's own target, so these settings must have it already.
    pub fn restore(&mut self, plan: &Plan) -> Result<Pipeline, Error> {
        let pipeline: Pipeline = plan.pipeline.parse().map_err(PlanError::Pipeline)?;
        match plan.target.as_deref() {
            None => self.target = None,
            Some(TargetKind::CUSTOM) if matches!(self.target, Some(TargetKind::Custom(_))) => {}
            Some(TargetKind::CUSTOM) => return Err(PlanError::NeedsCustomTarget.into()),
            Some(name) => self.target = Some(name.parse().map_err(PlanError::Target)?),
        }
        self.opset = plan.opset;
        self.max_ir_version = plan.max_ir_version;
        self.skip.clone_from(&plan.skip);
        self.stop_after = plan.stop_after;
        self.freeze_weights = pipeline.find("freeze-weights").is_some();
        self.ranges = Options::default().with("range", &plan.ranges).all("range")?;
        self.dims.retain(|dim| !is_interval(dim));
        if let Some(call) = pipeline.find("fix-shapes") {
            self.input_shapes = call.options.all("input")?;
            self.dims = call.options.all("dim")?;
        }
        self.dims.extend_from_slice(&plan.dims);
        Ok(pipeline)
    }

    /// The model that samples must fit: with the input shapes that these settings fix, and with its
    /// functions inlined, so that it shows whether a batch may be cut.
    pub fn with_fixed_shapes<'a>(&self, model: &'a Model) -> Result<Cow<'a, Model>, Error> {
        let mut pipeline = self.fix_shapes();
        if !model.functions.is_empty() {
            pipeline.append("inline-functions")?;
        }
        if pipeline.0.is_empty() {
            return Ok(Cow::Borrowed(model));
        }
        let mut fixed = model.clone();
        let mut context = Context::new(Target::default(), model);
        PassManager::new(&graphlathe_passes::registry()).run(
            &pipeline,
            &mut fixed,
            &mut context,
        )?;
        Ok(Cow::Owned(fixed))
    }

    /// The passes that change the inputs as the settings ask.
    pub(crate) fn fix_shapes(&self) -> Pipeline {
        let mut pipeline = Pipeline::default();
        if self.freeze_weights {
            pipeline.push("freeze-weights", Options::default());
        }
        let dims: Vec<_> = self.dims.iter().filter(|dim| !is_interval(dim)).collect();
        if !self.input_shapes.is_empty() || !dims.is_empty() {
            let options = Options::default().with("input", &self.input_shapes).with("dim", dims);
            pipeline.push("fix-shapes", options);
        }
        pipeline
    }

    fn set_ir_version(&self, pipeline: &mut Pipeline) {
        pipeline.push("set-ir-version", Options::default().with("max", self.max_ir_version));
        if let Some(cap) = self.ir_version_cap {
            pipeline.push("cap-ir-version", Options::default().with("at", [cap]));
        }
    }
}

/// Has attention keep its scores in fp32.
pub(crate) fn keep_scores_exact(pipeline: &mut Pipeline) {
    for step in &mut pipeline.0 {
        if let Step::Pass(call) = step
            && call.name == LOWER_TO_TARGET
        {
            call.options = Options::default().with("low-scores", [false]);
        }
    }
}

/// Takes out the passes that follow a change of precision and may change a last digit. Says
/// whether there were any.
pub(crate) fn keep_last_digits(pipeline: &mut Pipeline) -> bool {
    let count = pipeline.0.len();
    let rounds_otherwise = |name: &str| name == LOWER_TO_TARGET || name == "pack-projections";
    pipeline.0.retain(|step| !matches!(step, Step::Pass(call) if rounds_otherwise(&call.name)));
    pipeline.0.len() < count
}
