//! Optimizes every model of a bundle, and checks the pipeline over many steps.

use std::path::Path;
use std::sync::Arc;

use graphlathe_bundle::{ClosedLoop, Extent, StatePath, generate_sequence};
use graphlathe_check::{Comparison, Tolerance, Tolerances};
use graphlathe_ir::Model;
use graphlathe_ir::evaluate::{Evaluator, Feeds};
use graphlathe_rewrite::Error as PassError;
use itertools::Itertools;

use super::write::{Contents, Member, Writer};
use super::{Bundle, ModelReport, Optimized, refused};
use crate::compiler::same_precision_tolerances;
use crate::{Compiler, Error, PrecisionOptions, Report, Saved, Settings};

/// A shorter sequence is repeated, with the state carried on, until it has this many steps.
const MIN_STEPS: usize = 100;
const GENERATED_STEPS: usize = 200;
/// A model's own tolerance when only the pipeline's outputs count. NaN and infinity still miss it.
const LAX: f64 = 1e6;

/// How to optimize a bundle.
pub struct Optimization<'a> {
    /// Only used if the pipeline has to be run.
    pub evaluator: &'a dyn Evaluator,
    /// For each model. Shapes cannot be changed.
    pub settings: Settings,
    /// Its tolerances are those of the pipeline's outputs, named `MODEL/PORT`.
    pub precision: Option<PrecisionOptions>,
    /// The pipeline's inputs on each step. Without them, inputs are generated where some are needed.
    pub sequence: Option<Vec<Feeds>>,
    /// Puts each model's weights in a file of their own.
    pub external_data: bool,
    /// Is told what is being done.
    pub progress: &'a dyn Fn(&str),
}

/// A way to convert the models. Later ones keep more in fp32.
#[derive(Clone, Copy)]
struct Strategy {
    keeps: Option<Extent>,
    /// Each model's own tolerance, as a share of the pipeline's.
    share: Option<f64>,
    repair: Option<&'static str>,
}

const STRATEGIES: [Strategy; 7] = {
    const fn repair(keeps: Extent, share: Option<f64>, what: &'static str) -> Strategy {
        Strategy { keeps: Some(keeps), share, repair: Some(what) }
    }
    [
        Strategy { keeps: None, share: None, repair: None },
        repair(Extent::Carry, None, "the state is carried in fp32"),
        repair(Extent::Loop, None, "the feedback loop stays in fp32"),
        repair(
            Extent::Loop,
            Some(1.0),
            "any feedback loop stays in fp32, and each model keeps the tolerance",
        ),
        repair(
            Extent::Loop,
            Some(0.1),
            "any feedback loop stays in fp32, and each model keeps a tenth of the tolerance",
        ),
        repair(Extent::Upstream, None, "all that leads to the state stays in fp32"),
        repair(
            Extent::Upstream,
            Some(0.1),
            "all that leads to the state stays in fp32, and each model keeps a tenth of the tolerance",
        ),
    ]
};

/// The models after one strategy.
struct Attempt {
    models: Vec<Model>,
    reports: Vec<Report>,
    check: Option<Comparison>,
    repair: Option<&'static str>,
}

impl Bundle {
    /// Writes the optimized bundle into the folder `target`. Each model is calibrated on what the
    /// pipeline feeds it. If the outputs drift too far and no repair helps, nothing is written.
    pub fn optimize(&self, how: &Optimization<'_>, target: &Path) -> Result<Optimized, Error> {
        let reshapes = !how.settings.input_shapes.is_empty() || !how.settings.dims.is_empty();
        if reshapes || how.precision.as_ref().is_some_and(|options| !options.low_io.is_empty()) {
            let why = "a bundle's ports stay as they are, so --input-shape, --dim and --low-io do not apply";
            return Err(PassError::Pipeline(why.into()).into());
        }
        let originals = self.onnx_models()?;
        let writer =
            Writer::new(target, &self.path.file_stem().unwrap_or_default().to_string_lossy())?;
        let runs = how.precision.is_some() || how.settings.verify || how.sequence.is_some();
        let sequence = runs.then(|| self.sequence(how, &originals)).transpose()?;
        let reference = sequence.as_deref().map(|sequence| {
            (how.progress)("running the original pipeline");
            let (start, inputs) =
                ((&self.pipeline, &self.initial), (sequence, how.sequence.is_none()));
            ClosedLoop::new(how.evaluator, start, &originals, inputs)
        });
        let search =
            Search { bundle: self, how, originals: &originals, reference: reference.transpose()? };
        let Attempt { models, reports, check, repair } = search.best()?;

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
        Ok(Optimized { models: models.collect(), check, repair, output })
    }

    fn sequence(&self, how: &Optimization<'_>, models: &[Model]) -> Result<Vec<Feeds>, Error> {
        match how.sequence.as_deref() {
            _ if self.pipeline.outputs().is_empty() => {
                Err(refused("the pipeline has no outputs, so nothing can be checked"))
            }
            Some([]) => Err(refused("the sequence has no steps")),
            Some(given) => {
                Ok(given.iter().cycle().take(given.len().max(MIN_STEPS)).cloned().collect())
            }
            None => Ok(generate_sequence(&self.pipeline, models, GENERATED_STEPS)?),
        }
    }
}

