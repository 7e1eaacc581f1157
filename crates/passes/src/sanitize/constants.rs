//! One spelling for constants: weights.

use graphlathe_ir::{Graph, Model, Name, Notes, Weight};
use graphlathe_rewrite::{Context, Error};

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    if model.info.ir_version < 4 {
        // Weights had to be listed as inputs then, and could not be overridden.
        graph
            .blocks()
            .into_iter()
            .for_each(|block| graph.retain_inputs(block, |_, input| input.weight.is_none()));
        model.info.ir_version = 4;
    }
    let mut count = 0;
    for node in graph.walk() {
        let Some((value, tensor)) = graph[node].output(0).zip(graph[node].constant()) else {
            continue;
        };
        // A subgraph's outputs must come from nodes.
        if graph[value].block() == Graph::MAIN || !graph.is_output(value) {
            graph.set_weight(
                value,
                Weight::Dense(tensor.with_label(Name::default(), Notes::default())),
            );
            graph.remove_node(node);
            count += 1;
        }
    }
    context.count("constants-to-weights", count);
    Ok(())
}
