//! Every convolution as two-dimensional ones with their channels last.

use graphlathe_ir::{NodeId, Op, Tensor, ValueId, attrs};
use graphlathe_rewrite::{Declined, Matching, Patch, Rewrite, Rule, ensure, matches};

use super::window::{Image, Window, channels_last};
use crate::passes::axes::{Run, pads_on};
use crate::passes::emit::{concat, on_last_axis, pad, reshape, slice, sum, transpose};
use crate::passes::matchers::{is_f32, sizes};

pub const RULES: &[Rule] = &[Rule { name: "conv-to-nhwc", roots: &[Op::Conv], rewrite: conv }];

/// Weights in the standard layout, with their bias.
#[derive(Clone, Copy)]
struct Filters {
    weights: ValueId,
    bias: Option<ValueId>,
    groups: i64,
}

fn conv(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, weights] = patch.operands(id)?;
    let node = patch[id].clone();
    matches(is_f32(patch, x))?;
    let groups = node.int("group").unwrap_or(1);
    let filters = Filters { weights, bias: node.input(2), groups };
    let shape = sizes(patch, weights)?;
    ensure(shape.len() > 2, "its weights have too few axes")?;
    ensure(groups > 0 && shape[0] % groups == 0, "its groups do not divide its channels")?;
    let windows = Window::all(patch, id, &shape[2..])?;
    let to = channels_last(patch, id)?;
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
    let mut terms = Vec::new();
    for tap in 0..depth.kernel {
        let layers = Run { start: tap * depth.dilation, length: depth.output, step: depth.stride };
        let x = slice(patch, padded, 1, layers);
        let weights = slice(patch, filters.weights, 2, Run::of(tap, 1));
        let bias = if tap == 0 { filters.bias } else { None };
        terms.push(planar(patch, x, Filters { weights, bias, ..filters }, plane)?);
    }
    sum(patch, terms)
}

/// A convolution along one or two axes of `x`, which has its channels last.
fn planar(
    patch: &mut Patch<'_>,
    x: ValueId,
    Filters { weights, bias, groups }: Filters,
    windows: &[Window],
) -> Rewrite<ValueId> {
    let image = Image::new(patch, x, windows, true, 0.0)?;
    let [outputs, inputs, ..] = sizes(patch, weights)?[..] else { return Err(Declined::NoMatch) };
    let weights =
        reshape(patch, weights, &[vec![outputs, inputs], image.each(|w| w.kernel)].concat());
    let bias = bias.unwrap_or_else(|| zeros(patch, outputs));
    let strides = image.each(|w| w.stride);
    let dilations = image.each(|w| w.dilation);
    let per_group = outputs / groups;
    if groups > 1 && inputs == 1 {
        let weights = transpose(patch, weights, &[1, 2, 3, 0]);
        return Ok(circle!(patch, DEPTHWISE_CONV_2D(image.value, weights, bias;
            padding = image.padding, strides = strides, dilations = dilations, multiplier = per_group)));
    }
    // One convolution for each group: onert accepts grouped weights, but is then silently wrong.
    let parts = if groups == 1 {
        vec![image.value]
    } else {
        let attributes = attrs![axis = 3, num_outputs = groups];
        patch.emit_results(Op::Split, vec![image.value.into()], attributes, groups as usize)
    };
    let mut results = Vec::new();
    for (group, part) in (0..).zip(parts) {
        let own_outputs = Run::of(group * per_group, per_group);
        let weights = slice(patch, weights, 0, own_outputs);
        let bias = slice(patch, bias, 0, own_outputs);
        let weights = transpose(patch, weights, &[0, 2, 3, 1]);
        results.push(circle!(patch, CONV_2D(part, weights, bias;
            padding = image.padding, strides = strides.clone(), dilations = dilations.clone())));
    }
    Ok(concat(patch, results, 3))
}

/// The bias of a layer that has none.
pub fn zeros(patch: &mut Patch<'_>, channels: i64) -> ValueId {
    patch.add_constant(Tensor::vector(&vec![0f32; channels as usize]))
}
