//! The standard operators of sequence models that carry a cache or a state.

use crate::Dim;
use crate::infer::outcome::Outcome;
use crate::infer::site::Site;

/// An operand as batch, heads, length and head size, whether its heads are packed or not.
fn by_heads(site: &Site<'_>, input: usize, heads: &str) -> Outcome<[Dim; 4]> {
    let Ok([batch, length, width]) = site.dims(input).cloned() else {
        return site.dims(input).cloned();
    };
    let heads = site.int(heads)?;
    Ok([batch, heads.into(), length, width.floor_div(heads)])
}

pub fn attention(site: &mut Site<'_>) -> Outcome {
    let [batch, heads, queries, _] = by_heads(site, 0, "q_num_heads")?;
    let [_, kv_heads, keys, key_size] = by_heads(site, 1, "kv_num_heads")?;
    let [.., value_size] = by_heads(site, 2, "kv_num_heads")?;
    let past = if site.has(4) {
        site.dims::<4>(4).map_or(Dim::Unknown, |past| past[2].clone())
    } else {
        Dim::ZERO
    };
    let keys = keys + past;
    site.set_shape(1, [&batch, &kv_heads, &keys, &key_size].map(Dim::clone))?;
    site.set_shape(2, [&batch, &kv_heads, &keys, &value_size].map(Dim::clone))?;
    site.set_shape(3, [&batch, &heads, &queries, &keys].map(Dim::clone))?;
    match site.shape(0)?.len() {
        3 => site.set_shape(0, [batch, queries, heads * value_size]),
        _ => site.set_shape(0, [batch, heads, queries, value_size]),
    }
}

pub fn linear_attention(site: &mut Site<'_>) -> Outcome {
    for output in 1..3 {
        site.set_dtype(output, site.ty(if site.has(3) { 3 } else { 0 }).dtype());
    }
    let own_heads = site.node.flag("v_num_heads");
    let [batch, heads, length, key_size] = by_heads(site, 0, "q_num_heads")?;
    let [_, value_heads, _, value_size] =
        by_heads(site, 2, if own_heads { "v_num_heads" } else { "kv_num_heads" })?;
    site.set_shape(1, [&batch, &value_heads, &key_size, &value_size].map(Dim::clone))?;
    site.set_shape(2, [&batch, &length, &value_heads, &key_size, &value_size].map(Dim::clone))?;
    site.set_shape(0, [batch, length, value_size * if own_heads { value_heads } else { heads }])
}

pub fn causal_conv(site: &mut Site<'_>) -> Outcome {
    site.copy_shape(0, 0)?;
    let [batch, channels, _] = site.dims::<3>(0)?.clone();
    let [.., kernel] = site.dims::<3>(1)?.clone();
    site.set_shape(1, [batch, channels, (kernel - 1) * site.node.int("dilation").unwrap_or(1)])
}
