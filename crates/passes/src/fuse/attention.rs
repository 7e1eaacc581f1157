//! `softmax(q · k * scale + mask) · v` as Attention. `attention_inputs` then tidies its operands.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::regrouped_from;
use graphlathe_rewrite::matchers::transposes::{swap_last, transposed};
use graphlathe_rewrite::matchers::values::take;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure};

use super::attention_empty::may_be_empty;
use super::attention_mask::{Mask, Term};
use super::attention_shapes::Operands;
use super::statistics::{attempt, times_number};

pub const RULES: &[Rule] = &[Rule { name: "attention", roots: &[Op::MatMul], rewrite }];

/// The most steps between the product of queries and keys, and the Softmax.
const MAX_STEPS: usize = 8;

/// `cap * tanh(q · keys * scale / cap)`, or without a cap just the scaled product, then masked.
struct Scores {
    q: ValueId,
    /// Transposed.
    keys: ValueId,
    scale: f64,
    cap: Option<f64>,
    terms: Vec<Term>,
}

/// Reads `factor * value` as scores.
fn scores(
    graph: &Graph,
    value: ValueId,
    factor: f64,
    steps: usize,
    inner: &mut Vec<NodeId>,
) -> Option<Scores> {
    let id = graph.producer(value).filter(|_| steps > 0)?;
    let node = &graph[id];
    let below = |value: ValueId, factor: f64, inner: &mut Vec<NodeId>| {
        attempt(inner, |inner| scores(graph, value, factor, steps - 1, inner))
    };
    let with = |mut scores: Scores, term: Term| {
        scores.terms.push(term);
        scores
    };
    inner.push(id);
    match node.kind() {
        Op::MatMul => Some(Scores {
            q: node.input(0)?,
            keys: node.input(1)?,
            scale: factor,
            cap: None,
            terms: Vec::new(),
        }),
        Op::Cast => below(
            node.input(0).filter(|&x| graph[x].ty.dtype().is_some_and(DType::is_float))?,
            factor,
            inner,
        ),
        Op::Div | Op::Mul => {
            times_number(graph, id).and_then(|(x, number)| below(x, factor * number, inner))
        }
        Op::Add => graph.commuted(id).find_map(|(x, bias)| {
            Some(with(below(x, factor, inner)?, Term::Added { bias, factor }))
        }),
        Op::Where => [(1, 2), (2, 1)].into_iter().find_map(|(kept, filled)| {
            let fill =
                graphlathe_rewrite::matchers::values::uniform(graph, node.input(filled)?)? * factor;
            Some(with(
                below(node.input(kept)?, factor, inner)?,
                Term::Selected { condition: node.input(0)?, keeps: kept == 1, fill },
            ))
        }),
        Op::Reshape | Op::Squeeze | Op::Unsqueeze => {
            let (x, shape) = with_other_batch_axes(graph, value)?;
            Some(with(below(x, factor, inner)?, Term::Regrouped(shape)))
        }
        Op::Tanh => {
            let plain = below(node.input(0)?, factor, inner)
                .filter(|plain| plain.terms.is_empty() && plain.cap.is_none())?;
            Some(Scores { cap: Some(factor), ..plain })
        }
        _ => None,
    }
}

/// What `value` was reshaped from, and its shape, if that left the last two axes alone.
fn with_other_batch_axes(graph: &Graph, value: ValueId) -> Option<(ValueId, Vec<Dim>)> {
    let x = regrouped_from(graph, value)?;
    let (from, to) = (graph[x].ty.shape()?, graph[value].ty.shape()?);
    (from.last_chunk::<2>()? == to.last_chunk::<2>()?).then(|| (x, to.to_vec()))
}

/// The Softmax behind the weights of the values, past casts; and whether a guard turns its NaN into 0.
fn softmax(graph: &Graph, weights: ValueId, inner: &mut Vec<NodeId>) -> Option<(NodeId, bool)> {
    let is_float = |value: ValueId| graph[value].ty.dtype().is_some_and(DType::is_float);
    let uncast = |value: ValueId, inner: &mut Vec<NodeId>| {
        if !is_float(value) {
            return value;
        }
        take(graph, value, Op::Cast, inner).map_or(value, |[x]| x)
    };
    let regrouped =
        with_other_batch_axes(graph, weights).inspect(|_| inner.extend(graph.producer(weights)));
    let weights = uncast(regrouped.map_or(weights, |(x, _)| x), inner);
    let guarded = attempt(inner, |inner| {
        let [is_nan, zero, weights] = take(graph, weights, Op::Where, inner)?;
        (take(graph, is_nan, Op::IsNaN, inner)? == [weights] && graph.item(zero)? == 0.0)
            .then_some(weights)
    });
    let softmax = graph.made_by(uncast(guarded.unwrap_or(weights), inner), Op::Softmax)?;
    inner.push(softmax);
    Some((softmax, guarded.is_some()))
}

