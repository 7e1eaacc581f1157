//! Data movement that moves nothing, and chains of it.

use graphlathe_ir::{Dim, Graph, NodeId, Op, ValueId, attrs};
use itertools::Itertools;

use super::reshape::regrouped_from;
use crate::op;
use crate::rewrite::{Matching, Operand, OrDecline, Patch, Rewrite, Rule, ensure, matches};

pub const RULES: &[Rule] = &[
    Rule {
        name: "moves-nothing",
        roots: &[
            "Concat",
            "Expand",
            "Flatten",
            "Pad",
            "Reshape",
            "Slice",
            "Split",
            "Squeeze",
            "Tile",
            "Transpose",
        ],
        rewrite: moves_nothing,
    },
    Rule { name: "merge-transposes", roots: &["Transpose"], rewrite: merge_transposes },
    Rule { name: "merge-slices", roots: &["Slice"], rewrite: merge_slices },
    Rule { name: "slices-to-split", roots: &["Slice"], rewrite: slices_to_split },
    Rule { name: "merge-concats", roots: &["Concat"], rewrite: merge_concats },
    Rule {
        name: "implied-expand",
        roots: &[
            "Add",
            "And",
            "Div",
            "Equal",
            "Expand",
            "Greater",
            "GreaterOrEqual",
            "Less",
            "LessOrEqual",
            "Mul",
            "Or",
            "Sub",
            "Where",
        ],
        rewrite: implied_expand,
    },
];

/// The order of axes of a Transpose.
pub fn permutation(graph: &Graph, node: NodeId) -> Option<Vec<i64>> {
    let reversed = || Some((0..graph.rank(graph[node].input(0)?).ok()?).rev().collect());
    let order: Vec<i64> = graph[node].ints("perm").map(<[i64]>::to_vec).or_else(reversed)?;
    (graph[node].kind() == "Transpose" && order.iter().sorted().copied().eq(0..order.len() as i64))
        .then_some(order)
}

/// The operand and the order of axes, if `value` is made by a Transpose.
pub fn transposed(graph: &Graph, value: ValueId) -> Option<(ValueId, Vec<i64>)> {
    let node = graph.made_by(value, "Transpose")?;
    Some((graph[node].input(0)?, permutation(graph, node)?))
}

/// The order that swaps the last two of `rank` axes.
pub fn swap_last(rank: usize) -> Vec<i64> {
    let kept = rank.saturating_sub(2) as i64;
    (0..kept).chain((kept..rank as i64).rev()).collect()
}

/// `first`, then `second`.
pub fn compose(first: &[i64], second: &[i64]) -> Vec<i64> {
    second.iter().filter_map(|&axis| first.get(axis as usize).copied()).collect()
}

fn moves_nothing(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], result) = (patch.operands(node)?, patch.result(node)?);
    let all = |input: usize, test: fn(&i64) -> bool| {
        patch.constant_ints(node, input).is_ok_and(|ints| ints.iter().flatten().all(test))
    };
    matches(match patch[node].kind() {
        "Concat" => patch[node].inputs().len() == 1,
        "Split" => patch[node].outputs().len() == 1,
        "Pad" => all(1, |&pad| pad == 0),
        "Transpose" => permutation(patch, node).is_some_and(|order| order.is_sorted()),
        // A reversal has the shape of its input too.
        "Slice" => all(4, |&step| step > 0) && patch.same_shape(x, result),
        _ => patch.same_shape(x, result),
    })?;
    patch.finish(x)
}

