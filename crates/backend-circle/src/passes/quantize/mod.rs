//! Folds QuantizeLinear and DequantizeLinear into the types of tensors.
//!
//! First each QuantizeLinear is repeated before the data movement that leads to it, which changes
//! no result. Then one sweep carries each DequantizeLinear forward through data movement, and puts
//! an operator on integers wherever one stands between the two. Any other operator stays in f32
//! between DEQUANTIZE and QUANTIZE, so the result computes what the model says.
//!
//! As in TFLite, a *real* value is a float, and a *stored* one the integer that stands for it.

mod backward;
mod conversions;
mod kernels;
mod layer;
mod operators;
mod parameters;
mod sweep;

use graphlathe_ir::{Graph, Model, Node, NodeId, Op};
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;

use crate::opcode::Opcode;
use crate::passes::refusal::Refusal;
pub use parameters::parameters_of;
use sweep::{RULE, Sweep};

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    let converts = |&node: &NodeId| {
        matches!(
            graph[node].kind(),
            Op::DequantizeLinear | Op::DynamicQuantizeLinear | Op::QuantizeLinear
        )
    };
    let conversions = graph.nodes(Graph::MAIN).filter(converts).collect_vec();
    let Some(&first) = conversions.first() else { return Ok(()) };
    context.count(RULE, conversions.len());
    backward::propagate(graph, conversions);

    let nodes = graph.nodes(Graph::MAIN).collect_vec();
    let mut sweep = Sweep::new(graph, first);
    for node in nodes {
        sweep.move_to(node);
        let outcome = match sweep[node].kind() {
            Op::DequantizeLinear => conversions::dequantize(&mut sweep, node),
            Op::QuantizeLinear => conversions::quantize(&mut sweep, node),
            _ => {
                // A node that cannot move stored values goes on moving real ones.
                operators::move_stored(&mut sweep, node);
                continue;
            }
        };
        if outcome.is_none() {
            return Err(Refusal::Quantization { node: sweep.describe(node) }.into());
        }
    }
    remove_dead(graph);
    note_float_operators(graph, context);
    Ok(())
}

/// Names the operators that stand between a DEQUANTIZE and a QUANTIZE.
fn note_float_operators(graph: &Graph, context: &mut Context<'_>) {
    let is_dequantized = |value| Opcode::DEQUANTIZE.producing(graph, value).is_some();
    let quantizes = |user: NodeId| Opcode::of(&graph[user]) == Some(Opcode::QUANTIZE);
    let is_between = |node: &&Node| {
        node.operands().any(is_dequantized)
            && node.results().flat_map(|result| graph.consumers(result)).any(quantizes)
    };
    let nodes = graph.nodes(Graph::MAIN).map(|node| &graph[node]);
    let names = nodes.filter(is_between).filter_map(Opcode::of).unique().join(", ");
    if !names.is_empty() {
        context.note(format!("some of these stay in f32 between quantized tensors: {names}"));
    }
}
