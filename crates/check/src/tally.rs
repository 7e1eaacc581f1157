//! Measures and judges the outputs of one batch, and gathers the verdicts of many.

use std::sync::Arc;

use graphlathe_ir::Name;
use graphlathe_ir::evaluate::Datum;

use crate::case::{Case, is_all_zero};
use crate::error::Error;
use crate::measure::{Distance, Kind, Padding, Yardstick};
use crate::noise;
use crate::tolerance::{Metric, Quantized, Tolerances};
use crate::verdict::{Noise, OutputError};

/// The errors of all outputs on the batches so far.
pub struct Tally {
    entries: Vec<Entry>,
    tolerances: Tolerances,
    generated_inputs: bool,
    measures_divergence: bool,
    metric: Option<Arc<dyn Metric>>,
}

/// One output of the reference.
struct Entry {
    reference_position: usize,
    /// `None` if the result has no output of that name.
    result_position: Option<usize>,
    kind: Kind,
    /// A tolerance that the user has given is not widened by the original's noise.
    is_firm: bool,
    output: OutputError,
    has_been_nonzero: bool,
}

/// The errors of one batch, one for each output that is compared.
pub(crate) type Errors = Vec<OutputError>;

impl Tally {
    /// Takes the names of both models' outputs. If `partial`, the two may have been cut at different
    /// values, and only the shared ones are compared.
    pub fn new(
        reference: &[Name],
        result: &[Name],
        tolerances: &Tolerances,
        partial: bool,
    ) -> Result<Tally, Error> {
        let given = tolerances.given_for(reference, partial)?;
        if !given.is_empty() && given.iter().all(|&limit| limit == Some(f64::INFINITY)) {
            return Err(Error::AllIgnored);
        }
        let mut entries = Vec::new();
        for (reference_position, (name, given)) in reference.iter().zip(given).enumerate() {
            let result_position = result.iter().position(|other| other == name);
            if given == Some(f64::INFINITY) || (partial && result_position.is_none()) {
                continue;
            }
            entries.push(Entry {
                reference_position,
                result_position,
                kind: Kind::default(),
                is_firm: given.is_some(),
                output: OutputError::exact(name, given.unwrap_or(tolerances.default)),
                has_been_nonzero: false,
            });
        }
        Ok(Tally {
            entries,
            tolerances: tolerances.clone(),
            generated_inputs: false,
            measures_divergence: false,
            metric: None,
        })
    }

    /// With what is known of the reference's outputs, and of the inputs.
    pub(crate) fn knowing(
        mut self,
        kinds: &[Kind],
        generated_inputs: bool,
        metric: Option<Arc<dyn Metric>>,
    ) -> Tally {
        for entry in &mut self.entries {
            entry.kind = kinds[entry.reference_position].clone();
        }
        Tally { generated_inputs, metric, ..self }
    }

    /// Also measures the KL divergence on the samples, if the result is quantized. It has no limit,
    /// so a search has no use for it.
    pub(crate) fn with_divergence(self) -> Tally {
        Tally { measures_divergence: self.tolerances.quantized.is_some(), ..self }
    }

    /// Takes both models' outputs on one batch. Fails if one of `wanted` is all NaN, since any
    /// result that is NaN too would then pass.
    pub fn add(&mut self, batch: usize, wanted: &[Datum], got: &[Datum]) -> Result<(), Error> {
        let case = Case::of_sample(batch, Vec::new(), wanted.to_vec());
        let mut errors = self.measure(&case, Ok(got))?;
        self.judge(false, &mut errors, None);
        self.note_reference(&case);
        self.record(batch, &errors);
        Ok(())
    }

    /// The errors of the result's outputs, or of a result that fails for the given reason.
    pub(crate) fn measure(
        &self,
        case: &Case,
        got: Result<&[Datum], String>,
    ) -> Result<Errors, Error> {
        let measures_divergence = self.measures_divergence && case.derivation.is_none();
        self.distances(case, measures_divergence, |entry| {
            let position = entry.result_position.ok_or("is missing")?;
            Ok(&got.clone()?[position])
        })
    }

