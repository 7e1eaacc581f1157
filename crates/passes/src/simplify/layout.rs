//! Data movement that moves nothing, and chains of it.

use std::ops::Range;

use graphlathe_ir::{BlockId, Dim, Graph, NodeId, Op, Operand, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::reshaped_from;
use graphlathe_rewrite::matchers::slices::{Cut, cuts, part_of};
use graphlathe_rewrite::matchers::transposes::{compose, permutation, transposed};
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

pub const RULES: &[Rule] = &[
    Rule { name: "moves-nothing", roots: MOVEMENTS, rewrite: moves_nothing },
    Rule { name: "merge-transposes", roots: &[Op::Transpose], rewrite: merge_transposes },
    Rule { name: "merge-slices", roots: &[Op::Slice], rewrite: merge_slices },
    Rule { name: "slices-to-split", roots: &[Op::Slice], rewrite: slices_to_split },
    Rule { name: "merge-concats", roots: &[Op::Concat], rewrite: merge_concats },
    Rule { name: "implied-expand", roots: BROADCASTING, rewrite: implied_expand },
];

/// The operators whose result can be their first operand.
#[rustfmt::skip]
const MOVEMENTS: &[Op] = &[
    Op::Concat, Op::Expand, Op::Flatten, Op::Pad, Op::Reshape, Op::Slice, Op::Split, Op::Squeeze,
    Op::Tile, Op::Transpose,
];
/// The operators that broadcast their operands, and that exporters put an Expand before.
#[rustfmt::skip]
const BROADCASTING: &[Op] = &[
    Op::Add, Op::And, Op::Div, Op::Equal, Op::Expand, Op::Greater, Op::GreaterOrEqual, Op::Less,
    Op::LessOrEqual, Op::Mul, Op::Or, Op::Sub, Op::Where,
];
/// A Slice of a value with more uses is not searched for its siblings.
const MAX_USES: usize = 16;

/// A node whose result is its first operand.
fn moves_nothing(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let result = patch.result(node)?;
    // An absent input passes the test.
    let all_of_input = |input: usize, test: fn(&i64) -> bool| {
        patch.constant_ints(node, input).is_ok_and(|ints| ints.iter().flatten().all(test))
    };
    matches(match patch[node].kind() {
        Op::Concat => patch[node].inputs().len() == 1,
        Op::Split => patch[node].outputs().len() == 1,
        Op::Pad => all_of_input(1, |&pad| pad == 0),
        Op::Transpose => permutation(patch, node).is_some_and(|order| order.is_sorted()),
        // A reversal has the shape of its input too.
        Op::Slice => all_of_input(4, |&step| step > 0) && patch.same_shape(x, result),
        _ => patch.same_shape(x, result),
    })?;
    patch.finish(x)
}

/// Two Transposes in a row.
fn merge_transposes(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [middle] = patch.operands(node)?;
    let (x, first) = transposed(patch, middle).or_no_match()?;
    let second = permutation(patch, node).or_no_match()?;
    let merged = op!(patch, Transpose(x; perm = compose(&first, &second)));
    patch.finish(merged)
}

/// Two Slices in a row, on different axes.
fn merge_slices(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (middle, second) = cuts(patch, node).or_no_match()?;
    let inner = patch.producer(middle).or_no_match()?;
    let (x, first) = cuts(patch, inner).or_no_match()?;
    let all = [first, second].concat();

    ensure(all.iter().map(|cut| cut.axis).all_unique(), "both cut the same axis")?;

    let list = |field: fn(&Cut) -> i64| Operand::from(all.iter().map(field).collect_vec());
    let mut inputs =
        vec![x.into(), list(|cut| cut.start), list(|cut| cut.end), list(|cut| cut.axis)];
    if all.iter().any(|cut| cut.step != 1) {
        inputs.push(list(|cut| cut.step));
    }
    patch.absorb(inner);
    let merged = patch.emit(Op::Slice, inputs, Vec::new());
    patch.finish(merged)
}

/// Slices that together cover one axis, as a Split. The root is the one that starts at 0.
fn slices_to_split(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (x, axis, range) = part_of(patch, patch.result(node)?).or_no_match()?;
    matches(range.start == 0 && patch[x].uses().len() <= MAX_USES)?;
    let siblings = slices_along(patch, x, axis, patch[node].block());
    let mut end = range.end;
    let mut parts = vec![Part { slice: node, range }];
    while let Some(next) =
        siblings.iter().find(|part| part.range.start == end && !part.range.is_empty())
    {
        end = next.range.end;
        parts.push(next.clone());
    }
    matches(parts.len() > 1 && patch.shape(x)?.get(axis as usize) == Some(&Dim::Fixed(end)))?;

    // The Split must precede every user of every part.
    patch.build_after(x);
    let sizes = parts.iter().map(|part| part.range.end - part.range.start).collect_vec();
    let inputs = vec![x.into(), sizes.into()];
    let results = patch.emit_results(Op::Split, inputs, attrs![axis = axis], parts.len());
    for (part, result) in parts.into_iter().zip(results) {
        patch.absorb(part.slice);
        patch.replace(patch.result(part.slice)?, result)?;
    }
    Ok(())
}

/// A Slice that takes one range of one axis.
#[derive(Clone)]
struct Part {
    slice: NodeId,
    range: Range<i64>,
}

/// The Slices in `block` that take a part of `x` along `axis`.
fn slices_along(graph: &Graph, x: ValueId, axis: i64, block: BlockId) -> Vec<Part> {
    let mut parts = Vec::new();
    for slice in graph.consumers(x) {
        if graph[slice].kind() == Op::Slice
            && graph[slice].block() == block
            && let Some(result) = graph[slice].output(0)
            && let Some((source, cut_axis, range)) = part_of(graph, result)
            && source == x
            && cut_axis == axis
        {
            parts.push(Part { slice, range });
        }
    }
    parts
}

/// Takes in the operands of inner Concats, and drops empty ones.
fn merge_concats(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = patch.result(node)?;
    let axis_of = |concat: NodeId| patch.axis(result, patch[concat].int("axis")?).ok();
    let axis = axis_of(node).or_no_match()?;
    // A chain is merged once, from its last node. Link by link that would take quadratic time.
    let outer = patch.only_used_by(result, Op::Concat);
    matches(outer.is_none_or(|outer| axis_of(outer) != Some(axis)))?;

    let mut pending = patch[node].operands().rev().collect_vec();
    let mut parts = Vec::new();
    while let Some(value) = pending.pop() {
        let size = patch[value].ty.shape().and_then(|shape| shape.get(axis as usize));
        if size.is_some_and(|size| size.is(0)) {
            continue;
        }
        if let Some(inner) = patch.made_by(value, Op::Concat)
            && patch.only_used_by(value, Op::Concat).is_some()
            && axis_of(inner) == Some(axis)
        {
            pending.extend(patch[inner].operands().rev());
        } else {
            parts.push(value);
        }
    }
    let is_unchanged = patch[node].operands().eq(parts.iter().copied());
    matches(!parts.is_empty() && !is_unchanged)?;

    let inputs = parts.into_iter().map(Operand::from).collect();
    let concat = patch.emit(Op::Concat, inputs, attrs![axis = axis]);
    patch.finish(concat)
}

/// An Expand, or an Unsqueeze of indices, whose work the next operator's broadcasting does anyway.
fn implied_expand(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    // The second input of an Expand is a shape, and is not broadcast.
    let count = if patch[node].kind() == Op::Expand { 1 } else { patch[node].inputs().len() };
    for index in 0..count {
        let Some(input) = patch[node].input(index) else { continue };
        let Some(source) = before_broadcasting(patch, input) else { continue };
        // Inference on the new node tells whether the result keeps its shape.
        let direct = patch.emit_like(node, &[(index, source)], Vec::new());
        if patch.same_shape(direct, patch.result(node)?) {
            return patch.finish(direct);
        }
    }
    Err(Declined::NoMatch)
}

/// What `value` is expanded from, or the integers that it is with leading axes of size 1.
fn before_broadcasting(graph: &Graph, value: ValueId) -> Option<ValueId> {
    if let Some(expand) = graph.made_by(value, Op::Expand) {
        return graph[expand].input(0);
    }
    let x = reshaped_from(graph, value)?;
    let added = graph[value].ty.shape()?.strip_suffix(graph[x].ty.shape()?)?;
    let adds_only_ones = !added.is_empty() && added.iter().all(|size| size.is(1));
    if adds_only_ones && graph[x].ty.dtype()?.is_integer() { Some(x) } else { None }
}
