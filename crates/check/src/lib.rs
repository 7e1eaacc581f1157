//! Runs models on sample inputs: to measure their values, and to hold a result against the original.

mod compare;
mod distance;
mod emulate;
mod error;
mod inputs;
mod loaded;
mod probe;
mod runnable;
pub mod segments;
mod sizes;

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds, Samples};
use graphlathe_ir::{Model, Name, ValueId};

use crate::segments::Chain;
pub use compare::{Comparison, OutputError, Tally, Tolerance, Tolerances};
pub(crate) use emulate::{check_evaluator, has_half_type, round_everywhere};
pub use error::{Error, WrapsError};
pub use inputs::{GeneratedInputs, fitted, generate_inputs, with_generated_inputs};
pub use loaded::Loaded;
pub use runnable::behind_custom_operators;
pub(crate) use runnable::{inline_for_running, load, prepare};

const ORIGINAL: &str = "the original model";
/// What errors call the model that is held against the original.
pub const RESULT: &str = "the result";
/// The original's outputs are kept up to this many bytes. Beyond it they are computed again when needed.
const REFERENCE_BUDGET: usize = 512 << 20;

/// Holds a model as it was read, and sample inputs for it.
pub struct Checker<'a> {
    evaluator: &'a dyn Evaluator,
    samples: &'a dyn Samples,
    original: Model,
    /// Whether custom operators keep the model from running, so that only what precedes them is run.
    partial: Option<bool>,
    /// Whether the evaluator has been seen to keep the casts that emulate rounding.
    rounding_works: bool,
    reference: Option<Reference>,
    /// Further batches, with the original's outputs on them.
    varied: Vec<(Feeds, Vec<Datum>)>,
    /// The last answer of [`Checker::peaks`], which a repair asks for again.
    measured: Option<(Vec<ValueId>, Vec<Option<f32>>)>,
}

/// The original's outputs on the first batches.
struct Reference {
    names: Vec<Name>,
    batches: Vec<Vec<Datum>>,
    /// Of all batches so far, kept or not.
    bytes: usize,
}

