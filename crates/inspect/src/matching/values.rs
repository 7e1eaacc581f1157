//! Matches that follow from the elements that values had on a run.

use graphlathe_ir::{Tensor, ValueId};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Evidence, Matching};
use crate::sbs::MASKED;

const SAMPLES: usize = 64;
/// With fewer different elements, two values may agree by chance.
const FEWEST_DISTINCT: usize = 4;

/// A few elements of a tensor, from places that depend only on its length.
pub(super) fn samples(tensor: &Tensor) -> Option<Vec<f64>> {
    let (len, mut random) = (tensor.len(), fastrand::Rng::with_seed(0));
    if len <= SAMPLES || tensor.dtype().bits() < 8 {
        return tensor.head(SAMPLES);
    }
    let element = |_| {
        let index = random.usize(0..len);
        tensor.read_f64s(index..index + 1)?.pop()
    };
    let samples = (0..SAMPLES).map(element).collect();
    tensor.release(0..len);
    samples
}

/// What is remembered of a float tensor.
pub(crate) struct Sketch {
    shape: Vec<usize>,
    samples: Vec<f64>,
    /// The samples' length along one fixed direction. Sketches that are near differ little in it.
    projection: f64,
}

impl Sketch {
    pub fn of(tensor: &Tensor) -> Option<Sketch> {
        let unmasked = |x: f64| if x <= MASKED { 0.0 } else { x };
        let samples = samples(tensor)
            .filter(|_| tensor.dtype().is_float())?
            .into_iter()
            .map(unmasked)
            .collect_vec();
        let signed =
            samples.iter().enumerate().map(|(index, x)| if index % 2 == 0 { *x } else { -x });
        let projection = signed.sum::<f64>() / (samples.len() as f64).sqrt();
        let distinct = samples.iter().unique_by(|x| x.to_bits()).count();
        (projection.is_finite() && distinct >= FEWEST_DISTINCT).then(|| Sketch {
            shape: tensor.shape().to_vec(),
            samples,
            projection,
        })
    }

    fn distance(&self, other: &Sketch) -> f64 {
        self.samples.iter().zip(&other.samples).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
    }
}

impl Matching<'_> {
    /// Gives each of `of_b` the nearest of `of_a`, if that is within a relative `tolerance`
    /// and any counterpart that it has is not.
    pub fn match_values(
        &mut self,
        of_a: &[(ValueId, Sketch)],
        of_b: &[(ValueId, Sketch)],
        tolerance: f64,
    ) {
        let sorted = of_a
            .iter()
            .sorted_by(|a, b| a.1.projection.total_cmp(&b.1.projection).then(a.0.cmp(&b.0)));
        let by_shape = sorted.into_group_map_by(|(_, sketch)| &sketch.shape);
        let by_value: FxHashMap<_, _> =
            of_a.iter().map(|(value, sketch)| (*value, sketch)).collect();
        let mut far = Vec::new();
        for (value, sketch) in of_b {
            let Some(alike) = by_shape.get(&sketch.shape) else { continue };
            let reach = tolerance * sketch.samples.iter().map(|x| x * x).sum::<f64>().sqrt();
            let is_near =
                |other: &Sketch| other.shape == sketch.shape && sketch.distance(other) <= reach;
            if self
                .of(*value)
                .and_then(|counterpart| by_value.get(&counterpart))
                .is_some_and(|other| is_near(other))
            {
                continue;
            }
            far.push(*value);
            let first =
                alike.partition_point(|other| other.1.projection < sketch.projection - reach);
            let near = alike[first..]
                .iter()
                .take_while(|other| other.1.projection <= sketch.projection + reach);
            let nearest = near
                .map(|other| (sketch.distance(&other.1), other.0))
                .min_by(|a, b| a.0.total_cmp(&b.0));
            if let Some((_, counterpart)) = nearest.filter(|(distance, _)| *distance <= reach) {
                self.counterparts[value.index()] = None;
                self.set(*value, counterpart, Evidence::Values);
            }
        }
        self.follow_structure(false);
        // A name proves nothing if its value is another, and its namesake has been found elsewhere.
        let found = self
            .counterparts
            .iter()
            .flatten()
            .filter(|(_, evidence)| matches!(evidence, Evidence::Values | Evidence::Structure));
        let found: FxHashSet<ValueId> = found.map(|found| found.0).collect();
        for value in far {
            self.counterparts[value.index()].take_if(|(counterpart, evidence)| {
                *evidence == Evidence::Name && found.contains(counterpart)
            });
        }
    }
}
