//! Elementwise nodes that do nothing, or that one cheaper node does.

use graphlathe_ir::{DType, NodeId, Op, ValueId, op};
use graphlathe_rewrite::matchers::values::{clamp, uniform};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure, matches};

pub const RULES: &[Rule] = &[
    Rule { name: "identity", roots: &[Op::Identity, Op::Dropout], rewrite: identity },
    Rule { name: "cast-like", roots: &[Op::CastLike], rewrite: cast_like },
    Rule { name: "needless-cast", roots: &[Op::Cast], rewrite: needless_cast },
    Rule {
        name: "neutral-operand",
        roots: &[Op::Add, Op::And, Op::Div, Op::Mul, Op::Or, Op::Pow, Op::Sub],
        rewrite: neutral_operand,
    },
    Rule {
        name: "only-operand",
        roots: &[Op::Max, Op::Mean, Op::Min, Op::Sum],
        rewrite: only_operand,
    },
    Rule { name: "square", roots: &[Op::Pow], rewrite: square },
    Rule {
        name: "repeated",
        roots: &[Op::Abs, Op::Ceil, Op::Floor, Op::Neg, Op::Not, Op::Relu, Op::Round, Op::Sign],
        rewrite: repeated,
    },
    Rule { name: "known-condition", roots: &[Op::Where], rewrite: known_condition },
    Rule { name: "negated-condition", roots: &[Op::Where], rewrite: negated_condition },
    Rule { name: "divide-by-root", roots: &[Op::Mul], rewrite: divide_by_root },
    Rule {
        name: "merge-clips",
        roots: &[Op::Clip, Op::Max, Op::Min, Op::Relu],
        rewrite: merge_clips,
    },
];

fn identity(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    ensure(
        patch[node].input(2).is_none_or(|training| patch.item(training) == Some(0.0)),
        "it may be in training mode",
    )?;
    patch.finish(x)
}

fn cast_like(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, like] = patch.operands(node)?;
    matches(patch[node].attributes().is_empty())?;
    let cast = op!(patch, Cast(x; to = patch.dtype(like)?));
    patch.finish(cast)
}

/// Whether `wide` has every value of `narrow`.
fn holds(wide: DType, narrow: DType) -> bool {
    match (narrow.integer_range(), wide.integer_range()) {
        _ if narrow == DType::Bool => wide.is_float() || wide.bits() >= 8 && wide.is_integer(),
        (Some(narrow), Some(wide)) => wide.0 <= narrow.0 && narrow.1 <= wide.1,
        _ => narrow.is_float() && wide.is_float() && wide.bits() > narrow.bits(),
    }
}

/// A cast to the type that the value has, or from a type that changed nothing.
fn needless_cast(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let (from, to) = patch[x].ty.dtype().zip(patch[node].dtype("to")).or_no_match()?;
    if from == to {
        return patch.finish(x);
    }
    let [source] = patch.operands(patch.made_by(x, Op::Cast).or_no_match()?)?;
    matches(holds(from, patch.dtype(source)?) && to != DType::Str && to.bits() >= 8)?;
    let cast = patch.emit_like(node, &[(0, source)], Vec::new());
    patch.finish(cast)
}

fn neutral_operand(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (op, result) = (patch[node].kind(), patch.result(node)?);
    let neutral = if matches!(op, Op::Add | Op::Or | Op::Sub) { 0.0 } else { 1.0 };
    let orders = if matches!(op, Op::Div | Op::Pow | Op::Sub) { 1 } else { 2 };
    let (x, other) = patch
        .commuted(node)
        .take(orders)
        .find(|&(_, other)| uniform(patch, other) == Some(neutral))
        .or_no_match()?;
    ensure(
        patch.same_shape(x, result) || patch[other].ty.rank() == Some(0),
        "the neutral operand may broadcast the result",
    )?;
    // -0 + 0 is +0.
    let changes_sign = neutral == 0.0 && patch[x].ty.dtype().is_none_or(DType::is_float);
    ensure(
        !changes_sign || !patch.is_visible(result, Visible::ZERO_SIGN),
        "a later node sees the sign of a zero",
    )?;
    patch.finish(x)
}

fn only_operand(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let &[Some(x)] = patch[node].inputs() else { return matches(false) };
    patch.finish(x)
}

fn square(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, exponent] = patch.operands(node)?;
    matches(
        patch.item(exponent) == Some(2.0)
            && patch.dtype(x)?.is_float()
            && patch[exponent].ty.rank() <= patch[x].ty.rank().or(Some(0)),
    )?;
    let square = op!(patch, Mul(x, x));
    patch.finish(square)
}

fn repeated(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([once], op) = (patch.operands(node)?, patch[node].kind());
    let [x] = patch.operands(patch.made_by(once, op).or_no_match()?)?;
    patch.finish(if matches!(op, Op::Neg | Op::Not) { x } else { once })
}

fn known_condition(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [condition, when, otherwise] = patch.operands(node)?;
    let chosen = match uniform(patch, condition) {
        Some(0.0) => otherwise,
        Some(_) => when,
        None => Some(when).filter(|_| when == otherwise).or_no_match()?,
    };
    ensure(
        patch.same_shape(chosen, patch.result(node)?),
        "another operand may broadcast the result",
    )?;
    patch.finish(chosen)
}

fn negated_condition(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [negated, when, otherwise] = patch.operands(node)?;
    let [condition] = patch.operands(patch.made_by(negated, Op::Not).or_no_match()?)?;
    let swapped = op!(patch, Where(condition, otherwise, when));
    patch.finish(swapped)
}

/// `x * (1 / sqrt(y))`, as normalisations are exported.
fn divide_by_root(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let inverted = |(x, factor): (ValueId, ValueId)| {
        let inverse = patch.producer(factor).filter(|_| patch.only_consumer(factor).is_some())?;
        let root = match (patch[inverse].kind(), patch[inverse].inputs()) {
            (Op::Reciprocal, &[Some(root)]) => root,
            (Op::Div, &[Some(one), Some(root)])
                if patch.item(one) == Some(1.0) && patch.same_shape(root, factor) =>
            {
                root
            }
            _ => return None,
        };
        patch.made_by(root, Op::Sqrt).map(|_| (x, root, inverse))
    };
    let (x, root, inverse) = patch.commuted(node).find_map(inverted).or_no_match()?;
    patch.may_round_otherwise(root, patch.result(node)?, Visible::LAST_DIGIT)?;
    patch.absorb(inverse);
    let quotient = op!(patch, Div(x, root));
    patch.finish(quotient)
}

fn merge_clips(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (middle, low, high) = clamp(patch, node).or_no_match()?;
    let first = patch.producer(middle).or_no_match()?;
    let (x, inner_low, inner_high) = clamp(patch, first).or_no_match()?;
    let (low, high) = (inner_low.clamp(low, high), inner_high.clamp(low, high));
    // Clip's open ends are the largest finite numbers, so it would change infinities.
    ensure(low.is_finite() && high.is_finite(), "one end is open")?;
    let meets_zero = low == 0.0 || high == 0.0;
    ensure(
        !meets_zero || !patch.is_visible(patch.result(node)?, Visible::ZERO_SIGN),
        "a later node sees the sign of a zero",
    )?;
    patch.absorb(first);
    let clip = op!(patch, Clip(x, low, high));
    patch.finish(clip)
}
