//! Compares results with one original, and measures that original's values.

mod comparing;
mod focus;
mod own_noise;
mod variants;

use std::sync::Arc;

use graphlathe_ir::evaluate::{EvalError, Evaluator, Feeds, Samples};
use graphlathe_ir::{DType, Graph, Model, Name, ValueId};
use graphlathe_rewrite::{Arithmetic, Legality};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::case::{Case, Derivation, is_finite};
use crate::emulate;
use crate::envelope::{
    Calibration, Envelope, Findings, Instrumented, Padded, Survey, with_padding,
};
use crate::error::{Error, ORIGINAL, RESULT};
use crate::inputs::Input;
use crate::loaded::Loaded;
use crate::measure::Kind;
use crate::noise::Source;
use crate::reference::Reference;
use crate::runnable::{Preparation, has_unknown_operators, prepare};
use crate::segments::{Chain, Stepper, Stow};
use crate::tally::Errors;
use crate::tolerance::Metric;
use crate::verdict::OutputError;
pub use focus::Focus;
pub use variants::Variants;

/// Holds a model as it was read, and sample inputs for it.
pub struct Checker<'a> {
    /// What [`Checker::calibrate`] covers besides the samples.
    pub envelope: Envelope,
    /// The caller's own measure of error.
    pub metric: Option<Arc<dyn Metric>>,
    /// How the device computes on which results are to run. It is emulated unless the evaluator is
    /// a device itself.
    pub arithmetic: Arithmetic,
    /// Whether a result that misses will be searched for nodes to keep in fp32.
    pub will_repair: bool,
    /// Whether results are run with the runtime's own rewrites, which decide what Q/DQ nodes compute.
    pub optimizes_results: bool,
    evaluator: &'a dyn Evaluator,
    samples: &'a dyn Samples,
    original: Model,
    /// The answer of [`Checker::is_partial`], once it is known.
    partial: Option<bool>,
    /// Whether the evaluator has been seen to keep the casts that emulate rounding.
    rounding_works: bool,
    reference: Option<Arc<Reference>>,
    /// The batches that are compared after the samples.
    derived: Vec<Case>,
    not_covered: Vec<String>,
    has_varied_padding: bool,
    /// What a run of each batch takes, in multiply-adds, by the batch's number.
    efforts: Vec<f64>,
    sample_count: usize,
    noise: OwnNoise,
    /// The numbers of the batches that missed their aim in the last comparison, and by what factor.
    misses: Vec<(usize, f64)>,
    /// The last calibration with the values that it was of, since a repair asks for it again.
    calibrated: Option<(Vec<ValueId>, Calibration)>,
}

/// What is known of the original's noise.
#[derive(Default)]
struct OwnNoise {
    /// The original's errors against itself, by the batch's number.
    by_batch: FxHashMap<usize, Errors>,
    source: Source,
    /// Whether it is large enough on some sample to hide a result's error.
    matters_on_samples: bool,
    has_replaced_original: bool,
}

impl OwnNoise {
    /// Whether an output's error is over its tolerance only because the original is unstable.
    fn hides(&self, output: &OutputError) -> bool {
        self.source == Source::Rounding
            && output.noise.is_some()
            && output.judged() > output.tolerance
    }
}

