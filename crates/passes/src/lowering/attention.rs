//! The fastest form of each attention.

use graphlathe_ir::{Attribute, DType, Graph, NodeId, Op, attrs, op};
use graphlathe_rewrite::matchers::masks::{absorbing_bias, mask_as_given};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

use super::{emit_fused, without_bias, zeros};

pub const RULES: &[Rule] = &[
    Rule { name: "packed-attention", roots: &[Op::Attention], rewrite: packed },
    Rule { name: "attention-bias", roots: &[Op::Attention], rewrite: with_bias },
];

/// Whether the target's fast kernels take the heads of a standard Attention.
pub fn has_fast_heads(graph: &Graph, node: NodeId, sizes: &[i64]) -> bool {
    let size = |input: usize, heads: &str| match graph[graph[node].input(input)?].ty.shape()? {
        [_, _, width] => width.fixed()?.checked_div(graph[node].int(heads)?),
        shape => shape.last()?.fixed(),
    };
    let (keys, values) = (size(0, "q_num_heads"), size(2, "kv_num_heads"));
    keys == values && keys.is_some_and(|size| sizes.contains(&size))
}

/// The attributes of a fused operator, if the node has no groups, cache, cap or window.
fn plain_attributes(patch: &Patch<'_>, id: NodeId) -> Rewrite<Vec<Attribute>> {
    let node = &patch[id];
    let heads = node.int("q_num_heads").or_no_match()?;
    let is_plain = |attribute: &Attribute| {
        matches!(attribute.name.as_str(), "kv_num_heads" | "q_num_heads" | "scale")
    };
    matches(node.inputs().len() <= 4 && node.outputs().len() == 1)?;
    matches(node.attributes().iter().all(is_plain) && node.int("kv_num_heads") == Some(heads))?;
    matches(patch.rank(patch.result(id)?)? == 3)?;
    ensure(
        has_fast_heads(patch, id, &patch.legality.target().flash_head_sizes),
        "its head size is not one of the target's",
    )?;
    // To the fused operators a scale of 0 means the default.
    let scale = node.float("scale");
    matches(scale != Some(0.0))?;
    Ok(attrs![num_heads = heads]
        .into_iter()
        .chain(scale.into_iter().flat_map(|scale| attrs![scale = scale]))
        .collect())
}

/// Unmasked self-attention, with its packed projection.
fn packed(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (operands, attributes) = (patch.operands::<3>(node)?, plain_attributes(patch, node)?);
    let split = patch.made_by(operands[0], Op::Split).or_no_match()?;
    matches(patch[node].input(3).is_none() && patch[split].results().eq(operands))?;
    let [sum] = patch.operands(split)?;
    matches(patch.axis(sum, patch[split].int("axis").or_no_match()?)? == 2)?;
    let (product, bias) = without_bias(patch, sum);
    let matmul = patch.made_by(product, Op::MatMul).or_no_match()?;
    let [x, weights] = patch.operands(matmul)?;
    let matrix = patch.constant(weights).or_no_match()?;
    let &[_, width] = matrix.shape() else { return matches(false) };
    [split, patch.producer(sum).or_no_match()?, matmul]
        .into_iter()
        .for_each(|inner| patch.absorb(inner));
    let bias = bias.or_else(|| Some(patch.add_constant(zeros(matrix.dtype(), width)?)));
    let fused =
        emit_fused(patch, (Op::MsAttention, 1), &[Some(x), Some(weights), bias], attributes)?;
    patch.finish(fused[0])
}

/// The runtime turns a boolean mask into a bias in each layer; here it is done once for all.
/// That is exact where no row is masked entirely.
fn with_bias(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [q, k, v, mask] = patch.operands(node)?;
    matches(
        patch.legality.target().prefers_contrib(Op::MsMultiHeadAttention)
            && patch.dtype(mask)? == DType::Bool,
    )?;
    ensure(mask_as_given(patch, mask).is_some(), "a row of its mask may be all false")?;
    ensure(!patch[node].flag("is_causal"), "causality could mask the rest of a row")?;
    let dtype = patch.dtype(q)?;
    let (zero, lowest) =
        (patch.number(Some(dtype), 0.0), patch.number(Some(dtype), absorbing_bias(dtype)));
    let bias = op!(patch, Where(mask, zero, lowest));
    let shape = patch.shape(bias)?;
    let fused = match plain_attributes(patch, node) {
        Ok(attributes) if shape.len() == 4 => {
            let inputs = [Some(q), Some(k), Some(v), None, None, Some(bias)];
            emit_fused(patch, (Op::MsMultiHeadAttention, 1), &inputs, attributes)?
        }
        _ => patch.emit_like_all(node, &[(3, bias)], Vec::new()),
    };
    patch.finish_all(&fused.into_iter().map(Some).collect::<Vec<_>>())
}
