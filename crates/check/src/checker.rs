//! Compares results with one original, and measures that original's values.

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds, Samples};
use graphlathe_ir::{Model, Name, ValueId};
use itertools::Itertools;

use crate::compare::{Comparison, OutputError};
use crate::error::{Error, ORIGINAL, RESULT};
use crate::inputs::{Padding, with_padding};
use crate::loaded::Loaded;
use crate::runnable::{Preparation, has_unknown_operators, prepare};
use crate::segments::Chain;
use crate::tally::Tally;
use crate::tolerance::Tolerances;
use crate::{emulate, probe};

/// How many inputs a message gives the shapes of.
const MAX_LISTED_INPUTS: usize = 4;
/// The original's outputs are kept up to this many bytes. Beyond it they are computed again when needed.
const REFERENCE_BUDGET: usize = 512 << 20;

/// Holds a model as it was read, and sample inputs for it.
pub struct Checker<'a> {
    evaluator: &'a dyn Evaluator,
    samples: &'a dyn Samples,
    original: Model,
    /// The answer of [`Checker::is_partial`], once it is known.
    partial: Option<bool>,
    /// Whether the evaluator has been seen to keep the casts that emulate rounding.
    rounding_works: bool,
    reference: Option<Reference>,
    /// The batches that [`Checker::vary_padding`] has added.
    extra_batches: Vec<ExtraBatch>,
    /// The last answer of [`Checker::peaks`], which a repair asks for again.
    last_peaks: Option<Peaks>,
}

struct ExtraBatch {
    feeds: Feeds,
    /// The original's outputs on them.
    wanted: Vec<Datum>,
}

struct Peaks {
    values: Vec<ValueId>,
    peaks: Vec<Option<f32>>,
}

/// The original's outputs on the first batches.
struct Reference {
    names: Vec<Name>,
    batches: Vec<Vec<Datum>>,
    /// Of all batches so far, kept or not.
    bytes: usize,
}

impl Reference {
    fn new(names: Vec<Name>) -> Reference {
        Reference { names, batches: Vec::new(), bytes: 0 }
    }

    /// Keeps the outputs of the next batch, if they fit in the budget.
    fn record(&mut self, outputs: Vec<Datum>) {
        self.bytes += outputs.iter().map(Datum::byte_len).sum::<usize>();
        if !self.is_over_budget() {
            self.batches.push(outputs);
        }
    }

    fn is_over_budget(&self) -> bool {
        self.bytes > REFERENCE_BUDGET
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
            evaluator,
            samples,
            original: original.clone(),
            partial: None,
            rounding_works: false,
            reference: None,
            extra_batches: Vec::new(),
            last_peaks: None,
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
    fn prepared(&mut self, model: &Model) -> Result<Model, Error> {
        let emulate = !self.evaluator.rounds_natively();
        let prepared = prepare(model, Preparation { partial: self.is_partial()?, emulate })?;
        if emulate && !self.rounding_works && emulate::has_half_type(&prepared.graph) {
            emulate::check_evaluator(self.evaluator)?;
            self.rounding_works = true;
        }
        Ok(prepared)
    }

    /// Makes a model ready to run as the check runs it. Errors call it `role`.
    pub fn load(&mut self, model: &Model, role: &'static str) -> Result<Loaded<'a>, Error> {
        Ok(Loaded::new(self.evaluator, self.prepared(model)?, role))
    }

    fn batches(&self) -> impl Iterator<Item = Result<Feeds, Error>> + use<'a> {
        self.samples.batches().map(|batch| batch.map_err(Error::Runtime))
    }

    /// For a result that branches on whether `masks` have padding: adds a batch in which they have
    /// none, and one in which each of their rows ends in a zero. Only the first call has an effect.
    pub fn vary_padding(&mut self, masks: &[Name]) -> Result<(), Error> {
        if masks.is_empty() || !self.extra_batches.is_empty() {
            return Ok(());
        }
        let Some(first) = self.batches().next().transpose()? else { return Ok(()) };
        let mut original = self.load_original()?;
        for padding in [Padding::None, Padding::LastOfEachRow] {
            let feeds = with_padding(&first, masks, padding);
            let outcome = original.run_all(std::iter::once(Ok(feeds.clone()))).next();
            // Ones may mean padding to this model, and then there may be no answer to compare with.
            if let Some(Ok(wanted)) = outcome
                && wanted.iter().all(is_finite)
            {
                self.extra_batches.push(ExtraBatch { feeds, wanted });
            }
        }
        Ok(())
    }

    /// The largest magnitude that each of `values` reaches on the samples; `None` if it was never
    /// computed. They belong to an edited clone of the original, which `legal` gives in runnable form.
    pub fn peaks(
        &mut self,
        values: &[ValueId],
        legal: impl FnOnce() -> Result<Model, Error>,
    ) -> Result<Vec<Option<f32>>, Error> {
        if let Some(last) = &self.last_peaks
            && last.values == values
        {
            return Ok(last.peaks.clone());
        }
        // A clone keeps the ids. So if the original has all the values, it is the one to run, and
        // that run gives the reference too.
        let in_original = values.iter().all(|&value| self.original.graph.has_value(value));
        let source = if in_original { self.original.clone() } else { legal()? };
        let mut model = self.prepared(&source)?;
        let own_outputs = model.graph.outputs().len();
        let probed = probe::add_probes(&mut model, values);
        let mut loaded = Loaded::new(self.evaluator, model, ORIGINAL);

        let mut reference = Reference::new(loaded.names()[..own_outputs].to_vec());
        let mut peaks = vec![None; values.len()];
        for outputs in loaded.run_all(self.batches()) {
            let mut outputs = outputs?;
            let readings = outputs.split_off(own_outputs);
            for (&index, reading) in probed.iter().zip(&readings) {
                peaks[index] = probe::merge(peaks[index], reading);
            }
            reference.record(outputs);
        }
        if in_original {
            self.reference = Some(reference);
        }
        self.last_peaks = Some(Peaks { values: values.to_vec(), peaks: peaks.clone() });
        Ok(peaks)
    }

    fn load_original(&mut self) -> Result<Loaded<'a>, Error> {
        self.load(&self.original.clone(), ORIGINAL)
    }