/// The search for a strategy that keeps the tolerance.
struct Search<'a> {
    bundle: &'a Bundle,
    how: &'a Optimization<'a>,
    originals: &'a [Model],
    reference: Option<ClosedLoop<'a>>,
}

impl Search<'_> {
    /// The first attempt with headroom for inputs that were not tried, or else the first that passes.
    fn best(&self) -> Result<Attempt, Error> {
        let has_state = self.bundle.pipeline.state().next().is_some();
        let is_worth_trying = |strategy: &&Strategy| match (strategy.keeps, strategy.share) {
            (None, _) => true,
            _ if self.how.precision.is_none() => false,
            (Some(Extent::Loop), Some(_)) => true,
            _ => has_state,
        };
        let generated = self.how.sequence.is_none();
        let aim = self.how.precision.as_ref().map_or(1.0, |own| own.precision.aim(generated));
        let (mut passing, mut misses) = (None, Vec::new());
        let mut advice =
            self.how.precision.as_ref().map(|_| "keeping more nodes in fp32 did not help");
        for strategy in STRATEGIES.iter().filter(is_worth_trying) {
            let attempt = self.attempt(strategy)?;
            let mut precisions = attempt.reports.iter().filter_map(|x| x.precision.as_ref());
            if strategy.repair.is_some() && precisions.all(|report| report.gains_nothing()) {
                advice = Some(
                    "to do better, every matrix product and convolution would have to stay fp32",
                );
                continue;
            }
            match &attempt.check {
                Some(check) if !check.passed() => misses.push(check.clone()),
                Some(check) if check.strain(aim) > aim => passing = passing.or(Some(attempt)),
                _ => return Ok(attempt),
            }
        }
        let closest = misses.into_iter().min_by(|a, b| a.strain(aim).total_cmp(&b.strain(aim)));
        passing.ok_or_else(|| {
            let Some(check) = closest else { return refused("no model could be converted") };
            let steps = format!("the pipeline ran for {} steps with its own state", check.batches);
            let advice = [steps].into_iter().chain(advice.map(String::from)).collect();
            Error::Miss { check: Box::new(check), advice }
        })
    }

    fn attempt(&self, strategy: &Strategy) -> Result<Attempt, Error> {
        let stages = 0..self.originals.len();
        let compiled: Vec<_> = stages.map(|stage| self.compile(stage, strategy)).try_collect()?;
        let (models, reports): (Vec<_>, _) = compiled.into_iter().unzip();
        let check = self.reference.as_ref().map(|reference| {
            (self.how.progress)("checking the pipeline");
            reference.compare(&models, &self.tolerances(&models))
        });
        Ok(Attempt { check: check.transpose()?, models, reports, repair: strategy.repair })
    }

    fn tolerances(&self, results: &[Model]) -> Tolerances {
        match &self.how.precision {
            Some(options) => options.tolerances(self.how.sequence.is_none()),
            None => same_precision_tolerances(results),
        }
    }

    fn compile(&self, stage: usize, strategy: &Strategy) -> Result<(Model, Report), Error> {
        let (pipeline, model) = (&self.bundle.pipeline, &self.originals[stage]);
        let name = &pipeline.stages()[stage].name;
        (self.how.progress)(&format!("optimizing {name:?}"));
        let mut compiler = Compiler::new(self.how.evaluator);
        compiler.settings = Settings { verify: false, ..self.how.settings.clone() };
        compiler.samples = self.reference.as_ref().map(|reference| reference.samples(stage));
        let path = strategy.keeps.and_then(|x| StatePath::new(pipeline, stage, &model.graph, x));
        compiler.precision_rules.extend(path.map(|path| Arc::new(path) as _));

        let options = self.how.precision.clone().map(|mut options| {
            let Tolerances { default, by_output, .. } = self.tolerances(&[]);
            let strictest = by_output.iter().map(|(_, limit)| *limit).fold(default, f64::min);
            let limit = strategy.share.map_or(LAX, |share| share * strictest);
            // A pattern may be meant for another model.
            (options.tolerance, options.lenient) = (vec![Tolerance { output: None, limit }], true);
            options
        });
        let compiled = match compiler.optimize(model.clone(), options.as_ref()) {
            Err(Error::Miss { .. }) => {
                compiler.optimize(model.clone(), None).map(|(model, mut report)| {
                    report
                        .findings
                        .notes
                        .push("it misses its own tolerance, and stays in fp32".into());
                    (model, report)
                })
            }
            other => other,
        };
        match compiled {
            Ok((model, report)) => Ok((model, Report { check: None, ..report })),
            Err(
                usual @ (Error::Compile(PassError::Pipeline(_))
                | Error::Check(graphlathe_check::Error::Runtime(_))),
            ) => Err(usual),
            Err(error) => Err(refused(format!("model {name:?}: {error}"))),
        }
    }
}
