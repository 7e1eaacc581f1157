//! Products and factors of large matrices, on all cores.
//!
//! Each panel is computed by one thread, so the sums are the same however many there are.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

/// The columns of one panel.
const PANEL: usize = 192;

/// `x` cut into panels, each with the number of its first column.
fn panels(mut x: MatMut<'_, f32>) -> Vec<(usize, MatMut<'_, f32>)> {
    let mut panels = Vec::new();
    while x.ncols() > 0 {
        let width = PANEL.min(x.ncols());
        let (panel, rest) = x.split_at_col_mut(width);
        panels.push((panels.len() * PANEL, panel));
        x = rest;
    }
    panels
}

/// Adds `factor * x xᵀ` to the lower triangle of `sum`. Some elements above it change too.
fn add_outer_products(sum: MatMut<'_, f32>, x: MatRef<'_, f32>, factor: f32) {
    panels(sum).into_par_iter().with_max_len(1).for_each(|(first, panel)| {
        let below = x.get(first.., ..);
        let own = x.subrows(first, panel.ncols());
        matmul(panel.get_mut(first.., ..), Accum::Add, below, own.transpose(), factor, Par::Seq);
    });
}

/// `factor * x xᵀ`.
pub(crate) fn gram(x: MatRef<'_, f32>, factor: f32) -> Mat<f32> {
    const TILE: usize = 32;
    let size = x.nrows();
    let mut gram = Mat::zeros(size, size);
    add_outer_products(gram.as_mut(), x, factor);
    for first in (0..size).step_by(TILE) {
        for column in first..size {
            for row in first..column.min(first + TILE) {
                gram[(row, column)] = gram[(column, row)];
            }
        }
    }
    gram
}

/// Replaces the lower triangle of `a` by `L`, such that `a = L Lᵀ`. Returns whether that could be done.
pub(crate) fn cholesky(mut a: MatMut<'_, f32>) -> bool {
    let mut buffer =
        MemBuffer::new(cholesky_in_place_scratch::<f32>(PANEL, Par::Seq, Default::default()));
    while a.ncols() > 0 {
        let width = PANEL.min(a.ncols());
        let (mut corner, _, mut below, mut rest) = a.split_at_mut(width, width);
        let stack = MemStack::new(&mut buffer);
        let (regularization, parameters) = Default::default();
        if cholesky_in_place(corner.rb_mut(), regularization, Par::Seq, stack, parameters).is_err()
        {
            return false;
        }
        panels(below.rb_mut().transpose_mut()).into_par_iter().for_each(|(_, panel)| {
            solve_lower_triangular_in_place(corner.rb(), panel, Par::Seq);
        });
        add_outer_products(rest.rb_mut(), below.rb(), -1.0);
        a = rest;
    }
    true
}

/// Calls `update` with the number and the elements of each column, in parallel.
pub(crate) fn update_columns(x: &mut Mat<f32>, update: impl Fn(usize, &mut [f32]) + Sync) {
    panels(x.as_mut()).into_par_iter().for_each(|(first, panel)| {
        for (index, column) in panel.col_iter_mut().enumerate() {
            // The columns of a `Mat` are contiguous.
            if let Some(column) = column.try_as_col_major_mut() {
                update(first + index, column.as_slice_mut());
            }
        }
    });
}

/// The sum of `term` over `x`, in several partial sums so that it is vectorized.
pub(crate) fn sum_of(x: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let (chunks, rest) = x.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for chunk in chunks {
        for (sum, &x) in sums.iter_mut().zip(chunk) {
            *sum += term(x);
        }
    }
    sums.into_iter().chain(rest.iter().map(|&x| term(x))).map(f64::from).sum()
}

/// Unlike `f32::max`, this is one instruction. It gives `a` if either is NaN.
#[inline]
pub(crate) fn max(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// Likewise.
#[inline]
pub(crate) fn min(a: f32, b: f32) -> f32 {
    if b < a { b } else { a }
}

/// The middle one of the elements that are above 0; 1 if there are none.
pub(crate) fn positive_median(x: &[f32]) -> f32 {
    let mut positive: Vec<f32> = x.iter().copied().filter(|&x| x > 0.0).collect();
    if positive.is_empty() {
        return 1.0;
    }
    let middle = positive.len() / 2;
    *positive.select_nth_unstable_by(middle, f32::total_cmp).1
}
