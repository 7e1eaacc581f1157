//! Finds the connected sets of nodes that work in any order of axes.

use graphlathe_ir::{Graph, NodeId, NodeTable, Op, ValueId};
use graphlathe_rewrite::Matching;
use graphlathe_rewrite::bounds::is_weight;
use graphlathe_rewrite::matchers::transposes::transposed;
use rustc_hash::FxHashMap;

use crate::passes::axes::element_count;
use crate::passes::kernels::is_pointwise;
use crate::passes::matchers::{sizes, slice_runs};

/// The nodes of each region, in the order of the graph.
pub fn regions(graph: &Graph) -> Vec<Vec<NodeId>> {
    let mut ranks = NodeTable::<Option<usize>>::default();
    let mut movable = Vec::new();
    for node in graph.nodes(Graph::MAIN) {
        if let Some(rank) = rank_if_movable(graph, node) {
            ranks[node] = Some(rank);
            movable.push(node);
        }
    }
    let mut neighbours = neighbours(graph, &movable, &ranks);

    let mut region_of = NodeTable::<Option<usize>>::default();
    let mut regions: Vec<Vec<NodeId>> = Vec::new();
    for node in movable {
        if let Some(region) = region_of[node] {
            regions[region].push(node);
            continue;
        }
        let mut pending = vec![node];
        while let Some(member) = pending.pop() {
            region_of[member] = Some(regions.len());
            pending.append(&mut neighbours[member]);
        }
        regions.push(vec![node]);
    }
    regions
}

/// For each of the `movable` nodes, those of the same rank that must share its layout.
fn neighbours(
    graph: &Graph,
    movable: &[NodeId],
    ranks: &NodeTable<Option<usize>>,
) -> NodeTable<Vec<NodeId>> {
    let mut neighbours = NodeTable::<Vec<NodeId>>::default();
    // The readers of one transpose belong together too, since it goes only if all of them move.
    let mut first_readers = FxHashMap::default();
    for &node in movable {
        for (_, operand) in operands_with_layout(graph, node) {
            let other = if transposed(graph, operand).is_some() {
                Some(*first_readers.entry(operand).or_insert(node))
            } else {
                graph.producer(operand)
            };
            if let Some(other) = other
                && ranks[other] == ranks[node]
            {
                neighbours[node].push(other);
                neighbours[other].push(node);
            }
        }
    }
    neighbours
}

/// The rank of a node's results, if it can work in any order of their axes.
fn rank_if_movable(graph: &Graph, id: NodeId) -> Option<usize> {
    let node = &graph[id];
    let rank = |value: ValueId| sizes(graph, value).ok().map(|sizes| sizes.len());
    let own_rank = rank(node.output(0)?)?;
    if own_rank < 2 {
        return None;
    }
    let has_constant_list = || matches!(graph.constant_ints(id, 1), Ok(Some(_)));
    let is_movable = match node.kind() {
        Op::Concat | Op::Expand => true,
        Op::Split => node.outputs().iter().all(|part| part.and_then(rank).is_some()),
        Op::ArgMax | Op::ArgMin => node.flag("keepdims"),
        Op::Gather => rank(node.input(1)?) == Some(1),
        Op::Pad => has_constant_list() && node.input(3).is_none(),
        Op::Tile => has_constant_list(),
        Op::Slice => slice_runs(graph, id).is_ok(),
        Op::DequantizeLinear | Op::QuantizeLinear => {
            graph.item(node.input(1)?).is_some() && !is_weight(graph, node.input(0)?)
        }
        op if op.is_reduction() => node.flag("keepdims") && has_constant_list(),
        op => is_pointwise(op),
    };
    if is_movable { Some(own_rank) } else { None }
}

/// The operands whose axes move with those of the node's results, each after its position.
pub fn operands_with_layout(graph: &Graph, id: NodeId) -> Vec<(usize, ValueId)> {
    let node = &graph[id];
    let is_pointwise = is_pointwise(node.kind());
    let data_inputs =
        if is_pointwise || node.kind() == Op::Concat { node.inputs().len() } else { 1 };
    let is_number =
        |value: ValueId| sizes(graph, value).is_ok_and(|sizes| element_count(&sizes) == 1);
    let mut operands = Vec::new();
    for index in 0..data_inputs {
        // A single number broadcasts in any layout.
        if let Some(operand) = node.input(index)
            && !(is_pointwise && is_number(operand))
        {
            operands.push((index, operand));
        }
    }
    operands
}
