//! Optimizes every model of a bundle, and checks the pipeline over many steps.

use std::path::Path;
use std::sync::Arc;

use graphlathe_bundle::{ClosedLoop, Extent, StatePath, generate_sequence};
use graphlathe_check::{Comparison, Tolerance};
use graphlathe_ir::Model;
use graphlathe_ir::evaluate::{Evaluator, Feeds};
use graphlathe_precision::{Advice, Attempt, Repair, Repaired, Score};
use graphlathe_rewrite::{Error as PassError, Note, Remedy};

use super::write::{Contents, Member, Writer};
use super::{Bundle, ModelReport, Optimized};
use crate::error::BundleError;
use crate::run::same_precision_tolerances;
use crate::{Compiler, Error, PrecisionOptions, Report, Saved, Settings};

/// A shorter sequence is repeated, with the state carried on, until it has this many steps.
const MIN_STEPS: usize = 100;
/// The length of a sequence that is made up.
const GENERATED_STEPS: usize = 200;
/// A model's own tolerance when only the pipeline's outputs count. NaN and infinity still miss it.
const LAX: f64 = 1e6;

/// How to optimize a bundle.
pub struct Optimization<'a> {
    /// Only used if the pipeline has to be run.
    pub evaluator: &'a dyn Evaluator,
    /// For each model. Shapes cannot be changed.
    pub settings: Settings,
    /// fp16 or bf16. Its tolerances are those of the pipeline's outputs, named `MODEL/PORT`.
    pub precision: Option<PrecisionOptions>,
    /// The pipeline's inputs on each step. Without them, inputs are generated where some are needed.
    pub sequence: Option<Vec<Feeds>>,
    /// Puts each model's weights in a file of their own.
    pub external_data: bool,
    /// Is told what is being done.
    pub progress: &'a dyn Fn(&str),
}

impl Optimization<'_> {
    fn generates_inputs(&self) -> bool {
        self.sequence.is_none()
    }
}

/// A more careful way to convert the models, for when the plain one drifts too far.
struct Strategy {
    /// How much of the state's path stays fp32.
    keeps: Extent,
    /// Each model's own tolerance, as a share of the pipeline's; `None` for no limit.
    own_share: Option<f64>,
    /// Whether it changes anything in a pipeline without state.
    helps_without_state: bool,
    /// As the report words it.
    description: &'static str,
}

/// In the order in which they are tried. Later ones keep more in fp32.
const STRATEGIES: [Strategy; 6] = [
    Strategy {
        keeps: Extent::Carry,
        own_share: None,
        helps_without_state: false,
        description: "the state is carried in fp32",
    },
    Strategy {
        keeps: Extent::Loop,
        own_share: None,
        helps_without_state: false,
        description: "the feedback loop stays in fp32",
    },
    Strategy {
        keeps: Extent::Loop,
        own_share: Some(1.0),
        helps_without_state: true,
        description: "any feedback loop stays in fp32, and each model keeps the tolerance",
    },
    Strategy {
        keeps: Extent::Loop,
        own_share: Some(0.1),
        helps_without_state: true,
        description: "any feedback loop stays in fp32, and each model keeps a tenth of the tolerance",
    },
    Strategy {
        keeps: Extent::Upstream,
        own_share: None,
        helps_without_state: false,
        description: "all that leads to the state stays in fp32",
    },
    Strategy {
        keeps: Extent::Upstream,
        own_share: Some(0.1),
        helps_without_state: false,
        description: "all that leads to the state stays in fp32, and each model keeps a tenth of the tolerance",
    },
];

/// All models of the bundle, compiled in one way.
struct Compiled {
    models: Vec<Model>,
    reports: Vec<Report>,
    /// Of the whole pipeline, if that was run.
    check: Option<Comparison>,
    /// The description of the strategy, if one was used.
    repair: Option<&'static str>,
}

impl Attempt for Compiled {
    fn score(&self) -> Score {
        let conversions = self.reports.iter().filter_map(|report| report.precision.as_ref());
        Score::new(self.check.as_ref(), conversions)
    }
}

