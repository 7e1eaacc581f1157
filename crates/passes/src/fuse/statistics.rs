//! The spellings of means, squares and roots that normalisations are made of.
//!
//! Each matcher adds the nodes that it recognises to the `inner` list that it is given.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::Matching;
use graphlathe_rewrite::matchers::values::take;
use itertools::Itertools;

/// A mean that keeps its axes. They are counted from the back, in ascending order.
#[derive(Clone, Debug, PartialEq)]
pub struct Mean {
    pub of: ValueId,
    pub axes: Vec<i64>,
}

/// Runs a matcher, and forgets the nodes that it listed if it fails.
pub fn attempt<T>(
    inner: &mut Vec<NodeId>,
    matcher: impl FnOnce(&mut Vec<NodeId>) -> Option<T>,
) -> Option<T> {
    let mark = inner.len();
    let found = matcher(inner);
    inner.truncate(if found.is_some() { inner.len() } else { mark });
    found
}

/// The other operand and the number, if `value` is a commutative `op` with a one-element constant.
pub fn with_number(
    graph: &Graph,
    value: ValueId,
    op: Op,
    inner: &mut Vec<NodeId>,
) -> Option<(ValueId, f64)> {
    let node = graph.made_by(value, op)?;
    let found = graph
        .commuted(node)
        .find_map(|(other, number)| Some((other, plain_number(graph, number, other)?)))?;
    inner.push(node);
    Some(found)
}

/// A one-element constant that does not raise the rank of `beside`.
pub fn plain_number(graph: &Graph, value: ValueId, beside: ValueId) -> Option<f64> {
    graph.item(value).filter(|_| graph[value].ty.rank() <= graph[beside].ty.rank().or(Some(0)))
}

/// Looks through a Cast from a half type to f32, which changes no number.
pub fn unwidened(graph: &Graph, value: ValueId, inner: &mut Vec<NodeId>) -> ValueId {
    let widens = |[narrow]: &[ValueId; 1]| {
        graph[*narrow].ty.dtype().is_some_and(DType::is_half)
            && graph[value].ty.dtype() == Some(DType::F32)
    };
    attempt(inner, |inner| take(graph, value, Op::Cast, inner).filter(widens))
        .map_or(value, |[narrow]| narrow)
}

fn from_the_back(graph: &Graph, of: ValueId, axes: Vec<i64>) -> Option<Vec<i64>> {
    let rank = || graph.rank(of).ok();
    let axes = if axes.is_empty() { (0..rank()?).collect() } else { axes };
    let axes: Option<Vec<i64>> =
        axes.into_iter().map(|axis| Some(if axis < 0 { axis } else { axis - rank()? })).collect();
    Some(axes?.into_iter().sorted().dedup().collect())
}

/// A reduction that keeps its axes, by its attribute or by an Unsqueeze after it.
fn reduction(graph: &Graph, value: ValueId, op: Op, inner: &mut Vec<NodeId>) -> Option<Mean> {
    let restored = take::<2>(graph, value, Op::Unsqueeze, inner);
    let node = graph.made_by(restored.map_or(value, |[reduced, _]| reduced), op)?;
    let (of, listed) =
        (graph[node].input(0)?, graph.constant_ints(node, 1).ok()?.unwrap_or_default());
    let reduces = !listed.is_empty() || !graph[node].flag("noop_with_empty_axes");
    let axes = from_the_back(graph, of, listed)?;
    let kept = match restored {
        Some([_, at]) => {
            !graph[node].flag("keepdims") && from_the_back(graph, of, graph.ints(at)?)? == axes
        }
        None => graph[node].flag("keepdims"),
    };
    inner.push(node);
    (reduces && kept).then_some(Mean { of, axes })
}

/// ReduceMean, or ReduceSum over the count.
pub fn mean(graph: &Graph, value: ValueId, inner: &mut Vec<NodeId>) -> Option<Mean> {
    attempt(inner, |inner| reduction(graph, value, Op::ReduceMean, inner)).or_else(|| {
        attempt(inner, |inner| {
            let (sum, factor) = with_number(graph, value, Op::Mul, inner).or_else(|| {
                let [sum, count] = take(graph, value, Op::Div, inner)?;
                Some((sum, 1.0 / plain_number(graph, count, sum)?))
            })?;
            let mean = reduction(graph, sum, Op::ReduceSum, inner)?;
            let shape = graph[mean.of].ty.shape()?;
            let sizes: Option<Vec<&Dim>> =
                mean.axes.iter().map(|axis| shape.iter().rev().nth((-axis - 1) as usize)).collect();
            ((Dim::product(sizes?).fixed()? as f64 * factor - 1.0).abs() < 1e-6).then_some(mean)
        })
    })
}

fn power(graph: &Graph, value: ValueId, exponent: f64, inner: &mut Vec<NodeId>) -> Option<ValueId> {
    attempt(inner, |inner| {
        let [base, given] = take(graph, value, Op::Pow, inner)?;
        (plain_number(graph, given, base)? == exponent).then_some(base)
    })
}

