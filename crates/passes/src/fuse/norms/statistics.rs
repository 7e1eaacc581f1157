//! Matchers for the means, squares and roots that normalisations are made of.
//!
//! Each knows the several ways in which exporters write its quantity, and adds the nodes that it
//! recognises to `inner`.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::Matching;
use graphlathe_rewrite::matchers::values::take;

use crate::fuse::patterns::{Nodes, WithNumber, attempt, plain_number, times_number, with_number};

/// A reduction that keeps its axes, with size 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Reduction {
    pub of: ValueId,
    /// Counted from the back, in ascending order.
    pub axes: Vec<i64>,
}

/// Looks through a Cast from a half type to f32, which changes no number.
pub fn before_widening(graph: &Graph, value: ValueId, inner: &mut Nodes) -> ValueId {
    if let Some(cast) = graph.made_by(value, Op::Cast)
        && let Some(narrow) = graph[cast].input(0)
        && graph[narrow].ty.dtype().is_some_and(DType::is_half)
        && graph[value].ty.dtype() == Some(DType::F32)
    {
        inner.push(cast);
        return narrow;
    }
    value
}

/// Axes of `value` in the form of [`Reduction::axes`]. An empty list stands for all of them.
fn axes_from_the_back(graph: &Graph, value: ValueId, mut axes: Vec<i64>) -> Option<Vec<i64>> {
    let rank = graph.rank(value).ok();
    if axes.is_empty() {
        axes.extend(0..rank?);
    }
    for axis in axes.iter_mut().filter(|axis| **axis >= 0) {
        *axis -= rank?;
    }
    axes.sort();
    axes.dedup();
    Some(axes)
}

/// An `op` that keeps its axes, by its attribute or by an Unsqueeze after it.
fn reduction(graph: &Graph, value: ValueId, op: Op, inner: &mut Nodes) -> Option<Reduction> {
    let unsqueeze = take(graph, value, Op::Unsqueeze, inner);
    let reduced = if let Some([reduced, _]) = unsqueeze { reduced } else { value };
    let id = graph.made_by(reduced, op)?;
    let node = &graph[id];
    let of = node.input(0)?;
    let listed = graph.constant_ints(id, 1).ok()?.unwrap_or_default();
    if listed.is_empty() && node.flag("noop_with_empty_axes") {
        return None;
    }
    let axes = axes_from_the_back(graph, of, listed)?;
    let keeps_axes = match unsqueeze {
        Some([_, inserted]) => {
            !node.flag("keepdims") && axes_from_the_back(graph, of, graph.ints(inserted)?)? == axes
        }
        None => node.flag("keepdims"),
    };
    if !keeps_axes {
        return None;
    }
    inner.push(id);
    Some(Reduction { of, axes })
}

