//! Removal of what no output needs. Inputs stay, used or not.

use graphlathe_ir::{BlockId, Graph, Model, NodeId, Operator, Source};
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;
use petgraph::graph::DiGraph;
use petgraph::visit::{Dfs, Walker};
use rustc_hash::{FxHashMap, FxHashSet};

/// Removes the functions that are never called, and the dead code of all other graphs.
pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let mut removed = remove_uncalled_functions(model);
    for graph in model.graphs_mut() {
        removed += remove_dead(graph);
    }
    context.count("remove-dead", removed);
    Ok(())
}

/// Removes the nodes and constants that no output needs, and says how many.
pub fn remove_dead(graph: &mut Graph) -> usize {
    let removed_nodes = remove_dead_among(graph, Graph::MAIN);
    let unused_constants = graph
        .values()
        .filter(|&value| {
            graph[value].source() == Source::Constant && graph[value].uses().is_empty()
        })
        .collect_vec();
    for &constant in &unused_constants {
        graph.remove_value(constant);
    }
    removed_nodes + unused_constants.len()
}

/// Removes the nodes of `block` and its subgraphs whose results are unused, and says how many.
pub(crate) fn remove_dead_among(graph: &mut Graph, block: BlockId) -> usize {
    let mut pending = Vec::new();
    graph.walk_into(block, &mut pending);
    let mut removed = 0;
    while let Some(node) = pending.pop() {
        if !is_dead(graph, node) {
            continue;
        }
        // This node may have been the last user of those that it depends on.
        for value in graph.dependencies(node) {
            if let Some(producer) = graph.producer(value)
                && graph.ancestors(graph[producer].block()).contains(&block)
            {
                pending.push(producer);
            }
        }
        graph.remove_node(node);
        removed += 1;
    }
    removed
}

fn is_dead(graph: &Graph, node: NodeId) -> bool {
    !graph[node].is_removed() && graph[node].results().all(|value| graph[value].uses().is_empty())
}

fn remove_uncalled_functions(model: &mut Model) -> usize {
    if model.functions.is_empty() {
        return 0;
    }
    let called = reachable_functions(model);
    model.functions.extract_if(.., |function| !called.contains(&function.op)).count()
}

/// The functions that the main graph calls, directly or through other functions.
fn reachable_functions(model: &Model) -> FxHashSet<Operator> {
    // The call graph: a vertex is a function, or `None` for the main graph.
    let mut calls = DiGraph::<Option<&Operator>, ()>::new();
    let main = calls.add_node(None);
    let mut callers = vec![(main, &model.graph)];
    let mut vertices = FxHashMap::default();
    for function in &model.functions {
        let vertex = calls.add_node(Some(&function.op));
        vertices.insert(&function.op, vertex);
        callers.push((vertex, &function.body));
    }
    for (caller, body) in callers {
        for node in body.walk() {
            if let Some(&callee) = vertices.get(&body[node].op) {
                calls.add_edge(caller, callee, ());
            }
        }
    }
    Dfs::new(&calls, main).iter(&calls).filter_map(|vertex| calls[vertex].cloned()).collect()
}
