//! Quantization, as QuantizeLinear and DequantizeLinear.

use graphlathe_ir::{DType, Op, Tensor, attrs, op};

use super::rule::{One, Rule, one};
use super::ties;
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one(
        "quantized_decomposed.quantize_per_tensor quantized_decomposed.quantize_per_channel",
        |c| Ok(Grid::of(c, Some(c.dtype()))?.quantize(c.val(0)?)),
    ),
    one(
        "quantized_decomposed.dequantize_per_tensor quantized_decomposed.dequantize_per_channel",
        |c| {
            let steps = c.val(0)?;
            Ok(Grid::of(c, Some(steps.dtype()))?.dequantize(steps))
        },
    ),
    one(
        "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask \
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams fake_quantize_per_channel_affine \
        fake_quantize_per_channel_affine_cachemask quantized_decomposed.fake_quant_per_channel",
        |c| fake_quantize(c, c.opt("fake_quant_enabled")?),
    ),
    one("fused_moving_avg_obs_fake_quant _fused_moving_avg_obs_fq_helper", observed),
];

/// A quantization grid: the real numbers that the integers from `low` to `high` stand for.
struct Grid<'a> {
    scale: Val<'a>,
    /// What PyTorch multiplies by, in the type of the product.
    reciprocal: Val<'a>,
    zero_point: Val<'a>,
    /// `None` if one scale serves the whole tensor.
    axis: Option<i64>,
    low: Val<'a>,
    high: Val<'a>,
    /// Whether `low` to `high` is less than the type holds.
    narrow: bool,
}

