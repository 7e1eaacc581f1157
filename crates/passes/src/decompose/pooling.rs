//! Pooling.

use graphlathe_ir::{NodeId, Op, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

use super::as_scalar;
use crate::halves::widen_half;

/// Wider windows would take too many nodes.
const MAX_WINDOW: i64 = 16;

/// One axis at a time, as the maximum over each place in the window. A place in the padding reads
/// the nearest element instead, which is in the window too.
pub fn max_pool(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([mut x], node) = (patch.operands(id)?, patch[id].clone());
    let (window, pooled) =
        (node.ints("kernel_shape").or_no_match()?, patch.shape(patch.result(id)?)?);
    let each = |name: &str, index: usize, default: i64| {
        node.ints(name).and_then(|all| all.get(index).copied()).unwrap_or(default)
    };
    ensure(
        matches!(node.string("auto_pad"), Some("NOTSET" | "VALID")),
        "its padding is automatic",
    )?;
    for (index, &width) in window.iter().enumerate() {
        let (axis, stride) = (index as i64 + 2, each("strides", index, 1));
        let (before, after) = (each("pads", index, 0), each("pads", index + window.len(), 0));
        ensure(
            each("dilations", index, 1) == 1 && before.max(after) < width,
            "its window has holes",
        )?;
        ensure(width <= MAX_WINDOW, "its window is too wide")?;
        let size = patch.size(x, axis);
        let size = as_scalar(patch, size);
        let starts = match pooled.get(index + 2).and_then(|count| count.fixed()) {
            Some(count) => op!(patch, Range(-before, count * stride - before, stride)),
            None => {
                ensure(!node.flag("ceil_mode"), "it rounds a dynamic size up")?;
                // ONNX Runtime gives one window even where none fits.
                let end = op!(patch, Max(op!(patch, Add(size, after - width + 1)), 1 - before));
                op!(patch, Range(-before, end, stride))
            }
        };
        let last = op!(patch, Sub(size, 1));
        let taps = (0..width).map(|offset| {
            let places = op!(patch, Min(op!(patch, Max(op!(patch, Add(starts, offset)), 0)), last));
            op!(patch, Gather(x, places; axis = axis)).into()
        });
        let taps = taps.collect();
        x = patch.emit(Op::Max, taps, Vec::new());
    }
    patch.finish(x)
}

pub fn global_lp_pool(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], order) = (patch.operands(node)?, patch[node].int("p").or_no_match()? as f64);
    let axes: Vec<i64> = (2..patch.rank(x)?).collect();
    ensure(!axes.is_empty(), "it has no spatial axes")?;
    let powers = op!(patch, Pow(op!(patch, Abs(widen_half(patch, x)?)), order));
    let y = op!(patch, Pow(op!(patch, ReduceSum(powers, axes)), order.recip()));
    let y = patch.cast(y, patch.dtype(x)?);
    patch.finish(y)
}
