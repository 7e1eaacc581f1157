//! How far one output is from another, as a whole and row by row.

use std::ops::AddAssign;

use graphlathe_ir::Tensor;
use graphlathe_ir::evaluate::Datum;
use itertools::Itertools;
use rayon::prelude::*;

use super::classes::class_error;
use super::columns::column_error;
use super::divergence::{Divergence, ROW_SUM_SLACK, Scores};
use super::kind::Kind;
use super::sums::{ErrorSums, Squares, count_unequal};
use super::yardstick::{PROBABILITY_FLOOR, Yardstick};

/// A last axis of at least this length is taken for a row of scores.
const MIN_ROW: usize = 16;
/// The least variation, relative to the rows' size, that a centred error is divided by. Without it,
/// rounding would be a huge error in rows that are nearly constant.
const MIN_VARIATION: f64 = 1.0 / 64.0;
/// The error of an output, with the figures of its rows if it has any.
#[derive(Clone, Copy, Default)]
pub(crate) struct Distance {
    sums: ErrorSums,
    /// With each row's mean removed.
    centred: Squares,
    reference_nans: usize,
    /// How many of those the result has something else for.
    replaced_nans: usize,
    pub rows: usize,
    /// The rows whose largest element is the same.
    pub agreeing_rows: usize,
    worst_row: f64,
    largest_difference: f64,
    /// Whether some element of the reference is outside 0..=1, or some row does not add up to 1.
    leaves_unit_interval: bool,
    has_other_row_sum: bool,
    least_scale: f64,
    pub column_error: Option<f64>,
    pub class_error: Option<f64>,
    /// The largest difference, if the elements are probabilities.
    pub absolute_error: Option<f64>,
    pub divergence: Divergence,
}

impl Distance {
    /// Fails, with a phrase that says why, if the two differ in a way that no number describes.
    pub fn between(wanted: &Datum, got: &Datum, yardstick: &Yardstick) -> Result<Distance, String> {
        match (wanted, got) {
            (Datum::Tensor(wanted), Datum::Tensor(got)) => of_tensors(wanted, got, yardstick),
            (Datum::Sequence(wanted), Datum::Sequence(got)) => of_sequences(wanted, got, yardstick),
            (Datum::Map(keys, wanted), Datum::Map(other_keys, got)) if keys == other_keys => {
                of_tensors(wanted, got, yardstick)
            }
            (Datum::Absent, Datum::Absent) => Ok(Distance::default()),
            _ => Err("has another structure".into()),
        }
    }

    pub fn reference_is_all_nan(&self) -> bool {
        self.sums.count > 0 && self.reference_nans == self.sums.count
    }

    pub fn error(&self) -> f64 {
        if self.sums.unequal > 0 {
            return self.sums.error();
        }
        self.sums.squares.relative_to_at_least(self.least_scale, self.sums.count)
    }

    /// The error with each row's mean removed. `None` if there are no rows, or they are probabilities.
    pub fn centred_error(&self) -> Option<f64> {
        if self.rows == 0 || self.absolute_error.is_some() {
            return None;
        }
        let least_variation = self.sums.squares.reference * MIN_VARIATION.powi(2);
        let squares = Squares {
            error: self.centred.error.max(0.0),
            reference: self.centred.reference.max(least_variation),
        };
        Some(squares.relative_to_at_least(self.least_scale, self.sums.count))
    }

    /// The error of the worst row. `None` if there are no rows.
    pub fn worst_row(&self) -> Option<f64> {
        if self.rows == 0 { None } else { Some(self.worst_row) }
    }
}

impl AddAssign for Distance {
    fn add_assign(&mut self, other: Distance) {
        self.sums += other.sums;
        self.centred += other.centred;
        self.reference_nans += other.reference_nans;
        self.replaced_nans += other.replaced_nans;
        self.rows += other.rows;
        self.agreeing_rows += other.agreeing_rows;
        self.worst_row = self.worst_row.max(other.worst_row);
        self.largest_difference = self.largest_difference.max(other.largest_difference);
        self.leaves_unit_interval |= other.leaves_unit_interval;
        self.has_other_row_sum |= other.has_other_row_sum;
        self.least_scale = self.least_scale.max(other.least_scale);
        self.column_error = larger(self.column_error, other.column_error);
        self.class_error = larger(self.class_error, other.class_error);
        self.absolute_error = larger(self.absolute_error, other.absolute_error);
        self.divergence += other.divergence;
    }
}

pub(crate) fn larger(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.max(b)),
        _ => a.or(b),
    }
}

fn of_sequences(
    wanted: &[Datum],
    got: &[Datum],
    yardstick: &Yardstick,
) -> Result<Distance, String> {
    if wanted.len() != got.len() {
        return Err(format!("has {} elements, not {}", got.len(), wanted.len()));
    }
    let mut total = Distance::default();
    for (wanted, got) in wanted.iter().zip(got) {
        total += Distance::between(wanted, got, yardstick)?;
    }
    Ok(total)
}

fn of_tensors(wanted: &Tensor, got: &Tensor, yardstick: &Yardstick) -> Result<Distance, String> {
    if wanted.shape() != got.shape() {
        return Err(format!("has the shape {:?}, not {:?}", got.shape(), wanted.shape()));
    }
    if wanted.dtype().is_float() && got.dtype().is_float() {
        return of_real_positions(wanted, got, yardstick);
    }
    if wanted.dtype() != got.dtype() {
        return Err(format!("is {}, not {}", got.dtype(), wanted.dtype()));
    }
    let count = wanted.len();
    let unequal = count_unequal(wanted, got, 0..count);
    Ok(Distance {
        sums: ErrorSums { count, unequal, ..ErrorSums::default() },
        class_error: if unequal > 0 { class_error(wanted, got) } else { None },
        ..Distance::default()
    })
}

