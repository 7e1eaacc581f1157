//! Integer tensors that count their own positions, as exporters build them to index a mask.

use graphlathe_ir::{DType, Dim, Graph, Op, ValueId};

use super::reshapes::regrouped;
use super::values::uniform;
use crate::matching::Matching;

const MAX_DEPTH: usize = 8;

/// For each axis, what one step along it adds to `value`, whose first element is 0.
pub fn steps(graph: &Graph, value: ValueId) -> Option<Vec<Dim>> {
    steps_within(graph, value, MAX_DEPTH)
}

fn steps_within(graph: &Graph, value: ValueId, depth: usize) -> Option<Vec<Dim>> {
    let id = graph
        .producer(value)
        .filter(|_| depth > 0 && graph[value].ty.dtype() == Some(DType::I64))?;
    let (node, shape) = (&graph[id], graph[value].ty.shape()?);
    let scalar = |x: ValueId| <[Dim; 1]>::try_from(graph.elements(x)?).ok().map(|[one]| one);
    let broadcast = |x: ValueId| {
        let (own, inner) = (graph[x].ty.shape()?, steps_within(graph, x, depth - 1)?);
        let missing = shape.len().checked_sub(own.len())?;
        let kept = own.iter().zip(&shape[missing..]).zip(inner).map(|((own, size), step)| {
            if own.is(1) { Some(Dim::Fixed(0)) } else { own.same_as(size).then_some(step) }
        });
        vec![Some(Dim::Fixed(0)); missing].into_iter().chain(kept).collect::<Option<Vec<_>>>()
    };
    match node.kind() {
        Op::Range => scalar(node.input(0)?)?.is(0).then_some(vec![scalar(node.input(2)?)?]),
        Op::Expand => broadcast(node.input(0)?),
        Op::Add => {
            let (a, b) = (broadcast(node.input(0)?)?, broadcast(node.input(1)?)?);
            Some(a.into_iter().zip(b).map(|(a, b)| a + b).collect())
        }
        Op::Mul => graph.commuted(id).find_map(|(x, factor)| {
            let factor = scalar(factor)?;
            Some(broadcast(x)?.into_iter().map(|step| step * &factor).collect())
        }),
        _ => {
            let x = regrouped(graph, id)?;
            let inner = graph[x].ty.shape()?.iter().zip(steps_within(graph, x, depth - 1)?);
            let mut long = inner.filter(|(size, _)| !size.is(1));
            let step = |size: &Dim| match size.is(1) {
                true => Some(Dim::Fixed(0)),
                false => long.next().filter(|(own, _)| own.same_as(size)).map(|(_, step)| step),
            };
            shape.iter().map(step).collect::<Option<_>>().filter(|_| long.next().is_none())
        }
    }
}

/// Whether `indices` count up from 0, element by element.
pub fn count_up(graph: &Graph, indices: ValueId) -> Option<bool> {
    let (shape, steps) = (graph[indices].ty.shape()?, steps(graph, indices)?);
    let in_order =
        |axis: usize| shape[axis].is(1) || steps[axis].same_as(&Dim::product(&shape[axis + 1..]));
    Some((0..shape.len()).all(in_order))
}

/// Whether a boolean tensor is true everywhere.
pub fn is_all_true(graph: &Graph, mut value: ValueId) -> bool {
    while let Some(x) = graph.producer(value).and_then(|node| {
        regrouped(graph, node).or(graph[node].input(0).filter(|_| graph[node].kind() == Op::Expand))
    }) {
        value = x;
    }
    let at_least_zero = || {
        let [x, zero] = graph.operands(graph.made_by(value, Op::GreaterOrEqual)?).ok()?;
        Some(graph.item(zero)? <= 0.0 && steps(graph, x)?.iter().all(Dim::is_non_negative))
    };
    uniform(graph, value) == Some(1.0) || at_least_zero() == Some(true)
}
