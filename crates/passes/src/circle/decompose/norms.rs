//! Normalisations of images, in forms that keep their channels last.

use graphlathe_ir::{NodeId, ValueId};
use itertools::Itertools;

use crate::circle::emit::{Run, count, on_last_axis, pad, pads_on, reshape, sizes, slice, sum};
use crate::op;
use crate::opset::decompose::standardize;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure};

pub const RULES: &[Rule] = &[
    Rule { name: "batch-norm", roots: &["BatchNormalization"], rewrite: batch_norm },
    Rule {
        name: "group-norm",
        roots: &["GroupNormalization", "InstanceNormalization"],
        rewrite: group_norm,
    },
    Rule { name: "lp-norm", roots: &["LpNormalization"], rewrite: lp_norm },
    Rule { name: "local-response-norm", roots: &["LRN"], rewrite: local_response },
];

fn batch_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, gain, offset, mean, variance] = patch.operands(node)?;
    ensure(!patch[node].flag("training_mode"), "it is in training mode")?;
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    let scale = op!(patch, Div(gain, op!(patch, Sqrt(op!(patch, Add(variance, epsilon))))));
    let shift = op!(patch, Sub(offset, op!(patch, Mul(mean, scale))));
    let mut by_channel = vec![1; sizes(patch, x)?.len().max(2) - 1];
    by_channel[0] = count(&sizes(patch, gain)?);
    let [scale, shift] = [scale, shift].map(|vector| reshape(patch, vector, &by_channel));
    let y = op!(patch, Add(op!(patch, Mul(x, scale)), shift));
    patch.finish(y)
}

fn group_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, scale, bias] = patch.operands(node)?;
    let from = sizes(patch, x)?;
    let [batch, channels, spatial @ ..] = &from[..] else { return None.or_no_match() };
    let groups = patch[node].int("num_groups").unwrap_or(*channels);
    ensure(groups > 0 && channels % groups == 0, "its groups do not divide its channels")?;
    let y = on_last_axis(patch, x, 1, |patch, x| {
        let shape = sizes(patch, x)?;
        let grouped = reshape(patch, x, &[*batch, count(spatial), groups, channels / groups]);
        let (normalised, ..) = standardize(patch, node, grouped, vec![1, 3])?;
        let normalised = reshape(patch, normalised, &shape);
        Ok(op!(patch, Add(op!(patch, Mul(normalised, scale)), bias)))
    })?;
    patch.finish(y)
}

fn lp_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], axis) = (patch.operands(node)?, patch[node].int("axis").or_no_match()?);
    let norm = match patch[node].int("p") {
        Some(1) => op!(patch, ReduceL1(x, [axis])),
        Some(2) => op!(patch, ReduceL2(x, [axis])),
        _ => return ensure(false, "its order is neither 1 nor 2"),
    };
    let divisor = op!(patch, Where(op!(patch, Equal(norm, 0.0)), 1.0, norm));
    let y = op!(patch, Div(x, divisor));
    patch.finish(y)
}

fn local_response(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let size = node.int("size").filter(|size| (1..=64).contains(size));
    let (size, shape) = (size.or_decline("its window is too wide")?, sizes(patch, x)?);
    let [alpha, beta, bias] =
        ["alpha", "beta", "bias"].map(|name| f64::from(node.float(name).unwrap_or(1.0)));
    let (squares, channels) = (op!(patch, Mul(x, x)), *shape.get(1).or_no_match()?);
    let padded = pad(patch, squares, &pads_on(1, shape.len(), [(size - 1) / 2, size / 2]), 0.0);
    let shifted: Vec<ValueId> =
        (0..size).map(|at| slice(patch, padded, 1, Run::of(at, channels))).collect_vec();
    let energy = op!(patch, Add(op!(patch, Mul(sum(patch, shifted)?, alpha / size as f64)), bias));
    let y = op!(patch, Div(x, op!(patch, Pow(energy, beta))));
    patch.finish(y)
}
