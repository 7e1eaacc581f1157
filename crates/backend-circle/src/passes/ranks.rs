//! Operands in no more axes than a kernel takes. Above that, onert is sometimes silently wrong.

use std::ops::Range;

use graphlathe_ir::{NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::matchers::transposes::permutation;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use super::dialect::broadcast;
use super::emit::{Run, axis_of, count, pad, reshape, sizes, slice};
use super::kernels::kernel;
use super::layout::is_pointwise;
use super::regroup::runs;

pub const RULE: Rule = Rule { name: "lower-rank", roots: &[], rewrite: lower_rank };

/// Whether a node has an operand or result of more axes than its kernel takes.
pub fn is_too_high(patch: &Patch<'_>, id: NodeId) -> bool {
    let node = &patch[id];
    let ranks = node.operands().chain(node.results()).filter_map(|value| patch[value].ty.rank());
    // A reshape reads no axes.
    let kernel = kernel(node.kind()).filter(|kernel| kernel.standard != Op::Reshape);
    kernel.is_some_and(|kernel| ranks.max() > Some(kernel.max_rank))
}

fn lower_rank(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    matches(is_too_high(patch, id))?;
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let (from, to) = (sizes(patch, x)?, sizes(patch, patch.result(id)?)?);
    let y = match node.kind() {
        Op::MatMul => product(patch, id)?,
        Op::Transpose => transposition(patch, id)?,
        Op::Slice => {
            let (_, runs) = runs(patch, id)?;
            let cut = (0..to.len()).filter(|&axis| runs[axis] != Run::of(0, from[axis]));
            each_axis(patch, x, cut, |patch, rows, axis| Ok(slice(patch, rows, 1, runs[axis])))?
        }
        Op::Pad => {
            let pads = patch.constant_ints(id, 1)?.filter(|pads| pads.len() == 2 * to.len());
            let pads = pads.or_no_match()?;
            let fill = node.input(2).map_or(Some(0.0), |fill| patch.item(fill)).or_no_match()?;
            let padded = (0..to.len()).filter(|&axis| from[axis] != to[axis]);
            each_axis(patch, x, padded, |patch, rows, axis| {
                Ok(pad(patch, rows, &[[0, 0], [pads[axis], pads[axis + to.len()]], [0, 0]], fill))
            })?
        }
        Op::Expand | Op::Tile => {
            let own = [vec![1; to.len() - from.len()], from].concat();
            let x = reshape(patch, x, &own);
            let grown = (0..to.len()).filter(|&axis| own[axis] != to[axis]);
            each_axis(patch, x, grown, |patch, rows, axis| {
                Ok(op!(patch, Tile(rows, [1, to[axis] / own[axis], 1])))
            })?
        }
        Op::Gather => {
            let ([_, indices], axis) = (patch.operands(id)?, axis_of(patch, id)?);
            let flat = reshape(patch, indices, &[-1]);
            each_axis(patch, x, [axis], |patch, rows, _| {
                Ok(op!(patch, Gather(rows, flat; axis = 1)))
            })?
        }
        Op::Split => {
            let axis = axis_of(patch, id)?;
            let rows = around(patch, x, axis)?;
            let parts = patch.emit_like_all(id, &[(0, rows)], attrs![axis = 1]).into_iter();
            let parts = parts.map(|part| Some(reshape(patch, part, &to))).collect_vec();
            return patch.finish_all(&parts);
        }
        Op::ArgMax | Op::ArgMin => {
            let axis = axis_of(patch, id)?;
            let rows = around(patch, x, axis)?;
            patch.emit_like(id, &[(0, rows)], attrs![axis = 1])
        }
        Op::LogSoftmax | Op::Softmax => {
            let rows = reshape(patch, x, &[-1, to[to.len() - 1]]);
            patch.emit_like(id, &[(0, rows)], attrs![axis = -1])
        }
        Op::Concat => {
            let axis = axis_of(patch, id)?;
            let rows = node.operands().map(|part| Ok(around(patch, part, axis)?.into()));
            let rows = rows.try_collect()?;
            patch.emit(Op::Concat, rows, attrs![axis = 1])
        }
        kind if kind.is_reduction() => {
            let reduced = (0..to.len()).filter(|&axis| from[axis] != to[axis]);
            each_axis(patch, x, reduced, |patch, rows, _| {
                Ok(patch.emit(kind, vec![rows.into(), [1].into()], Vec::new()))
            })?
        }
        kind => {
            ensure(is_pointwise(kind), "it has too many axes")?;
            pointwise(patch, id)?
        }
    };
    let y = reshape(patch, y, &to);
    patch.finish(y)
}

/// `x` in three axes, of which `axis` is the middle one.
fn around(patch: &mut Patch<'_>, x: ValueId, axis: usize) -> Rewrite<ValueId> {
    let shape = sizes(patch, x)?;
    Ok(reshape(patch, x, &[count(&shape[..axis]), shape[axis], count(&shape[axis + 1..])]))
}

/// Works on some axes of `x` in turn, each as the middle one of three.
fn each_axis(
    patch: &mut Patch<'_>,
    mut x: ValueId,
    axes: impl IntoIterator<Item = usize>,
    apply: impl Fn(&mut Patch<'_>, ValueId, usize) -> Rewrite<ValueId>,
) -> Rewrite<ValueId> {
    for axis in axes {
        let (mut shape, rows) = (sizes(patch, x)?, around(patch, x, axis)?);
        let changed = apply(patch, rows, axis)?;
        shape[axis] = sizes(patch, changed)?[1];
        x = reshape(patch, changed, &shape);
    }
    Ok(x)
}

/// Shapes that broadcast as `shapes` do, with neighbouring axes merged wherever each shape either
/// has both or lacks both.
fn merged(shapes: &[&[i64]]) -> Rewrite<Vec<Vec<i64>>> {
    let whole = broadcast(shapes).or_no_match()?;
    let size = |shape: &[i64], axis: usize| {
        (axis + shape.len()).checked_sub(whole.len()).map_or(1, |own| shape[own])
    };
    let present = |&axis: &usize| shapes.iter().map(|shape| size(shape, axis) > 1).collect_vec();
    let runs = (0..whole.len()).filter(|&axis| whole[axis] > 1).chunk_by(present);
    let runs = runs.into_iter().map(|(_, axes)| axes.collect_vec()).collect_vec();
    let product = |shape: &[i64], axes: &[usize]| axes.iter().map(|&n| size(shape, n)).product();
    Ok(shapes.iter().map(|shape| runs.iter().map(|axes| product(shape, axes)).collect()).collect())
}

/// The operands of a node, whose axes but for the last `kept` broadcast, in at most `rank` axes.
fn flattened(
    patch: &mut Patch<'_>,
    node: NodeId,
    kept: usize,
    rank: usize,
) -> Rewrite<Vec<(usize, ValueId)>> {
    let operands = patch[node].operands().collect_vec();
    let shapes: Vec<_> = operands.iter().map(|&x| sizes(patch, x)).try_collect()?;
    let halves = shapes.iter().map(|shape| shape.split_at_checked(shape.len().checked_sub(kept)?));
    let halves: Vec<_> = halves.collect::<Option<_>>().or_no_match()?;
    let leads = merged(&halves.iter().map(|(lead, _)| *lead).collect_vec())?;
    let whole = broadcast(&leads.iter().map(Vec::as_slice).collect_vec()).or_no_match()?;
    let flatten = |(index, x): (usize, ValueId)| {
        let (lead, last) = (&leads[index], halves[index].1);
        if whole.len() + kept <= rank {
            return (index, reshape(patch, x, &[lead, last].concat()));
        }
        // They alternate too often, so the broadcast is done first.
        let x = reshape(patch, x, &[lead, last].concat());
        let full = op!(patch, Expand(x, [&whole, last].concat()));
        (index, reshape(patch, full, &[&[count(&whole)], last].concat()))
    };
    Ok(operands.into_iter().enumerate().map(flatten).collect())
}

fn pointwise(patch: &mut Patch<'_>, node: NodeId) -> Rewrite<ValueId> {
    let rank = kernel(patch[node].kind()).or_no_match()?.max_rank;
    let operands = flattened(patch, node, 0, rank)?;
    Ok(patch.emit_like(node, &operands, Vec::new()))
}

fn product(patch: &mut Patch<'_>, node: NodeId) -> Rewrite<ValueId> {
    let operands = flattened(patch, node, 2, 4)?;
    Ok(patch.emit_like(node, &operands, Vec::new()))
}

/// Without axes of size 1, and with one axis for those that stay together.
fn transposition(patch: &mut Patch<'_>, node: NodeId) -> Rewrite<ValueId> {
    let ([x], order) = (patch.operands(node)?, permutation(patch, node).or_no_match()?);
    let shape = sizes(patch, x)?;
    let long = order.iter().map(|&axis| axis as usize).filter(|&axis| shape[axis] > 1);
    let join = |a: Range<usize>, b: Range<usize>| {
        let adjacent = a.end <= b.start && count(&shape[a.end..b.start]) == 1;
        if adjacent { Ok(a.start..b.end) } else { Err((a, b)) }
    };
    let blocks = long.map(|axis| axis..axis + 1).coalesce(join).collect_vec();
    let limit = kernel(Op::Transpose).or_no_match()?.max_rank;
    let stored = blocks.iter().sorted_by_key(|block| block.start).collect_vec();
    let place = |block| stored.iter().take_while(|other| **other != block).count() as i64;
    let mut lengths = stored.iter().map(|&block| count(&shape[block.clone()])).collect_vec();
    let mut order = blocks.iter().map(place).collect_vec();
    let mut y = x;
    // Each step brings one more axis to its place, where it joins those before it.
    let mut done = 1;
    while order.len() + usize::from(done > 1) > limit {
        let axis = order.remove(0);
        let (before, after) =
            (count(&lengths[..axis as usize]), count(&lengths[axis as usize + 1..]));
        let length = lengths.remove(axis as usize);
        let parts = reshape(patch, y, &[done, before, length, after]);
        y = op!(patch, Transpose(parts; perm = vec![0, 2, 1, 3]));
        order.iter_mut().filter(|other| **other > axis).for_each(|other| *other -= 1);
        done *= length;
    }
    if done > 1 {
        lengths.insert(0, done);
        order = std::iter::once(0).chain(order.iter().map(|axis| axis + 1)).collect();
    }
    let regrouped = reshape(patch, y, &lengths);
    Ok(if order.is_sorted() { regrouped } else { op!(patch, Transpose(regrouped; perm = order)) })
}
