//! Options about shapes and axes that older versions of an operator lack.

use graphlathe_ir::{DType, Node, NodeId, Op, Operand, Tensor, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure, matches};
use itertools::Itertools;

use super::sizes::scalar_size;

/// A Shape that gives only some axes.
pub fn shape_range(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let start = patch[node].int("start").unwrap_or(0);
    let end = patch[node].int("end");
    matches(start != 0 || end.is_some())?;
    let part = op!(patch, Slice(op!(patch, Shape(x)), [start], [end.unwrap_or(i64::MAX)]));
    patch.finish(part)
}

/// A Reshape with `allowzero`, in which a size of 0 means 0. Without that option a 0 copies the
/// size of the input, so the input is first given a 0 on each such axis.
pub fn reshape_with_zeros(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, shape] = patch.operands(node)?;
    matches(patch[node].flag("allowzero"))?;
    let zero_or_one = op!(patch, Abs(op!(patch, Sign(shape))));
    // The flattened input lies along the last axis, where it broadcasts with a 1, or is empty.
    let emptied = op!(patch, Expand(op!(patch, Reshape(x, [-1])), zero_or_one));
    let reshaped = op!(patch, Reshape(emptied, shape));
    patch.finish(reshaped)
}

/// A Pad that lists its axes, or that wraps around.
pub fn pad(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, pads] = patch.operands(id)?;
    let node = patch[id].clone();
    let rank = patch.rank(x)?;
    let padded = if let Some(axes) = node.input(3) {
        let pads = all_pads(patch, pads, axes, rank)?;
        let inputs = vec![x.into(), pads.into(), node.input(2).into()];
        patch.emit(Op::Pad, inputs, node.attributes().to_vec())
    } else {
        matches(node.string("mode") == Some("wrap"))?;
        wrap(patch, x, pads, rank)
    };
    patch.finish(padded)
}

/// `pads`, which are for `axes`, with zeros for all other axes.
fn all_pads(patch: &mut Patch<'_>, pads: ValueId, axes: ValueId, rank: i64) -> Rewrite<ValueId> {
    let mut all = vec![0; 2 * rank as usize];
    if let Some(axes) = patch.ints(axes)
        && let Some(pads) = patch.ints(pads)
    {
        let starts = axes.iter().map(|axis| axis.rem_euclid(rank.max(1)));
        let ends = starts.clone().map(|start| start + rank);
        for (position, pad) in starts.chain(ends).zip(pads) {
            *all.get_mut(position as usize).or_no_match()? = pad;
        }
        return Ok(patch.add_constant(Tensor::vector(&all)));
    }
    let starts = op!(patch, Mod(patch.cast(axes, DType::I64), rank));
    let ends = op!(patch, Add(starts, rank));
    let positions = op!(patch, Concat(starts, ends; axis = 0));
    Ok(op!(patch, ScatterElements(all, positions, pads)))
}

/// One Gather for each padded axis, whose indices go round.
fn wrap(patch: &mut Patch<'_>, mut x: ValueId, mut pads: ValueId, rank: i64) -> ValueId {
    let constant_pads = patch.ints(pads);
    // Negative pads crop first, and what is left is wrapped.
    let may_crop = constant_pads.as_ref().is_none_or(|pads| pads.iter().any(|&pad| pad < 0));
    if may_crop {
        x = op!(patch, Pad(x, op!(patch, Min(pads, 0))));
        pads = op!(patch, Max(pads, 0));
    }
    let is_zero = |position: i64| {
        constant_pads.as_ref().is_some_and(|pads| pads.get(position as usize) == Some(&0))
    };
    let mut y = x;
    for axis in 0..rank {
        if is_zero(axis) && is_zero(axis + rank) {
            continue;
        }
        let size = scalar_size(patch, x, axis);
        let start = op!(patch, Neg(op!(patch, Gather(pads, axis))));
        let end = op!(patch, Add(op!(patch, Gather(pads, axis + rank)), size));
        let indices = op!(patch, Mod(op!(patch, Range(start, end, 1)), size));
        y = op!(patch, Gather(y, indices; axis = axis));
    }
    y
}

/// A Resize whose region, scales or sizes are given for some axes only.
pub fn resize_axes(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    let listed = node.ints("axes").or_no_match()?;
    let stretches = node.string("keep_aspect_ratio_policy") == Some("stretch");
    ensure(stretches, "it keeps the aspect ratio")?;
    let rank = patch.rank(x)?;
    let axes: Vec<i64> = listed.iter().map(|&axis| patch.axis(x, axis)).try_collect()?;

    // Each argument is written over the values that leave all axes as they are.
    let mut inputs = vec![x.into(), Operand::Absent, Operand::Absent, Operand::Absent];
    if let Some(region) = nonempty_input(patch, &node, 1) {
        let whole = [vec![0.0; rank as usize], vec![1.0; rank as usize]].concat();
        let positions = axes.iter().copied().chain(axes.iter().map(|axis| axis + rank)).collect();
        inputs[1] = overwrite(patch, whole, positions, region)?.into();
    }
    if let Some(scales) = nonempty_input(patch, &node, 2) {
        inputs[2] = overwrite(patch, vec![1.0; rank as usize], axes.clone(), scales)?.into();
    }
    if let Some(sizes) = nonempty_input(patch, &node, 3) {
        inputs[3] = op!(patch, ScatterElements(op!(patch, Shape(x)), axes, sizes)).into();
    }
    let mut attributes = node.attributes().to_vec();
    attributes.retain(|attribute| attribute.name != "axes");
    let resized = patch.emit(Op::Resize, inputs, attributes);
    patch.finish(resized)
}

/// To Resize, an empty input means the same as none.
fn nonempty_input(patch: &Patch<'_>, node: &Node, index: usize) -> Option<ValueId> {
    let input = node.input(index)?;
    if patch[input].ty.fixed_shape() == Some(vec![0]) { None } else { Some(input) }
}

/// `old` in the type of `new`, whose elements replace those at the positions `at`.
fn overwrite(patch: &mut Patch<'_>, old: Vec<f64>, at: Vec<i64>, new: ValueId) -> Rewrite<ValueId> {
    let old = Tensor::from_f64s(patch.dtype(new)?, &[old.len()], old).or_no_match()?;
    Ok(op!(patch, ScatterElements(old, at, new)))
}

/// Softmax or a sibling over another axis than the last, which is swapped with the last and back.
pub fn softmax_inner_axis(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let axis = patch.axis(x, patch[node].int("axis").or_no_match()?)?;
    let last = patch.rank(x)? - 1;
    matches((0..last).contains(&axis))?;
    let mut order = (0..=last).collect_vec();
    order.swap(axis as usize, last as usize);
    let swapped = op!(patch, Transpose(x; perm = order.clone()));
    let normalised = patch.emit(patch[node].kind(), vec![swapped.into()], Vec::new());
    let y = op!(patch, Transpose(normalised; perm = order));
    patch.finish(y)
}
