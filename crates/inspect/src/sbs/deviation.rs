//! How far one tensor is from another, and the range of each.

use std::ops::Range;

use graphlathe_ir::{DType, Tensor};
use rayon::prelude::*;

/// Attention masks add a huge negative number, which converters clamp. Where the reference is below
/// `MASK` and the other value below `MASKED`, the two mean the same.
const MASK: f64 = -1e8;
pub(crate) const MASKED: f64 = -5e3;

pub(crate) const FP16_MAX: f64 = 65504.0;

const LANES: usize = 8;
/// Few enough elements to be summed in f32 and to stay in the L1 cache.
const BLOCK: usize = 2048;

/// When two values count as equal.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Criterion {
    /// The relative L2 error is at most this.
    Tolerance(f64),
    /// Each element has `|b - a| <= atol + rtol * |a|`.
    Elementwise {
        /// The absolute part.
        atol: f64,
        /// The relative part.
        rtol: f64,
    },
}

/// What becomes of two mask values that differ.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Masks {
    AreEqual,
    Count,
}

/// An element's absolute and relative allowance, and whether masks have any.
type Bounds = (f64, f64, Masks);

#[derive(Clone, Copy)]
pub(crate) struct Extent {
    /// Of the finite elements. `min` is above `max` if there are none.
    pub min: f64,
    pub max: f64,
    pub nan: usize,
    pub inf: usize,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Deviation {
    /// Of the reference, and of the other.
    pub extents: [Extent; 2],
    pub largest: f64,
    /// Of the differences, and of the reference.
    squares: [f64; 2],
    /// Elements beyond an elementwise criterion, and integers that differ.
    unequal: usize,
    /// Elements that differ because one is NaN or infinite.
    pub non_finite: usize,
    /// The count of the elements, unless they are floats.
    integers: usize,
}

impl Default for Extent {
    fn default() -> Extent {
        Extent { min: f64::INFINITY, max: f64::NEG_INFINITY, nan: 0, inf: 0 }
    }
}

impl Extent {
    fn merge(self, other: Extent) -> Extent {
        let (min, max) = (self.min.min(other.min), self.max.max(other.max));
        Extent { min, max, nan: self.nan + other.nan, inf: self.inf + other.inf }
    }

    fn add(&mut self, x: f64) {
        match x {
            _ if x.is_nan() => self.nan += 1,
            _ if x.is_infinite() => self.inf += 1,
            _ => (self.min, self.max) = (self.min.min(x), self.max.max(x)),
        }
    }
}

impl Deviation {
    /// The two must have one shape.
    pub fn between(a: &Tensor, b: &Tensor, criterion: Criterion, masks: Masks) -> Deviation {
        let (atol, rtol) = match criterion {
            _ if !a.dtype().is_float() => (0.0, 0.0),
            Criterion::Elementwise { atol, rtol } => (atol, rtol),
            Criterion::Tolerance(_) => (f64::INFINITY, 0.0),
        };
        let bounds = (atol, rtol, masks);
        let widened = |tensor: &Tensor| tensor.converted(DType::F32).unwrap_or(tensor.clone());
        let (a, b) = (&widened(a), &widened(b));
        let chunks: Vec<_> = a.chunks().collect();
        // Summed in order, so that the figure is the same on every run.
        let parts: Vec<_> =
            chunks.into_par_iter().map(|chunk| Deviation::of_chunk(a, b, chunk, bounds)).collect();
        let integers = if a.dtype().is_float() { 0 } else { a.len() };
        parts.into_iter().fold(Deviation { integers, ..Deviation::default() }, Deviation::merge)
    }

    /// The relative L2 error of finite floats, or the share of other elements that differ.
    pub fn relative(&self) -> f64 {
        match self.squares {
            _ if self.integers > 0 => self.unequal as f64 / self.integers as f64,
            [error, 0.0] => error.sqrt(),
            [error, reference] => (error / reference).sqrt(),
        }
    }

