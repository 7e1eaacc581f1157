//! Nodes that keep all elements in their order, and the cheapest way to add one.

use graphlathe_ir::{Dim, Graph, NodeId, Op, ValueId, op};
use itertools::Itertools;

use super::transposes::permutation;
use crate::decline::{OrDecline, Rewrite};
use crate::matching::Matching;
use crate::patch::Patch;

/// The operand of a node that only changes its shape, and keeps all elements in their order.
pub fn reshaped_operand(graph: &Graph, node: NodeId) -> Option<ValueId> {
    let x = graph[node].input(0)?;
    match graph[node].kind() {
        Op::Flatten | Op::Reshape | Op::Squeeze | Op::Unsqueeze => Some(x),
        Op::Transpose if moves_only_unit_axes(graph, node, x) => Some(x),
        _ => None,
    }
}

/// Whether a Transpose of `x` keeps the order of all axes but those of size 1.
fn moves_only_unit_axes(graph: &Graph, transpose: NodeId, x: ValueId) -> bool {
    let Some(shape) = graph[x].ty.shape() else { return false };
    let Some(order) = permutation(graph, transpose) else { return false };
    let is_unit = |axis: i64| shape.get(axis as usize).is_some_and(|size| size.is(1));
    order.into_iter().filter(|&axis| !is_unit(axis)).is_sorted()
}

/// What `value` was made from, by a node that keeps all elements in their order.
pub fn reshaped_from(graph: &Graph, value: ValueId) -> Option<ValueId> {
    reshaped_operand(graph, graph.producer(value)?)
}

/// `x` with leading axes of size 1, up to `rank`.
pub fn with_rank(patch: &mut Patch<'_>, x: ValueId, rank: i64) -> Rewrite<ValueId> {
    let missing = (0..rank - patch.rank(x)?).collect_vec();
    Ok(if missing.is_empty() { x } else { op!(patch, Unsqueeze(x, missing)) })
}

/// A constant that makes Reshape turn `from` into `to` at every size, zero included. The two must
/// have as many elements. A -1 is only used where the other sizes cannot be zero.
pub fn constant_target(from: &[Dim], to: &[Dim]) -> Option<Vec<i64>> {
    // To Reshape, 0 means the operand's size at this axis, and -1 whatever size is left.
    let mut target = Vec::with_capacity(to.len());
    let mut inferred_axes = 0;
    let mut may_copy_zero = false;
    for (axis, size) in to.iter().enumerate() {
        if let Some(size @ 1..) = size.fixed() {
            target.push(size);
        } else if from.get(axis).is_some_and(|own| own.same_as(size)) {
            target.push(0);
            may_copy_zero |= size.bounds().0 < 1;
        } else {
            target.push(-1);
            inferred_axes += 1;
        }
    }
    let is_unambiguous = inferred_axes == 0 || (inferred_axes == 1 && !may_copy_zero);
    if is_unambiguous { Some(target) } else { None }
}

/// `x` in the shape `to`, which has as many elements, without computing that shape at run time.
pub fn reshape_to(patch: &mut Patch<'_>, x: ValueId, to: &[Dim]) -> Rewrite<ValueId> {
    let from = patch[x].ty.shape().unwrap_or_default();
    let has_the_rank = patch[x].ty.rank() == Some(to.len());
    if has_the_rank && from.iter().zip(to).all(|(a, b)| a.same_as(b)) {
        return Ok(x);
    }
    if let Some(target) = constant_target(from, to) {
        return Ok(op!(patch, Reshape(x, target)));
    }
    if patch[x].ty.rank().is_some()
        && let Some(axes) = extra_unit_axes(from, to)
    {
        return Ok(op!(patch, Unsqueeze(x, axes)));
    }
    let axes = extra_unit_axes(to, from)
        .or_decline("the shape is not known well enough to be constant")?;
    Ok(op!(patch, Squeeze(x, axes)))
}

/// The axes that `long` has besides those of `short`, if there are some and all have size 1.
fn extra_unit_axes(short: &[Dim], long: &[Dim]) -> Option<Vec<i64>> {
    let mut unmatched = short;
    let mut axes = Vec::new();
    for (axis, size) in long.iter().enumerate() {
        match unmatched {
            [next, rest @ ..] if next.same_as(size) => unmatched = rest,
            _ if size.is(1) => axes.push(axis as i64),
            _ => return None,
        }
    }
    if unmatched.is_empty() && !axes.is_empty() { Some(axes) } else { None }
}