fn of_real_positions(
    wanted: &Tensor,
    got: &Tensor,
    yardstick: &Yardstick,
) -> Result<Distance, String> {
    if let Some(padding) = yardstick.padding
        && let Some([wanted, wanted_padding]) = padding.split(wanted)
        && let Some([got, got_padding]) = padding.split(got)
    {
        // A NaN counts even there, since pooling with the mask would spread it.
        scan(&wanted_padding, &got_padding, yardstick)?;
        return of_float_tensors(&wanted, &got, yardstick);
    }
    of_float_tensors(wanted, got, yardstick)
}

fn of_float_tensors(
    wanted: &Tensor,
    got: &Tensor,
    yardstick: &Yardstick,
) -> Result<Distance, String> {
    let mut distance = scan(wanted, got, yardstick)?;
    distance.least_scale = yardstick.least_scale;
    let is_distribution = distance.rows > 0 && !distance.has_other_row_sum;
    if !distance.leaves_unit_interval && (yardstick.kind.is_probability || is_distribution) {
        distance.absolute_error = Some(distance.largest_difference);
        let magnified = if yardstick.magnifies_probabilities { 1e-3 } else { 1.0 };
        distance.least_scale = magnified * PROBABILITY_FLOOR;
    } else {
        distance.column_error = column_error(wanted, got, yardstick);
    }
    if yardstick.measures_divergence
        && let Some(scores) = scores(&distance, &yardstick.kind)
    {
        distance.divergence = Divergence::between(wanted, got, scores);
    }
    Ok(distance)
}

/// What the last axis holds, if it can be read as a distribution.
fn scores(distance: &Distance, kind: &Kind) -> Option<Scores> {
    if distance.absolute_error.is_some() {
        return Some(Scores::Probabilities);
    }
    // The few results of a linear layer are as likely to be coordinates.
    let are_logits = kind.is_called_logits || (kind.may_be_logits && distance.rows > 0);
    if are_logits { Some(Scores::Logits) } else { None }
}

fn scan(wanted: &Tensor, got: &Tensor, yardstick: &Yardstick) -> Result<Distance, String> {
    let last_axis = wanted.shape().last().copied().unwrap_or(1);
    let has_rows = last_axis >= MIN_ROW;
    let piece = if has_rows { last_axis } else { Tensor::CHUNK };
    // Each task takes a whole number of pieces, so that no row is split.
    let task = piece * (Tensor::CHUNK / piece).max(1);
    let of_task = |start: usize| {
        let range = start..wanted.len().min(start + task);
        let wanted = wanted.read_f64s(range.clone()).unwrap_or_default();
        let got = got.read_f64s(range).unwrap_or_default();
        let mut total = Distance::default();
        for (wanted, got) in wanted.chunks(piece).zip(got.chunks(piece)) {
            total += of_piece(wanted, got, has_rows);
        }
        total
    };
    let parts: Vec<_> = (0..wanted.len()).into_par_iter().step_by(task).map(of_task).collect();

    // Summed in order, so that the figure is the same on every run.
    let mut total = Distance::default();
    for part in parts {
        total += part;
    }
    let ErrorSums { mut non_finite, count, .. } = total.sums;
    if yardstick.forgives_nan {
        non_finite -= total.replaced_nans;
    }
    if non_finite > 0 {
        return Err(format!("differs by NaN or infinity in {non_finite} of {count} elements"));
    }
    Ok(total)
}

fn of_piece(wanted: &[f64], got: &[f64], is_row: bool) -> Distance {
    let mut sums = ErrorSums { count: wanted.len(), ..ErrorSums::default() };
    let mut reference_nans = 0;
    let mut replaced_nans = 0;
    let mut finite_pairs = 0.0;
    let mut sum_of_errors = 0.0;
    let mut sum_of_reference = 0.0;
    let mut largest_difference = 0f64;
    let mut leaves_unit_interval = false;
    for (&wanted, &got) in wanted.iter().zip(got) {
        let are_finite = sums.add_floats(wanted, got);
        if are_finite {
            finite_pairs += 1.0;
            sum_of_errors += got - wanted;
            sum_of_reference += wanted;
            largest_difference = largest_difference.max((got - wanted).abs());
            leaves_unit_interval |= !(0.0..=1.0).contains(&wanted);
        } else if wanted.is_nan() {
            reference_nans += 1;
            replaced_nans += usize::from(!got.is_nan());
        }
    }
    let whole = Distance {
        sums,
        reference_nans,
        replaced_nans,
        largest_difference,
        leaves_unit_interval,
        ..Distance::default()
    };
    if !is_row || finite_pairs == 0.0 {
        return whole;
    }
    let centred = Squares {
        error: sums.squares.error - sum_of_errors.powi(2) / finite_pairs,
        reference: sums.squares.reference - sum_of_reference.powi(2) / finite_pairs,
    };
    Distance {
        centred,
        rows: 1,
        agreeing_rows: usize::from(top1_agrees(wanted, got)),
        worst_row: sums.squares.relative(),
        has_other_row_sum: (sum_of_reference - 1.0).abs() > ROW_SUM_SLACK,
        ..whole
    }
}

/// Compares scores, not positions, since the reference may have several equal largest elements.
fn top1_agrees(wanted: &[f64], got: &[f64]) -> bool {
    let wanted_at_top_of = |row: &[f64]| {
        let top = row.iter().position_max_by(|a, b| a.total_cmp(b))?;
        Some(wanted[top])
    };
    wanted_at_top_of(got) == wanted_at_top_of(wanted)
}
