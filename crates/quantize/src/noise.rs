//! Estimates the noise that quantizing adds to a layer, and chooses the transform with the least.

use std::ops::Range;

use faer::Mat;
use itertools::{Itertools, izip};
use rayon::prelude::*;

use crate::grid::Grid;
use crate::linalg::{max, positive_median, sum_of};
use crate::ranges::{ChannelRanges, extremes};
use crate::statistics::Statistics;
use crate::transform::Transform;
use crate::weights::Weights;

/// The variance of an error that is spread evenly over one step.
const PER_STEP: f64 = 1.0 / 12.0;
/// The squared relative error of fp8.
const FP8_NOISE: f64 = 7e-4;
/// The share of the weights' noise that feedback usually leaves.
const AFTER_FEEDBACK: f64 = 0.5;
/// A transform that takes time when the model runs must leave less than this share of the noise.
const WORTHWHILE: f64 = 0.85;
/// Fewer rows do not show how far each channel reaches.
const MIN_ROWS: usize = 128;
/// The outputs of each weight that transforms are tried on: this many runs, of this length.
const TRIAL_RUNS: [usize; 2] = [4, 32];
/// How far the factors follow the activations, and not the weights.
const STRENGTHS: [f32; 4] = [0.3, 0.5, 0.65, 0.8];
/// A channel is taken to reach at least this share of the median, since a quiet one may be louder
/// on other inputs. With a fixed scale it would then be clipped.
const LEAST_REACH: f32 = 0.3;
const LEAST_FIXED_REACH: f32 = 1.3;
const MIDDLE: u8 = 128;
/// For activations that lie mostly on one side of 0.
const ZERO_POINTS: [u8; 8] = [1, 8, 20, 40, 64, 96, 160, 200];

/// How a layer's input is quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activations {
    /// It is not.
    Float,
    /// To bytes, with a scale and a zero point that each run works out for the whole tensor.
    PerTensor,
    /// To bytes, with a scale for each row, and a fixed zero point.
    PerToken,
    /// To bytes, with a fixed scale.
    Fixed {
        /// Whether the zero point is in the middle.
        symmetric: bool,
    },
    /// To fp8, with a fixed scale.
    Fp8,
}

/// What a part of a transform costs when the model runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Price {
    /// It cannot be had.
    Barred,
    /// A pass over the input.
    Pass,
    /// It folds into other weights.
    Free,
}

/// One way to quantize a layer.
#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    /// For the weights.
    pub grid: Grid,
    /// For the input.
    pub activations: Activations,
    /// Of [`Transform::factors`].
    pub factors: Price,
    /// Of [`Transform::shift`].
    pub shift: Price,
    /// See [`Transform::rotation`].
    pub rotation: Option<usize>,
}

/// Some outputs of one weight, which stand for `share` times as many.
struct Trial<'a> {
    weights: &'a Weights,
    outputs: Range<usize>,
    tile: Mat<f32>,
    share: f64,
}

/// Estimates for the layers that read one input. A noise is the squared error of one row of outputs.
pub struct Estimator<'a> {
    statistics: Option<&'a Statistics>,
    trials: Vec<Trial<'a>>,
    /// For each channel, the sum of the squares of its weights.
    energies: Vec<f32>,
}

impl<'a> Estimator<'a> {
    /// Without `statistics`, each channel is taken to have a variance of 1.
    pub fn new(layers: &[&'a Weights], statistics: Option<&'a Statistics>) -> Estimator<'a> {
        let [runs, length] = TRIAL_RUNS;
        let mut trials = Vec::new();
        for &weights in layers {
            let all = weights.outputs;
            let mut ranges = Vec::from_iter(std::iter::once(0..all));
            if all > runs * length && weights.groups == 1 {
                ranges = (0..runs).map(|run| run * all / runs..run * all / runs + length).collect();
            }
            let share = all as f64 / ranges.iter().map(Range::len).sum::<usize>() as f64;
            for outputs in ranges {
                trials.push(Trial { weights, tile: weights.tile(outputs.clone()), outputs, share });
            }
        }
        let mut energies = vec![0.0; layers.first().map_or(0, |x| x.channels * x.groups)];
        for Trial { weights, outputs, tile, share } in &mut trials {
            weights.for_each_channel(tile, outputs.start, |weight, channel| {
                energies[channel] += *share as f32 * *weight * *weight;
            });
        }
        Estimator { statistics, trials, energies }
    }

