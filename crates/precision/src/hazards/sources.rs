//! The units that produce a value which the low type may not hold.

use graphlathe_ir::{Graph, NodeId, Op, Source, ValueId};
use graphlathe_rewrite::Matching;

use crate::flow::Unit;
use crate::limits::FP16_MAX;
use crate::masks::ATTENTION_MASK;
use crate::precision::LowPrecision;
use crate::ranges::Ranges;
use crate::work::is_heavy;

/// How many nodes may lie between an input and the Softmax, for it to count as a mask.
const STEPS_FROM_MASK: usize = 6;

/// Integers above 2048 are not exact in fp16, nor above 256 in bf16.
pub(super) fn makes_large_integers(graph: &Graph, ranges: &Ranges, unit: &Unit) -> bool {
    if unit.writes.is_empty() {
        return false;
    }
    let Some(input) = graph[unit.node].input(0) else { return false };
    match unit.op(graph) {
        Op::Range => true,
        Op::Cast => {
            let is_wide_integer =
                graph[input].ty.dtype().is_some_and(|dtype| dtype.is_integer() && dtype.bits() > 8);
            // Zeros and ones are taken for a mask, unless they are known to be counts.
            let exceeds_one = unit.results().any(|value| ranges.peak(value) > 1.0);
            is_wide_integer && (exceeds_one || is_count(graph, input))
        }
        _ => false,
    }
}

/// Whether an integer value is a count, a position or a size.
fn is_count(graph: &Graph, value: ValueId) -> bool {
    let is_size = graph[value].contents.is_some() || graph[value].sizes.is_some();
    let counts =
        |node: NodeId| matches!(graph[node].kind(), Op::CumSum | Op::Range | Op::ReduceSum);
    is_size || graph.producer(value).is_some_and(counts)
}

/// Squares overflow fp16 from 256 on, and vanish below 0.0002.
pub(super) fn squares_for_a_sum(graph: &Graph, unit: &Unit) -> bool {
    let node = &graph[unit.node];
    let squares = match unit.op(graph) {
        Op::ReduceSumSquare => return true,
        Op::Mul => node.input(0) == node.input(1),
        Op::Pow => node.input(1).and_then(|exponent| graph.item(exponent)) == Some(2.0),
        _ => false,
    };
    let sums = |user: NodeId| matches!(graph[user].kind(), Op::ReduceMean | Op::ReduceSum);
    squares && node.results().flat_map(|value| graph.consumers(value)).any(sums)
}

/// A tiny constant that keeps a value away from zero would itself become zero.
pub(super) fn guards_with_epsilon(graph: &Graph, unit: &Unit, precision: LowPrecision) -> bool {
    let is_tiny = |value| {
        let Some(number) = graph.item(value) else { return false };
        number != 0.0 && number.abs() < precision.smallest().into()
    };
    let can_guard =
        matches!(unit.op(graph), Op::Add | Op::Clip | Op::Max | Op::Sub | Op::Sum | Op::Where);
    can_guard && unit.operands().any(is_tiny)
}

/// Whether a unit brings in a constant that is too large for fp16, even if no sample is masked by it.
pub(super) fn makes_a_mask(graph: &Graph, ranges: &Ranges, unit: &Unit) -> bool {
    let op = unit.op(graph);
    if op == Op::ConstantOfShape {
        let filler = graph[unit.node].tensor("value").and_then(|tensor| tensor.item());
        return filler.is_some_and(|number| number.is_finite() && number.abs() > FP16_MAX.into());
    }
    // The constants of these are learned weights and statistics.
    if is_heavy(graph, unit.node) || op == Op::BatchNormalization {
        return false;
    }
    unit.operands().any(|value| {
        let is_huge = graph[value].source() == Source::Constant && ranges.peak(value) > FP16_MAX;
        // What one number does to every element, such as a mean that is subtracted, the samples show.
        let acts_on_all = matches!(op, Op::Add | Op::Div | Op::Sub) && graph.item(value).is_some();
        is_huge && !acts_on_all && !is_clamp_limit(graph, unit.node, value)
    })
}

/// An input that is added to scores may be a mask, even if the samples hold only zeros.
pub(super) fn reads_a_given_mask(graph: &Graph, unit: &Unit) -> bool {
    unit.operands().any(|value| {
        let is_input =
            graph[value].source() == Source::Input && graph[value].block() == Graph::MAIN;
        let has_default = graph[value].weight.is_some();
        is_input && !has_default && biases_scores(graph, value, STEPS_FROM_MASK)
    })
}

/// Whether `value` reaches a Softmax or an Attention's mask within `steps` sums and copies.
pub(super) fn biases_scores(graph: &Graph, value: ValueId, steps: usize) -> bool {
    let takes_bias = |value: ValueId, user: NodeId| match graph[user].kind() {
        Op::Attention => graph[user].input(ATTENTION_MASK) == Some(value),
        Op::Softmax => true,
        _ => false,
    };
    let passes_on = |op: Op| matches!(op, Op::Add | Op::Max | Op::Sub) || op.moves_data();
    let reached = graph.downstream(value, steps, passes_on);
    reached.into_iter().any(|value| graph.consumers(value).any(|user| takes_bias(value, user)))
}

/// Whether a constant is a negative lower limit or a positive upper limit of `node`. If it is huge,
/// the largest value of the low type serves as well.
pub(crate) fn is_clamp_limit(graph: &Graph, node: NodeId, value: ValueId) -> bool {
    let Some(number) = graph.item(value) else { return false };
    let is_negative = number < 0.0;
    match graph[node].kind() {
        Op::Clip if is_negative => graph[node].input(1) == Some(value),
        Op::Clip => graph[node].input(2) == Some(value),
        Op::Max => is_negative,
        Op::Min => !is_negative,
        _ => false,
    }
}
