//! Running two models against each other.

use std::path::Path;
use std::sync::Arc;

use graphlathe_check::{
    Checker, Comparison, Error as CheckError, Metric, Quantized, RESULT, Stated, Tolerance,
    Tolerances, with_generated_inputs,
};
use graphlathe_files::extension;
use graphlathe_files::npz::Archive;
use graphlathe_inspect::Pattern;
use graphlathe_inspect::sbs::{self, Criterion, SideBySide};
use graphlathe_ir::evaluate::{Evaluator, Samples};
use graphlathe_ir::{Graph, Model, Opsets};
use graphlathe_passes::run;

use super::quantized::quantized_precision;
use crate::error::Cause;
use crate::run::EXACT_TOLERANCE;
use crate::{Compiler, Error, LowPrecision, PrecisionOptions, Source};

/// How [`side_by_side`] compares.
#[derive(Clone, Debug, Default)]
pub struct SbsOptions {
    /// By default, the relative L2 error that [`validate`] allows.
    pub criterion: Option<Criterion>,
    /// Values of the second model, or nodes, whose readers get the first one's value instead.
    pub reset: Vec<Pattern>,
    /// The batch to run, counted from 0. By default, the one on which the outputs differ most.
    pub batch: Option<usize>,
}

/// Loads a model, or an `.npz` file of recorded values as a model that gives each of them as an output.
pub fn load_reference(path: impl AsRef<Path>) -> Result<(Model, Source), Error> {
    let path = path.as_ref();
    if extension(path) != "npz" {
        return crate::load(path);
    }
    let source = Source::of(path);
    let read = || -> Result<Model, Cause> {
        let mut archive = Archive::open(path)?;
        let mut model = Model { opsets: Opsets(vec![("".into(), 17)]), ..Model::default() };
        model.info.ir_version = 8;
        for (index, name) in archive.names().to_vec().into_iter().enumerate() {
            let tensor =
                archive.view(index).map_err(|problem| format!("the array {name:?}: {problem}"))?;
            let value = model.graph.add_constant(Graph::MAIN, name, tensor.clone());
            model.graph.add_output(Graph::MAIN, value, tensor.ty());
        }
        Ok(model)
    };
    Ok((read().map_err(|cause| Error::read(path, cause))?, source))
}

/// Whether a model only gives constants, as one that [`load_reference`] has made of recorded values does.
pub(super) fn is_recording(model: &Model) -> bool {
    model.graph.inputs().is_empty() && model.graph.nodes(Graph::MAIN).next().is_none()
}

/// The model whose inputs samples for both must fit, as either may fix dimensions that the other leaves open.
pub fn stricter<'a>(reference: &'a Model, candidate: &'a Model) -> &'a Model {
    std::cmp::max_by_key(candidate, reference, |model| {
        let dims = model.graph.inputs().iter().flat_map(|port| port.declared.leaf_dims());
        (!is_recording(model), dims.filter(|dim| dim.fixed() >= Some(0)).count())
    })
}

/// That to which only the second model is quantized, or else the half type with the fewest digits
/// that either holds.
fn narrowest(models: [&Model; 2]) -> Result<Option<LowPrecision>, Error> {
    let mut models = models.map(Model::clone);
    for model in &mut models {
        run(model, "infer-shapes{outputs=false}")?;
    }
    if let [None, Some(precision)] = models.each_ref().map(quantized_precision) {
        return Ok(Some(precision));
    }
    let holds = |precision: &LowPrecision| {
        let mut graphs = models.iter().flat_map(Model::graphs);
        graphs.any(|graph| {
            graph.values().any(|value| graph[value].ty.leaf_dtype() == Some(precision.dtype()))
        })
    };
    Ok([LowPrecision::Bf16, LowPrecision::Fp16].into_iter().find(holds))
}

fn tolerances(narrowest: Option<LowPrecision>, given: &[Tolerance], generated: bool) -> Tolerances {
    let Some(precision) = narrowest else { return Tolerances::new(EXACT_TOLERANCE, given) };
    let mut options = PrecisionOptions::new(precision);
    options.tolerance = given.to_vec();
    let quantized = if precision.is_quantized() { Some(Quantized::AtAnyLevel) } else { None };
    // Headroom is for a repair to aim at.
    Tolerances { aim: 1.0, quantized, ..options.tolerances(generated) }
}

