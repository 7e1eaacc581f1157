//! The order of the nodes in each block, as linked lists beside the arena.

use rustc_hash::FxHashMap;

use super::arena::{Graph, Link};
use super::value::Source;
use crate::{BlockId, NodeId, ValueId};

/// Where a node is put.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// Before all nodes of the block.
    Start(BlockId),
    /// After all nodes of the block.
    End(BlockId),
    /// Right before the node, in its block.
    Before(NodeId),
    /// Right after the node, in its block.
    After(NodeId),
}

impl Graph {
    /// The nodes of one block, in order.
    pub fn nodes(&self, block: BlockId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self[block].ends.first, |node| self.links[node.index()].next)
    }

    /// Every node in order, with the nodes of a subgraph just before the node that holds it.
    pub fn walk(&self) -> Vec<NodeId> {
        let mut nodes = Vec::with_capacity(self.nodes.len());
        self.walk_into(Graph::MAIN, &mut nodes);
        nodes
    }

    /// Like [`Graph::walk`], for one block.
    pub fn walk_into(&self, block: BlockId, nodes: &mut Vec<NodeId>) {
        for node in self.nodes(block) {
            for inner in self[node].blocks() {
                self.walk_into(inner, nodes);
            }
            nodes.push(node);
        }
    }

    /// Every block, each before those inside it.
    pub fn blocks(&self) -> Vec<BlockId> {
        let mut blocks = vec![Graph::MAIN];
        let mut next = 0;
        while let Some(&block) = blocks.get(next) {
            blocks.extend(self.nodes(block).flat_map(|node| self[node].blocks()));
            next += 1;
        }
        blocks
    }

    /// The earliest place at which `value` can be used.
    pub fn place_after(&self, value: ValueId) -> Place {
        match self[value].source {
            Source::Node(node) => Place::After(node),
            _ => Place::Start(self[value].block),
        }
    }

    /// The block that a node at `place` belongs to.
    pub fn block_at(&self, place: Place) -> BlockId {
        match place {
            Place::Start(block) | Place::End(block) => block,
            Place::Before(node) | Place::After(node) => self[node].block,
        }
    }

    /// Moves a node within its block.
    pub fn move_node(&mut self, node: NodeId, place: Place) {
        debug_assert_eq!(self[node].block, self.block_at(place));
        self.unlink(node);
        self.link(node, place);
    }

    /// Moves the nodes and constants of a block without inputs to just before the node that holds it.
    pub fn hoist(&mut self, block: BlockId) {
        let Some(owner) = self[block].owner else { return };
        let outer = self[owner].block;
        for node in self.nodes(block).collect::<Vec<_>>() {
            self.unlink(node);
            self[node].block = outer;
            self.link(node, Place::Before(owner));
            for value in self[node].outputs.clone().into_iter().flatten() {
                self[value].block = outer;
            }
        }
        for value in std::mem::take(&mut self[block].weights) {
            self[value].block = outer;
            self[outer].weights.push(value);
        }
    }

    /// What a node reads from its own block and from outside, with what its subgraphs capture.
    pub fn dependencies(&self, node: NodeId) -> Vec<ValueId> {
        let mut values: Vec<_> = self[node].operands().collect();
        for block in self[node].blocks() {
            let outputs = self[block].outputs.iter().map(|port| port.value);
            let read = self.nodes(block).flat_map(|inner| self.dependencies(inner)).chain(outputs);
            values.extend(read.filter(|&value| self[value].block != block));
        }
        values
    }

    /// The nodes that `goals` need, each after those that it depends on and no sooner than that
    /// asks for. The search does not go behind a value that `is_given`, unless that is a goal.
    pub fn needed_for(
        &self,
        goals: impl IntoIterator<Item = ValueId>,
        is_given: impl Fn(ValueId) -> bool,
    ) -> Vec<NodeId> {
        let roots = goals.into_iter().filter_map(|goal| self.producer(goal));
        self.search(roots, |value| !is_given(value)).order
    }

    /// Puts every node after those it depends on, moving as few as it can.
    /// Fails with the nodes of a cycle.
    pub fn sort(&mut self) -> Result<bool, Vec<NodeId>> {
        let mut moved = false;
        for block in self.blocks() {
            let sorted = self.sorted(block)?;
            if !self.nodes(block).eq(sorted.iter().copied()) {
                for node in sorted {
                    self.move_node(node, Place::End(block));
                }
                moved = true;
            }
        }
        Ok(moved)
    }

    /// The nodes of `block`, each after those that it depends on, or else those of a cycle.
    pub(crate) fn sorted(&self, block: BlockId) -> Result<Vec<NodeId>, Vec<NodeId>> {
        let is_local = |value: ValueId| self[value].block == block;
        // The usual case, a file that was in order, needs no search.
        let nodes: Vec<_> = self.nodes(block).collect();
        let follows_its_operands = |&node: &NodeId| {
            let is_earlier =
                |value: ValueId| self.producer(value).is_none_or(|producer| producer < node);
            self[node].blocks().next().is_none() && self[node].operands().all(is_earlier)
        };
        if nodes.is_sorted() && nodes.iter().all(follows_its_operands) {
            return Ok(nodes);
        }
        let Search { order, cycle } = self.search(self.nodes(block), is_local);
        match cycle {
            Some(cycle) => Err(cycle),
            None => Ok(order),
        }
    }

    /// Goes depth first from `roots` to the producers of the dependencies that it `follows`. It has
    /// its own stack, since graphs are deep.
    fn search(
        &self,
        roots: impl Iterator<Item = NodeId>,
        follows: impl Fn(ValueId) -> bool,
    ) -> Search {
        let mut found = Search::default();
        let mut visits = FxHashMap::default();
        let mut path: Vec<(NodeId, std::vec::IntoIter<ValueId>)> = Vec::new();
        for root in roots {
            let mut next = Some(root);
            loop {
                match next.map(|node| (node, visits.get(&node))) {
                    Some((node, None)) => {
                        visits.insert(node, Visit::Open);
                        path.push((node, self.dependencies(node).into_iter()));
                    }
                    Some((node, Some(Visit::Open))) if found.cycle.is_none() => {
                        let open = path.iter().map(|step| step.0);
                        found.cycle = Some(open.skip_while(|&other| other != node).collect());
                    }
                    _ => {}
                }
                let Some((node, pending)) = path.last_mut() else { break };
                next = pending.find_map(|value| {
                    let producer = self.producer(value)?;
                    if follows(value) { Some(producer) } else { None }
                });
                if next.is_none() {
                    visits.insert(*node, Visit::Done);
                    found.order.push(*node);
                    path.pop();
                }
            }
        }
        found
    }

    pub(super) fn link(&mut self, node: NodeId, place: Place) {
        let block = self.block_at(place);
        let (previous, next) = match place {
            Place::Start(_) => (None, self[block].ends.first),
            Place::End(_) => (self[block].ends.last, None),
            Place::Before(next) => (self.links[next.index()].previous, Some(next)),
            Place::After(previous) => (Some(previous), self.links[previous.index()].next),
        };
        self.join(block, previous, Some(node));
        self.join(block, Some(node), next);
    }

    pub(super) fn unlink(&mut self, node: NodeId) {
        let Link { previous, next } = self.links[node.index()];
        self.join(self[node].block, previous, next);
    }

    fn join(&mut self, block: BlockId, previous: Option<NodeId>, next: Option<NodeId>) {
        match previous {
            Some(node) => self.links[node.index()].next = next,
            None => self[block].ends.first = next,
        }
        match next {
            Some(node) => self.links[node.index()].previous = previous,
            None => self[block].ends.last = previous,
        }
    }
}

#[derive(Default)]
struct Search {
    order: Vec<NodeId>,
    /// The first one that was met.
    cycle: Option<Vec<NodeId>>,
}

enum Visit {
    Open,
    Done,
}
