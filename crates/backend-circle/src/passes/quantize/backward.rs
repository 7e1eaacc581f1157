//! Carries parameters back through data movement. Rounding its operands as its result will be
//! rounded changes nothing, and lets it and the operators before it work on integers.

use graphlathe_ir::{Graph, NodeId, Op, Operator, Place, Use, ValueId, attrs, name};
use graphlathe_rewrite::Matching;
use itertools::Itertools;

use super::Parameters;
use super::kernels::{Kind, activations, literal, sole_source};

pub fn propagate(graph: &mut Graph, mut markers: Vec<NodeId>) {
    while let Some(marker) = markers.pop() {
        let Some((node, wanted)) = movement_before(graph, marker) else { continue };
        for (index, real) in activations(graph, node) {
            let source = graph.made_by(real, Op::DequantizeLinear);
            let own = source.and_then(|source| Parameters::of(graph, source).ok());
            if own.is_none_or(|own| !own.same_grid(&wanted)) {
                let (quantize, rounded) = round(graph, real, marker, node, &wanted);
                graph.set_use(Use::by_node(node, index), rounded);
                markers.extend(quantize);
            }
        }
        round_literal(graph, node, &wanted);
    }
}

/// The data movement whose result only the QuantizeLinear `marker` reads, and how that rounds.
fn movement_before(graph: &Graph, marker: NodeId) -> Option<(NodeId, Parameters)> {
    let moved = graph[marker].input(0).filter(|_| graph[marker].kind() == Op::QuantizeLinear)?;
    let wanted = Parameters::of(graph, marker).ok().filter(|wanted| wanted.axis.is_none())?;
    Some((sole_source(graph, moved, |kind| kind == Kind::Moves)?, wanted))
}

/// `real` rounded as `marker` does it, before `user`, and the QuantizeLinear that is added for it.
fn round(
    graph: &mut Graph,
    real: ValueId,
    marker: NodeId,
    user: NodeId,
    wanted: &Parameters,
) -> (Option<NodeId>, ValueId) {
    let (place, label, ty) =
        (Place::Before(user), graph[real].name.clone(), graph[real].ty.clone());
    let mut operands = graph[marker].operands().collect_vec();
    let mut add = |op: Op, x: ValueId, attributes, result| {
        operands[0] = x;
        graph.add_op(place, Operator::from(op), &operands, attributes, result)
    };
    let stored = (name!("{label}/quantized"), ty.with_dtype(wanted.dtype));
    let stored = add(Op::QuantizeLinear, real, attrs![output_dtype = wanted.dtype], stored);
    let rounded = add(Op::DequantizeLinear, stored, Vec::new(), (name!("{label}/rounded"), ty));
    (graph.producer(stored), rounded)
}

fn round_literal(graph: &mut Graph, node: NodeId, wanted: &Parameters) -> Option<()> {
    let (index, real) = literal(graph, node)?;
    let name = name!("{}/rounded", graph[graph[node].input(index)?].name);
    let rounded = wanted.dequantize(&wanted.quantize(&real)?)?;
    let rounded = graph.add_constant(Graph::MAIN, name, rounded);
    graph.set_use(Use::by_node(node, index), rounded);
    Some(())
}