impl<'a> Checker<'a> {
    /// Keeps a clone of `original`. Nothing is run until it is needed.
    pub fn new(
        evaluator: &'a dyn Evaluator,
        original: &Model,
        samples: &'a dyn Samples,
    ) -> Checker<'a> {
        Checker {
            envelope: Envelope::default(),
            metric: None,
            arithmetic: Arithmetic::default(),
            will_repair: false,
            optimizes_results: false,
            evaluator,
            samples,
            original: original.clone(),
            partial: None,
            rounding_works: false,
            reference: None,
            derived: Vec::new(),
            not_covered: Vec::new(),
            has_varied_padding: false,
            efforts: Vec::new(),
            sample_count: 0,
            noise: OwnNoise::default(),
            misses: Vec::new(),
            calibrated: None,
        }
    }

    /// Whether the samples were made up, and so say little about real inputs.
    pub fn has_generated_inputs(&self) -> bool {
        self.samples.are_generated()
    }

    /// Whether custom operators keep the model from running, so that only what precedes them is run.
    pub fn is_partial(&mut self) -> Result<bool, Error> {
        if let Some(partial) = self.partial {
            return Ok(partial);
        }
        let mut partial = false;
        if has_unknown_operators(&self.original) {
            let whole = prepare(&self.original, Preparation::default())?;
            partial = matches!(self.try_loading(&whole), Err(EvalError::Load(_)));
        }
        self.partial = Some(partial);
        Ok(partial)
    }

    /// Fails if the evaluator would not load a prepared model.
    fn try_loading(&self, model: &Model) -> Result<(), EvalError> {
        match Chain::of(model) {
            Some(chain) => chain.try_loading(model, self.evaluator),
            None => self.evaluator.accepts(model),
        }
    }

    /// The model in the form that is run, with true rounding if the evaluator has none.
    fn prepared(&mut self, model: &Model, arithmetic: &Arithmetic) -> Result<Model, Error> {
        let emulate = if self.evaluator.rounds_natively() { None } else { Some(arithmetic) };
        let prepared = prepare(model, Preparation { partial: self.is_partial()?, emulate })?;
        if emulate.is_some() && !self.rounding_works && emulate::has_half_type(&prepared.graph) {
            emulate::check_evaluator(self.evaluator)?;
            self.rounding_works = true;
        }
        Ok(prepared)
    }

    /// Makes a model ready to run as the check runs it. Errors call it `role`.
    pub fn load(&mut self, model: &Model, role: &'static str) -> Result<Loaded<'a>, Error> {
        let arithmetic =
            if role == RESULT { self.arithmetic.clone() } else { Arithmetic::default() };
        let loaded = Loaded::new(self.evaluator, self.prepared(model, &arithmetic)?, role);
        Ok(if role == RESULT && self.optimizes_results { loaded.optimized() } else { loaded })
    }

    /// What runs pieces of a model that is in canonical form, at the opset of `legality`.
    pub fn stepper<'s>(&self, legality: &'s Legality, stow: Stow<'s>) -> Stepper<'s>
    where
        'a: 's,
    {
        Stepper { evaluator: self.evaluator, legality, stow }
    }

    /// The inputs that [`Checker::calibrate`] has derived from the samples.
    pub fn derived_batches(&self) -> impl Iterator<Item = &Feeds> {
        self.derived.iter().map(|case| &case.feeds)
    }

    /// How many batches the samples are, once [`Checker::calibrate`] has run them.
    pub fn sample_count(&self) -> usize {
        self.sample_count
    }

    /// The samples.
    pub fn batches(&self) -> impl Iterator<Item = Result<Feeds, Error>> + use<'a> {
        self.samples.batches().map(|batch| batch.map_err(Error::Runtime))
    }

    /// For a result that branches on whether `masks` have padding: adds a batch in which they have
    /// none, and one in which they have some. Only the first call has an effect.
    pub fn vary_padding(&mut self, masks: &[Name]) -> Result<(), Error> {
        if masks.is_empty() || std::mem::replace(&mut self.has_varied_padding, true) {
            return Ok(());
        }
        let Some(first) = self.batches().next().transpose()? else { return Ok(()) };
        let mut original = self.load_original()?;
        for padded in [Padded::Nowhere, Padded::Right] {
            let description = padded.to_string();
            let is_covered =
                self.derived.iter().any(|case| case.description() == Some(&description));
            if is_covered {
                continue;
            }
            let Some(feeds) = with_padding(first.clone(), masks, padded) else { continue };
            let outcome = original.run_all(std::iter::once(Ok(feeds.clone()))).next();
            // Ones may mean padding to this model, and then there may be no answer to compare with.
            if let Some(Ok(wanted)) = outcome
                && wanted.iter().all(is_finite)
            {
                let number = self.batches().count() + self.derived.len();
                let least_scales = vec![0.0; wanted.len()];
                let derivation = Some(Derivation { description, least_scales, floors: None });
                self.derived.push(Case { number, feeds, wanted, derivation });
            }
        }
        Ok(())
    }

    /// Runs the samples and the inputs that are derived from them, for the peaks of `values`. From
    /// then on, results are compared on the derived inputs too.
    ///
    /// `graph` is an exactly rewritten clone of the original's, which `legal` gives in runnable form.
    pub fn calibrate(
        &mut self,
        graph: &Graph,
        values: &[ValueId],
        legal: impl FnOnce() -> Result<Model, Error>,
    ) -> Result<Calibration, Error> {
        if let Some((last_values, calibration)) = &self.calibrated
            && last_values == values
        {
            return Ok(calibration.clone());
        }
        self.envelope.stated.check_names(graph)?;
        // A clone keeps the ids. So if the original has all the values and blocks, it is the one to
        // run, and that run gives the reference too.
        let blocks = graph.blocks().into_iter().filter(|&block| block != Graph::MAIN).collect_vec();
        let own_blocks = self.original.graph.blocks();
        let in_original = values.iter().all(|&value| self.original.graph.has_value(value))
            && blocks.iter().all(|block| own_blocks.contains(block));
        let source = if in_original { self.original.clone() } else { legal()? };
        let prepared = self.prepared(&source, &Arithmetic::default())?;
        let model = Instrumented::new(self.evaluator, prepared, values, &blocks);

        let inputs = Input::all(graph);
        let survey = Survey::new(model, graph, &inputs, &self.envelope);
        let (calibration, findings) = survey.run(self.batches(), self.has_generated_inputs())?;
        // A second change of precision starts from a model that is no longer the original's equal.
        if self.calibrated.is_none() {
            self.adopt(findings, in_original)?;
        }
        self.calibrated = Some((values.to_vec(), calibration.clone()));
        Ok(calibration)
    }

    /// On the derived inputs, an exact rewrite of the original stands in for it. That saves running
    /// the largest inputs once more.
    fn adopt(&mut self, findings: Findings, is_of_original: bool) -> Result<(), Error> {
        let Findings { reference, derived, efforts, not_covered } = findings;
        self.sample_count = efforts.len() - derived.len();
        self.efforts = efforts;
        self.not_covered = not_covered;
        let names = reference.names.clone();
        if is_of_original {
            self.reference = Some(Arc::new(reference));
        }
        // Models with custom operators may have been cut at different values.
        if self.reference()?.names == names {
            self.derived = derived;
        }
        // Its fp64 parts may have been narrowed, which is not exact.
        if !is_of_original && has_fp64(&self.original.graph) {
            let mut original = self.load_original()?;
            let cases = std::mem::take(&mut self.derived).into_iter().map(Ok);
            for run in original.run_keeping(0, cases, |case| &case.feeds) {
                if let (case, Ok(wanted)) = run? {
                    self.derived.push(Case { wanted, ..case });
                }
            }
        }
        Ok(())
    }

    fn load_original(&mut self) -> Result<Loaded<'a>, Error> {
        self.load(&self.original.clone(), ORIGINAL)
    }

    /// The original's outputs on as many batches as can be kept. It is unloaded again before a result
    /// is loaded, so that the two are not in memory together.
    fn reference(&mut self) -> Result<Arc<Reference>, Error> {
        if let Some(reference) = &self.reference {
            return Ok(reference.clone());
        }
        let mut original = self.load_original()?;
        let mut reference = Reference::new(original.names(), Kind::of_outputs(original.graph()));
        for outputs in original.run_all(self.batches()) {
            reference.record(outputs?);
            if reference.is_over_budget() {
                break;
            }
        }
        Ok(self.reference.insert(Arc::new(reference)).clone())
    }
}

/// Also looks at casts, since the graph's types may not have been inferred.
fn has_fp64(graph: &Graph) -> bool {
    graph.values().any(|value| graph[value].ty.leaf_dtype() == Some(DType::F64))
        || graph.walk().into_iter().any(|node| graph[node].dtype("to") == Some(DType::F64))
}
