//! The numbers that a quantized weight can be, and the scales that go with them.

use std::ops::Range;

use faer::Mat;
use graphlathe_ir::{DType, Tensor};
use itertools::izip;

use crate::linalg::{max, min};
use crate::weights::Weights;

/// x86 without VNNI adds the products of two neighbouring weights with unsigned bytes in 16 bits,
/// and saturates. 255 times this sum of the two still fits.
pub(crate) const MAX_PAIR_SUM: f32 = 128.0;
const FP8_MAX: f32 = 448.0;
/// Below this, the steps of fp8 get no finer.
const FP8_MIN_NORMAL: f32 = 1.0 / 64.0;
/// Adding and subtracting this rounds to a whole number, in instructions that every CPU has.
const ROUNDER: f32 = 12_582_912.0;
/// No scale is smaller, so that its product with another is still a normal number.
pub(crate) const MIN_SCALE: f32 = 1e-18;

/// What weights are rounded to. A weight is a code of the grid times a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grid {
    /// -127 to 127, with a scale for each output.
    Int8 {
        /// Whether two neighbouring codes must add up to 128 at most, so that no CPU saturates.
        paired: bool,
    },
    /// E4M3, with a scale for each output.
    Fp8,
    /// Signed integers, with a scale for each run of `size` terms.
    Blocks {
        /// 4 or 8.
        bits: usize,
        /// The terms in a block. The last block may have fewer.
        size: usize,
        /// Whether a scale may be negative, so that the largest weight gets the code that has no
        /// positive twin.
        signed_scales: bool,
    },
}

impl Grid {
    /// How many terms share a scale, if an output has `depth` of them.
    pub fn block_size(self, depth: usize) -> usize {
        if let Grid::Blocks { size, .. } = self { size } else { depth }
    }

    pub(crate) fn is_paired(self) -> bool {
        self == Grid::Int8 { paired: true }
    }

    /// The least and the greatest code.
    pub(crate) fn limits(self) -> [f32; 2] {
        match self {
            Grid::Fp8 => [-FP8_MAX, FP8_MAX],
            Grid::Blocks { bits: 4, .. } => [-8.0, 7.0],
            Grid::Int8 { .. } | Grid::Blocks { .. } => [-127.0, 127.0],
        }
    }

    /// The code that is nearest to `x` within `low` and `high`.
    #[inline(always)]
    pub(crate) fn nearest(self, x: f32, [low, high]: [f32; 2]) -> f32 {
        let x = min(high, max(low, x));
        if self != Grid::Fp8 {
            return x + ROUNDER - ROUNDER;
        }
        // With three bits after the point, a step is an eighth of the power of two below.
        let power =
            f32::from_bits(max(x.abs(), FP8_MIN_NORMAL).to_bits() & f32::INFINITY.to_bits());
        let rounder = ROUNDER / 8.0 * power;
        x + rounder - rounder
    }

    /// A code as a byte: in two's complement, or in the bits of E4M3.
    pub(crate) fn encode(self, code: f32) -> u8 {
        if self != Grid::Fp8 {
            return (code as i8).cast_unsigned();
        }
        // This factor moves the exponent's bias from that of f32 to 7, and keeps subnormals right.
        let magnitude = ((code.abs() * 2f32.powi(-120)).to_bits() >> 20) as u8;
        if code < 0.0 { magnitude | 0x80 } else { magnitude }
    }

    /// The bytes of [`Rounded::codes`](crate::Rounded::codes) as a tensor of `[outputs, depth]`.
    ///
    /// Blocks are packed. They have the orientation of `weights`, unless they are to be `unsigned`:
    /// then each output is a row of bytes, whose codes are counted from the lowest.
    pub fn packed(self, weights: &Weights, mut codes: Vec<u8>, unsigned: bool) -> Tensor {
        let mut shape = [weights.outputs, weights.depth()];
        let mut dtype = if self == Grid::Fp8 { DType::F8E4M3FN } else { DType::I8 };
        if let Grid::Blocks { bits, .. } = self {
            if unsigned {
                codes.iter_mut().for_each(|code| *code = code.wrapping_add(1 << (bits - 1)));
                (dtype, shape[1]) = (DType::U8, shape[1] * bits / 8);
            } else if weights.outputs_last {
                let [outputs, depth] = shape;
                codes =
                    (0..codes.len()).map(|n| codes[n % outputs * depth + n / outputs]).collect();
                shape.reverse();
            }
            if bits == 4 {
                codes =
                    codes.as_chunks().0.iter().map(|[low, high]| low & 15 | high << 4).collect();
                dtype = if unsigned { DType::U8 } else { DType::I4 };
            }
        }
        Tensor::from_bytes(dtype, &shape, codes.into()).expect("there is a code for each weight")
    }

