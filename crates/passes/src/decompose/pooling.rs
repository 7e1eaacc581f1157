//! Pooling.

use graphlathe_ir::{Dim, Node, NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

use super::sizes::scalar_size;
use crate::halves::widen_half;

/// Wider windows would take too many nodes.
const MAX_WINDOW: i64 = 16;

/// The window of a pool along one axis.
struct Window {
    axis: i64,
    width: i64,
    stride: i64,
    dilation: i64,
    pad_before: i64,
    pad_after: i64,
}

impl Window {
    /// Along the spatial axis `index` of a node with the given `kernel`.
    fn of(node: &Node, kernel: &[i64], index: usize) -> Window {
        let element = |name: &str, index: usize| node.ints(name)?.get(index).copied();
        Window {
            axis: index as i64 + 2,
            width: kernel[index],
            stride: element("strides", index).unwrap_or(1),
            dilation: element("dilations", index).unwrap_or(1),
            pad_before: element("pads", index).unwrap_or(0),
            pad_after: element("pads", index + kernel.len()).unwrap_or(0),
        }
    }
}

/// One axis at a time, as the maximum over each position in the window.
pub fn max_pool(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [mut x] = patch.operands(id)?;
    let node = patch[id].clone();
    let kernel = node.ints("kernel_shape").or_no_match()?;
    let result_shape = patch.shape(patch.result(id)?)?;
    let has_explicit_pads = matches!(node.string("auto_pad"), Some("NOTSET" | "VALID"));
    ensure(has_explicit_pads, "its padding is automatic")?;
    for index in 0..kernel.len() {
        let window = Window::of(&node, kernel, index);
        let reaches_data = window.pad_before.max(window.pad_after) < window.width;
        ensure(window.dilation == 1 && reaches_data, "its window has holes")?;
        ensure(window.width <= MAX_WINDOW, "its window is too wide")?;
        let count = result_shape.get(index + 2).and_then(Dim::fixed);
        ensure(count.is_some() || !node.flag("ceil_mode"), "it rounds a dynamic size up")?;
        x = max_along(patch, x, &window, count);
    }
    patch.finish(x)
}

/// `count` is the number of windows, if that is fixed. A position in the padding reads the nearest
/// element instead, which is in the window too.
fn max_along(patch: &mut Patch<'_>, x: ValueId, window: &Window, count: Option<i64>) -> ValueId {
    let &Window { axis, width, stride, pad_before, pad_after, .. } = window;
    let size = scalar_size(patch, x, axis);
    let starts = match count {
        Some(count) => op!(patch, Range(-pad_before, count * stride - pad_before, stride)),
        None => {
            let end = op!(patch, Add(size, pad_after - width + 1));
            // ONNX Runtime gives one window even where none fits.
            let end = op!(patch, Max(end, 1 - pad_before));
            op!(patch, Range(-pad_before, end, stride))
        }
    };
    let last = op!(patch, Sub(size, 1));
    let mut candidates = Vec::new();
    for offset in 0..width {
        let positions = op!(patch, Add(starts, offset));
        let clamped = op!(patch, Min(op!(patch, Max(positions, 0)), last));
        candidates.push(op!(patch, Gather(x, clamped; axis = axis)).into());
    }
    patch.emit(Op::Max, candidates, Vec::new())
}

pub fn global_lp_pool(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let order = patch[node].int("p").or_no_match()? as f64;
    let axes: Vec<i64> = (2..patch.rank(x)?).collect();
    ensure(!axes.is_empty(), "it has no spatial axes")?;
    let powers = op!(patch, Pow(op!(patch, Abs(widen_half(patch, x)?)), order));
    let y = op!(patch, Pow(op!(patch, ReduceSum(powers, axes)), order.recip()));
    let y = patch.cast(y, patch.dtype(x)?);
    patch.finish(y)
}
