//! Gathers the errors of outputs, batch by batch.

use graphlathe_ir::Name;
use graphlathe_ir::evaluate::Datum;

use crate::compare::OutputError;
use crate::error::Error;
use crate::measure::Distance;
use crate::tolerance::Tolerances;

/// The errors of all outputs on the batches so far.
pub struct Tally {
    entries: Vec<Entry>,
}

/// One output of the reference.
struct Entry {
    reference_position: usize,
    /// `None` if the result has no output of that name.
    result_position: Option<usize>,
    output: OutputError,
    rows: usize,
    agreeing_rows: usize,
}

impl Tally {
    /// Takes the names of both models' outputs. If `partial`, the two may have been cut at different
    /// values, and only the shared ones are compared.
    pub fn new(
        reference: &[Name],
        result: &[Name],
        tolerances: &Tolerances,
        partial: bool,
    ) -> Result<Tally, Error> {
        for (name, _) in &tolerances.by_output {
            if !partial && !reference.contains(name) {
                return Err(Error::UnknownOutput {
                    name: name.clone(),
                    outputs: reference.to_vec(),
                });
            }
        }
        let mut entries = Vec::new();
        for (reference_position, name) in reference.iter().enumerate() {
            let result_position = result.iter().position(|other| other == name);
            if partial && result_position.is_none() {
                continue;
            }
            entries.push(Entry {
                reference_position,
                result_position,
                output: OutputError::exact(name, tolerances),
                rows: 0,
                agreeing_rows: 0,
            });
        }
        Ok(Tally { entries })
    }

    /// Takes both models' outputs on one batch. Fails if one of `wanted` is all NaN, since any
    /// result that is NaN too would then pass.
    pub fn add(&mut self, batch: usize, wanted: &[Datum], got: &[Datum]) -> Result<(), Error> {
        for entry in &mut self.entries {
            let distance = match entry.result_position {
                Some(position) => {
                    Distance::between(&wanted[entry.reference_position], &got[position])
                }
                None => Err("is missing".into()),
            };
            let worst_so_far = entry.output.judged();
            match distance {
                Ok(distance) if distance.reference_is_all_nan() => {
                    return Err(Error::ReferenceIsNan { output: entry.output.name.clone() });
                }
                Ok(distance) => entry.record(&distance),
                Err(problem) => {
                    entry.output.error = f64::INFINITY;
                    entry.output.problem = Some(problem);
                }
            }
            if entry.output.judged() > worst_so_far {
                entry.output.worst_batch = batch;
            }
        }
        Ok(())
    }

    /// The errors over all batches, in the reference's order.
    pub fn finish(self) -> Vec<OutputError> {
        self.entries.into_iter().map(|entry| entry.output).collect()
    }
}

impl Entry {
    fn record(&mut self, distance: &Distance) {
        let output = &mut self.output;
        output.error = output.error.max(distance.error());
        output.centred_error = larger(output.centred_error, distance.centred_error());
        output.worst_row = larger(output.worst_row, distance.worst_row());
        self.rows += distance.rows;
        self.agreeing_rows += distance.agreeing_rows;
        if self.rows > 0 {
            output.top1_agreement = Some(self.agreeing_rows as f64 / self.rows as f64);
        }
    }
}

fn larger(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.max(b)),
        _ => a.or(b),
    }
}