/// The two factors of a square, which may be different spellings of one quantity.
pub fn square(graph: &Graph, value: ValueId, inner: &mut Vec<NodeId>) -> Option<[ValueId; 2]> {
    power(graph, value, 2.0, inner)
        .map(|base| [base; 2])
        .or_else(|| take(graph, value, Op::Mul, inner))
}

/// What `value` is the square root of.
pub fn root(graph: &Graph, value: ValueId, inner: &mut Vec<NodeId>) -> Option<ValueId> {
    take(graph, value, Op::Sqrt, inner).map(|[x]| x).or_else(|| power(graph, value, 0.5, inner))
}

fn inverse(graph: &Graph, value: ValueId, inner: &mut Vec<NodeId>) -> Option<ValueId> {
    let by_division = |inner: &mut Vec<NodeId>| {
        let [one, x] = take(graph, value, Op::Div, inner)?;
        (plain_number(graph, one, x)? == 1.0).then_some(x)
    };
    let by_name = take(graph, value, Op::Reciprocal, inner).map(|[x]| x);
    by_name.or_else(|| attempt(inner, by_division)).or_else(|| power(graph, value, -1.0, inner))
}

/// What `value` is one over the square root of.
pub fn inverse_root(graph: &Graph, value: ValueId, inner: &mut Vec<NodeId>) -> Option<ValueId> {
    power(graph, value, -0.5, inner)
        .or_else(|| attempt(inner, |inner| root(graph, inverse(graph, value, inner)?, inner)))
        .or_else(|| attempt(inner, |inner| inverse(graph, root(graph, value, inner)?, inner)))
}

/// Splits `x + epsilon`. Without a constant term, epsilon is 0.
pub fn with_epsilon(graph: &Graph, value: ValueId, inner: &mut Vec<NodeId>) -> (ValueId, f64) {
    with_number(graph, value, Op::Add, inner).unwrap_or((value, 0.0))
}

/// `numerator / sqrt(radicand)`, perhaps with a scale that is multiplied into the inverse root.
pub struct Quotient {
    pub numerator: ValueId,
    pub radicand: ValueId,
    pub scale: Option<ValueId>,
}

/// The inverse root, alone or times a scale.
pub fn scaled_inverse_root(
    graph: &Graph,
    value: ValueId,
    inner: &mut Vec<NodeId>,
) -> Option<(ValueId, Option<ValueId>)> {
    inverse_root(graph, value, inner).map(|radicand| (radicand, None)).or_else(|| {
        let divided = attempt(inner, |inner| {
            let [scale, deviation] = take(graph, value, Op::Div, inner)?;
            Some((root(graph, deviation, inner)?, Some(scale)))
        });
        if divided.is_some() {
            return divided;
        }
        let node = graph.made_by(value, Op::Mul)?;
        let found = graph
            .commuted(node)
            .find_map(|(root, scale)| Some((inverse_root(graph, root, inner)?, Some(scale))))?;
        inner.push(node);
        Some(found)
    })
}

/// Reads a Div or a Mul as a division by a square root.
pub fn quotient(graph: &Graph, node: NodeId, inner: &mut Vec<NodeId>) -> Option<Quotient> {
    if graph[node].kind() == Op::Div {
        let [numerator, denominator] = graph.operands(node).ok()?;
        return Some(Quotient {
            numerator,
            radicand: root(graph, denominator, inner)?,
            scale: None,
        });
    }
    graph.commuted(node).find_map(|(numerator, factor)| {
        scaled_inverse_root(graph, factor, inner).map(|(radicand, scale)| Quotient {
            numerator,
            radicand,
            scale,
        })
    })
}

/// The other operand and the factor of a Mul or Div by a one-element constant.
pub fn times_number(graph: &Graph, node: NodeId) -> Option<(ValueId, f64)> {
    let mut orders =
        graph.commuted(node).map(|(x, number)| Some((x, plain_number(graph, number, x)?)));
    match graph[node].kind() {
        Op::Mul => orders.flatten().next(),
        Op::Div => orders.next()?.map(|(x, number)| (x, number.recip())),
        _ => None,
    }
}

impl Quotient {
    /// Reads the numerator with `matcher`, also where it has been multiplied by the scale first.
    pub fn numerator<T>(
        &mut self,
        graph: &Graph,
        inner: &mut Vec<NodeId>,
        matcher: impl Fn(ValueId, &mut Vec<NodeId>) -> Option<T>,
    ) -> Option<T> {
        attempt(inner, |inner| matcher(self.numerator, inner)).or_else(|| {
            let product =
                graph.made_by(self.numerator, Op::Mul).filter(|_| self.scale.is_none())?;
            let (found, scale) = graph
                .commuted(product)
                .find_map(|(x, scale)| Some((attempt(inner, |inner| matcher(x, inner))?, scale)))?;
            inner.push(product);
            self.scale = Some(scale);
            Some(found)
        })
    }
}
