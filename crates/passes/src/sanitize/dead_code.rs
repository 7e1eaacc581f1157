//! Removal of what no output needs. Inputs stay, used or not.

use graphlathe_ir::{BlockId, Graph, Model, NodeId, Source};
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;
use rustc_hash::FxHashSet;

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let removed = remove_functions(model) + model.graphs_mut().map(remove_dead).sum::<usize>();
    context.count("remove-dead", removed);
    Ok(())
}

/// Returns how many nodes and constants it removed.
pub fn remove_dead(graph: &mut Graph) -> usize {
    let removed = remove_dead_among(graph, Graph::MAIN);
    let unused = graph.values().filter(|&value| {
        graph[value].source() == Source::Constant && graph[value].uses().is_empty()
    });
    let unused: Vec<_> = unused.collect();
    unused.iter().for_each(|&value| graph.remove_value(value));
    removed + unused.len()
}

/// Removes the nodes of `block` and its subgraphs whose results are unused, and says how many.
pub fn remove_dead_among(graph: &mut Graph, block: BlockId) -> usize {
    let mut pending = Vec::new();
    graph.walk_into(block, &mut pending);
    let mut removed = 0;
    while let Some(node) = pending.pop() {
        if is_dead(graph, node) {
            let producers =
                graph.dependencies(node).into_iter().filter_map(|value| graph.producer(value));
            pending.extend(
                producers.filter(|&other| graph.ancestors(graph[other].block()).contains(&block)),
            );
            graph.remove_node(node);
            removed += 1;
        }
    }
    removed
}

fn is_dead(graph: &Graph, node: NodeId) -> bool {
    !graph[node].is_removed() && graph[node].results().all(|value| graph[value].uses().is_empty())
}

fn remove_functions(model: &mut Model) -> usize {
    if model.functions.is_empty() {
        return 0;
    }
    let mut called = FxHashSet::default();
    let mut pending = vec![&model.graph];
    while let Some(graph) = pending.pop() {
        for op in graph.walk().into_iter().map(|node| &graph[node].op) {
            if called.insert(op.clone()) {
                pending.extend(model.function(op).map(|function| &function.body));
            }
        }
    }
    model.functions.extract_if(.., |function| !called.contains(&function.op)).count()
}
