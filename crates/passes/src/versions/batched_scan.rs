//! Version 8 of Scan, which runs once for each item of a batch, as a Scan within a Scan.
//!
//! A patch cannot build subgraphs, so this edits the graph itself, once all checks have passed. The
//! new nodes start without types: only the outer Scan can tell its body the shapes of its inputs.

use graphlathe_ir::infer::infer_node;
use graphlathe_ir::{
    AttrValue, Attribute, BlockId, DType, Graph, Name, NodeId, Op, Place, Tensor, Type, ValueId,
    attrs, name,
};
use itertools::Itertools;

pub fn is_batched_scan(graph: &Graph, node: NodeId) -> bool {
    graph[node].op.schema().is_some_and(|schema| schema.op == Op::Scan && schema.since < 9)
}

/// The parts of a well-formed node.
struct BatchedScan {
    body: BlockId,
    /// The initial states, and then the sequences.
    operands: Vec<ValueId>,
    state_count: usize,
    /// How many steps each item of the batch takes, if not all.
    lengths: Option<ValueId>,
    /// With `lengths`: a zero of the type of each scanned output.
    zeros: Vec<Tensor>,
}

impl BatchedScan {
    fn read(graph: &Graph, id: NodeId) -> Option<BatchedScan> {
        let node = &graph[id];
        let body = node.body("body")?;
        let (&lengths, operands) = node.inputs().split_first()?;
        let operands: Vec<ValueId> = operands.iter().copied().collect::<Option<_>>()?;
        let sequence_count = usize::try_from(node.int("num_scan_inputs")?).ok()?;
        if sequence_count == 0 {
            return None;
        }
        let state_count = operands.len().checked_sub(sequence_count)?;
        let mut zeros = Vec::new();
        if lengths.is_some() {
            for port in graph[body].outputs().get(state_count..)? {
                zeros.push(Tensor::from_f64s(graph[port.value()].ty.dtype()?, &[1], [0.0])?);
            }
        }
        Some(BatchedScan { body, operands, state_count, lengths, zeros })
    }
}

/// Replaces the node, unless it is malformed.
pub fn replace_by_nested_scans(graph: &mut Graph, id: NodeId) {
    let Some(scan) = BatchedScan::read(graph, id) else { return };
    let batched = scan.operands.iter().copied().chain(scan.lengths).map(Some).collect_vec();
    let body = body_for_one_item(graph, id, scan);

    // The outer Scan has no state: all of its inputs and outputs run along the batch.
    let old = graph[id].clone();
    let attributes = attrs![num_scan_inputs = batched.len() as i64, body = AttrValue::Graph(body)];
    let outputs = old.outputs().iter().copied();
    let outer = graph.add_node(Place::Before(id), Op::Scan.into(), batched, attributes, outputs);
    graph.remove_node(id);
    graph[outer].name = old.name;
    graph[outer].notes = old.notes;
    graph[outer].origin = old.origin;
    // It fails only where the old node could not run either, which has been reported.
    let _ = infer_node(graph, outer);
    graph.update_ports(body, |_, inferred| inferred.with_shape(None));
}

/// A new subgraph that scans one item of the batch with the old body.
fn body_for_one_item(graph: &mut Graph, id: NodeId, scan: BatchedScan) -> BlockId {
    let label = graph.label(id).clone();
    let block = graph.add_block(name!("{label}/item"));
    let mut item_of = |batched: ValueId| {
        let name = name!("{}/item", graph[batched].name);
        graph.add_input(block, name, Type::of(graph[batched].ty.dtype(), None))
    };
    let mut inputs = scan.operands.into_iter().map(&mut item_of).collect_vec();
    let length = scan.lengths.map(item_of);
    let sequences = &mut inputs[scan.state_count..];
    let full_sequence = sequences[0];
    if let Some(length) = length {
        truncate(graph, &label, sequences, length);
    }

    let mut attributes =
        attrs![num_scan_inputs = sequences.len() as i64, body = AttrValue::Graph(scan.body)];
    if let Some(directions) = graph[id].ints("directions") {
        attributes.push(Attribute::new("scan_input_directions", directions.to_vec()));
    }
    let mut results = (0..graph[id].outputs().len())
        .map(|_| graph.add_value(block, name!("{label}/{}", Op::Scan), Type::Unknown))
        .collect_vec();
    let inputs = inputs.into_iter().map(Some);
    let outputs = results.iter().copied().map(Some);
    graph.add_node(Place::End(block), Op::Scan.into(), inputs, attributes, outputs);

    for (result, zero) in results.iter_mut().skip(scan.state_count).zip(scan.zeros) {
        *result = pad(graph, &label, *result, full_sequence, zero);
    }
    for result in results {
        graph.add_output(block, result, Type::Unknown);
    }
    block
}

/// Keeps the first `length` steps, by Compress: Slice takes a computed end only from opset 10 on.
fn truncate(graph: &mut Graph, label: &Name, sequences: &mut [ValueId], length: ValueId) {
    let block = graph[length].block();
    let one = graph.add_constant(block, name!("{label}/constant"), Tensor::vector(&[1i64]));
    let mut add = |op: Op, inputs: &[ValueId], attributes| {
        graph.add_op(Place::End(block), op, inputs, attributes, untyped_result(label, op))
    };
    let shape = add(Op::Reshape, &[length, one], Vec::new());
    let ones = add(Op::ConstantOfShape, &[shape], attrs![value = Tensor::vector(&[1f32])]);
    let is_kept = add(Op::Cast, &[ones], attrs![to = DType::Bool]);
    for sequence in sequences {
        *sequence = add(Op::Compress, &[*sequence, is_kept], attrs![axis = 0]);
    }
}

/// Makes `steps` as long as `full` with zeros, as ONNX Runtime does.
fn pad(graph: &mut Graph, label: &Name, steps: ValueId, full: ValueId, zero: Tensor) -> ValueId {
    let block = graph[steps].block();
    let mut add = |op: Op, inputs: &[ValueId], attributes| {
        graph.add_op(Place::End(block), op, inputs, attributes, untyped_result(label, op))
    };
    let wanted = add(Op::Shape, &[full], attrs![end = 1]);
    let present = add(Op::Shape, &[steps], attrs![end = 1]);
    let missing = add(Op::Sub, &[wanted, present], Vec::new());
    let step_shape = add(Op::Shape, &[steps], attrs![start = 1]);
    let shape = add(Op::Concat, &[missing, step_shape], attrs![axis = 0]);
    let padding = add(Op::ConstantOfShape, &[shape], attrs![value = zero]);
    add(Op::Concat, &[steps, padding], attrs![axis = 0])
}

fn untyped_result(label: &Name, op: Op) -> (Name, Type) {
    (name!("{label}/{op}"), Type::Unknown)
}
