//! Attention and rotary position embeddings.

use graphlathe_ir::{DType, Node, NodeId, Tensor, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite};

use super::indices;

/// `[batch, length, heads * size]` as `[batch, length, heads, size]`.
pub fn unpack_heads(patch: &mut Patch<'_>, x: ValueId, heads: Option<i64>) -> Rewrite<ValueId> {
    let heads = heads.filter(|&heads| heads > 0).or_decline("the number of heads is not given")?;
    let head_size = op!(patch, Div(patch.size(x, 2), [heads]));
    Ok(op!(patch, Reshape(x, op!(patch, Concat([0, 0, heads], head_size; axis = 0)))))
}

/// An operand as `[batch, heads, length, size]`.
fn by_heads(patch: &mut Patch<'_>, x: ValueId, heads: Option<i64>) -> Rewrite<ValueId> {
    if patch.rank(x)? == 4 {
        return Ok(x);
    }
    Ok(op!(patch, Transpose(unpack_heads(patch, x, heads)?; perm = vec![0, 2, 1, 3])))
}

/// Repeats each head of keys or values for the queries of its group.
fn repeat_heads(patch: &mut Patch<'_>, x: ValueId, query: ValueId) -> Rewrite<ValueId> {
    if patch
        .shape(x)?
        .get(1)
        .zip(patch.shape(query)?.get(1))
        .is_some_and(|(own, wanted)| own.same_as(wanted))
    {
        return Ok(x);
    }
    let group = op!(patch, Div(patch.size(query, 1), patch.size(x, 1)));
    let sources = op!(patch, Div(indices(patch, query, 1), group));
    Ok(op!(patch, Gather(x, sources; axis = 1)))
}

pub fn attention(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([packed, k, v], node) = (patch.operands(id)?, patch[id].clone());
    let dtype = patch.dtype(packed)?;
    let q = by_heads(patch, packed, node.int("q_num_heads"))?;
    let mut cached = |x, past: Option<ValueId>| {
        let x = by_heads(patch, x, node.int("kv_num_heads"))?;
        Ok(past.map_or(x, |past| op!(patch, Concat(past, x; axis = 2))))
    };
    let (k, v) = (cached(k, node.input(4))?, cached(v, node.input(5))?);

    // Each side takes the root of the scale, which keeps a half type from overflowing.
    let root = match node.float("scale") {
        Some(scale) => patch.number(Some(dtype), f64::from(scale).sqrt()),
        None => {
            let head_size = op!(patch, Cast(patch.size(q, 3); to = DType::F32));
            let root = op!(patch, Pow(head_size, -0.25));
            patch.cast(root, dtype)
        }
    };
    let keys = op!(patch, Transpose(repeat_heads(patch, k, q)?; perm = vec![0, 1, 3, 2]));
    let scores = op!(patch, MatMul(op!(patch, Mul(q, root)), op!(patch, Mul(keys, root))));
    let capped = match f64::from(node.float("softcap").unwrap_or(0.0)) {
        cap if cap > 0.0 => op!(patch, Mul(op!(patch, Tanh(op!(patch, Div(scores, cap)))), cap)),
        _ => scores,
    };
    let bias = bias(patch, &node, q, k)?;
    let biased = bias.map_or(capped, |bias| op!(patch, Add(capped, bias)));
    let precise = patch.cast(biased, node.dtype("softmax_precision").unwrap_or(dtype));
    let weights = op!(patch, Softmax(precise));
    let mut weights = patch.cast(weights, dtype);
    if let Some(bias) = bias {
        // A query that may see no key gives zeros, not NaN.
        let blind = op!(patch, Equal(op!(patch, ReduceMax(bias, [-1])), f64::NEG_INFINITY));
        weights = op!(patch, Where(blind, 0.0, weights));
    }
    let values = repeat_heads(patch, v, q)?;
    let mut y = op!(patch, MatMul(weights, patch.cast(values, dtype)));
    if patch.rank(packed)? == 3 {
        let width = op!(patch, Mul(patch.size(y, 1), patch.size(y, 3)));
        y = op!(
            patch,
            Reshape(
                op!(patch, Transpose(y; perm = vec![0, 2, 1, 3])),
                op!(patch, Concat([0, 0], width; axis = 0))
            )
        );
    }
    let stage = usize::try_from(node.int("qk_matmul_output_mode").unwrap_or(0)).ok();
    patch.finish_all(&[
        Some(y),
        Some(k),
        Some(v),
        stage.and_then(|stage| [scores, capped, biased, weights].get(stage).copied()),
    ])
}

