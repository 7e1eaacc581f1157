//! Folds many nodes at once, where the first of them alone would make the file much larger.

use graphlathe_ir::{Graph, NodeId, ValueId};
use graphlathe_rewrite::{OrDecline, Patch, Rewrite, ensure};
use indexmap::IndexSet;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::call::MAX_ELEMENTS;
use super::checks::{check_rounding, total_bytes};
use super::dispatch::{evaluate, has_kernel};

/// How many nodes are looked at.
const MAX_NODES: usize = 512;
/// The most bytes that all values of a region take together.
const MAX_BYTES: usize = 64 << 20;

/// Replaces the region around `root` by those of its results that are read outside it.
pub fn fold(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let nodes = Region::around(patch, root);
    let results = nodes.iter().flat_map(|&node| patch[node].results()).collect_vec();
    let is_read_outside = |value: &ValueId| {
        patch.is_output(*value) || patch.consumers(*value).any(|user| !nodes.contains(&user))
    };
    let kept = results.iter().copied().filter(is_read_outside).collect_vec();

    let is_worth_trying = nodes.len() > 1 && total_bytes(patch, results) <= MAX_BYTES;
    ensure(is_worth_trying, "the result would make the file much larger")?;
    for &node in &nodes {
        patch.absorb(node);
    }
    patch.afford_fold(total_bytes(patch, kept.iter().copied()))?;

    patch.fold_new_nodes(evaluate);
    let mut constants = FxHashMap::default();
    for &node in &nodes {
        fold_node(patch, node, &mut constants)?;
    }
    for old in kept {
        patch.replace(old, constants[&old])?;
    }
    Ok(())
}

/// For each result that has been computed, the constant that it is.
type Constants = FxHashMap<ValueId, ValueId>;

fn fold_node(patch: &mut Patch<'_>, node: NodeId, constants: &mut Constants) -> Rewrite {
    let mut inputs = Vec::new();
    for (index, input) in patch[node].inputs().iter().enumerate() {
        if let Some(value) = input
            && let Some(&constant) = constants.get(value)
        {
            inputs.push((index, constant));
        }
    }
    let results = patch.emit_like_all(node, &inputs, Vec::new());
    let tensors: Option<Vec<_>> = results.iter().map(|&value| patch.constant(value)).collect();
    check_rounding(patch, node, &tensors.or_decline("a node after it cannot be folded")?)?;
    for (&output, constant) in patch[node].outputs().iter().zip(results) {
        if let Some(old) = output {
            constants.insert(old, constant);
        }
    }
    Ok(())
}

/// The search for nodes that compute from constants alone.
struct Region<'a> {
    graph: &'a Graph,
    root: NodeId,
    nodes: IndexSet<NodeId>,
    visited: FxHashSet<NodeId>,
}

impl Region<'_> {
    /// Those that are connected to `root`, each after the ones that it reads.
    fn around(graph: &Graph, root: NodeId) -> IndexSet<NodeId> {
        let mut region =
            Region { graph, root, nodes: IndexSet::new(), visited: FxHashSet::default() };
        region.include(root);
        let mut next = 0;
        while let Some(&node) = region.nodes.get_index(next) {
            for user in graph[node].results().flat_map(|value| graph.consumers(value)) {
                region.include(user);
            }
            next += 1;
        }
        region.nodes
    }

    /// Adds `node` after all that it depends on, if it can be folded. Says whether it is in.
    fn include(&mut self, node: NodeId) -> bool {
        if self.visited.len() == MAX_NODES || !self.visited.insert(node) {
            return self.nodes.contains(&node);
        }
        if !self.can_compute(node) {
            return false;
        }
        let graph = self.graph;
        for operand in graph[node].operands().filter(|&value| graph.constant(value).is_none()) {
            if !graph.producer(operand).is_some_and(|producer| self.include(producer)) {
                return false;
            }
        }
        self.nodes.insert(node)
    }

    fn can_compute(&self, id: NodeId) -> bool {
        let node = &self.graph[id];
        let is_small = |value: ValueId| {
            let shape = self.graph[value].ty.fixed_shape();
            shape.is_some_and(|shape| {
                shape.into_iter().fold(1, usize::saturating_mul) <= MAX_ELEMENTS
            })
        };
        has_kernel(node.kind())
            && node.block() == self.graph[self.root].block()
            && node.operands().chain(node.results()).all(is_small)
    }
}
