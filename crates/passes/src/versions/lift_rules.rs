//! Old versions whose meaning takes several canonical nodes.

use graphlathe_ir::dialect::Schema;
use graphlathe_ir::{Graph, NodeId, Op, Operand, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, matches};

use super::differences::{has_short_mask, is_flattening_softmax};
use crate::halves::widen_half;

type LiftRule = fn(&mut Patch<'_>, NodeId) -> Rewrite;

/// The rule that lifts this node at version `old`; `None` if one node is enough.
pub fn rule_for(graph: &Graph, id: NodeId, old: &Schema) -> Option<LiftRule> {
    let node = &graph[id];
    match (old.op, old.since) {
        _ if is_flattening_softmax(graph, id) => Some(flattening_softmax),
        (Op::Attention, ..24) if has_short_mask(graph, node) => Some(broadcast_mask),
        (Op::BatchNormalization, ..9) if !node.flag("spatial") => Some(batch_norm_by_element),
        (Op::GroupNormalization, ..21) => Some(per_group_parameters),
        (Op::Resize, ..11) if may_round_both_ways(graph, id) => Some(shrink_then_grow),
        _ => None,
    }
}

/// Before version 13, Softmax and its siblings flatten their input to a matrix at `axis`.
fn flattening_softmax(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let axis = patch[node].int("axis").or_no_match()?;
    let rows = op!(patch, Flatten(x; axis = axis));
    let normalised = patch.emit(patch[node].op.id(), vec![rows.into()], Vec::new());
    let result = op!(patch, Reshape(normalised, op!(patch, Shape(x)); allowzero = 1));
    patch.finish(result)
}

/// Version 23 of Attention broadcasts a short mask over the keys, which later versions would pad.
fn broadcast_mask(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [_, k, _, mask] = patch.operands(id)?;
    let node = patch[id].clone();
    let mut key_count = patch.size(k, -2);
    if let Some(past) = node.input(4) {
        key_count = op!(patch, Add(key_count, patch.size(past, -2)));
    }
    let mut inputs: Vec<Operand> = node.inputs().iter().map(|&input| input.into()).collect();
    inputs[3] = op!(patch, Expand(mask, key_count)).into();
    let attributes = node.attributes().to_vec();
    let results = patch.emit_results(Op::Attention, inputs, attributes, node.outputs().len());
    for (old, new) in node.outputs().iter().zip(results) {
        match *old {
            Some(old) => patch.replace(old, new)?,
            None => patch.leave_out(new),
        }
    }
    Ok(())
}

/// With `spatial=0` the parameters have the shape of one item of the batch, and so broadcast.
fn batch_norm_by_element(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    matches(patch[node].outputs().len() == 1)?;
    let mut operands = patch.operands::<5>(node)?;
    let dtype = patch.dtype(operands[0])?;
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    for operand in &mut operands {
        *operand = widen_half(patch, *operand)?;
    }
    let [x, gain, bias, mean, variance] = operands;
    let deviation = op!(patch, Sqrt(op!(patch, Add(variance, epsilon))));
    let scale = op!(patch, Div(gain, deviation));
    let shift = op!(patch, Sub(bias, op!(patch, Mul(mean, scale))));
    let y = op!(patch, Add(op!(patch, Mul(x, scale)), shift));
    let y = patch.cast(y, dtype);
    patch.finish(y)
}

/// Version 18 had one scale and bias for each group, and later ones have them for each channel.
fn per_group_parameters(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, scale, bias] = patch.operands(node)?;
    let groups = patch[node].int("num_groups").or_no_match()?;
    matches(groups > 0)?;
    let channels = op!(patch, Shape(x; start = 1, end = 2));
    let group_size = op!(patch, Div(channels, [groups]));
    let [scale, bias] = [scale, bias].map(|per_group| {
        let column = op!(patch, Unsqueeze(per_group, [1]));
        op!(patch, Reshape(op!(patch, Expand(column, group_size)), [-1]))
    });
    let attributes = patch[node].attributes().to_vec();
    let result =
        patch.emit(Op::GroupNormalization, vec![x.into(), scale.into(), bias.into()], attributes);
    patch.finish(result)
}

/// Version 10 of Resize does not say how it rounds. ONNX Runtime rounds down along an axis that
/// grows and up along one that shrinks. `None` if both may occur.
pub fn nearest_mode_of_version_10(graph: &Graph, node: NodeId) -> Option<&'static str> {
    let scales = graph.constant(graph[node].input(1)?)?.to_f64s()?;
    if scales.iter().all(|&scale| scale >= 1.0) {
        Some("floor")
    } else if scales.iter().all(|&scale| scale <= 1.0) {
        Some("ceil")
    } else {
        None
    }
}

fn may_round_both_ways(graph: &Graph, resize: NodeId) -> bool {
    graph[resize].string("mode") == Some("nearest")
        && nearest_mode_of_version_10(graph, resize).is_none()
}

/// One Resize for the axes that shrink, and one for those that grow, each with its own rounding.
fn shrink_then_grow(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [mut x, scales] = patch.operands(node)?;
    for (clamp, mode) in [(Op::Min, "ceil"), (Op::Max, "floor")] {
        let scales = patch.emit(clamp, vec![scales.into(), 1.0.into()], Vec::new());
        x = op!(patch, Resize(
            x, None, scales; coordinate_transformation_mode = "asymmetric", nearest_mode = mode
        ));
    }
    patch.finish(x)
}
