//! Forms of data movement that have no kernel, or none that is right in both runtimes.

use graphlathe_ir::{DType, NodeId, Op, ValueId, op};
use graphlathe_passes::decompose::spell_out;
use graphlathe_rewrite::matchers::reshapes::regrouped;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use crate::passes::emit::{
    Run, affordable, concat, count, is_f32, on_last_axis, pad, reshape, sizes, slice, take,
    transpose,
};
use crate::passes::regroup::runs;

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
    let x = regrouped(patch, node).or_no_match()?;
    let y = reshape(patch, x, &sizes(patch, patch.result(node)?)?);
    patch.finish(y)
}

fn reversal(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (mut y, runs) = runs(patch, node)?;
    matches(runs.iter().any(|run| run.step < 0))?;
    for (axis, run) in runs.into_iter().enumerate() {
        affordable(run.length)?;
        y = match run.step < 0 {
            true => take(patch, y, axis, &run.positions().collect_vec()),
            false => slice(patch, y, axis, run),
        };
    }
    patch.finish(y)
}

/// Only floats are padded, outwards, with a constant that is given for all axes.
fn plain_pad(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([mut y], node) = (patch.operands(id)?, patch[id].clone());
    if node.input(3).is_some() {
        return spell_out(patch, id);
    }
    let (pads, shape) = (patch.constant_ints(id, 1)?.or_no_match()?, sizes(patch, y)?);
    let mode = node.string("mode").or_no_match()?;
    let known_fill = node.input(2).map_or(Some(0.0), |fill| patch.item(fill));
    let kernel_fill = known_fill.filter(|_| mode == "constant" && is_f32(patch, y));
    matches(kernel_fill.is_none() || pads.iter().any(|&pad| pad < 0))?;
    let to = sizes(patch, patch.result(id)?)?;
    ensure(pads.len() == 2 * shape.len(), "its pads do not fit its input")?;
    let pairs = (0..shape.len()).map(|axis| [pads[axis], pads[axis + shape.len()]]).collect_vec();
    for (axis, &[before, after]) in pairs.iter().enumerate() {
        let size = shape[axis] + before.min(0) + after.min(0);
        ensure(size > 0, "it crops a whole axis")?;
        y = slice(patch, y, axis, Run::of(-before.min(0), size));
        if size == to[axis] || kernel_fill.is_some() {
            continue;
        }
        affordable(to[axis])?;
        let places = -before.max(0)..size + after.max(0);
        let period = (2 * size - 2).max(1);
        let source = |at: i64| match mode {
            "edge" => at.clamp(0, size - 1),
            "wrap" => at.rem_euclid(size),
            _ => at.rem_euclid(period).min(period - at.rem_euclid(period)),
        };
        y = match mode {
            "constant" => bordered(patch, y, axis, [before, after], node.input(2))?,
            _ => take(patch, y, axis, &places.map(source).collect_vec()),
        };
    }
    if let Some(fill) = kernel_fill {
        y = pad(patch, y, &pairs.iter().map(|pair| pair.map(|pad| pad.max(0))).collect_vec(), fill);
    }
    patch.finish(y)
}

/// `x` between two blocks of `fill`.
fn bordered(
    patch: &mut Patch<'_>,
    x: ValueId,
    axis: usize,
    pads: [i64; 2],
    fill: Option<ValueId>,
) -> Rewrite<ValueId> {
    let (dtype, mut shape) = (patch.dtype(x)?, sizes(patch, x)?);
    let fill = fill.unwrap_or_else(|| patch.number(Some(dtype), 0.0));
    let [before, after] = pads.map(|length| {
        shape[axis] = length;
        (length > 0).then(|| op!(patch, Expand(fill, shape.clone())))
    });
    Ok(concat(patch, [before, Some(x), after].into_iter().flatten().collect(), axis))
}

/// A broadcast where only axes of size 1 repeat, and for the types that onert cannot tile.
fn tile(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let (from, to) = (sizes(patch, x)?, sizes(patch, patch.result(node)?)?);
    let only_ones = from.iter().zip(&to).all(|(from, to)| from == to || *from == 1);
    let y = if only_ones {
        op!(patch, Expand(x, to))
    } else {
        matches(patch.dtype(x)? != DType::F32)?;
        let mut y = x;
        for axis in (0..to.len()).filter(|&axis| from[axis] != to[axis]) {
            let own = sizes(patch, y)?;
            let (outer, inner) = (count(&own[..axis]), count(&own[axis..]));
            let rows = reshape(patch, y, &[outer, 1, inner]);
            let repeated = op!(patch, Expand(rows, [outer, to[axis] / from[axis], inner]));
            y = reshape(patch, repeated, &[&to[..=axis], &own[axis + 1..]].concat());
        }
        y
    };
    patch.finish(y)
}

fn depth_to_space(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], block) = (patch.operands(node)?, patch[node].int("blocksize").or_no_match()?);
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
    let (depth, spatial) = (from[1], &from[2..]);
    let (phases, rank) = (count(blocks), blocks.len() as i64);
    ensure(phases > 0 && depth % phases == 0, "its blocks do not divide its channels")?;
    let channels = depth / phases;
    match *blocks {
        _ if phases == 1 => Ok(x),
        [rows, columns] if rows == columns && is_f32(patch, x) => {
            on_last_axis(patch, x, 1, |patch, x| {
                let sources = (0..depth).map(|at| at % channels * phases + at / channels);
                let x = if blocks_first { x } else { take(patch, x, 3, &sources.collect_vec()) };
                Ok(circle!(patch, DEPTH_TO_SPACE(x; block_size = rows)))
            })
        }
        _ => {
            let parts = if blocks_first { [blocks, &[channels]] } else { [&[channels], blocks] };
            let split = reshape(patch, x, &[&from[..1], &parts.concat(), spatial].concat());
            let (channel, first_block) = if blocks_first { (rank + 1, 1) } else { (1, 2) };
            let pairs = (0..rank).flat_map(|axis| [rank + 2 + axis, first_block + axis]);
            let moved =
                transpose(patch, split, &[0, channel].into_iter().chain(pairs).collect_vec());
            let grown = spatial.iter().zip(blocks).map(|(size, block)| size * block);
            Ok(reshape(patch, moved, &[from[0], channels].into_iter().chain(grown).collect_vec()))
        }
    }
}
