//! Operators that mask, crop, rearrange or generate tensors.

use std::f64::consts::TAU;

use graphlathe_ir::{DType, Dim, NodeId, Op, Tensor, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite};

use super::{as_scalar, indices, product, reshape};

pub fn trilu(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let (rows, columns) =
        (op!(patch, Unsqueeze(indices(patch, x, -2), [1])), indices(patch, x, -1));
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
    let axes = patch[node]
        .ints("axes")
        .map_or_else(|| Ok((0..patch.rank(x)?).collect()), |axes| Ok(axes.to_vec()))?;
    let growth = op!(
        patch,
        Sub(patch.cast(shape, DType::I64), op!(patch, Gather(op!(patch, Shape(x)), axes.clone())))
    );
    // Division truncates, so the odd element is at the end whether it is added or cut.
    let before = op!(patch, Div(growth, 2));
    let pads = op!(patch, Concat(before, op!(patch, Sub(growth, before)); axis = 0));
    let y = op!(patch, Pad(x, pads, None, axes));
    patch.finish(y)
}

pub fn window(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([length], node) = (patch.operands(id)?, patch[id].clone());
    let coefficients = match node.kind() {
        Op::BlackmanWindow => vec![0.42, -0.5, 0.08],
        Op::HannWindow => vec![0.5, -0.5],
        _ => node
            .float("alpha")
            .zip(node.float("beta"))
            .map(|(a, b)| vec![a.into(), (-b).into()])
            .or_no_match()?,
    };
    let length = patch.cast(length, DType::F32);
    let length = as_scalar(patch, length);
    let period = if node.flag("periodic") { length } else { op!(patch, Sub(length, 1.0)) };
    let angle = op!(patch, Div(op!(patch, Mul(op!(patch, Range(0.0, length, 1.0)), TAU)), period));
    let mut y = patch.number(Some(DType::F32), coefficients[0]);
    for (multiple, &coefficient) in coefficients.iter().enumerate().skip(1) {
        y = op!(
            patch,
            Add(
                y,
                op!(
                    patch,
                    Mul(op!(patch, Cos(op!(patch, Mul(angle, multiple as f64)))), coefficient)
                )
            )
        );
    }
    let y = patch.cast(y, node.dtype("output_datatype").or_no_match()?);
    patch.finish(y)
}

pub fn space_to_depth(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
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
    let ([theta, sizes], corners) = (patch.operands(id)?, patch[id].flag("align_corners"));
    let count =
        patch.shape(theta)?.get(1).and_then(Dim::fixed).filter(|count| (2..=3).contains(count));
    let (count, dtype) =
        (count.or_decline("it is not known whether it is flat or spatial")?, patch.dtype(theta)?);
    let column = |patch: &mut Patch<'_>, index: i64| {
        op!(
            patch,
            Unsqueeze(op!(patch, Gather(theta, index; axis = 2)), (1..=count).collect::<Vec<_>>())
        )
    };
    let mut grid = column(patch, count);
    for index in 0..count {
        let length = op!(patch, Cast(op!(patch, Gather(sizes, -1 - index)); to = DType::F32));
        let doubled = op!(patch, Mul(op!(patch, Range(0.0, length, 1.0)), 2.0));
        let last = op!(patch, Sub(length, 1.0));
        let span = if corners { op!(patch, Max(last, 1.0)) } else { length };
        let steps =
            op!(patch, Div(op!(patch, Sub(doubled, if corners { span } else { last })), span));
        let steps =
            op!(patch, Unsqueeze(patch.cast(steps, dtype), (1..=index + 1).collect::<Vec<_>>()));
        grid = op!(patch, Add(grid, op!(patch, Mul(column(patch, index), steps))));
    }
    patch.finish(grid)
}
