//! Normalisations. Their statistics are computed in the stash type.

use graphlathe_ir::{DType, NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite};

use crate::halves::widen_half;

/// The normalised values in the type of `x`, the mean, and the standard deviation.
pub fn standardize(
    patch: &mut Patch<'_>,
    node: NodeId,
    x: ValueId,
    axes: Vec<i64>,
) -> Rewrite<(ValueId, Option<ValueId>, ValueId)> {
    let (dtype, stash) = (patch.dtype(x)?, patch[node].dtype("stash_type").unwrap_or(DType::F32));
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    // A stash type never narrows: runtimes normalise f64 in f64.
    let wide = patch.cast(x, if dtype.bits() > stash.bits() { dtype } else { stash });
    let (centred, mean) = if patch[node].kind() == Op::RMSNormalization {
        (wide, None)
    } else {
        let (centred, mean) = centre(patch, wide, &axes);
        (centred, Some(mean))
    };
    let variance = op!(patch, ReduceMean(op!(patch, Mul(centred, centred)), axes));
    let deviation = op!(patch, Sqrt(op!(patch, Add(variance, epsilon))));
    let normalised = op!(patch, Div(centred, deviation));
    Ok((patch.cast(normalised, dtype), mean, deviation))
}

/// `x` less its mean, and that mean.
///
/// The mean is taken out twice. Its rounding error is all that is left of a constant row, and the
/// division by the deviation would raise that to ±1.
fn centre(patch: &mut Patch<'_>, x: ValueId, axes: &[i64]) -> (ValueId, ValueId) {
    let mean = op!(patch, ReduceMean(x, axes.to_vec()));
    let rough = op!(patch, Sub(x, mean));
    let error = op!(patch, ReduceMean(rough, axes.to_vec()));
    (op!(patch, Sub(rough, error)), mean)
}

pub fn mean_variance(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], axes) = (patch.operands(node)?, patch[node].ints("axes").or_no_match()?.to_vec());
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    let wide = widen_half(patch, x)?;
    let (centred, _) = centre(patch, wide, &axes);
    let variance = op!(patch, ReduceMean(op!(patch, Mul(centred, centred)), axes));
    let y = op!(patch, Div(centred, op!(patch, Add(op!(patch, Sqrt(variance)), epsilon))));
    let y = patch.cast(y, patch.dtype(x)?);
    patch.finish(y)
}

pub fn layer_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, scale] = patch.operands(node)?;
    let axis = patch[node].int("axis").or_no_match()?;
    let first = if axis < 0 { axis } else { axis - patch.rank(x)? };
    let (normalised, mean, deviation) = standardize(patch, node, x, (first.max(-64)..0).collect())?;
    let normalised = patch.cast(normalised, patch.dtype(scale)?);
    let scaled = op!(patch, Mul(normalised, scale));
    let y = patch[node].input(2).map_or(scaled, |bias| op!(patch, Add(scaled, bias)));
    let stash = patch[node].dtype("stash_type").or_no_match()?;
    let statistics = [mean, Some(op!(patch, Reciprocal(deviation)))];
    let [mean, inverse] =
        statistics.map(|statistic| statistic.map(|value| patch.cast(value, stash)));
    patch.finish_all(&[Some(y), mean, inverse])
}

pub fn group_norm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, scale, bias] = patch.operands(node)?;
    // In an instance norm each channel is a group, and Reshape reads 0 as their number.
    let groups = patch[node].int("num_groups").unwrap_or(0);
    let grouped = op!(patch, Reshape(x, [0, groups, -1]));
    let (normalised, ..) = standardize(patch, node, grouped, vec![-1])?;
    let by_channel =
        op!(patch, Reshape(normalised, op!(patch, Concat([0], patch.size(x, 1), [-1]; axis = 0))));
    let scaled = op!(patch, Mul(by_channel, op!(patch, Unsqueeze(scale, [1]))));
    let shifted = op!(patch, Add(scaled, op!(patch, Unsqueeze(bias, [1]))));
    let y = op!(patch, Reshape(shifted, op!(patch, Shape(x))));
    patch.finish(y)
}
