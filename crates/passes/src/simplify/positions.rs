//! Integer tensors that count their own positions, as exporters build them to index a mask.

use graphlathe_ir::{DType, Dim, Graph, NodeId, ValueId};

use super::reshape::{regrouped, regrouped_from, reshape_to};
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};

pub const RULES: &[Rule] = &[
    Rule { name: "gather-in-order", roots: &["Gather"], rewrite: gather },
    Rule { name: "gather-in-order", roots: &["GatherND"], rewrite: gather_nd },
];

const MAX_DEPTH: usize = 8;

/// For each axis, what one step along it adds to `value`, whose first element is 0.
fn steps(graph: &Graph, value: ValueId, depth: usize) -> Option<Vec<Dim>> {
    let id = graph
        .producer(value)
        .filter(|_| depth > 0 && graph[value].ty.dtype() == Some(DType::I64))?;
    let (node, shape) = (&graph[id], graph[value].ty.shape()?);
    let scalar = |x: ValueId| <[Dim; 1]>::try_from(graph.elements(x)?).ok().map(|[one]| one);
    let broadcast = |x: ValueId| {
        let (own, inner) = (graph[x].ty.shape()?, steps(graph, x, depth - 1)?);
        let missing = shape.len().checked_sub(own.len())?;
        let kept = own.iter().zip(&shape[missing..]).zip(inner).map(|((own, size), step)| {
            if own.is(1) { Some(Dim::Fixed(0)) } else { own.same_as(size).then_some(step) }
        });
        vec![Some(Dim::Fixed(0)); missing].into_iter().chain(kept).collect::<Option<Vec<_>>>()
    };
    match node.kind() {
        "Range" => scalar(node.input(0)?)?.is(0).then_some(vec![scalar(node.input(2)?)?]),
        "Expand" => broadcast(node.input(0)?),
        "Add" => {
            let (a, b) = (broadcast(node.input(0)?)?, broadcast(node.input(1)?)?);
            Some(a.into_iter().zip(b).map(|(a, b)| a + b).collect())
        }
        "Mul" => graph.commuted(id).find_map(|(x, factor)| {
            let factor = scalar(factor)?;
            Some(broadcast(x)?.into_iter().map(|step| step * &factor).collect())
        }),
        _ => {
            let x = regrouped(graph, id)?;
            let inner = graph[x].ty.shape()?.iter().zip(steps(graph, x, depth - 1)?);
            let mut long = inner.filter(|(size, _)| !size.is(1));
            let step = |size: &Dim| match size.is(1) {
                true => Some(Dim::Fixed(0)),
                false => long.next().filter(|(own, _)| own.same_as(size)).map(|(_, step)| step),
            };
            shape.iter().map(step).collect::<Option<_>>().filter(|_| long.next().is_none())
        }
    }
}

/// Whether `indices`, each times its stride and summed, go through `count` elements in order.
fn count_up(graph: &Graph, indices: &[(ValueId, Dim)], count: &Dim) -> Option<bool> {
    let shape = graph[indices.first()?.0].ty.shape()?;
    let mut total = vec![Dim::Fixed(0); shape.len()];
    for (index, stride) in indices {
        let own =
            steps(graph, *index, MAX_DEPTH).filter(|_| graph.same_shape(*index, indices[0].0))?;
        total = total.into_iter().zip(own).map(|(sum, step)| sum + step * stride).collect();
    }
    let in_order =
        |axis: usize| shape[axis].is(1) || total[axis].same_as(&Dim::product(&shape[axis + 1..]));
    Some((0..shape.len()).all(in_order) && Dim::product(shape).same_as(count))
}

fn as_reshape(patch: &mut Patch<'_>, node: NodeId, data: ValueId) -> Rewrite {
    // Sizes are easier to spell from the shape that the data had before it was flattened.
    let data = regrouped_from(patch, data).unwrap_or(data);
    let same = reshape_to(patch, data, &patch.shape(patch.result(node)?)?)?;
    patch.finish(same)
}

fn gather(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [data, indices] = patch.operands(node)?;
    matches(patch.producer(indices).is_some())?;
    let axis = patch.axis(data, patch[node].int("axis").or_no_match()?)? as usize;
    let count = patch[data].ty.shape().and_then(|shape| shape.get(axis)).or_no_match()?;
    matches(count_up(patch, &[(indices, Dim::ONE)], count) == Some(true))?;
    as_reshape(patch, node, data)
}

fn gather_nd(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [data, indices] = patch.operands(node)?;
    let concat = &patch[patch.made_by(indices, "Concat").or_no_match()?];
    let (shape, rank) = (patch.shape(data)?, patch.rank(indices)?);
    let is_column =
        |x: ValueId| patch[x].ty.shape().and_then(<[Dim]>::last).is_some_and(|size| size.is(1));
    matches(!patch[node].flag("batch_dims") && concat.operands().all(is_column))?;
    matches(patch.axis(indices, concat.int("axis").or_no_match()?)? == rank - 1)?;
    let indexed = shape.get(..concat.inputs().len()).or_no_match()?;
    let strided = |(axis, index)| (index, Dim::product(&indexed[axis + 1..]));
    let columns: Vec<_> = concat.operands().enumerate().map(strided).collect();
    matches(count_up(patch, &columns, &Dim::product(indexed)) == Some(true))?;
    as_reshape(patch, node, data)
}

/// Whether a boolean tensor is true everywhere.
pub fn is_all_true(graph: &Graph, mut value: ValueId) -> bool {
    while let Some(x) = graph.producer(value).and_then(|node| {
        regrouped(graph, node).or(graph[node].input(0).filter(|_| graph[node].kind() == "Expand"))
    }) {
        value = x;
    }
    let at_least_zero = || {
        let [x, zero] = graph.operands(graph.made_by(value, "GreaterOrEqual")?).ok()?;
        Some(
            graph.item(zero)? <= 0.0
                && steps(graph, x, MAX_DEPTH)?.iter().all(Dim::is_non_negative),
        )
    };
    super::arithmetic::uniform(graph, value) == Some(1.0) || at_least_zero() == Some(true)
}