    /// The variance of one row of outputs, which a noise is measured against.
    pub fn signal(&self) -> f64 {
        let Some(statistics) = self.statistics else { return sum_of(&self.energies, |x| x) };
        let products = izip!(&self.energies, &statistics.variance);
        products.map(|(&energy, &variance)| f64::from(energy) * f64::from(variance)).sum()
    }

    /// The transform with which `scheme` has the least noise, for what it costs.
    pub fn best_transform(&self, scheme: &Scheme) -> Transform {
        let plain = Transform { rotation: scheme.rotation, ..Transform::default() };
        let Some(statistics) = self.statistics.filter(|known| known.rows >= MIN_ROWS) else {
            return plain;
        };
        let mut best = self.with_best_factors(statistics, scheme, plain.clone());
        if scheme.shift != Price::Barred {
            let centred = Transform { shift: Some(statistics.mean.clone()), ..plain };
            best = better(best, self.with_best_factors(statistics, scheme, centred), scheme.shift);
        }
        best.0
    }

    /// `base` with the best factors, or none, and its noise.
    fn with_best_factors(
        &self,
        statistics: &Statistics,
        scheme: &Scheme,
        base: Transform,
    ) -> (Transform, f64) {
        let with_noise = |transform: Transform| {
            let noise = self.weight_noise(statistics, scheme.grid, &transform)
                + self.activation_noise(scheme.activations, &transform, true).0;
            (transform, noise)
        };
        if scheme.factors == Price::Barred {
            return with_noise(base);
        }
        let reaches = reaches(statistics, scheme, base.shift.is_some());
        let typical = positive_median(&self.energies);
        let smoothed = |strength: &f32| {
            let factor = |(reach, energy): (&f32, &f32)| {
                let size = (energy / typical).clamp(1e-4, 1e4).sqrt();
                size.powf(1.0 - strength) / reach.powf(*strength)
            };
            let factors = izip!(&reaches, &self.energies).map(factor).collect();
            with_noise(Transform { factors: Some(factors), ..base.clone() })
        };
        let candidates: Vec<_> = STRENGTHS.par_iter().map(smoothed).collect();
        let best = candidates.into_iter().min_by(|a, b| a.1.total_cmp(&b.1));
        best.into_iter().fold(with_noise(base), |plain, best| better(plain, best, scheme.factors))
    }

    fn weight_noise(&self, statistics: &Statistics, grid: Grid, transform: &Transform) -> f64 {
        let variances = transform.of_variances(&statistics.variance);
        let mut noise = 0.0;
        for Trial { weights, outputs, tile, share } in &self.trials {
            let mut tile = tile.clone();
            transform.undo_in(weights, &mut tile, outputs.start);
            let scales = grid.widest_scales(&tile);
            let size = grid.block_size(tile.ncols());
            let counts = weights.spread(outputs.clone(), &variances);
            let mut sums = vec![0.0; outputs.len()];
            for term in 0..tile.ncols() {
                let steps = match grid {
                    Grid::Fp8 => tile.col_as_slice(term),
                    _ => scales.col_as_slice(term / size),
                };
                for (sum, step, count) in izip!(&mut sums, steps, counts.col_as_slice(term)) {
                    *sum += count * step * step;
                }
            }
            noise += share * sum_of(&sums, |sum| sum);
        }
        let left = if statistics.terms.is_some() { AFTER_FEEDBACK } else { 1.0 };
        left * noise * if grid == Grid::Fp8 { FP8_NOISE } else { PER_STEP }
    }

    /// The noise of weights that have `noise` where each channel has a variance of 1.
    pub fn rescaled(&self, noise: f64) -> f64 {
        let Some(Statistics { mean, variance, .. }) = self.statistics else { return noise };
        noise * (sum_of(variance, |x| x) + sum_of(mean, |x| x * x)) / mean.len() as f64
    }

