//! Operators on element types that the target's version does not take.

use graphlathe_ir::{DType, NodeId, Op, Operand, Type, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure, matches};
use itertools::Itertools;

/// If the target does not take the node's element type: one that it takes, and in which the node
/// computes the same.
pub fn wider_type(patch: &Patch<'_>, id: NodeId) -> Option<DType> {
    let node = &patch[id];
    let op = node.kind();
    if matches!(op, Op::Cast | Op::CastLike) || node.blocks().next().is_some() {
        return None;
    }
    let own = patch[node.input(op.data_input())?].ty.dtype()?;
    let formal = patch.legality.schema(op)?.input(op.data_input())?;
    let is_taken = |dtype: DType| {
        formal.types.allows(&Type::of(Some(dtype), None)) && !patch.legality.lacks(op, dtype)
    };
    if is_taken(own) {
        return None;
    }
    wider_candidates(op, own).iter().copied().find(|&wide| is_taken(wide))
}

/// The types in which `op` can compute on operands of `dtype`, best first.
fn wider_candidates(op: Op, dtype: DType) -> &'static [DType] {
    use DType::*;
    // These give one of their operands, an index or a truth value, so they never round.
    let only_compares = op.selects()
        || matches!(op, Op::ArgMax | Op::ArgMin | Op::Clip | Op::Equal | Op::Greater | Op::Less);
    // Where these overflow in the narrow type, the cast back wraps around to the same result.
    let wraps = matches!(op, Op::Add | Op::CumSum | Op::Div | Op::Mul | Op::Sub);
    match dtype {
        F16 | BF16 => &[F32],
        F8E4M3FN | F8E4M3FNUZ | F8E5M2 | F8E5M2FNUZ if op.moves_data() => &[F32],
        Bool | I8 | U8 | I16 | U16 if only_compares => &[I32, F32],
        I8 | U8 | I16 | U16 if wraps => &[I32],
        _ => &[],
    }
}

/// The same operator between casts to `wide` and back.
pub fn in_wider_type(patch: &mut Patch<'_>, id: NodeId, wide: DType) -> Rewrite {
    let node = patch[id].clone();
    let schema = node.op.schema().or_no_match()?;
    let type_variable = |index: usize| schema.input(index).map(|formal| formal.variable);
    let data_variable = type_variable(schema.op.data_input());
    let mut inputs = Vec::new();
    for (index, &input) in node.inputs().iter().enumerate() {
        inputs.push(match input {
            Some(data) if type_variable(index) == data_variable => patch.cast(data, wide).into(),
            other => Operand::from(other),
        });
    }
    let attributes = node.attributes().to_vec();
    let results = patch.emit_results(node.op.clone(), inputs, attributes, node.outputs().len());
    for (&old, new) in node.outputs().iter().zip(results) {
        let Some(old) = old else { continue };
        let narrow = narrowed(patch, schema.op, new, patch.dtype(old)?)?;
        patch.replace(old, narrow)?;
    }
    Ok(())
}

/// A `result` of `op` that was computed in a wider type, as `dtype`.
fn narrowed(patch: &mut Patch<'_>, op: Op, result: ValueId, dtype: DType) -> Rewrite<ValueId> {
    // The maximum and the minimum of no elements are the ends of the wide type's range.
    let in_range = match (op, dtype.integer_range()) {
        _ if dtype == DType::Bool && patch.dtype(result)? != dtype => {
            op!(patch, Greater(result, 0.0))
        }
        (Op::ReduceMax, Some((lowest, _))) => op!(patch, Max(result, lowest as f64)),
        (Op::ReduceMin, Some((_, highest))) => op!(patch, Min(result, highest as f64)),
        _ => result,
    };
    Ok(patch.cast(in_range, dtype))
}

/// A float to a power of another type.
pub fn mixed_power(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [base, exponent] = patch.operands(node)?;
    let dtype = patch.dtype(base)?;
    ensure(dtype.is_float() && patch.dtype(exponent)? != dtype, "its base is not a float")?;
    let has_f64 = dtype == DType::F64 || patch.dtype(exponent)? == DType::F64;
    let wide = if has_f64 { DType::F64 } else { DType::F32 };
    let power = op!(patch, Pow(patch.cast(base, wide), patch.cast(exponent, wide)));
    let power = patch.cast(power, dtype);
    patch.finish(power)
}

/// QLinearMatMul with scales in a half type.
pub fn wide_scales(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let mut operands = patch[node].operands().collect_vec();
    let mut has_half = false;
    for operand in &mut operands {
        if patch[*operand].ty.dtype().is_some_and(DType::is_half) {
            *operand = patch.cast(*operand, DType::F32);
            has_half = true;
        }
    }
    ensure(has_half, "its element types are not supported")?;
    let inputs = operands.into_iter().map(Operand::from).collect();
    let y = patch.emit(Op::QLinearMatMul, inputs, Vec::new());
    patch.finish(y)
}

/// GatherND and ScatterND took only i64 indices before version 29.
pub fn wide_indices(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [_, indices] = patch.operands(node)?;
    let formal = patch.legality.schema(patch[node].kind()).and_then(|schema| schema.input(1));
    matches(formal.is_some_and(|formal| !formal.types.allows(&patch[indices].ty)))?;
    let wide = patch.cast(indices, DType::I64);
    let y = patch.emit_like(node, &[(1, wide)], Vec::new());
    patch.finish(y)
}
