//! `(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias` as LayerNormalization.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};
use graphlathe_rewrite::matchers::values::take;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule};

use super::affine::Norm;
use super::statistics::{
    Mean, attempt, mean, quotient, scaled_inverse_root, square, unwidened, with_epsilon,
    with_number,
};

pub const RULES: [Rule; 2] = [
    Rule { name: "layer-norm", roots: &[Op::Div, Op::Mul], rewrite: centred_first },
    Rule { name: "layer-norm", roots: &[Op::Add], rewrite: scaled_first },
];

pub const RMS_RULES: &[Rule] =
    &[Rule { name: "rms-norm", roots: &[Op::Div, Op::Mul], rewrite: root_mean_square }];

/// The same without the mean and the bias, as RMSNormalization.
fn root_mean_square(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let mut inner = Vec::new();
    let mut quotient = quotient(patch, root, &mut inner).or_no_match()?;
    let (spread, epsilon) = with_epsilon(patch, quotient.radicand, &mut inner);
    let Mean { of: squares, axes } = mean(patch, spread, &mut inner).or_no_match()?;
    let [x, _] = square(patch, squares, &mut inner).filter(|[a, b]| a == b).or_no_match()?;
    let narrow = unwidened(patch, x, &mut Vec::new());
    let divided = quotient
        .numerator(patch, &mut inner, |value, _| [x, narrow].contains(&value).then_some(()));
    divided.or_decline("it divides another value than the one it measures")?;
    Norm {
        op: Op::RMSNormalization,
        x: narrow,
        axes,
        epsilon,
        scale: quotient.scale,
        bias: None,
        inner,
    }
    .fuse(patch, root)
}

/// The usual order: subtract the mean, then divide.
fn centred_first(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let mut inner = Vec::new();
    let mut quotient = quotient(patch, root, &mut inner).or_no_match()?;
    let centre = quotient
        .numerator(patch, &mut inner, |value, inner| centred(patch, value, inner))
        .or_no_match()?;
    finish(patch, centre, quotient.radicand, (quotient.scale, None), inner)?.fuse(patch, root)
}

/// TensorFlow's order: `x * k + (bias - mean * k)`, with `k = scale / sqrt(variance + epsilon)`.
fn scaled_first(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let graph: &Graph = patch;
    let mut inner = Vec::new();
    let found = graph.commuted(root).find_map(|(scaled, shift)| {
        attempt(&mut inner, |inner| {
            let [bias, offset] = take(graph, shift, Op::Sub, inner)?;
            let (product, offset) =
                (graph.made_by(scaled, Op::Mul)?, graph.made_by(offset, Op::Mul)?);
            inner.extend([product, offset]);
            graph.commuted(product).find_map(|(x, factor)| {
                attempt(inner, |inner| {
                    let centre = mean(graph, graph.other_operand(offset, factor)?, inner)
                        .filter(|mean| mean.of == x)?;
                    Some((centre, scaled_inverse_root(graph, factor, inner)?, bias))
                })
            })
        })
    });
    let (centre, (radicand, scale), bias) = found.or_no_match()?;
    finish(patch, centre, radicand, (scale, Some(bias)), inner)?.fuse(patch, root)
}

fn finish(
    graph: &Graph,
    centre: Mean,
    radicand: ValueId,
    (scale, bias): (Option<ValueId>, Option<ValueId>),
    mut inner: Vec<NodeId>,
) -> Rewrite<Norm> {
    let (spread, epsilon) = with_epsilon(graph, radicand, &mut inner);
    let spread = variance(graph, spread, &mut inner)
        .or_decline("it does not divide by the standard deviation")?;
    (spread == centre)
        .then_some(())
        .or_decline("its mean and its variance are of different values or axes")?;
    Ok(Norm {
        op: Op::LayerNormalization,
        x: centre.of,
        axes: centre.axes,
        epsilon,
        scale,
        bias,
        inner,
    })
}

/// The mean that was subtracted, if `value` is `x - mean(x)`.
fn centred(graph: &Graph, value: ValueId, inner: &mut Vec<NodeId>) -> Option<Mean> {
    attempt(inner, |inner| {
        let [x, centre] = take(graph, unwidened(graph, value, inner), Op::Sub, inner)?;
        mean(graph, centre, inner).filter(|mean| mean.of == x)
    })
}

/// The mean about which `value` is the variance.
fn variance(graph: &Graph, value: ValueId, inner: &mut Vec<NodeId>) -> Option<Mean> {
    let of_deviations = |inner: &mut Vec<NodeId>| {
        let outer = mean(graph, value, inner)?;
        let [a, b] = square(graph, outer.of, inner)?.map(|factor| centred(graph, factor, inner));
        a.filter(|centre| centre.axes == outer.axes && b.as_ref() == Some(centre))
    };
    // Flax's form: max(0, mean(x^2) - mean(x)^2).
    let of_moments = |inner: &mut Vec<NodeId>| {
        let clamped = attempt(inner, |inner| {
            with_number(graph, value, Op::Max, inner).filter(|(_, floor)| *floor == 0.0)
        });
        let [second, squared] =
            take(graph, clamped.map_or(value, |(difference, _)| difference), Op::Sub, inner)?;
        let outer = mean(graph, second, inner)?;
        let [a, b] = square(graph, squared, inner)?.map(|factor| mean(graph, factor, inner));
        let factors = square(graph, outer.of, inner)?;
        a.filter(|centre| {
            factors == [centre.of; 2] && centre.axes == outer.axes && b.as_ref() == Some(centre)
        })
    };
    attempt(inner, of_deviations).or_else(|| attempt(inner, of_moments))
}
