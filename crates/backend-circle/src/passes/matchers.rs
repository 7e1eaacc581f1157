//! The questions that the rules for Circle ask of a graph. All its shapes are fixed.

use graphlathe_ir::{DType, Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::matchers::slices::cuts;
use graphlathe_rewrite::{Matching, OrDecline, Rewrite, ensure};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::axes::Run;

/// The shape of a value; declines unless Circle can hold it.
pub fn sizes(graph: &Graph, value: ValueId) -> Rewrite<Vec<i64>> {
    let shape = graph[value].ty.fixed_shape().or_decline("a shape is not fixed")?;
    ensure(!shape.contains(&0), "a tensor is empty")?;
    let count = shape.iter().try_fold(1, |count: i32, &n| count.checked_mul(n.try_into().ok()?));
    ensure(count.is_some(), "a tensor has 2^31 elements or more")?;
    Ok(shape.into_iter().map(|size| size as i64).collect())
}

/// The [`sizes`] of a node's first result.
pub fn result_sizes(graph: &Graph, node: NodeId) -> Rewrite<Vec<i64>> {
    sizes(graph, graph.result(node)?)
}

/// The [`sizes`] of a value that has `N` axes.
pub fn sizes_of_rank<const N: usize>(graph: &Graph, value: ValueId) -> Rewrite<[i64; N]> {
    sizes(graph, value)?.try_into().ok().or_no_match()
}

/// The attribute `axis` of a node, as a position among the axes of its first operand.
pub fn axis_of(graph: &Graph, node: NodeId) -> Rewrite<usize> {
    let [x] = graph.operands(node)?;
    let axis = graph.axis(x, graph[node].int("axis").unwrap_or(0))?;
    ensure((0..graph.rank(x)?).contains(&axis), "its axis is out of range")?;
    Ok(axis as usize)
}

pub fn is_f32(graph: &Graph, value: ValueId) -> bool {
    graph[value].ty.dtype() == Some(DType::F32)
}

/// The nodes that make the floats in `pending` and, in turn, their float operands, as long as they
/// are of a kind that `carries` what is being traced.
pub fn leading_to(
    graph: &Graph,
    mut pending: Vec<ValueId>,
    carries: fn(Op) -> bool,
) -> Vec<NodeId> {
    let mut seen = FxHashSet::default();
    let mut found = Vec::new();
    while let Some(value) = pending.pop() {
        if graph[value].ty.dtype().is_some_and(DType::is_float)
            && let Some(node) = graph.producer(value)
            && carries(graph[node].kind())
            && seen.insert(node)
        {
            found.push(node);
            pending.extend(graph[node].operands());
        }
    }
    found
}

/// The number that a Pad fills with, if it is known.
pub fn pad_fill(graph: &Graph, pad: NodeId) -> Option<f64> {
    match graph[pad].input(2) {
        Some(fill) => graph.item(fill),
        None => Some(0.0),
    }
}

/// What a Slice takes of each axis.
pub fn slice_runs(graph: &Graph, node: NodeId) -> Rewrite<Vec<Run>> {
    let (x, cuts) = cuts(graph, node).or_decline("its bounds are not constant")?;
    let from = sizes(graph, x)?;
    let to = result_sizes(graph, node)?;
    let mut runs = to.iter().map(|&length| Run::of(0, length)).collect_vec();
    for cut in cuts {
        let size = *from.get(cut.axis as usize).or_no_match()?;
        let run = runs.get_mut(cut.axis as usize).or_no_match()?;
        let start = if cut.start < 0 { cut.start + size } else { cut.start };
        run.start = start.clamp(0, size - 1);
        run.step = if run.length == 1 { 1 } else { cut.step };
    }
    Ok(runs)
}
