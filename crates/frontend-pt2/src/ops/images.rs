//! Sampling and shuffling of images, and torchvision's detection operators.

use graphlathe_ir::{DType, Op, op};

use super::rule::{One, Rule, one};
use crate::build::Val;
use crate::call::{Call, Lowered};

pub const RULES: &[Rule] = &[
    one("grid_sampler grid_sampler_2d grid_sampler_3d", grid_sample),
    one("affine_grid_generator", affine_grid),
    one("pixel_shuffle", pixel_shuffle),
    one("pixel_unshuffle", pixel_unshuffle),
    one("channel_shuffle", channel_shuffle),
    one("torchvision.nms", nms),
    one("torchvision.roi_align", roi_align).older_opset(),
];

fn grid_sample<'a>(c: &Call<'a>) -> One<'a> {
    let choice = |name: &str, options: [&'static str; 3]| -> Lowered<&str> {
        let chosen = usize::try_from(c.get::<i64>(name)?).ok().and_then(|code| options.get(code));
        chosen.copied().ok_or_else(|| format!("its {name} is not known"))
    };
    let mode = choice("interpolation_mode", ["linear", "nearest", "cubic"])?;
    let padding = choice("padding_mode", ["zeros", "border", "reflection"])?;
    let corners = i64::from(c.flag("align_corners")?);
    let x = c.typed(0)?;
    let grid = c.typed(1)?;
    if mode == "nearest" && padding == "reflection" && corners == 0 {
        let grid = nearest_reflected(x, grid.widened());
        return Ok(
            op!(x.builder, GridSample(x.widened(), grid; mode = mode, padding_mode = "border")),
        );
    }
    Ok(op!(x.builder, GridSample(x, grid;
        align_corners = corners, mode = mode, padding_mode = padding)))
}

/// The centres of the pixels that PyTorch picks. It reflects and then rounds to even, and ONNX
/// rounds first, which picks the other pixel at a tie.
fn nearest_reflected<'a>(image: Val<'a>, grid: Val<'a>) -> Val<'a> {
    let sides = image.builder.vector(&image.sizes_of((2..image.rank()).rev())).cast(grid.dtype());
    let pixels = ((grid + 1) * sides - 1) / 2;
    let period = sides * 2;
    let from_edge = op!(grid.builder, Mod((pixels + 0.5).apply(Op::Abs), period; fmod = 1));
    let nearest = (from_edge.min(period - from_edge) - 0.5).apply(Op::Round);
    (nearest * 2 + 1) / sides - 1
}

fn affine_grid<'a>(c: &Call<'a>) -> One<'a> {
    let mut theta = c.val(0)?;
    let sizes = c.vals(1)?;
    let corners = c.flag("align_corners")?;
    let sides = sizes.iter().skip(2).rev().copied();
    let may_be_one = |side: Val<'a>| side.fixed().is_none_or(|side| side == 1);
    if corners && sides.clone().any(may_be_one) {
        // The only point of an axis is at 0 for PyTorch, and at -1 for ONNX.
        let lengths: Vec<_> = sides.chain([c.builder.int(2)]).collect();
        theta = c.builder.vector(&lengths).equal(1).choose(0, theta);
    }
    let sizes = c.builder.vector(&sizes);
    Ok(op!(c.builder, AffineGrid(theta, sizes; align_corners = i64::from(corners))))
}

/// Applies what needs four axes to images with any number of leading ones.
fn on_images<'a>(x: Val<'a>, apply: impl FnOnce(Val<'a>) -> Val<'a>) -> Val<'a> {
    let leading = x.rank() - 3;
    apply(x.merge(0, leading - 1)).regroup(0, 0, &x.sizes_of(0..leading))
}

fn pixel_shuffle<'a>(c: &Call<'a>) -> One<'a> {
    let factor: i64 = c.get(1)?;
    Ok(on_images(c.val(0)?, |x| op!(x.builder, DepthToSpace(x; blocksize = factor, mode = "CRD"))))
}

/// SpaceToDepth orders the channels another way.
fn pixel_unshuffle<'a>(c: &Call<'a>) -> One<'a> {
    let factor = c.val(1)?;
    Ok(on_images(c.val(0)?, |x| {
        let blocks = x.regroup(2, 3, &[x.size(2) / factor, factor, x.size(3) / factor, factor]);
        blocks.permute([0, 1, 3, 5, 2, 4]).merge(1, 3)
    }))
}

fn channel_shuffle<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let groups = c.val(1)?;
    let grouped = x.regroup(1, 1, &[groups, x.size(1) / groups]);
    Ok(grouped.permute([0, 2, 1].into_iter().chain(3..=x.rank())).merge(1, 2))
}

fn nms<'a>(c: &Call<'a>) -> One<'a> {
    let [boxes, scores, overlap] = [c.val(0)?, c.val(1)?, c.val(2)?].map(|x| x.cast(DType::F32));
    let boxes = boxes.unsqueeze_ends(1, 0);
    let batched_scores = scores.unsqueeze_ends(2, 0);
    let count = scores.size(0);
    let overlap = overlap.flat();
    let kept = op!(
        c.builder,
        NonMaxSuppression(boxes, batched_scores, c.builder.vector(&[count]), overlap)
    );
    // Each row holds a batch, a class and a box.
    Ok(kept.select(1, 2))
}

fn roi_align<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.typed(0)?;
    let regions = c.typed(1)?;
    let coordinates = if c.flag("aligned")? { "half_pixel" } else { "output_half_pixel" };
    Ok(op!(x.builder, RoiAlign(x, regions.narrow(1, 1, 5), regions.select(1, 0).cast(DType::I64);
        coordinate_transformation_mode = coordinates,
        output_height = c.get::<i64>("pooled_height")?,
        output_width = c.get::<i64>("pooled_width")?,
        sampling_ratio = c.get::<i64>("sampling_ratio")?.max(0),
        spatial_scale = c.get::<f64>("spatial_scale")? as f32)))
}
