//! The order of nodes, outputs that nothing produces, and fields that rewrites would invalidate.

use graphlathe_ir::verify::{Diagnostic, Diagnostics};
use graphlathe_ir::{Graph, Model, Notes, Source};
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;

use crate::refusal::{Refusal, quoted};

/// Puts the nodes of every graph in topological order. Fails on a cycle.
pub fn sort(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    for graph in model.graphs_mut() {
        let moved = graph.sort().map_err(|cycle| {
            Diagnostics(vec![Diagnostic::at(graph, cycle[0], "it is part of a cycle")])
        })?;
        context.count("sort", moved.into());
    }
    Ok(())
}

/// Removes the outputs that are not a result, an input or a weight. Fails if none would be left.
pub fn prune_outputs(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    let outputs = graph.outputs().iter().map(|port| port.value());
    let missing = outputs.filter(|&value| graph[value].source() == Source::Missing).collect_vec();
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.iter().map(|&value| graph[value].name.clone()).collect_vec();
    if missing.len() == graph.outputs().len() {
        return Err(Refusal::NoConnectedOutput { outputs: names }.into());
    }
    graph.retain_outputs(Graph::MAIN, |_, value| value.source() != Source::Missing);
    context.count("prune-outputs", missing.len());
    context.note(format!("outputs that nothing produces are left out: {}", quoted(&names)));
    for value in missing {
        graph.remove_value(value);
    }
    Ok(())
}

/// Drops the fields that the IR only carries along. They refer to values by name, and rewrites
/// would leave those references dangling.
pub(crate) fn drop_carried(model: &mut Model, context: &mut Context<'_>) {
    let mut has_dropped = false;
    let mut clear = |notes: &mut Notes| {
        has_dropped |= !notes.carried.is_empty();
        notes.carried = Default::default();
    };
    clear(&mut model.info.notes);
    for graph in model.graphs_mut() {
        for block in graph.blocks() {
            clear(&mut graph[block].notes);
        }
        for node in graph.walk() {
            if let Some(notes) = &mut graph[node].notes {
                clear(notes);
            }
        }
    }
    if has_dropped {
        context.note(
            "dropped training graphs, sharding or quantization annotations, \
            which describe the original's values",
        );
    }
}
