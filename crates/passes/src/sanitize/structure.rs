//! The order of nodes, and outputs that lead nowhere.

use graphlathe_ir::verify::{Diagnostic, Diagnostics};
use graphlathe_ir::{Graph, Model, Source};
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;

pub fn sort(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    for graph in model.graphs_mut() {
        let moved = graph.sort();
        let moved = moved.map_err(|cycle| {
            Diagnostics(vec![Diagnostic::at(graph, cycle[0], "it is part of a cycle")])
        })?;
        context.count("sort", moved.into());
    }
    Ok(())
}

/// An output that is an input or a weight is connected.
pub fn prune_outputs(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    let outputs = graph.outputs().iter().map(|port| port.value());
    let missing = outputs.filter(|&value| graph[value].source() == Source::Missing).collect_vec();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.iter().map(|&value| format!("{:?}", graph[value].name)).join(", ");
    if missing.len() == graph.outputs().len() {
        return Err(Error::Refused(format!(
            "nothing produces any of the model's outputs: {names}"
        )));
    }
    graph.retain_outputs(Graph::MAIN, |_, value| value.source() != Source::Missing);
    context.count("prune-outputs", missing.len());
    context.note(format!("outputs that nothing produces are left out: {names}"));
    missing.into_iter().for_each(|value| graph.remove_value(value));
    Ok(())
}

/// Drops the fields that the IR only carries along: they name values, and rewrites would leave them dangling.
pub fn drop_carried(model: &mut Model, context: &mut Context<'_>) {
    let mut dropped = !std::mem::take(&mut model.info.notes.carried).is_empty();
    for graph in model.graphs_mut() {
        for block in graph.blocks() {
            dropped |= !std::mem::take(&mut graph[block].notes.carried).is_empty();
        }
        for node in graph.walk() {
            dropped |= graph[node]
                .notes
                .as_mut()
                .is_some_and(|notes| !std::mem::take(&mut notes.carried).is_empty());
        }
    }
    if dropped {
        context.note("dropped training graphs, sharding or quantization annotations, which describe the original's values");
    }
}
