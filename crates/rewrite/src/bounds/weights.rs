//! Tells a layer's weights from its data.

use graphlathe_ir::{Graph, Op, ValueId};

/// How many nodes are looked at on the way to the constant.
const MAX_STEPS: usize = 8;

/// Whether `value` is a constant, but for being quantized or rearranged.
pub fn is_weight(graph: &Graph, mut value: ValueId) -> bool {
    for _ in 0..MAX_STEPS {
        let Some(node) = graph.producer(value) else { return graph.constant(value).is_some() };
        let keeps_the_weight = matches!(
            graph[node].op.id(),
            Op::DequantizeLinear | Op::QuantizeLinear | Op::Reshape | Op::Transpose
        );
        match graph[node].input(0) {
            Some(source) if keeps_the_weight => value = source,
            _ => return false,
        }
    }
    false
}
