//! Brings QuantizeLinear and DequantizeLinear to where `circle-quantize` can fold them: next to each
//! other, or right after a weight in its final layout.

use graphlathe_ir::{DType, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::matchers::transposes::permutation;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use crate::passes::emit::{count, inverse, reshape, sizes, slice};
use crate::passes::quantize::Parameters;
use crate::passes::regroup::runs;

const BOTH: &[Op] = &[Op::DequantizeLinear, Op::QuantizeLinear];

pub const RULES: &[Rule] = &[
    Rule { name: "quantize-weight", roots: &[Op::QuantizeLinear], rewrite: quantize_weight },
    Rule { name: "quantize-by-arithmetic", roots: BOTH, rewrite: by_arithmetic },
    Rule { name: "clip-weight", roots: &[Op::Clip], rewrite: clip_weight },
    Rule {
        name: "pick-among-reals",
        roots: &[Op::Clip, Op::Gather, Op::MaxPool, Op::Slice, Op::Transpose],
        rewrite: among_reals,
    },
    Rule { name: "dequantize-early", roots: &[Op::DequantizeLinear], rewrite: dequantize_early },
    Rule {
        name: "move-quantized-weight",
        roots: &[Op::Reshape, Op::Slice, Op::Transpose],
        rewrite: move_weight,
    },
    Rule { name: "split-qlinear", roots: &[Op::QLinearConv, Op::QLinearMatMul], rewrite: qlinear },
];

fn quantize_weight(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let weight = patch.constant(x).or_no_match()?;
    let stored = Parameters::of(patch, node)?.quantize(&weight).or_no_match()?;
    let stored = patch.add_constant(stored);
    patch.finish(stored)
}

/// The limits of a Clip on integers, with `None` for one that its type never passes.
fn limits(patch: &Patch<'_>, clip: NodeId) -> Rewrite<[Option<f64>; 2]> {
    let (lowest, highest) = patch.dtype(patch.result(clip)?)?.integer_range().or_no_match()?;
    let limit = |input: usize, end: i128| match patch[clip].input(input) {
        Some(limit) => Ok(Some(patch.item(limit).or_no_match()?).filter(|&x| x != end as f64)),
        None => Ok(None),
    };
    Ok([limit(1, lowest)?, limit(2, highest)?])
}

/// A range that is narrower than its type, on a weight that is too large for the folding kernels.
fn clip_weight(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], [low, high]) = (patch.operands(node)?, limits(patch, node)?);
    let stored = patch.constant(x).filter(|stored| stored.dtype().bits() <= 16).or_no_match()?;
    let clip = |x: f64, _, _| x.max(low.unwrap_or(x)).min(high.unwrap_or(f64::MAX));
    let clipped =
        Parameters::per_tensor(stored.dtype(), 1.0, 0).mapped(&stored, stored.dtype(), clip);
    let clipped = patch.add_constant(clipped.or_no_match()?);
    patch.finish(clipped)
}

/// An operator that picks among quantized values, as one on real values between the two markers.
fn among_reals(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [stored] = patch.operands(node)?;
    let quantize = patch.made_by(stored, Op::QuantizeLinear).or_no_match()?;
    let Parameters { scales, zero_points, axis, .. } = Parameters::of(patch, quantize)?;
    matches(axis.is_none() && patch[node].outputs().len() == 1)?;
    let ([_, scale], zero) = (patch.operands(quantize)?, patch[quantize].input(2));
    let real = op!(patch, DequantizeLinear(stored, scale, zero));
    let picked = if patch[node].kind() == Op::Clip {
        let to_real = |limit: f64| (limit - zero_points[0] as f64) * f64::from(scales[0]);
        let [low, high] = limits(patch, node)?
            .map(|limit| limit.map(|limit| patch.number(Some(DType::F32), to_real(limit))));
        op!(patch, Clip(real, low, high))
    } else {
        patch.emit_like(node, &[(0, real)], Vec::new())
    };
    let y = patch.emit_like(quantize, &[(0, picked)], Vec::new());
    patch.finish(y)
}

