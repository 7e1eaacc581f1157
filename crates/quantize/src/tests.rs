//! Seeded properties of the whole chain: statistics, transform, feedback and rounding.

use faer::Mat;
use graphlathe_ir::{DType, Tensor};
use itertools::Itertools;

use crate::linalg::{cholesky, gram};
use crate::*;

const OUTPUTS: usize = 100;
const ROWS: usize = 1500;

fn normal(rng: &mut fastrand::Rng) -> f32 {
    (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0
}

/// A layer whose input has a few directions, a mean, and two outlying channels.
struct Layer {
    weights: Weights,
    statistics: Statistics,
    /// Other rows than those of the statistics, as columns.
    unseen: Mat<f32>,
}

impl Layer {
    fn new(seed: u64, depth: usize) -> Layer {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mixing = Mat::from_fn(depth, 6, |_, _| normal(rng));
        let mut rows = || {
            let mut rows = &mixing * Mat::from_fn(6, ROWS, |_, _| normal(rng));
            for (channel, row) in (0..depth).cartesian_product(0..ROWS) {
                let gain = if channel % 40 == 7 { 30.0 } else { 1.0 };
                rows[(channel, row)] = gain * (rows[(channel, row)] + 0.5 * normal(rng) + 1.0);
            }
            rows
        };
        let (seen, unseen) = (rows(), rows());
        let seen =
            Tensor::new(&[ROWS, depth], (0..ROWS * depth).map(|n| seen[(n % depth, n / depth)]));
        let mut observer = Observer::new(depth, Vec::new(), ROWS);
        observer.add(&seen);
        let mut ranges = RangeTracker::default();
        ranges.add(&seen, Layout::Rows);
        let statistics = Statistics::of(observer, ranges, true);
        let weights = Tensor::new(&[depth, OUTPUTS], (0..depth * OUTPUTS).map(|_| normal(rng)));
        Layer {
            weights: Weights::outputs_last(weights).unwrap(),
            statistics: statistics.unwrap(),
            unseen,
        }
    }

    fn round(&self, grid: Grid, transform: &Transform, has_feedback: bool) -> Rounded {
        let feedback = Feedback::new(&self.statistics, transform).filter(|_| has_feedback);
        round(&self.weights, grid, transform, Some(&self.statistics), feedback.as_ref())
    }

    /// The mean squared error of a row of outputs, with the input transformed and not quantized.
    fn noise(&self, grid: Grid, transform: &Transform, rounded: &Rounded) -> f64 {
        let depth = self.weights.depth();
        let size = grid.block_size(depth);
        let stored = Mat::from_fn(OUTPUTS, depth, |output, term| {
            let code = rounded.codes[output * depth + term].cast_signed();
            f32::from(code) * rounded.scales[output * depth.div_ceil(size) + term / size]
        });
        let got = stored * transform.of_inputs(self.unseen.as_ref());
        let corrections = Mat::from_fn(OUTPUTS, ROWS, |output, _| rounded.correction[output]);
        let error = got + corrections - self.weights.tile(0..OUTPUTS) * &self.unseen;
        f64::from(error.squared_norm_l2()) / ROWS as f64
    }
}

const PAIRED: Grid = Grid::Int8 { paired: true };
const NIBBLES: Grid = Grid::Blocks { bits: 4, size: 32, signed_scales: true };

fn scheme(grid: Grid, rotation: Option<usize>) -> Scheme {
    let (factors, shift) = (Price::Free, Price::Free);
    Scheme { grid, activations: Activations::PerToken, factors, shift, rotation }
}

#[test]
fn feedback_lowers_the_error_on_unseen_rows_and_the_estimate_is_near_it() {
    for (seed, grid, rotation) in [(1, PAIRED, None), (2, NIBBLES, None), (3, PAIRED, Some(32))] {
        let layer = Layer::new(seed, 224);
        let estimator = Estimator::new(&[&layer.weights], Some(&layer.statistics));
        let transform = estimator.best_transform(&scheme(grid, rotation));
        assert!(transform.factors.is_some() && transform.shift.is_some());
        let [nearest, fed_back] = [false, true].map(|x| layer.round(grid, &transform, x));
        let [before, after] = [&nearest, &fed_back].map(|x| layer.noise(grid, &transform, x));
        assert!(after < 0.3 * before, "{grid:?}: {after} against {before}");
        assert!((0.7..1.4).contains(&(nearest.noise / before)), "{} for {before}", nearest.noise);
        // It counts the damping as noise, and so errs on the safe side.
        assert!((1.0..5.0).contains(&(fed_back.noise / after)), "{} for {after}", fed_back.noise);
    }
}

#[test]
fn neighbouring_codes_never_add_up_past_the_limit() {
    for (seed, depth) in [(1, 27), (2, 64), (3, 201)] {
        let layer = Layer::new(seed, depth);
        for has_feedback in [false, true] {
            let codes = layer.round(PAIRED, &Transform::default(), has_feedback).codes;
            let pairs = codes.chunks(depth).flat_map(|output| output.chunks(2));
            let sum =
                |pair: &[u8]| pair.iter().map(|x| i32::from(x.cast_signed())).sum::<i32>().abs();
            assert_eq!(pairs.map(sum).max(), Some(128));
        }
    }
}

#[test]
fn the_number_of_threads_changes_nothing() {
    let with = |threads: usize| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let rounded =
            pool.install(|| Layer::new(4, 416).round(PAIRED, &Transform::default(), true));
        (rounded.codes, rounded.scales, rounded.correction)
    };
    assert!(with(1) == with(5));
}

