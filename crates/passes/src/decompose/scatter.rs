//! Scatters that take the mean.

use graphlathe_ir::{DType, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

use super::element_types::wide_indices;
use crate::halves::widen_half;

/// ScatterElements and ScatterND, with a reduction or a type of indices that the target lacks.
pub fn scatter(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    if patch[node].string("reduction") == Some("mean") {
        return mean(patch, node);
    }
    wide_indices(patch, node)
}

/// Each term is divided before it is added, since a sum can overflow where the mean does not.
fn mean(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [data, indices, updates] = patch.operands(id)?;
    let node = patch[id].clone();
    let dtype = patch.dtype(data)?;
    ensure(dtype.is_float() || dtype.is_integer(), "it takes the mean of what is no number")?;
    let schema = patch.legality.schema(node.kind());
    let can_add = schema.is_some_and(|schema| schema.attribute("reduction").is_some());
    ensure(can_add, "the opset has no scatter that adds")?;

    let scatter_add = |patch: &mut Patch<'_>, data: ValueId, updates: ValueId| {
        patch.emit_like(id, &[(0, data), (2, updates)], attrs![reduction = "add"])
    };
    let data = widened(patch, data, dtype)?;
    let updates = widened(patch, updates, dtype)?;
    let wide = patch.dtype(data)?;
    // Each element counts itself, and each update that goes to it.
    let [own, received] = [data, updates].map(|x| {
        let one = patch.number(Some(DType::I64), 1.0);
        op!(patch, Expand(one, op!(patch, Shape(x))))
    });
    let counts = scatter_add(patch, own, received);
    let counts = patch.cast(counts, wide);
    // For each update, the count of the element that it goes to.
    let update_counts = match node.kind() {
        Op::ScatterND => op!(patch, GatherND(counts, indices)),
        _ => op!(patch, GatherElements(counts, indices; axis = node.int("axis").or_no_match()?)),
    };
    let data_part = op!(patch, Div(data, counts));
    let update_parts = op!(patch, Div(updates, update_counts));
    let mut y = scatter_add(patch, data_part, update_parts);
    if dtype.is_integer() {
        // What the divisions left over is summed too, and that quotient rounds down.
        let data_rest = op!(patch, Sub(data, op!(patch, Mul(data_part, counts))));
        let update_rests = op!(patch, Sub(updates, op!(patch, Mul(update_parts, update_counts))));
        let rests = scatter_add(patch, data_rest, update_rests);
        let whole = op!(patch, Sub(rests, op!(patch, Mod(rests, counts))));
        y = op!(patch, Add(y, op!(patch, Div(whole, counts))));
    }
    let y = patch.cast(y, dtype);
    patch.finish(y)
}

/// `x` in the type in which a mean of `dtype` is computed.
fn widened(patch: &mut Patch<'_>, x: ValueId, dtype: DType) -> Rewrite<ValueId> {
    match dtype {
        DType::U64 => Ok(x),
        _ if dtype.is_integer() => Ok(patch.cast(x, DType::I64)),
        _ => widen_half(patch, x),
    }
}
