//! Integer tensors whose elements are linear in their own coordinates, as exporters build them from
//! Range to index a mask.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, ValueId};

use super::reshapes::reshaped_operand;
use super::values::uniform;
use crate::matching::Matching;

/// How many nodes in a row are looked through on the way to a Range.
const MAX_DEPTH: usize = 8;

/// For each axis, what one step along it adds to `value`, whose first element is 0. `None` if
/// `value` is not known to be such a tensor.
pub fn steps(graph: &Graph, value: ValueId) -> Option<Vec<Dim>> {
    steps_within(graph, value, MAX_DEPTH)
}

fn steps_within(graph: &Graph, value: ValueId, depth: usize) -> Option<Vec<Dim>> {
    if depth == 0 || graph[value].ty.dtype() != Some(DType::I64) {
        return None;
    }
    let id = graph.producer(value)?;
    let node = &graph[id];
    let shape = graph[value].ty.shape()?;
    let steps_of = |operand: ValueId| broadcast_steps(graph, operand, shape, depth - 1);
    match node.kind() {
        Op::Range => {
            let start = only_element(graph, node.input(0)?)?;
            let delta = only_element(graph, node.input(2)?)?;
            if start.is(0) { Some(vec![delta]) } else { None }
        }
        Op::Expand => steps_of(node.input(0)?),
        Op::Add => {
            let a = steps_of(node.input(0)?)?;
            let b = steps_of(node.input(1)?)?;
            Some(a.into_iter().zip(b).map(|(a, b)| a + b).collect())
        }
        Op::Mul => graph.commuted(id).find_map(|(x, factor)| {
            let factor = only_element(graph, factor)?;
            Some(steps_of(x)?.into_iter().map(|step| step * &factor).collect())
        }),
        _ => reshaped_steps(graph, reshaped_operand(graph, id)?, shape, depth - 1),
    }
}

fn only_element(graph: &Graph, value: ValueId) -> Option<Dim> {
    let [element] = <[Dim; 1]>::try_from(graph.elements(value)?).ok()?;
    Some(element)
}

/// The steps of `x` once it is broadcast to `shape`: 0 along each axis that repeats it.
fn broadcast_steps(graph: &Graph, x: ValueId, shape: &[Dim], depth: usize) -> Option<Vec<Dim>> {
    let own_shape = graph[x].ty.shape()?;
    let own_steps = steps_within(graph, x, depth)?;
    let new_axes = shape.len().checked_sub(own_shape.len())?;
    let mut steps = vec![Dim::ZERO; new_axes];
    for ((own_size, size), step) in own_shape.iter().zip(&shape[new_axes..]).zip(own_steps) {
        if own_size.is(1) {
            steps.push(Dim::ZERO);
        } else if own_size.same_as(size) {
            steps.push(step);
        } else {
            return None;
        }
    }
    Some(steps)
}

/// The steps of `x` once it is reshaped to `shape`, if that only adds and drops axes of size 1.
fn reshaped_steps(graph: &Graph, x: ValueId, shape: &[Dim], depth: usize) -> Option<Vec<Dim>> {
    let own_axes = graph[x].ty.shape()?.iter().zip(steps_within(graph, x, depth)?);
    let mut long_axes = own_axes.filter(|(size, _)| !size.is(1));
    let mut steps = Vec::with_capacity(shape.len());
    for size in shape {
        if size.is(1) {
            steps.push(Dim::ZERO);
            continue;
        }
        let (own_size, step) = long_axes.next()?;
        if !own_size.same_as(size) {
            return None;
        }
        steps.push(step);
    }
    if long_axes.next().is_none() { Some(steps) } else { None }
}

/// Whether `indices` count up from 0, element by element. `None` if its [`steps`] are unknown.
pub fn count_up(graph: &Graph, indices: ValueId) -> Option<bool> {
    let shape = graph[indices].ty.shape()?;
    let steps = steps(graph, indices)?;
    let steps_by_stride =
        |axis: usize| shape[axis].is(1) || steps[axis].same_as(&Dim::product(&shape[axis + 1..]));
    Some((0..shape.len()).all(steps_by_stride))
}

/// Whether a boolean tensor is true everywhere.
pub fn is_all_true(graph: &Graph, mut value: ValueId) -> bool {
    while let Some(node) = graph.producer(value)
        && let Some(x) = reshaped_or_expanded(graph, node)
    {
        value = x;
    }
    uniform(graph, value) == Some(1.0) || says_positions_are_not_negative(graph, value)
}

/// The operand of a node that only reshapes or broadcasts it.
fn reshaped_or_expanded(graph: &Graph, node: NodeId) -> Option<ValueId> {
    if graph[node].kind() == Op::Expand {
        graph[node].input(0)
    } else {
        reshaped_operand(graph, node)
    }
}

/// Whether `value` is `positions >= limit`, where the positions rise from 0 and the limit is 0 or less.
fn says_positions_are_not_negative(graph: &Graph, value: ValueId) -> bool {
    let Some(node) = graph.made_by(value, Op::GreaterOrEqual) else { return false };
    let Ok([positions, limit]) = graph.operands(node) else { return false };
    graph.item(limit).is_some_and(|limit| limit <= 0.0)
        && steps(graph, positions).is_some_and(|steps| steps.iter().all(Dim::is_non_negative))
}
