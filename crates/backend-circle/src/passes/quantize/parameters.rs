//! How real numbers are stored as integers.

use std::sync::Arc;

use graphlathe_ir::{DType, Graph, NodeId, Op, Quantization, Tensor, TensorType, Type, ValueId};
use graphlathe_rewrite::bounds::is_weight;
use graphlathe_rewrite::{Matching, OrDecline, Rewrite, matches};

use crate::passes::matchers::sizes;

/// `real = scale * (stored - zero_point)`, for a whole tensor or for each slice along `axis`.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    pub dtype: DType,
    pub scales: Vec<f32>,
    pub zero_points: Vec<i64>,
    pub axis: Option<usize>,
}

impl Parameters {
    pub fn per_tensor(dtype: DType, scale: f32, zero_point: i64) -> Parameters {
        Parameters { dtype, scales: vec![scale], zero_points: vec![zero_point], axis: None }
    }

    /// Those of a QuantizeLinear or DequantizeLinear, if a tensor of Circle can carry them.
    pub fn of_node(graph: &Graph, id: NodeId) -> Rewrite<Parameters> {
        let node = &graph[id];
        matches(matches!(node.kind(), Op::DequantizeLinear | Op::QuantizeLinear))?;
        let [x, scale] = graph.operands(id)?;
        let y = graph.result(id)?;
        let [stored, real] = if node.kind() == Op::QuantizeLinear { [y, x] } else { [x, y] };
        let dtype = graph.dtype(stored)?;
        let shape = sizes(graph, x)?;
        let scales = graph.constant(scale).or_no_match()?.to_vec::<f32>().or_no_match()?;
        let zero_points = match node.input(2) {
            Some(zero_points) => graph.ints(zero_points).or_no_match()?,
            None => vec![0; scales.len()],
        };
        matches(zero_points.len() == scales.len())?;
        let axis = match scales.len() {
            1 => None,
            _ => Some(graph.axis(x, node.int("axis").or_no_match()?)? as usize),
        };

        // Only a weight may have a scale for each channel.
        if let Some(axis) = axis {
            matches(is_weight(graph, x) && shape.get(axis) == Some(&(scales.len() as i64)))?;
        }
        let circle_has_type = match dtype {
            DType::I8 | DType::U8 => true,
            DType::I16 => zero_points.iter().all(|&zero| zero == 0),
            _ => false,
        };
        matches(circle_has_type && node.int("block_size") == Some(0))?;
        matches(graph.dtype(real)? == DType::F32)?;
        matches(scales.iter().all(|scale| scale.is_normal() && *scale > 0.0))?;
        Ok(Parameters { dtype, scales, zero_points, axis })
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