    /// Whether the errors say anything.
    pub fn has_finite_pairs(&self) -> bool {
        self.non_finite == 0 || self.extents.iter().all(|extent| extent.min <= extent.max)
    }

    /// How many elements are beyond an elementwise criterion.
    pub fn differing(&self) -> usize {
        self.unequal + self.non_finite
    }

    pub fn misses(&self, criterion: Criterion) -> bool {
        self.non_finite > 0
            || match criterion {
                Criterion::Tolerance(tolerance) => self.relative() > tolerance,
                Criterion::Elementwise { .. } => self.unequal > 0,
            }
    }

    fn merge(self, other: Deviation) -> Deviation {
        Deviation {
            extents: [0, 1].map(|side| self.extents[side].merge(other.extents[side])),
            largest: self.largest.max(other.largest),
            squares: [0, 1].map(|side| self.squares[side] + other.squares[side]),
            unequal: self.unequal + other.unequal,
            non_finite: self.non_finite + other.non_finite,
            integers: self.integers,
        }
    }

    fn of_chunk(a: &Tensor, b: &Tensor, chunk: Range<usize>, bounds: Bounds) -> Deviation {
        let slowly = |range: Range<usize>| match a
            .read_f64s(range.clone())
            .zip(b.read_f64s(range.clone()))
        {
            Some((a, b)) => Deviation::of_any(&a, &b, bounds),
            None => {
                let same = a.read(range.clone()) == b.read(range.clone())
                    && a.strings().map(|all| &all[range.clone()])
                        == b.strings().map(|all| &all[range.clone()]);
                Deviation { unequal: if same { 0 } else { range.len() }, ..Deviation::default() }
            }
        };
        // Two large integers can be one f64.
        if a.dtype() == b.dtype() && matches!(a.dtype(), DType::I64 | DType::U64) {
            let (of_a, of_b) = (a.read(chunk.clone()), b.read(chunk.clone()));
            let unequal = of_a.chunks(8).zip(of_b.chunks(8)).filter(|(a, b)| a != b).count();
            return Deviation { unequal, ..slowly(chunk) };
        }
        if (a.dtype(), b.dtype()) != (DType::F32, DType::F32) {
            return slowly(chunk);
        }
        let (of_a, of_b) = (a.read(chunk.clone()), b.read(chunk.clone()));
        let blocks =
            of_a.chunks(4 * BLOCK).zip(of_b.chunks(4 * BLOCK)).zip(chunk.clone().step_by(BLOCK));
        let block = |((a, b), start): ((&[u8], &[u8]), usize)| {
            Deviation::of_ordinary(a, b, bounds)
                .unwrap_or_else(|| slowly(start..start + a.len() / 4))
        };
        let deviation = blocks.map(block).fold(Deviation::default(), Deviation::merge);
        a.release(chunk);
        deviation
    }

    fn of_any(a: &[f64], b: &[f64], (atol, rtol, masks): Bounds) -> Deviation {
        let mut total = Deviation::default();
        for (&a, &b) in a.iter().zip(b) {
            total.extents[0].add(a);
            total.extents[1].add(b);
            if a <= MASK && b <= MASKED && masks == Masks::AreEqual {
                continue;
            }
            if a.is_finite() && b.is_finite() {
                let difference = (b - a).abs();
                total.largest = total.largest.max(difference);
                total.squares =
                    [total.squares[0] + difference * difference, total.squares[1] + a * a];
                total.unequal += usize::from(difference > atol + rtol * a.abs());
            } else {
                total.non_finite += usize::from(a != b && !(a.is_nan() && b.is_nan()));
            }
        }
        total
    }

