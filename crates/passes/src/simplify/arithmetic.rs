//! Elementwise nodes that do nothing, or that one cheaper node does.

use graphlathe_ir::{DType, Graph, NodeId, Op, ValueId, op};
use graphlathe_rewrite::matchers::values::{clamp, uniform};
use graphlathe_rewrite::{
    Declined, Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure, matches,
};

pub const RULES: &[Rule] = &[
    Rule { name: "identity", roots: &[Op::Identity, Op::Dropout], rewrite: identity },
    Rule { name: "cast-like", roots: &[Op::CastLike], rewrite: cast_like },
    Rule { name: "needless-cast", roots: &[Op::Cast], rewrite: needless_cast },
    Rule { name: "neutral-operand", roots: WITH_NEUTRAL, rewrite: neutral_operand },
    Rule { name: "only-operand", roots: VARIADIC, rewrite: only_operand },
    Rule { name: "square", roots: &[Op::Pow], rewrite: square },
    Rule { name: "repeated", roots: REPEATABLE, rewrite: repeated },
    Rule { name: "known-condition", roots: &[Op::Where], rewrite: known_condition },
    Rule { name: "negated-condition", roots: &[Op::Where], rewrite: negated_condition },
    Rule { name: "divide-by-root", roots: &[Op::Mul], rewrite: divide_by_root },
    Rule { name: "merge-clips", roots: CLAMPS, rewrite: merge_clips },
];

const WITH_NEUTRAL: &[Op] = &[Op::Add, Op::And, Op::Div, Op::Mul, Op::Or, Op::Pow, Op::Sub];
const VARIADIC: &[Op] = &[Op::Max, Op::Mean, Op::Min, Op::Sum];
const REPEATABLE: &[Op] =
    &[Op::Abs, Op::Ceil, Op::Floor, Op::Neg, Op::Not, Op::Relu, Op::Round, Op::Sign];
const CLAMPS: &[Op] = &[Op::Clip, Op::Max, Op::Min, Op::Relu];

/// The two operands as they stand, and then swapped, unless their order matters.
pub fn operand_orders(graph: &Graph, node: NodeId) -> impl Iterator<Item = (ValueId, ValueId)> {
    let orders = if graph[node].kind().is_commutative() { 2 } else { 1 };
    graph.commuted(node).take(orders)
}

/// An Identity, or a Dropout outside training.
fn identity(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let is_inference =
        patch[node].input(2).is_none_or(|training| patch.item(training) == Some(0.0));
    ensure(is_inference, "it may be in training mode")?;
    patch.finish(x)
}

/// A CastLike to a known type, as a Cast.
fn cast_like(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, like] = patch.operands(node)?;
    matches(patch[node].attributes().is_empty())?;
    let cast = op!(patch, Cast(x; to = patch.dtype(like)?));
    patch.finish(cast)
}

/// Whether `wide` has every value of `narrow`.
fn holds(wide: DType, narrow: DType) -> bool {
    if narrow == DType::Bool {
        return wide.is_float() || (wide.is_integer() && wide.bits() >= 8);
    }
    if let Some((low, high)) = narrow.integer_range()
        && let Some((wide_low, wide_high)) = wide.integer_range()
    {
        return wide_low <= low && high <= wide_high;
    }
    narrow.is_float() && wide.is_float() && wide.bits() > narrow.bits()
}

/// A cast to the type that the value has, or after another cast that changed no value.
fn needless_cast(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let from = patch[x].ty.dtype().or_no_match()?;
    let to = patch[node].dtype("to").or_no_match()?;
    if from == to {
        return patch.finish(x);
    }
    let [source] = patch.operands(patch.made_by(x, Op::Cast).or_no_match()?)?;
    matches(holds(from, patch.dtype(source)?) && to != DType::Str && to.bits() >= 8)?;
    let cast = patch.emit_like(node, &[(0, source)], Vec::new());
    patch.finish(cast)
}

/// `x + 0`, `x * 1` and the like.
fn neutral_operand(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = patch.result(node)?;
    let neutral = if matches!(patch[node].kind(), Op::Add | Op::Or | Op::Sub) { 0.0 } else { 1.0 };
    let (x, other) = operand_orders(patch, node)
        .find(|&(_, other)| uniform(patch, other) == Some(neutral))
        .or_no_match()?;
    let keeps_shape = patch.same_shape(x, result) || patch[other].ty.rank() == Some(0);
    ensure(keeps_shape, "the neutral operand may broadcast the result")?;
    // -0 + 0 is +0.
    let changes_sign = neutral == 0.0 && patch[x].ty.dtype().is_none_or(DType::is_float);
    let is_seen = changes_sign && patch.is_visible(result, Visible::ZERO_SIGN);
    ensure(!is_seen, "a later node sees the sign of a zero")?;
    patch.finish(x)
}