impl Bundle {
    /// Writes the optimized bundle into the folder `target`. Each model is calibrated on what the
    /// pipeline feeds it. If the outputs drift too far and no repair helps, nothing is written.
    pub fn optimize(&self, how: &Optimization<'_>, target: &Path) -> Result<Optimized, Error> {
        if let Some(PrecisionOptions { precision, .. }) = &how.precision
            && precision.is_quantized()
        {
            let why = format!(
                "a bundle can be converted to fp16 or bf16, but not quantized to {precision}"
            );
            return Err(PassError::Pipeline(why).into());
        }
        let reshapes = !how.settings.input_shapes.is_empty() || !how.settings.dims.is_empty();
        let retypes = how.precision.as_ref().is_some_and(|options| !options.low_io.is_empty());
        if reshapes || retypes || !how.settings.ranges.is_empty() {
            let why = "a bundle's ports stay as they are, so their shapes, dimensions and types cannot be changed";
            return Err(PassError::Pipeline(why.into()).into());
        }
        let originals = self.onnx_models()?;
        let writer =
            Writer::new(target, &self.path.file_stem().unwrap_or_default().to_string_lossy())?;

        let must_run = how.precision.is_some() || how.settings.verify || how.sequence.is_some();
        let sequence = if must_run { Some(self.sequence(how, &originals)?) } else { None };
        let reference = match &sequence {
            Some(sequence) => Some(self.run_original(how, &originals, sequence)?),
            None => None,
        };
        let optimizer = Optimizer { bundle: self, how, originals: &originals, reference };
        let Compiled { models, reports, check, repair } = optimizer.compile_and_repair()?;

        (how.progress)("writing");
        let member = |model| Member { model, file: None, external_data: how.external_data };
        let contents = Contents {
            manifest: self.manifest.clone(),
            pipeline: &self.pipeline,
            members: models.iter().map(member).collect(),
            initial: &self.initial,
        };
        let output = Saved { notes: self.notes.clone(), ..writer.write(contents, &self.files)? };
        let named = self.pipeline.stages().iter().zip(reports);
        let models = named.map(|(stage, report)| ModelReport { name: stage.name.clone(), report });
        let not_run = "by the verifier; the pipeline was not run";
        let not_run = Note::with_remedy(not_run.into(), Remedy::Verify);
        Ok(Optimized { models: models.collect(), check, repair, output, not_run })
    }

    /// The inputs of each step on which the pipeline is checked.
    fn sequence(&self, how: &Optimization<'_>, models: &[Model]) -> Result<Vec<Feeds>, Error> {
        if self.pipeline.outputs().is_empty() {
            return Err(BundleError::NoOutputs.into());
        }
        match how.sequence.as_deref() {
            Some([]) => Err(BundleError::NoSteps.into()),
            Some(given) => {
                Ok(given.iter().cycle().take(given.len().max(MIN_STEPS)).cloned().collect())
            }
            None => Ok(generate_sequence(&self.pipeline, models, GENERATED_STEPS)?),
        }
    }

    fn run_original<'a>(
        &'a self,
        how: &Optimization<'a>,
        models: &'a [Model],
        sequence: &'a [Feeds],
    ) -> Result<ClosedLoop<'a>, Error> {
        (how.progress)("running the original pipeline");
        let start = (&self.pipeline, &self.initial);
        let inputs = (sequence, how.generates_inputs());
        Ok(ClosedLoop::new(how.evaluator, start, models, inputs)?)
    }
}

/// Compiles the models of a bundle, and checks them together.
struct Optimizer<'a> {
    bundle: &'a Bundle,
    how: &'a Optimization<'a>,
    originals: &'a [Model],
    /// The run of the original pipeline, if there is to be a check.
    reference: Option<ClosedLoop<'a>>,
}

