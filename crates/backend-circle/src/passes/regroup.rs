//! Reshapes and slices with fixed shapes, and transposes on either side of a reshape.

use std::ops::Range;

use graphlathe_ir::{Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::matchers::reshapes::regrouped_from;
use graphlathe_rewrite::matchers::slices::cuts;
use graphlathe_rewrite::matchers::transposes::{compose, permutation, transposed};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use super::emit::{Run, affordable, count, inverse, reshape, sizes, take, transpose};

pub const RULES: &[Rule] =
    &[Rule { name: "transposes-around-reshape", roots: &[Op::Transpose], rewrite: around_reshape }];
pub const SHUFFLE: Rule =
    Rule { name: "shuffle-as-gather", roots: &[Op::Reshape], rewrite: shuffle };

/// The operand of a Slice, and what it takes of each axis.
pub fn runs(graph: &Graph, node: NodeId) -> Rewrite<(ValueId, Vec<Run>)> {
    let (x, cuts) = cuts(graph, node).or_decline("its bounds are not constant")?;
    let (from, to) = (sizes(graph, x)?, sizes(graph, graph.result(node)?)?);
    let mut runs = to.iter().map(|&length| Run::of(0, length)).collect_vec();
    for cut in cuts {
        let (size, run) = from.iter().zip(&mut runs).nth(cut.axis as usize).or_no_match()?;
        run.start = if cut.start < 0 { cut.start + size } else { cut.start }.clamp(0, size - 1);
        run.step = if run.length == 1 { 1 } else { cut.step };
    }
    Ok((x, runs))
}

/// The shortest runs of axes, on either side of a reshape, that hold the same elements. Axes of
/// size 1 go with a neighbour.
fn groups(from: &[i64], to: &[i64]) -> Vec<[Range<usize>; 2]> {
    let meeting = |end: usize| {
        let before = count(&from[..end]);
        let is_cut = before > 1 && from[end] > 1;
        let other = (0..to.len()).rfind(|&other| count(&to[..other]) == before);
        other.filter(|_| is_cut).map(|other| (end, other))
    };
    let inner = (1..from.len()).filter_map(meeting);
    let cuts = std::iter::once((0, 0)).chain(inner).chain([(from.len(), to.len())]);
    cuts.tuple_windows().map(|((a, b), (c, d))| [a..c, b..d]).collect()
}

/// A transpose by `order` from `source`, then a reshape to `to`, the other way round: the shape to
/// reshape to first, and the order that follows. `None` if the reshape merges axes that lie apart.
fn commuted(source: &[i64], order: &[i64], to: &[i64]) -> Option<(Vec<i64>, Vec<i64>)> {
    // Where each axis lies in the source among those that are longer than 1.
    let place = |axis: i64| source[..axis as usize].iter().filter(|&&size| size > 1).count();
    let first_place = |axes: &[i64]| {
        let long = axes.iter().filter(|&&axis| source[axis as usize] > 1);
        let places = long.map(|&axis| place(axis)).collect_vec();
        let adjacent = places.iter().tuple_windows().all(|(a, b)| a + 1 == *b);
        places.first().copied().filter(|_| adjacent)
    };
    let groups = groups(&compose(source, order), to).into_iter();
    let placed = groups.map(|[own, new]| Some((first_place(&order[own])?, new)));
    let placed: Vec<_> = placed.collect::<Option<_>>()?;
    let axes = placed.into_iter().sorted_by_key(|(place, _)| *place).flat_map(|(_, new)| new);
    let axes = axes.map(|axis| axis as i64).collect_vec();
    Some((compose(to, &axes), inverse(&axes)))
}

/// Whether a transpose by `first` from the shape `source`, a reshape to `to` and a transpose by
/// `second` together leave every element where it was.
pub fn cancel(source: &[i64], first: &[i64], to: &[i64], second: &[i64]) -> bool {
    let keeps_order = |(shape, order): (Vec<i64>, Vec<i64>)| {
        compose(&order, second).into_iter().filter(|&axis| shape[axis as usize] > 1).is_sorted()
    };
    commuted(source, first, to).is_some_and(keeps_order)
}

/// Moves one of the two past the reshape, where they merge.
pub fn around_reshape(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([reshaped], second) = (patch.operands(node)?, permutation(patch, node).or_no_match()?);
    matches(patch.made_by(reshaped, Op::Transpose).is_none())?;
    let middle = regrouped_from(patch, reshaped).or_no_match()?;
    let (x, first) = transposed(patch, middle).or_no_match()?;
    patch.absorb(patch.producer(reshaped).or_no_match()?);
    let (from, to) = (sizes(patch, x)?, sizes(patch, patch.result(node)?)?);
    let y = if let Some((shape, order)) = commuted(&from, &first, &sizes(patch, reshaped)?) {
        let regrouped = reshape(patch, x, &shape);
        transpose(patch, regrouped, &compose(&order, &second))
    } else {
        // Read backwards, the second transpose comes first.
        let backwards = commuted(&to, &inverse(&second), &sizes(patch, middle)?);
        let (_, order) = backwards.or_no_match()?;
        let moved = transpose(patch, x, &compose(&first, &inverse(&order)));
        reshape(patch, moved, &to)
    };
    patch.finish(y)
}

/// A channel shuffle splits one axis, swaps its parts and joins them. A Gather does that in any layout.
fn shuffle(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [swapped] = patch.operands(node)?;
    let (split, order) = transposed(patch, swapped).or_no_match()?;
    let x = regrouped_from(patch, split).or_no_match()?;
    let (shape, parts) = (sizes(patch, x)?, sizes(patch, split)?);
    matches(shape == sizes(patch, patch.result(node)?)? && parts.len() == shape.len() + 1)?;
    let moved = order.iter().enumerate().positions(|(axis, &from)| axis as i64 != from);
    let (axis, next) = moved.collect_tuple().or_no_match()?;
    let (rows, columns) = (parts[axis], parts[next]);
    matches(next == axis + 1 && shape[..axis] == parts[..axis] && shape[axis] == rows * columns)?;
    affordable(shape[axis])?;
    let sources = (0..shape[axis]).map(|at| at % rows * columns + at / rows).collect_vec();
    let y = take(patch, x, axis, &sources);
    patch.finish(y)
}
