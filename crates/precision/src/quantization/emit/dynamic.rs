//! The products that ONNX Runtime computes in integers with scales from run time.

use graphlathe_ir::{Graph, NodeBuilder, Op, Place, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::Error;

use super::nodes::{add_nodes, shaped_like, take_over};
use super::weights::Stored;
use crate::quantization::layer::Layer;

/// The scale of a row of zeros.
const MIN_SCALE: f64 = 1e-30;
/// Lets MatMulNBits quantize its input, a block at a time.
const INT8_ACCURACY: i64 = 4;

/// A quantized input.
#[derive(Clone, Copy)]
pub(super) struct Bytes {
    codes: ValueId,
    scale: ValueId,
    zero_point: ValueId,
    /// Whether each row has its own scale. The kernel applies those last, and so cannot add a bias.
    is_per_token: bool,
}

pub(super) fn per_tensor(builder: &mut NodeBuilder<'_>, x: ValueId) -> Bytes {
    let results = builder.emit_results(Op::DynamicQuantizeLinear, vec![x.into()], attrs![], 3);
    Bytes { codes: results[0], scale: results[1], zero_point: results[2], is_per_token: false }
}

/// Each row gets the least scale with which it fits on both sides of `zero_point`.
pub(super) fn per_token(builder: &mut NodeBuilder<'_>, x: ValueId, zero_point: u8) -> Bytes {
    let [below, above] = [zero_point, u8::MAX - zero_point].map(f64::from);
    let for_high = op!(builder, Mul(op!(builder, ReduceMax(x, [-1])), 1.0 / above));
    let for_low = op!(builder, Mul(op!(builder, ReduceMin(x, [-1])), -1.0 / below));
    let scale = op!(builder, Max(for_high, for_low, MIN_SCALE));

    let zero_point = builder.add_constant(Tensor::scalar(zero_point));
    let rows = op!(builder, Flatten(x; axis = -1));
    let scales = op!(builder, Reshape(scale, [-1]));
    let zero_points = op!(builder, Expand(zero_point, op!(builder, Shape(scales))));
    let codes = op!(builder, QuantizeLinear(rows, scales, zero_points; axis = 0));
    Bytes { codes: shaped_like(builder, codes, x), scale, zero_point, is_per_token: true }
}

pub(super) fn multiply(
    graph: &mut Graph,
    layer: &Layer,
    x: Bytes,
    weights: &Stored<'_>,
    bias: Option<Vec<f32>>,
) -> Result<(), Error> {
    replace_layer(graph, layer, bias, !x.is_per_token, |builder, bias| {
        let mut codes = weights.codes;
        if weights.output_axis == 0 {
            codes = op!(builder, Transpose(codes; perm = vec![1, 0]));
        }
        let (scales, no_zero_point) = (weights.scales, None);
        op!(
            builder,
            MsMatMulIntegerToFloat(
                x.codes,
                codes,
                x.scale,
                scales,
                x.zero_point,
                no_zero_point,
                bias
            )
        )
    })
}

pub(super) fn multiply_blocks(
    graph: &mut Graph,
    layer: &Layer,
    x: ValueId,
    weights: &Stored<'_>,
    bias: Option<Vec<f32>>,
) -> Result<(), Error> {
    let (outputs, depth) = (weights.weights().outputs as i64, weights.weights().depth() as i64);
    let (bits, size) = (weights.form.bits() as i64, weights.kernels.block_size as i64);
    // Only the CPU has a kernel that quantizes the input, and there it is the fast one.
    let accuracy = if weights.kernels.rest_in_fp16 { 0 } else { INT8_ACCURACY };
    replace_layer(graph, layer, bias, false, |builder, _| {
        let blocks = op!(builder, Reshape(weights.codes, [outputs, depth / size, size * bits / 8]));
        op!(builder, MsMatMulNBits(x, blocks, weights.scales;
            K = depth, N = outputs, accuracy_level = accuracy, bits = bits, block_size = size))
    })
}

/// Has the node that `product` adds do the layer's work. It is given the bias if it `takes_bias`.
fn replace_layer(
    graph: &mut Graph,
    layer: &Layer,
    bias: Option<Vec<f32>>,
    takes_bias: bool,
    product: impl FnOnce(&mut NodeBuilder<'_>, Option<ValueId>) -> ValueId,
) -> Result<(), Error> {
    let (product, result) = add_nodes(graph, Place::After(layer.node), layer.node, |builder| {
        let bias = bias.map(|bias| builder.add_constant(Tensor::vector(&bias)));
        let product = product(builder, bias.filter(|_| takes_bias));
        match bias {
            Some(bias) if !takes_bias => (product, op!(builder, Add(product, bias))),
            _ => (product, product),
        }
    })?;
    if let Some(node) = graph.producer(product) {
        graph[node].name = graph[layer.node].name.clone();
    }
    take_over(graph, layer.result, result);
    Ok(())
}
