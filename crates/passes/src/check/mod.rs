//! Runs models on sample inputs: to measure their values, and to hold a result against the original.

mod compare;
mod emulate;
mod inputs;
mod probe;
mod runnable;

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds};
use graphlathe_ir::{Graph, Model, Name, ValueId};

use crate::Error;
pub use compare::{Comparison, OutputError};
pub use emulate::round_everywhere;
pub use inputs::generate_inputs;
pub(crate) use runnable::behind_custom_operators;
use runnable::prepare;

const ORIGINAL: &str = "the original model";
const RESULT: &str = "the result";

/// The outputs of a model: their names, and their values for each batch.
struct Outputs {
    names: Vec<Name>,
    batches: Vec<Vec<Datum>>,
}

/// Holds a model as it was read, and sample inputs for it.
pub struct Checker<'a> {
    evaluator: &'a dyn Evaluator,
    batches: &'a [Feeds],
    original: Model,
    /// Whether custom operators keep the model from running, so that only what precedes them is run.
    partial: Option<bool>,
    reference: Option<Outputs>,
}

impl<'a> Checker<'a> {
    pub fn new(
        evaluator: &'a dyn Evaluator,
        original: &Model,
        batches: &'a [Feeds],
    ) -> Checker<'a> {
        Checker { evaluator, batches, original: original.clone(), partial: None, reference: None }
    }

    pub(crate) fn is_partial(&mut self) -> Result<bool, Error> {
        if self.partial.is_none() {
            let refused = match runnable::has_unknown_operators(&self.original) {
                true => self.evaluator.accepts(&prepare(&self.original, false, false)?).err(),
                false => None,
            };
            self.partial = Some(matches!(refused, Some(EvalError::Load(_))));
        }
        Ok(self.partial == Some(true))
    }

    fn prepared(&mut self, model: &Model) -> Result<Model, Error> {
        let emulate = !self.evaluator.rounds_natively();
        let prepared = prepare(model, self.is_partial()?, emulate)?;
        if emulate && emulate::has_half_type(&prepared.graph) {
            emulate::check_evaluator(self.evaluator)?;
        }
        Ok(prepared)
    }

    /// The largest magnitude that each of `values` reaches on the samples; `None` if it was never
    /// computed. `model` must be an edited clone of the original, and `legal` makes it runnable.
    pub(crate) fn peaks(
        &mut self,
        values: &[ValueId],
        legal: impl FnOnce() -> Result<Model, Error>,
    ) -> Result<Vec<Option<f32>>, Error> {
        // Ids keep their meaning, so if the original has all the values, one run serves as the reference too.
        let in_original = values.iter().all(|&value| self.original.graph.has_value(value));
        let source = if in_original { self.original.clone() } else { legal()? };
        let mut model = self.prepared(&source)?;
        let count = model.graph.outputs().len();
        let probed = probe::add_probes(&mut model, values);
        let mut outputs = self.run(&model).map_err(Error::evaluating(ORIGINAL))?;
        let mut peaks = vec![None; values.len()];
        for batch in &mut outputs.batches {
            for (&index, datum) in probed.iter().zip(batch.split_off(count)) {
                peaks[index] = probe::merge(peaks[index], &datum);
            }
        }
        if in_original {
            outputs.names.truncate(count);
            self.reference = Some(outputs);
        }
        Ok(peaks)
    }

    /// Runs `result`, which must be legal, and measures how far each output is from the original's.
    pub fn compare(&mut self, result: &Model, tolerance: f64) -> Result<Comparison, Error> {
        let reference = match self.reference.take() {
            Some(reference) => reference,
            None => {
                let original = self.prepared(&self.original.clone())?;
                self.run(&original).map_err(Error::evaluating(ORIGINAL))?
            }
        };
        let (partial, native) = (self.is_partial()?, self.evaluator.rounds_natively());
        // Emulation hides type errors. The CPU provider has too few bf16 kernels to be asked.
        if !native && emulate::has_half_type(&result.graph) && !emulate::has_bf16(&result.graph) {
            self.evaluator
                .accepts(&prepare(result, partial, false)?)
                .map_err(Error::evaluating(RESULT))?;
        }
        let candidate = self.prepared(result)?;
        let outputs = self.run(&candidate).map_err(Error::evaluating(RESULT))?;
        let comparison = Comparison {
            evaluator: self.evaluator.describe(),
            emulated: !native && emulate::has_half_type(&result.graph),
            batches: self.batches.len(),
            partial,
            tolerance,
            outputs: compare::errors(&reference, &outputs, partial)?,
        };
        self.reference = Some(reference);
        Ok(comparison)
    }

    fn run(&self, model: &Model) -> Result<Outputs, EvalError> {
        let graph = &model.graph;
        let names: Vec<_> = graph[Graph::MAIN]
            .outputs()
            .iter()
            .map(|port| graph[port.value()].name.clone())
            .collect();
        if names.is_empty() {
            return Ok(Outputs { names, batches: Vec::new() });
        }
        let mut session = self.evaluator.load(model)?;
        let batches = self.batches.iter().map(|feeds| session.run(&inputs::fitted(graph, feeds)));
        Ok(Outputs { names, batches: batches.collect::<Result<_, _>>()? })
    }
}
