//! The order of the nodes in each block, as linked lists beside the arena.

use rustc_hash::FxHashSet;

use super::{BlockId, Graph, NodeId, Source, ValueId};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Link {
    previous: Option<NodeId>,
    next: Option<NodeId>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ends {
    first: Option<NodeId>,
    last: Option<NodeId>,
}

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
            self[node].blocks().for_each(|inner| self.walk_into(inner, nodes));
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
            self[node]
                .outputs
                .clone()
                .into_iter()
                .flatten()
                .for_each(|value| self[value].block = outer);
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
        let (mut order, mut seen) = (Vec::new(), FxHashSet::default());
        let mut path: Vec<(NodeId, std::vec::IntoIter<ValueId>)> = Vec::new();
        for goal in goals {
            let mut next = self.producer(goal);
            loop {
                let new = next.filter(|&node| seen.insert(node));
                path.extend(new.map(|node| (node, self.dependencies(node).into_iter())));
                let Some((node, pending)) = path.last_mut() else { break };
                next = pending
                    .filter(|&value| !is_given(value))
                    .find_map(|value| self.producer(value));
                if next.is_none() {
                    order.push(*node);
                    path.pop();
                }
            }
        }
        order
    }

    /// Puts every node after those it depends on, moving as few as it can.
    /// Fails with the nodes of a cycle.
    pub fn sort(&mut self) -> Result<bool, Vec<NodeId>> {
        let mut moved = false;
        let mut state = vec![Visit::New; self.nodes.len()];
        for block in self.blocks() {
            let sorted = self.sorted(block, &mut state)?;
            if !self.nodes(block).eq(sorted.iter().copied()) {
                sorted.into_iter().for_each(|node| self.move_node(node, Place::End(block)));
                moved = true;
            }
        }
        Ok(moved)
    }

    /// A depth-first search with its own stack, since graphs are deep.
    pub(crate) fn sorted(
        &self,
        block: BlockId,
        state: &mut [Visit],
    ) -> Result<Vec<NodeId>, Vec<NodeId>> {
        let mut sorted = Vec::new();
        let mut path: Vec<(NodeId, std::vec::IntoIter<ValueId>)> = Vec::new();
        for root in self.nodes(block) {
            let mut next = Some(root);
            loop {
                match next.map(|node| (node, state[node.index()])) {
                    Some((node, Visit::New)) => {
                        state[node.index()] = Visit::Open;
                        path.push((node, self.dependencies(node).into_iter()));
                    }
                    Some((node, Visit::Open)) => {
                        return Err(path
                            .iter()
                            .map(|step| step.0)
                            .skip_while(|&n| n != node)
                            .collect());
                    }
                    _ => {}
                }
                let Some((node, pending)) = path.last_mut() else { break };
                next = pending
                    .find_map(|value| self.producer(value).filter(|&p| self[p].block == block));
                if next.is_none() {
                    state[node.index()] = Visit::Done;
                    sorted.push(*node);
                    path.pop();
                }
            }
        }
        Ok(sorted)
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

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Visit {
    New,
    Open,
    Done,
}
