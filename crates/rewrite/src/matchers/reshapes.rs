//! Nodes that keep all elements in their order, and the cheapest way to add one.

use graphlathe_ir::{Dim, Graph, NodeId, Op, ValueId, op};
use itertools::Itertools;

use super::transposes::permutation;
use crate::decline::{OrDecline, Rewrite};
use crate::matching::Matching;
use crate::patch::Patch;

/// The operand of a node that keeps all elements in their order.
pub fn regrouped(graph: &Graph, node: NodeId) -> Option<ValueId> {
    let x = graph[node].input(0)?;
    let moves_only_ones = || {
        let shape = graph[x].ty.shape()?;
        Some(
            permutation(graph, node)?
                .into_iter()
                .filter(|&axis| !shape.get(axis as usize).is_some_and(|size| size.is(1)))
                .is_sorted(),
        )
    };
    match graph[node].kind() {
        Op::Flatten | Op::Reshape | Op::Squeeze | Op::Unsqueeze => Some(x),
        Op::Transpose => moves_only_ones()?.then_some(x),
        _ => None,
    }
}

/// What `value` was made from, by a node that keeps all elements in their order.
pub fn regrouped_from(graph: &Graph, value: ValueId) -> Option<ValueId> {
    regrouped(graph, graph.producer(value)?)
}

/// `x` with leading axes of size 1, up to `rank`.
pub fn with_rank(patch: &mut Patch<'_>, x: ValueId, rank: i64) -> Rewrite<ValueId> {
    let missing = (0..rank - patch.rank(x)?).collect_vec();
    Ok(if missing.is_empty() { x } else { op!(patch, Unsqueeze(x, missing)) })
}

/// A constant that makes Reshape turn `from` into `to` at every size, zero included. The two must
/// have as many elements. A -1 is only used where the other sizes cannot be zero.
pub fn constant_target(from: &[Dim], to: &[Dim]) -> Option<Vec<i64>> {
    let entry = |(axis, size): (usize, &Dim)| match size.fixed() {
        Some(size @ 1..) => size,
        _ if from.get(axis).is_some_and(|own| own.same_as(size)) => 0,
        _ => -1,
    };
    let target = to.iter().enumerate().map(entry).collect_vec();
    let copies = target.iter().zip(to).any(|(&entry, size)| entry == 0 && size.bounds().0 < 1);
    match target.iter().filter(|&&entry| entry == -1).count() {
        0 => Some(target),
        1 if !copies => Some(target),
        _ => None,
    }
}

/// `x` in the shape `to`, which has as many elements, without computing that shape at run time.
pub fn reshape_to(patch: &mut Patch<'_>, x: ValueId, to: &[Dim]) -> Rewrite<ValueId> {
    let from = patch[x].ty.shape().unwrap_or_default();
    if patch[x].ty.rank() == Some(to.len()) && from.iter().zip(to).all(|(a, b)| a.same_as(b)) {
        return Ok(x);
    }
    match (
        constant_target(from, to),
        patch[x].ty.shape().and_then(|from| inserted_ones(from, to)),
        inserted_ones(to, from),
    ) {
        (Some(target), ..) => Ok(op!(patch, Reshape(x, target))),
        (_, Some(axes), _) => Ok(op!(patch, Unsqueeze(x, axes))),
        (_, _, Some(axes)) => Ok(op!(patch, Squeeze(x, axes))),
        _ => None.or_decline("the shape is not known well enough to be constant"),
    }
}

/// The axes of size 1 that `long` has besides those of `short`.
fn inserted_ones(short: &[Dim], long: &[Dim]) -> Option<Vec<i64>> {
    let mut rest = short.iter().peekable();
    let axes =
        long.iter().positions(|size| rest.next_if(|own| own.same_as(size)).is_none()).collect_vec();
    (rest.peek().is_none() && !axes.is_empty() && axes.iter().all(|&axis| long[axis].is(1)))
        .then(|| axes.into_iter().map(|axis| axis as i64).collect())
}