impl<'a> Grid<'a> {
    /// With no `dtype`, takes the narrowest that holds the range.
    fn of(c: &Call<'a>, dtype: Option<DType>) -> Lowered<Grid<'a>> {
        let low = c.val("quant_min")?.as_scalar();
        let high = c.val("quant_max")?.as_scalar();
        let range = match (low.fixed(), high.fixed()) {
            (Some(low), Some(high)) => Some((i128::from(low), i128::from(high))),
            _ => None,
        };
        let dtype = match dtype.or_else(|| narrowest_dtype(low.fixed()?, high.fixed()?)) {
            Some(dtype) if dtype.is_integer() => dtype,
            _ => return Err("its range fits no integer type".into()),
        };
        let axis = match c.opt(if c.flag("per_row_fake_quant")? { "ch_axis" } else { "axis" })? {
            Some(axis) => Some(c.val(0)?.axis(axis)?),
            None => None,
        };
        let has_plural_names = c.has("scales");
        let scale = c.val(if has_plural_names { "scales" } else { "scale" })?;
        let zero_point =
            c.opt::<Val>(if has_plural_names { "zero_points" } else { "zero_point" })?;
        ensure(zero_point.is_none_or(is_whole), "its zero point is not an integer")?;

        let per_axis = axis.is_some();
        let reciprocal = parameter(reciprocal(c, scale), per_axis);
        let scale = parameter(scale.cast_folded(DType::F32), per_axis);
        let zero_point = match zero_point {
            Some(given) => parameter(given.cast_folded(dtype), per_axis),
            None => zeros_like(scale, dtype),
        };
        let narrow = range != dtype.integer_range();
        Ok(Grid { scale, reciprocal, zero_point, axis, low, high, narrow })
    }

    fn quantize(&self, x: Val<'a>) -> Val<'a> {
        let x = x.cast(DType::F32);
        let dtype = self.zero_point.dtype();
        if dtype.bits() > 16 {
            // QuantizeLinear has no such type, and an f32 does not hold its ends.
            let zero_point = self.broadcastable(self.zero_point, x).cast(DType::F64);
            let steps = self.steps(x).cast(DType::F64) + zero_point;
            return op!(
                x.builder,
                Clip(steps, self.low.cast(DType::F64), self.high.cast(DType::F64))
            )
            .cast(dtype);
        }
        let steps = self.linear(Op::QuantizeLinear, self.without_ties(x));
        if self.narrow {
            op!(x.builder, Clip(steps, self.low.cast(dtype), self.high.cast(dtype)))
        } else {
            steps
        }
    }

    /// How many steps `x` is from 0, as PyTorch rounds that.
    fn steps(&self, x: Val<'a>) -> Val<'a> {
        (x.cast(self.reciprocal.dtype()) * self.broadcastable(self.reciprocal, x)).apply(Op::Round)
    }

    /// `x`, on the grid already if QuantizeLinear could round it otherwise than PyTorch.
    fn without_ties(&self, x: Val<'a>) -> Val<'a> {
        let Some(rounding) = ties::Rounding::of(self.scale, self.reciprocal) else {
            return if ties::is_reproducible(x) { self.snapped(x) } else { x };
        };
        if let Some(weight) = rounding.corrected_weight(x, self.axis) {
            return weight;
        }
        if rounding.may_differ_on(x) { self.snapped(x) } else { x }
    }

    /// `x`, moved to the point of the grid that PyTorch rounds it to.
    fn snapped(&self, x: Val<'a>) -> Val<'a> {
        self.steps(x).cast(DType::F32) * self.broadcastable(self.scale, x)
    }

    fn dequantize(&self, steps: Val<'a>) -> Val<'a> {
        let zero_points = self.zero_point.constant().and_then(|tensor| tensor.to_i64s());
        let is_symmetric = zero_points.is_some_and(|points| points.iter().all(|&point| point == 0));
        // DequantizeLinear takes an i32 only with no offset.
        if steps.dtype().bits() <= 16 || (steps.dtype() == DType::I32 && is_symmetric) {
            return self.linear(Op::DequantizeLinear, steps);
        }
        (steps - self.broadcastable(self.zero_point, steps)).cast(DType::F32)
            * self.broadcastable(self.scale, steps)
    }

    /// Applies QuantizeLinear or DequantizeLinear.
    fn linear(&self, op: Op, x: Val<'a>) -> Val<'a> {
        let attributes = self.axis.map(|axis| attrs![axis = axis]).unwrap_or_default();
        x.builder.emit(op, vec![x.into(), self.scale.into(), self.zero_point.into()], attributes)
    }

    /// A scale or a zero point, shaped to broadcast against `x`.
    fn broadcastable(&self, parameter: Val<'a>, x: Val<'a>) -> Val<'a> {
        match self.axis {
            Some(axis) => parameter.along(x, axis),
            None => parameter,
        }
    }
}

/// `1 / scale`, in the type that PyTorch multiplies in. The fake quantizers invert the scale in
/// f32. Those of `quantized_decomposed` invert an f64 in f64, and keep that type if it is per
/// channel.
fn reciprocal<'a>(c: &Call<'a>, scale: Val<'a>) -> Val<'a> {
    let namespace = c.name.split_once('.').map(|(namespace, _)| namespace);
    let stays_wide = namespace == Some("quantized_decomposed") && scale.dtype() == DType::F64;
    let scale = if stays_wide { scale } else { scale.cast_folded(DType::F32) };
    let inverted = scale.constant().and_then(|scales| {
        let reciprocals = scales.to_f64s()?.into_iter().map(f64::recip);
        Tensor::from_f64s(scales.dtype(), scales.shape(), reciprocals)
    });
    let inverted = match inverted {
        Some(tensor) => c.builder.constant(tensor),
        None => scale.apply(Op::Reciprocal),
    };
    if c.has("scales") { inverted } else { inverted.cast_folded(DType::F32) }
}

fn is_whole(x: Val<'_>) -> bool {
    let numbers = || x.constant()?.to_f64s();
    !x.dtype().is_float()
        || numbers().is_some_and(|numbers| numbers.iter().all(|n| n.fract() == 0.0))
}

/// A vector or a scalar. A constant stays one, since back ends look for it on the node itself.
fn parameter(x: Val<'_>, per_axis: bool) -> Val<'_> {
    if per_axis {
        return x.flat();
    }
    match x.constant().and_then(|tensor| tensor.reshaped(&[])) {
        Some(scalar) if x.rank() > 0 => x.builder.constant(scalar),
        _ => x.as_scalar(),
    }
}

/// The narrowest type that holds the integers from `low` to `high`.
fn narrowest_dtype(low: i64, high: i64) -> Option<DType> {
    let holds = |dtype: &DType| {
        dtype
            .integer_range()
            .is_some_and(|(least, most)| least <= low.into() && most >= high.into())
    };
    [DType::U8, DType::I8, DType::I16, DType::U16, DType::I32].into_iter().find(holds)
}

fn zeros_like(scale: Val<'_>, dtype: DType) -> Val<'_> {
    let zeros = scale.constant().and_then(|like| {
        Tensor::from_i64s(dtype, like.shape(), std::iter::repeat_n(0, like.len()))
    });
    match zeros {
        Some(zeros) => scale.builder.constant(zeros),
        None => scale.builder.scalar(dtype, 0.0).fill(&scale.sizes()),
    }
}

fn fake_quantize<'a>(c: &Call<'a>, enabled: Option<Val<'a>>) -> One<'a> {
    let x = c.val(0)?;
    let grid = Grid::of(c, None)?;
    let rounded = grid.dequantize(grid.quantize(x)).cast(x.dtype());
    let Some(enabled) = enabled else { return Ok(rounded) };
    Ok(match enabled.item() {
        Some(0.0) => x,
        Some(_) => rounded,
        None => enabled.as_scalar().cast(DType::Bool).choose(rounded, x),
    })
}

/// The module that quantization-aware training inserts.
fn observed<'a>(c: &Call<'a>) -> One<'a> {
    let reason = "its observer is on, and would change the scale; apply disable_observer first";
    ensure(c.val("observer_on")?.item() == Some(0.0), reason)?;
    c.ignore(&["running_min", "running_max", "averaging_const", "ch_axis", "symmetric_quant"]);
    fake_quantize(c, c.opt("fake_quant_on")?)
}
