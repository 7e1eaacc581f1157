//! A batch of inputs, with the original's outputs on it.

use graphlathe_ir::Tensor;
use graphlathe_ir::evaluate::{Datum, Feeds};

use crate::measure::MASKED;

#[derive(Clone)]
pub(crate) struct Case {
    /// The samples are counted from 0, and the derived batches come after them.
    pub number: usize,
    pub feeds: Feeds,
    pub wanted: Vec<Datum>,
    /// `None` for a sample.
    pub derivation: Option<Derivation>,
}

/// How a batch of the envelope came from a sample.
#[derive(Clone)]
pub(crate) struct Derivation {
    /// As the report words it.
    pub description: String,
    /// The least root mean square that each output is taken to have.
    pub least_scales: Vec<f64>,
    /// If it is quieter than its sample, the root mean square of each output on that.
    pub floors: Option<Vec<f64>>,
}

impl Case {
    pub fn of_sample(number: usize, feeds: Feeds, wanted: Vec<Datum>) -> Case {
        Case { number, feeds, wanted, derivation: None }
    }

    /// How it differs from the samples, unless it is one.
    pub fn description(&self) -> Option<&String> {
        self.derivation.as_ref().map(|derivation| &derivation.description)
    }

    /// The least root mean square that the output at `position` is taken to have.
    pub fn least_scale(&self, position: usize, has_noise_floor: bool) -> f64 {
        match &self.derivation {
            Some(Derivation { floors: Some(floors), .. }) if has_noise_floor => floors[position],
            Some(derivation) => derivation.least_scales[position],
            None => 0.0,
        }
    }
}

fn tensors(datum: &Datum) -> Vec<&Tensor> {
    match datum {
        Datum::Tensor(tensor) | Datum::Map(_, tensor) => vec![tensor],
        Datum::Sequence(elements) => elements.iter().flat_map(tensors).collect(),
        Datum::Absent => Vec::new(),
    }
}

/// Whether a datum holds only zeros, or nothing.
pub(crate) fn is_all_zero(datum: &Datum) -> bool {
    tensors(datum).into_iter().all(|tensor| {
        let is_zero = |chunk| tensor.read_f64s(chunk).is_some_and(|x| x.iter().all(|&x| x == 0.0));
        tensor.chunks().all(is_zero)
    })
}

pub(crate) fn is_finite(datum: &Datum) -> bool {
    let mut magnitudes = tensors(datum).into_iter().filter_map(Tensor::magnitudes);
    magnitudes.all(|magnitudes| !magnitudes.non_finite)
}

/// The largest finite magnitude among the floats of a datum.
pub(crate) fn peak(datum: &Datum) -> f32 {
    let magnitudes = tensors(datum).into_iter().filter_map(Tensor::magnitudes);
    magnitudes.map(|magnitudes| magnitudes.peak).fold(0.0, f32::max)
}

/// The median magnitude of a datum's first elements, which a few huge ones do not move.
pub(crate) fn typical_magnitude(datum: &Datum) -> f64 {
    let first = tensors(datum).first().and_then(|tensor| tensor.head(Tensor::CHUNK));
    let mut magnitudes: Vec<f64> = first.into_iter().flatten().map(f64::abs).collect();
    if magnitudes.is_empty() {
        return 0.0;
    }
    let middle = magnitudes.len() / 2;
    let (_, median, _) = magnitudes.select_nth_unstable_by(middle, f64::total_cmp);
    if median.is_finite() { *median } else { 0.0 }
}

/// The root mean square of a datum's first elements, without those that are infinite or mask.
pub(crate) fn usual_size(datum: &Datum) -> f64 {
    let first = tensors(datum).first().and_then(|tensor| tensor.head(Tensor::CHUNK));
    let usual = first.into_iter().flatten().filter(|&x| x.is_finite() && x > MASKED);
    let (count, squares) =
        usual.fold((0.0, 0.0), |(count, squares), x| (count + 1.0, squares + x * x));
    (squares / f64::max(count, 1.0)).sqrt()
}
