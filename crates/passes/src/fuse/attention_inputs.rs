//! Work around an Attention that the operator can do itself.

use graphlathe_ir::{Dim, Graph, NodeId, Op, Operand, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::{regrouped_from, reshape_to};
use graphlathe_rewrite::matchers::transposes::{permutation, transposed};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

use super::attention_shapes::size_upstream;
use super::statistics::times_number;

pub const RULES: &[Rule] = &[
    Rule { name: "attention-scale", roots: &[Op::Attention], rewrite: scale },
    Rule { name: "attention-groups", roots: &[Op::Attention], rewrite: groups },
    Rule { name: "attention-cache", roots: &[Op::Attention], rewrite: cache },
    Rule { name: "attention-packed-heads", roots: &[Op::Attention], rewrite: packed_heads },
];

/// Between `[batch, length, heads, size]` and `[batch, heads, length, size]`.
const SWAP_HEADS: [i64; 4] = [0, 2, 1, 3];

/// The nodes between `value` and a multiplication by a number, outermost first, with its operand and the number.
fn scaled(graph: &Graph, mut value: ValueId) -> Option<(Vec<NodeId>, ValueId, f64)> {
    let mut path = Vec::new();
    while let Some(node) =
        graph.producer(value).filter(|_| path.len() < 8 && !graph.is_output(value))
    {
        if let Some((x, number)) = times_number(graph, node) {
            return Some((path, x, number));
        }
        // Each of these is linear in its first operand.
        let passes =
            matches!(graph[node].kind(), Op::Expand | Op::Mul | Op::Reshape | Op::Transpose);
        value = graph[node].input(0).filter(|_| {
            passes
                && graph.consumers(value).filter(|&user| graph[user].kind() != Op::Shape).count()
                    == 1
        })?;
        path.push(node);
    }
    None
}

fn scale(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    matches(patch[node].outputs().len() == 1 && patch[node].input(4).is_none())?;
    let (input, (path, x, number)) = (0..2)
        .find_map(|input| Some((input, scaled(patch, patch[node].input(input)?)?)))
        .or_no_match()?;
    let scale = (f64::from(patch[node].float("scale").or_no_match()?) * number) as f32;
    ensure(scale > 0.0 && scale.is_normal(), "the scale would not be positive")?;
    let unscaled =
        path.into_iter().rev().fold(x, |x, step| patch.emit_like(step, &[(0, x)], Vec::new()));
    let fused = patch.emit_like(node, &[(input, unscaled)], attrs![scale = scale]);
    patch.finish(fused)
}

/// `[batch, groups, 1, length, size]`, if `value` repeats each of its heads for a group of queries.
fn unrepeated(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let repeated = regrouped_from(graph, value)?;
    let source = graph[graph.made_by(repeated, Op::Expand).or(graph.made_by(repeated, Op::Tile))?]
        .input(0)?;
    let ([batch, groups, one, length, size], [b, g, repeats, l, s]) =
        (graph[source].ty.shape()?, graph[repeated].ty.shape()?)
    else {
        return None;
    };
    let merged = [batch.clone(), groups.clone() * repeats, length.clone(), size.clone()];
    (one.is(1)
        && [batch, groups, length, size] == [b, g, l, s]
        && graph[value].ty.shape()? == merged)
        .then_some(source)
}

fn groups(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [_, k, v] = patch.operands(node)?;
    matches(patch[node].outputs().len() == 1 && patch[node].input(4).is_none())?;
    // The keys may have been expanded to the length of the values, which is done after the groups.
    let is_lengthened = |&expand: &NodeId| {
        patch[expand]
            .input(1)
            .and_then(|shape| patch.elements(shape))
            .is_some_and(|shape| shape.len() == 2)
    };
    let expand = patch.made_by(k, Op::Expand).filter(is_lengthened);
    let k = expand.and_then(|expand| patch[expand].input(0)).unwrap_or(k);
    let (k, v) = unrepeated(patch, k).zip(unrepeated(patch, v)).or_no_match()?;
    ensure(
        patch.shape(k)?[1].same_as(&patch.shape(v)?[1]),
        "keys and values have different groups",
    )?;
    let k = op!(patch, Squeeze(k, [2]));
    let k = expand.map_or(k, |expand| patch.emit_like(expand, &[(0, k)], Vec::new()));
    let inputs = [(1, k), (2, op!(patch, Squeeze(v, [2])))];
    let fused = patch.emit_like(node, &inputs, Vec::new());
    patch.finish(fused)
}

/// Keys and values that are appended to a cache, which the model then returns.
fn cache(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([q, k, v], node) = (patch.operands(id)?, patch[id].clone());
    matches(node.outputs().len() == 1 && node.inputs().len() <= 4 && patch.rank(q)? == 4)?;
    // Causality and windows are counted from the end of the past.
    matches(
        node.attributes()
            .iter()
            .all(|attribute| matches!(attribute.name.as_str(), "scale" | "softcap")),
    )?;
    let appended = |present: ValueId| {
        let concat = patch
            .made_by(present, Op::Concat)
            .filter(|&concat| matches!(patch[concat].int("axis"), Some(2 | -2)))?;
        let &[Some(past), Some(new)] = patch[concat].inputs() else { return None };
        (patch.is_output(present) && patch.consumers(present).eq([id]))
            .then_some((concat, past, new))
    };
    let ((k_concat, past_k, new_k), (v_concat, past_v, new_v)) =
        appended(k).zip(appended(v)).or_no_match()?;
    ensure(
        patch.shape(new_k)?[2].same_as(&patch.shape(new_v)?[2]),
        "keys and values may grow by different lengths",
    )?;
    let [past_k, past_v] =
        [with_batch_of(patch, past_k, new_k)?, with_batch_of(patch, past_v, new_v)?];
    [k_concat, v_concat].into_iter().for_each(|concat| patch.absorb(concat));
    let inputs = [Some(q), Some(new_k), Some(new_v), node.input(3), Some(past_k), Some(past_v)]
        .map(Operand::from)
        .into();
    let results = patch.emit_results(Op::Attention, inputs, node.attributes().to_vec(), 3);
    [patch.result(id)?, k, v]
        .into_iter()
        .zip(results)
        .try_for_each(|(old, new)| patch.replace(old, new))
}

/// ONNX Runtime's Concat takes an empty cache of any batch size, and its Attention does not.
fn with_batch_of(patch: &mut Patch<'_>, past: ValueId, new: ValueId) -> Rewrite<ValueId> {
    let (own, wanted) = (patch.shape(past)?, patch.shape(new)?);
    let [_, Dim::Fixed(heads), _, Dim::Fixed(size)] = wanted[..] else { return Ok(past) };
    if own[0].same_as(&wanted[0]) {
        return Ok(past);
    }
    let shape = op!(patch, Concat(size_upstream(patch, new, 0), [heads, 0, size]; axis = 0));
    Ok(op!(patch, Reshape(past, shape)))
}

/// `value`, which is `[batch, heads, length, size]`, as `[batch, length, heads * size]`, if it was made from that.
fn pack(patch: &mut Patch<'_>, value: ValueId) -> Rewrite<ValueId> {
    let [batch, heads, length, size] =
        <[Dim; 4]>::try_from(patch.shape(value)?).ok().or_no_match()?;
    matches(size.fixed().is_some())?;
    let (count, packed) =
        (heads.fixed().or_no_match()?, [batch.clone(), length.clone(), heads.clone() * &size]);
    let node = patch.producer(value).or_no_match()?;
    let [x] = patch.operands(node)?;
    match patch[node].kind() {
        Op::Transpose if permutation(patch, node).is_some_and(|order| order == SWAP_HEADS) => {
            reshape_to(patch, x, &packed)
        }
        Op::RotaryEmbedding => {
            let x = pack(patch, x)?;
            Ok(patch.emit_like(node, &[(0, x)], attrs![num_heads = count]))
        }
        // The factor that zeroes dead queries.
        Op::Mul => {
            let [_, factor] = patch.operands(node)?;
            let by = patch.shape(factor)?;
            matches(patch.same_shape(x, value) && by.len() == 4 && by[3].is(1))?;
            let x = pack(patch, x)?;
            if by[1].is(1) {
                return Ok(op!(patch, Mul(x, op!(patch, Squeeze(factor, [1])))));
            }
            let by_heads = reshape_to(patch, x, &[batch, length, heads, size])?;
            let product = op!(
                patch,
                Mul(by_heads, op!(patch, Transpose(factor; perm = SWAP_HEADS.to_vec())))
            );
            reshape_to(patch, product, &packed)
        }
        _ => None.or_no_match(),
    }
}

/// Lets the operator split and merge the heads.
fn packed_heads(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([q, k, v], node) = (patch.operands(id)?, patch[id].clone());
    let swap = patch.only_used_by(patch.result(id)?, Op::Transpose).or_no_match()?;
    let swapped = patch.result(swap)?;
    matches(transposed(patch, swapped).is_some_and(|(_, order)| order == SWAP_HEADS))?;
    let heads = |x: ValueId| {
        patch.shape(x)?.get(1).and_then(Dim::fixed).or_decline("the number of heads is not fixed")
    };
    let counts = attrs![q_num_heads = heads(q)?, kv_num_heads = heads(k)?];
    let packed = [(0, pack(patch, q)?), (1, pack(patch, k)?), (2, pack(patch, v)?)];
    let results = patch.emit_like_all(id, &packed, counts);
    let by_heads = reshape_to(patch, results[0], &patch.shape(swapped)?)?;
    patch.absorb(swap);
    patch.replace(swapped, by_heads)?;
    node.outputs()
        .iter()
        .zip(results)
        .skip(1)
        .filter_map(|(old, new)| Some(((*old)?, new)))
        .try_for_each(|(old, new)| patch.replace(old, new))
}
