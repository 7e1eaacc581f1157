//! Transposed convolutions, for which onert has no kernel.
//!
//! Outputs that lie a stride apart are computed with the same weights, and are called a phase. Each
//! phase becomes a channel of an ordinary convolution, and the phases are then interleaved.

use graphlathe_ir::{Node, NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Matching, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use super::movement::interleave;
use super::window::Window;
use crate::passes::axes::Run;
use crate::passes::emit::{check_table_size, constant_along, reshape, slice, take, transpose};
use crate::passes::matchers::{is_f32, sizes};

pub const RULES: &[Rule] = &[Rule {
    name: "conv-transpose-as-conv",
    roots: &[Op::ConvTranspose],
    rewrite: conv_transpose,
}];

fn conv_transpose(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, weights] = patch.operands(id)?;
    let node = patch[id].clone();
    matches(is_f32(patch, x))?;
    let shape = sizes(patch, weights)?;
    let groups = node.int("group").unwrap_or(1);
    ensure(groups > 0 && shape[0] % groups == 0, "its groups do not divide its channels")?;
    ensure(sizes(patch, x)?.get(1) == Some(&shape[0]), "its weights do not fit its input")?;
    let windows = Window::all(patch, id, &shape[2..])?;
    ensure(!windows.is_empty(), "its weights have too few axes")?;
    let strides = windows.iter().map(|window| window.stride).collect_vec();
    let phases = strides.iter().copied().try_fold(1, i64::checked_mul).unwrap_or(i64::MAX);
    let channels = groups * shape[1];
    check_table_size(channels.saturating_mul(phases))?;

    // One group can have its phases outermost, as DEPTH_TO_SPACE takes them.
    let phases_first = groups == 1;
    let weights = weights_of_phases(patch, weights, &windows, groups, phases_first)?;
    let channel_of = |output: i64| if phases_first { output % channels } else { output / phases };
    let sources = (0..channels * phases).map(channel_of).collect_vec();
    let bias = node.input(2).map(|bias| take(patch, bias, 0, &sources));

    let mut before = Vec::new();
    let mut after = Vec::new();
    let mut kept = Vec::new();
    for (axis, &window) in windows.iter().enumerate() {
        let start = cropped(&node, axis, window);
        let positions = (start + window.output - 1) / window.stride + 1;
        before.push(taps_per_phase(window) - 1);
        after.push((positions - window.input).max(0));
        kept.push(Run::of(start, window.output));
    }
    let y = op!(patch, Conv(x, weights, bias; group = groups, pads = [before, after].concat()));
    let mut y = interleave(patch, y, &strides, phases_first)?;
    for (axis, run) in (2..).zip(kept) {
        y = slice(patch, y, axis, run);
    }
    patch.finish(y)
}

fn taps_per_phase(window: Window) -> i64 {
    (window.extent() - 1) / window.stride + 1
}

/// The weights of the ordinary convolution, which has an output for each channel and phase.
fn weights_of_phases(
    patch: &mut Patch<'_>,
    mut weights: ValueId,
    windows: &[Window],
    groups: i64,
    phases_first: bool,
) -> Rewrite<ValueId> {
    let shape = sizes(patch, weights)?;
    let inputs = shape[0] / groups;
    // The axes are the group, the input, the output, and then a tap and a phase for each window.
    let mut split = vec![groups, inputs, shape[1]];
    let mut merged = vec![groups * shape[1], inputs];
    let mut tap_axes = Vec::new();
    let mut phase_axes = Vec::new();
    for (axis, &window) in (2..).zip(windows) {
        weights = by_phases(patch, weights, axis, window)?;
        tap_axes.push(split.len() as i64);
        phase_axes.push(split.len() as i64 + 1);
        split.extend([taps_per_phase(window), window.stride]);
        merged[0] *= window.stride;
        merged.push(taps_per_phase(window));
    }
    let output_axes =
        if phases_first { [phase_axes, vec![0, 2]] } else { [vec![0, 2], phase_axes] };
    let order = [output_axes.concat(), vec![1], tap_axes].concat();
    let weights = reshape(patch, weights, &split);
    let weights = transpose(patch, weights, &order);
    Ok(reshape(patch, weights, &merged))
}

/// One axis of a kernel as a row for each tap, the last first, of one weight for each phase.
fn by_phases(
    patch: &mut Patch<'_>,
    weights: ValueId,
    axis: usize,
    window: Window,
) -> Rewrite<ValueId> {
    let Window { kernel, stride, dilation, .. } = window;
    let taps = taps_per_phase(window);
    check_table_size(taps * stride)?;
    // `None` where the dilated kernel has a hole, or has ended.
    let source = |offset: i64| {
        let has_weight = offset % dilation == 0 && offset / dilation < kernel;
        if has_weight { Some(offset / dilation) } else { None }
    };
    let offsets = (0..taps).rev().flat_map(|tap| tap * stride..(tap + 1) * stride);
    let sources = offsets.map(source).collect_vec();
    if sources.iter().copied().eq((0..kernel).map(Some)) {
        return Ok(weights);
    }
    let taken = take(patch, weights, axis, &sources.iter().map(|at| at.unwrap_or(0)).collect_vec());
    if !sources.contains(&None) {
        return Ok(taken);
    }
    let present = sources.iter().map(|at| f64::from(at.is_some())).collect_vec();
    Ok(op!(patch, Mul(taken, constant_along(axis, patch.rank(weights)? as usize, &present))))
}

/// How much a transposed convolution cuts from the front of one axis.
fn cropped(node: &Node, axis: usize, window: Window) -> i64 {
    let extra = node.ints("output_padding").and_then(|all| all.get(axis).copied()).unwrap_or(0);
    let uncropped =
        (window.input - 1) * window.stride + window.extent() + extra.clamp(0, i32::MAX.into());
    let excess = (uncropped - window.output).max(0);
    let mode = node.string("auto_pad");
    if mode == Some("SAME_UPPER") {
        excess / 2
    } else if mode == Some("SAME_LOWER") || node.ints("output_shape").is_some() {
        excess - excess / 2
    } else {
        window.pads[0]
    }
}
