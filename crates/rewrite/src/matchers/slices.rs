//! Slices and Splits with constant arguments.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};

use crate::matching::Matching;

/// One axis of a Slice with constant arguments.
#[derive(Clone, Copy)]
pub struct Cut {
    pub axis: i64,
    pub start: i64,
    pub end: i64,
    pub step: i64,
}

/// The operand and the cuts of a Slice with constant arguments.
pub fn cuts(graph: &Graph, node: NodeId) -> Option<(ValueId, Vec<Cut>)> {
    let x = graph[node].input(0).filter(|_| graph[node].kind() == Op::Slice)?;
    let [starts, ends, axes, steps] =
        [1, 2, 3, 4].map(|input| graph.constant_ints(node, input).ok());
    let (starts, ends, axes, steps) = (starts??, ends??, axes?, steps?);
    let cut = |index: usize| {
        let pick = |list: &Option<Vec<i64>>, default: i64| {
            list.as_ref().map_or(Some(default), |list| list.get(index).copied())
        };
        Some(Cut {
            axis: graph.axis(x, pick(&axes, index as i64)?).ok()?,
            start: starts[index],
            end: *ends.get(index)?,
            step: pick(&steps, 1)?,
        })
    };
    Some((x, (0..starts.len()).map(cut).collect::<Option<_>>()?))
}

/// The operand, the axis and the range of a Slice or a Split's result that cuts one fixed axis forwards.
pub fn part_of(graph: &Graph, value: ValueId) -> Option<(ValueId, i64, std::ops::Range<i64>)> {
    let node = graph.producer(value)?;
    let size = |value: ValueId, axis: i64| {
        graph[value].ty.shape()?.get(usize::try_from(axis).ok()?)?.fixed()
    };
    if graph[node].kind() == Op::Split {
        let axis = graph.axis(value, graph[node].int("axis")?).ok()?;
        let before = graph[node].outputs().iter().take_while(|&&part| part != Some(value));
        let start = before.map(|part| size((*part)?, axis)).sum::<Option<i64>>()?;
        return Some((graph[node].input(0)?, axis, start..start + size(value, axis)?));
    }
    let (x, cuts) = cuts(graph, node)?;
    let &[Cut { axis, start, step: 1, .. }] = cuts.as_slice() else { return None };
    let start = if start < 0 { (start + size(x, axis)?).max(0) } else { start.min(size(x, axis)?) };
    Some((x, axis, start..start + size(value, axis)?))
}