/// For what no tensor type describes, such as computed parameters, or an activation by channel.
fn by_arithmetic(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    matches(Parameters::of(patch, id).is_err())?;
    let ([x, scale], node) = (patch.operands(id)?, patch[id].clone());
    ensure(node.int("block_size") == Some(0), "it quantizes by blocks")?;
    let mut shape = vec![1; sizes(patch, x)?.len()];
    if let length @ 2.. = count(&sizes(patch, scale)?) {
        let axis = patch.axis(x, node.int("axis").or_no_match()?)?;
        *shape.get_mut(axis as usize).or_decline("its axis is out of range")? = length;
    }
    let mut parameter = |value: ValueId| {
        let wide = patch.cast(value, DType::F32);
        reshape(patch, wide, &shape)
    };
    let (scale, zero) = (parameter(scale), node.input(2).map(parameter));
    let x = patch.cast(x, DType::F32);
    let y = if node.kind() == Op::DequantizeLinear {
        op!(patch, Mul(zero.map_or(x, |zero| op!(patch, Sub(x, zero))), scale))
    } else {
        let dtype = patch.dtype(patch.result(id)?)?;
        let (low, high) = dtype.integer_range().or_decline("it quantizes to floats")?;
        let steps = op!(patch, Round(op!(patch, Div(x, scale))));
        let shifted = zero.map_or(steps, |zero| op!(patch, Add(steps, zero)));
        op!(patch, Cast(op!(patch, Clip(shifted, low as f64, high as f64)); to = dtype))
    };
    patch.finish(y)
}

/// An operator that only picks among stored values gives the same on the real ones.
fn dequantize_early(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [picked] = patch.operands(node)?;
    matches(Parameters::of(patch, node)?.axis.is_none())?;
    let inner = patch.producer(picked).or_no_match()?;
    let data = match patch[inner].kind() {
        Op::Concat => patch[inner].inputs().len(),
        Op::Pad | Op::Split | Op::Trilu | Op::Where => 0,
        kind => usize::from(kind.moves_data() || kind == Op::MaxPool),
    };
    matches(data > 0 && patch[inner].outputs().len() == 1)?;
    let operands = patch[inner].inputs()[..data].iter().copied().enumerate().collect_vec();
    let real = operands.into_iter().filter_map(|(index, stored)| {
        Some((index, patch.emit_like(node, &[(0, stored?)], Vec::new())))
    });
    let real = real.collect_vec();
    let y = patch.emit_like(inner, &real, Vec::new());
    patch.finish(y)
}

/// Rearranges the stored weight, and its parameters with it.
fn move_weight(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [real] = patch.operands(id)?;
    let dequantize = patch.made_by(real, Op::DequantizeLinear).or_no_match()?;
    let [stored] = patch.operands(dequantize)?;
    matches(patch.constant(stored).is_some())?;
    let mut inputs = vec![(0, patch.emit_like(id, &[(0, stored)], Vec::new()))];
    let Some(axis) = Parameters::of(patch, dequantize)?.axis else {
        let y = patch.emit_like(dequantize, &inputs, Vec::new());
        return patch.finish(y);
    };
    let (from, to) = (sizes(patch, stored)?, sizes(patch, patch.result(id)?)?);
    let moved = match permutation(patch, id) {
        Some(order) => inverse(&order)[axis] as usize,
        None if patch[id].kind() == Op::Slice => {
            let run = runs(patch, id)?.1[axis];
            for index in 1..patch[dequantize].inputs().len() {
                let all = patch[dequantize].input(index).or_no_match()?;
                inputs.push((index, slice(patch, all, 0, run)));
            }
            axis
        }
        None => {
            let is_same =
                |&new: &usize| to[new] == from[axis] && count(&to[..new]) == count(&from[..axis]);
            (0..to.len()).find(is_same).or_no_match()?
        }
    };
    let y = patch.emit_like(dequantize, &inputs, attrs![axis = moved as i64]);
    patch.finish(y)
}

fn qlinear(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, x_scale, x_zero, w, w_scale, w_zero, scale, zero] = patch.operands(id)?;
    let (node, is_conv) = (patch[id].clone(), patch[id].kind() == Op::QLinearConv);
    ensure(
        count(&sizes(patch, x_scale)?) == 1 && count(&sizes(patch, scale)?) == 1,
        "it has a scale for each row",
    )?;
    let x = op!(patch, DequantizeLinear(x, x_scale, x_zero));
    let w = op!(patch, DequantizeLinear(w, w_scale, w_zero; axis = if is_conv { 0 } else { -1 }));
    let real = if is_conv {
        let bias = node.input(8).map(|bias| {
            op!(patch, Mul(patch.cast(bias, DType::F32), op!(patch, Mul(x_scale, w_scale))))
        });
        patch.emit(Op::Conv, vec![x.into(), w.into(), bias.into()], node.attributes().to_vec())
    } else {
        op!(patch, MatMul(x, w))
    };
    let y = op!(patch, QuantizeLinear(real, scale, zero));
    patch.finish(y)
}
