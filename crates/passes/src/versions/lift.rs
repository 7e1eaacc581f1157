//! From any version of an operator to the newest, with the same meaning.

use graphlathe_ir::dialect::Schema;
use graphlathe_ir::{AttrValue, Graph, Node, NodeId, Op, Operand, Operator, Tensor, ValueId, op};
use graphlathe_rewrite::{Legality, Matching, OrDecline, Patch, Rewrite, engine, matches};

use super::batched_scan::{is_batched_scan, nest};
use super::draft::{Draft, Form, Input, moves};
use crate::halves::widen_half;

/// The coefficients that HammingWindow had before it took them as attributes.
pub const OLD_HAMMING: [(&str, f32); 2] = [("alpha", 25.0 / 46.0), ("beta", 21.0 / 46.0)];

/// Before MeanVarianceNormalization took an epsilon, the standard added 1e-9 and ONNX Runtime
/// nothing. This gives the runtime's results, and the standard's zeros where those would be NaN.
pub const OLD_MVN_EPSILON: f32 = f32::MIN_POSITIVE;

/// Whether a node takes several once lifted, and so is best left while the opset allows it.
pub fn can_wait(graph: &Graph, node: NodeId) -> bool {
    flattens(graph, node) || is_batched_scan(graph, node)
}

/// A node that no newer version can express stays as it is.
pub fn lift(graph: &mut Graph, node: NodeId, legality: &Legality) {
    let Some(old) = graph[node].op.schema() else { return };
    if is_batched_scan(graph, node) {
        nest(graph, node);
        return;
    }
    let spell_out: Option<fn(&mut Patch<'_>, NodeId) -> Rewrite> = match (old.op, old.since) {
        _ if flattens(graph, node) => Some(flattened_softmax),
        (Op::Attention, ..24) if has_short_mask(graph, &graph[node]) => Some(broadcast_mask),
        (Op::BatchNormalization, ..9) if !graph[node].flag("spatial") => {
            Some(batch_norm_by_element)
        }
        (Op::GroupNormalization, ..21) => Some(per_group_parameters),
        (Op::Resize, ..11)
            if graph[node].string("mode") == Some("nearest") && rounding(graph, node).is_none() =>
        {
            Some(nearest_both_ways)
        }
        _ => None,
    };
    if let Some(rule) = spell_out {
        engine::once(graph, legality, node, "canonicalize", rule);
    } else if let Some(draft) = one_node(graph, node, old) {
        draft.apply(graph, node);
    }
}

fn one_node(graph: &Graph, id: NodeId, old: &Schema) -> Option<Draft> {
    let node = &graph[id];
    let name = match old.op {
        Op::Scatter => Op::ScatterElements,
        Op::Upsample => Op::Resize,
        name => name,
    };
    let mut draft = Draft::new(graph, id, Operator::from(name).schema()?);
    for moved in moves(old.op).filter(|moved| old.since < moved.since) {
        // DFT's default axis changed with the move.
        let default = if old.op == Op::DFT { node.attribute(moved.attribute) } else { None };
        if let Some(value) = draft.take_attribute(moved.attribute).or(default.cloned()) {
            *draft.input(moved.input) = as_input(graph, node, &value, moved.form)?;
        }
    }
    match (old.op, old.since) {
        (Op::BatchNormalization, ..14) => {
            let trains = node.outputs().len() > 1;
            if trains {
                return None;
            }
            draft.take_attribute("spatial");
        }
        (Op::Dropout, ..12) if graph.uses_result(id, 1) => return None,
        (Op::GridSample, ..20) => {
            draft.set_attribute("mode", node.string("mode")?.trim_start_matches("bi"))
        }
        (Op::HammingWindow, ..29) => {
            OLD_HAMMING.iter().for_each(|&(name, value)| draft.set_attribute(name, value))
        }
        (Op::MeanVarianceNormalization, ..29) => draft.set_attribute("epsilon", OLD_MVN_EPSILON),
        (Op::Resize | Op::Upsample, ..11) => {
            draft.inputs.insert(1, Input::Absent);
            draft.set_attribute("coordinate_transformation_mode", "asymmetric");
            if node.string("mode") == Some("nearest") {
                draft.set_attribute(
                    "nearest_mode",
                    if old.op == Op::Upsample { "floor" } else { rounding(graph, id)? },
                );
            }
        }
        (Op::Resize, _) => {
            if node.string("coordinate_transformation_mode") == Some("tf_half_pixel_for_nn") {
                return None;
            }
            let empty =
                |value: ValueId| graph[value].ty.fixed_shape().is_some_and(|shape| shape == [0]);
            (1..4)
                .filter(|&index| node.input(index).is_some_and(empty))
                .for_each(|index| *draft.input(index) = Input::Absent);
        }
        (Op::RoiAlign, ..16) => {
            draft.set_attribute("coordinate_transformation_mode", "output_half_pixel")
        }
        (Op::Softmax | Op::LogSoftmax | Op::Hardmax, ..13) => {
            draft.set_attribute("axis", node.int("axis")?)
        }
        _ => {}
    }
    draft.check(graph, id).ok()
}

