//! Pooling.

use graphlathe_ir::{Attribute, DType, Op, attrs, op};
use itertools::Itertools;

use super::convolution::{batched, rule_out_empty_images};
use super::extremes::{MAXIMUM, extreme};
use super::reductions::mean;
use super::rule::{Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one("max_unpool2d max_unpool3d", unpool),
    many(
        "max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices \
        max_pool3d_with_indices",
        max_pool,
    ),
    one("avg_pool1d avg_pool2d avg_pool3d", average_pool),
    one(
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d \
        _adaptive_avg_pool3d",
        |c| adaptive_pool(c, Pooling::Average),
    ),
    one("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", |c| {
        adaptive_pool(c, Pooling::Max)
    }),
];

#[derive(Clone, Copy, PartialEq)]
enum Pooling {
    Average,
    Max,
}

/// The number of spatial axes, which is the digit in the operator's name.
pub fn spatial_axes(c: &Call<'_>) -> i64 {
    c.name.chars().find_map(|letter| letter.to_digit(10)).map_or(2, i64::from)
}

/// The attributes that MaxPool and AveragePool share.
fn window(c: &Call<'_>) -> Lowered<Vec<Attribute>> {
    let axes = spatial_axes(c);
    rule_out_empty_images(c, axes)?;
    let kernel = c.per_axis("kernel_size", axes, 1)?;
    let strides = c.per_axis("stride", axes, 0)?;
    let strides = if strides.contains(&0) { kernel.clone() } else { strides };
    let pads = c.per_axis("padding", axes, 0)?.repeat(2);
    let ceil = i64::from(c.flag("ceil_mode")?);
    Ok(attrs![ceil_mode = ceil, kernel_shape = kernel, pads = pads, strides = strides])
}

fn pool<'a>(x: Val<'a>, op: Op, attributes: Vec<Attribute>) -> Val<'a> {
    x.builder.emit(op, vec![x.into()], attributes)
}

fn max_pool<'a>(c: &Call<'a>) -> Many<'a> {
    let x = c.val(0)?;
    let axes = spatial_axes(c);
    let attributes = [window(c)?, attrs![dilations = c.per_axis("dilation", axes, 1)?]].concat();
    let values = batched(x, axes + 2, |x| maxima(x, |x| pool(x, Op::MaxPool, attributes.clone())));
    // The indices have a node of their own, which is dropped if they are unused. ONNX counts them
    // through the whole tensor, and PyTorch within each image.
    let indices = batched(x, axes + 2, |x| {
        let in_tensor = places_of_maxima(x, attributes);
        in_tensor.combine(Op::Mod, c.builder.product(&x.sizes_of(2..axes + 2)))
    });
    Ok(vec![values, indices])
}

/// Whether `x` may hold what ONNX Runtime's max pools skip: NaN, or minus infinity.
fn may_be_skipped(x: Val<'_>) -> bool {
    x.bounds().nan || x.bounds().low == f64::NEG_INFINITY
}

/// A finite rank for each element, which a max pool does not skip: 0 for minus infinity, 1 for any
/// other number, and `nan`, which must be above 1, for NaN.
fn precedence<'a>(x: Val<'a>, nan: Val<'a>) -> Val<'a> {
    let of_numbers = x.greater(f64::NEG_INFINITY).cast(DType::F32);
    if x.bounds().nan { x.apply(Op::IsNaN).choose(nan, of_numbers) } else { of_numbers }
}

/// What `pool` gives, but NaN for a window that has one, and minus infinity for one with nothing
/// else.
fn maxima<'a>(x: Val<'a>, pool: impl Fn(Val<'a>) -> Val<'a>) -> Val<'a> {
    if !may_be_skipped(x) {
        return pool(x);
    }
    let highest = pool(precedence(x, x.builder.scalar(DType::F32, 2.0)));
    let numbers = highest.equal(0).choose(f64::NEG_INFINITY, pool(x));
    if x.bounds().nan { highest.equal(2).choose(f64::NAN, numbers) } else { numbers }
}

/// As PyTorch, this takes the last NaN of a window, and the first of its equal numbers.
fn places_of_maxima<'a>(x: Val<'a>, attributes: Vec<Attribute>) -> Val<'a> {
    let pool =
        |x: Val<'a>| x.builder.emit_results(Op::MaxPool, vec![x.into()], attributes.clone(), 2);
    let plain = pool(x)[1];
    if !may_be_skipped(x) {
        return plain;
    }
    let in_image = x.builder.product(&x.sizes_of(2..x.rank())).range();
    // A later NaN ranks above an earlier one.
    let rising = in_image.reshape(&x.sizes_of(2..x.rank())).cast(DType::F32) + 2;
    let highest = pool(precedence(x, rising));
    highest[0].equal(1).choose(plain, highest[1])
}