    /// Likewise for another run of the original.
    pub(crate) fn measure_noise(
        &self,
        case: &Case,
        got: Result<&[Datum], String>,
    ) -> Result<Errors, Error> {
        self.distances(case, false, |entry| Ok(&got.clone()?[entry.reference_position]))
    }

    fn distances<'d>(
        &self,
        case: &Case,
        measures_divergence: bool,
        got: impl Fn(&Entry) -> Result<&'d Datum, String>,
    ) -> Result<Errors, Error> {
        let is_lossy = self.tolerances.is_lossy;
        let padding = if is_lossy { Padding::of(&case.feeds) } else { None };
        let has_noise_floor = self.tolerances.quantized == Some(Quantized::WithFixedScales);
        let mut errors = Vec::new();
        for entry in &self.entries {
            let output = OutputError::exact(&entry.output.name, entry.output.tolerance);
            let wanted = &case.wanted[entry.reference_position];
            let got = got(entry);
            if let Ok(got) = got
                && let Some(error) = self.by_callers_metric(&output.name, wanted, got)?
            {
                let mut output = output;
                output.error = error;
                errors.push(output);
                continue;
            }
            let yardstick = Yardstick {
                kind: entry.kind.clone(),
                padding: padding.as_ref(),
                least_scale: case.least_scale(entry.reference_position, has_noise_floor),
                forgives_nan: is_lossy,
                is_derived: case.derivation.is_some(),
                magnifies_probabilities: is_lossy && self.generated_inputs,
                measures_divergence,
            };
            let distance = got.and_then(|got| Distance::between(wanted, got, &yardstick));
            if distance.as_ref().is_ok_and(Distance::reference_is_all_nan) {
                return Err(Error::ReferenceIsNan { output: output.name });
            }
            errors.push(output.with_distance(distance));
        }
        Ok(errors)
    }

    fn by_callers_metric(
        &self,
        name: &Name,
        wanted: &Datum,
        got: &Datum,
    ) -> Result<Option<f64>, Error> {
        let Some(metric) = &self.metric else { return Ok(None) };
        let (Datum::Tensor(wanted), Datum::Tensor(got)) = (wanted, got) else { return Ok(None) };
        let failed = |problem| Error::Metric { output: name.clone(), problem };
        match metric.error(name, wanted, got).map_err(failed)? {
            // What overflows in the result often makes a metric NaN.
            Some(error) if error.is_nan() => Ok(Some(f64::INFINITY)),
            Some(error) if error < 0.0 => Err(failed(format!("{error} is less than 0"))),
            error => Ok(error),
        }
    }

    /// Judges the errors on a sample or a derived batch, perhaps beside the original's own.
    pub(crate) fn judge(
        &self,
        is_derived: bool,
        errors: &mut Errors,
        noise: Option<(&Errors, Option<noise::Source>)>,
    ) {
        let tolerances =
            if is_derived { &self.tolerances.for_derived_inputs() } else { &self.tolerances };
        for (index, (entry, error)) in self.entries.iter().zip(errors).enumerate() {
            let noise = noise.map(|(own, source)| {
                // Noise that no number describes would excuse anything.
                let is_unbounded = own[index].error.is_infinite();
                let excuses = is_derived || !(entry.is_firm || is_unbounded);
                Noise { errors: &own[index], source: if excuses { source } else { None } }
            });
            error.judge(tolerances, noise);
        }
    }

    /// Notes which of the original's outputs hold anything.
    pub(crate) fn note_reference(&mut self, case: &Case) {
        for entry in self.entries.iter_mut().filter(|entry| !entry.has_been_nonzero) {
            entry.has_been_nonzero = !is_all_zero(&case.wanted[entry.reference_position]);
        }
    }

    pub(crate) fn record(&mut self, batch: usize, errors: &Errors) {
        for (entry, error) in self.entries.iter_mut().zip(errors) {
            entry.output.add(batch, error);
        }
    }

    /// The errors over all batches, in the reference's order.
    pub fn finish(self) -> Vec<OutputError> {
        let finish = |mut entry: Entry| {
            entry.output.all_zero = !entry.has_been_nonzero;
            entry.output
        };
        self.entries.into_iter().map(finish).collect()
    }
}
