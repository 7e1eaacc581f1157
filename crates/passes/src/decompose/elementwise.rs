//! Elementwise operators, and operators on element types that the target's version does not take.

use graphlathe_ir::{DType, NodeId, Op, Operand, Tensor, Type, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

/// A type that holds all of the node's values exactly, if the target takes it but not the node's own.
pub fn wider_type(patch: &Patch<'_>, node: NodeId) -> Option<DType> {
    use DType::*;
    let op = patch[node].kind();
    let own = patch[patch[node].input(op.data_input())?].ty.dtype()?;
    let formal = patch.legality.schema(op)?.input(op.data_input())?;
    let takes = |dtype: DType| {
        formal.types.allows(&Type::of(Some(dtype), None)) && !patch.legality.lacks(op, dtype)
    };
    // These give one of their operands or a truth value; those below wrap as the cast back does.
    let selects = op.selects()
        || matches!(op, Op::ArgMax | Op::ArgMin | Op::Clip | Op::Equal | Op::Greater | Op::Less);
    let wraps = matches!(op, Op::Add | Op::CumSum | Op::Div | Op::Mul | Op::Sub);
    let candidates: &[DType] = match own {
        _ if takes(own)
            || patch[node].blocks().next().is_some()
            || matches!(op, Op::Cast | Op::CastLike) =>
        {
            &[]
        }
        F16 | BF16 => &[F32],
        F8E4M3FN | F8E4M3FNUZ | F8E5M2 | F8E5M2FNUZ if op.moves_data() => &[F32],
        Bool | I8 | U8 | I16 | U16 if selects => &[I32, F32],
        I8 | U8 | I16 | U16 if wraps => &[I32],
        _ => &[],
    };
    candidates.iter().copied().find(|&wide| takes(wide))
}

pub fn in_wider_type(patch: &mut Patch<'_>, id: NodeId, wide: DType) -> Rewrite {
    let node = patch[id].clone();
    let schema = node.op.schema().or_no_match()?;
    let variable = |index: usize| schema.input(index).map(|formal| formal.variable);
    let widen = |(index, input): (usize, &Option<ValueId>)| {
        let is_data = variable(index) == variable(schema.op.data_input());
        Operand::from(input.map(|value| if is_data { patch.cast(value, wide) } else { value }))
    };
    let inputs = node.inputs().iter().enumerate().map(widen).collect();
    let results = patch.emit_results(
        node.op.clone(),
        inputs,
        node.attributes().to_vec(),
        node.outputs().len(),
    );
    for (old, new) in
        node.outputs().iter().zip(results).filter_map(|(old, new)| Some(((*old)?, new)))
    {
        let own = patch.dtype(old)?;
        // The extremes of an empty set are the ends of the wide type.
        let narrow = match (schema.op, own.integer_range()) {
            _ if own == DType::Bool && patch.dtype(new)? != own => op!(patch, Greater(new, 0.0)),
            (Op::ReduceMax, Some((lowest, _))) => op!(patch, Max(new, lowest as f64)),
            (Op::ReduceMin, Some((_, highest))) => op!(patch, Min(new, highest as f64)),
            _ => new,
        };
        let narrow = patch.cast(narrow, own);
        patch.replace(old, narrow)?;
    }
    Ok(())
}

pub fn cast_like(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, like] = patch.operands(node)?;
    let attributes =
        [patch[node].attributes().to_vec(), graphlathe_ir::attrs![to = patch.dtype(like)?]]
            .concat();
    let cast = patch.emit(Op::Cast, vec![x.into()], attributes);
    patch.finish(cast)
}

/// Not as the negation of the opposite test, which is true for NaN.
pub fn or_equal(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    let strict = patch.emit(
        if patch[node].kind() == Op::GreaterOrEqual { Op::Greater } else { Op::Less },
        vec![a.into(), b.into()],
        Vec::new(),
    );
    let either = op!(patch, Or(strict, op!(patch, Equal(a, b))));
    patch.finish(either)
}

