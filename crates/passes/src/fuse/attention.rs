//! `softmax(q · k * scale + mask) · v` as Attention. `attention_inputs` then tidies its operands.

use graphlathe_ir::{DType, Dim, Graph, NodeId, ValueId, attrs};

use super::attention_mask::{self, Term};
use super::statistics::{attempt, take, times_number};
use crate::op;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure};

pub const RULES: &[Rule] = &[Rule { name: "attention", roots: &["MatMul"], rewrite }];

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
        "MatMul" => Some(Scores {
            q: node.input(0)?,
            keys: node.input(1)?,
            scale: factor,
            cap: None,
            terms: Vec::new(),
        }),
        "Cast" => below(
            node.input(0).filter(|&x| graph[x].ty.dtype().is_some_and(DType::is_float))?,
            factor,
            inner,
        ),
        "Div" | "Mul" => {
            times_number(graph, id).and_then(|(x, number)| below(x, factor * number, inner))
        }
        "Add" => graph.commuted(id).find_map(|(x, bias)| {
            Some(with(below(x, factor, inner)?, Term::Added { bias, factor }))
        }),
        "Where" => [(1, 2), (2, 1)].into_iter().find_map(|(kept, filled)| {
            let fill = crate::simplify::arithmetic::uniform(graph, node.input(filled)?)? * factor;
            Some(with(
                below(node.input(kept)?, factor, inner)?,
                Term::Selected { condition: node.input(0)?, keeps: kept == 1, fill },
            ))
        }),
        "Tanh" => {
            let plain = below(node.input(0)?, factor, inner)
                .filter(|plain| plain.terms.is_empty() && plain.cap.is_none())?;
            Some(Scores { cap: Some(factor), ..plain })
        }
        _ => None,
    }
}

/// The Softmax behind the weights of the values, past casts and a guard that turns NaN into 0.
fn softmax(graph: &Graph, weights: ValueId, inner: &mut Vec<NodeId>) -> Option<NodeId> {
    let uncast =
        |value, inner: &mut Vec<NodeId>| take(graph, value, "Cast", inner).map_or(value, |[x]| x);
    let weights = uncast(weights, inner);
    let guarded = attempt(inner, |inner| {
        let [is_nan, zero, weights] = take(graph, weights, "Where", inner)?;
        (take(graph, is_nan, "IsNaN", inner)? == [weights] && graph.item(zero)? == 0.0)
            .then_some(weights)
    });
    let softmax = graph.made_by(uncast(guarded.unwrap_or(weights), inner), "Softmax")?;
    inner.push(softmax);
    Some(softmax)
}

fn rewrite(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let ([weights, v], mut inner) = (patch.operands(root)?, Vec::new());
    let softmax = softmax(patch, weights, &mut inner).or_no_match()?;
    let [masked] = patch.operands(softmax)?;
    let (rank, dtype) = (patch.rank(masked)?, patch.dtype(v)?);
    ensure(
        patch.axis(masked, patch[softmax].int("axis").or_no_match()?)? == rank - 1,
        "its Softmax is not over the keys",
    )?;
    let Scores { q, keys, scale, cap, terms } =
        scores(patch, masked, 1.0, MAX_STEPS, &mut inner)
            .or_decline("its scores are not a scaled and masked product")?;
    ensure(
        dtype != DType::F64 && patch.dtype(q)? == dtype && patch.target.allows("Attention", dtype),
        "the opset does not have the fused operator",
    )?;
    ensure(
        scale > 0.0 && (scale as f32).is_normal() && cap.is_none_or(|cap| cap > 0.0),
        "its scale is not positive",
    )?;
    ensure([q, keys, v].iter().any(|&x| patch.constant(x).is_none()), "it is constant")?;
    let [q_shape, k_shape, v_shape, all] =
        [patch.shape(q)?, patch.shape(keys)?, patch.shape(v)?, patch.shape(masked)?];
    ensure(
        matches!(rank, 3 | 4)
            && [&q_shape, &k_shape, &v_shape].iter().all(|shape| shape.len() == all.len()),
        "its operands do not all have rank 3 or 4",
    )?;
    let queries = all.len() - 2;
    let shares_heads = rank == 3
        || (k_shape[1].same_as(&v_shape[1])
            && (k_shape[1].same_as(&q_shape[1]) || k_shape[1].is(1)));
    let same_batch = [&k_shape, &v_shape].iter().all(|shape| shape[0].same_as(&q_shape[0]));
    ensure(same_batch && shares_heads, "its batches or heads may be broadcast")?;
    ensure(
        all[..=queries].iter().zip(&q_shape).all(|(a, b)| a.same_as(b))
            && !widens(&k_shape[queries + 1], &all[queries + 1], &v_shape[queries]),
        "its mask may broadcast the scores",
    )?;

    inner.into_iter().for_each(|node| patch.absorb(node));
    let k = op!(patch, Transpose(keys; perm = if rank == 3 { vec![0, 2, 1] } else { vec![0, 1, 3, 2] }));
    let (q, mask) = attention_mask::build(patch, &terms, q, k)?;
    let mut attributes = attrs![scale = scale as f32];
    attributes.extend(cap.into_iter().flat_map(|cap| attrs![softcap = cap as f32]));
    if rank == 3 {
        attributes.extend(attrs![q_num_heads = 1, kv_num_heads = 1]);
    }
    let fused =
        patch.emit("Attention", vec![q.into(), k.into(), v.into(), mask.into()], attributes);
    patch.finish(fused)
}

/// Whether one key may have been stretched over many values by the mask.
fn widens(keys: &Dim, masked: &Dim, values: &Dim) -> bool {
    !keys.same_as(masked) && !keys.same_as(values)
}
