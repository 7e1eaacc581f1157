//! Rotary position embeddings that rotate the two halves of each head, as RotaryEmbedding.
//!
//! `x` has four axes: batch, heads and length in either order, and the size of a head. `first` and
//! `second` are the halves of its last axis.

mod halves;

use graphlathe_ir::{Dim, Graph, NodeId, Op, ValueId, op};
use graphlathe_rewrite::matchers::reshapes::reshape_to;
use graphlathe_rewrite::matchers::slices::part_of;
use graphlathe_rewrite::matchers::values::take;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure};

use super::patterns::{Nodes, attempt};
use halves::has_equal_halves;

pub const RULES: &[Rule] = &[
    Rule { name: "rotary-embedding", roots: &[Op::Add], rewrite: with_rotated_half },
    Rule { name: "rotary-embedding", roots: &[Op::Concat], rewrite: half_by_half },
];

/// `x`, rotated by the angles whose cosines and sines are in two tables.
#[derive(Clone, Copy)]
struct Rotation {
    x: ValueId,
    cos: ValueId,
    sin: ValueId,
}

/// `x * cos + concat(-second, first) * sin`, with tables that hold each angle twice.
fn with_rotated_half(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let mut inner = Vec::new();
    let Rotation { x, cos, sin } = match_rotated_half(patch, root, &mut inner).or_no_match()?;

    let width = patch.shape(x)?[3].clone();
    for table in [cos, sin] {
        let table_width = patch[table].ty.shape().and_then(<[Dim]>::last);
        let repeats = table_width == Some(&width) && has_equal_halves(patch, table);
        ensure(repeats, "its tables do not provably hold each angle in both halves")?;
    }

    let half = width.fixed().or_no_match()? / 2;
    let cos = op!(patch, Slice(cos, [0], [half], [-1]));
    let sin = op!(patch, Slice(sin, [0], [half], [-1]));
    fuse(patch, root, Rotation { x, cos, sin }, inner)
}

fn match_rotated_half(graph: &Graph, add: NodeId, inner: &mut Nodes) -> Option<Rotation> {
    graph.commuted(add).find_map(|(cos_term, sin_term)| {
        let times_cos = graph.made_by(cos_term, Op::Mul)?;
        let times_sin = graph.made_by(sin_term, Op::Mul)?;
        graph.commuted(times_sin).find_map(|(rotated, sin)| {
            attempt(inner, |inner| {
                let concat = graph.made_by(rotated, Op::Concat)?;
                let [negated, first] = joined_on_last_axis(graph, concat)?;
                let [second] = take(graph, negated, Op::Neg, inner)?;
                let x = whole_of_halves(graph, first, second)?;
                let cos = graph.other_operand(times_cos, x)?;
                inner.extend([times_cos, times_sin, concat]);
                Some(Rotation { x, cos, sin })
            })
        })
    })
}

/// `concat(first * cos - second * sin, second * cos + first * sin)`.
fn half_by_half(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let mut inner = Vec::new();
    let rotation = match_half_by_half(patch, root, &mut inner).or_no_match()?;
    fuse(patch, root, rotation, inner)
}

fn match_half_by_half(graph: &Graph, concat: NodeId, inner: &mut Nodes) -> Option<Rotation> {
    let [difference, sum] = joined_on_last_axis(graph, concat)?;
    let [first_cos, second_sin] = products(graph, take(graph, difference, Op::Sub, inner)?)?;
    let [left, right] = products(graph, take(graph, sum, Op::Add, inner)?)?;
    inner.extend([first_cos, second_sin, left, right]);
    for (first, cos) in graph.commuted(first_cos) {
        for (second, sin) in graph.commuted(second_sin) {
            let are_terms_of_sum = |second_cos: NodeId, first_sin: NodeId| {
                graph.other_operand(second_cos, second) == Some(cos)
                    && graph.other_operand(first_sin, first) == Some(sin)
            };
            if (are_terms_of_sum(left, right) || are_terms_of_sum(right, left))
                && let Some(x) = whole_of_halves(graph, first, second)
            {
                return Some(Rotation { x, cos, sin });
            }
        }
    }
    None
}

/// The Muls that make both values.
fn products(graph: &Graph, [a, b]: [ValueId; 2]) -> Option<[NodeId; 2]> {
    Some([graph.made_by(a, Op::Mul)?, graph.made_by(b, Op::Mul)?])
}

