//! The com.microsoft operators that transformer and quantized models carry.

use super::{elementwise, generate, index, layout, linear, reduce, spatial};
use crate::Op::*;
use crate::infer::outcome::{Outcome, Stop, normal_axis, require};
use crate::infer::site::Site;
use crate::{DType, Dim};

pub fn microsoft(site: &mut Site<'_>) -> Outcome {
    match site.schema.op {
        MsBiasAdd | MsBiasDropout | MsBiasGelu | MsBiasSoftmax | MsFastGelu | MsGelu
        | MsGroupNorm | MsInverse | MsQLinearLeakyRelu | MsQLinearSigmoid | MsQLinearSoftmax
        | MsQuickGelu | MsRotaryEmbedding | MsSkipGroupNorm | MsTrilu | MsMoE | MsQMoE => {
            elementwise::same_shape(site)
        }
        MsQuantizeLinear | MsDequantizeLinear => elementwise::quantization(site),
        MsQLinearAdd | MsQLinearMul => elementwise::broadcast_inputs(site, [0, 3].into_iter()),
        MsQLinearWhere => elementwise::broadcast_inputs(site, [0, 1, 4].into_iter()),
        MsQLinearConcat => {
            layout::join(site, &(2..site.input_count()).step_by(3).collect::<Vec<_>>())
        }
        MsQLinearAveragePool | MsNhwcMaxPool => spatial::pool(site),
        MsQLinearGlobalAveragePool => spatial::global_pool(site),
        MsFusedConv => spatial::conv(site, 1),
        MsQLinearConv => spatial::conv(site, 3),
        MsGridSample => {
            site.set_dtype(0, site.ty(0).dtype());
            spatial::grid_sample(site)
        }
        MsDynamicQuantizeMatMul | MsGemmFastGelu | MsMatMulIntegerToFloat => {
            linear::matmul(site, 1)
        }
        MsFusedGemm => linear::gemm(site, 1),
        MsQGemm => {
            site.set_dtype(0, if site.has(8) { site.ty(8).dtype() } else { Some(DType::F32) });
            linear::gemm(site, 3)
        }
        MsFusedMatMul | MsFusedMatMulActivation | MsTransposeMatMul => fused_matmul(site),
        MsMatMulNBits | MsMatMulBnb4 => with_last(site, |site, _| Ok(site.int("N")?.into())),
        MsBiasSplitGelu => with_last(site, |_, width| Ok(width.floor_div(2))),
        MsGatherND => index::gather_nd(site),
        MsGatherBlockQuantized => gather_blocks(site),
        MsRange => generate::range(site),
        MsExpandDims => expand_dims(site),
        MsSkipLayerNormalization | MsSkipSimplifiedLayerNormalization => skip_norm(site),
        MsEmbedLayerNormalization | MsQEmbedLayerNormalization => embed_norm(site),
        MsAttention | MsQAttention => packed_attention(site),
        MsMultiHeadAttention => multi_head_attention(site),
        MsGroupQueryAttention => group_query_attention(site),
        _ => Err(Stop::NoRule),
    }
}

fn with_last(site: &mut Site<'_>, size: impl Fn(&Site<'_>, &Dim) -> Outcome<Dim>) -> Outcome {
    let (last, lead) = site.shape(0)?.split_last().ok_or(Stop::Unknown)?;
    site.set_shape(0, [lead, &[size(site, last)?]].concat())
}

fn fused_matmul(site: &mut Site<'_>) -> Outcome {
    let operand = |input, swap: &str, batch: &str| {
        let mut shape = site.shape_from_rank(input, 1)?.to_vec();
        let rank = shape.len();
        if site.node.flag(batch) && rank > 2 {
            shape[..rank - 1].rotate_left(1);
        }
        if site.node.flag(swap) && rank > 1 {
            shape.swap(rank - 2, rank - 1);
        }
        Ok(shape)
    };
    let shape = linear::product(
        site,
        &operand(0, "transA", "transBatchA")?,
        &operand(1, "transB", "transBatchB")?,
    )?;
    site.set_shape(0, shape)
}

