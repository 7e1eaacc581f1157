//! Convolutions and fully connected layers on integers.

use graphlathe_ir::{DType, NodeId, Tensor, Type, ValueId, attrs};
use graphlathe_quantize::Parameters;
use graphlathe_rewrite::Matching;
use itertools::Itertools;

use super::sweep::{Sweep, Weight};
use crate::opcode::{Opcode, VALID};
use crate::passes::matchers::sizes;

/// In steps of the result. The kernel's own rounding takes the rest of one step.
const MAX_BIAS_ERROR: f64 = 0.4;

/// A layer with quantized weights.
pub struct Layer {
    node: NodeId,
    opcode: Opcode,
    weights: Weight,
    /// As real numbers.
    bias: Vec<f64>,
}

impl Layer {
    /// `None` unless a kernel takes the weights of `node`.
    pub fn of(sweep: &Sweep<'_>, node: NodeId) -> Option<Layer> {
        let opcode = Opcode::of(&sweep[node])?;
        let [_, weights, bias] = sweep.operands(node).ok()?;
        let weights = sweep.weight(weights)?;
        // LiteRT is silently wrong with weights of 16 bits.
        let has_8_bits = weights.parameters.dtype.bits() == 8;
        let channel_axis = if opcode == Opcode::DEPTHWISE_CONV_2D { 3 } else { 0 };
        if !has_8_bits || weights.parameters.axis.is_some_and(|axis| axis != channel_axis) {
            return None;
        }
        let bias = match sweep.constant(bias) {
            Some(real) => real,
            None => {
                let Weight { data, parameters } = sweep.weight(bias)?;
                parameters.dequantize(&data)?
            }
        };
        Some(Layer { node, opcode, weights, bias: bias.to_f64s()? })
    }

    fn is_per_channel(&self) -> bool {
        self.weights.parameters.axis.is_some()
    }

    /// The type to work in for activations of `dtype`.
    pub fn working_type(&self, dtype: DType) -> Option<DType> {
        // Signed kernels have no zero point for weights.
        let is_symmetric = self.weights.parameters.is_symmetric();
        if dtype == DType::I16 {
            return if is_symmetric { Some(DType::I16) } else { None };
        }
        Some(if !is_symmetric {
            DType::U8
        } else if self.is_per_channel() {
            // LiteRT's unsigned kernels have no scale for each channel.
            DType::I8
        } else if self.opcode == Opcode::FULLY_CONNECTED {
            // onert has no other.
            DType::U8
        } else {
            dtype
        })
    }

    /// The bias in the units of the kernel's sums, unless it is too large for them, or they are so
    /// coarse that its rounding would show in the result.
    fn quantized_bias(&self, input: &Parameters, result: &Parameters) -> Option<Weight> {
        let dtype = if input.dtype == DType::I16 { DType::I64 } else { DType::I32 };
        // The products need the other half of the range. That of 16-bit kernels has 48 bits.
        let limit = 2f64.powi(if dtype == DType::I64 { 46 } else { 30 });
        let max_error = MAX_BIAS_ERROR * f64::from(result.scales[0]);
        let own = &self.weights.parameters;
        let scales = own.scales.iter().map(|scale| scale * input.scales[0]).collect_vec();
        let mut stored = Vec::with_capacity(self.bias.len());
        for (bias, &scale) in self.bias.iter().zip(scales.iter().cycle()) {
            let scale = f64::from(scale);
            let steps = (bias / scale).round();
            let fits = steps.abs() < limit && (steps * scale - bias).abs() <= max_error;
            if !fits {
                return None;
            }
            stored.push(steps);
        }
        let data = Tensor::from_f64s(dtype, &[stored.len()], stored)?;
        let zero_points = vec![0; scales.len()];
        let axis = if self.is_per_channel() { Some(0) } else { None };
        Some(Weight { data, parameters: Parameters { dtype, scales, zero_points, axis } })
    }

    /// Defines `result` as the layer's work on `x`, which is in the working type.
    pub fn define(&self, sweep: &mut Sweep<'_>, x: ValueId, result: ValueId) -> Option<()> {
        let [_, real_weights, real_bias] = sweep.operands(self.node).ok()?;
        let input = Parameters::of_value(sweep, x)?;
        let bias = self.quantized_bias(&input, &Parameters::of_value(sweep, result)?)?;
        let bias = sweep.quantized_constant(real_bias, bias.data, &bias.parameters);

        let Weight { data, parameters } = &self.weights;
        let dtype = if input.dtype == DType::U8 { DType::U8 } else { DType::I8 };
        let mut data = if dtype == parameters.dtype {
            data.clone()
        } else {
            parameters.convert(data, dtype)?
        };
        // onert's FULLY_CONNECTED takes only u8, and is silently wrong with a scale for each channel.
        let as_conv = self.opcode == Opcode::FULLY_CONNECTED
            && self.is_per_channel()
            && input.dtype != DType::I16;
        if as_conv {
            data = data.reshaped(&[data.shape()[0], 1, 1, data.shape()[1]])?;
        }
        let weights = sweep.quantized_constant(real_weights, data, &parameters.in_type(dtype));

        let mut attributes = sweep[self.node].attributes().to_vec();
        if !as_conv {
            sweep.define(self.opcode, &[x, weights, bias], attributes, &[result]);
            return Some(());
        }
        let image = image_like(sweep, x)?;
        let product = image_like(sweep, result)?;
        sweep.copy(x, image)?;
        attributes.extend(attrs![padding = VALID, strides = vec![1, 1]]);
        sweep.define(Opcode::CONV_2D, &[image, weights, bias], attributes, &[product]);
        sweep.copy(product, result)
    }
}

/// A new value for the rows of a stored `matrix`, as one line of pixels.
fn image_like(sweep: &mut Sweep<'_>, matrix: ValueId) -> Option<ValueId> {
    let shape = [vec![1, 1], sizes(sweep, matrix).ok()?].concat();
    let parameters = Parameters::of_value(sweep, matrix)?;
    Some(sweep.new_value(matrix, parameters.typed(&Type::tensor(parameters.dtype, shape))))
}