/// The two operands of a Concat along the last axis of four.
fn joined_on_last_axis(graph: &Graph, concat: NodeId) -> Option<[ValueId; 2]> {
    match (graph[concat].inputs(), graph[concat].int("axis")) {
        (&[Some(first), Some(second)], Some(-1 | 3)) => Some([first, second]),
        _ => None,
    }
}

/// The value of rank 4 that `first` and `second` are the halves of, along its last axis.
fn whole_of_halves(graph: &Graph, first: ValueId, second: ValueId) -> Option<ValueId> {
    let (x, axis, range) = part_of(graph, first)?;
    let [_, _, _, width] = graph[x].ty.shape()? else { return None };
    let half = range.end;
    let is_first_half = axis == 3 && range.start == 0 && width.is(2 * half);
    if is_first_half && part_of(graph, second)? == (x, 3, half..2 * half) { Some(x) } else { None }
}

/// Checks and rewrites a rotation whose tables broadcast against one half of `x`.
fn fuse(patch: &mut Patch<'_>, root: NodeId, rotation: Rotation, inner: Nodes) -> Rewrite {
    let Rotation { x, cos, sin } = rotation;
    let result = patch.result(root)?;
    let shape = patch.shape(x)?;
    patch.require(Op::RotaryEmbedding, patch.dtype(x)?)?;
    ensure(patch.same_shape(x, result), "its tables may broadcast the result")?;
    patch.may_round_otherwise(x, result, Visible::LAST_DIGIT)?;
    let heads_axis = heads_axis(patch, rotation, &shape[3])?;

    let cos = as_cache(patch, cos, x, heads_axis)?;
    let sin = as_cache(patch, sin, x, heads_axis)?;
    for node in inner {
        patch.absorb(node);
    }
    let rotated = if heads_axis == 1 {
        op!(patch, RotaryEmbedding(x, cos, sin))
    } else {
        // With the length first, the operator takes `[batch, length, heads * size]`.
        let heads = shape[2].fixed().or_decline("the number of heads is not fixed")?;
        let packed_shape = [shape[0].clone(), shape[1].clone(), shape[3].clone() * heads];
        let packed = reshape_to(patch, x, &packed_shape)?;
        let rotated = op!(patch, RotaryEmbedding(packed, cos, sin; num_heads = heads));
        reshape_to(patch, rotated, &shape)?
    };
    patch.finish(rotated)
}

/// Axis 1 or 2 of `x`, whichever both tables are broadcast along.
fn heads_axis(graph: &Graph, rotation: Rotation, head_size: &Dim) -> Rewrite<usize> {
    let tables = [shape_at_rank_4(graph, rotation.cos)?, shape_at_rank_4(graph, rotation.sin)?];
    let is_half_a_head = |table: &Vec<Dim>| table[3].clone() * 2 == *head_size;
    let fits =
        |axis: &usize| tables.iter().all(|table| table[*axis].is(1) && is_half_a_head(table));
    [1, 2].into_iter().find(fits).or_decline("its angles differ between heads")
}

/// With the leading axes of size 1 that broadcasting adds.
fn shape_at_rank_4(graph: &Graph, table: ValueId) -> Rewrite<Vec<Dim>> {
    let shape = graph.shape(table)?;
    Ok([vec![Dim::ONE; 4usize.saturating_sub(shape.len())], shape].concat())
}

/// `table` as the operator takes it: `[batch, length, size / 2]`, with no axis left to broadcast.
/// `heads` is the axis of the heads in `x`.
fn as_cache(patch: &mut Patch<'_>, table: ValueId, x: ValueId, heads: usize) -> Rewrite<ValueId> {
    let length_axis = if heads == 1 { 2 } else { 1 };
    let mut own = shape_at_rank_4(patch, table)?;
    own.remove(heads);
    let cache = reshape_to(patch, table, &own)?;
    let shape = patch.shape(x)?;
    if own[0].same_as(&shape[0]) && own[1].same_as(&shape[length_axis]) {
        return Ok(cache);
    }
    let batch = patch.size(x, 0);
    let length = patch.size(x, length_axis as i64);
    let full_shape = op!(patch, Concat(batch, length, [1]; axis = 0));
    Ok(op!(patch, Expand(cache, full_shape)))
}
