//! Folds QuantizeLinear and DequantizeLinear into the types of tensors.
//!
//! First each QuantizeLinear is repeated before the data movement that leads to it, which changes
//! no result. Then one sweep carries each DequantizeLinear forward through data movement, and puts
//! an operator on integers wherever one stands between the two. Any other operator stays in f32
//! between DEQUANTIZE and QUANTIZE, so the result computes what the model says.

mod backward;
mod builder;
mod kernels;
mod layer;
mod parameters;

use graphlathe_ir::{DType, Graph, Model, NodeId, Op, Place, Source, Tensor, Type, ValueId, attrs};
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;

use super::dialect::{self, made_by};
use super::emit::{Run, int32s, sizes};
use builder::Builder;
use kernels::{Kind, activations, kernel, literal, sole_source};
use layer::Layer;
pub use parameters::Parameters;

const RULE: &str = "fold-quantization";

pub fn is_quantized(graph: &Graph, value: ValueId) -> bool {
    graph[value].ty.as_tensor().is_some_and(|tensor| tensor.quantization.is_some())
}

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    let is_marker = |&node: &NodeId| {
        matches!(
            graph[node].kind(),
            Op::DequantizeLinear | Op::DynamicQuantizeLinear | Op::QuantizeLinear
        )
    };
    let markers = graph.nodes(Graph::MAIN).filter(is_marker).collect_vec();
    let Some(&anchor) = markers.first() else { return Ok(()) };
    context.count(RULE, markers.len());
    backward::propagate(graph, markers);
    let nodes = graph.nodes(Graph::MAIN).collect_vec();
    let mut builder = Builder::new(graph, anchor);
    for node in nodes {
        (builder.anchor, builder.place) = (node, Place::Before(node));
        let done = match builder.graph[node].kind() {
            Op::DequantizeLinear => dequantize(&mut builder),
            Op::QuantizeLinear => quantize(&mut builder),
            _ => move_stored(&mut builder).or(Some(())),
        };
        let failed = || format!("Circle has no form for {}", builder.graph.describe(node));
        done.ok_or_else(|| Error::Refused(failed()))?;
    }
    remove_dead(graph);
    let is_float_island = |&node: &NodeId| {
        let reads = graph[node].operands().any(|x| made_by(graph, x, "DEQUANTIZE").is_some());
        let mut users = graph[node].results().flat_map(|result| graph.consumers(result));
        reads && users.any(|user| dialect::name(graph, user) == "QUANTIZE")
    };
    let islands = graph.nodes(Graph::MAIN).filter(is_float_island);
    let islands = islands.map(|node| dialect::name(graph, node)).unique().join(", ");
    if !islands.is_empty() {
        context.note(format!("some of these stay in f32 between quantized tensors: {islands}"));
    }
    Ok(())
}

fn dequantize(builder: &mut Builder<'_>) -> Option<()> {
    let node = builder.graph[builder.anchor].clone();
    let (x, real) = (node.input(0)?, node.output(0)?);
    let parameters = Parameters::of(builder.graph, builder.anchor).ok()?;
    let stored = match (Parameters::on(builder.graph, x), builder.graph.constant(x)) {
        (Some(own), _) if own == parameters => builder.original(x),
        (_, Some(data)) if parameters.axis.is_some() => {
            return by_channel(builder, data, &parameters);
        }
        (_, Some(data)) => builder.constant(x, data, Some(&parameters)),
        (None, None) if builder.graph[x].source() == Source::Input => {
            builder.graph[x].ty = parameters.typed(&builder.graph[x].ty);
            x
        }
        _ => {
            let relabelled = builder.quantized(x, &parameters);
            builder.copy(x, relabelled)?
        }
    };
    builder.emit("DEQUANTIZE", &[stored], Vec::new(), &[real]);
    Some(())
}

