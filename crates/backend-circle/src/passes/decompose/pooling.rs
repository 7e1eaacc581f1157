//! Pooling: by a kernel where there is one, and else one axis at a time.

use graphlathe_ir::{NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use super::resampling::{Term, weighted_sums};
use super::window::{Image, Window, channels_last};
use crate::opcode::SAME;
use crate::passes::emit::{check_table_size, constant_along, on_last_axis, reshape, take};
use crate::passes::matchers::is_f32;

pub const RULES: &[Rule] = &[
    Rule { name: "pool-to-nhwc", roots: &[Op::AveragePool, Op::MaxPool], rewrite: pool },
    Rule {
        name: "global-pool",
        roots: &[Op::GlobalAveragePool, Op::GlobalMaxPool],
        rewrite: global,
    },
];

/// A wider window without a kernel would take too many nodes.
const MAX_TAPS: i64 = 64;

fn global(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let axes = (2..patch.rank(x)?).collect_vec();
    let y = match patch[node].kind() {
        Op::GlobalMaxPool => op!(patch, ReduceMax(x, axes; noop_with_empty_axes = 1)),
        _ => op!(patch, ReduceMean(x, axes; noop_with_empty_axes = 1)),
    };
    patch.finish(y)
}

fn pool(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    matches(patch.dtype(x)?.bits() <= 32)?;
    ensure(!patch.uses_result(id, 1), "no kernel gives the indices of the maxima")?;
    let windows = Window::all(patch, id, node.ints("kernel_shape").or_no_match()?)?;
    for window in &windows {
        check_table_size(window.output * window.kernel)?;
    }
    let is_average = node.kind() == Op::AveragePool;
    let counts_padding = node.flag("count_include_pad");

    let has_kernel = windows.len() <= 2 && windows.iter().all(|window| window.dilation == 1);
    if has_kernel && is_f32(patch, x) {
        let to = channels_last(patch, id)?;
        let y = on_last_axis(patch, x, 1, |patch, x| {
            let y = if is_average {
                average(patch, x, &windows, counts_padding)?
            } else {
                maximum(patch, x, &windows)?
            };
            Ok(reshape(patch, y, &to))
        })?;
        return patch.finish(y);
    }

    ensure(windows.iter().all(|window| window.kernel <= MAX_TAPS), "its window is too wide")?;
    let mut y = x;
    for (axis, window) in (2..).zip(windows) {
        y = if is_average {
            average_along(patch, y, axis, window, counts_padding)?
        } else {
            maximum_along(patch, y, axis, window)?
        };
    }
    patch.finish(y)
}

fn maximum(patch: &mut Patch<'_>, x: ValueId, windows: &[Window]) -> Rewrite<ValueId> {
    let image = Image::new(patch, x, windows, true, f32::MIN.into())?;
    Ok(circle!(patch, MAX_POOL_2D(image.value;
        padding = image.padding, strides = image.each(|w| w.stride), kernel = image.each(|w| w.kernel))))
}

/// What the sum at one position is divided by.
fn divisor(window: Window, position: i64, counts_padding: bool) -> f64 {
    let [before, after] = if counts_padding { window.pads } else { [0, 0] };
    window.taps(position).filter(|at| (-before..window.input + after).contains(at)).count() as f64
}

fn average(
    patch: &mut Patch<'_>,
    x: ValueId,
    windows: &[Window],
    counts_padding: bool,
) -> Rewrite<ValueId> {
    // The kernel does not count the padding that it does itself.
    let image = Image::new(patch, x, windows, !counts_padding, 0.0)?;
    let mut y = circle!(patch, AVERAGE_POOL_2D(image.value;
        padding = image.padding, strides = image.each(|w| w.stride), kernel = image.each(|w| w.kernel)));
    if image.padding == SAME {
        return Ok(y);
    }
    // It has divided by the whole window, so positions that count fewer elements are scaled up.
    for (axis, &window) in (3 - windows.len()..).zip(windows) {
        let factor = |at| window.kernel as f64 / divisor(window, at, counts_padding).max(1.0);
        let factors = (0..window.output).map(factor).collect_vec();
        if factors.iter().any(|&factor| factor != 1.0) {
            y = op!(patch, Mul(y, constant_along(axis, 4, &factors)));
        }
    }
    Ok(y)
}

fn average_along(
    patch: &mut Patch<'_>,
    x: ValueId,
    axis: usize,
    window: Window,
    counts_padding: bool,
) -> Rewrite<ValueId> {
    let terms = |position: i64| {
        let share = divisor(window, position, counts_padding).recip();
        window.taps_in_input(position).map(|at| Term { position: at, weight: share }).collect()
    };
    weighted_sums(patch, x, axis, &(0..window.output).map(terms).collect_vec())
}

/// An element in the padding is replaced by one that is in the window and in the input.
fn maximum_along(
    patch: &mut Patch<'_>,
    x: ValueId,
    axis: usize,
    window: Window,
) -> Rewrite<ValueId> {
    let mut places = Vec::new();
    for position in 0..window.output {
        let own = window.taps_in_input(position).cycle().take(window.kernel as usize).collect_vec();
        ensure(!own.is_empty(), "a window lies wholly in the padding")?;
        places.push(own);
    }
    let tap = |tap: usize| take(patch, x, axis, &places.iter().map(|all| all[tap]).collect_vec());
    let taps = (0..window.kernel as usize).map(tap).collect_vec();
    taps.into_iter().reduce(|a, b| op!(patch, Max(a, b))).or_no_match()
}
