//! Operators that carry state from one call of a model to the next.

use graphlathe_ir::{NodeId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite};

use super::sizes::indices;

/// A depthwise Conv over the past state and the new steps, whose end is the next state.
pub fn causal_conv(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, weight] = patch.operands(id)?;
    let node = patch[id].clone();
    let weight_size = |axis: usize| {
        let size = patch[weight].ty.shape().and_then(|shape| shape.get(axis)?.fixed());
        size.or_decline("the shape of its weight is not fixed")
    };
    let channels = weight_size(0)?;
    let kernel = weight_size(2)?;
    let dilation = node.int("dilation").or_no_match()?;
    let history = (kernel - 1).saturating_mul(dilation);
    let padded = match node.input(3) {
        Some(past) => op!(patch, Concat(past, x; axis = 2)),
        None => op!(patch, Pad(x, [0, 0, history, 0, 0, 0])),
    };
    let bias = node.input(2);
    let mut y =
        op!(patch, Conv(padded, weight, bias; group = channels, dilations = vec![dilation]));
    if node.string("activation") != Some("none") {
        y = op!(patch, Swish(y));
    }
    let state = op!(patch, Slice(padded, patch.size(x, 2), [i64::MAX], [2]));
    patch.finish_all(&[Some(y), Some(state)])
}

/// Writes the update into the cache, from a position of its own for each item of the batch.
pub fn tensor_scatter(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [cache, update] = patch.operands(id)?;
    let node = patch[id].clone();
    let axis = patch.axis(cache, node.int("axis").or_no_match()?)?;
    let rank = patch.rank(cache)?;
    // The shape that lays a vector along one axis.
    let along =
        |only: i64| (0..rank).map(|other| if other == only { -1 } else { 1 }).collect::<Vec<i64>>();
    let mut positions = op!(patch, Reshape(indices(patch, update, axis), along(axis)));
    if let Some(first) = node.input(2) {
        positions = op!(patch, Add(positions, op!(patch, Reshape(first, along(0)))));
    }
    if node.string("mode") == Some("circular") {
        positions = op!(patch, Mod(positions, patch.size(cache, axis)));
    }
    let positions = op!(patch, Expand(positions, op!(patch, Shape(update))));
    let y = op!(patch, ScatterElements(cache, positions, update; axis = axis));
    patch.finish(y)
}
