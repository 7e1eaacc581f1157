//! Quantization, as QuantizeLinear and DequantizeLinear.

use graphlathe_ir::{DType, Tensor, attrs};

use super::ties;
use super::{One, Rule, one};
use crate::build::{Val, op};
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one(
        "quantized_decomposed.quantize_per_tensor quantized_decomposed.quantize_per_channel",
        |c| Ok(Grid::of(c, Some(c.dtype()))?.quantize(c.val(0)?)),
    ),
    one(
        "quantized_decomposed.dequantize_per_tensor quantized_decomposed.dequantize_per_channel",
        |c| c.val(0).and_then(|x| Ok(Grid::of(c, Some(x.dtype()))?.dequantize(x))),
    ),
    one(
        "fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask \
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams fake_quantize_per_channel_affine \
        fake_quantize_per_channel_affine_cachemask quantized_decomposed.fake_quant_per_channel",
        |c| fake_quantize(c, c.opt("fake_quant_enabled")?),
    ),
    one("fused_moving_avg_obs_fake_quant _fused_moving_avg_obs_fq_helper", observed),
];

/// The real numbers that the integers from `low` to `high` stand for.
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
        let (low, high) = (c.val("quant_min")?.only(), c.val("quant_max")?.only());
        let range =
            low.fixed().zip(high.fixed()).map(|(low, high)| (i128::from(low), i128::from(high)));
        let holds = |dtype: &DType| {
            dtype
                .integer_range()
                .zip(range)
                .is_some_and(|(own, range)| own.0 <= range.0 && range.1 <= own.1)
        };
        let narrowest =
            || [DType::U8, DType::I8, DType::I16, DType::U16, DType::I32].into_iter().find(holds);
        let dtype = dtype
            .or_else(narrowest)
            .filter(|dtype| dtype.is_integer())
            .ok_or("its range fits no integer type")?;
        let axis = match c.flag("per_row_fake_quant")? {
            true => c.opt("ch_axis")?,
            false => c.opt("axis")?,
        };
        let axis = axis.map(|axis| c.val(0)?.axis(axis)).transpose()?;
        let [scale, zero_point] =
            if c.has("scales") { ["scales", "zero_points"] } else { ["scale", "zero_point"] };
        let scale = c.val(scale)?;
        let zero_point = c.opt::<Val>(zero_point)?;
        ensure(zero_point.is_none_or(is_whole), "its zero point is not an integer")?;
        let shaped = |x: Val<'a>, dtype| parameter(x.cast_now(dtype), axis.is_some());
        let reciprocal = parameter(reciprocal(c, scale), axis.is_some());
        let scale = shaped(scale, DType::F32);
        Ok(Grid {
            scale,
            reciprocal,
            zero_point: zero_point
                .map_or_else(|| zeros_like(scale, dtype), |given| shaped(given, dtype)),
            axis,
            low,
            high,
            narrow: range != dtype.integer_range(),
        })
    }

    fn quantize(&self, x: Val<'a>) -> Val<'a> {
        let (x, dtype) = (x.cast(DType::F32), self.zero_point.dtype());
        if dtype.bits() > 16 {
            // QuantizeLinear has no such type, and an f32 does not hold its ends.
            let zero_point = self.spread(self.zero_point, x).cast(DType::F64);
            let steps = self.steps(x).cast(DType::F64) + zero_point;
            return op!(Clip(steps, self.low.cast(DType::F64), self.high.cast(DType::F64)))
                .cast(dtype);
        }
        let steps = self.linear("QuantizeLinear", self.without_ties(x));
        if self.narrow {
            op!(Clip(steps, self.low.cast(dtype), self.high.cast(dtype)))
        } else {
            steps
        }
    }

    /// How many steps `x` is from 0, as PyTorch rounds that.
    fn steps(&self, x: Val<'a>) -> Val<'a> {
        (x.cast(self.reciprocal.dtype()) * self.spread(self.reciprocal, x)).apply("Round")
    }

    /// `x`, on the grid already if QuantizeLinear could round it otherwise than PyTorch.
    fn without_ties(&self, x: Val<'a>) -> Val<'a> {
        let Some(rounding) = ties::Rounding::of(self.scale, self.reciprocal) else {
            return if ties::is_reproducible(x) { self.snapped(x) } else { x };
        };
        if let Some(weight) = rounding.mended_weight(x, self.axis) {
            return weight;
        }
        if rounding.may_differ_on(x) { self.snapped(x) } else { x }
    }

    fn snapped(&self, x: Val<'a>) -> Val<'a> {
        self.steps(x).cast(DType::F32) * self.spread(self.scale, x)
    }

    fn dequantize(&self, steps: Val<'a>) -> Val<'a> {
        let zero_points = self.zero_point.constant().and_then(|tensor| tensor.to_i64s());
        let centred = zero_points.is_some_and(|points| points.iter().all(|&point| point == 0));
        // DequantizeLinear takes an i32 only with no offset.
        if steps.dtype().bits() <= 16 || (steps.dtype() == DType::I32 && centred) {
            return self.linear("DequantizeLinear", steps);
        }
        (steps - self.spread(self.zero_point, steps)).cast(DType::F32)
            * self.spread(self.scale, steps)
    }

    fn linear(&self, name: &str, x: Val<'a>) -> Val<'a> {
        let attributes = self.axis.map(|axis| attrs![axis = axis]).unwrap_or_default();
        x.builder.emit(
            name,
            vec![x.into(), self.scale.into(), self.zero_point.into()],
            attributes,
            1,
        )[0]
    }

    fn spread(&self, parameter: Val<'a>, x: Val<'a>) -> Val<'a> {
        self.axis.map_or(parameter, |axis| parameter.along(x, axis))
    }
}

/// The fake quantizers invert an f32. The others invert a Python number or an f64 as it is, and
/// multiply in f64 by a vector of those.
fn reciprocal<'a>(c: &Call<'a>, scale: Val<'a>) -> Val<'a> {
    let stays_wide = c.name.starts_with("quantized_decomposed") && scale.dtype() == DType::F64;
    let scale = if stays_wide { scale } else { scale.cast_now(DType::F32) };
    let inverted = scale.constant().and_then(|scales| {
        let reciprocals = scales.to_f64s()?.into_iter().map(f64::recip);
        Tensor::from_f64s(scales.dtype(), scales.shape(), reciprocals)
    });
    let inverted = inverted.map_or_else(|| scale.apply("Reciprocal"), |x| c.builder.constant(x));
    if c.has("scales") { inverted } else { inverted.cast_now(DType::F32) }
}

fn is_whole(x: Val<'_>) -> bool {
    let numbers = || x.constant()?.to_f64s();
    !x.dtype().is_float()
        || numbers().is_some_and(|numbers| numbers.iter().all(|n| n.fract() == 0.0))
}

/// A vector or a scalar. A constant stays one, since back ends look for it on the node itself.
fn parameter(x: Val<'_>, per_axis: bool) -> Val<'_> {
    match x.constant().and_then(|tensor| tensor.reshaped(&[])) {
        _ if per_axis => x.flat(),
        Some(scalar) if x.rank() > 0 => x.builder.constant(scalar),
        _ => x.only(),
    }
}

fn zeros_like(scale: Val<'_>, dtype: DType) -> Val<'_> {
    let zeros = scale.constant().and_then(|like| {
        Tensor::from_i64s(dtype, like.shape(), std::iter::repeat_n(0, like.len()))
    });
    zeros.map_or_else(
        || scale.builder.scalar(dtype, 0.0).fill(&scale.sizes()),
        |zeros| scale.builder.constant(zeros),
    )
}

fn fake_quantize<'a>(c: &Call<'a>, enabled: Option<Val<'a>>) -> One<'a> {
    let (x, grid) = (c.val(0)?, Grid::of(c, None)?);
    let rounded = grid.dequantize(grid.quantize(x)).cast(x.dtype());
    Ok(match enabled.map(|enabled| (enabled, enabled.item())) {
        Some((_, Some(0.0))) => x,
        Some((enabled, None)) => enabled.only().cast(DType::Bool).choose(rounded, x),
        _ => rounded,
    })
}

/// The module that quantization-aware training inserts.
fn observed<'a>(c: &Call<'a>) -> One<'a> {
    let reason = "its observer is on, and would change the scale; apply disable_observer first";
    ensure(c.val("observer_on")?.item() == Some(0.0), reason)?;
    c.ignore("running_min running_max averaging_const ch_axis symmetric_quant");
    fake_quantize(c, c.opt("fake_quant_on")?)
}
