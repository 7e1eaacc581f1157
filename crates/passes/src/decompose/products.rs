//! Matrix products with transposed or scaled factors.

use graphlathe_ir::{NodeId, ValueId, op};
use graphlathe_rewrite::matchers::transposes::swap_last;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

/// A Gemm whose first operand is not a matrix, or that has no third.
pub fn gemm(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let node = patch[id].clone();
    let [a, b] = factors(patch, id)?;
    let alpha = node.float("alpha").unwrap_or(1.0);
    let beta = node.float("beta").unwrap_or(1.0);
    let scales_are_whole = alpha.fract() == 0.0 && beta.fract() == 0.0;
    ensure(patch.dtype(a)?.is_float() || scales_are_whole, "it scales integers by a fraction")?;

    let product = op!(patch, MatMul(a, b));
    let mut y = scaled(patch, product, alpha);
    if let Some(bias) = node.input(2)
        && beta != 0.0
    {
        y = op!(patch, Add(y, scaled(patch, bias, beta)));
    }
    patch.finish(y)
}

/// The result of a com.microsoft.FusedMatMul.
pub fn fused_matmul(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let node = patch[id].clone();
    ensure(!node.flag("transBatchA") && !node.flag("transBatchB"), "it transposes batch axes")?;
    let [a, b] = factors(patch, id)?;
    let alpha = f64::from(node.float("alpha").or_no_match()?);
    Ok(op!(patch, Mul(op!(patch, MatMul(a, b)), alpha)))
}

/// `x`, with `bias` added if there is one.
pub fn plus_bias(patch: &mut Patch<'_>, x: ValueId, bias: Option<ValueId>) -> ValueId {
    match bias {
        Some(bias) => op!(patch, Add(x, bias)),
        None => x,
    }
}

/// The two factors of a product, each transposed if the node's `transA` or `transB` says so.
fn factors(patch: &mut Patch<'_>, node: NodeId) -> Rewrite<[ValueId; 2]> {
    let mut factors = patch.operands(node)?;
    for (factor, flag) in factors.iter_mut().zip(["transA", "transB"]) {
        let rank = patch.rank(*factor)? as usize;
        if patch[node].flag(flag) && rank > 1 {
            *factor = op!(patch, Transpose(*factor; perm = swap_last(rank)));
        }
    }
    Ok(factors)
}

fn scaled(patch: &mut Patch<'_>, x: ValueId, factor: f32) -> ValueId {
    if factor == 1.0 { x } else { op!(patch, Mul(x, f64::from(factor))) }
}
