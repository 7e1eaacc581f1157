//! Which values have arbitrary last digits, since they come from trained weights: a forward analysis.

use graphlathe_ir::{DType, Graph, NodeId, Op, ValueId, ValueTable, Weight};
use itertools::Itertools;

/// How many elements of a weight are read to tell whether it is trained.
const SAMPLE_LEN: usize = 64;
/// A trained weight has at least this many different numbers in its sample.
const FEWEST_DISTINCT: usize = 24;
/// How many nodes may stand between a weight as it is stored and as it is used.
const MAX_CONVERSIONS: usize = 3;

pub fn of_graph(graph: &Graph) -> ValueTable<bool> {
    let mut arbitrary = ValueTable::with_len(graph.value_capacity());
    for node in graph.walk() {
        propagate(graph, node, &mut arbitrary);
    }
    arbitrary
}

/// Records whether the results of a node have arbitrary digits, from what is known of its operands.
pub fn propagate(graph: &Graph, node: NodeId, arbitrary: &mut ValueTable<bool>) {
    let inherits = inherits_arbitrary_digits(graph, node, arbitrary);
    for result in graph[node].results() {
        arbitrary[result] = inherits && may_be_float(graph, result);
    }
}

fn inherits_arbitrary_digits(graph: &Graph, id: NodeId, arbitrary: &ValueTable<bool>) -> bool {
    let node = &graph[id];
    let op = node.op.id();
    if may_give_round_numbers(op) || !op.is_standard() || node.blocks().next().is_some() {
        return false;
    }
    let is_arbitrary = |value: ValueId| arbitrary[value] || is_trained(graph, value);
    let mut floats = node.operands().filter(|&value| may_be_float(graph, value)).peekable();
    if op.selects() {
        // An element of the result may be a copy from any one operand.
        floats.peek().is_some() && floats.all(is_arbitrary)
    } else {
        floats.any(is_arbitrary)
    }
}

/// Whether `op` rounds or saturates, and so makes numbers such as 0 and 1 of arbitrary ones.
fn may_give_round_numbers(op: Op) -> bool {
    op.is_bounded()
        || matches!(
            op,
            Op::Ceil | Op::Celu | Op::Clip | Op::Elu | Op::Exp | Op::Floor | Op::Round | Op::Selu
        )
}

pub fn may_be_float(graph: &Graph, value: ValueId) -> bool {
    graph[value].ty.leaf_dtype().is_none_or(DType::is_float)
}

/// Whether `value` is a weight that looks learnt, and not designed as a filter or a scale is.
pub fn is_trained(graph: &Graph, value: ValueId) -> bool {
    trained_sample(graph, value).is_some()
}

/// Some elements of `value`, if it [is trained](is_trained).
pub fn trained_sample(graph: &Graph, value: ValueId) -> Option<Vec<f64>> {
    let Some(Weight::Dense(tensor)) = &graph[as_stored(graph, value)].weight else { return None };
    if tensor.len() < FEWEST_DISTINCT {
        return None;
    }
    // From the middle, since a table often starts with a row of zeros. A multiple of 8 elements
    // starts on a byte, whatever their type.
    let middle = tensor.len().saturating_sub(SAMPLE_LEN) / 2;
    let start = middle / 8 * 8;
    let sample = start..tensor.len().min(start + SAMPLE_LEN);
    let numbers = tensor.read_f64s(sample.clone()).unwrap_or_default();
    tensor.release(sample);
    // Short numbers suggest a designed constant, but in a quantized weight all are short.
    let is_quantized = tensor.dtype().bits() <= 8;
    let counted = numbers.iter().copied().filter(|&number| is_quantized || !is_short(number));
    let distinct = counted.map(f64::to_bits).sorted_unstable().dedup().count();
    if distinct >= FEWEST_DISTINCT { Some(numbers) } else { None }
}

/// What `value` was before it was cast, dequantized or transposed.
fn as_stored(graph: &Graph, mut value: ValueId) -> ValueId {
    for _ in 0..MAX_CONVERSIONS {
        if let Some(node) = graph.producer(value)
            && matches!(graph[node].op.id(), Op::Cast | Op::DequantizeLinear | Op::Transpose)
            && let Some(source) = graph[node].input(0)
        {
            value = source;
        }
    }
    value
}

/// Whether a number is a multiple of 1/256. Sums and products of such numbers are usually exact.
pub fn is_short(number: f64) -> bool {
    (number * 256.0).fract() == 0.0
}
