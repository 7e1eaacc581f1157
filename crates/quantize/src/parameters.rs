//! How real numbers are stored as integers.

use std::sync::Arc;

use graphlathe_ir::{DType, Graph, Quantization, Tensor, TensorType, Type, ValueId};

use crate::grid::{Grid, MIN_SCALE};

/// `real = scale * (stored - zero_point)`, for a whole tensor or for each slice along `axis`.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    /// Of the stored numbers.
    pub dtype: DType,
    /// One, or one for each slice.
    pub scales: Vec<f32>,
    /// As many.
    pub zero_points: Vec<i64>,
    /// `None` for a whole tensor.
    pub axis: Option<usize>,
}

impl Parameters {
    /// For a whole tensor.
    pub fn per_tensor(dtype: DType, scale: f32, zero_point: i64) -> Parameters {
        Parameters { dtype, scales: vec![scale], zero_points: vec![zero_point], axis: None }
    }

    /// The finest parameters of u8 that hold 0 and all from `low` to `high`.
    pub fn unsigned([low, high]: [f32; 2]) -> Parameters {
        let (below, above) = (-f64::from(low.min(0.0)), f64::from(high.max(0.0)));
        let mut zero_point = 0.0;
        if below > 0.0 {
            let most = if above > 0.0 { 254.0 } else { 255.0 };
            zero_point = (255.0 * below / (below + above)).round().clamp(1.0, most);
        }
        let scale = f64::max(below / zero_point.max(1.0), above / (255.0 - zero_point).max(1.0));
        Parameters::per_tensor(DType::U8, (scale as f32).max(MIN_SCALE), zero_point as i64)
    }

    /// Likewise with a zero point of 0, for i8 or fp8.
    pub fn symmetric(dtype: DType, [low, high]: [f32; 2]) -> Parameters {
        let grid = if dtype == DType::I8 { Grid::Int8 { paired: false } } else { Grid::Fp8 };
        let [_, greatest] = grid.limits();
        Parameters::per_tensor(dtype, (high.max(-low) / greatest).max(MIN_SCALE), 0)
    }

    /// Those in the type of a value.
    pub fn of_value(graph: &Graph, value: ValueId) -> Option<Parameters> {
        let TensorType { dtype, quantization, .. } = graph[value].ty.as_tensor()?;
        let Quantization { scales, zero_points, axis } = quantization.as_deref()?.clone();
        Some(Parameters { dtype: (*dtype)?, scales, zero_points, axis: axis.map(|n| n as usize) })
    }

    /// A type of the same shape as `ty`, with these parameters.
    pub fn typed(&self, ty: &Type) -> Type {
        let Parameters { dtype, scales, zero_points, axis } = self.clone();
        let quantization = Quantization { scales, zero_points, axis: axis.map(|n| n as i64) };
        let quantization = Some(Arc::new(quantization));
        ty.map_leaf(|leaf| TensorType { dtype: Some(dtype), quantization, ..leaf.clone() })
    }

    /// Parameters of `dtype` that hold every number that these do. The two types of 8 bits hold
    /// the same ones, and i16 has room for finer steps between them.
    pub fn in_type(&self, dtype: DType) -> Parameters {
        let moved = |zero: &i64| match (self.dtype, dtype) {
            (DType::I8, DType::U8) => zero + 128,
            (DType::U8, DType::I8) => zero - 128,
            (_, DType::I16) => 0,
            _ => *zero,
        };
        let finer = if dtype.bits() > self.dtype.bits() { 128.0 } else { 1.0 };
        let scales = self.scales.iter().map(|scale| scale / finer).collect();
        let zero_points = self.zero_points.iter().map(moved).collect();
        Parameters { dtype, scales, zero_points, axis: self.axis }
    }

    /// Whether the two stand for the same set of numbers.
    pub fn same_grid(&self, other: &Parameters) -> bool {
        self.dtype.bits() == other.dtype.bits() && self.in_type(other.dtype) == *other
    }

    /// Whether all zero points lie in the middle of the type's range.
    pub fn is_symmetric(&self) -> bool {
        self.in_type(DType::I8).zero_points.iter().all(|&zero| zero == 0)
    }

    /// Applies `map` to each element with its scale and zero point, a chunk at a time.
    pub fn mapped(
        &self,
        x: &Tensor,
        dtype: DType,
        map: impl Fn(f64, f32, i64) -> f64,
    ) -> Option<Tensor> {
        let channel_stride = match self.axis {
            Some(axis) => x.shape()[axis + 1..].iter().product(),
            None => x.len(),
        };
        let mut bytes = Vec::with_capacity(dtype.byte_len(x.len())?);
        for chunk in x.chunks() {
            let elements = x.read_f64s(chunk.clone())?.into_iter().zip(chunk.clone());
            let mapped = elements.map(|(element, index)| {
                let channel = index / channel_stride % self.scales.len();
                map(element, self.scales[channel], self.zero_points[channel])
            });
            bytes.extend_from_slice(&Tensor::from_f64s(dtype, &[chunk.len()], mapped)?.bytes());
            x.release(chunk);
        }
        Tensor::from_bytes(dtype, x.shape(), bytes.into()).ok()
    }

    /// Rounds and saturates as QuantizeLinear does.
    pub fn quantize(&self, real: &Tensor) -> Option<Tensor> {
        let (low, high) = self.dtype.integer_range()?;
        self.mapped(real, self.dtype, |real, scale, zero| {
            let steps = f64::from((real as f32 / scale).round_ties_even());
            (steps + zero as f64).clamp(low as f64, high as f64)
        })
    }

    /// The real numbers that `stored` stands for.
    pub fn dequantize(&self, stored: &Tensor) -> Option<Tensor> {
        self.mapped(stored, DType::F32, |stored, scale, zero| {
            (stored - zero as f64) * f64::from(scale)
        })
    }

    /// The same real numbers, stored as [`Parameters::in_type`] says.
    pub fn convert(&self, stored: &Tensor, dtype: DType) -> Option<Tensor> {
        let wanted = self.in_type(dtype);
        let finer = f64::from(self.scales[0] / wanted.scales[0]);
        let shift = wanted.zero_points[0] as f64 - self.zero_points[0] as f64 * finer;
        self.mapped(stored, dtype, |stored, _, _| stored * finer + shift)
    }
}