fn gather_blocks(site: &mut Site<'_>) -> Outcome {
    index::gather(site)?;
    let mut shape = site.result(0).shape().ok_or(Stop::Unknown)?.to_vec();
    // Bytes hold several elements each.
    if let (Some(DType::U8), Some(last)) = (site.ty(0).dtype(), shape.last_mut()) {
        *last = last.clone() * Dim::Fixed(8).floor_div(site.int("bits")?);
    }
    site.set_shape(0, shape)
}

fn expand_dims(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape(0)?.to_vec();
    shape.insert(
        normal_axis(site.scalar(1).fixed().ok_or(Stop::Unknown)?, shape.len() + 1)?,
        Dim::ONE,
    );
    site.set_shape(0, shape)
}

fn skip_norm(site: &mut Site<'_>) -> Outcome {
    for output in [0, 3] {
        site.copy_shape(0, output)?;
    }
    let shape = site.shape(0)?;
    for output in 1..3 {
        site.set_shape(output, reduce::reduced(shape, true, |axis| axis + 1 == shape.len()))?;
    }
    Ok(())
}

fn embed_norm(site: &mut Site<'_>) -> Outcome {
    let [batch, length] = site.dims(0)?;
    let [_, width] = site.dims(2)?;
    site.set_shape(1, [batch.clone()])?;
    for output in [0, 2] {
        site.set_shape(output, [batch, length, width].map(Dim::clone))?;
    }
    Ok(())
}

/// A cache may be one buffer that is shared between runs, so its length is not followed.
fn cache(batch: &Dim, heads: i64, head_size: &Dim) -> [Dim; 4] {
    [batch.clone(), heads.into(), Dim::Unknown, head_size.clone()]
}

fn packed_attention(site: &mut Site<'_>) -> Outcome {
    let [batch, length, _] = site.dims(0)?;
    let [_, packed] = site.dims(1)?;
    let width = match site.node.ints("qkv_hidden_sizes") {
        Some(&[_, _, value]) => Dim::Fixed(value),
        _ => packed.floor_div(3),
    };
    let heads = site.int("num_heads")?;
    site.set_shape(
        1,
        [&[Dim::Fixed(2)][..], &cache(batch, heads, &width.floor_div(heads))].concat(),
    )?;
    site.set_shape(0, [batch.clone(), length.clone(), width])
}

fn multi_head_attention(site: &mut Site<'_>) -> Outcome {
    let query = site.shape_from_rank(0, 3)?;
    let heads = site.int("num_heads")?;
    require(matches!(query.len(), 3 | 5), || {
        format!("its query must have rank 3 or 5, but is {query:?}")
    })?;
    let key_size =
        if let [.., size] = &query[3..] { size.clone() } else { query[2].floor_div(heads) };
    let value = if site.has(2) { Some(site.shape(2)?) } else { None };
    let value_size = match value {
        Some([_, _, width]) => width.floor_div(heads),
        Some([.., size]) => size.clone(),
        _ => key_size.clone(),
    };
    site.set_shape(1, cache(&query[0], heads, &key_size))?;
    site.set_shape(2, cache(&query[0], heads, &value_size))?;
    site.set_shape(0, [query[0].clone(), query[1].clone(), value_size * heads])
}

fn group_query_attention(site: &mut Site<'_>) -> Outcome {
    let [batch, length, width] = site.dims(0)?;
    let heads = site.int("num_heads")?;
    let kv_heads = site.int("kv_num_heads")?;
    let packed_heads =
        if site.has(1) { Dim::Fixed(heads) } else { Dim::Fixed(kv_heads) * 2 + heads };
    let head_size = width.floor_div(packed_heads);
    for output in 1..3 {
        // A quantized cache packs its last axis.
        let stored = site.dims::<4>(output + 2).map_or(head_size.clone(), |past| past[3].clone());
        site.set_dtype(output, site.ty(if site.has(output + 2) { output + 2 } else { 0 }).dtype());
        site.set_shape(output, cache(batch, kv_heads, &stored))?;
    }
    site.set_shape(0, [batch.clone(), length.clone(), head_size * heads])
}
