//! Gathers whose indices count up from 0, and so take their data in order. Exporters index masks so.

use graphlathe_ir::{Dim, NodeId, Op, Operand, ValueId, attrs, op};
use graphlathe_rewrite::matchers::positions::{count_up, steps};
use graphlathe_rewrite::matchers::reshapes::{reshape_to, reshaped_from};
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use super::sizes::size_from_inputs;
use crate::versions::is_native;

pub const RULES: &[Rule] = &[
    Rule { name: "gather-in-order", roots: &[Op::Gather], rewrite: gather },
    Rule { name: "gather-in-order", roots: &[Op::GatherND], rewrite: gather_nd },
];

/// A Gather with the indices 0, 1, 2 and so on, in any shape.
fn gather(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [data, indices] = patch.operands(node)?;
    matches(patch.producer(indices).is_some() && count_up(patch, indices) == Some(true))?;
    let axis = patch.axis(data, patch[node].int("axis").or_no_match()?)? as usize;
    let shape = patch.shape(data)?;
    let count = Dim::product(&patch.shape(indices)?);
    let takes_all = count.same_as(shape.get(axis).or_no_match()?);
    if takes_all {
        return replace_by_prefix(patch, node, data, &[]);
    }
    // The first rows of a mask that was flattened to be indexed.
    let rows = reshaped_from(patch, data).or_no_match()?;
    let is_flat = axis == 0 && shape[1..].iter().all(|size| size.is(1));
    let row_length = Dim::product(patch.shape(rows)?.get(1..).or_no_match()?);
    matches(is_flat && row_length.bounds().1 > 1)?;
    let row_count = count.exact_div(&row_length).or_no_match()?;
    replace_by_prefix(patch, node, rows, &[row_count])
}

/// A GatherND whose indices are the coordinates of a grid, joined from one column for each axis of
/// the data.
fn gather_nd(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [data, indices] = patch.operands(node)?;
    let concat = &patch[patch.made_by(indices, Op::Concat).or_no_match()?];
    let shape = patch.shape(indices)?;
    matches(!patch[node].flag("batch_dims") && concat.inputs().len() <= patch.shape(data)?.len())?;
    matches(patch.axis(indices, concat.int("axis").or_no_match()?)? == shape.len() as i64 - 1)?;
    let grid = [&shape[..shape.len() - 1], &[Dim::ONE]].concat();
    let long_axes = (0..grid.len()).filter(|&axis| !grid[axis].is(1));

    // Each column is all zeros, or counts along the next long axis of the grid.
    let mut uncounted = long_axes.clone();
    let mut ends = Vec::new();
    for column in concat.operands() {
        matches(patch.shape(column)? == grid)?;
        let steps = steps(patch, column).or_no_match()?;
        match long_axes.clone().filter(|&axis| !steps[axis].is(0)).at_most_one() {
            Ok(None) => ends.push(Dim::ONE),
            Ok(Some(axis)) => {
                matches(steps[axis].is(1) && uncounted.next() == Some(axis))?;
                ends.push(grid[axis].clone());
            }
            Err(_) => return Err(Declined::NoMatch),
        }
    }
    matches(uncounted.next().is_none())?;
    replace_by_prefix(patch, node, data, &ends)
}

/// Replaces a node by `data`, cut off at `ends` along its leading axes, in the shape of the result.
fn replace_by_prefix(patch: &mut Patch<'_>, node: NodeId, data: ValueId, ends: &[Dim]) -> Rewrite {
    let data_shape = patch.shape(data)?;
    let shape = patch.shape(patch.result(node)?)?;
    let cut_axes =
        (0..ends.len()).filter(|&axis| !ends[axis].same_as(&data_shape[axis])).collect_vec();
    if cut_axes.is_empty() {
        // A constant shape is easier to find from the data as it was before it was flattened.
        let data = reshaped_from(patch, data).unwrap_or(data);
        let reshaped = reshape_to(patch, data, &shape)?;
        return patch.finish(reshaped);
    }
    let limits = vector_of(patch, cut_axes.iter().map(|&axis| &ends[axis]))?;
    let axes = cut_axes.iter().map(|&axis| axis as i64).collect_vec();
    let prefix = op!(patch, Slice(data, vec![0; axes.len()], limits, axes));
    // With its sizes given outright, the Reshape fails on too short data as the original does.
    let sizes = vector_of(patch, shape.iter())?;
    let may_be_zero = shape.iter().any(|size| size.bounds().0 < 1);
    let reshaped = op!(patch, Reshape(prefix, sizes; allowzero = i64::from(may_be_zero)));
    matches(is_native(patch, patch.producer(reshaped).or_no_match()?, patch.legality))?;
    patch.finish(reshaped)
}

/// Computes `sizes` from the shapes of the model's inputs.
fn vector_of<'a>(patch: &mut Patch<'_>, sizes: impl Iterator<Item = &'a Dim>) -> Rewrite<ValueId> {
    let mut parts = Vec::new();
    for size in sizes {
        parts.push(Operand::from(size_from_inputs(patch, size).or_no_match()?));
    }
    Ok(patch.emit(Op::Concat, parts, attrs![axis = 0]))
}