    /// [`Deviation::of_any`] in vector registers, for f32s whose squares are ordinary numbers.
    fn of_ordinary(a: &[u8], b: &[u8], (atol, rtol, _): Bounds) -> Option<Deviation> {
        let ((a, []), (b, _)) = (a.as_chunks::<{ 4 * LANES }>(), b.as_chunks::<{ 4 * LANES }>())
        else {
            return None;
        };
        let [mut low_a, mut low_b] = [[f32::MAX; LANES]; 2];
        let [mut high_a, mut high_b] = [[f32::MIN; LANES]; 2];
        let [mut largest, mut errors, mut squares, mut unequal] = [[0f32; LANES]; 4];
        let (atol, rtol) = (atol as f32, rtol as f32);
        // Unlike `f32::min`, these are single instructions. A NaN shows in the sums.
        let (min, max) = (
            |x: f32, y: f32| if x < y { x } else { y },
            |x: f32, y: f32| if x > y { x } else { y },
        );
        for (a, b) in a.iter().zip(b) {
            let [a, b]: [[f32; LANES]; 2] =
                [bytemuck::pod_read_unaligned(a), bytemuck::pod_read_unaligned(b)];
            for lane in 0..LANES {
                let (a, b) = (a[lane], b[lane]);
                let difference = (b - a).abs();
                (low_a[lane], high_a[lane]) = (min(low_a[lane], a), max(high_a[lane], a));
                (low_b[lane], high_b[lane]) = (min(low_b[lane], b), max(high_b[lane], b));
                largest[lane] = max(largest[lane], difference);
                errors[lane] += difference * difference;
                squares[lane] += a * a;
                unequal[lane] += if difference > atol + rtol * a.abs() { 1.0 } else { 0.0 };
            }
        }
        let over = |lanes: [f32; LANES], op: fn(f64, f64) -> f64| {
            lanes.map(f64::from).into_iter().reduce(op).unwrap_or(0.0)
        };
        let sum = |lanes| over(lanes, |x, y| x + y);
        let extent = |low, high| Extent {
            min: over(low, f64::min),
            max: over(high, f64::max),
            nan: 0,
            inf: 0,
        };
        let total = Deviation {
            extents: [extent(low_a, high_a), extent(low_b, high_b)],
            largest: over(largest, f64::max),
            squares: [sum(errors), sum(squares)],
            unequal: sum(unequal) as usize,
            ..Deviation::default()
        };
        let is_ordinary =
            total.squares[0].is_finite() && (1e-20..f64::INFINITY).contains(&total.squares[1]);
        (is_ordinary && total.extents[0].min > MASK).then_some(total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fast_path_agrees_with_the_plain_one() {
        let mut random = fastrand::Rng::with_seed(1);
        let odd = [f32::NAN, f32::INFINITY, f32::MIN, -1e9, 1e30, 0.0];
        for _ in 0..200 {
            let (len, scale) = (random.usize(1..3 * BLOCK), 10f32.powi(random.i32(-25..10)));
            let a: Vec<f32> = (0..len).map(|_| scale * (random.f32() - 0.5)).collect();
            let mut sides =
                [a.clone(), a.iter().map(|x| x * (1.0 + 0.01 * random.f32())).collect()];
            for _ in 0..random.usize(0..3) {
                sides[random.usize(0..2)][random.usize(0..len)] = odd[random.usize(0..odd.len())];
            }
            let [a, b] = sides.map(|side| Tensor::vector(&side));
            let fast = Deviation::between(
                &a,
                &b,
                Criterion::Elementwise { atol: 0.0, rtol: 0.005 },
                Masks::AreEqual,
            );
            let plain = Deviation::of_any(
                &a.to_f64s().unwrap(),
                &b.to_f64s().unwrap(),
                (0.0, 0.005, Masks::AreEqual),
            );
            assert!((fast.relative() - plain.relative()).abs() <= 1e-4 * plain.relative());
            assert!(fast.unequal.abs_diff(plain.unequal) <= 1);
            let facts =
                |d: Deviation| (d.non_finite, d.extents.map(|e| (e.min, e.max, e.nan, e.inf)));
            assert_eq!(facts(fast), facts(plain));
        }
    }
}
