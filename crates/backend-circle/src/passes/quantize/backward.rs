//! Carries parameters back through data movement. Rounding its operands as its result will be
//! rounded changes nothing, and lets it and the operators before it work on integers.

use graphlathe_ir::{DType, Graph, NodeId, Op, Place, Use, ValueId, attrs, name};
use graphlathe_quantize::Parameters;
use graphlathe_rewrite::Matching;
use itertools::Itertools;

use super::kernels::{Kind, Literal, activations, literal, sole_source};
use super::parameters::parameters_of;

/// Starts from each QuantizeLinear in `pending`, and goes on from those that it adds.
pub fn propagate(graph: &mut Graph, mut pending: Vec<NodeId>) {
    while let Some(quantize) = pending.pop() {
        if graph[quantize].kind() == Op::QuantizeLinear
            && let Some(moved) = graph[quantize].input(0)
            && let Ok(wanted) = parameters_of(graph, quantize)
            && wanted.axis.is_none()
            && let Some(movement) = sole_source(graph, moved, |kind| kind == Kind::Moves)
        {
            for (index, real) in activations(&graph[movement]) {
                if !is_rounded(graph, real, &wanted) {
                    let stored =
                        round_operand(graph, movement, index, real, quantize, wanted.dtype);
                    pending.extend(graph.producer(stored));
                }
            }
            round_literal(graph, movement, &wanted);
        }
    }
}

/// Whether `real` is dequantized from the numbers that `wanted` can hold.
fn is_rounded(graph: &Graph, real: ValueId, wanted: &Parameters) -> bool {
    let Some(dequantize) = graph.made_by(real, Op::DequantizeLinear) else { return false };
    parameters_of(graph, dequantize).is_ok_and(|own| own.same_grid(wanted))
}

/// Sends `real`, the input of `user` at `index`, through a copy of `quantize` and back. Gives the
/// stored value between the two.
fn round_operand(
    graph: &mut Graph,
    user: NodeId,
    index: usize,
    real: ValueId,
    quantize: NodeId,
    dtype: DType,
) -> ValueId {
    let place = Place::Before(user);
    let label = graph[real].name.clone();
    let ty = graph[real].ty.clone();
    let mut operands = graph[quantize].operands().collect_vec();

    operands[0] = real;
    let result = (name!("{label}/quantized"), ty.with_dtype(dtype));
    let stored =
        graph.add_op(place, Op::QuantizeLinear, &operands, attrs![output_dtype = dtype], result);

    operands[0] = stored;
    let result = (name!("{label}/rounded"), ty);
    let rounded = graph.add_op(place, Op::DequantizeLinear, &operands, Vec::new(), result);
    graph.set_use(Use::by_node(user, index), rounded);
    stored
}

fn round_literal(graph: &mut Graph, node: NodeId, wanted: &Parameters) {
    if let Some(Literal { index, data }) = literal(graph, node)
        && let Some(old) = graph[node].input(index)
        && let Some(stored) = wanted.quantize(&data)
        && let Some(rounded) = wanted.dequantize(&stored)
    {
        let name = name!("{}/rounded", graph[old].name);
        let rounded = graph.add_constant(Graph::MAIN, name, rounded);
        graph.set_use(Use::by_node(node, index), rounded);
    }
}
