//! Rewrites around what MDF's engine gets wrong.

use graphlathe_ir::{DType, Graph, NodeId, Tensor, ValueId};
use itertools::Itertools;

use crate::op;
use crate::rewrite::{Matching, Operand, OrDecline, Patch, Rewrite, Rule, matches};

pub const RULES: &[Rule] = &[
    Rule { name: "split-as-slices", roots: &["Split"], rewrite: split_as_slices },
    Rule { name: "zero-state", roots: &["GRU", "LSTM", "RNN"], rewrite: drop_zero_state },
    Rule { name: "fill-skipped-input", roots: &[], rewrite: fill_skipped_input },
];

/// For constant or equal sizes. `decompose` does the others.
fn split_as_slices(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let (axis, count) = (node.int("axis").unwrap_or(0), node.outputs().len() as i64);
    let bounds: Vec<ValueId> = if let Some(sizes) = patch.constant_ints(id, 1)? {
        let ends = sizes.into_iter().scan(0i64, |end, size| {
            *end = end.saturating_add(size);
            Some(*end)
        });
        [0].into_iter().chain(ends).map(|at| patch.add_constant(Tensor::vector(&[at]))).collect()
    } else {
        let each = op!(patch, Div(op!(patch, Add(patch.size(x, axis), [count - 1])), [count]));
        (0..=count).map(|index| op!(patch, Mul(each, [index]))).collect()
    };
    let part = |(&start, &end)| Some(op!(patch, Slice(x, start, end, [axis])));
    let parts = bounds.iter().tuple_windows::<(&ValueId, &ValueId)>().map(part).collect_vec();
    patch.finish_all(&parts)
}

/// The initial state comes after the lengths, which are i32 and so cannot be passed. Zeros are the
/// default, and can be left out.
fn drop_zero_state(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    const LENGTHS: usize = 4;
    let node = patch[id].clone();
    let states = node.inputs().get(LENGTHS + 1..).unwrap_or_default();
    matches(!states.is_empty() && states.iter().flatten().all(|&state| is_zero(patch, state)))?;
    let inputs = node.inputs()[..=LENGTHS].iter().copied().map(Operand::from).collect();
    let (attributes, count) = (node.attributes().to_vec(), node.outputs().len());
    let results = patch.emit_results(node.op, inputs, attributes, count);
    patch.finish_all(&results.into_iter().map(Some).collect_vec())
}

fn is_zero(graph: &Graph, value: ValueId) -> bool {
    let copied = |&value: &ValueId| {
        let node = &graph[graph.producer(value)?];
        let copies = ["Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze"].contains(&node.kind());
        node.input(0).filter(|_| copies)
    };
    let source = std::iter::successors(Some(value), copied).last().unwrap_or(value);
    let elements = match graph.made_by(source, "ConstantOfShape") {
        Some(node) => graph[node].tensor("value").map_or(Some(Vec::new()), Tensor::to_f64s),
        None => graph.constant(source).and_then(|tensor| tensor.to_f64s()),
    };
    elements.is_some_and(|elements| elements.iter().all(|&x| x == 0.0))
}

/// The position of an optional input that is left out before one that is given.
pub fn skipped_input(graph: &Graph, node: NodeId) -> Option<usize> {
    let inputs = graph[node].inputs();
    inputs[..inputs.iter().rposition(Option::is_some)?].iter().position(Option::is_none)
}

/// The engine closes the gap, and so takes the `max` of `Clip(x, , max)` for its `min`.
fn fill_skipped_input(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (index, [x]) = (skipped_input(patch, node).or_no_match()?, patch.operands(node)?);
    let default = match (patch[node].kind(), index) {
        ("Clip", 1) => {
            let limit = patch[node].input(2).or_no_match()?;
            let limited = op!(patch, Min(x, limit));
            return patch.finish(limited);
        }
        ("Slice", 3) => {
            let starts = patch[node].input(1).and_then(|starts| patch[starts].ty.fixed_shape());
            let count = starts.or_decline("the number of axes is unknown")?.iter().product::<usize>();
            let dtype = patch.dtype(patch[node].input(1).or_no_match()?)?;
            patch.add_constant(Tensor::from_i64s(dtype, &[count], 0..count as i64).or_no_match()?)
        }
        ("Resize", 1 | 2) => patch.add_constant(Tensor::vector::<f32>(&[])),
        ("ConvInteger" | "MatMulInteger", 2) => patch.number(patch[x].ty.dtype(), 0.0),
        ("Dropout", 1) => patch.number(Some(DType::F32), 0.5),
        ("NonMaxSuppression", 2) => patch.number(Some(DType::I64), 0.0),
        ("NonMaxSuppression", 3) => patch.number(Some(DType::F32), 0.0),
        _ => return matches(false),
    };
    let results = patch.emit_like_all(node, &[(index, default)], Vec::new());
    patch.finish_all(&results.into_iter().map(Some).collect_vec())
}
