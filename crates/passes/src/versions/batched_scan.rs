//! Version 8 of Scan, which runs once for each item of a batch, as a Scan within a Scan.
//!
//! A patch cannot build subgraphs, so this edits the graph itself, once all checks have passed.

use graphlathe_ir::infer::infer_node;
use graphlathe_ir::{
    AttrValue, Attribute, BlockId, DType, Graph, Name, NodeId, Op, Operator, Place, Tensor, Type,
    ValueId, attrs, name,
};
use itertools::Itertools;

pub fn is_batched_scan(graph: &Graph, node: NodeId) -> bool {
    graph[node].op.schema().is_some_and(|schema| schema.name == "Scan" && schema.since < 9)
}

/// Replaces the node. `None` leaves the graph as it was.
pub fn nest(graph: &mut Graph, id: NodeId) -> Option<()> {
    let (node, label) = (graph[id].clone(), graph.label(id).clone());
    let body = node.body("body")?;
    let operands: Vec<ValueId> = node.inputs().get(1..)?.iter().copied().collect::<Option<_>>()?;
    let scanned = node.int("num_scan_inputs")?;
    let states = operands.len().checked_sub(usize::try_from(scanned).ok()?)?;
    if scanned == 0 {
        return None;
    }
    let mut zeros = Vec::new();
    if node.input(0).is_some() {
        for port in graph[body].outputs().get(states..)? {
            zeros.push(Tensor::from_f64s(graph[port.value()].ty.dtype()?, &[1], [0.0])?);
        }
    }

    let block = graph.add_block(name!("{label}/item"));
    let mut item = Item { graph, block, label: &label };
    let mut inputs = operands.iter().map(|&operand| item.input(operand)).collect_vec();
    let length = node.input(0).map(|lengths| item.input(lengths));
    let whole = inputs[states];
    if let Some(length) = length {
        item.shorten(&mut inputs[states..], length);
    }
    let mut attributes = attrs![num_scan_inputs = scanned];
    attributes.push(Attribute::new("body", AttrValue::Graph(body)));
    if let Some(directions) = node.ints("directions") {
        attributes.push(Attribute::new("scan_input_directions", directions.to_vec()));
    }
    let mut results = item.node(Op::Scan, &inputs, attributes, node.outputs().len());
    for (result, zero) in results.iter_mut().skip(states).zip(zeros) {
        *result = item.lengthen(*result, whole, zero);
    }
    for result in results {
        graph.add_output(block, result, Type::Unknown);
    }

    // The outer Scan has no state: all of its inputs and outputs run along the batch.
    let batched = operands.into_iter().chain(node.input(0)).map(Some).collect_vec();
    let mut attributes = attrs![num_scan_inputs = batched.len() as i64];
    attributes.push(Attribute::new("body", AttrValue::Graph(block)));
    let outputs = node.outputs().iter().copied();
    let outer = graph.add_node(Place::Before(id), Op::Scan.into(), batched, attributes, outputs);
    graph.remove_node(id);
    graph[outer].name = node.name;
    graph[outer].notes = node.notes;
    graph[outer].origin = node.origin;
    // It fails only where the old node could not run either, which has been reported.
    let _ = infer_node(graph, outer);
    graph.update_ports(block, |_, inferred| inferred.with_shape(None));
    Some(())
}

/// The subgraph that handles one item of the batch.
struct Item<'a> {
    graph: &'a mut Graph,
    block: BlockId,
    label: &'a Name,
}

impl Item<'_> {
    fn input(&mut self, batched: ValueId) -> ValueId {
        let name = name!("{}/item", self.graph[batched].name);
        self.graph.add_input(self.block, name, Type::of(self.graph[batched].ty.dtype(), None))
    }

    fn node(
        &mut self,
        op: Op,
        inputs: &[ValueId],
        attributes: Vec<Attribute>,
        count: usize,
    ) -> Vec<ValueId> {
        let name = name!("{}/{op}", self.label);
        let results = (0..count)
            .map(|_| self.graph.add_value(self.block, name.clone(), Type::Unknown))
            .collect_vec();
        let inputs = inputs.iter().copied().map(Some);
        let outputs = results.iter().copied().map(Some);
        self.graph.add_node(
            Place::End(self.block),
            Operator::from(op),
            inputs,
            attributes,
            outputs,
        );
        results
    }

    fn op(&mut self, op: Op, inputs: &[ValueId], attributes: Vec<Attribute>) -> ValueId {
        self.node(op, inputs, attributes, 1)[0]
    }

    fn vector(&mut self, element: i64) -> ValueId {
        let name = name!("{}/constant", self.label);
        self.graph.add_constant(self.block, name, Tensor::vector(&[element]))
    }

    /// Keeps the first `length` steps. Slice takes a computed end only from opset 10 on.
    fn shorten(&mut self, sequences: &mut [ValueId], length: ValueId) {
        let one = self.vector(1);
        let count = self.op(Op::Reshape, &[length, one], Vec::new());
        let ones = self.op(Op::ConstantOfShape, &[count], attrs![value = Tensor::vector(&[1f32])]);
        let kept = self.op(Op::Cast, &[ones], attrs![to = DType::Bool]);
        for sequence in sequences {
            *sequence = self.op(Op::Compress, &[*sequence, kept], attrs![axis = 0]);
        }
    }

    /// Makes `steps` as long as `whole` with zeros, as ONNX Runtime does.
    fn lengthen(&mut self, steps: ValueId, whole: ValueId, zero: Tensor) -> ValueId {
        let wanted = self.op(Op::Shape, &[whole], attrs![end = 1]);
        let present = self.op(Op::Shape, &[steps], attrs![end = 1]);
        let missing = self.op(Op::Sub, &[wanted, present], Vec::new());
        let step = self.op(Op::Shape, &[steps], attrs![start = 1]);
        let shape = self.op(Op::Concat, &[missing, step], attrs![axis = 0]);
        let padding = self.op(Op::ConstantOfShape, &[shape], attrs![value = zero]);
        self.op(Op::Concat, &[steps, padding], attrs![axis = 0])
    }
}