/// onert's DEQUANTIZE reads one scale only. These nodes are left dead if the layers that use the
/// weight take it as it is stored.
fn by_channel(builder: &mut Builder<'_>, data: Tensor, parameters: &Parameters) -> Option<()> {
    let real = builder.graph[builder.anchor].output(0)?;
    let mut shape = vec![1; data.shape().len()];
    shape[parameters.axis?] = parameters.scales.len();
    let (ty, whole) =
        (builder.graph[real].ty.clone(), Parameters::per_tensor(parameters.dtype, 1.0, 0));
    let stored = builder.constant(real, data.clone(), Some(&whole));
    let mut steps = builder.value(real, ty.clone());
    builder.emit("DEQUANTIZE", &[stored], Vec::new(), &[steps]);
    if parameters.zero_points.iter().any(|&zero| zero != 0) {
        let zeros = Tensor::from_i64s(DType::F32, &shape, parameters.zero_points.clone())?;
        let (zeros, centred) = (builder.constant(real, zeros, None), builder.value(real, ty));
        steps = builder.emit("SUB", &[steps, zeros], Vec::new(), &[centred]);
    }
    let scales = builder.constant(real, Tensor::new(&shape, parameters.scales.clone()), None);
    builder.emit("MUL", &[steps, scales], Vec::new(), &[real]);
    builder.by_channel.insert(real, (data, parameters.clone()));
    Some(())
}

fn quantize(builder: &mut Builder<'_>) -> Option<()> {
    let node = builder.graph[builder.anchor].clone();
    let (real, result) = (node.input(0)?, node.output(0)?);
    let wanted = Parameters::of(builder.graph, builder.anchor).ok()?;
    if let Some(data) = builder.graph.constant(real) {
        builder.graph.set_weight(result, wanted.quantize(&data)?.into());
        return Some(());
    }
    builder.graph[result].ty = wanted.typed(&builder.graph[result].ty);
    let marker = builder.anchor;
    if let Some(source) = sole_source(builder.graph, real, |kind| kind != Kind::Moves) {
        builder.anchor = source;
        if compute(builder, &wanted, result).is_some() {
            return Some(());
        }
    }
    builder.anchor = marker;
    let stored = builder.stored(real).filter(|&x| builder.graph.constant(x).is_none());
    builder.requantize(stored.unwrap_or(real), result)
}

/// The stored operands of the anchor with their positions, if all are quantized.
fn stored_operands(builder: &Builder<'_>) -> Option<Vec<(usize, ValueId, Parameters)>> {
    let stored = |(index, real): (usize, ValueId)| {
        let stored = builder.stored(real)?;
        Some((index, stored, Parameters::on(builder.graph, stored)?))
    };
    activations(builder.graph, builder.anchor).into_iter().map(stored).collect()
}

/// The anchor's operands, with `stored` in `dtype` in place of the real ones.
fn operands_in(
    builder: &mut Builder<'_>,
    stored: &[(usize, ValueId, Parameters)],
    dtype: DType,
) -> Option<Vec<ValueId>> {
    let mut operands = builder.graph[builder.anchor].operands().collect_vec();
    for (index, x, _) in stored {
        operands[*index] = builder.in_type(*x, dtype)?;
    }
    Some(operands)
}