/// Clip, Max, Min and Relu on integers.
pub fn by_selection(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([mut x], node) = (patch.operands(id)?, patch[id].clone());
    let dtype = patch.dtype(x)?;
    ensure(dtype.is_integer(), "a selection would treat NaN differently")?;
    let limits: Vec<(Op, Option<ValueId>)> = match node.kind() {
        Op::Relu => vec![(Op::Less, Some(patch.number(Some(dtype), 0.0)))],
        Op::Clip => vec![(Op::Less, node.input(1)), (Op::Greater, node.input(2))],
        op => node.inputs()[1..]
            .iter()
            .map(|&other| (if op == Op::Max { Op::Less } else { Op::Greater }, other))
            .collect(),
    };
    for (test, limit) in limits.into_iter().filter_map(|(test, limit)| Some((test, limit?))) {
        x = op!(patch, Where(patch.emit(test, vec![x.into(), limit.into()], Vec::new()), limit, x));
    }
    patch.finish(x)
}

/// A remainder with the sign of the divisor, from one with the sign of the dividend.
pub fn floored_modulo(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    ensure(!patch[node].flag("fmod"), "its element type is not supported")?;
    let rest = op!(patch, Mod(a, b; fmod = 1));
    let opposed =
        op!(patch, Less(op!(patch, Mul(op!(patch, Sign(rest)), op!(patch, Sign(b)))), 0.0));
    let floored = op!(patch, Where(opposed, op!(patch, Add(rest, b)), rest));
    patch.finish(floored)
}

/// A float to a power of another type.
pub fn mixed_power(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [base, exponent] = patch.operands(node)?;
    let dtype = patch.dtype(base)?;
    ensure(dtype.is_float() && patch.dtype(exponent)? != dtype, "its base is not a float")?;
    let wide = if patch.dtype(exponent)? == DType::F64 || dtype == DType::F64 {
        DType::F64
    } else {
        DType::F32
    };
    let power = op!(patch, Pow(patch.cast(base, wide), patch.cast(exponent, wide)));
    let power = patch.cast(power, dtype);
    patch.finish(power)
}

/// The optional operators on something that is not an optional.
pub fn plain_optional(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let input = patch[node].input(0);
    ensure(
        input.is_none_or(|x| matches!(patch[x].ty, Type::Tensor(_) | Type::Sequence(_))),
        "its input may be an optional",
    )?;
    let result = match input {
        Some(x) if patch[node].kind() == Op::OptionalGetElement => x,
        _ => patch.add_constant(
            Tensor::from_i64s(DType::Bool, &[], [input.is_some().into()]).or_no_match()?,
        ),
    };
    patch.finish(result)
}

/// All ones minus `x`.
pub fn bitwise_not(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let ones = Tensor::from_i64s(patch.dtype(x)?, &[], [-1]).or_no_match()?;
    let y = op!(patch, Sub(ones, x));
    patch.finish(y)
}

/// QLinearMatMul with scales in a half type.
pub fn wide_scales(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let operands: Vec<ValueId> = patch[id].operands().collect();
    let is_half =
        |patch: &Patch<'_>, value: ValueId| patch[value].ty.dtype().is_some_and(DType::is_half);
    ensure(
        operands.iter().any(|&value| is_half(patch, value)),
        "its element types are not supported",
    )?;
    let inputs = operands
        .into_iter()
        .map(|value| {
            if is_half(patch, value) { patch.cast(value, DType::F32) } else { value }.into()
        })
        .collect();
    let y = patch.emit(Op::QLinearMatMul, inputs, Vec::new());
    patch.finish(y)
}

/// Outside training nothing is dropped, and the mask is all true.
pub fn inactive_dropout(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    ensure(
        patch[node].input(2).is_none_or(|training| patch.item(training) == Some(0.0)),
        "it may be in training mode",
    )?;
    let mask = op!(patch, Expand(patch.number(Some(DType::Bool), 1.0), op!(patch, Shape(x))));
    patch.finish_all(&[Some(x), Some(mask)])
}