/// Calls `run` with `samples`, or else with generated ones.
fn with_samples<T>(
    evaluator: &dyn Evaluator,
    reference: &Model,
    candidate: &Model,
    samples: Option<&dyn Samples>,
    mut run: impl FnMut(&dyn Samples) -> Result<T, CheckError>,
) -> Result<T, Error> {
    Ok(match samples {
        Some(samples) => run(samples),
        None if is_recording(reference) && !candidate.graph.inputs().is_empty() => {
            Err(CheckError::RecordingNeedsInputs)
        }
        None => {
            let model = stricter(reference, candidate);
            with_generated_inputs(evaluator, model, &Stated::default(), |inputs| run(inputs))
        }
    }?)
}

/// Runs two models on the same inputs, which are generated if none are given, and compares the
/// second's outputs with the first's. The default tolerance is that of the narrowest float type in
/// either, or that of the second's quantization if the first has none.
pub fn validate(
    evaluator: &dyn Evaluator,
    models: (&Model, &Model),
    samples: Option<&dyn Samples>,
    given: &[Tolerance],
) -> Result<Comparison, Error> {
    validate_by(evaluator, models, samples, given, None)
}

impl Compiler<'_> {
    /// Like [`validate`], with this compiler's evaluator, samples and metric.
    pub fn validate(
        &self,
        models: (&Model, &Model),
        given: &[Tolerance],
    ) -> Result<Comparison, Error> {
        validate_by(self.evaluator, models, self.samples, given, self.metric.as_ref())
    }
}

fn validate_by(
    evaluator: &dyn Evaluator,
    (reference, candidate): (&Model, &Model),
    samples: Option<&dyn Samples>,
    given: &[Tolerance],
    metric: Option<&Arc<dyn Metric>>,
) -> Result<Comparison, Error> {
    let tolerances = tolerances(narrowest([reference, candidate])?, given, samples.is_none());
    let mut wanted = reference.clone();
    if is_recording(reference) {
        let graph = &candidate.graph;
        wanted.graph.retain_outputs(Graph::MAIN, |_, recorded| {
            graph.outputs().iter().any(|port| graph[port.value()].name == recorded.name)
        });
    }
    with_samples(evaluator, reference, candidate, samples, |samples| {
        let mut checker = Checker::new(evaluator, &wanted, samples);
        checker.metric = metric.cloned();
        checker.compare(candidate, &tolerances)
    })
}

/// Runs two models on one batch, compares the values that they share, and finds the node at which they diverge.
pub fn side_by_side(
    evaluator: &dyn Evaluator,
    (reference, candidate): (&Model, &Model),
    samples: Option<&dyn Samples>,
    options: &SbsOptions,
) -> Result<SideBySide, Error> {
    let tolerances = tolerances(narrowest([reference, candidate])?, &[], false);
    let (feeds, note) = with_samples(evaluator, reference, candidate, samples, |samples| {
        let count = samples.batches().count();
        let batch = match options.batch {
            Some(batch) => batch,
            None if count > 1 && !is_recording(reference) => {
                worst_batch(evaluator, reference, candidate, samples, &tolerances)
            }
            None => 0,
        };
        let Some(feeds) = samples.batches().nth(batch) else {
            return Err(CheckError::NoSuchBatch { batch, last: count.saturating_sub(1) });
        };
        let made_up = if samples.are_generated() { "generated " } else { "" };
        let mut note = None;
        if count > 1 {
            note = Some(format!("this is batch {batch} of {count} {made_up}ones, counted from 0"));
        }
        Ok((feeds.map_err(CheckError::Runtime)?, note))
    })?;
    let options = sbs::Options {
        criterion: options.criterion.unwrap_or(Criterion::Tolerance(tolerances.default)),
        likeness: tolerances.default,
        is_quantized: tolerances.quantized.is_some(),
        reset: options.reset.clone(),
    };
    let mut comparison = sbs::compare(evaluator, reference, candidate, &feeds, &options)?;
    comparison.report.notes.extend(note);
    Ok(comparison)
}

/// The batch on which the outputs differ most.
fn worst_batch(
    evaluator: &dyn Evaluator,
    reference: &Model,
    candidate: &Model,
    samples: &dyn Samples,
    tolerances: &Tolerances,
) -> usize {
    match Checker::new(evaluator, reference, samples).compare(candidate, tolerances) {
        Ok(comparison) => comparison.worst().map_or(0, |output| output.worst_batch),
        // The last generated batch has the unusual sizes.
        Err(CheckError::Evaluation { model: RESULT, .. }) if samples.are_generated() => {
            samples.batches().count() - 1
        }
        // Where the two cannot be run whole, the first batch shows why.
        Err(_) => 0,
    }
}
