//! Forms of data movement that have no kernel, or none that is right in both runtimes.

use graphlathe_ir::{DType, NodeId, Op, ValueId, op};
use graphlathe_passes::decompose::decompose_node;
use graphlathe_rewrite::matchers::reshapes::reshaped_operand;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use crate::passes::axes::{Run, element_count};
use crate::passes::emit::{
    check_table_size, concat, finish_reshaped, on_last_axis, pad, reshape, slice, take, transpose,
};
use crate::passes::matchers::{is_f32, pad_fill, result_sizes, sizes, slice_runs};

pub const RULES: &[Rule] = &[
    Rule {
        name: "as-reshape",
        roots: &[Op::Flatten, Op::Squeeze, Op::Unsqueeze],
        rewrite: as_reshape,
    },
    Rule { name: "reversal-as-gather", roots: &[Op::Slice], rewrite: reversal },
    Rule { name: "plain-pad", roots: &[Op::Pad], rewrite: plain_pad },
    Rule { name: "repeat-as-expand", roots: &[Op::Tile], rewrite: tile },
    Rule { name: "depth-to-space", roots: &[Op::DepthToSpace], rewrite: depth_to_space },
];

fn as_reshape(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let x = reshaped_operand(patch, node).or_no_match()?;
    finish_reshaped(patch, node, x)
}

/// A Slice with a negative step.
fn reversal(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let runs = slice_runs(patch, node)?;
    matches(runs.iter().any(|run| run.step < 0))?;
    let [mut y] = patch.operands(node)?;
    for (axis, run) in runs.into_iter().enumerate() {
        check_table_size(run.length)?;
        y = if run.step < 0 {
            take(patch, y, axis, &run.positions().collect_vec())
        } else {
            slice(patch, y, axis, run)
        };
    }
    patch.finish(y)
}

/// The kernel only adds a known constant to floats, and takes pads for all axes. Cropping becomes a
/// Slice, other constants a Concat, and the other modes a Gather.
fn plain_pad(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [mut y] = patch.operands(id)?;
    let node = patch[id].clone();
    if node.input(3).is_some() {
        return decompose_node(patch, id);
    }
    let pads = patch.constant_ints(id, 1)?.or_no_match()?;
    let shape = sizes(patch, y)?;
    let mode = node.string("mode").or_no_match()?;
    let kernel_fill =
        if mode == "constant" && is_f32(patch, y) { pad_fill(patch, id) } else { None };
    let crops = pads.iter().any(|&pad| pad < 0);
    matches(kernel_fill.is_none() || crops)?;
    let to = result_sizes(patch, id)?;
    ensure(pads.len() == 2 * shape.len(), "its pads do not fit its input")?;

    let pairs = (0..shape.len()).map(|axis| [pads[axis], pads[axis + shape.len()]]).collect_vec();
    for (axis, &[before, after]) in pairs.iter().enumerate() {
        let size = shape[axis] + before.min(0) + after.min(0);
        ensure(size > 0, "it crops a whole axis")?;
        y = slice(patch, y, axis, Run::of(-before.min(0), size));
        if size == to[axis] || kernel_fill.is_some() {
            continue;
        }
        check_table_size(to[axis])?;
        y = if mode == "constant" {
            pad_by_concat(patch, y, axis, [before, after], node.input(2))?
        } else {
            let places = -before.max(0)..size + after.max(0);
            take(patch, y, axis, &places.map(|at| padding_source(mode, at, size)).collect_vec())
        };
    }
    if let Some(fill) = kernel_fill {
        let outward = pairs.iter().map(|pair| pair.map(|pad| pad.max(0))).collect_vec();
        y = pad(patch, y, &outward, fill);
    }
    patch.finish(y)
}

/// Which element of an axis of `size` a Pad repeats `at` a position, which may lie outside the axis.
fn padding_source(mode: &str, at: i64, size: i64) -> i64 {
    match mode {
        "edge" => at.clamp(0, size - 1),
        "wrap" => at.rem_euclid(size),
        _ => {
            let period = (2 * size - 2).max(1);
            let within = at.rem_euclid(period);
            within.min(period - within)
        }
    }
}