#[test]
fn the_factor_gives_the_matrix_back() {
    let rng = &mut fastrand::Rng::with_seed(5);
    let x = Mat::from_fn(450, 900, |_, _| normal(rng));
    let product = gram(x.as_ref(), 1.0);
    assert!((&product - &x * x.transpose()).norm_max() < 1e-2);
    let mut factor = product.clone();
    assert!(cholesky(factor.as_mut()));
    let lower =
        Mat::from_fn(450, 450, |row, column| factor[(row, column)] * f32::from(row >= column));
    assert!((&lower * lower.transpose() - product).norm_max() < 1e-2);
    assert!(!cholesky(Mat::zeros(3, 3).as_mut()));
}

#[test]
fn fp8_codes_are_those_of_e4m3() {
    let number = |byte: u8| {
        let (exponent, fraction) = (i32::from(byte >> 3), f32::from(byte & 7) / 8.0);
        if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) }
    };
    let nearest = |x: f32| Grid::Fp8.encode(Grid::Fp8.nearest(x, Grid::Fp8.limits()));
    for byte in 1..0x7e {
        let gap = number(byte + 1) - number(byte);
        assert_eq!(nearest(number(byte) + 0.49 * gap), byte);
        assert_eq!(nearest(-number(byte) - 0.51 * gap), (byte + 1) | 0x80);
    }
    assert_eq!(nearest(1e9), 0x7e);
}

#[test]
fn a_convolution_sees_its_windows_in_the_order_of_its_sums() {
    let image = Tensor::new(&[1, 2, 3], [1f32, 2.0, 3.0, 10.0, 20.0, 30.0]);
    let window = Window { size: 2, stride: 2, dilation: 1, pads: [1, 0] };
    let mut observer = Observer::new(2, vec![window], 10);
    observer.add(&image);
    assert_eq!(observer.rows, [0.0, 0.0, 1.0, 10.0, 2.0, 20.0, 3.0, 30.0]);
    let kernel = Weights::of_kernel(Tensor::new(&[1, 2, 2], [1f32, 2.0, 3.0, 4.0]), 1).unwrap();
    assert_eq!(kernel.tile(0..1).row(0).iter().copied().collect_vec(), [1.0, 3.0, 2.0, 4.0]);
}

#[test]
fn unsigned_parameters_hold_their_range() {
    for range in [[0.0, 6.0], [-1.0, 0.0], [-1e-4, 9.0], [-3.0, 1e-5], [-2.0, 5.0], [0.0, 0.0]] {
        let parameters = Parameters::unsigned(range);
        assert_eq!(parameters.dtype, DType::U8);
        let ends = parameters.dequantize(&Tensor::vector(&[0u8, 255])).unwrap();
        let [low, high] = ends.to_vec::<f32>().unwrap()[..] else { unreachable!() };
        assert!(low <= range[0] * 0.9999 && high >= range[1] * 0.9999, "{range:?}");
        assert!(high - low <= 1.01 * (range[1] - range[0]) + 1e-12, "{range:?}");
    }
}

#[test]
fn small_images_and_evened_channels_get_more_headroom() {
    let top = |pixels: usize, has_factors: bool| {
        let mut tracker = RangeTracker::default();
        tracker.add(&Tensor::new(&[1, 1, pixels], vec![8f32; pixels]), Layout::Image);
        let [low, high] = tracker.with_headroom(has_factors).whole(None);
        assert_eq!(low, 0.0);
        high
    };
    assert!(8.0 < top(5000, false) && top(5000, false) < top(5000, true));
    assert!(top(5000, true) < top(49, false));
}
