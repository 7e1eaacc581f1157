//! The error of the columns that a norm over the whole output would hide, as boxes hide scores.

use graphlathe_ir::Tensor;
use itertools::Itertools;

use super::sums::Squares;
use super::yardstick::{PROBABILITY_FLOOR, Yardstick};

/// A longer axis holds scores or features of one kind.
const MAX_COLUMNS: usize = 1024;
/// Up to this many columns are each a quantity of their own. More are judged in tiers of like scale.
const FEW_COLUMNS: usize = 16;
/// With fewer elements, a column may be small by chance.
const MIN_ROWS: usize = 8;
/// A column is hidden by those that are this many times as large, if the output is joined from parts.
const HIDING_FACTOR_OF_PARTS: f64 = 8.0;
/// Otherwise it takes more to show that they are not all of one kind, as logits are.
const HIDING_FACTOR: f64 = 32.0;
/// Columns below this scale are all but unused, and are judged as if they had it.
const LEAST_SCALE: f64 = 0.01;
/// Up to here both half types hold every whole number.
const EXACT_IN_HALVES: f64 = 256.0;

#[derive(Clone, Copy, Default)]
struct Column {
    squares: Squares,
    sum: f64,
    count: usize,
    unequal: usize,
    peak: f64,
    has_negative: bool,
    has_fraction: bool,
}

impl Column {
    fn add(&mut self, wanted: f64, got: f64) {
        self.squares.add_pair(wanted, got);
        self.sum += wanted;
        self.count += 1;
        self.unequal += usize::from(wanted != got);
        self.peak = self.peak.max(wanted.abs());
        self.has_negative |= wanted < 0.0;
        self.has_fraction |= wanted.fract() != 0.0;
    }

    fn joined(columns: &[Column]) -> Column {
        let mut all = Column::default();
        for column in columns {
            all.squares += column.squares;
            all.count += column.count;
            all.peak = all.peak.max(column.peak);
            all.has_negative |= column.has_negative;
        }
        all
    }

    /// The root mean square.
    fn scale(&self) -> f64 {
        (self.squares.reference / self.count.max(1) as f64).sqrt()
    }

    /// Whether its spread is under a quarter of its size.
    fn is_nearly_constant(&self) -> bool {
        self.sum.powi(2) > 0.94 * self.squares.reference * self.count as f64
    }

    /// An id that is off by one is as wrong as any other. From 2^23 on, every f32 is whole.
    fn holds_ids(&self) -> bool {
        !self.has_fraction && self.peak > EXACT_IN_HALVES && self.peak < f64::from(1 << 23)
    }
}

/// The error of the worst hidden column or tier, along any short, fixed axis. `None` if there is none.
pub(super) fn column_error(wanted: &Tensor, got: &Tensor, yardstick: &Yardstick) -> Option<f64> {
    let shape = wanted.shape();
    let mut errors = Vec::new();
    for &from_last in &yardstick.kind.fixed_axes {
        let Some(axis) = shape.len().checked_sub(from_last + 1) else { continue };
        let width = shape[axis];
        let most = if shape.len() <= 3 { MAX_COLUMNS } else { FEW_COLUMNS };
        let is_batch = axis == 0 && shape.len() > 1;
        if is_batch || !(2..=most).contains(&width) {
            continue;
        }
        if wanted.len() / width < MIN_ROWS && !yardstick.kind.is_joined {
            continue;
        }
        let run = shape[axis + 1..].iter().product();
        let columns = columns(wanted, got, width, run);
        errors.extend(id_errors(&columns));
        // Near silence all rows are alike, and tell no more than one row. Nor do copies of a few.
        let constant = columns.iter().filter(|column| column.is_nearly_constant()).count();
        let are_alike =
            yardstick.is_derived && (2 * constant > width || repeats_few_rows(wanted, width, run));
        if !are_alike || yardstick.kind.is_joined {
            errors.extend(hidden_errors(columns, yardstick));
        }
    }
    errors.into_iter().reduce(f64::max)
}

/// Each column has `run` elements in a row.
fn columns(wanted: &Tensor, got: &Tensor, width: usize, run: usize) -> Vec<Column> {
    let mut columns = vec![Column::default(); width];
    let mut order = (0..width).cycle().flat_map(|column| std::iter::repeat_n(column, run));
    for chunk in wanted.chunks() {
        let [wanted, got] = [wanted, got].map(|x| x.read_f64s(chunk.clone()).unwrap_or_default());
        for ((wanted, got), column) in wanted.into_iter().zip(got).zip(&mut order) {
            if wanted.is_finite() && got.is_finite() {
                columns[column].add(wanted, got);
            }
        }
    }
    columns
}

/// Whether no column starts with as many as [`MIN_ROWS`] numbers that differ by more than rounding.
fn repeats_few_rows(wanted: &Tensor, width: usize, run: usize) -> bool {
    let head = wanted.head(Tensor::CHUNK).unwrap_or_default();
    (0..width).all(|column| {
        let elements = head.chunks(run).skip(column).step_by(width).flatten();
        elements.unique_by(|&&x| (x as f32).to_bits() >> 12).nth(MIN_ROWS - 1).is_none()
    })
}

fn id_errors(columns: &[Column]) -> impl Iterator<Item = f64> {
    let ids = columns.iter().filter(|column| column.holds_ids());
    ids.map(|ids| ids.unequal as f64 / ids.count as f64)
}

fn hidden_errors(mut columns: Vec<Column>, yardstick: &Yardstick) -> Vec<f64> {
    let unit = Column::joined(&columns).scale().min(1.0);
    let error = |column: &Column| {
        let may_be_probability = !column.has_negative && column.peak <= 1.0;
        let least = unit * if may_be_probability { PROBABILITY_FLOOR } else { LEAST_SCALE };
        column.squares.relative_to_at_least(least.max(yardstick.least_scale), column.count)
    };
    let mut errors = Vec::new();
    let are_few = columns.len() <= FEW_COLUMNS;
    let factor = if yardstick.kind.is_joined { HIDING_FACTOR_OF_PARTS } else { HIDING_FACTOR };
    while !columns.is_empty() {
        let hiding_scale = Column::joined(&columns).scale();
        columns.retain(|column| factor * column.scale() < hiding_scale);
        if are_few {
            errors.extend(columns.iter().map(error));
        } else if !columns.is_empty() {
            errors.push(error(&Column::joined(&columns)));
        }
    }
    errors
}
