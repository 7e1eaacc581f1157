//! Scatters that take the mean, and indices that an older version does not take.

use graphlathe_ir::{DType, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure, matches};

use crate::halves::widen_half;

pub fn scatter(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    if patch[node].string("reduction") == Some("mean") {
        return mean(patch, node);
    }
    wide_indices(patch, node)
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

/// Each term is divided before it is added, since a sum can overflow where the mean does not.
fn mean(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([data, indices, updates], node) = (patch.operands(id)?, patch[id].clone());
    let dtype = patch.dtype(data)?;
    ensure(dtype.is_float() || dtype.is_integer(), "it takes the mean of what is no number")?;
    let add = |patch: &mut Patch<'_>, data: ValueId, updates: ValueId| {
        patch.emit_like(id, &[(0, data), (2, updates)], attrs![reduction = "add"])
    };
    let has_sums =
        patch.legality.schema(node.kind()).is_some_and(|s| s.attribute("reduction").is_some());
    ensure(has_sums, "the opset has no scatter that adds")?;

    let mut widen = |x: ValueId| match dtype {
        DType::U64 => Ok(x),
        _ if dtype.is_integer() => Ok(patch.cast(x, DType::I64)),
        _ => widen_half(patch, x),
    };
    let (data, updates) = (widen(data)?, widen(updates)?);
    let wide = patch.dtype(data)?;
    let [own, received] = [data, updates]
        .map(|x| op!(patch, Expand(patch.number(Some(DType::I64), 1.0), op!(patch, Shape(x)))));
    let counts = add(patch, own, received);
    let counts = patch.cast(counts, wide);
    // For each update, the count of the element that it goes to.
    let shares = match node.kind() {
        Op::ScatterND => op!(patch, GatherND(counts, indices)),
        _ => op!(patch, GatherElements(counts, indices; axis = node.int("axis").or_no_match()?)),
    };
    let [data_part, update_parts] =
        [op!(patch, Div(data, counts)), op!(patch, Div(updates, shares))];
    let mut y = add(patch, data_part, update_parts);
    if dtype.is_integer() {
        // What the divisions left over is summed too, and that quotient rounds down.
        let data_rest = op!(patch, Sub(data, op!(patch, Mul(data_part, counts))));
        let update_rests = op!(patch, Sub(updates, op!(patch, Mul(update_parts, shares))));
        let rests = add(patch, data_rest, update_rests);
        let whole = op!(patch, Sub(rests, op!(patch, Mod(rests, counts))));
        y = op!(patch, Add(y, op!(patch, Div(whole, counts))));
    }
    let y = patch.cast(y, dtype);
    patch.finish(y)
}