/// What is added to the scores: the mask, and minus infinity for keys that are out of sight.
fn bias(patch: &mut Patch<'_>, node: &Node, q: ValueId, k: ValueId) -> Rewrite<Option<ValueId>> {
    let dtype = patch.dtype(q)?;
    let zero = patch.number(Some(dtype), 0.0);
    let mut bias = None;
    if let Some(mask) = node.input(3) {
        let boolean = patch.dtype(mask)? == DType::Bool;
        let mut additive = if boolean {
            op!(patch, Where(mask, zero, f64::NEG_INFINITY))
        } else {
            patch.cast(mask, dtype)
        };
        if !patch
            .shape(mask)?
            .last()
            .zip(patch.shape(k)?.get(2))
            .is_some_and(|(own, keys)| own.same_as(keys))
        {
            let short = op!(patch, Sub(patch.size(k, 2), patch.size(mask, -1)));
            let pads = op!(patch, Concat(vec![0; (2 * patch.rank(mask)?).max(1) as usize - 1], short; axis = 0));
            additive = op!(patch, Pad(additive, pads, f64::NEG_INFINITY));
        }
        bias = Some(additive);
    }
    let key = indices(patch, k, 2);
    let valid = node.input(6).map(|valid| op!(patch, Reshape(valid, [-1, 1, 1, 1])));
    let mut query = op!(patch, Unsqueeze(indices(patch, q, 2), [1]));
    if let Some(past) = node.input(4) {
        query = op!(patch, Add(query, patch.size(past, 2)));
    } else if let Some(valid) = valid {
        query = op!(patch, Add(query, op!(patch, Sub(valid, patch.size(q, 2)))));
    }
    let window = |name| node.int(name).filter(|&reach| reach >= 0);
    let ahead = if node.flag("is_causal") { Some(0) } else { window("right_window_size") };
    let hidden = [
        ahead.map(|reach| op!(patch, Greater(key, op!(patch, Add(query, reach))))),
        window("left_window_size")
            .map(|reach| op!(patch, Less(key, op!(patch, Sub(query, reach))))),
        valid.map(|valid| op!(patch, Not(op!(patch, Less(key, valid))))),
    ];
    let hidden = hidden.into_iter().flatten().reduce(|a, b| op!(patch, Or(a, b)));
    Ok(hidden
        .map(|hidden| op!(patch, Where(hidden, f64::NEG_INFINITY, bias.unwrap_or(zero))))
        .or(bias))
}

pub fn rotary_embedding(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([input, cos, sin], node) = (patch.operands(id)?, patch[id].clone());
    let packed = patch.rank(input)? == 3;
    let x = if packed { unpack_heads(patch, input, node.int("num_heads"))? } else { input };
    let [cos, sin] = [cos, sin].map(|cache| {
        let table = node.input(3).map_or(cache, |positions| op!(patch, Gather(cache, positions)));
        op!(patch, Unsqueeze(table, [if packed { 2 } else { 1 }]))
    });
    let partial = node.int("rotary_embedding_dim").filter(|&width| width > 0);
    let width = match partial {
        Some(width) => patch.add_constant(Tensor::vector(&[width])),
        None => patch.size(x, 3),
    };
    let half = op!(patch, Div(width, [2]));
    let (first, second) = match node.flag("interleaved") {
        true => {
            (op!(patch, Slice(x, [0], width, [3], [2])), op!(patch, Slice(x, [1], width, [3], [2])))
        }
        false => (op!(patch, Slice(x, [0], half, [3])), op!(patch, Slice(x, half, width, [3]))),
    };
    let real = op!(patch, Sub(op!(patch, Mul(cos, first)), op!(patch, Mul(sin, second))));
    let imaginary = op!(patch, Add(op!(patch, Mul(sin, first)), op!(patch, Mul(cos, second))));
    let mut y = if node.flag("interleaved") {
        let pairs = op!(patch, Concat(op!(patch, Unsqueeze(real, [4])), op!(patch, Unsqueeze(imaginary, [4])); axis = 4));
        op!(patch, Reshape(pairs, op!(patch, Concat([0, 0, 0], width; axis = 0))))
    } else {
        op!(patch, Concat(real, imaginary; axis = 3))
    };
    if partial.is_some() {
        y = op!(patch, Concat(y, op!(patch, Slice(x, width, [i64::MAX], [3])); axis = 3));
    }
    if packed {
        y = op!(patch, Reshape(y, op!(patch, Concat([0, 0], patch.size(input, 2); axis = 0))));
    }
    patch.finish(y)
}
