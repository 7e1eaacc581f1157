//! How far one value is from another.

use graphlathe_ir::Tensor;
use graphlathe_ir::evaluate::Datum;
use itertools::Itertools;
use rayon::prelude::*;

/// A shorter last axis is not taken for a row of scores.
const MIN_ROW: usize = 16;
/// Rows that vary less than this, relative to their size, are held against that much variation.
const MIN_VARIATION: f64 = 1.0 / 64.0;

#[derive(Clone, Copy, Default)]
pub(super) struct Sums {
    /// Of the differences, and of the reference.
    squares: [f64; 2],
    /// Likewise, about each row's mean.
    centred_squares: [f64; 2],
    count: usize,
    /// Elements that are NaN in the reference.
    not_numbers: usize,
    /// Elements that differ and are not finite floats.
    unequal: usize,
    pub rows: usize,
    pub agreeing_rows: usize,
    pub worst_row: f64,
}

fn relative([error, reference]: [f64; 2]) -> f64 {
    (error / if reference > 0.0 { reference } else { 1.0 }).sqrt()
}

impl Sums {
    fn add(self, other: Sums) -> Sums {
        let add = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
        Sums {
            squares: add(self.squares, other.squares),
            centred_squares: add(self.centred_squares, other.centred_squares),
            count: self.count + other.count,
            not_numbers: self.not_numbers + other.not_numbers,
            unequal: self.unequal + other.unequal,
            rows: self.rows + other.rows,
            agreeing_rows: self.agreeing_rows + other.agreeing_rows,
            worst_row: self.worst_row.max(other.worst_row),
        }
    }

    pub fn is_all_nan(&self) -> bool {
        self.count > 0 && self.not_numbers == self.count
    }

    pub fn error(&self) -> f64 {
        relative(self.squares).max(self.unequal as f64 / self.count.max(1) as f64)
    }

    pub fn centred_error(&self) -> Option<f64> {
        let variation = self.centred_squares[1].max(self.squares[1] * MIN_VARIATION.powi(2));
        (self.rows > 0).then(|| relative([self.centred_squares[0].max(0.0), variation]))
    }

    fn of_floats(wanted: &[f64], got: &[f64], is_row: bool) -> Sums {
        let (mut sums, mut totals, mut finite) =
            (Sums { count: wanted.len(), ..Sums::default() }, [0.0; 2], 0.0);
        for (&wanted, &got) in wanted.iter().zip(got) {
            if wanted.is_finite() && got.is_finite() {
                sums.squares =
                    [sums.squares[0] + (got - wanted).powi(2), sums.squares[1] + wanted.powi(2)];
                (totals, finite) = ([totals[0] + (got - wanted), totals[1] + wanted], finite + 1.0);
            } else {
                sums.not_numbers += usize::from(wanted.is_nan());
                sums.unequal += usize::from(wanted != got && !(wanted.is_nan() && got.is_nan()));
            }
        }
        if !is_row || finite == 0.0 {
            return sums;
        }
        let top = |row: &[f64]| row.iter().position_max_by(|a, b| a.total_cmp(b));
        Sums {
            centred_squares: [0, 1]
                .map(|index| sums.squares[index] - totals[index].powi(2) / finite),
            rows: 1,
            agreeing_rows: usize::from(
                top(got).map(|best| wanted[best]) == top(wanted).map(|best| wanted[best]),
            ),
            worst_row: relative(sums.squares),
            ..sums
        }
    }
}

pub(super) fn distance(wanted: &Datum, got: &Datum) -> Result<Sums, String> {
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
    if wanted.dtype().is_float() && got.dtype().is_float() {
        return float_distance(wanted, got);
    }
    if wanted.dtype() != got.dtype() {
        return Err(format!("is {}, not {}", got.dtype(), wanted.dtype()));
    }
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
    Ok(Sums { count: wanted.len(), unequal, ..Sums::default() })
}

fn float_distance(wanted: &Tensor, got: &Tensor) -> Result<Sums, String> {
    let row = wanted.shape().last().copied().filter(|&length| length >= MIN_ROW);
    let piece = row.unwrap_or(Tensor::CHUNK);
    let step = piece * (Tensor::CHUNK / piece).max(1);
    let sums_from = |start: usize| {
        let [wanted, got] = [wanted, got].map(|tensor| {
            tensor.read_f64s(start..tensor.len().min(start + step)).unwrap_or_default()
        });
        let pieces = wanted.chunks(piece).zip(got.chunks(piece));
        pieces
            .map(|(wanted, got)| Sums::of_floats(wanted, got, row.is_some()))
            .fold(Sums::default(), Sums::add)
    };
    // Summed in order, so that the figure is the same on every run.
    let parts: Vec<Sums> = (0..wanted.len()).into_par_iter().step_by(step).map(sums_from).collect();
    match parts.into_iter().fold(Sums::default(), Sums::add) {
        sums if sums.unequal == 0 => Ok(sums),
        sums => Err(format!(
            "differs by NaN or infinity in {} of {} elements",
            sums.unequal, sums.count
        )),
    }
}