fn merge_transposes(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [middle] = patch.operands(node)?;
    let ((x, first), second) =
        transposed(patch, middle).zip(permutation(patch, node)).or_no_match()?;
    let merged = op!(patch, Transpose(x; perm = compose(&first, &second)));
    patch.finish(merged)
}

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
    let x = graph[node].input(0).filter(|_| graph[node].kind() == "Slice")?;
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
    if graph[node].kind() == "Split" {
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

fn merge_slices(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (middle, second) = cuts(patch, node).or_no_match()?;
    let inner = patch.producer(middle).or_no_match()?;
    let (x, first) = cuts(patch, inner).or_no_match()?;
    let all = [first, second].concat();
    ensure(all.iter().map(|cut| cut.axis).all_unique(), "both cut the same axis")?;
    let list = |field: fn(&Cut) -> i64| all.iter().map(field).collect_vec();
    let steps = all.iter().any(|cut| cut.step != 1).then(|| Operand::from(list(|cut| cut.step)));
    patch.absorb(inner);
    let merged = op!(
        patch,
        Slice(
            x,
            list(|cut| cut.start),
            list(|cut| cut.end),
            list(|cut| cut.axis),
            steps.unwrap_or(Operand::Absent)
        )
    );
    patch.finish(merged)
}

/// Slices that together cover one axis.
fn slices_to_split(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (x, axis, own) = part_of(patch, patch.result(node)?)
        .filter(|(x, _, range)| range.start == 0 && patch[*x].uses().len() <= 16)
        .or_no_match()?;
    let siblings = patch.consumers(x).filter(|&user| {
        patch[user].kind() == "Slice" && patch[user].block() == patch[node].block()
    });
    let parts = siblings.filter_map(|user| {
        Some((
            user,
            part_of(patch, patch[user].output(0)?).filter(|part| (part.0, part.1) == (x, axis))?.2,
        ))
    });
    let (parts, mut chain) = (parts.collect_vec(), vec![(node, own)]);
    while let Some(next) = parts.iter().find(|(_, range)| {
        !range.is_empty() && Some(range.start) == chain.last().map(|last| last.1.end)
    }) {
        chain.push(next.clone());
    }
    matches(
        chain.len() > 1
            && chain.last().map(|last| Dim::Fixed(last.1.end)).as_ref()
                == patch.shape(x)?.get(axis as usize),
    )?;
    // The Split must precede every user of every part.
    patch.build_after(x);
    let sizes = chain.iter().map(|(_, range)| range.end - range.start).collect_vec();
    let results = patch.emit_results(
        Op::standard("Split"),
        vec![x.into(), sizes.into()],
        attrs![axis = axis],
        chain.len(),
    );
    chain.into_iter().zip(results).try_for_each(|((slice, _), part)| {
        patch.absorb(slice);
        patch.replace(patch.result(slice)?, part)
    })
}

/// Takes in the operands of inner Concats, and drops empty ones.
fn merge_concats(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = patch.result(node)?;
    let axis_of = |concat: NodeId| patch.axis(result, patch[concat].int("axis")?).ok();
    let axis = axis_of(node).or_no_match()?;
    let inner_concat = |value: ValueId| {
        let inner = patch.made_by(value, "Concat")?;
        (patch.only_used_by(value, "Concat").is_some() && axis_of(inner) == Some(axis))
            .then_some(inner)
    };
    // A chain is merged once, from its last node. Link by link that would take quadratic time.
    let outer = patch.only_used_by(result, "Concat");
    matches(outer.is_none_or(|outer| axis_of(outer) != Some(axis)))?;
    let is_empty = |value: ValueId| {
        let size = patch[value].ty.shape().and_then(|shape| shape.get(axis as usize));
        size.is_some_and(|size| size.is(0))
    };
    let mut pending = patch[node].operands().rev().collect_vec();
    let mut merged = Vec::new();
    while let Some(value) = pending.pop() {
        match inner_concat(value) {
            _ if is_empty(value) => {}
            Some(inner) => pending.extend(patch[inner].operands().rev()),
            None => merged.push(value),
        }
    }
    matches(!merged.is_empty() && !patch[node].operands().eq(merged.iter().copied()))?;
    let concat =
        patch.emit("Concat", merged.into_iter().map(Operand::from).collect(), attrs![axis = axis]);
    patch.finish(concat)
}

/// The indices that `value` is, with leading axes of size 1.
fn without_leading_ones(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let x = regrouped_from(graph, value)?;
    let lead = graph[value].ty.shape()?.strip_suffix(graph[x].ty.shape()?)?;
    let is_needless = !lead.is_empty() && lead.iter().all(|size| size.is(1));
    (is_needless && graph[x].ty.dtype()?.is_integer()).then_some(x)
}

/// An Expand, or an Unsqueeze of indices, whose work the next operator's broadcasting does anyway.
fn implied_expand(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let inputs =
        patch[node].inputs().iter().take(if patch[node].kind() == "Expand" { 1 } else { 3 });
    let expanded = |(index, input): (usize, &Option<ValueId>)| {
        let source = match patch.made_by((*input)?, "Expand") {
            Some(expand) => patch[expand].input(0),
            None => without_leading_ones(patch, (*input)?),
        };
        Some((index, source?))
    };
    for (index, source) in inputs.enumerate().filter_map(expanded).collect_vec() {
        let direct = patch.emit_like(node, &[(index, source)], Vec::new());
        if patch.same_shape(direct, patch.result(node)?) {
            return patch.finish(direct);
        }
    }
    matches(false)
}
