//! Reshapes: constant shapes for computed ones, and one node for a chain.

use graphlathe_ir::{Dim, Graph, NodeId, ValueId};
use itertools::Itertools;

use super::layout::{permutation, swap_last, transposed};
use crate::op;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

pub const RULES: &[Rule] = &[
    Rule {
        name: "merge-reshapes",
        roots: &["Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"],
        rewrite: merge_reshapes,
    },
    Rule { name: "constant-shape", roots: &["Reshape"], rewrite: constant_shape },
    Rule { name: "reshaped-transpose", roots: &["Reshape"], rewrite: reshaped_transpose },
    Rule { name: "reshaped-gemm", roots: &["Reshape"], rewrite: reshaped_gemm },
];

/// The operand of a node that keeps all elements in their order.
pub fn regrouped(graph: &Graph, node: NodeId) -> Option<ValueId> {
    let x = graph[node].input(0)?;
    let moves_only_ones = || {
        let shape = graph[x].ty.shape()?;
        Some(
            permutation(graph, node)?
                .into_iter()
                .filter(|&axis| !shape.get(axis as usize).is_some_and(|size| size.is(1)))
                .is_sorted(),
        )
    };
    match graph[node].kind() {
        "Flatten" | "Reshape" | "Squeeze" | "Unsqueeze" => Some(x),
        "Transpose" => moves_only_ones()?.then_some(x),
        _ => None,
    }
}

/// What `value` was made from, by a node that keeps all elements in their order.
pub fn regrouped_from(graph: &Graph, value: ValueId) -> Option<ValueId> {
    regrouped(graph, graph.producer(value)?)
}

/// `x` with leading axes of size 1, up to `rank`.
pub fn with_rank(patch: &mut Patch<'_>, x: ValueId, rank: i64) -> Rewrite<ValueId> {
    let missing = (0..rank - patch.rank(x)?).collect_vec();
    Ok(if missing.is_empty() { x } else { op!(patch, Unsqueeze(x, missing)) })
}

/// A constant that makes Reshape turn `from` into `to` at every size, zero included. The two must
/// have as many elements. A -1 is only used where the other sizes cannot be zero.
pub fn constant_target(from: &[Dim], to: &[Dim]) -> Option<Vec<i64>> {
    let entry = |(axis, size): (usize, &Dim)| match size.fixed() {
        Some(size @ 1..) => size,
        _ if from.get(axis).is_some_and(|own| own.same_as(size)) => 0,
        _ => -1,
    };
    let target = to.iter().enumerate().map(entry).collect_vec();
    let copies = target.iter().zip(to).any(|(&entry, size)| entry == 0 && size.bounds().0 < 1);
    match target.iter().filter(|&&entry| entry == -1).count() {
        0 => Some(target),
        1 if !copies => Some(target),
        _ => None,
    }
}

/// `x` in the shape `to`, which has as many elements, without computing that shape at run time.
pub fn reshape_to(patch: &mut Patch<'_>, x: ValueId, to: &[Dim]) -> Rewrite<ValueId> {
    let from = patch[x].ty.shape().unwrap_or_default();
    if patch[x].ty.rank() == Some(to.len()) && from.iter().zip(to).all(|(a, b)| a.same_as(b)) {
        return Ok(x);
    }
    match (
        constant_target(from, to),
        patch[x].ty.shape().and_then(|from| inserted_ones(from, to)),
        inserted_ones(to, from),
    ) {
        (Some(target), ..) => Ok(op!(patch, Reshape(x, target))),
        (_, Some(axes), _) => Ok(op!(patch, Unsqueeze(x, axes))),
        (_, _, Some(axes)) => Ok(op!(patch, Squeeze(x, axes))),
        _ => None.or_decline("the shape is not known well enough to be constant"),
    }
}

/// The axes of size 1 that `long` has besides those of `short`.
fn inserted_ones(short: &[Dim], long: &[Dim]) -> Option<Vec<i64>> {
    let mut rest = short.iter().peekable();
    let axes =
        long.iter().positions(|size| rest.next_if(|own| own.same_as(size)).is_none()).collect_vec();
    (rest.peek().is_none() && !axes.is_empty() && axes.iter().all(|&axis| long[axis].is(1)))
        .then(|| axes.into_iter().map(|axis| axis as i64).collect())
}

