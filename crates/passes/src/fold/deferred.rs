//! Folds that compute nothing now, and so take weights of any size.

use graphlathe_ir::{Op, Tensor};
use itertools::Itertools;

use super::call::{Call, Results};
use super::layout::strided_views;

/// Smaller results are computed at once, so that later folds and rules can read them cheaply.
const DEFER_FROM: usize = 1 << 14;

/// Whether the result of `op` is its first operand, in another shape at most.
pub fn only_reshapes(op: Op) -> bool {
    matches!(op, Op::Flatten | Op::Identity | Op::Reshape | Op::Squeeze | Op::Unsqueeze)
}

/// The results as views of an operand, or as recipes that are computed when they are read.
pub fn evaluate(call: &Call<'_>) -> Results {
    let x = call.input(0)?;
    let op = call.node.kind();
    if only_reshapes(op) {
        return Some(vec![x.reshaped(&call.shape(0)?)?]);
    }
    if call.most_elements() < DEFER_FROM {
        return None;
    }
    match op {
        Op::Cast => Some(vec![x.converted(call.dtype(0)?)?]),
        Op::Mul => {
            let y = call.input(1)?;
            let shape = call.shape(0)?;
            let product = |weight, factors| scaled(weight, factors)?.reshaped(&shape);
            Some(vec![product(x, y).or_else(|| product(y, x))?])
        }
        _ => {
            let views = strided_views(call)?;
            views.iter().map(|view| x.strided(&view.shape, view.offset, &view.strides)).collect()
        }
    }
}

/// A weight times factors that vary along one axis at most.
fn scaled(weight: &Tensor, factors: &Tensor) -> Option<Tensor> {
    if factors.len() == 1 {
        return weight.scaled(&factors.to_vec()?, weight.len());
    }
    let varying_axes = factors.shape().iter().rev().positions(|&size| size != 1);
    let later_axes = varying_axes.exactly_one().ok()?;
    let axis = weight.shape().len().checked_sub(later_axes + 1)?;
    if weight.shape()[axis] != factors.len() {
        return None;
    }
    weight.scaled(&factors.to_vec()?, weight.shape()[axis + 1..].iter().product())
}
