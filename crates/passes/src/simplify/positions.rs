//! Integer tensors that count their own positions, as exporters build them to index a mask.

use graphlathe_ir::{DType, Dim, Graph, NodeId, ValueId, attrs};

use super::reshape::{regrouped, regrouped_from, reshape_to};
use super::sizes::size_from_inputs;
use crate::op;
use crate::rewrite::{Matching, Operand, OrDecline, Patch, Rewrite, Rule, matches};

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

/// Whether `indices` count up from 0, element by element.
fn count_up(graph: &Graph, indices: ValueId) -> Option<bool> {
    let (shape, steps) = (graph[indices].ty.shape()?, steps(graph, indices, MAX_DEPTH)?);
    let in_order =
        |axis: usize| shape[axis].is(1) || steps[axis].same_as(&Dim::product(&shape[axis + 1..]));
    Some((0..shape.len()).all(in_order))
}

/// Replaces a node by the first `ends` elements along the leading axes of `data`, in its own shape.
fn as_prefix(patch: &mut Patch<'_>, node: NodeId, data: ValueId, ends: &[Dim]) -> Rewrite {
    let (whole, shape) = (patch.shape(data)?, patch.shape(patch.result(node)?)?);
    let is_cut = |&axis: &usize| !ends[axis].same_as(&whole[axis]);
    let cut: Vec<usize> = (0..ends.len()).filter(is_cut).collect();
    if cut.is_empty() {
        // Sizes are easier to spell from the shape that the data had before it was flattened.
        let data = regrouped_from(patch, data).unwrap_or(data);
        let same = reshape_to(patch, data, &shape)?;
        return patch.finish(same);
    }
    let limits = vector_of(patch, cut.iter().map(|&axis| &ends[axis]))?;
    let axes: Vec<i64> = cut.iter().map(|&axis| axis as i64).collect();
    let prefix = op!(patch, Slice(data, vec![0; axes.len()], limits, axes));
    // With its sizes given outright, the Reshape fails on too short data as the original does.
    let sizes = vector_of(patch, shape.iter())?;
    let may_be_zero = shape.iter().any(|size| size.bounds().0 < 1);
    let same = op!(patch, Reshape(prefix, sizes; allowzero = i64::from(may_be_zero)));
    matches(crate::opset::is_native(patch, patch.producer(same).or_no_match()?, patch.target))?;
    patch.finish(same)
}

fn vector_of<'a>(patch: &mut Patch<'_>, sizes: impl Iterator<Item = &'a Dim>) -> Rewrite<ValueId> {
    let parts: Option<Vec<_>> =
        sizes.map(|size| size_from_inputs(patch, size).map(Operand::from)).collect();
    Ok(patch.emit("Concat", parts.or_no_match()?, attrs![axis = 0]))
}

fn gather(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [data, indices] = patch.operands(node)?;
    matches(patch.producer(indices).is_some() && count_up(patch, indices) == Some(true))?;
    let axis = patch.axis(data, patch[node].int("axis").or_no_match()?)? as usize;
    let (shape, count) = (patch.shape(data)?, Dim::product(&patch.shape(indices)?));
    if count.same_as(shape.get(axis).or_no_match()?) {
        return as_prefix(patch, node, data, &[]);
    }
    // The first rows of a mask that was flattened to be indexed.
    let rows = regrouped_from(patch, data).or_no_match()?;
    let row_length = Dim::product(patch.shape(rows)?.get(1..).or_no_match()?);
    matches(axis == 0 && shape[1..].iter().all(|size| size.is(1)) && row_length.bounds().1 > 1)?;
    as_prefix(patch, node, rows, &[count.exact_div(&row_length).or_no_match()?])
}

fn gather_nd(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [data, indices] = patch.operands(node)?;
    let concat = &patch[patch.made_by(indices, "Concat").or_no_match()?];
    let shape = patch.shape(indices)?;
    matches(!patch[node].flag("batch_dims") && concat.inputs().len() <= patch.shape(data)?.len())?;
    matches(patch.axis(indices, concat.int("axis").or_no_match()?)? == shape.len() as i64 - 1)?;
    let grid = [&shape[..shape.len() - 1], &[Dim::ONE]].concat();
    // Each column counts along the next axis of the grid, or is all zeros.
    let mut axes = (0..grid.len()).filter(|&axis| !grid[axis].is(1));
    let mut ends = Vec::new();
    for column in concat.operands() {
        matches(patch.shape(column)? == grid)?;
        let steps = steps(patch, column, MAX_DEPTH).or_no_match()?;
        let mut moving = (0..grid.len()).filter(|&axis| !grid[axis].is(1) && !steps[axis].is(0));
        ends.push(match (moving.next(), moving.next()) {
            (None, _) => Dim::ONE,
            (Some(axis), None) if steps[axis].is(1) && axes.next() == Some(axis) => {
                grid[axis].clone()
            }
            _ => return matches(false),
        });
    }
    matches(axes.next().is_none())?;
    as_prefix(patch, node, data, &ends)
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