impl Optimizer<'_> {
    /// The first result with headroom for inputs that were not tried, or else the first that passes.
    fn compile_and_repair(&self) -> Result<Compiled, Error> {
        let first = self.compile_all(None)?;
        if self.how.precision.is_none() {
            return unless_it_misses(first, None);
        }
        let has_state = self.bundle.pipeline.state().next().is_some();
        let mut strategies =
            STRATEGIES.iter().filter(|strategy| has_state || strategy.helps_without_state);
        let retry = |_: &Compiled| Some(self.compile_all(Some(strategies.next()?)));
        let Repaired { best, advice } = Repair::FirstToPass.run(first, retry)?;
        // The advice is only shown for a miss, and then no strategy has helped enough.
        unless_it_misses(best, Some(advice.unwrap_or(Advice::DidNotHelp)))
    }

    fn compile_all(&self, strategy: Option<&Strategy>) -> Result<Compiled, Error> {
        let mut models = Vec::new();
        let mut reports = Vec::new();
        for (index, stage) in self.bundle.pipeline.stages().iter().enumerate() {
            (self.how.progress)(&format!("optimizing {:?}", stage.name));
            let (model, report) =
                self.compile(index, strategy).map_err(|error| in_model(&stage.name, error))?;
            models.push(model);
            // Only the check of the whole pipeline is reported.
            reports.push(Report { check: None, ..report });
        }
        let mut check = None;
        if let Some(reference) = &self.reference {
            (self.how.progress)("checking the pipeline");
            let tolerances = match &self.how.precision {
                Some(options) => options.tolerances(self.how.generates_inputs()),
                None => same_precision_tolerances(&models),
            };
            check = Some(reference.compare(&models, &tolerances)?);
        }
        let repair = strategy.map(|strategy| strategy.description);
        Ok(Compiled { models, reports, check, repair })
    }

    fn compile(&self, stage: usize, strategy: Option<&Strategy>) -> Result<(Model, Report), Error> {
        let original = &self.originals[stage];
        let mut compiler = Compiler::new(self.how.evaluator);
        compiler.settings = Settings { verify: false, ..self.how.settings.clone() };
        compiler.samples = self.reference.as_ref().map(|reference| reference.samples(stage));
        if let Some(strategy) = strategy
            && let Some(path) =
                StatePath::new(&self.bundle.pipeline, stage, &original.graph, strategy.keeps)
        {
            compiler.precision_rules.push(Arc::new(path));
        }
        let own_share = strategy.and_then(|strategy| strategy.own_share);
        match compiler.optimize(original.clone(), self.options_for_one(own_share).as_ref()) {
            Err(Error::Miss { .. }) => {
                let (model, mut report) = compiler.optimize(original.clone(), None)?;
                report.findings.notes.push("it misses its own tolerance, and stays in fp32".into());
                Ok((model, report))
            }
            other => other,
        }
    }

    /// The options for one model, whose tolerance is `share` of the pipeline's strictest.
    fn options_for_one(&self, share: Option<f64>) -> Option<PrecisionOptions> {
        let mut options = self.how.precision.clone()?;
        let tolerances = options.tolerances(self.how.generates_inputs());
        let own = tolerances.given.iter().filter(|given| given.output.is_some());
        let strictest = own.map(|given| given.limit).fold(tolerances.for_all(), f64::min);
        let limit = share.map_or(LAX, |share| share * strictest);
        options.tolerance = vec![Tolerance { output: None, limit }];
        // A pattern may be meant for another model.
        options.lenient = true;
        Some(options)
    }
}

/// `compiled`, or an error with `advice` if the pipeline misses its tolerance.
fn unless_it_misses(compiled: Compiled, advice: Option<Advice>) -> Result<Compiled, Error> {
    if let Some(check) = &compiled.check
        && !check.passed()
    {
        let mut lines =
            vec![format!("the pipeline ran for {} steps with its own state", check.batches)];
        lines.extend(advice.map(|advice| advice.to_string()));
        return Err(Error::Miss {
            check: Box::new(check.clone()),
            advice: lines,
            remedy: None,
            rejected: None,
        });
    }
    Ok(compiled)
}

/// Adds the name of a model to its error, unless any model would have given the same.
fn in_model(name: &str, error: Error) -> Error {
    match error {
        Error::Compile(PassError::Pipeline(_))
        | Error::Check(graphlathe_check::Error::Runtime(_)) => error,
        _ => BundleError::InModel { model: format!("model {name:?}"), cause: error.into() }.into(),
    }
}