fn constant_shape(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x, shape], result) = (patch.operands(node)?, patch.result(node)?);
    // A shape that depends on data must still be held against the number of elements at run time.
    let sizes = patch[shape].contents.as_ref().or(patch[shape].sizes.as_ref());
    matches(
        patch.constant(shape).is_none()
            && sizes.is_some_and(|sizes| sizes.iter().all(Dim::is_known)),
    )?;
    let reshaped = reshape_to(patch, x, &patch.shape(result)?)?;
    patch.finish(reshaped)
}

fn merge_reshapes(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let middle = regrouped(patch, node).or_no_match()?;
    let x = regrouped_from(patch, middle).or_no_match()?;
    let result = patch.result(node)?;
    // A 0 in the shape would refer to another input.
    let never_copies = |shape: ValueId| {
        patch
            .elements(shape)
            .is_some_and(|sizes| sizes.iter().all(|size| size.equals(&Dim::ZERO) == Some(false)))
    };
    let absolute = patch[node].kind() == "Reshape"
        && (patch[node].flag("allowzero") || patch[node].input(1).is_some_and(never_copies));
    let merged = match patch.shape(result).and_then(|to| reshape_to(patch, x, &to)) {
        Err(_) if absolute => patch.emit_like(node, &[(0, x)], Vec::new()),
        merged => merged?,
    };
    patch.finish(merged)
}

/// Batch axes that are merged for a transpose of the last two, and then taken apart again.
fn reshaped_transpose(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [swapped] = patch.operands(node)?;
    let (merged, order) = transposed(patch, swapped).or_no_match()?;
    let x = regrouped_from(patch, merged).or_no_match()?;
    let (middle, result) = (patch.shape(merged)?, patch.shape(patch.result(node)?)?);
    let (rank, inner, mut to) = (result.len(), order.len(), result.clone());
    matches(rank >= 2 && inner >= 2 && order == swap_last(inner))?;
    to.swap(rank - 2, rank - 1);
    ensure(to[rank - 2..] == middle[inner - 2..], "the axes are not provably the same")?;
    let x = if patch.shape(x)? == to {
        x
    } else {
        // Only where the shape is given outright, and nothing is left over to be computed twice.
        let shape = patch[node]
            .input(1)
            .filter(|&shape| patch.elements(shape) == Some(result))
            .or_no_match()?;
        patch.absorb(patch.producer(swapped).or_no_match()?);
        let regrouped =
            op!(patch, Reshape(x, op!(patch, Gather(shape, swap_last(rank))); allowzero = 1));
        matches(crate::opset::is_native(
            patch,
            patch.producer(regrouped).or_no_match()?,
            patch.target,
        ))?;
        regrouped
    };
    let direct = op!(patch, Transpose(x; perm = swap_last(rank)));
    patch.finish(direct)
}

/// A Gemm on flattened rows, which MatMul needs no flattening for.
fn reshaped_gemm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [product] = patch.operands(node)?;
    let gemm = patch.made_by(product, "Gemm").or_no_match()?;
    let ([rows, weight], source) = (patch.operands(gemm)?, patch[gemm].clone());
    let x = regrouped_from(patch, rows).or_no_match()?;
    matches(
        !source.flag("transA")
            && source.float("alpha") == Some(1.0)
            && source.float("beta") == Some(1.0),
    )?;
    matches(
        source.input(2).is_none_or(|bias| patch[bias].ty.rank().is_some_and(|rank| rank <= 1)),
    )?;
    matches(
        !source.flag("transB")
            || (patch.constant(weight).is_some() && patch.only_consumer(weight).is_some()),
    )?;
    let (from, to) = (patch.shape(x)?, patch.shape(patch.result(node)?)?);
    let lead = |shape: &[Dim]| shape.split_last().map(|(_, lead)| lead.to_vec());
    ensure(
        from.last() == patch.shape(rows)?.last() && lead(&from) == lead(&to),
        "the axes are not provably the same",
    )?;
    patch.absorb(gemm);
    let weight = if source.flag("transB") { op!(patch, Transpose(weight)) } else { weight };
    let product = op!(patch, MatMul(x, weight));
    let y = source.input(2).map_or(product, |bias| op!(patch, Add(product, bias)));
    patch.finish(y)
}
