//! Rounds a layer's weights to a grid.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, Par};
use itertools::izip;
use rayon::prelude::*;

use crate::feedback::Feedback;
use crate::grid::{Grid, MAX_PAIR_SUM};
use crate::linalg::{max, min, sum_of};
use crate::statistics::Statistics;
use crate::transform::Transform;
use crate::weights::Weights;

/// Outputs are independent, so this many at a time go to one thread.
const TILE: usize = 96;
/// The errors of all earlier terms reach this many at once, by a product of matrices.
const BLOCK: usize = 32;

/// Quantized weights.
#[derive(Default)]
pub struct Rounded {
    /// A byte for each term of each output in turn, even if the grid has fewer bits.
    pub codes: Vec<u8>,
    /// One for each block of each output in turn.
    pub scales: Vec<f32>,
    /// What to add to each output. It makes up for the transform's shift, and for the mean error.
    pub correction: Vec<f32>,
    /// The expected squared error of one row of outputs.
    pub noise: f64,
}

/// Rounds `weights` as they are once they undo `transform`. Without `statistics`, each channel is
/// taken to have a mean of 0 and a variance of 1.
pub fn round(
    weights: &Weights,
    grid: Grid,
    transform: &Transform,
    statistics: Option<&Statistics>,
    feedback: Option<&Feedback>,
) -> Rounded {
    let channels = weights.channels * weights.groups;
    let (mean, variance) = match statistics {
        Some(known) => (transform.of_input(&known.mean), transform.of_variances(&known.variance)),
        None => (vec![0.0; channels], vec![1.0; channels]),
    };
    let job = Job { weights, grid, transform, feedback, mean, variance };

    let (outputs, depth) = (weights.outputs, weights.depth());
    let mut codes = vec![0; outputs * depth];
    let tiles = codes.par_chunks_mut(TILE * depth).enumerate().with_max_len(1);
    let tiles =
        tiles.map(|(n, codes)| job.round_tile(n * TILE..outputs.min((n + 1) * TILE), codes));
    let mut all = Rounded::default();
    for tile in tiles.collect::<Vec<_>>() {
        all.scales.extend(tile.scales);
        all.correction.extend(tile.correction);
        all.noise += tile.noise;
    }
    weights.tensor().release(0..outputs * depth);
    Rounded { codes, ..all }
}

struct Job<'a> {
    weights: &'a Weights,
    grid: Grid,
    transform: &'a Transform,
    feedback: Option<&'a Feedback>,
    /// Of each transformed channel.
    mean: Vec<f32>,
    variance: Vec<f32>,
}

/// The weights of some outputs while they are rounded. Each matrix has a row for each output.
struct Tile {
    grid: Grid,
    weights: Mat<f32>,
    scales: Mat<f32>,
    /// 0 for the terms that have not been rounded yet.
    codes: Mat<f32>,
}

