//! Operators that carry state from one call of a model to the next.

use graphlathe_ir::{Dim, NodeId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite};

use super::indices;

pub fn causal_conv(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x, weight], node) = (patch.operands(id)?, patch[id].clone());
    let fixed = |axis: usize| patch[weight].ty.shape()?.get(axis).and_then(Dim::fixed);
    let (channels, kernel) =
        fixed(0).zip(fixed(2)).or_decline("the shape of its weight is not fixed")?;
    let dilation = node.int("dilation").or_no_match()?;
    let history = (kernel - 1).saturating_mul(dilation);
    let padded = match node.input(3) {
        Some(past) => op!(patch, Concat(past, x; axis = 2)),
        None => op!(patch, Pad(x, [0, 0, history, 0, 0, 0])),
    };
    let y = op!(patch, Conv(padded, weight, node.input(2); group = channels, dilations = vec![dilation]));
    let y = if node.string("activation") == Some("none") { y } else { op!(patch, Swish(y)) };
    let state = op!(patch, Slice(padded, patch.size(x, 2), [i64::MAX], [2]));
    patch.finish_all(&[Some(y), Some(state)])
}

pub fn tensor_scatter(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([cache, update], node) = (patch.operands(id)?, patch[id].clone());
    let (axis, rank) = (patch.axis(cache, node.int("axis").or_no_match()?)?, patch.rank(cache)?);
    let along =
        |only: i64| (0..rank).map(|other| if other == only { -1 } else { 1 }).collect::<Vec<i64>>();
    let mut positions = op!(patch, Reshape(indices(patch, update, axis), along(axis)));
    if let Some(first) = node.input(2) {
        positions = op!(patch, Add(positions, op!(patch, Reshape(first, along(0)))));
    }
    if node.string("mode") == Some("circular") {
        positions = op!(patch, Mod(positions, patch.size(cache, axis)));
    }
    let y = op!(patch, ScatterElements(cache, op!(patch, Expand(positions, op!(patch, Shape(update)))), update; axis = axis));
    patch.finish(y)
}