/// A variadic operator with one operand.
fn only_operand(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let &[Some(x)] = patch[node].inputs() else { return Err(Declined::NoMatch) };
    patch.finish(x)
}

/// `pow(x, 2)` as `x * x`.
fn square(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, exponent] = patch.operands(node)?;
    matches(patch.item(exponent) == Some(2.0) && patch.dtype(x)?.is_float())?;
    let raises_rank = patch[exponent].ty.rank().unwrap_or(0) > patch[x].ty.rank().unwrap_or(0);
    matches(!raises_rank)?;
    let square = op!(patch, Mul(x, x));
    patch.finish(square)
}

/// `f(f(x))`, where `f` undoes itself or changes nothing the second time.
fn repeated(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let op = patch[node].kind();
    let [once] = patch.operands(node)?;
    let [x] = patch.operands(patch.made_by(once, op).or_no_match()?)?;
    patch.finish(if matches!(op, Op::Neg | Op::Not) { x } else { once })
}

/// A Where that picks the same operand everywhere.
fn known_condition(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [condition, when, otherwise] = patch.operands(node)?;
    let chosen = match uniform(patch, condition) {
        Some(0.0) => otherwise,
        Some(_) => when,
        None if when == otherwise => when,
        None => return Err(Declined::NoMatch),
    };
    let keeps_shape = patch.same_shape(chosen, patch.result(node)?);
    ensure(keeps_shape, "another operand may broadcast the result")?;
    patch.finish(chosen)
}

/// `where(not(c), a, b)` as `where(c, b, a)`.
fn negated_condition(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [negated, when, otherwise] = patch.operands(node)?;
    let [condition] = patch.operands(patch.made_by(negated, Op::Not).or_no_match()?)?;
    let swapped = op!(patch, Where(condition, otherwise, when));
    patch.finish(swapped)
}

/// `x * (1 / sqrt(y))` as `x / sqrt(y)`. Normalisations are exported so.
fn divide_by_root(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    for (x, factor) in patch.commuted(node) {
        if let Some(inverse) = patch.producer(factor)
            && patch.only_consumer(factor).is_some()
            && let Some(root) = inverted_by(patch, inverse)
            && patch.made_by(root, Op::Sqrt).is_some()
        {
            patch.may_round_otherwise(root, patch.result(node)?, Visible::LAST_DIGIT)?;
            patch.absorb(inverse);
            let quotient = op!(patch, Div(x, root));
            return patch.finish(quotient);
        }
    }
    Err(Declined::NoMatch)
}

/// `x`, if `node` computes `1 / x` in the shape of `x`.
fn inverted_by(graph: &Graph, node: NodeId) -> Option<ValueId> {
    match (graph[node].kind(), graph[node].inputs()) {
        (Op::Reciprocal, &[Some(x)]) => Some(x),
        (Op::Div, &[Some(one), Some(x)])
            if graph.item(one) == Some(1.0) && graph.same_shape(x, graph[node].output(0)?) =>
        {
            Some(x)
        }
        _ => None,
    }
}

/// Two clamps in a row, as one Clip.
fn merge_clips(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (middle, outer_low, outer_high) = clamp(patch, node).or_no_match()?;
    let first = patch.producer(middle).or_no_match()?;
    let (x, inner_low, inner_high) = clamp(patch, first).or_no_match()?;
    let low = inner_low.clamp(outer_low, outer_high);
    let high = inner_high.clamp(outer_low, outer_high);
    // Clip's open ends are the largest finite numbers, so it would change infinities.
    ensure(low.is_finite() && high.is_finite(), "one end is open")?;
    let meets_zero = low == 0.0 || high == 0.0;
    let is_seen = meets_zero && patch.is_visible(patch.result(node)?, Visible::ZERO_SIGN);
    ensure(!is_seen, "a later node sees the sign of a zero")?;
    patch.absorb(first);
    let clip = op!(patch, Clip(x, low, high));
    patch.finish(clip)
}