fn unpool<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore(&["stride", "padding"]);
    let x = c.val(0)?;
    let image = c.vals("output_size")?;
    let first = x.rank() - spatial_axes(c);
    let last = x.rank() - 1;
    let planes =
        x.like(0.0).fill(&[x.sizes_of(0..first), vec![c.builder.product(&image)]].concat());
    let indices = c.val(1)?.merge(first, last);
    let filled = op!(c.builder, ScatterElements(planes, indices, x.merge(first, last); axis = -1));
    Ok(filled.regroup(first, first, &image))
}

fn average_pool<'a>(c: &Call<'a>) -> One<'a> {
    let axes = spatial_axes(c);
    let divisor = c.opt::<f64>("divisor_override")?;
    let counts_pads = c.or("count_include_pad", true)? || divisor.is_some();
    let attributes = [window(c)?, attrs![count_include_pad = i64::from(counts_pads)]].concat();
    let means = batched(c.val(0)?, axes + 2, |x| pool(x, Op::AveragePool, attributes));
    let Some(divisor) = divisor else { return Ok(means) };
    ensure(!c.flag("ceil_mode")?, "it has both ceil_mode and divisor_override")?;
    let volume: f64 = c.per_axis("kernel_size", axes, 1)?.iter().map(|&size| size as f64).product();
    Ok(means * (volume / divisor))
}

fn adaptive_pool<'a>(c: &Call<'a>, kind: Pooling) -> One<'a> {
    let axes = spatial_axes(c);
    let mut sizes = c.vals("output_size")?;
    if let [only] = sizes[..] {
        sizes = vec![only; axes as usize];
    }
    Ok(batched(c.val(0)?, axes + 2, |x| pool_to_sizes(x, &sizes, kind)))
}

/// Pools the spatial axes of a batch to `sizes`.
fn pool_to_sizes<'a>(x: Val<'a>, sizes: &[Val<'a>], kind: Pooling) -> Val<'a> {
    if sizes.iter().all(|size| size.fixed() == Some(1)) {
        return global_pool(x, kind);
    }
    let targets = (2..).zip(sizes.iter().copied());
    let window_length =
        |(axis, size): (i64, Val<'a>)| x.dim(axis).exact_div(&size.symbolic())?.fixed();
    let Some(kernel) = targets.clone().map(window_length).collect::<Option<Vec<_>>>() else {
        return targets.fold(x, |x, (axis, size)| uneven_pool(x, axis, size, kind));
    };
    let attributes = attrs![kernel_shape = kernel.clone(), strides = kernel];
    match kind {
        Pooling::Max => maxima(x, |x| pool(x, Op::MaxPool, attributes.clone())),
        Pooling::Average => pool(x, Op::AveragePool, attributes),
    }
}

fn global_pool(x: Val<'_>, kind: Pooling) -> Val<'_> {
    match kind {
        Pooling::Max => maxima(x, |x| x.apply(Op::GlobalMaxPool)),
        // PyTorch pools an empty image too, but only to one pixel.
        Pooling::Average if x.may_be_empty(2..x.rank()) => {
            mean(x, &(2..x.rank()).collect_vec(), true)
        }
        Pooling::Average => x.apply(Op::GlobalAveragePool),
    }
}

/// Pools one axis to `count` windows whose lengths may differ.
fn uneven_pool<'a>(x: Val<'a>, axis: i64, count: Val<'a>, kind: Pooling) -> Val<'a> {
    let length = x.size(axis);
    let windows = count.range().unsqueeze(1);
    let starts = windows * length / count;
    let ends = ((windows + 1) * length + (count - 1)) / count;
    let longest = (length + count * 2 - 2) / count;
    let places = starts + longest.range();
    // A short window repeats its last element, which a sum must then leave out.
    let picked = x.gather(axis, places.min(ends - 1));
    if kind == Pooling::Max {
        return extreme(picked, MAXIMUM, &[axis + 1], false);
    }
    let inside = places.less(ends).along(picked, axis + 1);
    let lengths = (ends - starts).cast(x.dtype()).along(picked, axis + 1);
    (inside.choose(picked, 0) / lengths).reduce(Op::ReduceSum, &[axis + 1], false)
}
