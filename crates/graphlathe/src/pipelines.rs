//! The standard pipelines, and the settings that shape any pipeline.

use std::borrow::Cow;
use std::fmt::Display;

use graphlathe_ir::{Model, Op};
use graphlathe_passes::{newest_opset_at, run};
use graphlathe_precision as precision;
use graphlathe_precision::{Plan, PrecisionOptions};
use graphlathe_rewrite::manager::{Options, Pipeline};
use graphlathe_rewrite::{Error, Target};

use crate::TargetKind;

/// Fusions come before `share`, which could tie two of their patterns together, and before
/// `fold-linear`, which could take their constants. They can raise the opset, hence the second `canonicalize`.
pub(crate) const CLEAN: &str = "canonicalize,remove-dead,standardize-contrib,\
    fixpoint(simplify,resolve-control-flow,fuse-layer-norm,fuse,share,infer-shapes{outputs=false}),\
    canonicalize,fixpoint(fold-linear,move-transposes,simplify,share),remove-dead,suggest-opset";
const LOWER: &str = "pack-projections,branch-on-mask,fixpoint(simplify,resolve-control-flow),\
    lower-to-target,share,remove-dead";
const FINISH: &str = "pad-empty-attention,legalize,report-custom-ops,suggest-freezing,unique-names";

/// The choices that all pipelines share.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// What the result is for. Without one, standard ONNX; com.microsoft operators then stay as they are.
    pub target: Option<TargetKind>,
    /// The opset of the result. By default it rises only as far as a fusion or the precision needs.
    pub opset: Option<i64>,
    /// Without `opset`: raises a lower opset to this, and to 19 if the model has Q/DQ nodes, as AutoCast does.
    pub min_opset: Option<i64>,
    /// The highest IR version of the result, for an older runtime. The opset rises no further than
    /// that allows.
    pub max_ir_version: Option<i64>,
    /// `NAME=1,3,224,224` for each input whose shape is fixed.
    pub input_shapes: Vec<String>,
    /// `batch=1` or `batch=N` for each dimension that is fixed or renamed.
    pub dims: Vec<String>,
    /// Makes constants of the weights that are also listed as inputs, which callers can then no longer override.
    pub freeze_weights: bool,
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

impl Settings {
    pub(crate) fn optimize(&self, precision: Option<&PrecisionOptions>) -> Result<Pipeline, Error> {
        let mut pipeline = self.fix_shapes();
        pipeline.append(CLEAN)?;
        if let Some(options) = precision {
            pipeline.push(precision::PASS, options.to_options());
            pipeline.append("simplify")?;
        }
        if self.target.is_some_and(|target| target != TargetKind::Onnx) {
            pipeline.append(LOWER)?;
        }
        pipeline.append(FINISH)?;
        Ok(self.with_ir_version(pipeline))
    }

    /// Takes on the settings of the run that made `plan`, and gives that run's pipeline.
    pub fn restore(&mut self, plan: &Plan) -> Result<Pipeline, Error> {
        let unreadable = |part: &str, error: &dyn Display| {
            Error::Refused(format!("the plan's {part} cannot be read: {error}"))
        };
        let pipeline: Pipeline =
            plan.pipeline.parse().map_err(|error| unreadable("pipeline", &error))?;
        let target = plan.target.as_deref().map(str::parse).transpose();
        self.target = target.map_err(|error| unreadable("target", &error))?;
        (self.opset, self.max_ir_version) = (plan.opset, plan.max_ir_version);
        (self.skip, self.stop_after) = (plan.skip.clone(), plan.stop_after);
        self.freeze_weights = pipeline.find("freeze-weights").is_some();
        if let Some(call) = pipeline.find("fix-shapes") {
            (self.input_shapes, self.dims) = (call.options.all("input")?, call.options.all("dim")?);
        }
        Ok(pipeline)
    }

    /// `passes`, with what the settings ask for around them.
    pub(crate) fn transform(&self, passes: Pipeline) -> Result<Pipeline, Error> {
        let converts = self.opset.is_some() || self.target.is_some();
        let legalizes = converts || (!passes.0.is_empty() && self.max_ir_version.is_some());
        let sets_ir_version =
            converts || self.max_ir_version.is_some() || passes.find("convert-opset").is_some();
        let mut pipeline = self.fix_shapes();
        pipeline.0.extend(passes.0);
        if legalizes {
            pipeline.append("legalize")?;
        }
        Ok(if sets_ir_version { self.with_ir_version(pipeline) } else { pipeline })
    }

    /// The model that samples must fit: with the input shapes that these settings fix, and with its
    /// functions inlined, so that it shows whether a batch may be cut.
    pub fn with_fixed_shapes<'a>(&self, model: &'a Model) -> Result<Cow<'a, Model>, Error> {
        let (mut pipeline, mut model) = (self.fix_shapes(), Cow::Borrowed(model));
        if !model.functions.is_empty() {
            pipeline.append("inline-functions")?;
        }
        if !pipeline.0.is_empty() {
            run(model.to_mut(), &pipeline.to_string())?;
        }
        Ok(model)
    }

    /// The passes that change the inputs as the settings ask.
    pub(crate) fn fix_shapes(&self) -> Pipeline {
        let mut pipeline = Pipeline::default();
        if self.freeze_weights {
            pipeline.push("freeze-weights", Options::default());
        }
        if !self.input_shapes.is_empty() || !self.dims.is_empty() {
            pipeline.push(
                "fix-shapes",
                Options::default().with("input", &self.input_shapes).with("dim", &self.dims),
            );
        }
        pipeline
    }

    fn with_ir_version(&self, mut pipeline: Pipeline) -> Pipeline {
        pipeline.push("set-ir-version", Options::default().with("max", self.max_ir_version));
        pipeline
    }

    pub(crate) fn target_for(&self, model: &Model) -> Target {
        let mut target = self.target.map_or_else(Target::default, TargetKind::target);
        if let Some(max_opset) = self.max_ir_version.and_then(newest_opset_at) {
            target.max_opset = max_opset;
        }
        if let Some(lowest) = self.min_opset {
            let graph = &model.graph;
            let is_quantized =
                graph.walk().iter().any(|&node| graph[node].op.is(Op::DequantizeLinear));
            target.min_opset = if is_quantized { lowest.max(19) } else { lowest };
        }
        target.opset = self.opset.or(target.opset);
        target
    }
}
