//! Recurrent layers with an initial state. That input comes after the lengths, which the engine can
//! neither leave out nor pass, since they are i32.

use graphlathe_ir::{Graph, NodeId, Op, Operand, Tensor, ValueId};
use graphlathe_passes::decompose;
use graphlathe_rewrite::{Matching, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

const LAYERS: &[Op] = &[Op::GRU, Op::LSTM, Op::RNN];
pub const RULES: &[Rule] = &[
    Rule { name: "zero-state", roots: LAYERS, rewrite: drop_zero_state },
    Rule { name: "unroll-recurrence", roots: LAYERS, rewrite: unroll },
];

/// The operators by which exporters bring a state of zeros to its shape.
const COPYING: [Op; 5] = [Op::Expand, Op::Reshape, Op::Slice, Op::Squeeze, Op::Unsqueeze];
/// The positions of the initial states among the inputs.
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
    let attributes = node.attributes().to_vec();
    let results = patch.emit_results(node.kind(), inputs, attributes, node.outputs().len());
    patch.finish_all(&results.into_iter().map(Some).collect_vec())
}

/// Whether all elements of `value` are known to be 0.
fn is_zero(graph: &Graph, mut value: ValueId) -> bool {
    while let Some(node) = graph.producer(value)
        && COPYING.contains(&graph[node].kind())
        && let Some(source) = graph[node].input(0)
    {
        value = source;
    }
    let all_zero =
        |tensor: &Tensor| tensor.to_f64s().is_some_and(|all| all.iter().all(|&x| x == 0.0));
    match graph.made_by(value, Op::ConstantOfShape) {
        Some(node) => graph[node].tensor("value").is_none_or(all_zero),
        None => graph.constant(value).is_some_and(|tensor| all_zero(&tensor)),
    }
}

fn unroll(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let has_initial_state = patch[id].input(HIDDEN).is_some() || patch[id].input(CELL).is_some();
    matches(has_initial_state)?;
    decompose::unroll(patch, id, MAX_STEPS)
}