/// `x` between two blocks of `fill`.
fn pad_by_concat(
    patch: &mut Patch<'_>,
    x: ValueId,
    axis: usize,
    [before, after]: [i64; 2],
    fill: Option<ValueId>,
) -> Rewrite<ValueId> {
    let dtype = patch.dtype(x)?;
    let mut shape = sizes(patch, x)?;
    let fill = fill.unwrap_or_else(|| patch.number(Some(dtype), 0.0));
    let mut parts = vec![x];
    if before > 0 {
        shape[axis] = before;
        parts.insert(0, op!(patch, Expand(fill, shape.clone())));
    }
    if after > 0 {
        shape[axis] = after;
        parts.push(op!(patch, Expand(fill, shape)));
    }
    Ok(concat(patch, parts, axis))
}

/// A broadcast where only axes of size 1 repeat, and for the types that onert cannot tile.
fn tile(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let from = sizes(patch, x)?;
    let to = result_sizes(patch, node)?;
    let is_broadcast = from.iter().zip(&to).all(|(from, to)| from == to || *from == 1);
    if is_broadcast {
        let y = op!(patch, Expand(x, to));
        return patch.finish(y);
    }
    matches(patch.dtype(x)? != DType::F32)?;
    let mut y = x;
    for axis in (0..to.len()).filter(|&axis| from[axis] != to[axis]) {
        let own = sizes(patch, y)?;
        let outer = element_count(&own[..axis]);
        let inner = element_count(&own[axis..]);
        let rows = reshape(patch, y, &[outer, 1, inner]);
        let repeated = op!(patch, Expand(rows, [outer, to[axis] / from[axis], inner]));
        y = reshape(patch, repeated, &[&to[..=axis], &own[axis + 1..]].concat());
    }
    patch.finish(y)
}

fn depth_to_space(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let block = patch[node].int("blocksize").or_no_match()?;
    ensure((1..1 << 16).contains(&block) && patch.rank(x)? == 4, "its blocks do not fit")?;
    let y = interleave(patch, x, &[block, block], patch[node].string("mode") == Some("DCR"))?;
    patch.finish(y)
}

/// Spreads the channels of `x` over `blocks` of each spatial axis. The place within a block is the
/// outer part of a channel's number if `blocks_first`, and else the inner one.
pub fn interleave(
    patch: &mut Patch<'_>,
    x: ValueId,
    blocks: &[i64],
    blocks_first: bool,
) -> Rewrite<ValueId> {
    let from = sizes(patch, x)?;
    let depth = from[1];
    let spatial = &from[2..];
    let phases = element_count(blocks);
    ensure(phases > 0 && depth % phases == 0, "its blocks do not divide its channels")?;
    if phases == 1 {
        return Ok(x);
    }
    let channels = depth / phases;
    if let [rows, columns] = *blocks
        && rows == columns
        && is_f32(patch, x)
    {
        return on_last_axis(patch, x, 1, |patch, x| {
            // The kernel has the blocks first.
            let sources = (0..depth).map(|at| at % channels * phases + at / channels);
            let x = if blocks_first { x } else { take(patch, x, 3, &sources.collect_vec()) };
            Ok(circle!(patch, DEPTH_TO_SPACE(x; block_size = rows)))
        });
    }

    // Split the channels, move each block's axis behind its spatial axis, and merge those pairs.
    let parts = if blocks_first { [blocks, &[channels]] } else { [&[channels], blocks] };
    let split = reshape(patch, x, &[&from[..1], &parts.concat(), spatial].concat());
    let rank = blocks.len() as i64;
    let channel_axis = if blocks_first { rank + 1 } else { 1 };
    let first_block_axis = if blocks_first { 1 } else { 2 };
    let mut order = vec![0, channel_axis];
    order.extend((0..rank).flat_map(|axis| [rank + 2 + axis, first_block_axis + axis]));
    let moved = transpose(patch, split, &order);
    let mut to = vec![from[0], channels];
    to.extend(spatial.iter().zip(blocks).map(|(size, block)| size * block));
    Ok(reshape(patch, moved, &to))
}
