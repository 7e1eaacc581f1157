//! Matchers for the two sides of an attention's Softmax: the scores before it, the weights after it.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::Matching;
use graphlathe_rewrite::matchers::reshapes::reshaped_from;
use graphlathe_rewrite::matchers::values::{take, uniform};

use crate::fuse::patterns::{Nodes, WithNumber, attempt, times_number};

/// The most nodes from the product of queries and keys up to the Softmax.
const MAX_STEPS: usize = 8;

/// `cap * tanh(q · keys * scale / cap)`, or without a cap just the scaled product, then masked.
pub struct Scores {
    pub q: ValueId,
    /// Transposed, as the product takes them.
    pub keys: ValueId,
    pub scale: f64,
    pub cap: Option<f64>,
    /// In the order in which they are applied.
    pub terms: Vec<Term>,
}

/// One step of masking the scores.
#[derive(Clone)]
pub enum Term {
    /// The later terms see the scores in this shape, which has other batch axes.
    Regrouped(Vec<Dim>),
    /// `bias * factor` is added.
    Added {
        bias: ValueId,
        factor: f64,
    },
    Selected(Selection),
}

/// The score where `condition` equals `keeps`, and `fill` elsewhere.
#[derive(Clone, Copy)]
pub struct Selection {
    pub condition: ValueId,
    pub keeps: bool,
    pub fill: f64,
}

impl Scores {
    /// Reads the operand of a Softmax.
    pub fn read(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<Scores> {
        scaled_scores(graph, value, 1.0, MAX_STEPS, inner)
    }

    fn followed_by(mut self, term: Term) -> Scores {
        self.terms.push(term);
        self
    }
}

/// Reads `factor * value` as scores, going back through at most `steps` nodes.
fn scaled_scores(
    graph: &Graph,
    value: ValueId,
    factor: f64,
    steps: usize,
    inner: &mut Nodes,
) -> Option<Scores> {
    if steps == 0 {
        return None;
    }
    let id = graph.producer(value)?;
    let node = &graph[id];
    inner.push(id);
    let mut read = |operand: ValueId, factor: f64| {
        attempt(inner, |inner| scaled_scores(graph, operand, factor, steps - 1, inner))
    };
    match node.kind() {
        Op::MatMul => {
            let [q, keys] = graph.operands(id).ok()?;
            Some(Scores { q, keys, scale: factor, cap: None, terms: Vec::new() })
        }
        Op::Cast if is_float(graph, node.input(0)?) => read(node.input(0)?, factor),
        Op::Div | Op::Mul => {
            let WithNumber { x, number } = times_number(graph, id)?;
            read(x, factor * number)
        }
        Op::Add => graph
            .commuted(id)
            .find_map(|(x, bias)| Some(read(x, factor)?.followed_by(Term::Added { bias, factor }))),
        Op::Where => {
            let [condition, when, otherwise] = graph.operands(id).ok()?;
            let mut select = |keeps: bool, kept: ValueId, filler: ValueId| {
                let selection =
                    Selection { condition, keeps, fill: uniform(graph, filler)? * factor };
                Some(read(kept, factor)?.followed_by(Term::Selected(selection)))
            };
            select(true, when, otherwise).or_else(|| select(false, otherwise, when))
        }
        Op::Reshape | Op::Squeeze | Op::Unsqueeze => {
            let x = before_regrouping_batch(graph, value)?;
            let shape = graph.shape(value).ok()?;
            Some(read(x, factor)?.followed_by(Term::Regrouped(shape)))
        }
        Op::Tanh => {
            let uncapped = read(node.input(0)?, factor)?;
            // The operator caps once, and before it masks.
            if uncapped.cap.is_some() || !uncapped.terms.is_empty() {
                return None;
            }
            Some(Scores { cap: Some(factor), ..uncapped })
        }
        _ => None,
    }
}

/// What the values are multiplied by.
pub struct Weights {
    pub softmax: NodeId,
    /// Whether `where(isnan(weights), 0, weights)` follows the Softmax.
    pub zeroes_nan: bool,
}

impl Weights {
    /// Reads `reshape(cast(nan_to_zero(cast(softmax))))`, of which only the Softmax is required.
    pub fn read(graph: &Graph, mut value: ValueId, inner: &mut Nodes) -> Option<Weights> {
        if let Some(x) = before_regrouping_batch(graph, value) {
            inner.extend(graph.producer(value));
            value = x;
        }
        value = before_cast_to_float(graph, value, inner);
        let with_nan = attempt(inner, |inner| before_zeroing_nan(graph, value, inner));
        value = before_cast_to_float(graph, with_nan.unwrap_or(value), inner);
        let softmax = graph.made_by(value, Op::Softmax)?;
        inner.push(softmax);
        Some(Weights { softmax, zeroes_nan: with_nan.is_some() })
    }
}

/// `x`, if `value` is `where(isnan(x), 0, x)`.
fn before_zeroing_nan(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<ValueId> {
    let [is_nan, zero, x] = take(graph, value, Op::Where, inner)?;
    let [tested] = take(graph, is_nan, Op::IsNaN, inner)?;
    if tested == x && graph.item(zero)? == 0.0 { Some(x) } else { None }
}

fn before_cast_to_float(graph: &Graph, value: ValueId, inner: &mut Nodes) -> ValueId {
    if is_float(graph, value)
        && let Some([x]) = take(graph, value, Op::Cast, inner)
    {
        return x;
    }
    value
}

/// What `value` was reshaped from, if that left the last two axes alone.
fn before_regrouping_batch(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let x = reshaped_from(graph, value)?;
    let last_two = |value: ValueId| graph[value].ty.shape()?.last_chunk::<2>();
    if last_two(x)? == last_two(value)? { Some(x) } else { None }
}

fn is_float(graph: &Graph, value: ValueId) -> bool {
    graph[value].ty.dtype().is_some_and(DType::is_float)
}
