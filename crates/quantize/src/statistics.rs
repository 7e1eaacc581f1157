//! The moments of a layer's input.

use faer::{Mat, MatRef};
use itertools::{Itertools, izip};
use rayon::prelude::*;

use crate::linalg::{gram, positive_median, sum_of};
use crate::observe::Observer;
use crate::ranges::RangeTracker;

/// A row counts for no more than this many typical ones. Transformers park huge numbers in a few
/// tokens, whose errors matter no more than those of the others.
const MAX_ROW_ENERGY: f32 = 4.0;
/// How many rows are kept to try transforms on.
const TRIAL_ROWS: usize = 256;

/// What is known of a layer's input.
pub struct Statistics {
    /// Over all that was seen, and not only the rows that were kept.
    pub ranges: RangeTracker,
    /// How many rows the moments come from.
    pub(crate) rows: usize,
    /// Of each channel.
    pub(crate) mean: Vec<f32>,
    pub(crate) variance: Vec<f32>,
    /// The fourth root of the fourth moment about the mean: how far the channel often reaches.
    pub(crate) reach: Vec<f32>,
    /// Some rows as columns, each with how much it counts.
    pub(crate) trial_rows: Mat<f32>,
    pub(crate) trial_weights: Vec<f32>,
    /// Of each term of a sum, for a layer without groups.
    pub(crate) terms: Option<Terms>,
}

/// The joint moments of the terms of a layer's sums.
pub(crate) struct Terms {
    pub mean: Vec<f32>,
    pub covariance: Mat<f32>,
}

impl Statistics {
    /// `None` if nothing was seen, or not all of it was finite. The covariance, which is most of
    /// the work, is only computed if it `is_wanted`.
    pub fn of(observer: Observer, ranges: RangeTracker, is_wanted: bool) -> Option<Statistics> {
        let (depth, channels) = (observer.depth(), observer.channels);
        let mut rows = observer.rows;
        let count = rows.len() / depth;
        let energies: Vec<_> =
            rows.par_chunks(depth).map(|x| sum_of(x, |x| x * x) as f32).collect();
        let seen = ranges.seen();
        let is_finite = seen.are_finite() && energies.iter().all(|energy| energy.is_finite());
        if count == 0 || !is_finite || seen.low.len() != channels {
            return None;
        }
        let limit = MAX_ROW_ENERGY * positive_median(&energies);
        let weights = energies.iter().map(|energy| (limit / energy).min(1.0)).collect_vec();
        let total = sum_of(&weights, |weight| weight) as f32;

        let tried = (0..count).step_by(count.div_ceil(TRIAL_ROWS) | 1).collect_vec();
        let trial_rows = Mat::from_fn(depth, tried.len(), |term, n| rows[tried[n] * depth + term]);
        let trial_weights = tried.iter().map(|&row| weights[row]).collect();

        let mut mean = vec![0.0; depth];
        for (row, weight) in rows.chunks(depth).zip(&weights) {
            let share = weight / total;
            mean.iter_mut().zip(row).for_each(|(mean, x)| *mean += share * x);
        }
        // In units of the typical row, so that fourth powers neither overflow nor vanish.
        let unit = (limit / depth as f32).sqrt();
        let mut squares = vec![0.0; depth];
        let mut fourths = vec![0.0; depth];
        for (row, weight) in rows.chunks_mut(depth).zip(&weights) {
            let (root, per_unit) = (weight.sqrt(), 1.0 / unit);
            for (x, mean, squares, fourths) in izip!(row, &mean, &mut squares, &mut fourths) {
                *x = (*x - mean) * root;
                let square = (*x * per_unit).powi(2);
                *squares += square;
                *fourths += square * square;
            }
        }

        let mut terms = None;
        if is_wanted {
            let centred = MatRef::from_column_major_slice(&rows, depth, count);
            let covariance = gram(centred, 1.0 / total);
            terms = Some(Terms { mean: mean.clone(), covariance });
        }
        let variance = by_channel(&squares, channels).map(|sum| sum / total * unit * unit);
        let reach = by_channel(&fourths, channels).map(|sum| (sum / total).sqrt().sqrt() * unit);
        Some(Statistics {
            ranges,
            rows: count,
            variance: variance.collect(),
            reach: reach.collect(),
            mean: by_channel(&mean, channels).collect(),
            trial_rows,
            trial_weights,
            terms,
        })
    }
}

/// The mean over the taps, for each channel.
fn by_channel(by_term: &[f32], channels: usize) -> impl Iterator<Item = f32> {
    let taps = (by_term.len() / channels) as f32;
    (0..channels)
        .map(move |channel| by_term[channel..].iter().step_by(channels).sum::<f32>() / taps)
}
