//! Unique names for graphs, nodes and values.

use graphlathe_ir::{Graph, Model, NamePool, Names};
use graphlathe_rewrite::{Context, Error};

/// Gives every graph, node and value a name of its own.
pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let mut renamed = name_nodes(&mut model.graph, true) + name_blocks(&mut model.graph);
    for graph in model.graphs_mut() {
        let names = Names::unique(graph);
        for value in graph.values().collect::<Vec<_>>() {
            if !names[value].is_empty() && graph[value].name != names[value] {
                graph[value].name = names[value].clone();
                renamed += 1;
            }
        }
    }
    context.count("unique-names", renamed);
    Ok(())
}

/// Renames each node whose name an earlier one has, which ONNX Runtime rejects. With
/// `including_unnamed`, nodes without a name get one too. Returns how many it has named.
pub fn name_nodes(graph: &mut Graph, including_unnamed: bool) -> usize {
    // All names that stay are reserved first, so that no new name takes one of them.
    let mut pool = NamePool::default();
    let mut nodes = graph.walk();
    nodes.retain(|&node| {
        let name = &graph[node].name;
        let keeps_name = pool.reserve(name);
        !keeps_name && (including_unnamed || !name.is_empty())
    });
    for &node in &nodes {
        let node = &mut graph[node];
        node.name = pool.fresh(if node.name.is_empty() { node.op.name() } else { &node.name });
    }
    nodes.len()
}

/// Names each graph whose name is empty or taken. Returns how many it has named.
pub fn name_blocks(graph: &mut Graph) -> usize {
    let mut pool = NamePool::default();
    let mut blocks = graph.blocks();
    blocks.retain(|&block| !pool.reserve(&graph[block].name));
    for &block in &blocks {
        let name = &mut graph[block].name;
        *name = pool.fresh(if name.is_empty() { "graph" } else { name });
    }
    blocks.len()
}
