//! Integer tensors that count their own positions, as exporters build them to index a mask.

use graphlathe_ir::{Dim, NodeId, Op, Operand, ValueId, attrs, op};
use graphlathe_rewrite::matchers::positions::{count_up, steps};
use graphlathe_rewrite::matchers::reshapes::{regrouped_from, reshape_to};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};

use super::sizes::size_from_inputs;

pub const RULES: &[Rule] = &[
    Rule { name: "gather-in-order", roots: &[Op::Gather], rewrite: gather },
    Rule { name: "gather-in-order", roots: &[Op::GatherND], rewrite: gather_nd },
];

/// Replaces a node by the first `ends` elements along the leading axes of `data`, in its own shape.
fn as_prefix(patch: &mut Patch<'_>, node: NodeId, data: ValueId, ends: &[Dim]) -> Rewrite {
    let (whole, shape) = (patch.shape(data)?, patch.shape(patch.result(node)?)?);
    let is_cut = |&axis: &usize| !ends[axis].same_as(&whole[axis]);
    let cut: Vec<usize> = (0..ends.len()).filter(is_cut).collect();
    if cut.is_empty() {
        // Sizes are easier to spell from the shape that the data had before it was flattened.
        let data = regrouped_from(patch, data).unwrap_or(data);
        let same = reshape_to(patch, data, &shape)?;
        return patch.finish(same);
    }
    let limits = vector_of(patch, cut.iter().map(|&axis| &ends[axis]))?;
    let axes: Vec<i64> = cut.iter().map(|&axis| axis as i64).collect();
    let prefix = op!(patch, Slice(data, vec![0; axes.len()], limits, axes));
    // With its sizes given outright, the Reshape fails on too short data as the original does.
    let sizes = vector_of(patch, shape.iter())?;
    let may_be_zero = shape.iter().any(|size| size.bounds().0 < 1);
    let same = op!(patch, Reshape(prefix, sizes; allowzero = i64::from(may_be_zero)));
    matches(crate::versions::is_native(
        patch,
        patch.producer(same).or_no_match()?,
        patch.legality,
    ))?;
    patch.finish(same)
}

fn vector_of<'a>(patch: &mut Patch<'_>, sizes: impl Iterator<Item = &'a Dim>) -> Rewrite<ValueId> {
    let parts: Option<Vec<_>> =
        sizes.map(|size| size_from_inputs(patch, size).map(Operand::from)).collect();
    Ok(patch.emit(Op::Concat, parts.or_no_match()?, attrs![axis = 0]))
}

fn gather(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [data, indices] = patch.operands(node)?;
    matches(patch.producer(indices).is_some() && count_up(patch, indices) == Some(true))?;
    let axis = patch.axis(data, patch[node].int("axis").or_no_match()?)? as usize;
    let (shape, count) = (patch.shape(data)?, Dim::product(&patch.shape(indices)?));
    if count.same_as(shape.get(axis).or_no_match()?) {
        return as_prefix(patch, node, data, &[]);
    }
    // The first rows of a mask that was flattened to be indexed.
    let rows = regrouped_from(patch, data).or_no_match()?;
    let row_length = Dim::product(patch.shape(rows)?.get(1..).or_no_match()?);
    matches(axis == 0 && shape[1..].iter().all(|size| size.is(1)) && row_length.bounds().1 > 1)?;
    as_prefix(patch, node, rows, &[count.exact_div(&row_length).or_no_match()?])
}

fn gather_nd(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [data, indices] = patch.operands(node)?;
    let concat = &patch[patch.made_by(indices, Op::Concat).or_no_match()?];
    let shape = patch.shape(indices)?;
    matches(!patch[node].flag("batch_dims") && concat.inputs().len() <= patch.shape(data)?.len())?;
    matches(patch.axis(indices, concat.int("axis").or_no_match()?)? == shape.len() as i64 - 1)?;
    let grid = [&shape[..shape.len() - 1], &[Dim::ONE]].concat();
    // Each column counts along the next axis of the grid, or is all zeros.
    let mut axes = (0..grid.len()).filter(|&axis| !grid[axis].is(1));
    let mut ends = Vec::new();
    for column in concat.operands() {
        matches(patch.shape(column)? == grid)?;
        let steps = steps(patch, column).or_no_match()?;
        let mut moving = (0..grid.len()).filter(|&axis| !grid[axis].is(1) && !steps[axis].is(0));
        ends.push(match (moving.next(), moving.next()) {
            (None, _) => Dim::ONE,
            (Some(axis), None) if steps[axis].is(1) && axes.next() == Some(axis) => {
                grid[axis].clone()
            }
            _ => return matches(false),
        });
    }
    matches(axes.next().is_none())?;
    as_prefix(patch, node, data, &ends)
}
