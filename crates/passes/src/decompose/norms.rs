//! Normalisations. Their statistics are computed in the stash type.

use graphlathe_ir::{DType, NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite};

use super::products::plus_bias;
use crate::halves::widen_half;

/// No tensor has more axes. It bounds the list of axes for a node with an absurd `axis`.
const MAX_RANK: i64 = 64;

/// The result of a norm before its scale and bias, and the statistics of its input.
struct Norm {
    /// In the type of the input.
    normalised: ValueId,
    /// `None` for an RMS norm, which leaves the mean as it is.
    mean: Option<ValueId>,
    deviation: ValueId,
}

/// `x` normalised over `axes` as the norm `node` does it, without its scale and bias.
pub fn standardize(
    patch: &mut Patch<'_>,
    node: NodeId,
    x: ValueId,
    axes: Vec<i64>,
) -> Rewrite<ValueId> {
    Ok(normalise(patch, node, x, axes)?.normalised)
}

fn normalise(patch: &mut Patch<'_>, node: NodeId, x: ValueId, axes: Vec<i64>) -> Rewrite<Norm> {
    let dtype = patch.dtype(x)?;
    let stash = patch[node].dtype("stash_type").unwrap_or(DType::F32);
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    // A stash type never narrows: runtimes normalise f64 in f64.
    let mut values = patch.cast(x, if dtype.bits() > stash.bits() { dtype } else { stash });
    let mut mean = None;
    if patch[node].kind() != Op::RMSNormalization {
        let own_mean = op!(patch, ReduceMean(values, axes.clone()));
        values = centred(patch, values, own_mean, &axes);
        mean = Some(own_mean);
    }
    let variance = op!(patch, ReduceMean(op!(patch, Mul(values, values)), axes));
    let deviation = op!(patch, Sqrt(op!(patch, Add(variance, epsilon))));
    let normalised = op!(patch, Div(values, deviation));
    Ok(Norm { normalised: patch.cast(normalised, dtype), mean, deviation })
}

/// `x` less its `mean` over `axes`.
///
/// The mean of the difference is subtracted too. The rounding error of the mean is all that is left
/// of a constant row, and the division by the deviation would raise that to ±1.
fn centred(patch: &mut Patch<'_>, x: ValueId, mean: ValueId, axes: &[i64]) -> ValueId {
    let rough = op!(patch, Sub(x, mean));
    let error = op!(patch, ReduceMean(rough, axes.to_vec()));
    op!(patch, Sub(rough, error))
}

pub fn mean_variance(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let axes = patch[node].ints("axes").or_no_match()?.to_vec();
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    let wide = widen_half(patch, x)?;
    let mean = op!(patch, ReduceMean(wide, axes.clone()));
    let centred = centred(patch, wide, mean, &axes);
    let variance = op!(patch, ReduceMean(op!(patch, Mul(centred, centred)), axes));
    let y = op!(patch, Div(centred, op!(patch, Add(op!(patch, Sqrt(variance)), epsilon))));
    let y = patch.cast(y, patch.dtype(x)?);
    patch.finish(y)
}

/// LayerNormalization with its optional statistics, and RMSNormalization.
pub fn layer_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, scale] = patch.operands(node)?;
    let axis = patch[node].int("axis").or_no_match()?;
    let from_end = if axis < 0 { axis } else { axis - patch.rank(x)? };
    let axes = (from_end.max(-MAX_RANK)..0).collect();
    let Norm { normalised, mean, deviation } = normalise(patch, node, x, axes)?;
    let normalised = patch.cast(normalised, patch.dtype(scale)?);
    let scaled = op!(patch, Mul(normalised, scale));
    let bias = patch[node].input(2);
    let y = plus_bias(patch, scaled, bias);

    let stash = patch[node].dtype("stash_type").or_no_match()?;
    let inverse_deviation = op!(patch, Reciprocal(deviation));
    let mean = mean.map(|mean| patch.cast(mean, stash));
    let inverse_deviation = patch.cast(inverse_deviation, stash);
    patch.finish_all(&[Some(y), mean, Some(inverse_deviation)])
}

/// GroupNormalization and InstanceNormalization.
pub fn group_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, scale, bias] = patch.operands(node)?;
    // In an instance norm each channel is a group, and Reshape reads 0 as their number.
    let groups = patch[node].int("num_groups").unwrap_or(0);
    let grouped = op!(patch, Reshape(x, [0, groups, -1]));
    let normalised = normalise(patch, node, grouped, vec![-1])?.normalised;
    let shape = op!(patch, Concat([0], patch.size(x, 1), [-1]; axis = 0));
    let by_channel = op!(patch, Reshape(normalised, shape));
    let scaled = op!(patch, Mul(by_channel, op!(patch, Unsqueeze(scale, [1]))));
    let shifted = op!(patch, Add(scaled, op!(patch, Unsqueeze(bias, [1]))));
    let y = op!(patch, Reshape(shifted, op!(patch, Shape(x))));
    patch.finish(y)
}