    fn blocks(self, depth: usize) -> impl Iterator<Item = Range<usize>> {
        let size = self.block_size(depth);
        (0..depth).step_by(size).map(move |first| first..depth.min(first + size))
    }

    /// The scales with which nothing in `tile` is clipped: a row for each output, a column for each block.
    pub(crate) fn widest_scales(self, tile: &Mat<f32>) -> Mat<f32> {
        let (outputs, depth) = tile.shape();
        let [lowest, highest] = self.limits();
        let mut scales = Mat::zeros(outputs, depth.div_ceil(self.block_size(depth)));
        for (block, terms) in self.blocks(depth).enumerate() {
            let mut lows = vec![0.0; outputs];
            let mut highs = vec![0.0; outputs];
            for term in terms {
                let weights = tile.col_as_slice(term);
                for (low, high, &weight) in izip!(&mut lows, &mut highs, weights) {
                    *low = min(*low, weight);
                    *high = max(*high, weight);
                }
                if self.is_paired() && term % 2 == 1 {
                    for (high, a, b) in izip!(&mut highs, weights, tile.col_as_slice(term - 1)) {
                        *high = max(*high, (a + b).abs() * (highest / MAX_PAIR_SUM));
                    }
                }
            }
            let may_flip = matches!(self, Grid::Blocks { signed_scales: true, .. });
            for (scale, low, high) in izip!(scales.col_as_slice_mut(block), lows, highs) {
                let upright = max(MIN_SCALE, max(low / lowest, high / highest));
                let flipped = max(MIN_SCALE, max(-high / lowest, -low / highest));
                *scale = if may_flip && flipped < upright { -flipped } else { upright };
            }
        }
        scales
    }

    /// The scales that leave the least error, if that of each weight counts by its `importance`.
    /// Clipping a few large weights gives all the others finer steps.
    pub(crate) fn searched_scales(self, tile: &Mat<f32>, importance: &Mat<f32>) -> Mat<f32> {
        let shrinkages: &[f32] = match self {
            Grid::Fp8 => &[],
            Grid::Blocks { bits: 4, .. } => &[1.0, 1.04, 0.97, 0.94, 0.91, 0.87, 0.82, 0.76],
            Grid::Int8 { paired: true } => &[1.0, 0.92, 0.83, 0.7],
            Grid::Int8 { paired: false } | Grid::Blocks { .. } => &[1.0, 0.95],
        };
        let mut scales = self.widest_scales(tile);
        for (block, terms) in self.blocks(tile.ncols()).enumerate() {
            let widest = scales.col_as_slice(block).to_vec();
            let mut least = vec![f32::INFINITY; widest.len()];
            for shrinkage in shrinkages {
                let inverses: Vec<_> = widest.iter().map(|x| (x * shrinkage).recip()).collect();
                let errors = self.squared_errors(tile, importance, terms.clone(), &inverses);
                let best = scales.col_as_slice_mut(block);
                for (best, least, widest, error) in izip!(best, &mut least, &widest, errors) {
                    let error = error * shrinkage * shrinkage;
                    if error < *least {
                        *least = error;
                        *best = widest * shrinkage;
                    }
                }
            }
        }
        scales
    }

    /// For each output, in squared steps, if `terms` are rounded to the nearest integer.
    fn squared_errors(
        self,
        tile: &Mat<f32>,
        importance: &Mat<f32>,
        terms: Range<usize>,
        inverse_scales: &[f32],
    ) -> Vec<f32> {
        let [low, high] = self.limits();
        let mut errors = vec![0.0; tile.nrows()];
        for term in terms {
            let (weights, counts) = (tile.col_as_slice(term), importance.col_as_slice(term));
            for (error, weight, count, inverse) in
                izip!(&mut errors, weights, counts, inverse_scales)
            {
                let exact = weight * inverse;
                *error +=
                    count * (exact - (min(high, max(low, exact)) + ROUNDER - ROUNDER)).powi(2);
            }
            if !self.is_paired() || term % 2 == 0 {
                continue;
            }
            let others = izip!(tile.col_as_slice(term - 1), importance.col_as_slice(term - 1));
            for (error, a, count, (b, other_count), inverse) in
                izip!(&mut errors, weights, counts, others, inverse_scales)
            {
                let excess = max(0.0, (a + b).abs() * inverse - MAX_PAIR_SUM);
                *error += min(*count, *other_count) * excess * excess;
            }
        }
        errors
    }
}
