//! Convolutions, and the operators that cut images into patches or put them together.

use graphlathe_ir::{Op, Operand, attrs, op};
use itertools::{Itertools, izip};

use super::rule::{One, Rule, one};
use super::slices::windows;
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one("conv1d conv2d conv3d convolution _convolution", |c| convolution(c, c.flag("transposed")?)),
    one("conv_transpose1d conv_transpose2d conv_transpose3d", |c| convolution(c, true)),
    one("torchvision.deform_conv2d", deformable),
    one("im2col", im2col),
    one("col2im", col2im),
];

/// Applies what needs a tensor of `rank` to one that may lack the batch axis.
pub fn batched<'a>(x: Val<'a>, rank: i64, apply: impl FnOnce(Val<'a>) -> Val<'a>) -> Val<'a> {
    if x.rank() < rank { apply(x.unsqueeze(0)).squeeze(0) } else { apply(x) }
}

/// Records that the last `axes` of the first argument and of the result are not empty, for an
/// operator that PyTorch would refuse otherwise.
pub fn rule_out_empty_images(c: &Call<'_>, axes: i64) -> Lowered<()> {
    for dims in [&c.val(0)?.dims(), c.dims()] {
        c.builder.rule_out_zero(&dims[dims.len().saturating_sub(axes as usize)..]);
    }
    Ok(())
}

fn convolution<'a>(c: &Call<'a>, transposed: bool) -> One<'a> {
    let x = c.typed(0)?;
    let weight = c.typed(1)?;
    let bias = c.opt_typed("bias")?;
    let axes = weight.rank() - 2;
    ensure(axes > 0, "its weight has fewer than 3 axes")?;
    let kernel =
        (2..weight.rank()).map(|axis| weight.dim(axis).fixed()).collect::<Option<Vec<_>>>();
    let dilations = c.per_axis("dilation", axes, 1)?;
    let pads = match c.get("padding") {
        Ok("same") => {
            same_padding(kernel.as_deref().ok_or("its kernel has a dynamic size")?, &dilations)
        }
        Ok("valid") => vec![0; 2 * axes as usize],
        _ => c.per_axis("padding", axes, 0)?.repeat(2),
    };
    let strides = c.per_axis("stride", axes, 1)?;
    let group = c.or("groups", 1i64)?;
    let mut attributes =
        attrs![dilations = dilations, group = group, pads = pads, strides = strides];
    if let Some(kernel) = kernel {
        attributes.extend(attrs![kernel_shape = kernel]);
    }
    let output_padding = c.per_axis("output_padding", axes, 0)?;
    if transposed {
        attributes.extend(attrs![output_padding = output_padding]);
    }
    rule_out_empty_images(c, axes)?;
    let op = if transposed { Op::ConvTranspose } else { Op::Conv };
    Ok(batched(x, weight.rank(), |x| {
        c.builder.emit(op, vec![x.into(), weight.into(), bias.map(Val::id).into()], attributes)
    }))
}

fn deformable<'a>(c: &Call<'a>) -> One<'a> {
    let pair = |name: &str| -> Lowered<Vec<i64>> {
        ["h", "w"].iter().map(|side| c.get(&*format!("{name}_{side}"))).collect()
    };
    let mask = c.typed("mask")?;
    let mask = if c.flag("use_mask") == Ok(true) { mask.into() } else { Operand::Absent };
    let dilations = pair("dilation")?;
    let pads = pair("pad")?.repeat(2);
    let strides = pair("stride")?;
    let groups: i64 = c.get("groups")?;
    let offset_groups: i64 = c.get("offset_groups")?;
    let [x, weight, offsets, bias] = [c.typed(0)?, c.typed(1)?, c.typed(2)?, c.typed("bias")?];
    let attributes = attrs![
        dilations = dilations,
        group = groups,
        offset_group = offset_groups,
        pads = pads,
        strides = strides
    ];
    let inputs = vec![x.into(), weight.into(), offsets.into(), bias.into(), mask];
    Ok(c.builder.emit(Op::DeformConv, inputs, attributes))
}

/// The pads that keep an image's size. An odd amount has its larger half at the end.
fn same_padding(kernel: &[i64], dilations: &[i64]) -> Vec<i64> {
    let totals = kernel.iter().zip(dilations).map(|(size, &step)| (size - 1).saturating_mul(step));
    totals.clone().map(|total| total / 2).chain(totals.map(|total| total - total / 2)).collect()
}

/// How an image is cut into patches. Each list has the height and the width.
struct Patches {
    kernel: Vec<i64>,
    dilations: Vec<i64>,
    padding: Vec<i64>,
    strides: Vec<i64>,
}

impl Patches {
    fn of(c: &Call<'_>) -> Lowered<Patches> {
        let pair = |name| c.per_axis(name, 2, 1);
        Ok(Patches {
            kernel: pair("kernel_size")?,
            dilations: pair("dilation")?,
            padding: pair("padding")?,
            strides: pair("stride")?,
        })
    }
}

fn im2col<'a>(c: &Call<'a>) -> One<'a> {
    let Patches { kernel, dilations, padding, strides } = Patches::of(c)?;
    Ok(batched(c.val(0)?, 4, |x| {
        let mut x =
            op!(x.builder, Pad(x, [0, 0].into_iter().chain(padding).collect_vec().repeat(2)));
        // Each axis becomes two: the windows, and the places in one.
        for (axis, size, dilation, step) in izip!([2, 4], kernel, dilations, strides) {
            let count = (x.size(axis) - (dilation * (size - 1) + 1)) / step + 1;
            x = x.gather(axis, windows(count, step, c.builder.int(size), dilation));
        }
        x.permute([0, 1, 3, 5, 2, 4]).merge(4, 5).merge(1, 3)
    }))
}

fn col2im<'a>(c: &Call<'a>) -> One<'a> {
    let Patches { kernel, dilations, padding, strides } = Patches::of(c)?;
    let image = c.vals("output_size")?;
    Ok(batched(c.val(0)?, 3, |x| {
        let pads = padding.repeat(2);
        let image = c.builder.vector(&image);
        op!(c.builder, Col2Im(x, image, kernel;
            dilations = dilations, pads = pads, strides = strides))
    }))
}
