//! Convolutions and fully connected layers on integers.

use graphlathe_ir::{DType, Graph, Tensor, Type, ValueId, attrs};
use itertools::Itertools;

use super::{Builder, Parameters};
use crate::passes::dialect;
use crate::passes::emit::sizes;

/// In steps of the result. The kernel's own rounding takes the rest of one step.
const MAX_BIAS_ERROR: f64 = 0.4;

/// The quantized weights and the real bias of a layer.
pub struct Layer {
    weights: Tensor,
    parameters: Parameters,
    bias: Vec<f64>,
}

impl Layer {
    /// That of the builder's anchor, if a kernel takes its weights. LiteRT is silently wrong with
    /// weights of 16 bits.
    pub fn of(builder: &Builder<'_>) -> Option<Layer> {
        let (graph, node): (&Graph, _) = (builder.graph, &builder.graph[builder.anchor]);
        let (weights, parameters) = builder.weight(node.input(1)?)?;
        let channels = if node.op.name() == "DEPTHWISE_CONV_2D" { 3 } else { 0 };
        let real = || builder.weight(node.input(2)?).and_then(|(data, own)| own.dequantize(&data));
        let bias = graph.constant(node.input(2)?).or_else(real)?.to_f64s()?;
        let fits =
            parameters.dtype.bits() == 8 && parameters.axis.is_none_or(|axis| axis == channels);
        fits.then_some(Layer { weights, parameters, bias })
    }

    /// The type to work in for activations of `dtype`. Signed kernels have no zero point for weights,
    /// and LiteRT's unsigned ones have no scale for each channel.
    pub fn working_type(&self, op: &str, dtype: DType) -> Option<DType> {
        let (symmetric, per_tensor) =
            (self.parameters.is_symmetric(), self.parameters.axis.is_none());
        match dtype {
            DType::I16 => symmetric.then_some(DType::I16),
            _ if !symmetric || (per_tensor && op == "FULLY_CONNECTED") => Some(DType::U8),
            _ if per_tensor => Some(dtype),
            _ => Some(DType::I8),
        }
    }

    /// The bias in the units of the kernel's sums, unless it is too large for them, or they are so
    /// coarse that its rounding would show in the result.
    fn quantized_bias(
        &self,
        input: &Parameters,
        result: &Parameters,
    ) -> Option<(Tensor, Parameters)> {
        let dtype = if input.dtype == DType::I16 { DType::I64 } else { DType::I32 };
        let scales =
            self.parameters.scales.iter().map(|scale| scale * input.scales[0]).collect_vec();
        let scaled = || self.bias.iter().zip(scales.iter().cycle().map(|&scale| f64::from(scale)));
        let steps = scaled().map(|(bias, scale)| (bias / scale).round()).collect_vec();
        // The products need the other half of the range. That of 16-bit kernels has 48 bits.
        let limit = 2f64.powi(if dtype == DType::I64 { 46 } else { 30 });
        let slack = MAX_BIAS_ERROR * f64::from(result.scales[0]);
        let fits = scaled().zip(&steps).all(|((bias, scale), steps)| {
            steps.abs() < limit && (steps * scale - bias).abs() <= slack
        });
        let data = Tensor::from_f64s(dtype, &[steps.len()], steps).filter(|_| fits)?;
        let (zero_points, axis) = (vec![0; scales.len()], self.parameters.axis.map(|_| 0));
        Some((data, Parameters { dtype, scales, zero_points, axis }))
    }

    /// Defines `result` as the anchor's work on `x`, which is in the working type.
    pub fn emit(&self, builder: &mut Builder<'_>, x: ValueId, result: ValueId) -> Option<()> {
        let (node, input) =
            (builder.graph[builder.anchor].clone(), Parameters::on(builder.graph, x)?);
        let op = dialect::name(builder.graph, builder.anchor);
        let (data, parameters) =
            self.quantized_bias(&input, &Parameters::on(builder.graph, result)?)?;
        let bias = builder.constant(node.input(2)?, data, Some(&parameters));
        let dtype = if input.dtype == DType::U8 { DType::U8 } else { DType::I8 };
        let mut data = match dtype == self.parameters.dtype {
            true => self.weights.clone(),
            false => self.parameters.convert(&self.weights, dtype)?,
        };
        // onert's FULLY_CONNECTED takes only u8, and is silently wrong with a scale for each channel.
        let as_conv =
            op == "FULLY_CONNECTED" && self.parameters.axis.is_some() && input.dtype != DType::I16;
        if as_conv {
            data = data.reshaped(&[data.shape()[0], 1, 1, data.shape()[1]])?;
        }
        let weights = builder.constant(node.input(1)?, data, Some(&self.parameters.in_type(dtype)));
        if !as_conv {
            builder.emit(op, &[x, weights, bias], node.attributes().to_vec(), &[result]);
            return Some(());
        }
        let [pixels, product] = [x, result].map(|matrix| {
            let shape = [vec![1, 1], sizes(builder.graph, matrix).ok()?].concat();
            let parameters = Parameters::on(builder.graph, matrix)?;
            Some(builder.value(matrix, parameters.typed(&Type::tensor(dtype, shape))))
        });
        let pixels = builder.copy(x, pixels?)?;
        let window = attrs![padding = "VALID", strides = vec![1, 1]];
        builder.emit(
            "CONV_2D",
            &[pixels, weights, bias],
            [node.attributes(), &window].concat(),
            &[product?],
        );
        builder.copy(product?, result).map(drop)
    }
}
