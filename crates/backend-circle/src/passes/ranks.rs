//! Reshapes operands to no more axes than a kernel takes. Above that, onert is sometimes silently
//! wrong.

use std::ops::Range;

use graphlathe_ir::{Graph, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::matchers::transposes::permutation;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use super::axes::{Run, broadcast, element_count, pads_on, with_leading_ones};
use super::emit::{finish_with, pad, reshape, slice};
use super::kernels::{is_pointwise, kernel};
use super::matchers::{axis_of, pad_fill, result_sizes, sizes, slice_runs};

pub const RULE: Rule = Rule { name: "lower-rank", roots: &[], rewrite: lower_rank };

/// Whether a node has an operand or result of more axes than its kernel takes.
pub fn is_too_high(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    // A reshape reads no axes.
    if node.kind() == Op::Reshape {
        return false;
    }
    let Some(kernel) = kernel(node.kind()) else { return false };
    let mut ranks = node.operands().chain(node.results()).filter_map(|x| graph[x].ty.rank());
    ranks.any(|rank| rank > kernel.max_rank)
}

fn lower_rank(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    matches(is_too_high(patch, id))?;
    let [x] = patch.operands(id)?;
    let from = sizes(patch, x)?;
    let to = result_sizes(patch, id)?;
    let resized_axes = (0..to.len()).filter(|&axis| from[axis] != to[axis]);
    let y = match patch[id].kind() {
        Op::MatMul => with_merged_axes(patch, id, 2)?,
        Op::Transpose => transposition(patch, id)?,
        Op::Slice => {
            let runs = slice_runs(patch, id)?;
            let cut = (0..to.len()).filter(|&axis| runs[axis] != Run::of(0, from[axis]));
            each_axis(patch, x, cut, |patch, rows, axis| slice(patch, rows, 1, runs[axis]))?
        }
        Op::Pad => {
            let pads = patch.constant_ints(id, 1)?.or_no_match()?;
            matches(pads.len() == 2 * to.len())?;
            let fill = pad_fill(patch, id).or_no_match()?;
            each_axis(patch, x, resized_axes, |patch, rows, axis| {
                pad(patch, rows, &pads_on(1, 3, [pads[axis], pads[axis + to.len()]]), fill)
            })?
        }
        Op::Expand | Op::Tile => {
            let own = with_leading_ones(&from, to.len());
            let x = reshape(patch, x, &own);
            let grown = (0..to.len()).filter(|&axis| own[axis] != to[axis]);
            each_axis(patch, x, grown, |patch, rows, axis| {
                op!(patch, Tile(rows, [1, to[axis] / own[axis], 1]))
            })?
        }
        Op::Gather => {
            let [_, indices] = patch.operands(id)?;
            let axis = axis_of(patch, id)?;
            let flat = reshape(patch, indices, &[-1]);
            each_axis(patch, x, [axis], |patch, rows, _| op!(patch, Gather(rows, flat; axis = 1)))?
        }
        Op::Split => {
            let rows = in_three_axes(patch, x, axis_of(patch, id)?)?;
            let parts = patch.emit_like_all(id, &[(0, rows)], attrs![axis = 1]);
            let parts = parts.into_iter().map(|part| reshape(patch, part, &to)).collect();
            return finish_with(patch, parts);
        }
        Op::ArgMax | Op::ArgMin => {
            let rows = in_three_axes(patch, x, axis_of(patch, id)?)?;
            patch.emit_like(id, &[(0, rows)], attrs![axis = 1])
        }
        Op::LogSoftmax | Op::Softmax => {
            let rows = reshape(patch, x, &[-1, to[to.len() - 1]]);
            patch.emit_like(id, &[(0, rows)], attrs![axis = -1])
        }
        Op::Concat => {
            let axis = axis_of(patch, id)?;
            let mut parts = Vec::new();
            for part in patch[id].operands().collect_vec() {
                parts.push(in_three_axes(patch, part, axis)?.into());
            }
            patch.emit(Op::Concat, parts, attrs![axis = 1])
        }
        op if op.is_reduction() => each_axis(patch, x, resized_axes, |patch, rows, _| {
            patch.emit(op, vec![rows.into(), [1].into()], Vec::new())
        })?,
        op => {
            ensure(is_pointwise(op), "it has too many axes")?;
            with_merged_axes(patch, id, 0)?
        }
    };
    let y = reshape(patch, y, &to);
    patch.finish(y)
}

/// `x` in three axes, of which `axis` is the middle one.
fn in_three_axes(patch: &mut Patch<'_>, x: ValueId, axis: usize) -> Rewrite<ValueId> {
    let shape = sizes(patch, x)?;
    Ok(reshape(
        patch,
        x,
        &[element_count(&shape[..axis]), shape[axis], element_count(&shape[axis + 1..])],
    ))
}

/// Works on some axes of `x` in turn, each as the middle one of three.
fn each_axis(
    patch: &mut Patch<'_>,
    mut x: ValueId,
    axes: impl IntoIterator<Item = usize>,
    apply: impl Fn(&mut Patch<'_>, ValueId, usize) -> ValueId,
) -> Rewrite<ValueId> {
    for axis in axes {
        let mut shape = sizes(patch, x)?;
        let rows = in_three_axes(patch, x, axis)?;
        let changed = apply(patch, rows, axis);
        shape[axis] = sizes(patch, changed)?[1];
        x = reshape(patch, changed, &shape);
    }
    Ok(x)
}

/// Shapes that broadcast as `shapes` do, with neighbouring axes merged wherever each shape either
/// has both or lacks both.
fn merge_axes(shapes: &[&[i64]]) -> Rewrite<Vec<Vec<i64>>> {
    let whole = broadcast(shapes).or_no_match()?;
    let shapes = shapes.iter().map(|shape| with_leading_ones(shape, whole.len())).collect_vec();
    let mut merged = vec![Vec::new(); shapes.len()];
    let long_axes = (0..whole.len()).filter(|&axis| whole[axis] > 1);
    let which_have = |&axis: &usize| shapes.iter().map(|shape| shape[axis] > 1).collect_vec();
    for (_, group) in &long_axes.chunk_by(which_have) {
        let group = group.collect_vec();
        for (merged, shape) in merged.iter_mut().zip(&shapes) {
            merged.push(group.iter().map(|&axis| shape[axis]).product());
        }
    }
    Ok(merged)
}

/// A copy of a node whose operands broadcast in all axes but the last `kept`, on fewer axes.
fn with_merged_axes(patch: &mut Patch<'_>, node: NodeId, kept: usize) -> Rewrite<ValueId> {
    let max_rank = kernel(patch[node].kind()).or_no_match()?.max_rank;
    let operands = patch[node].operands().collect_vec();
    let shapes: Vec<_> = operands.iter().map(|&x| sizes(patch, x)).try_collect()?;
    matches(shapes.iter().all(|shape| shape.len() >= kept))?;
    let batches = shapes.iter().map(|shape| &shape[..shape.len() - kept]).collect_vec();
    let batches = merge_axes(&batches)?;
    let whole = broadcast(&batches.iter().map(Vec::as_slice).collect_vec()).or_no_match()?;

    let mut inputs = Vec::new();
    for (index, shape) in shapes.iter().enumerate() {
        let last = &shape[shape.len() - kept..];
        let mut x = reshape(patch, operands[index], &[&batches[index], last].concat());
        // If too few axes could be merged, the broadcast is done first.
        if whole.len() + kept > max_rank {
            let full = op!(patch, Expand(x, [&whole, last].concat()));
            x = reshape(patch, full, &[&[element_count(&whole)], last].concat());
        }
        inputs.push((index, x));
    }
    Ok(patch.emit_like(node, &inputs, Vec::new()))
}

/// A Transpose without axes of size 1, and with one axis for those that stay together.
fn transposition(patch: &mut Patch<'_>, node: NodeId) -> Rewrite<ValueId> {
    let [mut y] = patch.operands(node)?;
    let order = permutation(patch, node).or_no_match()?;
    let shape = sizes(patch, y)?;
    let max_rank = kernel(Op::Transpose).or_no_match()?.max_rank;

    // From here on, each block is one axis.
    let blocks = blocks_that_stay_together(&shape, &order);
    let in_source = blocks.iter().sorted_by_key(|block| block.start).collect_vec();
    let mut lengths =
        in_source.iter().map(|&block| element_count(&shape[block.clone()])).collect_vec();
    let position = |block| in_source.iter().take_while(|other| **other != block).count();
    let mut order = blocks.iter().map(position).collect_vec();

    // While there are too many, bring the next axis to the front, where it joins those before it.
    let mut front = 1;
    while order.len() + usize::from(front > 1) > max_rank {
        let axis = order.remove(0);
        let length = lengths.remove(axis);
        let parts =
            [front, element_count(&lengths[..axis]), length, element_count(&lengths[axis..])];
        y = op!(patch, Transpose(reshape(patch, y, &parts); perm = vec![0, 2, 1, 3]));
        for later in order.iter_mut().filter(|other| **other > axis) {
            *later -= 1;
        }
        front *= length;
    }
    let mut order = order.into_iter().map(|axis| axis as i64).collect_vec();
    if front > 1 {
        lengths.insert(0, front);
        order = std::iter::once(0).chain(order.iter().map(|axis| axis + 1)).collect();
    }
    let regrouped = reshape(patch, y, &lengths);
    Ok(if order.is_sorted() { regrouped } else { op!(patch, Transpose(regrouped; perm = order)) })
}

/// The ranges of axes that a transpose keeps next to each other, in the order of its result. Axes of
/// size 1 separate nothing.
fn blocks_that_stay_together(shape: &[i64], order: &[i64]) -> Vec<Range<usize>> {
    let mut blocks: Vec<Range<usize>> = Vec::new();
    for axis in order.iter().map(|&axis| axis as usize).filter(|&axis| shape[axis] > 1) {
        match blocks.last_mut() {
            Some(last) if last.end <= axis && element_count(&shape[last.end..axis]) == 1 => {
                last.end = axis + 1
            }
            _ => blocks.push(axis..axis + 1),
        }
    }
    blocks
}
