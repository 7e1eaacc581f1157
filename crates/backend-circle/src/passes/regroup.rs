//! Transposes on either side of a reshape, and reshapes on either side of a transpose.

use std::ops::Range;

use graphlathe_ir::{NodeId, Op};
use graphlathe_rewrite::matchers::reshapes::reshaped_from;
use graphlathe_rewrite::matchers::transposes::{compose, permutation, transposed};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use super::axes::{element_count, inverse};
use super::emit::{check_table_size, reshape, take, transpose};
use super::matchers::{result_sizes, sizes};

pub const RULES: &[Rule] =
    &[Rule { name: "transposes-around-reshape", roots: &[Op::Transpose], rewrite: around_reshape }];
pub const SHUFFLE: Rule =
    Rule { name: "shuffle-as-gather", roots: &[Op::Reshape], rewrite: shuffle };

/// Axes on either side of a reshape that hold the same elements.
struct Group {
    from: Range<usize>,
    to: Range<usize>,
}

/// The shortest such groups. Axes of size 1 go with a neighbour.
fn groups(from: &[i64], to: &[i64]) -> Vec<Group> {
    let mut groups = Vec::new();
    let mut from_start = 0;
    let mut to_start = 0;
    for from_end in 1..from.len() {
        let elements_before = element_count(&from[..from_end]);
        if elements_before > 1
            && from[from_end] > 1
            && let Some(to_end) =
                (0..to.len()).rfind(|&end| element_count(&to[..end]) == elements_before)
        {
            groups.push(Group { from: from_start..from_end, to: to_start..to_end });
            from_start = from_end;
            to_start = to_end;
        }
    }
    groups.push(Group { from: from_start..from.len(), to: to_start..to.len() });
    groups
}

/// A reshape to `shape`, then a transpose by `order`.
struct ReshapeFirst {
    shape: Vec<i64>,
    order: Vec<i64>,
}

/// What equals a transpose by `order` from the shape `source`, then a reshape to `to`. `None` if the
/// reshape merges axes that lie apart in the source.
fn reshape_first(source: &[i64], order: &[i64], to: &[i64]) -> Option<ReshapeFirst> {
    // Where an axis lies in the source among those that are longer than 1.
    let place = |axis: i64| source[..axis as usize].iter().filter(|&&size| size > 1).count();
    let mut placed = Vec::new();
    for group in groups(&compose(source, order), to) {
        let long_axes = order[group.from].iter().filter(|&&axis| source[axis as usize] > 1);
        let places = long_axes.map(|&axis| place(axis)).collect_vec();
        let are_adjacent = places.iter().tuple_windows().all(|(a, b)| a + 1 == *b);
        if !are_adjacent {
            return None;
        }
        placed.push((*places.first()?, group.to));
    }
    placed.sort_by_key(|(place, _)| *place);
    let axes = placed.into_iter().flat_map(|(_, axes)| axes).map(|axis| axis as i64).collect_vec();
    Some(ReshapeFirst { shape: compose(to, &axes), order: inverse(&axes) })
}

/// Whether a transpose by `first` from the shape `source`, a reshape to `to` and a transpose by
/// `second` together leave every element where it was.
pub fn transposes_cancel(source: &[i64], first: &[i64], to: &[i64], second: &[i64]) -> bool {
    let Some(ReshapeFirst { shape, order }) = reshape_first(source, first, to) else {
        return false;
    };
    compose(&order, second).into_iter().filter(|&axis| shape[axis as usize] > 1).is_sorted()
}

/// Moves one of two transposes past the reshape between them, and merges the two.
pub fn around_reshape(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [reshaped] = patch.operands(node)?;
    let second = permutation(patch, node).or_no_match()?;
    matches(patch.made_by(reshaped, Op::Transpose).is_none())?;
    let middle = reshaped_from(patch, reshaped).or_no_match()?;
    let (x, first) = transposed(patch, middle).or_no_match()?;
    patch.absorb(patch.producer(reshaped).or_no_match()?);
    let from = sizes(patch, x)?;
    let to = result_sizes(patch, node)?;
    let y = if let Some(ReshapeFirst { shape, order }) =
        reshape_first(&from, &first, &sizes(patch, reshaped)?)
    {
        let regrouped = reshape(patch, x, &shape);
        transpose(patch, regrouped, &compose(&order, &second))
    } else {
        // Read backwards, the second transpose comes first.
        let backwards =
            reshape_first(&to, &inverse(&second), &sizes(patch, middle)?).or_no_match()?;
        let moved = transpose(patch, x, &compose(&first, &inverse(&backwards.order)));
        reshape(patch, moved, &to)
    };
    patch.finish(y)
}

/// A channel shuffle splits one axis, swaps its parts and joins them. A Gather does that in any layout.
fn shuffle(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [swapped] = patch.operands(node)?;
    let (split, order) = transposed(patch, swapped).or_no_match()?;
    let x = reshaped_from(patch, split).or_no_match()?;
    let shape = sizes(patch, x)?;
    let parts = sizes(patch, split)?;
    matches(shape == result_sizes(patch, node)? && parts.len() == shape.len() + 1)?;
    let moved = order.iter().enumerate().positions(|(axis, &from)| axis as i64 != from);
    let (axis, next) = moved.collect_tuple().or_no_match()?;
    let rows = parts[axis];
    let columns = parts[next];
    let splits_that_axis = shape[..axis] == parts[..axis] && shape[axis] == rows * columns;
    matches(next == axis + 1 && splits_that_axis)?;
    check_table_size(shape[axis])?;
    let sources = (0..shape[axis]).map(|at| at % rows * columns + at / rows).collect_vec();
    let y = take(patch, x, axis, &sources);
    patch.finish(y)
}