impl Job<'_> {
    /// Fills `bytes` with the codes, and gives the rest.
    fn round_tile(&self, outputs: Range<usize>, bytes: &mut [u8]) -> Rounded {
        let Job { weights: layer, grid, transform, .. } = *self;
        let mut weights = layer.tile(outputs.clone());
        let mut correction = vec![0.0; outputs.len()];
        if let Some(shift) = &transform.shift {
            add_row_products(&mut correction, &weights, &layer.spread(outputs.clone(), shift));
        }
        transform.undo_in(layer, &mut weights, outputs.start);

        let importance = match self.feedback {
            Some(feedback) => self.importance(feedback, outputs.len()),
            None => layer.spread(outputs.clone(), &self.variance),
        };
        let scales = grid.searched_scales(&weights, &importance);
        let codes = Mat::zeros(outputs.len(), layer.depth());
        let mut tile = Tile { grid, weights, scales, codes };
        let noise = match self.feedback {
            Some(feedback) => self.round_with_feedback(&mut tile, feedback),
            None => round_to_nearest(&mut tile, &importance),
        };

        let Tile { weights: mut errors, scales, codes, .. } = tile;
        let (depth, size) = (layer.depth(), grid.block_size(layer.depth()));
        for term in 0..depth {
            let (codes, scales) = (codes.col_as_slice(term), scales.col_as_slice(term / size));
            for (error, code, scale) in izip!(errors.col_as_slice_mut(term), codes, scales) {
                *error -= code * scale;
            }
            for (byte, &code) in bytes[term..].iter_mut().step_by(depth).zip(codes) {
                *byte = grid.encode(code);
            }
        }
        add_row_products(&mut correction, &errors, &layer.spread(outputs, &self.mean));
        let scales = scales.row_iter().flat_map(|row| row.iter().copied()).collect();
        Rounded { codes: Vec::new(), scales, correction, noise }
    }

    /// What takes a transformed weight back to the basis of `feedback`.
    fn factor(&self, feedback: &Feedback, term: usize) -> f32 {
        match &self.transform.factors {
            Some(factors) if !feedback.is_transformed => factors[term % factors.len()],
            _ => 1.0,
        }
    }

    /// For each weight, the part of its term's variance that the later terms cannot make up for.
    fn importance(&self, feedback: &Feedback, outputs: usize) -> Mat<f32> {
        let mut importance = Mat::zeros(outputs, feedback.order.len());
        for (position, &term) in feedback.order.iter().enumerate() {
            let deviation = feedback.lower[(position, position)] * self.factor(feedback, term);
            importance.col_as_slice_mut(term).fill(deviation * deviation);
        }
        importance
    }

    /// Returns the noise.
    fn round_with_feedback(&self, tile: &mut Tile, feedback: &Feedback) -> f64 {
        let Feedback { order, lower, .. } = feedback;
        let outputs = tile.weights.nrows();
        // Both are in the order and the basis of `lower`.
        let mut errors = Mat::<f32>::zeros(outputs, order.len());
        let mut inherited = Mat::<f32>::zeros(outputs, BLOCK);
        let mut targets = vec![0.0; outputs];
        let mut noise = 0.0;
        for first in (0..order.len()).step_by(BLOCK).rev() {
            let end = order.len().min(first + BLOCK);
            let sums = inherited.get_mut(.., ..end - first);
            let (rounded, links) = (errors.get(.., end..), lower.get(end.., first..end));
            matmul(sums, Accum::Replace, rounded, links, 1.0, Par::Seq);

            for position in (first..end).rev() {
                let (term, links) = (order[position], lower.col_as_slice(position));
                let sums = inherited.col_as_slice_mut(position - first);
                for (later, link) in izip!(position + 1.., &links[position + 1..end]) {
                    izip!(&mut *sums, errors.col_as_slice(later)).for_each(|(x, e)| *x += link * e);
                }
                let factor = self.factor(feedback, term);
                let deviation = links[position] * factor;
                for (target, w, sum) in izip!(&mut targets, tile.weights.col_as_slice(term), &*sums)
                {
                    *target = w + sum / deviation;
                }
                let own = errors.col_as_slice_mut(position);
                tile.round_term(term, &targets, own);
                for (error, weight, target) in
                    izip!(own, tile.weights.col_as_slice(term), &mut targets)
                {
                    *target -= *error;
                    *error = (weight - *error) * factor;
                }
                noise += sum_of(&targets, |miss| (miss * deviation).powi(2));
            }
        }
        noise
    }
}

/// Returns the noise.
fn round_to_nearest(tile: &mut Tile, importance: &Mat<f32>) -> f64 {
    let mut rounded = vec![0.0; tile.weights.nrows()];
    let mut noise = 0.0;
    for term in 0..tile.weights.ncols() {
        let weights = tile.weights.col_as_slice(term).to_vec();
        tile.round_term(term, &weights, &mut rounded);
        for (x, weight, count) in izip!(&mut rounded, weights, importance.col_as_slice(term)) {
            *x = count * (weight - *x).powi(2);
        }
        noise += sum_of(&rounded, |square| square);
    }
    noise
}

impl Tile {
    /// Gives `term` the codes that come nearest to `targets`, and `rounded` what they stand for.
    fn round_term(&mut self, term: usize, targets: &[f32], rounded: &mut [f32]) {
        let (grid, depth) = (self.grid, self.codes.ncols());
        let scales = self.scales.col_as_slice(term / grid.block_size(depth));
        let [low, high] = grid.limits();
        if grid.is_paired() && term ^ 1 < depth {
            let partners = self.codes.col_as_slice(term ^ 1);
            for (code, target, scale, partner) in izip!(&mut *rounded, targets, scales, partners) {
                let limits = [max(low, -MAX_PAIR_SUM - partner), min(high, MAX_PAIR_SUM - partner)];
                *code = Grid::Int8 { paired: true }.nearest(target / scale, limits);
            }
        } else {
            for (code, target, scale) in izip!(&mut *rounded, targets, scales) {
                *code = grid.nearest(target / scale, [low, high]);
            }
        }
        self.codes.col_as_slice_mut(term).copy_from_slice(rounded);
        rounded.iter_mut().zip(scales).for_each(|(x, scale)| *x *= scale);
    }
}

/// Adds to each of `sums` the product of that row of `a` with that row of `b`.
fn add_row_products(sums: &mut [f32], a: &Mat<f32>, b: &Mat<f32>) {
    for (a, b) in (0..a.ncols()).map(|term| (a.col_as_slice(term), b.col_as_slice(term))) {
        izip!(&mut *sums, a, b).for_each(|(sum, a, b)| *sum += a * b);
    }
}