fn as_input(graph: &Graph, node: &Node, value: &AttrValue, form: Form) -> Option<Input> {
    Some(Input::Constant(match (value, form) {
        // As an attribute, an empty list meant the same as none.
        (AttrValue::Ints(ints), _) if ints.is_empty() && node.op.id() == Op::Squeeze => {
            return Some(Input::Absent);
        }
        (AttrValue::Ints(ints), _) => Tensor::vector(ints),
        (AttrValue::Floats(floats), _) => Tensor::vector(floats),
        (AttrValue::Int(int), Form::IntVector) => Tensor::vector(&[*int]),
        (AttrValue::Int(int), _) => Tensor::scalar(*int),
        (AttrValue::Float(float), Form::Element) => {
            Tensor::from_f64s(graph[node.input(0)?].ty.dtype()?, &[], [(*float).into()])?
        }
        (AttrValue::Float(float), _) => Tensor::scalar(*float),
        _ => return None,
    }))
}

/// Whether the axes from `axis` on amount to `axis` alone, as both meanings of Softmax then agree.
pub fn spans_last_axis(graph: &Graph, node: NodeId) -> bool {
    let later_are_ones = || {
        let x = graph[node].input(0)?;
        let axis = usize::try_from(graph.axis(x, graph[node].int("axis")?).ok()?).ok()?;
        Some(graph[x].ty.shape()?.get(axis + 1..)?.iter().all(|dim| dim.is(1)))
    };
    graph[node].int("axis") == Some(-1) || later_are_ones() == Some(true)
}

/// Whether this is an old Softmax over several axes, which takes four nodes from opset 13 on.
pub fn flattens(graph: &Graph, node: NodeId) -> bool {
    let is_old = |old: &Schema| {
        matches!(old.op, Op::Softmax | Op::LogSoftmax | Op::Hardmax) && old.since < 13
    };
    graph[node].op.schema().is_some_and(is_old) && !spans_last_axis(graph, node)
}

fn flattened_softmax(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], name) = (patch.operands(node)?, patch[node].op.id());
    let rows = op!(patch, Flatten(x; axis = patch[node].int("axis").or_no_match()?));
    let normalised = patch.emit(name, vec![rows.into()], Vec::new());
    let result = op!(patch, Reshape(normalised, op!(patch, Shape(x)); allowzero = 1));
    patch.finish(result)
}

/// Whether an Attention's mask has a fixed width that may be less than the number of keys.
/// Version 23 broadcasts such a mask, and later ones pad it.
pub fn has_short_mask(graph: &Graph, node: &Node) -> bool {
    let size = |input: usize, from_end: usize| {
        graph[node.input(input)?].ty.shape()?.iter().nth_back(from_end)?.fixed()
    };
    let cached = if node.input(4).is_some() { size(4, 1) } else { Some(0) };
    match (size(3, 0), size(1, 1), cached) {
        (Some(width), Some(new), Some(cached)) => width < new.saturating_add(cached),
        (width, ..) => width == Some(1),
    }
}

fn broadcast_mask(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([_, k, _, mask], node) = (patch.operands(id)?, patch[id].clone());
    let mut keys = patch.size(k, -2);
    if let Some(past) = node.input(4) {
        keys = op!(patch, Add(keys, patch.size(past, -2)));
    }
    let mut inputs: Vec<Operand> = node.inputs().iter().map(|&input| input.into()).collect();
    inputs[3] = op!(patch, Expand(mask, keys)).into();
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
    let operands: [ValueId; 5] = patch.operands(node)?;
    let dtype = patch.dtype(operands[0])?;
    let [x, gain, bias, mean, variance] = operands.map(|operand| widen_half(patch, operand));
    let epsilon = f64::from(patch[node].float("epsilon").or_no_match()?);
    let scale = op!(patch, Div(gain?, op!(patch, Sqrt(op!(patch, Add(variance?, epsilon))))));
    let shift = op!(patch, Sub(bias?, op!(patch, Mul(mean?, scale))));
    let y = op!(patch, Add(op!(patch, Mul(x?, scale)), shift));
    let y = patch.cast(y, dtype);
    patch.finish(y)
}

/// Version 18 had one scale and bias for each group, and later ones have them for each channel.
fn per_group_parameters(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, scale, bias] = patch.operands(node)?;
    let groups = patch[node].int("num_groups").or_no_match()?;
    matches(groups > 0)?;
    let each = op!(patch, Div(op!(patch, Shape(x; start = 1, end = 2)), [groups]));
    let [scale, bias] = [scale, bias].map(|parameter| {
        op!(patch, Reshape(op!(patch, Expand(op!(patch, Unsqueeze(parameter, [1])), each)), [-1]))
    });
    let attributes = patch[node].attributes().to_vec();
    let result =
        patch.emit(Op::GroupNormalization, vec![x.into(), scale.into(), bias.into()], attributes);
    patch.finish(result)
}

/// Version 10 of Resize does not say how it rounds. ONNX Runtime rounds down along an axis that
/// grows and up along one that shrinks. `None` if both may occur.
fn rounding(graph: &Graph, node: NodeId) -> Option<&'static str> {
    let scales = graph.constant(graph[node].input(1)?)?.to_f64s()?;
    if scales.iter().all(|&scale| scale >= 1.0) {
        Some("floor")
    } else if scales.iter().all(|&scale| scale <= 1.0) {
        Some("ceil")
    } else {
        None
    }
}

fn nearest_both_ways(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [mut x, scales] = patch.operands(node)?;
    for (clamp, mode) in [(Op::Min, "ceil"), (Op::Max, "floor")] {
        let scales = patch.emit(clamp, vec![scales.into(), 1.0.into()], Vec::new());
        x = op!(patch, Resize(x, None, scales; coordinate_transformation_mode = "asymmetric", nearest_mode = mode));
    }
    patch.finish(x)
}
