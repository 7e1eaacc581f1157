//! Every convolution as two-dimensional ones with their channels last.

use graphlathe_ir::{Node, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use super::movement::interleave;
use super::window::{Image, Window, channels_last};
use crate::passes::emit::{
    Run, affordable, along, concat, is_f32, on_last_axis, pad, pads_on, reshape, sizes, slice, sum,
    take, transpose,
};

pub const RULES: &[Rule] = &[
    Rule { name: "conv-to-nhwc", roots: &[Op::Conv], rewrite: conv },
    Rule { name: "conv-transpose-as-conv", roots: &[Op::ConvTranspose], rewrite: conv_transpose },
];

/// Weights in the standard layout, with their bias.
#[derive(Clone, Copy)]
struct Filters {
    weights: ValueId,
    bias: Option<ValueId>,
    groups: i64,
}

fn conv(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x, weights], node) = (patch.operands(id)?, patch[id].clone());
    matches(is_f32(patch, x))?;
    let groups = node.int("group").unwrap_or(1);
    let filters = Filters { weights, bias: node.input(2), groups };
    let shape = sizes(patch, weights)?;
    ensure(shape.len() > 2, "its weights have too few axes")?;
    ensure(groups > 0 && shape[0] % groups == 0, "its groups do not divide its channels")?;
    let (windows, to) = (Window::all(patch, id, &shape[2..])?, channels_last(patch, id)?);
    ensure((1..=3).contains(&windows.len()), "it has more than three spatial axes")?;
    let y = on_last_axis(patch, x, 1, |patch, x| {
        let y = match windows[..] {
            [depth, rows, columns] => volume(patch, x, filters, depth, &[rows, columns])?,
            _ => planar(patch, x, filters, &windows)?,
        };
        Ok(reshape(patch, y, &to))
    })?;
    patch.finish(y)
}

/// The sum of one planar convolution for each layer of the kernel.
fn volume(
    patch: &mut Patch<'_>,
    x: ValueId,
    filters: Filters,
    depth: Window,
    plane: &[Window],
) -> Rewrite<ValueId> {
    let padded = pad(patch, x, &pads_on(1, 5, depth.read_pads()), 0.0);
    let term = |tap: i64| {
        let layers = Run { start: tap * depth.dilation, length: depth.output, step: depth.stride };
        let x = slice(patch, padded, 1, layers);
        let weights = slice(patch, filters.weights, 2, Run::of(tap, 1));
        let bias = filters.bias.filter(|_| tap == 0);
        planar(patch, x, Filters { weights, bias, ..filters }, plane)
    };
    let terms = (0..depth.kernel).map(term).try_collect()?;
    sum(patch, terms)
}

fn planar(
    patch: &mut Patch<'_>,
    x: ValueId,
    Filters { weights, bias, groups }: Filters,
    windows: &[Window],
) -> Rewrite<ValueId> {
    let image = Image::new(patch, x, windows, true, 0.0)?;
    let &[outputs, inputs, ..] = &sizes(patch, weights)?[..] else { return None.or_no_match() };
    let weights =
        reshape(patch, weights, &[vec![outputs, inputs], image.each(|w| w.kernel)].concat());
    let bias = bias.unwrap_or_else(|| zeros(patch, outputs));
    let (strides, dilations) = (image.each(|w| w.stride), image.each(|w| w.dilation));
    let each = outputs / groups;
    if groups > 1 && inputs == 1 {
        let weights = transpose(patch, weights, &[1, 2, 3, 0]);
        return Ok(circle!(patch, DEPTHWISE_CONV_2D(image.value, weights, bias;
            padding = image.padding, strides = strides, dilations = dilations, multiplier = each)));
    }
    // onert takes weights with fewer channels than the input, and is then silently wrong.
    let parts = match groups {
        1 => vec![image.value],
        _ => {
            let (split, attributes) = (Op::Split, attrs![axis = 3, num_outputs = groups]);
            patch.emit_results(split, vec![image.value.into()], attributes, groups as usize)
        }
    };
    let convolve = |(group, part): (i64, ValueId)| {
        let [weights, bias] =
            [weights, bias].map(|x| slice(patch, x, 0, Run::of(group * each, each)));
        let weights = transpose(patch, weights, &[0, 2, 3, 1]);
        circle!(patch, CONV_2D(part, weights, bias;
            padding = image.padding, strides = strides.clone(), dilations = dilations.clone()))
    };
    let results = (0..).zip(parts).map(convolve).collect();
    Ok(concat(patch, results, 3))
}

/// The bias of a layer that has none.
pub fn zeros(patch: &mut Patch<'_>, channels: i64) -> ValueId {
    patch.add_constant(Tensor::vector(&vec![0f32; channels as usize]))
}

