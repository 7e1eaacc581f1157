//! Operators that mask, crop, rearrange or generate tensors.

use std::f64::consts::TAU;

use graphlathe_ir::{DType, Dim, NodeId, Op, Tensor, ValueId, op};
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite};

use super::sizes::{as_scalar, indices, product, reshape};

pub fn trilu(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    let rows = op!(patch, Unsqueeze(indices(patch, x, -2), [1]));
    let columns = indices(patch, x, -1);
    // The shift may be the largest integer, so nothing is added to it.
    let offsets = op!(patch, Sub(columns, rows));
    let shift = match node.input(1) {
        Some(shift) => as_scalar(patch, shift),
        None => patch.number(Some(DType::I64), 0.0),
    };
    let outside = if node.flag("upper") {
        op!(patch, Less(offsets, shift))
    } else {
        op!(patch, Greater(offsets, shift))
    };
    // Runtimes have no Where for truth values.
    let y = match patch.dtype(x)? {
        DType::Bool => op!(patch, And(op!(patch, Not(outside)), x)),
        _ => op!(patch, Where(outside, 0.0, x)),
    };
    patch.finish(y)
}

/// One Pad, since negative pads crop.
pub fn center_crop_pad(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, shape] = patch.operands(node)?;
    let axes = match patch[node].ints("axes") {
        Some(axes) => axes.to_vec(),
        None => (0..patch.rank(x)?).collect(),
    };
    let wanted = patch.cast(shape, DType::I64);
    let present = op!(patch, Gather(op!(patch, Shape(x)), axes.clone()));
    let growth = op!(patch, Sub(wanted, present));
    // Division truncates, so the odd element is at the end whether it is added or cut.
    let before = op!(patch, Div(growth, 2));
    let pads = op!(patch, Concat(before, op!(patch, Sub(growth, before)); axis = 0));
    let y = op!(patch, Pad(x, pads, None, axes));
    patch.finish(y)
}

/// The Blackman, Hamming and Hann windows, each a sum of cosines.
pub fn window(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [length] = patch.operands(id)?;
    let node = patch[id].clone();
    let coefficients = match node.kind() {
        Op::BlackmanWindow => vec![0.42, -0.5, 0.08],
        Op::HannWindow => vec![0.5, -0.5],
        _ => {
            let alpha = node.float("alpha").or_no_match()?;
            let beta = node.float("beta").or_no_match()?;
            vec![f64::from(alpha), f64::from(-beta)]
        }
    };
    let length = patch.cast(length, DType::F32);
    let length = as_scalar(patch, length);
    let period = if node.flag("periodic") { length } else { op!(patch, Sub(length, 1.0)) };
    let steps = op!(patch, Range(0.0, length, 1.0));
    let angle = op!(patch, Div(op!(patch, Mul(steps, TAU)), period));
    let mut y = patch.number(Some(DType::F32), coefficients[0]);
    for (multiple, &coefficient) in coefficients.iter().enumerate().skip(1) {
        let cosine = op!(patch, Cos(op!(patch, Mul(angle, multiple as f64))));
        y = op!(patch, Add(y, op!(patch, Mul(cosine, coefficient))));
    }
    let y = patch.cast(y, node.dtype("output_datatype").or_no_match()?);
    patch.finish(y)
}

pub fn space_to_depth(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    let block = node.int("blocksize").or_no_match()?;
    let [rows, columns] = [2, 3].map(|axis| op!(patch, Div(patch.size(x, axis), [block])));
    let [batch, channels] = [0, 1].map(|axis| patch.size(x, axis));
    let side = patch.add_constant(Tensor::vector(&[block]));
    let blocks = reshape(patch, x, &[batch, channels, rows, side, columns, side]);
    let order = if node.string("mode") == Some("CRD") {
        vec![0, 1, 3, 5, 2, 4]
    } else {
        vec![0, 3, 5, 1, 2, 4]
    };
    let depth = product(patch, vec![channels, side, side]);
    let moved = op!(patch, Transpose(blocks; perm = order));
    let y = reshape(patch, moved, &[batch, depth, rows, columns]);
    patch.finish(y)
}

/// Each output point is theta's last column plus its other columns times the point's coordinates.
pub fn affine_grid(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [theta, sizes] = patch.operands(id)?;
    let aligns_corners = patch[id].flag("align_corners");
    let Some(&Dim::Fixed(spatial_rank @ 2..=3)) = patch.shape(theta)?.get(1) else {
        return Err(Declined::Because("it is not known whether it is flat or spatial".into()));
    };
    let dtype = patch.dtype(theta)?;
    let axes_up_to = |last: i64| (1..=last).collect::<Vec<_>>();
    let column = |patch: &mut Patch<'_>, index: i64| {
        let column = op!(patch, Gather(theta, index; axis = 2));
        op!(patch, Unsqueeze(column, axes_up_to(spatial_rank)))
    };
    let mut grid = column(patch, spatial_rank);
    // The first column is for the last axis.
    for index in 0..spatial_rank {
        let length = op!(patch, Cast(op!(patch, Gather(sizes, -1 - index)); to = DType::F32));
        let points = grid_coordinates(patch, length, aligns_corners);
        let points = op!(patch, Unsqueeze(patch.cast(points, dtype), axes_up_to(index + 1)));
        grid = op!(patch, Add(grid, op!(patch, Mul(column(patch, index), points))));
    }
    patch.finish(grid)
}

/// The centres of `length` pixels. -1 and 1 are the centres of the outer ones if corners are
/// aligned, and else their outer edges.
fn grid_coordinates(patch: &mut Patch<'_>, length: ValueId, aligns_corners: bool) -> ValueId {
    let doubled = op!(patch, Mul(op!(patch, Range(0.0, length, 1.0)), 2.0));
    let last = op!(patch, Sub(length, 1.0));
    if aligns_corners {
        let span = op!(patch, Max(last, 1.0));
        op!(patch, Div(op!(patch, Sub(doubled, span)), span))
    } else {
        op!(patch, Div(op!(patch, Sub(doubled, last)), length))
    }
}
