//! The Kullback-Leibler divergence of a result's rows from the original's, in nats.

use std::ops::AddAssign;

use graphlathe_ir::Tensor;
use rayon::prelude::*;

/// A quantized probability may round to zero, which would make the mean infinite.
const MIN_PROBABILITY: f64 = 1e-12;
/// How far from 1 the sum of a row of probabilities may be.
pub(super) const ROW_SUM_SLACK: f64 = 1e-3;

/// What the elements of a row are.
#[derive(Clone, Copy)]
pub(super) enum Scores {
    Logits,
    Probabilities,
}

/// KL(original ‖ result), summed over rows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Divergence {
    sum: f64,
    rows: usize,
    /// Whether some row of probabilities does not add up to 1, as after a Sigmoid.
    is_undefined: bool,
}

impl Divergence {
    /// Over the last axis of two float tensors of one shape.
    pub(super) fn between(wanted: &Tensor, got: &Tensor, scores: Scores) -> Divergence {
        let width = wanted.shape().last().copied().unwrap_or(1);
        if width < 2 {
            return Divergence::default();
        }
        let task = width * (Tensor::CHUNK / width).max(1);
        let of_task = |start: usize| {
            let range = start..wanted.len().min(start + task);
            let wanted = wanted.read_f64s(range.clone()).unwrap_or_default();
            let got = got.read_f64s(range).unwrap_or_default();
            let mut total = Divergence::default();
            for (wanted, got) in wanted.chunks(width).zip(got.chunks(width)) {
                total += match scores {
                    Scores::Logits => of_logits(wanted, got),
                    Scores::Probabilities => of_probabilities(wanted, got),
                };
            }
            total
        };
        let starts = (0..wanted.len()).into_par_iter().step_by(task);
        let parts: Vec<_> = starts.map(of_task).collect();

        // Summed in order, so that the figure is the same on every run.
        let mut total = Divergence::default();
        for part in parts {
            total += part;
        }
        total
    }

    /// A row in which the original has NaN, or masks everything, does not count.
    fn of_row(divergence: f64) -> Divergence {
        if divergence.is_nan() {
            return Divergence::default();
        }
        Divergence { sum: divergence.max(0.0), rows: 1, is_undefined: false }
    }

    /// `None` unless there are rows, and all are distributions.
    pub fn mean(&self) -> Option<f64> {
        if self.rows == 0 || self.is_undefined { None } else { Some(self.sum / self.rows as f64) }
    }
}

impl AddAssign for Divergence {
    fn add_assign(&mut self, other: Divergence) {
        self.sum += other.sum;
        self.rows += other.rows;
        self.is_undefined |= other.is_undefined;
    }
}

/// Neither softmax is formed: the divergence is the expected difference of the logits, less the
/// difference of the logarithms of the two normalizers.
fn of_logits(wanted: &[f64], got: &[f64]) -> Divergence {
    let top = |row: &[f64]| row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let (wanted_top, got_top) = (top(wanted), top(got));
    // These take most of the time. In fp32 they cost half, and move the result by about 1e-8.
    let exp = |x: f64| f64::from((x as f32).exp());
    let mut wanted_sum = 0.0;
    let mut got_sum = 0.0;
    let mut differences = 0.0;
    for (wanted, got) in wanted.iter().zip(got) {
        let (wanted, got) = (wanted - wanted_top, got - got_top);
        let weight = exp(wanted);
        wanted_sum += weight;
        got_sum += exp(got);
        // Two masked logits have no difference that is a number.
        if weight > 0.0 {
            differences += weight * (wanted - got);
        }
    }
    Divergence::of_row(differences / wanted_sum + (got_sum / wanted_sum).ln())
}

fn of_probabilities(wanted: &[f64], got: &[f64]) -> Divergence {
    let wanted_sum: f64 = wanted.iter().sum();
    if (wanted_sum - 1.0).abs() > ROW_SUM_SLACK {
        return Divergence { is_undefined: true, ..Divergence::default() };
    }
    let mut got_sum = 0.0;
    let mut terms = 0.0;
    for (&wanted, &got) in wanted.iter().zip(got) {
        let got = got.max(MIN_PROBABILITY);
        got_sum += got;
        if wanted > 0.0 {
            terms += wanted * (wanted / got).ln();
        }
    }
    // Rounded probabilities no longer add up to 1, so both rows are normalized.
    Divergence::of_row(terms / wanted_sum + (got_sum / wanted_sum).ln())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mean(wanted: [f32; 6], got: [f32; 6], scores: Scores) -> Option<f64> {
        Divergence::between(&Tensor::new(&[2, 3], wanted), &Tensor::new(&[2, 3], got), scores)
            .mean()
    }

    #[test]
    fn masked_logits_an_offset_and_a_row_of_nan_add_nothing() {
        let masked = f32::NEG_INFINITY;
        let wanted = [1e3, 1e3, masked, f32::NAN, 0.0, 0.0];
        let got = [0.0, 3f32.ln(), masked, 0.0, 1.0, 2.0];
        let expected = 0.5 * 2f64.ln() + 0.5 * (2.0f64 / 3.0).ln();
        assert!((mean(wanted, got, Scores::Logits).unwrap() - expected).abs() < 1e-6);
    }

    #[test]
    fn a_probability_of_zero_is_finite_and_other_sums_are_no_distribution() {
        let wanted = [0.5, 0.5, 0.0, 1.0, 0.0, 0.0];
        let got = [1.0, 0.0, 0.0, 1.0, 0.0, 0.0];
        let expected = (0.5 * 0.5f64.ln() + 0.5 * (0.5 / MIN_PROBABILITY).ln()) / 2.0;
        assert!((mean(wanted, got, Scores::Probabilities).unwrap() - expected).abs() < 1e-6);
        assert_eq!(mean([0.5, 0.5, 0.0, 0.9, 0.9, 0.9], got, Scores::Probabilities), None);
    }
}