/// onert has no TRANSPOSE_CONV. Outputs that lie a stride apart share their weights, so each such
/// phase is a channel of an ordinary convolution, and the phases are then interleaved.
fn conv_transpose(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x, mut weights], node) = (patch.operands(id)?, patch[id].clone());
    matches(is_f32(patch, x))?;
    let (shape, groups) = (sizes(patch, weights)?, node.int("group").unwrap_or(1));
    ensure(groups > 0 && shape[0] % groups == 0, "its groups do not divide its channels")?;
    ensure(sizes(patch, x)?.get(1) == Some(&shape[0]), "its weights do not fit its input")?;
    let windows = Window::all(patch, id, &shape[2..])?;
    ensure(!windows.is_empty(), "its weights have too few axes")?;
    let mut strides = windows.iter().map(|window| window.stride);
    let blocks = strides.try_fold(1, i64::checked_mul).unwrap_or(i64::MAX);
    let channels = groups * shape[1];
    affordable(channels.saturating_mul(blocks))?;
    let (mut split, mut crops) = (vec![groups, shape[0] / groups, shape[1]], Vec::new());
    let mut pads = [Vec::new(), Vec::new()];
    for (axis, &window) in windows.iter().enumerate() {
        let Window { input, output, stride, .. } = window;
        let (taps, crop) = ((window.extent() - 1) / stride + 1, cropped(&node, axis, window));
        weights = by_phases(patch, weights, axis + 2, window, taps)?;
        split.extend([taps, stride]);
        pads[0].push(taps - 1);
        pads[1].push(((crop + output - 1) / stride + 1 - input).max(0));
        crops.push(Run::of(crop, output));
    }
    // One group can have its phases outermost, as DEPTH_TO_SPACE takes them.
    let spatial = 0..windows.len() as i64;
    let phases = spatial.clone().map(|axis| 4 + 2 * axis).collect_vec();
    let outputs = if groups == 1 { [phases, vec![0, 2]] } else { [vec![0, 2], phases] };
    let order = [outputs.concat(), vec![1], spatial.map(|axis| 3 + 2 * axis).collect()].concat();
    let strides = windows.iter().map(|window| window.stride).collect_vec();
    let kernel = [channels * blocks, split[1]].into_iter().chain(pads[0].iter().map(|pad| pad + 1));
    let weights = reshape(patch, weights, &split);
    let weights = transpose(patch, weights, &order);
    let weights = reshape(patch, weights, &kernel.collect_vec());
    let channel = |output: i64| if groups == 1 { output % channels } else { output / blocks };
    let sources = (0..channels * blocks).map(channel).collect_vec();
    let bias = node.input(2).map(|bias| take(patch, bias, 0, &sources));
    let phases = op!(patch, Conv(x, weights, bias; group = groups, pads = pads.concat()));
    let whole = interleave(patch, phases, &strides, groups == 1)?;
    let y = (2..).zip(crops).fold(whole, |y, (axis, crop)| slice(patch, y, axis, crop));
    patch.finish(y)
}

/// How much a transposed convolution cuts from the front of one axis.
fn cropped(node: &Node, axis: usize, window: Window) -> i64 {
    let Window { input, output, stride, .. } = window;
    let extra = node.ints("output_padding").and_then(|all| all.get(axis).copied()).unwrap_or(0);
    let excess = (input - 1) * stride + window.extent() + extra.clamp(0, i32::MAX.into()) - output;
    match node.string("auto_pad") {
        Some("SAME_UPPER") => excess.max(0) / 2,
        mode if mode == Some("SAME_LOWER") || node.ints("output_shape").is_some() => {
            excess.max(0) - excess.max(0) / 2
        }
        _ => window.pads[0],
    }
}

/// One axis of a kernel as `taps` rows of one weight for each phase, the last row first.
fn by_phases(
    patch: &mut Patch<'_>,
    weights: ValueId,
    axis: usize,
    Window { kernel, stride, dilation, .. }: Window,
    taps: i64,
) -> Rewrite<ValueId> {
    affordable(taps * stride)?;
    let offsets = (0..taps).rev().flat_map(|tap| tap * stride..(tap + 1) * stride);
    let source =
        |offset: i64| Some(offset / dilation).filter(|&at| at < kernel && offset % dilation == 0);
    let sources = offsets.map(source).collect_vec();
    if sources.iter().copied().eq((0..kernel).map(Some)) {
        return Ok(weights);
    }
    let taken = take(patch, weights, axis, &sources.iter().map(|at| at.unwrap_or(0)).collect_vec());
    if !sources.contains(&None) {
        return Ok(taken);
    }
    let present = sources.iter().map(|at| f64::from(at.is_some())).collect_vec();
    Ok(op!(patch, Mul(taken, along(axis, patch.rank(weights)? as usize, &present))))
}
