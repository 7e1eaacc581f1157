//! How far one model's outputs are from another's.

use graphlathe_ir::evaluate::Datum;
use graphlathe_ir::{Name, Tensor};
use itertools::Itertools;
use rayon::prelude::*;

use super::Outputs;
use crate::Error;

#[derive(Clone, Debug, serde::Serialize)]
pub struct Comparison {
    pub evaluator: String,
    /// Whether fp16 or bf16 values were rounded by added casts, since the evaluator computes them in fp32.
    pub emulated: bool,
    pub batches: usize,
    /// Whether only the values that precede custom operators were compared.
    pub partial: bool,
    pub tolerance: f64,
    pub outputs: Vec<OutputError>,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct OutputError {
    pub name: Name,
    /// On the worst batch: the relative L2 error of floats, or the share of other elements that differ.
    /// Infinite, which JSON shows as null, if there is a `problem`.
    pub error: f64,
    pub problem: Option<String>,
}

impl Comparison {
    pub fn worst(&self) -> Option<&OutputError> {
        self.outputs.iter().max_by(|a, b| a.error.total_cmp(&b.error))
    }

    pub fn misses(&self) -> impl Iterator<Item = &OutputError> {
        self.outputs.iter().filter(|output| output.error > self.tolerance)
    }

    pub fn passed(&self) -> bool {
        self.misses().next().is_none()
    }

    pub fn describe_misses(&self) -> String {
        let miss = |OutputError { name, error, problem }: &OutputError| match problem {
            Some(problem) => format!("output {name:?} {problem}"),
            None => format!("output {name:?} has error {error:.2e}"),
        };
        format!(
            "the result misses the tolerance of {}: {}",
            self.tolerance,
            self.misses().map(miss).join("; ")
        )
    }
}

/// If `partial`, the two may have been cut at different values, and the shared ones are compared.
pub(super) fn errors(
    reference: &Outputs,
    result: &Outputs,
    partial: bool,
) -> Result<Vec<OutputError>, Error> {
    let mut errors = Vec::new();
    for (index, name) in reference.names.iter().enumerate() {
        let position = result.names.iter().position(|other| other == name);
        let Some(position) = position else {
            errors.extend((!partial).then(|| OutputError {
                name: name.clone(),
                error: f64::INFINITY,
                problem: Some("is missing".into()),
            }));
            continue;
        };
        let mut worst = OutputError { name: name.clone(), error: 0.0, problem: None };
        for (wanted, got) in reference.batches.iter().zip(&result.batches) {
            match distance(&wanted[index], &got[position]) {
                Ok(sums) if sums.not_numbers > 0 && sums.not_numbers == sums.count => {
                    return Err(Error::Refused(format!(
                        "the original model's output {name:?} is all NaN on the given inputs, so nothing can be checked"
                    )));
                }
                Ok(sums) => worst.error = worst.error.max(sums.error()),
                Err(problem) => (worst.error, worst.problem) = (f64::INFINITY, Some(problem)),
            }
        }
        errors.push(worst);
    }
    Ok(errors)
}

#[derive(Clone, Copy, Default)]
struct Sums {
    squared_error: f64,
    squared_reference: f64,
    count: usize,
    /// Elements that are NaN in the reference.
    not_numbers: usize,
    /// Elements that differ and are not finite floats.
    unequal: usize,
}

impl Sums {
    fn add(self, other: Sums) -> Sums {
        Sums {
            squared_error: self.squared_error + other.squared_error,
            squared_reference: self.squared_reference + other.squared_reference,
            count: self.count + other.count,
            not_numbers: self.not_numbers + other.not_numbers,
            unequal: self.unequal + other.unequal,
        }
    }

    fn error(self) -> f64 {
        let scale = if self.squared_reference > 0.0 { self.squared_reference } else { 1.0 };
        (self.squared_error / scale).sqrt().max(self.unequal as f64 / self.count.max(1) as f64)
    }
}

fn distance(wanted: &Datum, got: &Datum) -> Result<Sums, String> {
    match (wanted, got) {
        (Datum::Tensor(wanted), Datum::Tensor(got)) => tensor_distance(wanted, got),
        (Datum::Sequence(wanted), Datum::Sequence(got)) if wanted.len() == got.len() => wanted
            .iter()
            .zip(got)
            .try_fold(Sums::default(), |sums, (wanted, got)| Ok(sums.add(distance(wanted, got)?))),
        (Datum::Sequence(wanted), Datum::Sequence(got)) => {
            Err(format!("has {} elements, not {}", got.len(), wanted.len()))
        }
        (Datum::Map(keys, wanted), Datum::Map(other_keys, got)) if keys == other_keys => {
            tensor_distance(wanted, got)
        }
        (Datum::Absent, Datum::Absent) => Ok(Sums::default()),
        _ => Err("has another structure".into()),
    }
}

fn tensor_distance(wanted: &Tensor, got: &Tensor) -> Result<Sums, String> {
    if wanted.shape() != got.shape() {
        return Err(format!("has the shape {:?}, not {:?}", got.shape(), wanted.shape()));
    }
    let floats = wanted.dtype().is_float() && got.dtype().is_float();
    if !floats && wanted.dtype() != got.dtype() {
        return Err(format!("is {}, not {}", got.dtype(), wanted.dtype()));
    }
    if !floats {
        let width = wanted.dtype().bits().div_ceil(8);
        let unequal = match wanted.strings().zip(got.strings()) {
            Some((wanted, got)) => wanted.iter().zip(got).filter(|(a, b)| a != b).count(),
            None => wanted
                .bytes()
                .chunks(width)
                .zip(got.bytes().chunks(width))
                .filter(|(a, b)| a != b)
                .count(),
        };
        return Ok(Sums { count: wanted.len(), unequal, ..Sums::default() });
    }
    let chunk_sums = |chunk: std::ops::Range<usize>| {
        let [wanted, got] =
            [wanted, got].map(|tensor| tensor.read_f64s(chunk.clone()).unwrap_or_default());
        let mut sums = Sums { count: wanted.len(), ..Sums::default() };
        for (wanted, got) in wanted.into_iter().zip(got) {
            if wanted.is_finite() && got.is_finite() {
                sums.squared_error += (got - wanted).powi(2);
                sums.squared_reference += wanted.powi(2);
            } else {
                sums.not_numbers += usize::from(wanted.is_nan());
                sums.unequal += usize::from(wanted != got && !(wanted.is_nan() && got.is_nan()));
            }
        }
        sums
    };
    // Summed in order, so that the figure is the same on every run.
    let parts: Vec<Sums> = wanted.chunks().collect_vec().into_par_iter().map(chunk_sums).collect();
    match parts.into_iter().fold(Sums::default(), Sums::add) {
        sums if sums.unequal == 0 => Ok(sums),
        sums => Err(format!(
            "differs by NaN or infinity in {} of {} elements",
            sums.unequal, sums.count
        )),
    }
}