/// A ReduceMean, or a ReduceSum that is divided by the number of its terms.
pub fn mean(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<Reduction> {
    attempt(inner, |inner| reduction(graph, value, Op::ReduceMean, inner))
        .or_else(|| attempt(inner, |inner| sum_over_count(graph, value, inner)))
}

fn sum_over_count(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<Reduction> {
    let scaling = graph.producer(value)?;
    let WithNumber { x: total, number: factor } = times_number(graph, scaling)?;
    inner.push(scaling);
    let sum = reduction(graph, total, Op::ReduceSum, inner)?;
    let shape = graph[sum.of].ty.shape()?;
    let size_of = |axis: &i64| shape.iter().rev().nth((-axis - 1) as usize);
    let sizes: Vec<&Dim> = sum.axes.iter().map(size_of).collect::<Option<_>>()?;
    let count = Dim::product(sizes).fixed()? as f64;
    let divides_by_count = (count * factor - 1.0).abs() < 1e-6;
    if divides_by_count { Some(sum) } else { None }
}

/// The base, if `value` is a Pow with this exponent.
fn power(graph: &Graph, value: ValueId, exponent: f64, inner: &mut Nodes) -> Option<ValueId> {
    let node = graph.made_by(value, Op::Pow)?;
    let [base, given] = graph.operands(node).ok()?;
    if plain_number(graph, given, base)? != exponent {
        return None;
    }
    inner.push(node);
    Some(base)
}

/// The two factors of what may be a square. Exporters can compute one quantity twice, so the caller
/// must check that they are equal.
pub fn square(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<[ValueId; 2]> {
    match power(graph, value, 2.0, inner) {
        Some(base) => Some([base, base]),
        None => take(graph, value, Op::Mul, inner),
    }
}

/// `x`, if `value` is `sqrt(x)`.
fn square_root(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<ValueId> {
    match take(graph, value, Op::Sqrt, inner) {
        Some([x]) => Some(x),
        None => power(graph, value, 0.5, inner),
    }
}

/// `x`, if `value` is `1 / x`.
fn inverse(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<ValueId> {
    if let Some([x]) = take(graph, value, Op::Reciprocal, inner) {
        return Some(x);
    }
    if let Some(division) = graph.made_by(value, Op::Div)
        && let Ok([one, x]) = graph.operands(division)
        && plain_number(graph, one, x) == Some(1.0)
    {
        inner.push(division);
        return Some(x);
    }
    power(graph, value, -1.0, inner)
}

/// `x`, if `value` is `1 / sqrt(x)`.
fn inverse_root(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<ValueId> {
    let root_of_inverse = |inner: &mut _| square_root(graph, inverse(graph, value, inner)?, inner);
    let inverse_of_root = |inner: &mut _| inverse(graph, square_root(graph, value, inner)?, inner);
    power(graph, value, -0.5, inner)
        .or_else(|| attempt(inner, root_of_inverse))
        .or_else(|| attempt(inner, inverse_of_root))
}

/// Reads `value` as `x + epsilon`. Without a constant term, epsilon is 0.
pub fn plus_epsilon(graph: &Graph, value: ValueId, inner: &mut Nodes) -> WithNumber {
    if let Some(add) = graph.made_by(value, Op::Add)
        && let Some(sum) = with_number(graph, add)
    {
        inner.push(add);
        return sum;
    }
    WithNumber { x: value, number: 0.0 }
}

/// `scale / sqrt(radicand)`, where an absent scale is 1.
#[derive(Clone, Copy)]
pub struct InverseRoot {
    pub radicand: ValueId,
    pub scale: Option<ValueId>,
}

impl InverseRoot {
    pub fn read(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<InverseRoot> {
        if let Some(radicand) = inverse_root(graph, value, inner) {
            return Some(InverseRoot { radicand, scale: None });
        }
        let Some(product) = graph.made_by(value, Op::Mul) else {
            return attempt(inner, |inner| {
                let [scale, root] = take(graph, value, Op::Div, inner)?;
                Some(InverseRoot { radicand: square_root(graph, root, inner)?, scale: Some(scale) })
            });
        };
        for (factor, scale) in graph.commuted(product) {
            if let Some(radicand) = inverse_root(graph, factor, inner) {
                inner.push(product);
                return Some(InverseRoot { radicand, scale: Some(scale) });
            }
        }
        None
    }
}

/// `numerator * factor`: a division by a square root.
pub struct Quotient {
    numerator: ValueId,
    pub factor: InverseRoot,
}

impl Quotient {
    /// Reads a Div or a Mul.
    pub fn read(graph: &Graph, node: NodeId, inner: &mut Nodes) -> Option<Quotient> {
        if graph[node].kind() == Op::Div {
            let [numerator, denominator] = graph.operands(node).ok()?;
            let radicand = square_root(graph, denominator, inner)?;
            return Some(Quotient { numerator, factor: InverseRoot { radicand, scale: None } });
        }
        graph.commuted(node).find_map(|(numerator, factor)| {
            Some(Quotient { numerator, factor: InverseRoot::read(graph, factor, inner)? })
        })
    }

    /// Reads the numerator with `matcher`. Some models multiply the numerator by the scale before
    /// they divide; that scale is then moved into `factor`.
    pub fn read_numerator<T>(
        &mut self,
        graph: &Graph,
        inner: &mut Nodes,
        matcher: impl Fn(ValueId, &mut Nodes) -> Option<T>,
    ) -> Option<T> {
        if let Some(found) = attempt(inner, |inner| matcher(self.numerator, inner)) {
            return Some(found);
        }
        if self.factor.scale.is_some() {
            return None;
        }
        let product = graph.made_by(self.numerator, Op::Mul)?;
        for (x, scale) in graph.commuted(product) {
            if let Some(found) = attempt(inner, |inner| matcher(x, inner)) {
                inner.push(product);
                self.factor.scale = Some(scale);
                return Some(found);
            }
        }
        None
    }
}
