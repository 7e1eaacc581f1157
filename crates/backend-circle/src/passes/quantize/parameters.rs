//! The quantization parameters that a tensor of Circle can carry.

use graphlathe_ir::{DType, Graph, NodeId, Op};
use graphlathe_quantize::Parameters;
use graphlathe_rewrite::bounds::is_weight;
use graphlathe_rewrite::{Matching, OrDecline, Rewrite, matches};

use crate::passes::matchers::sizes;

/// The parameters of a QuantizeLinear or DequantizeLinear, if a tensor of Circle can carry them.
pub fn parameters_of(graph: &Graph, id: NodeId) -> Rewrite<Parameters> {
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
