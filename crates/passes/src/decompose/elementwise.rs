//! Elementwise operators, and those that hand on their input.

use graphlathe_ir::{DType, NodeId, Op, Tensor, Type, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

pub fn identity(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    patch.finish(x)
}

pub fn cast_like(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, like] = patch.operands(node)?;
    let mut attributes = patch[node].attributes().to_vec();
    attributes.extend(attrs![to = patch.dtype(like)?]);
    let cast = patch.emit(Op::Cast, vec![x.into()], attributes);
    patch.finish(cast)
}

/// GreaterOrEqual and LessOrEqual. Negating the opposite test would be shorter, but true for NaN.
pub fn or_equal(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    let strict = match patch[node].kind() {
        Op::GreaterOrEqual => op!(patch, Greater(a, b)),
        _ => op!(patch, Less(a, b)),
    };
    let either = op!(patch, Or(strict, op!(patch, Equal(a, b))));
    patch.finish(either)
}

/// Clip, Max, Min and Relu on integers, by comparisons and Where.
pub fn by_selection(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [mut x] = patch.operands(id)?;
    let node = patch[id].clone();
    let dtype = patch.dtype(x)?;
    ensure(dtype.is_integer(), "a selection would treat NaN differently")?;
    match node.kind() {
        Op::Relu => {
            let zero = patch.number(Some(dtype), 0.0);
            x = at_least(patch, x, zero);
        }
        Op::Clip => {
            if let Some(lowest) = node.input(1) {
                x = at_least(patch, x, lowest);
            }
            if let Some(highest) = node.input(2) {
                x = at_most(patch, x, highest);
            }
        }
        op => {
            let select = if op == Op::Max { at_least } else { at_most };
            for other in node.operands().skip(1) {
                x = select(patch, x, other);
            }
        }
    }
    patch.finish(x)
}

fn at_least(patch: &mut Patch<'_>, x: ValueId, limit: ValueId) -> ValueId {
    op!(patch, Where(op!(patch, Less(x, limit)), limit, x))
}

fn at_most(patch: &mut Patch<'_>, x: ValueId, limit: ValueId) -> ValueId {
    op!(patch, Where(op!(patch, Greater(x, limit)), limit, x))
}

/// A remainder with the sign of the divisor, from one with the sign of the dividend.
pub fn floored_modulo(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    ensure(!patch[node].flag("fmod"), "its element type is not supported")?;
    let rest = op!(patch, Mod(a, b; fmod = 1));
    let signs = op!(patch, Mul(op!(patch, Sign(rest)), op!(patch, Sign(b))));
    let signs_differ = op!(patch, Less(signs, 0.0));
    let floored = op!(patch, Where(signs_differ, op!(patch, Add(rest, b)), rest));
    patch.finish(floored)
}

/// OptionalGetElement and OptionalHasElement on something that is not an optional.
pub fn plain_optional(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let input = patch[node].input(0);
    let is_plain = input.is_none_or(|x| matches!(patch[x].ty, Type::Tensor(_) | Type::Sequence(_)));
    ensure(is_plain, "its input may be an optional")?;
    if let Some(x) = input
        && patch[node].kind() == Op::OptionalGetElement
    {
        return patch.finish(x);
    }
    let has_element = Tensor::from_i64s(DType::Bool, &[], [i64::from(input.is_some())]);
    let has_element = patch.add_constant(has_element.or_no_match()?);
    patch.finish(has_element)
}

/// All ones minus `x`.
pub fn bitwise_not(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let ones = Tensor::from_i64s(patch.dtype(x)?, &[], [-1]).or_no_match()?;
    let y = op!(patch, Sub(ones, x));
    patch.finish(y)
}

/// Outside training nothing is dropped, and the mask is all true.
pub fn inactive_dropout(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let is_inactive = patch[node].input(2).is_none_or(|training| patch.item(training) == Some(0.0));
    ensure(is_inactive, "it may be in training mode")?;
    let mask = op!(patch, Expand(patch.number(Some(DType::Bool), 1.0), op!(patch, Shape(x))));
    patch.finish_all(&[Some(x), Some(mask)])
}
