//! The distribution of a tensor's elements, and what fp16 would do to them.

use std::ops::Range;

use graphlathe_check::measure::Squares;
use graphlathe_ir::{DType, Tensor};

const SMALLEST_NORMAL_FP16: f64 = 6.103515625e-5;
/// Few enough elements for their f64 copies to stay in the cache.
const BLOCK: usize = 4096;

/// Sums over the finite elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moments {
    pub count: usize,
    pub non_finite: usize,
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    /// Of the differences from the mean.
    squares: f64,
}

/// What rounding to fp16 does to a tensor.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Fp16Effect {
    /// How many finite elements become infinite.
    pub overflow: usize,
    /// How many become zero.
    pub vanish: usize,
    /// How many become subnormal, and so keep fewer digits.
    pub subnormal: usize,
    /// The relative L2 error of those that stay finite.
    pub error: f64,
}

impl Moments {
    const NONE: Moments = Moments {
        count: 0,
        non_finite: 0,
        min: f64::INFINITY,
        max: f64::NEG_INFINITY,
        mean: 0.0,
        squares: 0.0,
    };

    /// `None` unless the elements are ordinary numbers.
    pub fn of(tensor: &Tensor) -> Option<Moments> {
        let parts =
            scan(tensor, |block| tensor.read_f64s(block).map(|block| Moments::of_slice(&block)))?;
        Some(parts.into_iter().fold(Moments::NONE, Moments::merge))
    }

    pub fn of_slice(elements: &[f64]) -> Moments {
        let mut all = Moments::NONE;
        let mut sum = 0.0;
        for &x in elements.iter().filter(|x| x.is_finite()) {
            all.count += 1;
            sum += x;
            all.min = if x < all.min { x } else { all.min };
            all.max = if x > all.max { x } else { all.max };
        }
        let mean = sum / all.count.max(1) as f64;
        let squares = elements.iter().filter(|x| x.is_finite()).map(|x| (x - mean).powi(2)).sum();
        Moments { non_finite: elements.len() - all.count, mean, squares, ..all }
    }

    pub fn deviation(&self) -> f64 {
        (self.squares / self.count.max(1) as f64).sqrt()
    }

    fn merge(self, other: Moments) -> Moments {
        let count = self.count + other.count;
        let shift = other.mean - self.mean;
        let share = other.count as f64 / count.max(1) as f64;
        Moments {
            count,
            non_finite: self.non_finite + other.non_finite,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            mean: self.mean + shift * share,
            squares: self.squares + other.squares + shift * shift * share * self.count as f64,
        }
    }
}

impl Fp16Effect {
    /// `None` unless the tensor is f32 or bf16.
    pub(crate) fn on(tensor: &Tensor) -> Option<Fp16Effect> {
        let wide = match tensor.dtype() {
            DType::BF16 => tensor.converted(DType::F32)?,
            _ => tensor.clone(),
        };
        let rounded = wide.converted(DType::F16)?.converted(DType::F32)?;
        let of_block = |block: Range<usize>| {
            let mut counts = Fp16Effect::default();
            let mut squares = Squares::default();
            let pairs = wide.read_f64s(block.clone())?.into_iter().zip(rounded.read_f64s(block)?);
            for (x, rounded) in pairs.filter(|(x, _)| x.is_finite()) {
                if rounded.is_infinite() {
                    counts.overflow += 1;
                    continue;
                }
                counts.vanish += usize::from(rounded == 0.0 && x != 0.0);
                counts.subnormal +=
                    usize::from(rounded != 0.0 && rounded.abs() < SMALLEST_NORMAL_FP16);
                squares.add_pair(x, rounded);
            }
            Some((counts, squares))
        };
        let mut effect = Fp16Effect::default();
        let mut all_squares = Squares::default();
        for (counts, squares) in scan(tensor, of_block)? {
            effect.overflow += counts.overflow;
            effect.vanish += counts.vanish;
            effect.subnormal += counts.subnormal;
            all_squares += squares;
        }
        effect.error = all_squares.relative();
        Some(effect)
    }
}

/// The results for each block, in order, so that sums of them are the same on every run.
fn scan<T: Send>(
    tensor: &Tensor,
    of_block: impl Fn(Range<usize>) -> Option<T> + Sync,
) -> Option<Vec<T>> {
    let of_chunk = |chunk: Range<usize>| {
        let blocks =
            chunk.clone().step_by(BLOCK).map(|start| of_block(start..chunk.end.min(start + BLOCK)));
        blocks.collect::<Option<Vec<T>>>()
    };
    let chunks: Option<Vec<_>> = tensor.map_chunks(of_chunk).into_iter().collect();
    Some(chunks?.into_iter().flatten().collect())
}
