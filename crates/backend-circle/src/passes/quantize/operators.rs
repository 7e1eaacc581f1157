//! Puts operators on stored values. Each function gives `None` if no kernel does its node's work, and
//! what it has added by then is left dead.

use graphlathe_ir::{DType, Graph, NodeId, Tensor, Type, ValueId, attrs};
use graphlathe_quantize::Parameters;
use itertools::Itertools;

use super::kernels::{Kind, Literal, activations, kernel, literal};
use super::layer::Layer;
use super::sweep::Sweep;
use crate::opcode::{NO_ACTIVATION, Opcode};
use crate::passes::axes::Run;
use crate::passes::emit::int32s;
use crate::passes::matchers::sizes;

/// What one of a node's real operands is dequantized from.
struct StoredOperand {
    /// Its position among the node's inputs.
    index: usize,
    value: ValueId,
    parameters: Parameters,
}

/// `None` unless all activations of `node` are dequantized.
fn stored_operands(sweep: &Sweep<'_>, node: NodeId) -> Option<Vec<StoredOperand>> {
    let mut operands = Vec::new();
    for (index, real) in activations(&sweep[node]) {
        let value = sweep.stored(real)?;
        operands.push(StoredOperand {
            index,
            value,
            parameters: Parameters::of_value(sweep, value)?,
        });
    }
    Some(operands)
}

/// The operands of `node`, with `stored` in `dtype` in place of the real ones.
fn operands_in(
    sweep: &mut Sweep<'_>,
    node: NodeId,
    stored: &[StoredOperand],
    dtype: DType,
) -> Option<Vec<ValueId>> {
    let mut operands = sweep[node].operands().collect_vec();
    for operand in stored {
        operands[operand.index] = sweep.in_type(operand.value, dtype)?;
    }
    Some(operands)
}

/// Defines `result`, which has the parameters `wanted`, as the work of `node` on integers.
pub fn compute_on_integers(
    sweep: &mut Sweep<'_>,
    node: NodeId,
    wanted: &Parameters,
    result: ValueId,
) -> Option<()> {
    let opcode = Opcode::of(&sweep[node])?;
    let kernel = kernel(sweep, node)?;
    let stored = stored_operands(sweep, node)?;
    let first = &stored.first()?.parameters;
    if kernel.kind == Kind::Averages && !first.same_grid(wanted) {
        return None;
    }
    let layer = if kernel.kind == Kind::Layer { Some(Layer::of(sweep, node)?) } else { None };

    let needs_16_bits = wanted.dtype == DType::I16
        || stored.iter().any(|operand| operand.parameters.dtype == DType::I16);
    let given = if needs_16_bits { DType::I16 } else { first.dtype };
    let dtype = match &layer {
        Some(layer) => layer.working_type(given)?,
        None => kernel.working_type(given)?,
    };

    let mut operands = operands_in(sweep, node, &stored, dtype)?;
    let computed = if dtype == wanted.dtype {
        result
    } else {
        sweep.quantized_value(result, &wanted.in_type(dtype))
    };
    if let Some(layer) = layer {
        layer.define(sweep, operands[0], computed)?;
    } else if matches!(opcode, Opcode::RELU | Opcode::RELU6) {
        // onert applies these to integers only as part of another operator.
        let input = first.in_type(dtype);
        let zero = input.quantize(&Tensor::vector(&[0f32]))?;
        operands.push(sweep.quantized_constant(result, zero, &input));
        sweep.define(Opcode::ADD, &operands, attrs![activation = opcode.name()], &[computed]);
    } else {
        sweep.define(opcode, &operands, sweep[node].attributes().to_vec(), &[computed]);
    }
    if computed == result { Some(()) } else { sweep.requantize(computed, result) }
}

/// If `node` only moves data, has it move its stored operands, and dequantizes its results.
pub fn move_stored(sweep: &mut Sweep<'_>, node: NodeId) -> Option<()> {
    let opcode = Opcode::of(&sweep[node])?;
    let kernel = kernel(sweep, node)?;
    let has_activation = sweep[node].string("activation").is_some_and(|name| name != NO_ACTIVATION);
    if kernel.kind != Kind::Moves || has_activation {
        return None;
    }
    let stored = stored_operands(sweep, node)?;
    let first = &stored.first()?.parameters;
    if !stored.iter().all(|operand| operand.parameters.same_grid(first)) {
        return None;
    }
    let dtype = kernel.working_type(first.dtype)?;
    let parameters = first.in_type(dtype);

    let mut operands = operands_in(sweep, node, &stored, dtype)?;
    if let Some(Literal { index, data }) = literal(sweep, node) {
        let rounded = parameters.quantize(&data)?;
        if !pads_for_max_pool(sweep, node, &data) && parameters.dequantize(&rounded)? != data {
            return None;
        }
        operands[index] = sweep.quantized_constant(operands[index], rounded, &parameters);
    }
    let reals = sweep[node].results().collect_vec();
    let results = reals.iter().map(|&real| sweep.quantized_value(real, &parameters)).collect_vec();
    if opcode == Opcode::STRIDED_SLICE {
        slice_by_gathering(sweep, &operands, results[0])?;
    } else {
        sweep.define(opcode, &operands, sweep[node].attributes().to_vec(), &results);
    }
    for (real, stored) in reals.into_iter().zip(results) {
        sweep.define(Opcode::DEQUANTIZE, &[stored], Vec::new(), &[real]);
    }
    Some(())
}

/// Whether `fill` is the lowest float and only a maximum reads it. The lowest stored value is as good.
fn pads_for_max_pool(graph: &Graph, node: NodeId, fill: &Tensor) -> bool {
    let user = graph[node].output(0).and_then(|result| graph.only_consumer(result));
    let is_pooled = user.is_some_and(|user| Opcode::of(&graph[user]) == Some(Opcode::MAX_POOL_2D));
    is_pooled && fill.item() == Some(f32::MIN.into())
}

/// onert slices no quantized tensors, but it gathers from them.
fn slice_by_gathering(sweep: &mut Sweep<'_>, operands: &[ValueId], result: ValueId) -> Option<()> {
    let &[mut x, begins, _, strides] = operands else { return None };
    let begins = sweep.ints(begins)?;
    let strides = sweep.ints(strides)?;
    let mut shape = sizes(sweep, x).ok()?;
    let to = sizes(sweep, result).ok()?;
    let parameters = Parameters::of_value(sweep, result)?;
    for axis in 0..to.len() {
        if shape[axis] == to[axis] {
            continue;
        }
        shape[axis] = to[axis];
        let run = Run { start: begins[axis], length: to[axis], step: strides[axis] };
        let indices = sweep.new_constant(result, int32s(&run.positions().collect_vec()));
        let ty = parameters.typed(&Type::tensor(parameters.dtype, shape.clone()));
        let part = if shape == to { result } else { sweep.new_value(result, ty) };
        sweep.define(Opcode::GATHER, &[x, indices], attrs![axis = axis as i64], &[part]);
        x = part;
    }
    if x == result { Some(()) } else { sweep.copy(x, result) }
}
