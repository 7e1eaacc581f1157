//! Reductions over no axis or over computed axes, and the last of equal extremes.

use graphlathe_ir::{NodeId, Op, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure, matches};

use super::as_scalar;
use crate::halves::widen_half;

pub fn reduce(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let axes = node.input(1).map_or(Some(Vec::new()), |axes| patch.known_ints(axes));
    let over_nothing =
        axes.as_ref().is_some_and(Vec::is_empty) && node.flag("noop_with_empty_axes");
    matches(over_nothing || axes.is_none())?;
    let op = node.kind();
    let sums = matches!(
        op,
        Op::ReduceL1 | Op::ReduceL2 | Op::ReduceLogSum | Op::ReduceMean | Op::ReduceSumSquare
    );
    ensure(over_nothing || sums, "only sums can be taken over computed axes")?;
    let dtype = patch.dtype(x)?;
    let wide = widen_half(patch, x)?;
    let terms = match op {
        Op::ReduceL1 => op!(patch, Abs(wide)),
        Op::ReduceL2 | Op::ReduceSumSquare => op!(patch, Mul(wide, wide)),
        _ => wide,
    };
    let sum = match over_nothing {
        true => terms,
        false => patch.emit(
            Op::ReduceSum,
            vec![terms.into(), node.input(1).into()],
            node.attributes().to_vec(),
        ),
    };
    let y = match op {
        Op::ReduceL2 => op!(patch, Sqrt(sum)),
        Op::ReduceLogSum => op!(patch, Log(sum)),
        Op::ReduceMean if !over_nothing => {
            let count =
                op!(patch, Div(op!(patch, Size(x)), op!(patch, Max(op!(patch, Size(sum)), 1))));
            // ONNX Runtime gives 0 for the mean of nothing.
            let count = op!(patch, Max(count, 1));
            op!(patch, Div(sum, patch.cast(count, patch.dtype(sum)?)))
        }
        _ => sum,
    };
    let y = patch.cast(y, dtype);
    patch.finish(y)
}

pub fn last_index(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    matches(node.flag("select_last_index"))?;
    let axis = node.int("axis").or_no_match()?;
    let reversed = op!(patch, Slice(x, [-1], [i64::MIN], [axis], [-1]));
    let attributes = node
        .attributes()
        .iter()
        .filter(|attribute| attribute.name != "select_last_index")
        .cloned()
        .collect();
    let from_end = patch.emit(node.kind(), vec![reversed.into()], attributes);
    let count = patch.size(x, axis);
    let index = op!(patch, Sub(op!(patch, Sub(as_scalar(patch, count), 1)), from_end));
    patch.finish(index)
}
