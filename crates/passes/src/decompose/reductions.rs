//! Reductions over no axis or over computed axes, and the last of equal extremes.

use graphlathe_ir::{NodeId, Op, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure, matches};

use super::sizes::scalar_size;
use crate::halves::widen_half;

/// Where the axes are an attribute, they are constant and an empty list means all of them. Only
/// ReduceSum takes them as an input from opset 13 on, so the others are built from it.
pub fn reduce(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    let constant_axes = match node.input(1) {
        Some(axes) => patch.known_ints(axes),
        None => Some(Vec::new()),
    };
    let over_nothing =
        constant_axes.as_ref().is_some_and(Vec::is_empty) && node.flag("noop_with_empty_axes");
    matches(over_nothing || constant_axes.is_none())?;
    let op = node.kind();
    let is_sum = matches!(
        op,
        Op::ReduceL1 | Op::ReduceL2 | Op::ReduceLogSum | Op::ReduceMean | Op::ReduceSumSquare
    );
    ensure(over_nothing || is_sum, "only sums can be taken over computed axes")?;

    let dtype = patch.dtype(x)?;
    let wide = widen_half(patch, x)?;
    let terms = match op {
        Op::ReduceL1 => op!(patch, Abs(wide)),
        Op::ReduceL2 | Op::ReduceSumSquare => op!(patch, Mul(wide, wide)),
        _ => wide,
    };
    let sum = if over_nothing {
        terms
    } else {
        let inputs = vec![terms.into(), node.input(1).into()];
        patch.emit(Op::ReduceSum, inputs, node.attributes().to_vec())
    };
    let y = match op {
        Op::ReduceL2 => op!(patch, Sqrt(sum)),
        Op::ReduceLogSum => op!(patch, Log(sum)),
        Op::ReduceMean if !over_nothing => {
            let elements = op!(patch, Size(x));
            let sums = op!(patch, Max(op!(patch, Size(sum)), 1));
            let count = op!(patch, Div(elements, sums));
            // ONNX Runtime gives 0 for the mean of nothing.
            let count = op!(patch, Max(count, 1));
            op!(patch, Div(sum, patch.cast(count, patch.dtype(sum)?)))
        }
        _ => sum,
    };
    let y = patch.cast(y, dtype);
    patch.finish(y)
}

/// ArgMax or ArgMin with `select_last_index`, as the first index in the reversed input.
pub fn last_index(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    matches(node.flag("select_last_index"))?;
    let axis = node.int("axis").or_no_match()?;
    let reversed = op!(patch, Slice(x, [-1], [i64::MIN], [axis], [-1]));
    let mut attributes = node.attributes().to_vec();
    attributes.retain(|attribute| attribute.name != "select_last_index");
    let from_end = patch.emit(node.kind(), vec![reversed.into()], attributes);
    let last = op!(patch, Sub(scalar_size(patch, x, axis), 1));
    let index = op!(patch, Sub(last, from_end));
    patch.finish(index)
}
