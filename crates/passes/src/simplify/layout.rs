//! Data movement that moves nothing, and chains of it.

use graphlathe_ir::{Dim, Graph, NodeId, Op, Operand, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::regrouped_from;
use graphlathe_rewrite::matchers::slices::{Cut, cuts, part_of};
use graphlathe_rewrite::matchers::transposes::{compose, permutation, transposed};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

pub const RULES: &[Rule] = &[
    Rule {
        name: "moves-nothing",
        roots: &[
            Op::Concat,
            Op::Expand,
            Op::Flatten,
            Op::Pad,
            Op::Reshape,
            Op::Slice,
            Op::Split,
            Op::Squeeze,
            Op::Tile,
            Op::Transpose,
        ],
        rewrite: moves_nothing,
    },
    Rule { name: "merge-transposes", roots: &[Op::Transpose], rewrite: merge_transposes },
    Rule { name: "merge-slices", roots: &[Op::Slice], rewrite: merge_slices },
    Rule { name: "slices-to-split", roots: &[Op::Slice], rewrite: slices_to_split },
    Rule { name: "merge-concats", roots: &[Op::Concat], rewrite: merge_concats },
    Rule {
        name: "implied-expand",
        roots: &[
            Op::Add,
            Op::And,
            Op::Div,
            Op::Equal,
            Op::Expand,
            Op::Greater,
            Op::GreaterOrEqual,
            Op::Less,
            Op::LessOrEqual,
            Op::Mul,
            Op::Or,
            Op::Sub,
            Op::Where,
        ],
        rewrite: implied_expand,
    },
];

fn moves_nothing(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], result) = (patch.operands(node)?, patch.result(node)?);
    let all = |input: usize, test: fn(&i64) -> bool| {
        patch.constant_ints(node, input).is_ok_and(|ints| ints.iter().flatten().all(test))
    };
    matches(match patch[node].kind() {
        Op::Concat => patch[node].inputs().len() == 1,
        Op::Split => patch[node].outputs().len() == 1,
        Op::Pad => all(1, |&pad| pad == 0),
        Op::Transpose => permutation(patch, node).is_some_and(|order| order.is_sorted()),
        // A reversal has the shape of its input too.
        Op::Slice => all(4, |&step| step > 0) && patch.same_shape(x, result),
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
        patch[user].kind() == Op::Slice && patch[user].block() == patch[node].block()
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
        Op::Split,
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
        let inner = patch.made_by(value, Op::Concat)?;
        (patch.only_used_by(value, Op::Concat).is_some() && axis_of(inner) == Some(axis))
            .then_some(inner)
    };
    // A chain is merged once, from its last node. Link by link that would take quadratic time.
    let outer = patch.only_used_by(result, Op::Concat);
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
    let concat = patch.emit(
        Op::Concat,
        merged.into_iter().map(Operand::from).collect(),
        attrs![axis = axis],
    );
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
        patch[node].inputs().iter().take(if patch[node].kind() == Op::Expand { 1 } else { 3 });
    let expanded = |(index, input): (usize, &Option<ValueId>)| {
        let source = match patch.made_by((*input)?, Op::Expand) {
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
