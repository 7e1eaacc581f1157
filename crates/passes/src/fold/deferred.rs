//! Folds that compute nothing now, and so take weights of any size.

use graphlathe_ir::{Op, Tensor};

use super::array::Call;
use super::layout::strided_views;

/// Smaller results are computed at once, so that later folds and rules can read them cheaply.
const DEFER_FROM: usize = 1 << 14;

pub fn only_reshapes(op: Op) -> bool {
    matches!(op, Op::Flatten | Op::Identity | Op::Reshape | Op::Squeeze | Op::Unsqueeze)
}

pub fn evaluate(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let x = call.input(0)?;
    match call.node.kind() {
        op if only_reshapes(op) => Some(vec![x.reshaped(&call.shape(0)?)?]),
        _ if call.largest() < DEFER_FROM => None,
        Op::Cast => Some(vec![x.converted(call.dtype(0)?)?]),
        Op::Mul => [(0, 1), (1, 0)].into_iter().find_map(|(weight, factors)| {
            let (weight, factors) = (call.input(weight)?, call.input(factors)?);
            Some(vec![scaled(weight, factors)?.reshaped(&call.shape(0)?)?])
        }),
        _ => strided_views(call)?
            .into_iter()
            .map(|view| x.strided(&view.shape, view.offset, &view.strides))
            .collect(),
    }
}

/// A weight times factors that vary along one axis at most.
fn scaled(weight: &Tensor, factors: &Tensor) -> Option<Tensor> {
    let later_axes = factors.shape().iter().rev().take_while(|&&size| size == 1).count();
    let axis = weight
        .shape()
        .len()
        .checked_sub(later_axes + 1)
        .filter(|&axis| weight.shape()[axis] == factors.len());
    let run = match axis {
        _ if factors.len() == 1 => weight.len(),
        Some(axis) if factors.shape().iter().filter(|&&size| size != 1).count() == 1 => {
            weight.shape()[axis + 1..].iter().product()
        }
        _ => return None,
    };
    weight.scaled(&factors.to_vec()?, run)
}