    /// Runs the original on as many batches as can be kept. It is unloaded again before a result is
    /// loaded, so that the two are not in memory together.
    fn run_reference(&mut self) -> Result<Reference, Error> {
        let mut original = self.load_original()?;
        let mut reference = Reference::new(original.names());
        for outputs in original.run_all(self.batches()) {
            reference.record(outputs?);
            if reference.is_over_budget() {
                break;
            }
        }
        Ok(reference)
    }

    /// Like [`Checker::measure`], and also checks that `result` loads without the emulation.
    pub fn compare(
        &mut self,
        result: &Model,
        tolerances: &Tolerances,
    ) -> Result<Comparison, Error> {
        let comparison = self.measure(result, tolerances)?;
        // Emulation hides type errors. The CPU provider has too few bf16 kernels to be asked.
        if comparison.emulated && !emulate::has_bf16(&result.graph) {
            let plain =
                prepare(result, Preparation { partial: comparison.partial, emulate: false })?;
            self.try_loading(&plain).map_err(Error::evaluating(RESULT))?;
        }
        Ok(comparison)
    }

    /// How far each output of `result` is from the original's. It must be legal at its opset.
    pub fn measure(
        &mut self,
        result: &Model,
        tolerances: &Tolerances,
    ) -> Result<Comparison, Error> {
        let reference = match self.reference.take() {
            Some(reference) => reference,
            None => self.run_reference()?,
        };
        let partial = self.is_partial()?;
        let mut candidate = self.load(result, RESULT)?;
        let mut tally = Tally::new(&reference.names, &candidate.names(), tolerances, partial)?;
        let batches = self.run_batches(&reference, &mut candidate, &mut tally)?;
        self.reference = Some(reference);

        let mut outputs = tally.finish();
        if self.has_generated_inputs() {
            for output in &mut outputs {
                self.add_input_shapes(output);
            }
        }
        Ok(Comparison {
            evaluator: self.evaluator.describe(),
            emulated: !self.evaluator.rounds_natively() && emulate::has_half_type(&result.graph),
            batches,
            generated_inputs: self.has_generated_inputs(),
            partial,
            outputs,
        })
    }

    /// Adds the samples and then the extra batches to `tally`, and says how many there were.
    fn run_batches(
        &mut self,
        reference: &Reference,
        candidate: &mut Loaded<'a>,
        tally: &mut Tally,
    ) -> Result<usize, Error> {
        let mut original =
            if reference.is_over_budget() { Some(self.load_original()?) } else { None };
        let kept = reference.batches.iter().cloned().map(Ok);
        let recomputed = original
            .iter_mut()
            .flat_map(|original| original.run_all(self.batches().skip(reference.batches.len())));
        let extra_wanted = self.extra_batches.iter().map(|batch| Ok(batch.wanted.clone()));
        let wanted = kept.chain(recomputed).chain(extra_wanted);

        let extra_feeds = self.extra_batches.iter().map(|batch| Ok(batch.feeds.clone()));
        let got = candidate.run_all(self.batches().chain(extra_feeds));

        let mut count = 0;
        for (wanted, got) in wanted.zip(got) {
            tally.add(count, &wanted?, &got?)?;
            count += 1;
        }
        Ok(count)
    }

    /// The user has not seen the shapes of generated inputs, and may need them to reproduce a problem.
    fn add_input_shapes(&self, output: &mut OutputError) {
        let Some(problem) = &mut output.problem else { return };
        let Some(Ok(feeds)) = self.batches().nth(output.worst_batch) else { return };
        let listed = feeds.iter().take(MAX_LISTED_INPUTS);
        let shapes = listed.map(|(name, x)| format!("{name:?} of {:?}", x.shape())).join(", ");
        *problem += &format!(", given {shapes}");
    }
}

fn is_finite(datum: &Datum) -> bool {
    let Datum::Tensor(tensor) = datum else { return true };
    tensor.chunks().filter_map(|chunk| tensor.read_f64s(chunk)).flatten().all(f64::is_finite)
}
