//! Turns Constant nodes into weights, so that rules see one form of constant.

use graphlathe_ir::{Graph, Model, Name, Notes, Weight};
use graphlathe_rewrite::{Context, Error};

/// Also removes the weights of a model from before IR version 4 from its inputs.
pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    if model.info.ir_version < 4 {
        // Weights had to be listed as inputs then, and could not be overridden.
        for block in graph.blocks() {
            graph.retain_inputs(block, |_, input| input.weight.is_none());
        }
        model.info.ir_version = 4;
    }
    let mut count = 0;
    for node in graph.walk() {
        let Some(tensor) = graph[node].constant() else { continue };
        let Some(value) = graph[node].output(0) else { continue };
        // A subgraph's outputs must come from nodes.
        if graph[value].block() != Graph::MAIN && graph.is_output(value) {
            continue;
        }
        let unlabelled = tensor.with_label(Name::default(), Notes::default());
        graph.set_weight(value, Weight::Dense(unlabelled));
        graph.remove_node(node);
        count += 1;
    }
    context.count("constants-to-weights", count);
    Ok(())
}