    /// The noise of quantizing the transformed input, and the zero point for a scale for each token.
    /// That is the best one if it `adapts`, and else the middle.
    pub fn activation_noise(
        &self,
        activations: Activations,
        transform: &Transform,
        adapts: bool,
    ) -> (f64, u8) {
        let Some(statistics) = self.statistics else {
            return (self.signal() * usual_noise(activations, transform), MIDDLE);
        };
        let (squared_step, zero_point) = match activations {
            Activations::Float => return (0.0, MIDDLE),
            Activations::Fp8 => return (FP8_NOISE * self.signal(), MIDDLE),
            Activations::PerToken if adapts => token_steps(statistics, transform, &ZERO_POINTS),
            Activations::PerToken => token_steps(statistics, transform, &[]),
            Activations::PerTensor | Activations::Fixed { .. } => {
                let ranges = ranges_for(statistics, activations, transform.factors.is_some());
                let [low, high] = transform.of_ranges(&ranges).whole(None).map(f64::from);
                let is_symmetric = activations == Activations::Fixed { symmetric: true };
                let width = if is_symmetric { 2.0 * high.max(-low) } else { high - low };
                ((width / 255.0).powi(2), MIDDLE)
            }
        };
        // A rotation changes no sum of squares.
        let factor = |channel: usize| transform.factors.as_ref().map_or(1.0, |x| x[channel]);
        let energies = izip!(0.., &self.energies).map(|(c, x)| f64::from(x / factor(c).powi(2)));
        (PER_STEP * squared_step * energies.sum::<f64>(), zero_point)
    }
}

/// The ranges that set the one scale of a whole input.
fn ranges_for(
    statistics: &Statistics,
    activations: Activations,
    has_factors: bool,
) -> ChannelRanges {
    match activations {
        Activations::Fixed { .. } => statistics.ranges.with_headroom(has_factors),
        _ => statistics.ranges.seen().clone(),
    }
}

/// `other` if it has enough less noise than `one` for its price, and else `one`.
fn better(one: (Transform, f64), other: (Transform, f64), price: Price) -> (Transform, f64) {
    let share = if price == Price::Free { 1.0 } else { WORTHWHILE };
    if other.1 < share * one.1 { other } else { one }
}

/// How far each channel reaches in the way that decides the scheme's step, as a share of the median.
fn reaches(statistics: &Statistics, scheme: &Scheme, is_centred: bool) -> Vec<f32> {
    let Statistics { mean, variance, reach, .. } = statistics;
    let ranges = ranges_for(statistics, scheme.activations, true);
    let of_channel = |c: usize| {
        let (centre, offset) = if is_centred { (mean[c], 0.0) } else { (0.0, mean[c]) };
        match scheme.activations {
            Activations::PerTensor | Activations::Fixed { .. } => {
                max(centre - ranges.low[c], ranges.high[c] - centre)
            }
            // A mean reaches the row's extreme less often than a deviation of its size does.
            Activations::PerToken if scheme.rotation.is_none() => reach[c] + 0.5 * offset.abs(),
            _ => (variance[c] + offset * offset).sqrt(),
        }
    };
    let reaches = (0..mean.len()).map(of_channel).collect_vec();
    let typical = positive_median(&reaches);
    let is_fixed = matches!(scheme.activations, Activations::Fixed { .. });
    let least = if is_fixed { LEAST_FIXED_REACH } else { LEAST_REACH };
    reaches.iter().map(|reach| max(least, reach / typical)).collect()
}

/// The mean squared step with a scale for each row, and the zero point that makes it least: the
/// middle, or one of `others`.
fn token_steps(statistics: &Statistics, transform: &Transform, others: &[u8]) -> (f64, u8) {
    let rows = transform.of_inputs(statistics.trial_rows.as_ref());
    let ends = (0..rows.ncols()).map(|row| extremes(rows.col_as_slice(row), |&x| x)).collect_vec();
    let weights = &statistics.trial_weights;
    let with = |zero_point: u8| {
        let [below, above] = [f32::from(zero_point), f32::from(u8::MAX - zero_point)];
        let square = |(&[low, high], &weight): (&[f32; 2], &f32)| {
            f64::from(weight) * f64::from(max(-low / below, high / above)).powi(2)
        };
        (izip!(&ends, weights).map(square).sum::<f64>() / sum_of(weights, |x| x), zero_point)
    };
    others.iter().copied().map(with).fold(with(MIDDLE), |a, b| if b.0 < a.0 { b } else { a })
}

/// What transformers show, as a share of the signal, for an input that has not been seen.
fn usual_noise(activations: Activations, transform: &Transform) -> f64 {
    match activations {
        Activations::Float => 0.0,
        Activations::PerToken if transform.rotation.is_some() => 1e-4,
        Activations::PerToken => 5e-4,
        Activations::Fp8 => FP8_NOISE,
        Activations::PerTensor | Activations::Fixed { .. } => 3e-3,
    }
}