/// Defines `result` as the anchor's work on integers, if a kernel does that.
fn compute(builder: &mut Builder<'_>, wanted: &Parameters, result: ValueId) -> Option<()> {
    let (id, node) = (builder.anchor, builder.graph[builder.anchor].clone());
    let (kernel, op) = (kernel(builder.graph, id)?, dialect::name(builder.graph, id));
    let stored = stored_operands(builder)?;
    let first = &stored.first()?.2;
    let is_wide = stored.iter().map(|(.., own)| own).chain([wanted]).any(|x| x.dtype == DType::I16);
    let given = if is_wide { DType::I16 } else { first.dtype };
    let layer = if kernel.kind == Kind::Layer { Some(Layer::of(builder)?) } else { None };
    let dtype = layer.as_ref().map_or(kernel.working_type(given), |x| x.working_type(op, given))?;
    (kernel.kind != Kind::Averages || first.same_grid(wanted)).then_some(())?;
    let parameters = wanted.in_type(dtype);
    let mut operands = operands_in(builder, &stored, dtype)?;
    let own = if dtype == wanted.dtype { result } else { builder.quantized(result, &parameters) };
    if let Some(layer) = layer {
        layer.emit(builder, operands[0], own)?;
    } else if op.starts_with("RELU") {
        // onert applies these to integers only as part of another operator.
        let input = first.in_type(dtype);
        let zero = input.quantize(&Tensor::vector(&[0f32]))?;
        operands.push(builder.constant(result, zero, Some(&input)));
        builder.emit("ADD", &operands, attrs![activation = op], &[own]);
    } else {
        builder.emit(op, &operands, node.attributes().to_vec(), &[own]);
    }
    if own == result { Some(()) } else { builder.requantize(own, result) }
}

/// Moves the stored operands of the anchor instead of the real ones, if it only moves data.
fn move_stored(builder: &mut Builder<'_>) -> Option<()> {
    let (id, node) = (builder.anchor, builder.graph[builder.anchor].clone());
    let kernel = kernel(builder.graph, id).filter(|kernel| kernel.kind == Kind::Moves)?;
    let (stored, op) = (stored_operands(builder)?, dialect::name(builder.graph, id));
    let first = &stored.first()?.2;
    let is_plain = node.string("activation").is_none_or(|activation| activation == "NONE");
    (is_plain && stored.iter().all(|(.., own)| own.same_grid(first))).then_some(())?;
    let dtype = kernel.working_type(first.dtype)?;
    let parameters = first.in_type(dtype);
    let mut operands = operands_in(builder, &stored, dtype)?;
    if let Some((index, fill)) = literal(builder.graph, id) {
        let rounded = parameters.quantize(&fill)?;
        // To a maximum, the lowest stored value is as good as the lowest float.
        let user = builder.graph.only_consumer(node.output(0)?);
        let is_pooled =
            user.is_some_and(|user| dialect::name(builder.graph, user) == "MAX_POOL_2D");
        let is_lowest = is_pooled && fill.item() == Some(f32::MIN.into());
        (is_lowest || parameters.dequantize(&rounded)? == fill).then_some(())?;
        operands[index] = builder.constant(operands[index], rounded, Some(&parameters));
    }
    let results = node.results().map(|real| builder.quantized(real, &parameters)).collect_vec();
    if op == "STRIDED_SLICE" {
        gather_slice(builder, &operands, results[0])?;
    } else {
        builder.emit(op, &operands, node.attributes().to_vec(), &results);
    }
    for (real, stored) in node.results().zip(results) {
        builder.emit("DEQUANTIZE", &[stored], Vec::new(), &[real]);
    }
    Some(())
}

/// onert slices no quantized tensors, but it gathers from them.
fn gather_slice(builder: &mut Builder<'_>, operands: &[ValueId], result: ValueId) -> Option<()> {
    let &[mut x, begins, _, strides] = operands else { return None };
    let (begins, strides) = (builder.graph.ints(begins)?, builder.graph.ints(strides)?);
    let (mut shape, to) = (sizes(builder.graph, x).ok()?, sizes(builder.graph, result).ok()?);
    let parameters = Parameters::on(builder.graph, result)?;
    for axis in 0..to.len() {
        if std::mem::replace(&mut shape[axis], to[axis]) != to[axis] {
            let run = Run { start: begins[axis], length: to[axis], step: strides[axis] };
            let indices = builder.constant(result, int32s(&run.positions().collect_vec()), None);
            let ty = parameters.typed(&Type::tensor(parameters.dtype, shape.clone()));
            let part = if shape == to { result } else { builder.value(result, ty) };
            x = builder.emit("GATHER", &[x, indices], attrs![axis = axis as i64], &[part]);
        }
    }
    if x == result { Some(()) } else { builder.copy(x, result).map(drop) }
}
