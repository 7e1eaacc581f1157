//! Residual sums with their norms, and activations with their biases.

use graphlathe_ir::{NodeId, Op, attrs};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

use super::{emit_fused, is_row_of, without_bias, zeros};

pub const RULES: &[Rule] = &[
    Rule {
        name: "skip-norm",
        roots: &[Op::LayerNormalization, Op::RMSNormalization],
        rewrite: skip_norm,
    },
    Rule { name: "bias-gelu", roots: &[Op::Gelu], rewrite: bias_gelu },
    Rule { name: "quick-gelu", roots: &[Op::Swish], rewrite: quick_gelu },
];

/// The longest row of zeros that is worth storing.
const MAX_ZEROS: usize = 1 << 16;

fn skip_norm(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([sum, scale], node) = (patch.operands(id)?, patch[id].clone());
    let add = patch.made_by(sum, Op::Add).or_no_match()?;
    let [a, b] = patch.operands(add)?;
    matches(node.results().count() == 1 && patch.constant(b).or(patch.constant(a)).is_none())?;
    ensure(patch.same_shape(a, b), "its terms may be broadcast")?;
    let (rank, dtype) = (patch.rank(sum)?, patch.dtype(sum)?);
    ensure(
        matches!(rank, 2 | 3) && patch.axis(sum, node.int("axis").or_no_match()?)? == rank - 1,
        "it is not over the last of two or three axes",
    )?;
    // They must also be there where the sum was, which is where the fused node goes.
    let fits = |row| is_row_of(patch, row, sum) && patch[row].ty.dtype() == Some(dtype);
    ensure(node.operands().skip(1).all(fits), "its parameters are not constant rows")?;
    let ((x, bias), skip) = [(a, b), (b, a)]
        .map(|(x, skip)| (without_bias(patch, x), skip))
        .into_iter()
        .find(|((_, bias), _)| bias.is_some())
        .unwrap_or(((a, None), b));
    let (name, parameters) = match node.kind() {
        Op::LayerNormalization => (Op::MsSkipLayerNormalization, vec![node.input(2), bias]),
        _ => (Op::MsSkipSimplifiedLayerNormalization, vec![bias]),
    };
    let inputs = [vec![Some(x), Some(skip), Some(scale)], parameters].concat();
    let epsilon = attrs![epsilon = node.float("epsilon").or_no_match()?];
    let is_shared = patch[sum].uses().len() > 1;
    patch.build_before(add);
    let results = emit_fused(patch, (name, if is_shared { 4 } else { 1 }), &inputs, epsilon)?;
    patch.replace(patch.result(id)?, results[0])?;
    if is_shared {
        // The CUDA kernel has no statistics.
        results[1..3].iter().for_each(|&statistic| patch.leave_out(statistic));
        patch.replace(sum, results[3])?;
    }
    Ok(())
}

fn bias_gelu(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [sum] = patch.operands(node)?;
    let (x, bias) = without_bias(patch, sum);
    // The fused kernels are vectorised, and so beat the standard one even with nothing to add.
    let width = patch.shape(x)?.last().and_then(|width| usize::try_from(width.fixed()?).ok());
    let width = width.filter(|&width| width <= MAX_ZEROS).or_no_match()?;
    let bias = match bias {
        Some(bias) => bias,
        None => patch.add_constant(zeros(patch.dtype(x)?, width).or_no_match()?),
    };
    let name = if patch[node].string("approximate") == Some("tanh") {
        Op::MsFastGelu
    } else {
        Op::MsBiasGelu
    };
    let fused = emit_fused(patch, (name, 1), &[Some(x), Some(bias)], Vec::new())?;
    patch.finish(fused[0])
}

fn quick_gelu(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let alpha = attrs![alpha = patch[node].float("alpha").or_no_match()?];
    let fused = emit_fused(patch, (Op::MsQuickGelu, 1), &[patch[node].input(0)], alpha)?;
    patch.finish(fused[0])
}
