//! Rules that move work from around an Attention node into it.

use graphlathe_ir::{Dim, Graph, Node, NodeId, Op, Operand, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::{reshape_to, reshaped_from};
use graphlathe_rewrite::matchers::transposes::permutation;
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

use super::operands::size_upstream;
use crate::fuse::patterns::{WithNumber, times_number};

pub const RULES: &[Rule] = &[
    Rule { name: "attention-scale", roots: &[Op::Attention], rewrite: scale },
    Rule { name: "attention-groups", roots: &[Op::Attention], rewrite: groups },
    Rule { name: "attention-cache", roots: &[Op::Attention], rewrite: cache },
    Rule { name: "attention-packed-heads", roots: &[Op::Attention], rewrite: packed_heads },
];

// The positions of the operator's inputs.
const Q: usize = 0;
const K: usize = 1;
const V: usize = 2;
const MASK: usize = 3;
const PAST_KEY: usize = 4;

/// Between `[batch, length, heads, size]` and `[batch, heads, length, size]`.
const SWAP_HEADS: [i64; 4] = [0, 2, 1, 3];

/// How many nodes are searched for a multiplication by a number.
const MAX_SCALE_DISTANCE: usize = 8;

fn has_cache(attention: &Node) -> bool {
    attention.outputs().len() != 1 || attention.input(PAST_KEY).is_some()
}

/// A number that the queries or the keys are multiplied by becomes part of the attribute `scale`.
fn scale(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    matches(!has_cache(&patch[node]))?;
    let Scaling { input, product, path } =
        [Q, K].into_iter().find_map(|input| Scaling::of(patch, node, input)).or_no_match()?;

    let scale = (f64::from(patch[node].float("scale").or_no_match()?) * product.number) as f32;
    ensure(scale > 0.0 && scale.is_normal(), "the scale would not be positive")?;

    let mut unscaled = product.x;
    for step in path.into_iter().rev() {
        unscaled = patch.emit_like(step, &[(0, unscaled)], Vec::new());
    }
    let fused = patch.emit_like(node, &[(input, unscaled)], attrs![scale = scale]);
    patch.finish(fused)
}

/// A multiplication by a number on the way to one input of an Attention.
struct Scaling {
    input: usize,
    product: WithNumber,
    /// The nodes in between, from the Attention back. Each is linear in its first operand.
    path: Vec<NodeId>,
}

impl Scaling {
    fn of(graph: &Graph, attention: NodeId, input: usize) -> Option<Scaling> {
        let mut value = graph[attention].input(input)?;
        let mut path = Vec::new();
        while path.len() < MAX_SCALE_DISTANCE && !graph.is_output(value) {
            let node = graph.producer(value)?;
            if let Some(product) = times_number(graph, node) {
                return Some(Scaling { input, product, path });
            }
            let is_linear =
                matches!(graph[node].kind(), Op::Expand | Op::Mul | Op::Reshape | Op::Transpose);
            let readers = graph.consumers(value).filter(|&user| graph[user].kind() != Op::Shape);
            if !is_linear || readers.count() != 1 {
                return None;
            }
            value = graph[node].input(0)?;
            path.push(node);
        }
        None
    }
}

/// Heads of keys and values that are repeated for each group of queries are given only once.
fn groups(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [_, mut k, v] = patch.operands(node)?;
    matches(!has_cache(&patch[node]))?;
    // The fusion may have expanded the repeated keys to the length of the values.
    let lengthening = expand_of_last_two_axes(patch, k);
    if let Some(expand) = lengthening {
        [k] = patch.operands(expand)?;
    }
    let k = before_repeating_heads(patch, k).or_no_match()?;
    let v = before_repeating_heads(patch, v).or_no_match()?;

    let groups_agree = patch.shape(k)?[1].same_as(&patch.shape(v)?[1]);
    ensure(groups_agree, "keys and values have different groups")?;

    let mut k = op!(patch, Squeeze(k, [2]));
    if let Some(expand) = lengthening {
        k = patch.emit_like(expand, &[(0, k)], Vec::new());
    }
    let v = op!(patch, Squeeze(v, [2]));
    let fused = patch.emit_like(node, &[(K, k), (V, v)], Vec::new());
    patch.finish(fused)
}

fn expand_of_last_two_axes(graph: &Graph, value: ValueId) -> Option<NodeId> {
    let expand = graph.made_by(value, Op::Expand)?;
    let shape = graph.elements(graph[expand].input(1)?)?;
    if shape.len() == 2 { Some(expand) } else { None }
}

/// The source `[batch, groups, 1, length, size]`, if `value` is that repeated along its third axis
/// and then reshaped to `[batch, groups * repeats, length, size]`.
fn before_repeating_heads(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let repeated = reshaped_from(graph, value)?;
    let repeat = graph.made_by(repeated, Op::Expand).or(graph.made_by(repeated, Op::Tile))?;
    let source = graph[repeat].input(0)?;
    let [batch, groups, one, length, size] = graph[source].ty.shape()? else { return None };
    let repeated_shape = graph[repeated].ty.shape()?;
    let repeats = repeated_shape.get(2)?;
    let only_repeats =
        one.is(1) && repeated_shape.iter().eq([batch, groups, repeats, length, size]);
    let merged = [batch.clone(), groups.clone() * repeats, length.clone(), size.clone()];
    if only_repeats && graph[value].ty.shape()? == merged { Some(source) } else { None }
}

/// The operator appends keys and values to a cache that the model returns, in place of two Concats.
fn cache(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [q, k, v] = patch.operands(id)?;
    let node = &patch[id];
    matches(node.outputs().len() == 1 && node.inputs().len() <= PAST_KEY && patch.rank(q)? == 4)?;
    // Causality and windows are counted from the end of the past, so they would change with one.
    let ignores_the_past = |name: &str| matches!(name, "scale" | "softcap");
    matches(node.attributes().iter().all(|attribute| ignores_the_past(&attribute.name)))?;
    let keys = Append::of(patch, k, id).or_no_match()?;
    let values = Append::of(patch, v, id).or_no_match()?;

    let lengths_agree = patch.shape(keys.new)?[2].same_as(&patch.shape(values.new)?[2]);
    ensure(lengths_agree, "keys and values may grow by different lengths")?;

    let past_k = keys.past_with_batch_of_new(patch)?;
    let past_v = values.past_with_batch_of_new(patch)?;
    patch.absorb(keys.concat);
    patch.absorb(values.concat);
    let mask = patch[id].input(MASK);
    let inputs = [Some(q), Some(keys.new), Some(values.new), mask, Some(past_k), Some(past_v)];
    let attributes = patch[id].attributes().to_vec();
    let results =
        patch.emit_results(Op::Attention, inputs.map(Operand::from).into(), attributes, 3);
    patch.replace(patch.result(id)?, results[0])?;
    patch.replace(k, results[1])?;
    patch.replace(v, results[2])
}

/// A Concat of a cache and its new entries, along the length.
struct Append {
    concat: NodeId,
    past: ValueId,
    new: ValueId,
}

impl Append {
    /// The one that makes `present`, if that is an output which no node but `attention` reads.
    fn of(graph: &Graph, present: ValueId, attention: NodeId) -> Option<Append> {
        let concat = graph.made_by(present, Op::Concat)?;
        let &[Some(past), Some(new)] = graph[concat].inputs() else { return None };
        let is_along_length = matches!(graph[concat].int("axis"), Some(2 | -2));
        let is_returned = graph.is_output(present) && graph.consumers(present).eq([attention]);
        if is_along_length && is_returned { Some(Append { concat, past, new }) } else { None }
    }

    /// ONNX Runtime's Concat takes an empty cache of any batch size, and its Attention does not.
    fn past_with_batch_of_new(&self, patch: &mut Patch<'_>) -> Rewrite<ValueId> {
        let own = patch.shape(self.past)?;
        let wanted = patch.shape(self.new)?;
        let [_, Dim::Fixed(heads), _, Dim::Fixed(size)] = wanted[..] else { return Ok(self.past) };
        if own[0].same_as(&wanted[0]) {
            return Ok(self.past);
        }
        let batch = size_upstream(patch, self.new, 0);
        let shape = op!(patch, Concat(batch, [heads, 0, size]; axis = 0));
        Ok(op!(patch, Reshape(self.past, shape)))
    }
}

/// The operator splits and merges the heads, in place of the Transposes around it.
fn packed_heads(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [q, k, v] = patch.operands(id)?;
    let swap = patch.only_used_by(patch.result(id)?, Op::Transpose).or_no_match()?;
    let swapped = patch.result(swap)?;
    matches(swaps_heads(patch, swap))?;

    let heads = |x: ValueId| {
        patch.shape(x)?.get(1).and_then(Dim::fixed).or_decline("the number of heads is not fixed")
    };
    let counts = attrs![q_num_heads = heads(q)?, kv_num_heads = heads(k)?];

    let packed = [(Q, pack(patch, q)?), (K, pack(patch, k)?), (V, pack(patch, v)?)];
    let results = patch.emit_like_all(id, &packed, counts);
    let by_heads = reshape_to(patch, results[0], &patch.shape(swapped)?)?;
    patch.absorb(swap);
    patch.replace(swapped, by_heads)?;
    for (index, &new) in results.iter().enumerate().skip(1) {
        if let Some(old) = patch[id].output(index) {
            patch.replace(old, new)?;
        }
    }
    Ok(())
}

fn swaps_heads(graph: &Graph, node: NodeId) -> bool {
    permutation(graph, node).is_some_and(|order| order == SWAP_HEADS)
}

/// Turns `[batch, heads, length, size]` into `[batch, length, heads * size]`, by going back past
/// the Transpose that split the heads. The nodes in between are built again for the packed layout.
fn pack(patch: &mut Patch<'_>, value: ValueId) -> Rewrite<ValueId> {
    let Ok([batch, heads, length, size]) = <[Dim; 4]>::try_from(patch.shape(value)?) else {
        return Err(Declined::NoMatch);
    };
    matches(size.fixed().is_some())?;
    let num_heads = heads.fixed().or_no_match()?;
    let packed_shape = [batch.clone(), length.clone(), heads.clone() * &size];
    let node = patch.producer(value).or_no_match()?;
    let [x] = patch.operands(node)?;
    match patch[node].kind() {
        Op::Transpose if swaps_heads(patch, node) => reshape_to(patch, x, &packed_shape),
        Op::RotaryEmbedding => {
            let x = pack(patch, x)?;
            Ok(patch.emit_like(node, &[(0, x)], attrs![num_heads = num_heads]))
        }
        // The factor that zeroes the queries of fully masked rows; see `mask`.
        Op::Mul => {
            let [_, factor] = patch.operands(node)?;
            let [_, factor_heads, _, factor_size] = &patch.shape(factor)?[..] else {
                return Err(Declined::NoMatch);
            };
            matches(patch.same_shape(x, value) && factor_size.is(1))?;
            let x = pack(patch, x)?;
            if factor_heads.is(1) {
                return Ok(op!(patch, Mul(x, op!(patch, Squeeze(factor, [1])))));
            }
            let by_heads = reshape_to(patch, x, &[batch, length, heads, size])?;
            let factor = op!(patch, Transpose(factor; perm = SWAP_HEADS.to_vec()));
            let product = op!(patch, Mul(by_heads, factor));
            reshape_to(patch, product, &packed_shape)
        }
        _ => Err(Declined::NoMatch),
    }
}
