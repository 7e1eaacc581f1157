//! Brings QuantizeLinear and DequantizeLinear to where `circle-quantize` can fold them: next to each
//! other, or right after a weight in its final layout.

use graphlathe_ir::{DType, NodeId, Op, ValueId, attrs, op};
use graphlathe_quantize::Parameters;
use graphlathe_rewrite::matchers::transposes::permutation;
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

use crate::passes::axes::{element_count, inverse};
use crate::passes::emit::{reshape, slice};
use crate::passes::matchers::{result_sizes, sizes, slice_runs};
use crate::passes::quantize::parameters_of;

pub const RULES: &[Rule] = &[
    Rule { name: "quantize-weight", roots: &[Op::QuantizeLinear], rewrite: quantize_weight },
    Rule {
        name: "quantize-by-arithmetic",
        roots: &[Op::DequantizeLinear, Op::QuantizeLinear],
        rewrite: by_arithmetic,
    },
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
    let stored = parameters_of(patch, node)?.quantize(&weight).or_no_match()?;
    let stored = patch.add_constant(stored);
    patch.finish(stored)
}

/// The limits of a Clip on integers, with `None` for one that its type never passes.
fn limits(patch: &Patch<'_>, clip: NodeId) -> Rewrite<[Option<f64>; 2]> {
    let (lowest, highest) = patch.dtype(patch.result(clip)?)?.integer_range().or_no_match()?;
    let limit = |input: usize, end: i128| match patch[clip].input(input) {
        Some(limit) => {
            let limit = patch.item(limit).or_no_match()?;
            Ok(if limit == end as f64 { None } else { Some(limit) })
        }
        None => Ok(None),
    };
    Ok([limit(1, lowest)?, limit(2, highest)?])
}

/// A range that is narrower than its type, on a weight that is too large for the folding kernels.
fn clip_weight(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let [low, high] = limits(patch, node)?;
    let stored = patch.constant(x).or_no_match()?;
    matches(stored.dtype().bits() <= 16)?;
    let clip = |x: f64, _, _| x.max(low.unwrap_or(x)).min(high.unwrap_or(f64::MAX));
    let clipped =
        Parameters::per_tensor(stored.dtype(), 1.0, 0).mapped(&stored, stored.dtype(), clip);
    let clipped = patch.add_constant(clipped.or_no_match()?);
    patch.finish(clipped)
}

/// An operator that picks among quantized values, as one on real values between a DequantizeLinear
/// and a QuantizeLinear.
fn among_reals(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [stored] = patch.operands(node)?;
    let quantize = patch.made_by(stored, Op::QuantizeLinear).or_no_match()?;
    let Parameters { scales, zero_points, axis, .. } = parameters_of(patch, quantize)?;
    matches(axis.is_none() && patch[node].outputs().len() == 1)?;
    let [_, scale] = patch.operands(quantize)?;
    let zero = patch[quantize].input(2);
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
    matches(parameters_of(patch, id).is_err())?;
    let [x, scale] = patch.operands(id)?;
    let node = patch[id].clone();
    ensure(node.int("block_size") == Some(0), "it quantizes by blocks")?;
    let mut shape = vec![1; sizes(patch, x)?.len()];
    let length = element_count(&sizes(patch, scale)?);
    if length > 1 {
        let axis = patch.axis(x, node.int("axis").or_no_match()?)?;
        *shape.get_mut(axis as usize).or_decline("its axis is out of range")? = length;
    }
    let mut parameter = |value: ValueId| {
        let wide = patch.cast(value, DType::F32);
        reshape(patch, wide, &shape)
    };
    let scale = parameter(scale);
    let zero = node.input(2).map(parameter);
    let x = patch.cast(x, DType::F32);
    let y = if node.kind() == Op::DequantizeLinear {
        let steps = if let Some(zero) = zero { op!(patch, Sub(x, zero)) } else { x };
        op!(patch, Mul(steps, scale))
    } else {
        let dtype = patch.dtype(patch.result(id)?)?;
        let (low, high) = dtype.integer_range().or_decline("it quantizes to floats")?;
        let steps = op!(patch, Round(op!(patch, Div(x, scale))));
        let shifted = if let Some(zero) = zero { op!(patch, Add(steps, zero)) } else { steps };
        op!(patch, Cast(op!(patch, Clip(shifted, low as f64, high as f64)); to = dtype))
    };
    patch.finish(y)
}

/// An operator that only picks among stored values gives the same on the real ones.
fn dequantize_early(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [picked] = patch.operands(node)?;
    matches(parameters_of(patch, node)?.axis.is_none())?;
    let inner = patch.producer(picked).or_no_match()?;
    let data_inputs = match patch[inner].kind() {
        Op::Concat => patch[inner].inputs().len(),
        // These take elements from elsewhere too, or have several results.
        Op::Pad | Op::Split | Op::Trilu | Op::Where => return Err(Declined::NoMatch),
        op if op.moves_data() || op == Op::MaxPool => 1,
        _ => return Err(Declined::NoMatch),
    };
    matches(data_inputs > 0 && patch[inner].outputs().len() == 1)?;
    let mut reals = Vec::new();
    for index in 0..data_inputs {
        if let Some(stored) = patch[inner].input(index) {
            reals.push((index, patch.emit_like(node, &[(0, stored)], Vec::new())));
        }
    }
    let y = patch.emit_like(inner, &reals, Vec::new());
    patch.finish(y)
}

/// Rearranges the stored weight, and its parameters with it.
fn move_weight(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [real] = patch.operands(id)?;
    let dequantize = patch.made_by(real, Op::DequantizeLinear).or_no_match()?;
    let [stored] = patch.operands(dequantize)?;
    matches(patch.constant(stored).is_some())?;
    let mut inputs = vec![(0, patch.emit_like(id, &[(0, stored)], Vec::new()))];
    let Some(axis) = parameters_of(patch, dequantize)?.axis else {
        let y = patch.emit_like(dequantize, &inputs, Vec::new());
        return patch.finish(y);
    };
    let from = sizes(patch, stored)?;
    let to = result_sizes(patch, id)?;
    let new_axis = match permutation(patch, id) {
        Some(order) => inverse(&order)[axis] as usize,
        None if patch[id].kind() == Op::Slice => {
            let run = slice_runs(patch, id)?[axis];
            for index in 1..patch[dequantize].inputs().len() {
                let all = patch[dequantize].input(index).or_no_match()?;
                inputs.push((index, slice(patch, all, 0, run)));
            }
            axis
        }
        // A reshape must keep the axis whole.
        None => {
            let is_same = |&new: &usize| {
                to[new] == from[axis] && element_count(&to[..new]) == element_count(&from[..axis])
            };
            (0..to.len()).find(is_same).or_no_match()?
        }
    };
    let y = patch.emit_like(dequantize, &inputs, attrs![axis = new_axis as i64]);
    patch.finish(y)
}

fn qlinear(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, x_scale, x_zero, w, w_scale, w_zero, scale, zero] = patch.operands(id)?;
    let node = patch[id].clone();
    let is_conv = patch[id].kind() == Op::QLinearConv;
    let is_per_tensor =
        element_count(&sizes(patch, x_scale)?) == 1 && element_count(&sizes(patch, scale)?) == 1;
    ensure(is_per_tensor, "it has a scale for each row")?;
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
