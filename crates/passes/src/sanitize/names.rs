//! Names that identify.

use graphlathe_ir::{Graph, Model, NamePool, Names};
use graphlathe_rewrite::{Context, Error};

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

/// Renames nodes whose name is taken, which ONNX Runtime rejects, and if `all` those without one.
pub fn name_nodes(graph: &mut Graph, all: bool) -> usize {
    let mut pool = NamePool::default();
    let mut nodes = graph.walk();
    nodes.retain(|&node| !pool.reserve(&graph[node].name) && (all || !graph[node].name.is_empty()));
    for &node in &nodes {
        let node = &mut graph[node];
        node.name = pool.fresh(if node.name.is_empty() { node.op.name() } else { &node.name });
    }
    nodes.len()
}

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