fn rewrite(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let ([left, right], mut inner) = (patch.operands(root)?, Vec::new());
    // With channels first, the whole product is transposed: `v · weights'`.
    let flipped = transposed(patch, right).filter(|(_, order)| *order == swap_last(order.len()));
    let flipped = flipped.filter(|(weights, _)| patch.made_by(*weights, Op::Softmax).is_some());
    inner.extend(flipped.as_ref().and_then(|_| patch.producer(right)));
    let weights = flipped.as_ref().map_or(left, |(weights, _)| *weights);
    let (softmax, is_guarded) = softmax(patch, weights, &mut inner).or_no_match()?;
    let v = flipped
        .as_ref()
        .map_or(right, |(_, order)| op!(patch, Transpose(left; perm = order.clone())));
    let [masked] = patch.operands(softmax)?;
    let (rank, dtype) = (patch.rank(weights)?, patch.dtype(v)?);
    ensure(
        patch.axis(masked, patch[softmax].int("axis").or_no_match()?)? == patch.rank(masked)? - 1,
        "its Softmax is not over the keys",
    )?;
    let Scores { q, keys, scale, cap, terms } =
        scores(patch, masked, 1.0, MAX_STEPS, &mut inner)
            .or_decline("its scores are not a scaled and masked product")?;
    ensure(
        dtype != DType::F64 && patch.dtype(q)? == dtype,
        "runtimes have no Attention for its types",
    )?;
    patch.require(Op::Attention, dtype)?;
    ensure(
        scale > 0.0 && (scale as f32).is_normal() && cap.is_none_or(|cap| cap > 0.0),
        "its scale is not positive",
    )?;
    ensure([q, keys, v].iter().any(|&x| patch.constant(x).is_none()), "it is constant")?;
    let product = patch.result(root)?;
    ensure(
        matches!(rank, 3 | 4)
            && [q, keys, v, product].iter().all(|&x| patch.rank(x).ok() == Some(rank)),
        "its operands do not all have rank 3 or 4",
    )?;
    // The inference of `onnx` makes 0 of an unknown width, and runtimes plan their buffers by that.
    let has_width = patch.shape(v)?.last().is_some_and(|width| width.fixed().is_some());
    ensure(rank == 4 || has_width, "its values have rank 3 and no fixed width")?;
    patch.may_round_otherwise(v, product, Visible::LAST_DIGIT)?;
    let order = swap_last(rank as usize);
    let mut shape = patch.shape(product)?;
    if flipped.is_some() {
        shape.swap(rank as usize - 2, rank as usize - 1);
    }

    inner.into_iter().for_each(|node| patch.absorb(node));
    let k = op!(patch, Transpose(keys; perm = order.clone()));
    let mask = Mask::of(patch, &terms, q, is_guarded)?;
    let matched = Operands { q, k, v, mask: mask.map(|mask| mask.value) };
    let given = matched.conformed(patch, &shape)?;
    // A step of generation has few queries, so fusing saves less than such a copy costs.
    let copies_values = given.v != v || may_be_empty(patch, [given.q, given.k, given.v])?;
    ensure(!copies_values || !matched.read_a_cache(patch), "its cache would have to be copied")?;
    let Operands { q, k, v, mask } = match mask {
        Some(mask) => mask.for_operator(patch, given)?,
        None => given,
    };
    let mut attributes = attrs![scale = scale as f32];
    attributes.extend(cap.into_iter().flat_map(|cap| attrs![softcap = cap as f32]));
    if rank == 3 {
        attributes.extend(attrs![q_num_heads = 1, kv_num_heads = 1]);
    }
    let fused =
        patch.emit(Op::Attention, vec![q.into(), k.into(), v.into(), mask.into()], attributes);
    let fused = if flipped.is_some() { op!(patch, Transpose(fused; perm = order)) } else { fused };
    patch.finish(fused)
}