impl Reference {
    fn offer(&mut self, outputs: Vec<Datum>) {
        self.bytes += outputs.iter().map(Datum::byte_len).sum::<usize>();
        self.batches.extend((self.bytes <= REFERENCE_BUDGET).then_some(outputs));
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
            measured: None,
            varied: Vec::new(),
        }
    }

    /// Whether the samples were made up, and so say little about real inputs.
    pub fn has_generated_inputs(&self) -> bool {
        self.samples.are_generated()
    }

    /// Whether custom operators keep the model from running, so that only what precedes them is run.
    pub fn is_partial(&mut self) -> Result<bool, Error> {
        if self.partial.is_none() {
            let refused = match runnable::has_unknown_operators(&self.original) {
                true => self.accepts(&prepare(&self.original, false, false)?).err(),
                false => None,
            };
            self.partial = Some(matches!(refused, Some(EvalError::Load(_))));
        }
        Ok(self.partial == Some(true))
    }

    fn accepts(&self, model: &Model) -> Result<(), EvalError> {
        Chain::of(model).map_or_else(
            || self.evaluator.accepts(model),
            |chain| chain.is_accepted(model, self.evaluator),
        )
    }

    /// The model in the form that is run, with true rounding if the evaluator has none.
    fn prepared(&mut self, model: &Model) -> Result<Model, Error> {
        let emulate = !self.evaluator.rounds_natively();
        let prepared = prepare(model, self.is_partial()?, emulate)?;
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

    /// Adds two batches in which these inputs are all ones, and end in a zero, for a result that branches on that.
    pub fn vary_padding(&mut self, masks: &[Name]) -> Result<(), Error> {
        let Some(first) = self
            .batches()
            .next()
            .filter(|_| self.varied.is_empty() && !masks.is_empty())
            .transpose()?
        else {
            return Ok(());
        };
        let mut original = self.load_original()?;
        for feeds in [false, true].map(|padded| inputs::with_padding(&first, masks, padded)) {
            // Ones may mean padding to this model, and then there may be no answer to compare with.
            let outputs =
                original.run_all(std::iter::once(Ok(feeds.clone()))).next().and_then(Result::ok);
            self.varied.extend(
                outputs
                    .filter(|outputs| outputs.iter().all(is_finite))
                    .map(|outputs| (feeds, outputs)),
            );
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
        if let Some((_, peaks)) = self.measured.as_ref().filter(|(measured, _)| measured == values)
        {
            return Ok(peaks.clone());
        }
        // Ids keep their meaning, so if the original has all the values, one run serves as the reference too.
        let in_original = values.iter().all(|&value| self.original.graph.has_value(value));
        let source = if in_original { self.original.clone() } else { legal()? };
        let mut model = self.prepared(&source)?;
        let count = model.graph.outputs().len();
        let probed = probe::add_probes(&mut model, values);
        let mut loaded = Loaded::new(self.evaluator, model, ORIGINAL);
        let mut reference =
            Reference { names: loaded.names()[..count].to_vec(), batches: Vec::new(), bytes: 0 };
        let mut peaks = vec![None; values.len()];
        for outputs in loaded.run_all(self.batches()) {
            let mut outputs = outputs?;
            for (&index, reading) in probed.iter().zip(outputs.split_off(count)) {
                peaks[index] = probe::merge(peaks[index], &reading);
            }
            reference.offer(outputs);
        }
        self.reference = in_original.then_some(reference).or(self.reference.take());
        self.measured = Some((values.to_vec(), peaks.clone()));
        Ok(peaks)
    }

    fn load_original(&mut self) -> Result<Loaded<'a>, Error> {
        self.load(&self.original.clone(), ORIGINAL)
    }

    /// Runs the original on as many batches as are kept, and lets go of it before anything else is loaded.
    fn run_reference(&mut self) -> Result<Reference, Error> {
        let mut original = self.load_original()?;
        let mut reference = Reference { names: original.names(), batches: Vec::new(), bytes: 0 };
        let mut results = original.run_all(self.batches());
        while let Some(outputs) =
            (reference.bytes <= REFERENCE_BUDGET).then(|| results.next()).flatten()
        {
            reference.offer(outputs?);
        }
        Ok(reference)
    }

    /// Holds `result`, which must be legal, against the original. It must also load as it is.
    pub fn compare(
        &mut self,
        result: &Model,
        tolerances: &Tolerances,
    ) -> Result<Comparison, Error> {
        let comparison = self.measure(result, tolerances)?;
        // Emulation hides type errors. The CPU provider has too few bf16 kernels to be asked.
        if comparison.emulated && !emulate::has_bf16(&result.graph) {
            self.accepts(&prepare(result, comparison.partial, false)?)
                .map_err(Error::evaluating(RESULT))?;
        }
        Ok(comparison)
    }

    /// How far each output of `result` is from the original's.
    pub fn measure(
        &mut self,
        result: &Model,
        tolerances: &Tolerances,
    ) -> Result<Comparison, Error> {
        let reference = self.reference.take().map_or_else(|| self.run_reference(), Ok)?;
        let (partial, mut candidate) = (self.is_partial()?, self.load(result, RESULT)?);
        let mut tally = Tally::new(&reference.names, &candidate.names(), tolerances, partial)?;
        let mut original =
            (reference.bytes > REFERENCE_BUDGET).then(|| self.load_original()).transpose()?;
        let later = original.iter_mut().flat_map(|original| {
            original.run_all(
                self.samples
                    .batches()
                    .skip(reference.batches.len())
                    .map(|batch| batch.map_err(Error::Runtime)),
            )
        });
        let wanted = reference.batches.iter().cloned().map(Ok).chain(later);
        // After the samples, and in one pass with them, come the batches with other padding.
        let (varied, of_varied): (Vec<_>, Vec<_>) =
            self.varied.iter().cloned().map(|(feeds, outputs)| (Ok(feeds), Ok(outputs))).unzip();
        let mut batches = 0;
        for (wanted, got) in
            wanted.chain(of_varied).zip(candidate.run_all(self.batches().chain(varied)))
        {
            tally.add(batches, &wanted?, &got?)?;
            batches += 1;
        }
        self.reference = Some(reference);
        let mut outputs = tally.finish();
        if self.has_generated_inputs() {
            outputs.iter_mut().for_each(|output| self.add_input_shapes(output));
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

    /// Nobody knows the shapes of generated inputs, and they may be what shows the problem.
    fn add_input_shapes(&self, output: &mut OutputError) {
        let Some(problem) = &mut output.problem else { return };
        let Some(Ok(feeds)) = self.batches().nth(output.worst_batch) else { return };
        let shapes = feeds.iter().take(4).map(|(name, x)| format!("{name:?} of {:?}", x.shape()));
        *problem += &format!(", given {}", shapes.collect::<Vec<_>>().join(", "));
    }
}

fn is_finite(datum: &Datum) -> bool {
    let Datum::Tensor(tensor) = datum else { return true };
    tensor.chunks().filter_map(|chunk| tensor.read_f64s(chunk)).flatten().all(f64::is_finite)
}
