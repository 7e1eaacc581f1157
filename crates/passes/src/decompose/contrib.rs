//! The fused com.microsoft operators, in standard ones.

use graphlathe_ir::{DType, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::matchers::masks::{absorbing_bias, unmask_full_rows};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

use super::attention::unpack_heads;

pub fn spell_out(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let result = match node.op.name() {
        "BiasGelu" => op!(patch, Gelu(plus(patch, x, node.input(1)))),
        "FastGelu" => op!(patch, Gelu(plus(patch, x, node.input(1)); approximate = "tanh")),
        "FusedMatMul" => fused_matmul(patch, id)?,
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => {
            return skip_norm(patch, id);
        }
        "Attention" => packed_attention(patch, id)?,
        "MultiHeadAttention" => multi_head_attention(patch, id)?,
        _ => crate::decompose::twins::standard_twin(patch, id)?,
    };
    patch.finish(result)
}

fn plus(patch: &mut Patch<'_>, x: ValueId, bias: Option<ValueId>) -> ValueId {
    bias.map_or(x, |bias| op!(patch, Add(x, bias)))
}

fn fused_matmul(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let node = patch[id].clone();
    ensure(!node.flag("transBatchA") && !node.flag("transBatchB"), "it transposes batch axes")?;
    let (a, b) = super::factors(patch, id)?;
    Ok(op!(patch, Mul(op!(patch, MatMul(a, b)), f64::from(node.float("alpha").or_no_match()?))))
}

fn skip_norm(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x, skip, scale], node) = (patch.operands(id)?, patch[id].clone());
    let epsilon = node.float("epsilon").or_no_match()?;
    let centres = node.op.name() == "SkipLayerNormalization";
    let sum = op!(patch, Add(plus(patch, x, node.input(if centres { 4 } else { 3 })), skip));
    let y = match centres {
        true => op!(patch, LayerNormalization(sum, scale, node.input(3); epsilon = epsilon)),
        false => op!(patch, RMSNormalization(sum, scale; epsilon = epsilon)),
    };
    patch.finish_all(&[Some(y), None, None, Some(sum)])
}

/// The standard operator, on projected queries, keys and values. `mask` is the place of the padding mask.
fn attention(
    patch: &mut Patch<'_>,
    id: NodeId,
    parts: &[ValueId],
    mask: usize,
) -> Rewrite<ValueId> {
    let node = patch[id].clone();
    ensure(node.float("scale").is_none_or(|scale| scale >= 0.0), "its scale is negative")?;
    ensure(!node.flag("do_rotary"), "it rotates its queries and keys")?;
    let heads = node.int("num_heads").or_no_match()?;
    let mut attributes = attrs![q_num_heads = heads, kv_num_heads = heads];
    // A scale of 0 stands for the default.
    if let Some(scale) = node.float("scale")
        && scale != 0.0
    {
        attributes.extend(attrs![scale = scale]);
    }
    if node.flag("unidirectional") {
        attributes.extend(attrs![is_causal = 1]);
    }
    let (mut q, dtype) = (parts[0], patch.dtype(parts[0])?);
    let revived =
        bias_with_padding(patch, id, mask, q)?.map(|bias| unmask_full_rows(patch, bias, dtype));
    if let Some((_, Some(alive))) = revived {
        ensure(
            !node.flag("unidirectional"),
            "its bias and causality together may mask a whole row",
        )?;
        let factor = op!(patch, Transpose(patch.cast(alive, dtype); perm = vec![0, 2, 1, 3]));
        let zeroed = op!(patch, Mul(unpack_heads(patch, q, Some(heads))?, factor));
        q = op!(patch, Reshape(zeroed, op!(patch, Concat([0, 0], patch.size(q, 2); axis = 0))));
    }
    let inputs = [Some(q), Some(parts[1]), Some(parts[2]), revived.map(|(bias, _)| bias)];
    Ok(patch.emit(Op::Attention, inputs.map(Into::into).into(), attributes))
}

/// The sum of a bias and a `[batch, keys]` mask of ones and zeros, which is added as the runtime adds it.
fn bias_with_padding(
    patch: &mut Patch<'_>,
    id: NodeId,
    mask: usize,
    q: ValueId,
) -> Rewrite<Option<ValueId>> {
    let (node, dtype) = (patch[id].clone(), patch.dtype(q)?);
    let Some(mask) = node.input(mask) else { return Ok(node.input(5)) };
    ensure(
        patch.rank(mask)? == 2 && !node.flag("unidirectional"),
        "its mask is not one of ones and zeros alone",
    )?;
    let fill = node.float("mask_filter_value").map_or(-10_000.0, f64::from);
    let fill = if dtype == DType::F16 { fill.max(-65_504.0) } else { fill };
    let (zero, low) = (patch.number(Some(dtype), 0.0), patch.number(Some(dtype), fill));
    let mut bias = op!(patch, Where(op!(patch, Greater(mask, 0.0)), zero, low));
    if dtype.is_half() && fill > absorbing_bias(dtype) {
        // The runtime adds in f32, where a fill on every key changes nothing; in a half type it would drown the scores.
        bias = op!(patch, Sub(bias, op!(patch, ReduceMax(bias, [-1]))));
    }
    let bias = op!(patch, Unsqueeze(bias, [1, 2]));
    let bias = op!(patch, Expand(bias, op!(patch, Concat(patch.size(q, 1), [1]; axis = 0))));
    Ok(Some(plus(patch, bias, node.input(5))))
}

fn split(patch: &mut Patch<'_>, packed: ValueId, widths: Vec<i64>) -> Vec<ValueId> {
    patch.emit_results(Op::Split, vec![packed.into(), widths.into()], attrs![axis = -1], 3)
}

fn packed_attention(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let ([x, weights], node) = (patch.operands(id)?, patch[id].clone());
    ensure(node.input(4).is_none(), "it has a cache")?;
    let width = patch.shape(weights)?.last().and_then(|width| width.fixed());
    let widths = node
        .ints("qkv_hidden_sizes")
        .map(<[i64]>::to_vec)
        .or(width.map(|width| vec![width / 3; 3]));
    let product = op!(patch, MatMul(x, weights));
    let packed = plus(patch, product, node.input(2));
    let parts = split(patch, packed, widths.or_decline("its width is unknown")?);
    attention(patch, id, &parts, 3)
}

fn multi_head_attention(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let node = patch[id].clone();
    let mut parts = patch.operands::<3>(id).ok().or_decline("its inputs are packed")?;
    ensure(parts.iter().all(|&x| patch[x].ty.rank() == Some(3)), "its inputs are packed")?;
    ensure(node.inputs().iter().skip(6).all(Option::is_none), "it has a cache")?;
    let same_length = patch.shape(parts[0])?[1].same_as(&patch.shape(parts[1])?[1]);
    ensure(
        same_length || !node.flag("unidirectional"),
        "it is causal over keys of another length",
    )?;
    if let Some(bias) = node.input(3) {
        let widths = parts.iter().map(|&x| patch[x].ty.shape()?[2].fixed()).collect::<Option<_>>();
        let biases = split(patch, bias, widths.or_decline("its width is unknown")?);
        parts.iter_mut().zip(biases).for_each(|(x, bias)| *x = op!(patch, Add(*x, bias)));
    }
    attention(patch, id, &parts, 4)
}
