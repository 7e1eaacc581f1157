//! How the rounding error of one weight is best made up for by the others.
//!
//! With `H` the mean of `xᵀx`, errors `E` in the weights give the output a squared error of
//! `‖Lᵀ E‖²`, where `H = L Lᵀ`. Row `k` of `Lᵀ E` only has the errors of terms `k` and later. So if the
//! terms are rounded from the last to the first, each can cancel what the later ones left in its row.

use faer::Mat;
use itertools::{Itertools, izip};

use crate::linalg::{cholesky, positive_median, update_columns};
use crate::statistics::Statistics;
use crate::transform::{Transform, rotate_columns};

/// The share of its own variance that each term is taken to have independently of all others: at
/// least, and more for each term per row of the samples, since few rows show chance correlations.
const MIN_INDEPENDENT: f32 = 0.02;
const INDEPENDENT_PER_TERM: f32 = 0.15;
/// A channel that is silent on the samples may not be so later. It is given this share of the
/// median variance.
const SILENT: f32 = 0.15;

/// The factor `L`, for one basis of the input.
pub struct Feedback {
    /// The terms, in the order of the rows of `L`. Those that matter most come last, and so are
    /// rounded first, while most others can still make up for them.
    pub(crate) order: Vec<usize>,
    pub(crate) lower: Mat<f32>,
    /// Whether `L` is of the transformed input. If not, it serves for any transform without a rotation.
    pub(crate) is_transformed: bool,
}

impl Feedback {
    /// For inputs that go through `transform`. `None` without a covariance that can be factored.
    pub fn new(statistics: &Statistics, transform: &Transform) -> Option<Feedback> {
        let terms = statistics.terms.as_ref()?;
        let depth = terms.mean.len();
        let factor = |term: usize| transform.factors.as_ref().map_or(1.0, |x| x[term % x.len()]);
        let variances = (0..depth).map(|term| terms.covariance[(term, term)]).collect_vec();
        let independent =
            MIN_INDEPENDENT + INDEPENDENT_PER_TERM * depth as f32 / statistics.rows as f32;
        let silent = SILENT * positive_median(&variances);
        let damping = variances.iter().map(|variance| independent * variance + silent);

        let Some(size) = transform.rotation else {
            let importance =
                izip!(0.., &variances).map(|(k, x)| x * factor(k).powi(2)).collect_vec();
            let damping = damping.collect_vec();
            return factored(&terms.covariance, &damping, &terms.mean, &importance, false);
        };
        let mut rotated = terms.covariance.clone();
        let (factors, damping) = ((0..depth).map(factor).collect_vec(), damping.collect_vec());
        update_columns(&mut rotated, |term, column| {
            column[term] += damping[term];
            column.iter_mut().zip(&factors).for_each(|(x, other)| *x *= other * factors[term]);
        });
        rotate_columns(rotated.as_mut(), size);
        rotate_columns(rotated.as_mut().transpose_mut(), size);
        let importance = (0..depth).map(|term| rotated[(term, term)]).collect_vec();
        factored(&rotated, &vec![0.0; depth], &transform.of_input(&terms.mean), &importance, true)
    }
}

/// The factor of `covariance + diag(damping) + meanᵀ mean`.
fn factored(
    covariance: &Mat<f32>,
    damping: &[f32],
    mean: &[f32],
    importance: &[f32],
    is_transformed: bool,
) -> Option<Feedback> {
    // What f32 cannot resolve beside a large mean.
    const RESOLUTION: f32 = 1e-4;
    let order = (0..mean.len()).sorted_by(|&a, &b| importance[a].total_cmp(&importance[b]));
    let order = order.collect_vec();
    let mut lower = Mat::zeros(order.len(), order.len());
    update_columns(&mut lower, |position, column| {
        let term = order[position];
        let own = covariance.col_as_slice(term);
        for (x, &other) in column[position..].iter_mut().zip(&order[position..]) {
            *x = own[other] + mean[other] * mean[term];
        }
        column[position] += damping[term] + RESOLUTION * mean[term].powi(2);
    });
    if cholesky(lower.as_mut()) { Some(Feedback { order, lower, is_transformed }) } else { None }
}
