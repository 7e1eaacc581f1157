//! Rounded weights as constants, and the nodes that make floats of them again.

use graphlathe_ir::{DType, Graph, NodeBuilder, Place, Tensor, ValueId, name, op};
use graphlathe_quantize::Weights;
use graphlathe_rewrite::{Error, QuantizedActivations, QuantizedKernels};
use itertools::izip;

use super::nodes::{add_nodes, transposed};
use crate::quantization::fitted::Codes;
use crate::quantization::form::Form;
use crate::quantization::unit::Matrix;

/// `codes` for a weight whose outputs a fold has multiplied by `factors`.
pub(super) fn with_factors(codes: &Codes, factors: Option<&Vec<f32>>) -> Codes {
    let Codes { codes, mut scales, mut correction } = codes.clone();
    if let Some(factors) = factors {
        scales = scales.scaled(factors, scales.shape()[1]).unwrap_or(scales);
        izip!(&mut correction, factors).for_each(|(correction, factor)| *correction *= factor);
    }
    Codes { codes, scales, correction }
}

pub(super) fn store_in_fp16(graph: &mut Graph, matrix: &Matrix) -> Result<(), Error> {
    let narrow = graph.constant(matrix.value).and_then(|weight| weight.converted(DType::F16));
    let Some(narrow) = narrow else { return Ok(()) };
    let narrow = add_constant(graph, matrix, "fp16", narrow);
    replace(graph, matrix, |builder| op!(builder, Cast(narrow; to = DType::F32)))
}

fn add_constant(graph: &mut Graph, matrix: &Matrix, suffix: &str, tensor: Tensor) -> ValueId {
    let name = name!("{}_{suffix}", graph[matrix.value].name);
    graph.add_constant(graph[matrix.value].block(), name, tensor)
}

/// Has all that still reads the weight read what `build` computes from constants.
fn replace(
    graph: &mut Graph,
    matrix: &Matrix,
    build: impl FnOnce(&mut NodeBuilder<'_>) -> ValueId,
) -> Result<(), Error> {
    let Some(first) = matrix.readers().next() else { return Ok(()) };
    let block = graph[matrix.value].block();
    let is_only_reader = graph.only_consumer(matrix.value) == Some(first);
    let is_near = is_only_reader && graph[first].block() == block;
    let place = if is_near { Place::Before(first) } else { Place::Start(block) };
    let floats = add_nodes(graph, place, first, build)?;
    graph.replace_uses(matrix.value, floats);
    Ok(())
}

/// The constants of one rounded matrix.
pub(super) struct Stored<'a> {
    matrix: &'a Matrix,
    pub kernels: &'a QuantizedKernels,
    pub form: Form,
    pub codes: ValueId,
    /// One for each output, or a matrix of them for blocks.
    pub scales: ValueId,
    /// The axis of `codes` that counts the outputs.
    pub output_axis: usize,
}

impl<'a> Stored<'a> {
    pub fn add(
        graph: &mut Graph,
        matrix: &'a Matrix,
        form: Form,
        Codes { codes, scales, .. }: &Codes,
        kernels: &'a QuantizedKernels,
    ) -> Stored<'a> {
        let weights = &matrix.weights;
        let is_packed_for_ort = form.has_blocks() && kernels.has_ort_weights;
        // A table keeps its rows, and the runtime transposes it as it loads it.
        let is_for_product = form.is_dynamic() && matrix.lookups.is_empty();
        let outputs_last = (weights.outputs_last || is_for_product) && !is_packed_for_ort;
        let (mut codes, mut scales) = (codes.clone(), scales.clone());
        if !form.has_blocks() {
            codes = if outputs_last { transposed(&codes) } else { as_kernel(weights, codes) };
            scales = scales.reshaped(&[weights.outputs]).unwrap_or(scales);
        } else if outputs_last {
            scales = transposed(&scales);
        }
        let codes = add_constant(graph, matrix, "quantized", codes);
        let scales = add_constant(graph, matrix, "scales", scales);
        Stored { matrix, kernels, form, codes, scales, output_axis: usize::from(outputs_last) }
    }

    pub fn weights(&self) -> &Weights {
        &self.matrix.weights
    }

    /// Whether it is in the layout of MatMulNBits and GatherBlockQuantized.
    pub fn is_packed_for_ort(&self) -> bool {
        self.form.has_blocks() && self.kernels.has_ort_weights
    }

    /// Whether rows can be picked before they become floats.
    pub fn can_be_gathered(&self) -> bool {
        let needs_dequantizer = self.kernels.activations == QuantizedActivations::FixedOperands;
        let is_fp8 = matches!(self.form, Form::Fp8Static | Form::Fp8Weights);
        self.is_packed_for_ort() || !(self.form.has_blocks() || needs_dequantizer || is_fp8)
    }

    /// Has the readers of the old weight read these numbers, as floats.
    pub fn replace_weight(&self, graph: &mut Graph) -> Result<(), Error> {
        let shape = self.weights().tensor().shape();
        replace(graph, self.matrix, |builder| {
            let floats = self.dequantize(builder);
            if builder[floats].ty.fixed_shape().as_deref() == Some(shape) {
                return floats;
            }
            op!(builder, Reshape(floats, shape.iter().map(|&size| size as i64).collect::<Vec<_>>()))
        })
    }

    fn dequantize(&self, builder: &mut NodeBuilder<'_>) -> ValueId {
        let Stored { codes, scales, output_axis, form, kernels, .. } = *self;
        if form.has_blocks() {
            let (axis, size) = (1 - output_axis as i64, kernels.block_size as i64);
            return op!(builder, DequantizeLinear(codes, scales; axis = axis, block_size = size));
        }
        // ONNX Runtime would compute a DequantizeLinear on every run.
        if kernels.has_ort_weights && !form.is_static() {
            let mut shape = vec![1; builder[codes].ty.rank().unwrap_or(2)];
            shape[output_axis] = self.weights().outputs;
            let factors = builder.constant(scales).and_then(|scales| scales.reshaped(&shape));
            let factors = factors.map_or(scales, |factors| builder.add_constant(factors));
            return op!(builder, Mul(op!(builder, Cast(codes; to = DType::F32)), factors));
        }
        // Runtimes only match the pattern of a quantized layer if its zero point is given.
        let count = self.weights().outputs;
        let dtype = builder[codes].ty.dtype().unwrap_or(DType::I8);
        let zeros = Tensor::from_bytes(dtype, &[count], vec![0; count].into()).ok();
        let zeros = zeros.map(|zeros| builder.add_constant(zeros));
        op!(builder, DequantizeLinear(codes, scales, zeros; axis = output_axis as i64))
    }
}

/// Codes in the order of the sums, in the shape of a convolution's kernel if they are of one.
fn as_kernel(weights: &Weights, codes: Tensor) -> Tensor {
    let shape = weights.tensor().shape();
    if shape[0] != weights.outputs {
        return codes;
    }
    let Weights { outputs, channels, taps, .. } = *weights;
    let strides = [weights.depth() as isize, 1, channels as isize];
    let reordered = if taps == 1 {
        Some(codes.clone())
    } else {
        codes.strided(&[outputs, channels, taps], 0, &strides)
    };
    reordered.and_then(|kernel| kernel.reshaped(shape)).unwrap_or(codes)
}
