//! Slices and Splits with constant arguments.

use std::ops::Range;

use graphlathe_ir::{Graph, NodeId, Op, ValueId};

use crate::matching::Matching;

/// One axis of a Slice with constant arguments.
#[derive(Clone, Copy)]
pub struct Cut {
    /// Counted from the front.
    pub axis: i64,
    /// The first index, as the node gives it: it may count from the back, or lie outside the axis.
    pub start: i64,
    /// The index at which it stops, likewise.
    pub end: i64,
    /// Negative if it goes backwards.
    pub step: i64,
}

/// The operand and the cuts of a Slice with constant arguments.
pub fn cuts(graph: &Graph, node: NodeId) -> Option<(ValueId, Vec<Cut>)> {
    if graph[node].kind() != Op::Slice {
        return None;
    }
    let x = graph[node].input(0)?;
    let starts = graph.known_ints(graph[node].input(1)?)?;
    let ends = graph.known_ints(graph[node].input(2)?)?;
    let axes = graph.constant_ints(node, 3).ok()?;
    let steps = graph.constant_ints(node, 4).ok()?;
    let mut cuts = Vec::with_capacity(starts.len());
    for (index, start) in starts.into_iter().enumerate() {
        let axis = match &axes {
            Some(axes) => graph.axis(x, *axes.get(index)?).ok()?,
            None => index as i64,
        };
        let step = match &steps {
            Some(steps) => *steps.get(index)?,
            None => 1,
        };
        cuts.push(Cut { axis, start, end: *ends.get(index)?, step });
    }
    Some((x, cuts))
}

/// The whole, the axis and the range, if a Split or a Slice makes `value` as a contiguous part of one
/// axis of fixed size.
pub fn part_of(graph: &Graph, value: ValueId) -> Option<(ValueId, i64, Range<i64>)> {
    let node = graph.producer(value)?;
    if graph[node].kind() == Op::Split {
        let axis = graph.axis(value, graph[node].int("axis")?).ok()?;
        let mut start = 0;
        for &earlier in graph[node].outputs().iter().take_while(|&&part| part != Some(value)) {
            start += fixed_size(graph, earlier?, axis)?;
        }
        return Some((graph[node].input(0)?, axis, start..start + fixed_size(graph, value, axis)?));
    }
    let (whole, cuts) = cuts(graph, node)?;
    let &[Cut { axis, start, step: 1, .. }] = cuts.as_slice() else { return None };
    let length = fixed_size(graph, whole, axis)?;
    let start = if start < 0 { (start + length).max(0) } else { start.min(length) };
    Some((whole, axis, start..start + fixed_size(graph, value, axis)?))
}

fn fixed_size(graph: &Graph, value: ValueId, axis: i64) -> Option<i64> {
    let axis = usize::try_from(axis).ok()?;
    graph[value].ty.shape()?.get(axis)?.fixed()
}
