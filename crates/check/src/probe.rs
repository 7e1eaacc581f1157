//! Extra outputs that reduce values to their largest magnitude, so that no activation is fetched.

use graphlathe_ir::evaluate::Datum;
use graphlathe_ir::{
    BlockId, DType, Graph, Model, NodeId, Op, Operator, Place, Tensor, Type, ValueId, attrs,
};
use itertools::Itertools;

/// The name of every value that is added here.
const NAME: &str = "probe";
/// What a probe gives if its branch was not taken. No magnitude is negative.
const NOT_COMPUTED: f32 = -1.0;

/// Adds an output for each of `values` that can be observed, and returns their positions in `values`.
pub(crate) fn add_probes(model: &mut Model, values: &[ValueId]) -> Vec<usize> {
    let opset = model.opset().unwrap_or(0);
    let graph = &mut model.graph;
    let mut probed = Vec::new();
    // ONNX Runtime starts from the last node that nothing uses. With the first value's probe last,
    // each value is reduced as soon as it is computed, instead of being kept until the end.
    for (index, &value) in values.iter().enumerate().rev() {
        if !can_observe(graph, value) {
            continue;
        }
        let magnitudes = graph.add_op(
            Place::End(graph[value].block()),
            Operator::at(Op::Abs, opset),
            &[value],
            Vec::new(),
            (NAME.into(), Type::of(Some(DType::F32), None)),
        );
        output_maximum(graph, opset, magnitudes);
        probed.push(index);
    }
    probed
}

/// Takes one more reading of a probe into account. A value that was not computed reads as negative.
pub(crate) fn merge(peak: Option<f32>, reading: &Datum) -> Option<f32> {
    let Datum::Tensor(tensor) = reading else { return peak };
    match tensor.item().map(|reading| reading as f32) {
        Some(reading) if reading.is_nan() => Some(f32::INFINITY),
        Some(reading) if reading >= 0.0 => Some(peak.map_or(reading, |peak| peak.max(reading))),
        _ => peak,
    }
}

/// Whether `value` exists, and each subgraph around it can be given another output.
fn can_observe(graph: &Graph, value: ValueId) -> bool {
    if !graph.has_value(value) {
        return false;
    }
    let mut owners = graph.ancestors(graph[value].block()).filter_map(|block| graph[block].owner());
    owners.all(|owner| can_add_result(&graph[owner].op))
}

fn can_add_result(op: &Operator) -> bool {
    // Only Scan has a version 8, which gives all of its results a batch axis.
    matches!(op.id(), Op::If | Op::Loop | Op::Scan)
        && op.schema().is_some_and(|schema| schema.since != 8)
}

/// Makes the largest of `magnitudes` an output of the model, through each block around it. A loop
/// gives one for each trip, so it is reduced again in every block.
fn output_maximum(graph: &mut Graph, opset: i64, magnitudes: ValueId) {
    let block = graph[magnitudes].block();
    let peak = graph.add_op(
        Place::End(block),
        Operator::at(Op::ReduceMax, opset),
        &[magnitudes],
        attrs![keepdims = 0],
        (NAME.into(), Type::scalar(DType::F32)),
    );
    graph.add_output(block, peak, Type::scalar(DType::F32));

    let Some(owner) = graph[block].owner() else { return };
    for other_branch in graph[owner].blocks().filter(|&other| other != block).collect_vec() {
        output_not_computed(graph, opset, other_branch);
    }
    let readings = add_result(graph, owner);
    output_maximum(graph, opset, readings);
}

fn output_not_computed(graph: &mut Graph, opset: i64, branch: BlockId) {
    let constant = graph.add_constant(branch, NAME, Tensor::scalar(NOT_COMPUTED));
    let copy = graph.add_op(
        Place::End(branch),
        Operator::at(Op::Identity, opset),
        &[constant],
        Vec::new(),
        (NAME.into(), Type::scalar(DType::F32)),
    );
    graph.add_output(branch, copy, Type::scalar(DType::F32));
}

/// Gives an If, Loop or Scan the result for the output that its subgraphs have just got.
fn add_result(graph: &mut Graph, owner: NodeId) -> ValueId {
    for attribute in ["scan_output_axes", "scan_output_directions"] {
        if let Some(list) = graph[owner].ints(attribute) {
            let longer = [list, &[0]].concat();
            graph[owner].set_attribute(attribute, longer);
        }
    }
    let result = graph.add_value(graph[owner].block(), NAME, Type::of(Some(DType::F32), None));
    graph.set_result(owner, graph[owner].outputs().len(), Some(result));
    result
}
