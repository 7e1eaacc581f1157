//! Normalisations of images, in forms that keep their channels last.

use graphlathe_ir::{Graph, NodeId, Op, ValueId, op};
use graphlathe_passes::decompose::standardize;
use graphlathe_rewrite::matchers::reshapes::reshaped_from;
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use crate::passes::axes::{Run, element_count, pads_on};
use crate::passes::emit::{on_last_axis, pad, reshape, slice, sum};
use crate::passes::matchers::sizes;

pub const RULES: &[Rule] = &[
    Rule { name: "batch-norm", roots: &[Op::BatchNormalization], rewrite: batch_norm },
    Rule {
        name: "group-norm-to-nhwc",
        roots: &[Op::InstanceNormalization],
        rewrite: reshaped_group_norm,
    },
    Rule {
        name: "group-norm-to-nhwc",
        roots: &[Op::GroupNormalization, Op::InstanceNormalization],
        rewrite: group_norm,
    },
    Rule { name: "lp-norm", roots: &[Op::LpNormalization], rewrite: lp_norm },
    Rule { name: "local-response-norm", roots: &[Op::LRN], rewrite: local_response },
];

/// The axes that [`in_groups`] gives to the elements of one group.
const WITHIN_GROUP: [i64; 2] = [1, 3];

fn batch_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, gain, offset, mean, variance] = patch.operands(node)?;
    ensure(!patch[node].flag("training_mode"), "it is in training mode")?;
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    let scale = op!(patch, Div(gain, op!(patch, Sqrt(op!(patch, Add(variance, epsilon))))));
    let shift = op!(patch, Sub(offset, op!(patch, Mul(mean, scale))));
    // It broadcasts from the axis of the channels on.
    let mut by_channel = vec![1; sizes(patch, x)?.len().max(2) - 1];
    by_channel[0] = element_count(&sizes(patch, gain)?);
    let [scale, shift] = [scale, shift].map(|vector| reshape(patch, vector, &by_channel));
    let y = op!(patch, Add(op!(patch, Mul(x, scale)), shift));
    patch.finish(y)
}

fn group_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, scale, bias] = patch.operands(node)?;
    let channels = *sizes(patch, x)?.get(1).or_no_match()?;
    let groups = patch[node].int("num_groups").unwrap_or(channels);
    ensure(groups > 0 && channels % groups == 0, "its groups do not divide its channels")?;
    let y = on_last_axis(patch, x, 1, |patch, x| {
        let shape = sizes(patch, x)?;
        let grouped = in_groups(patch, x, groups)?;
        let normalised = standardize(patch, node, grouped, WITHIN_GROUP.into())?;
        let normalised = reshape(patch, normalised, &shape);
        Ok(op!(patch, Add(op!(patch, Mul(normalised, scale)), bias)))
    })?;
    patch.finish(y)
}

/// PyTorch's spelling of a group norm: InstanceNormalization of an image that is reshaped to have
/// one channel for each group. That reshape would keep the image in NCHW.
fn reshaped_group_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [operand, scale, bias] = patch.operands(node)?;
    let uncentred = before_centring(patch, operand);
    let image = reshaped_from(patch, uncentred.unwrap_or(operand)).or_no_match()?;
    let from = sizes(patch, image)?;
    let to = sizes(patch, operand)?;
    matches(from.len() > 2 && to.len() > 2)?;
    let only_groups_channels = from[0] == to[0] && from[1] % to[1] == 0;
    matches(only_groups_channels)?;
    let groups = to[1];
    let y = on_last_axis(patch, image, 1, |patch, image| {
        let shape = sizes(patch, image)?;
        let mut x = in_groups(patch, image, groups)?;
        if uncentred.is_some() {
            // Rows first, which keeps the sums short.
            let rows = op!(patch, ReduceMean(image, [shape.len() as i64 - 2]));
            let mean = op!(patch, ReduceMean(in_groups(patch, rows, groups)?, WITHIN_GROUP));
            x = op!(patch, Sub(x, mean));
        }
        let mut y = standardize(patch, node, x, WITHIN_GROUP.into())?;
        if !is_filled_with(patch, scale, 1.0) {
            y = op!(patch, Mul(y, reshape(patch, scale, &[groups, 1])));
        }
        if !is_filled_with(patch, bias, 0.0) {
            y = op!(patch, Add(y, reshape(patch, bias, &[groups, 1])));
        }
        Ok(reshape(patch, y, &shape))
    })?;
    let y = reshape(patch, y, &to);
    patch.finish(y)
}

/// `x`, if `value` is `x` less the mean of each of its channels, which may be taken in steps.
fn before_centring(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let [x, mean] = graph.operands_of(value, Op::Sub)?;
    let mut per_channel = sizes(graph, x).ok()?;
    per_channel.get_mut(2..)?.fill(1);
    if sizes(graph, mean).ok()? != per_channel {
        return None;
    }
    let mut averaged = mean;
    while averaged != x {
        averaged = graph[graph.made_by(averaged, Op::ReduceMean)?].input(0)?;
    }
    Some(x)
}

fn is_filled_with(graph: &Graph, value: ValueId, number: f64) -> bool {
    let elements = graph.constant(value).and_then(|tensor| tensor.to_f64s());
    elements.is_some_and(|elements| elements.iter().all(|&element| element == number))
}

/// An image with its channels last, as `[batch, pixels, groups, channels of a group]`.
fn in_groups(patch: &mut Patch<'_>, image: ValueId, groups: i64) -> Rewrite<ValueId> {
    let shape = sizes(patch, image)?;
    let [batch, spatial @ .., channels] = &shape[..] else { return Err(Declined::NoMatch) };
    Ok(reshape(patch, image, &[*batch, element_count(spatial), groups, channels / groups]))
}

fn lp_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let axis = patch[node].int("axis").or_no_match()?;
    let norm = match patch[node].int("p") {
        Some(1) => op!(patch, ReduceL1(x, [axis])),
        Some(2) => op!(patch, ReduceL2(x, [axis])),
        _ => return Err(Declined::Because("its order is neither 1 nor 2".into())),
    };
    let divisor = op!(patch, Where(op!(patch, Equal(norm, 0.0)), 1.0, norm));
    let y = op!(patch, Div(x, divisor));
    patch.finish(y)
}

fn local_response(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    let size = node.int("size").filter(|size| (1..=64).contains(size));
    let size = size.or_decline("its window is too wide")?;
    let shape = sizes(patch, x)?;
    let [alpha, beta, bias] =
        ["alpha", "beta", "bias"].map(|name| f64::from(node.float(name).unwrap_or(1.0)));
    let squares = op!(patch, Mul(x, x));
    let channels = *shape.get(1).or_no_match()?;
    let padded = pad(patch, squares, &pads_on(1, shape.len(), [(size - 1) / 2, size / 2]), 0.0);
    let shifted = (0..size).map(|at| slice(patch, padded, 1, Run::of(at, channels))).collect_vec();
    let energy = op!(patch, Add(op!(patch, Mul(sum(patch, shifted)?, alpha / size as f64)), bias));
    let y = op!(patch, Div(x, op!(patch, Pow(energy, beta))));
    patch.finish(y)
}
