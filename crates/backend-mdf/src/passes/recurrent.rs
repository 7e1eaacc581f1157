//! Recurrent layers with an initial state. That input comes after the lengths, which the engine can
//! neither leave out nor pass, since they are i32.

use graphlathe_ir::{Graph, NodeId, Op, Operand, Tensor, ValueId};
use graphlathe_passes::decompose;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

const LAYERS: &[Op] = &[Op::GRU, Op::LSTM, Op::RNN];
pub const RULES: &[Rule] = &[
    Rule { name: "zero-state", roots: LAYERS, rewrite: drop_zero_state },
    Rule { name: "unroll-recurrence", roots: LAYERS, rewrite: unroll },
];

/// Positions among the inputs.
const HIDDEN: usize = 5;
const CELL: usize = 6;
/// Longer sequences would take more nodes than the engine can schedule.
const MAX_STEPS: i64 = 64;

/// Zeros are the default.
fn drop_zero_state(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let node = patch[id].clone();
    let states = node.inputs().get(HIDDEN..).unwrap_or_default();
    matches(!states.is_empty() && states.iter().flatten().all(|&state| is_zero(patch, state)))?;
    let inputs = node.inputs()[..HIDDEN].iter().copied().map(Operand::from).collect();
    let (attributes, count) = (node.attributes().to_vec(), node.outputs().len());
    let results = patch.emit_results(node.op, inputs, attributes, count);
    patch.finish_all(&results.into_iter().map(Some).collect_vec())
}

fn is_zero(graph: &Graph, value: ValueId) -> bool {
    let copied = |&value: &ValueId| {
        let node = &graph[graph.producer(value)?];
        let copies =
            [Op::Expand, Op::Reshape, Op::Slice, Op::Squeeze, Op::Unsqueeze].contains(&node.kind());
        node.input(0).filter(|_| copies)
    };
    let source = std::iter::successors(Some(value), copied).last().unwrap_or(value);
    let elements = match graph.made_by(source, Op::ConstantOfShape) {
        Some(node) => graph[node].tensor("value").map_or(Some(Vec::new()), Tensor::to_f64s),
        None => graph.constant(source).and_then(|tensor| tensor.to_f64s()),
    };
    elements.is_some_and(|elements| elements.iter().all(|&x| x == 0.0))
}

fn unroll(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    patch[id].input(HIDDEN).or(patch[id].input(CELL)).or_no_match()?;
    decompose::unroll(patch, id, MAX_STEPS)
}
