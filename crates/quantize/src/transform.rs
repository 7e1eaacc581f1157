//! Changes of a layer's input that make it easier to quantize, and that its weights undo.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use graphlathe_ir::Tensor;

use crate::ranges::ChannelRanges;
use crate::weights::Weights;

/// Fixed, irregular signs. Without them, numbers of one sign would all add up in one channel.
const SIGNS: u64 = 0x9e37_79b9_7f4a_7c15;

/// `x' = ((x - shift) * factors) R`, in which each part may be missing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transform {
    /// For each channel. The bias makes up for it.
    pub shift: Option<Vec<f32>>,
    /// For each channel. They move the range of outlying channels into the weights.
    pub factors: Option<Vec<f32>>,
    /// The size of the blocks of `R`, each of which is the [`rotation_matrix`]. It spreads a single
    /// large number over its block.
    pub rotation: Option<usize>,
}

/// An orthogonal matrix whose elements all have one magnitude: Hadamard's, with the signs of its rows
/// mixed. `size` is a power of two up to 64.
pub fn rotation_matrix(size: usize) -> Tensor {
    Tensor::new(&[size, size], (0..size * size).map(|at| rotation(size, at / size, at % size)))
}

fn rotation(size: usize, row: usize, column: usize) -> f32 {
    let flips = (row & column).count_ones() + (SIGNS >> row & 1) as u32;
    let sign = if flips.is_multiple_of(2) { 1.0 } else { -1.0 };
    sign / (size as f32).sqrt()
}

/// Multiplies each block of `size` columns by the rotation.
pub(crate) fn rotate_columns(mut x: MatMut<'_, f32>, size: usize) {
    let matrix = Mat::from_fn(size, size, |row, column| rotation(size, row, column));
    let mut copy = Mat::zeros(x.nrows(), size);
    for first in (0..x.ncols()).step_by(size) {
        let block = x.as_mut().subcols_mut(first, size);
        copy.copy_from(&block);
        matmul(block, Accum::Replace, &copy, &matrix, 1.0, Par::Seq);
    }
}

impl Transform {
    /// Transforms each column, which is a row of the layer's input.
    pub(crate) fn of_inputs(&self, inputs: MatRef<'_, f32>) -> Mat<f32> {
        let mut inputs = inputs.to_owned();
        for index in 0..inputs.ncols() {
            let row = inputs.col_as_slice_mut(index);
            if let Some(shift) = &self.shift {
                for tap in row.chunks_mut(shift.len()) {
                    tap.iter_mut().zip(shift).for_each(|(x, shift)| *x -= shift);
                }
            }
            if let Some(factors) = &self.factors {
                for tap in row.chunks_mut(factors.len()) {
                    tap.iter_mut().zip(factors).for_each(|(x, factor)| *x *= factor);
                }
            }
        }
        if let Some(size) = self.rotation {
            rotate_columns(inputs.as_mut().transpose_mut(), size);
        }
        inputs
    }

    /// Transforms one row of the layer's input.
    pub(crate) fn of_input(&self, row: &[f32]) -> Vec<f32> {
        self.of_inputs(MatRef::from_column_major_slice(row, row.len(), 1)).col_as_slice(0).to_vec()
    }

    /// The ranges of the channels after the shift and the factors. There must be no rotation.
    pub fn of_ranges(&self, ranges: &ChannelRanges) -> ChannelRanges {
        ChannelRanges { low: self.of_input(&ranges.low), high: self.of_input(&ranges.high) }
    }

    /// Makes a tile of `weights`, whose first output is `first`, undo the factors and the rotation.
    pub(crate) fn undo_in(&self, weights: &Weights, tile: &mut Mat<f32>, first: usize) {
        if let Some(factors) = &self.factors {
            let inverses: Vec<f32> = factors.iter().map(|factor| factor.recip()).collect();
            weights.for_each_channel(tile, first, |weight, channel| *weight *= inverses[channel]);
        }
        if let Some(size) = self.rotation {
            rotate_columns(tile.as_mut(), size);
        }
    }

    /// The variance of each transformed channel, if the channels are taken to be independent.
    pub(crate) fn of_variances(&self, variances: &[f32]) -> Vec<f32> {
        let mut variances = variances.to_vec();
        for (variance, factor) in variances.iter_mut().zip(self.factors.iter().flatten()) {
            *variance *= factor * factor;
        }
        for block in variances.chunks_mut(self.rotation.unwrap_or(1)) {
            block.fill(block.iter().sum::<f32>() / block.len() as f32);
        }
        variances
    }
}
