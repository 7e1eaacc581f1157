//! Folds many nodes at once, where the first of them alone would add too much.

use graphlathe_ir::{Graph, NodeId, ValueId};
use graphlathe_rewrite::{OrDecline, Patch, Rewrite, ensure};
use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{MAX_ELEMENTS, byte_len, has_kernel, is_exact_or_unseen};

/// How many nodes are looked at.
const MAX_NODES: usize = 512;
/// The most bytes that all values of a region take together.
const MAX_BYTES: usize = 64 << 20;

/// The nodes around a root that compute from constants alone.
struct Region<'a> {
    graph: &'a Graph,
    root: NodeId,
    /// Each after those that it reads.
    nodes: IndexSet<NodeId>,
    visited: FxHashSet<NodeId>,
}

impl Region<'_> {
    fn grow(&mut self) {
        self.include(self.root);
        let mut next = 0;
        while let Some(&node) = self.nodes.get_index(next) {
            let graph = self.graph;
            for user in graph[node].results().flat_map(|value| graph.consumers(value)) {
                self.include(user);
            }
            next += 1;
        }
    }

    fn include(&mut self, node: NodeId) -> bool {
        let graph = self.graph;
        if self.visited.len() == MAX_NODES || !self.visited.insert(node) {
            return self.nodes.contains(&node);
        }
        let is_small = |value: ValueId| {
            let shape = graph[value].ty.fixed_shape();
            shape.is_some_and(|shape| {
                shape.into_iter().fold(1, usize::saturating_mul) <= MAX_ELEMENTS
            })
        };
        let can_fold = has_kernel(graph[node].kind())
            && graph[node].block() == graph[self.root].block()
            && graph[node].operands().chain(graph[node].results()).all(is_small);
        let mut is_known = |value: ValueId| {
            graph.constant(value).is_some()
                || graph.producer(value).is_some_and(|producer| self.include(producer))
        };
        can_fold && graph[node].operands().all(&mut is_known) && self.nodes.insert(node)
    }
}

pub fn fold(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let mut region =
        Region { graph: patch, root, nodes: IndexSet::new(), visited: FxHashSet::default() };
    region.grow();
    let nodes = region.nodes;
    let results: Vec<ValueId> = nodes.iter().flat_map(|&node| patch[node].results()).collect();
    let leaves_region = |value: &ValueId| {
        patch.is_output(*value) || patch.consumers(*value).any(|user| !nodes.contains(&user))
    };
    let kept: Vec<ValueId> = results.iter().copied().filter(leaves_region).collect();
    let bytes = |values: &[ValueId]| {
        values.iter().filter_map(|&value| byte_len(patch, value)).fold(0, usize::saturating_add)
    };
    let (all_bytes, kept_bytes) = (bytes(&results), bytes(&kept));
    ensure(
        nodes.len() > 1 && all_bytes <= MAX_BYTES,
        "the result would make the file much larger",
    )?;
    nodes.iter().for_each(|&node| patch.absorb(node));
    patch.afford_fold(kept_bytes)?;

    patch.fold_new_nodes(super::evaluate);
    let mut folded = FxHashMap::<ValueId, ValueId>::default();
    for &node in &nodes {
        let inputs = patch[node].inputs().iter().enumerate();
        let constants: Vec<_> =
            inputs.filter_map(|(index, input)| Some((index, *folded.get(&(*input)?)?))).collect();
        let new = patch.emit_like_all(node, &constants, Vec::new());
        let tensors: Option<Vec<_>> = new.iter().map(|&value| patch.constant(value)).collect();
        let tensors = tensors.or_decline("a node after it cannot be folded")?;
        ensure(is_exact_or_unseen(patch, node, &tensors), "its last digit would be seen")?;
        let old = patch[node].outputs().iter();
        folded.extend(old.zip(new).filter_map(|(old, new)| Some(((*old)?, new))));
    }
    kept.into_iter().try_for_each(|old| patch.replace(old, folded[&old]))
}
