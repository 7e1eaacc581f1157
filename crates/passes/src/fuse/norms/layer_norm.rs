//! `(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias` as LayerNormalization.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::matchers::values::take;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure};

use super::norm::Norm;
use super::statistics::{
    InverseRoot, Quotient, Reduction, before_widening, mean, plus_epsilon, square,
};
use crate::fuse::patterns::{Nodes, WithNumber, attempt, with_number};

pub const RULES: &[Rule] = &[
    Rule { name: "layer-norm", roots: &[Op::Div, Op::Mul], rewrite: centred_first },
    Rule { name: "layer-norm", roots: &[Op::Add], rewrite: scaled_first },
];

/// `(x - centre) * factor + bias`, where `centre` is a mean of `x`.
struct Standardized {
    centre: Reduction,
    factor: InverseRoot,
    bias: Option<ValueId>,
}

/// The usual order: subtract the mean, then divide.
fn centred_first(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let mut inner = Vec::new();
    let mut quotient = Quotient::read(patch, root, &mut inner).or_no_match()?;
    let centre = quotient
        .read_numerator(patch, &mut inner, |value, inner| centred(patch, value, inner))
        .or_no_match()?;
    let found = Standardized { centre, factor: quotient.factor, bias: None };
    as_layer_norm(patch, found, inner)?.fuse(patch, root)
}

/// TensorFlow's order: `x * k + (bias - mean * k)`, with `k = scale / sqrt(variance + epsilon)`.
fn scaled_first(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let mut inner = Vec::new();
    let found = patch.commuted(root).find_map(|(scaled, shift)| {
        attempt(&mut inner, |inner| distributed(patch, scaled, shift, inner))
    });
    as_layer_norm(patch, found.or_no_match()?, inner)?.fuse(patch, root)
}

/// Reads `scaled` as `x * k`, and `shift` as `bias - mean(x) * k`.
fn distributed(
    graph: &Graph,
    scaled: ValueId,
    shift: ValueId,
    inner: &mut Nodes,
) -> Option<Standardized> {
    let [bias, scaled_mean] = take(graph, shift, Op::Sub, inner)?;
    let x_times_k = graph.made_by(scaled, Op::Mul)?;
    let mean_times_k = graph.made_by(scaled_mean, Op::Mul)?;
    inner.extend([x_times_k, mean_times_k]);
    graph.commuted(x_times_k).find_map(|(x, k)| {
        attempt(inner, |inner| {
            let centre = mean(graph, graph.other_operand(mean_times_k, k)?, inner)?;
            if centre.of != x {
                return None;
            }
            let factor = InverseRoot::read(graph, k, inner)?;
            Some(Standardized { centre, factor, bias: Some(bias) })
        })
    })
}

/// Declines unless what stands under the root is the variance about the same mean, plus epsilon.
fn as_layer_norm(graph: &Graph, found: Standardized, mut inner: Nodes) -> Rewrite<Norm> {
    let Standardized { centre, factor: InverseRoot { radicand, scale }, bias } = found;
    let WithNumber { x: variance, number: epsilon } = plus_epsilon(graph, radicand, &mut inner);
    let centre_of_variance =
        attempt(&mut inner, |inner| variance_of_deviations(graph, variance, inner))
            .or_else(|| attempt(&mut inner, |inner| variance_of_moments(graph, variance, inner)))
            .or_decline("it does not divide by the standard deviation")?;
    let centres_agree = centre_of_variance == centre;
    ensure(centres_agree, "its mean and its variance are of different values or axes")?;
    let Reduction { of: x, axes } = centre;
    Ok(Norm { op: Op::LayerNormalization, x, axes, epsilon, scale, bias, inner })
}

/// `mean(x)`, if `value` is `x - mean(x)`.
fn centred(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<Reduction> {
    let difference = before_widening(graph, value, inner);
    let [x, subtracted] = take(graph, difference, Op::Sub, inner)?;
    let centre = mean(graph, subtracted, inner)?;
    if centre.of == x { Some(centre) } else { None }
}

/// `mean(x)`, if `value` is `mean((x - mean(x))^2)`.
fn variance_of_deviations(graph: &Graph, value: ValueId, inner: &mut Nodes) -> Option<Reduction> {
    let mean_square = mean(graph, value, inner)?;
    let [left, right] = square(graph, mean_square.of, inner)?;
    let centre = centred(graph, left, inner)?;
    let is_variance = centred(graph, right, inner)? == centre && centre.axes == mean_square.axes;
    if is_variance { Some(centre) } else { None }
}

/// `mean(x)`, if `value` is `mean(x^2) - mean(x)^2`. Flax writes this, under a `max(0, ..)`.
fn variance_of_moments(graph: &Graph, mut value: ValueId, inner: &mut Nodes) -> Option<Reduction> {
    if let Some(max) = graph.made_by(value, Op::Max)
        && let Some(WithNumber { x: difference, number: 0.0 }) = with_number(graph, max)
    {
        inner.push(max);
        value = difference;
    }
    let [second_moment, squared_mean] = take(graph, value, Op::Sub, inner)?;
    let mean_square = mean(graph, second_moment, inner)?;
    let [left, right] = square(graph, squared_mean, inner)?;
    let centre = mean(graph, left, inner)?;
    let is_variance = mean(graph, right, inner)? == centre
        && square(graph, mean_square.of, inner)? == [centre.of, centre.of]
        && centre.axes == mean_square.axes;
    if is_variance { Some(centre) } else { None }
}
