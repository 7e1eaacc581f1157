//! Reshapes: constant shapes for computed ones, and one node for a chain.

use graphlathe_ir::{Dim, Graph, NodeId, Op, ValueId, op};
use graphlathe_rewrite::matchers::reshapes::{reshape_to, reshaped_from, reshaped_operand};
use graphlathe_rewrite::matchers::transposes::{swap_last, transposed};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

use crate::versions::is_native;

pub const RULES: &[Rule] = &[
    Rule { name: "merge-reshapes", roots: RESHAPING, rewrite: merge_reshapes },
    Rule { name: "constant-shape", roots: &[Op::Reshape], rewrite: constant_shape },
    Rule { name: "reshaped-transpose", roots: &[Op::Reshape], rewrite: reshaped_transpose },
    Rule { name: "reshaped-gemm", roots: &[Op::Reshape], rewrite: reshaped_gemm },
];

const RESHAPING: &[Op] = &[Op::Flatten, Op::Reshape, Op::Squeeze, Op::Transpose, Op::Unsqueeze];

/// A Reshape to a computed shape that a constant can describe, with its 0 and -1.
fn constant_shape(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, shape] = patch.operands(node)?;
    matches(patch.constant(shape).is_none())?;
    // A shape that depends on data must still be held against the number of elements at run time.
    let sizes = patch[shape].contents.as_ref().or(patch[shape].sizes.as_ref()).or_no_match()?;
    matches(sizes.iter().all(Dim::is_known))?;
    let reshaped = reshape_to(patch, x, &patch.shape(patch.result(node)?)?)?;
    patch.finish(reshaped)
}

/// Two nodes in a row that only change the shape.
fn merge_reshapes(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let middle = reshaped_operand(patch, node).or_no_match()?;
    let x = reshaped_from(patch, middle).or_no_match()?;
    let result = patch.result(node)?;
    let merged = match patch.shape(result).and_then(|shape| reshape_to(patch, x, &shape)) {
        Ok(merged) => merged,
        // No constant describes the shape, but the computed one can stay.
        Err(_) if ignores_shape_of_input(patch, node) => {
            patch.emit_like(node, &[(0, x)], Vec::new())
        }
        Err(declined) => return Err(declined),
    };
    patch.finish(merged)
}

/// Whether `node` is a Reshape with no 0 in its shape that would copy a size of its input.
fn ignores_shape_of_input(graph: &Graph, node: NodeId) -> bool {
    let sizes = graph[node].input(1).and_then(|shape| graph.elements(shape));
    let is_nonzero = |size: &Dim| size.equals(&Dim::ZERO) == Some(false);
    let has_no_zero = sizes.is_some_and(|sizes| sizes.iter().all(is_nonzero));
    graph[node].kind() == Op::Reshape && (has_no_zero || graph[node].flag("allowzero"))
}

/// Batch axes that are merged for a transpose of the last two, and then taken apart again.
fn reshaped_transpose(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [swapped] = patch.operands(node)?;
    let (merged, order) = transposed(patch, swapped).or_no_match()?;
    let mut x = reshaped_from(patch, merged).or_no_match()?;
    let merged_shape = patch.shape(merged)?;
    let result_shape = patch.shape(patch.result(node)?)?;
    let rank = result_shape.len();
    matches(rank >= 2 && order.len() >= 2 && order == swap_last(order.len()))?;

    let mut unswapped = result_shape.clone();
    unswapped.swap(rank - 2, rank - 1);
    let axes_agree = unswapped[rank - 2..] == merged_shape[order.len() - 2..];
    ensure(axes_agree, "the axes are not provably the same")?;

    if patch.shape(x)? != unswapped {
        // One Reshape has to stay. It takes the root's shape, which must hold no 0 or -1, and the
        // old Transpose must go, or it would be computed twice.
        let [_, shape] = patch.operands(node)?;
        matches(patch.elements(shape) == Some(result_shape))?;
        patch.absorb(patch.producer(swapped).or_no_match()?);
        let unswapped = op!(patch, Gather(shape, swap_last(rank)));
        x = op!(patch, Reshape(x, unswapped; allowzero = 1));
        matches(is_native(patch, patch.producer(x).or_no_match()?, patch.legality))?;
    }
    let direct = op!(patch, Transpose(x; perm = swap_last(rank)));
    patch.finish(direct)
}

/// A Gemm on flattened rows, as a MatMul, which needs no flattening.
fn reshaped_gemm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [product] = patch.operands(node)?;
    let id = patch.made_by(product, Op::Gemm).or_no_match()?;
    let [rows, mut weight] = patch.operands(id)?;
    let x = reshaped_from(patch, rows).or_no_match()?;

    let gemm = &patch[id];
    let is_unscaled = gemm.float("alpha") == Some(1.0) && gemm.float("beta") == Some(1.0);
    matches(is_unscaled && !gemm.flag("transA"))?;
    let bias = gemm.input(2);
    let is_same_for_all_rows = |bias: ValueId| matches!(patch[bias].ty.rank(), Some(0 | 1));
    matches(bias.is_none_or(is_same_for_all_rows))?;
    let transposes_weight = gemm.flag("transB");
    if transposes_weight {
        // The new Transpose must fold away, and leave no second copy of the weight.
        matches(patch.constant(weight).is_some() && patch.only_consumer(weight).is_some())?;
    }
    let from = patch.shape(x)?;
    let to = patch.shape(patch.result(node)?)?;
    let axes_agree =
        from.last() == patch.shape(rows)?.last() && leading_axes(&from) == leading_axes(&to);
    ensure(axes_agree, "the axes are not provably the same")?;

    patch.absorb(id);
    if transposes_weight {
        weight = op!(patch, Transpose(weight));
    }
    let mut result = op!(patch, MatMul(x, weight));
    if let Some(bias) = bias {
        result = op!(patch, Add(result, bias));
    }
    patch.finish(result)
}

/// All but the last.
fn leading_axes(shape: &[Dim]) -> Option<&[Dim]> {
    shape.split_last().map(|(_, leading)| leading)
}
