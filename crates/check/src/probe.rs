//! Extra outputs that reduce values to their largest magnitude, so that no activation is fetched.

use graphlathe_ir::evaluate::Datum;
use graphlathe_ir::{
    BlockId, DType, Graph, Model, Op, Opsets, Place, Tensor, Type, ValueId, attrs,
};

/// Adds an output for each of `values` that can be observed, and returns their positions in `values`.
pub(super) fn add_probes(model: &mut Model, values: &[ValueId]) -> Vec<usize> {
    let mut prober = Prober { graph: &mut model.graph, opsets: &model.opsets };
    let mut probed = Vec::new();
    // ONNX Runtime starts from the last node that nothing uses. With the first value's probe last,
    // each value is reduced as soon as it is computed, instead of being kept until the end.
    for (index, &value) in values.iter().enumerate().rev() {
        let graph = &*prober.graph;
        if graph.has_value(value)
            && graph.ancestors(graph[value].block()).all(|block| can_export(graph, block))
        {
            let block = graph[value].block();
            let magnitudes = prober.add(block, Op::Abs, value, Type::of(Some(DType::F32), None));
            let peak = prober.largest(block, magnitudes);
            prober.export(block, peak);
            probed.push(index);
        }
    }
    probed
}

/// Takes one more reading of a probe into account. A value that was not computed reads as negative.
pub(super) fn merge(peak: Option<f32>, reading: &Datum) -> Option<f32> {
    let Datum::Tensor(tensor) = reading else { return peak };
    match tensor.item().map(|reading| reading as f32) {
        Some(reading) if reading.is_nan() => Some(f32::INFINITY),
        Some(reading) if reading >= 0.0 => Some(peak.map_or(reading, |peak| peak.max(reading))),
        _ => peak,
    }
}

fn can_export(graph: &Graph, block: BlockId) -> bool {
    let Some(owner) = graph[block].owner() else { return true };
    let op = &graph[owner].op;
    matches!(op.id(), Op::If | Op::Loop | Op::Scan)
        && op.schema().is_some_and(|schema| schema.since != 8)
}

struct Prober<'a> {
    graph: &'a mut Graph,
    opsets: &'a Opsets,
}

impl Prober<'_> {
    fn add(&mut self, block: BlockId, op: Op, input: ValueId, ty: Type) -> ValueId {
        let attributes = if op == Op::ReduceMax { attrs![keepdims = 0] } else { Vec::new() };
        self.graph.add_op(
            Place::End(block),
            self.opsets.resolve("", op.name()),
            &[input],
            attributes,
            ("probe".into(), ty),
        )
    }

    fn largest(&mut self, block: BlockId, value: ValueId) -> ValueId {
        self.add(block, Op::ReduceMax, value, Type::scalar(DType::F32))
    }

    /// Passes a scalar out through each block around it.
    fn export(&mut self, block: BlockId, peak: ValueId) {
        let scalar = Type::scalar(DType::F32);
        self.graph.add_output(block, peak, scalar.clone());
        let Some(owner) = self.graph[block].owner() else { return };
        for other in self.graph[owner].blocks().filter(|&other| other != block).collect::<Vec<_>>()
        {
            let not_run = self.graph.add_constant(other, "probe", Tensor::scalar(-1f32));
            let not_run = self.add(other, Op::Identity, not_run, scalar.clone());
            self.graph.add_output(other, not_run, scalar.clone());
        }
        for name in ["scan_output_axes", "scan_output_directions"] {
            if let Some(list) = self.graph[owner].ints(name).map(|list| [list, &[0]].concat()) {
                self.graph[owner].set_attribute(name, list);
            }
        }
        let outer = self.graph[owner].block();
        let readings = self.graph.add_value(outer, "probe", Type::of(Some(DType::F32), None));
        self.graph.set_result(owner, self.graph[owner].outputs().len(), Some(readings));
        let peak = self.largest(outer, readings);
        self.export(outer, peak);
    }
}
