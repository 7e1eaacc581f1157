//! A few elements of a tensor, by which it can be recognised.

use graphlathe_check::measure::MASKED;
use graphlathe_ir::Tensor;
use itertools::Itertools;

const SAMPLES: usize = 64;
/// With fewer different elements, two values may agree by chance.
const FEWEST_DISTINCT: usize = 4;

/// A few elements of a tensor, from places that depend only on its length.
pub(super) fn samples(tensor: &Tensor) -> Option<Vec<f64>> {
    let len = tensor.len();
    if len <= SAMPLES || tensor.dtype().bits() < 8 {
        return tensor.head(SAMPLES);
    }
    let mut random = fastrand::Rng::with_seed(0);
    let element = |_| {
        let index = random.usize(0..len);
        tensor.read_f64s(index..index + 1)?.pop()
    };
    tensor.release_after(|| (0..SAMPLES).map(element).collect())
}

/// What is remembered of a float tensor.
pub(crate) struct Sketch {
    pub(super) shape: Vec<usize>,
    samples: Vec<f64>,
    /// The samples' length along one fixed direction. Sketches that are near differ little in it.
    pub(super) projection: f64,
}

impl Sketch {
    /// `None` unless the tensor is of floats, and varied enough to be recognised.
    pub fn of(tensor: &Tensor) -> Option<Sketch> {
        if !tensor.dtype().is_float() {
            return None;
        }
        let unmasked = |x: f64| if x <= MASKED { 0.0 } else { x };
        let samples = samples(tensor)?.into_iter().map(unmasked).collect_vec();
        let signed =
            samples.iter().enumerate().map(|(index, x)| if index % 2 == 0 { *x } else { -x });
        let projection = signed.sum::<f64>() / (samples.len() as f64).sqrt();
        let distinct = samples.iter().unique_by(|x| x.to_bits()).count();
        if !projection.is_finite() || distinct < FEWEST_DISTINCT {
            return None;
        }
        Some(Sketch { shape: tensor.shape().to_vec(), samples, projection })
    }

    pub(super) fn norm(&self) -> f64 {
        self.samples.iter().map(|x| x * x).sum::<f64>().sqrt()
    }

    pub(super) fn distance(&self, other: &Sketch) -> f64 {
        self.samples.iter().zip(&other.samples).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
    }
}
