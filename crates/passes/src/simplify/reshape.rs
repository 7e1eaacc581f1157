//! Reshapes: constant shapes for computed ones, and one node for a chain.

use graphlathe_ir::{Dim, NodeId, Op, ValueId, op};
use graphlathe_rewrite::matchers::reshapes::{regrouped, regrouped_from, reshape_to};
use graphlathe_rewrite::matchers::transposes::{swap_last, transposed};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

pub const RULES: &[Rule] = &[
    Rule {
        name: "merge-reshapes",
        roots: &[Op::Flatten, Op::Reshape, Op::Squeeze, Op::Transpose, Op::Unsqueeze],
        rewrite: merge_reshapes,
    },
    Rule { name: "constant-shape", roots: &[Op::Reshape], rewrite: constant_shape },
    Rule { name: "reshaped-transpose", roots: &[Op::Reshape], rewrite: reshaped_transpose },
    Rule { name: "reshaped-gemm", roots: &[Op::Reshape], rewrite: reshaped_gemm },
];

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
    let absolute = patch[node].kind() == Op::Reshape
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
        matches(crate::versions::is_native(
            patch,
            patch.producer(regrouped).or_no_match()?,
            patch.legality,
        ))?;
        regrouped
    };
    let direct = op!(patch, Transpose(x; perm = swap_last(rank)));
    patch.finish(direct)
}

/// A Gemm on flattened rows, which MatMul needs no flattening for.
fn reshaped_gemm(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [product] = patch.operands(node)?;
    let gemm = patch.made_by(product, Op::Gemm).or_no_match()?;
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
