//! Checking a finished patch, and applying it or taking it back.

use std::sync::Arc;

use graphlathe_ir::{
    Added, BuildError, Graph, NodeBuilder, NodeId, Op, Origin, Place, Source, Use, ValueId, name,
};
use smallvec::{SmallVec, smallvec};

use crate::decline::{Declined, Rewrite, ensure};
use crate::growth::Trade;

/// All that a patch changes.
pub(crate) struct Edit {
    /// The node whose name the replacement gets.
    pub anchor: NodeId,
    /// The nodes whose work the patch takes over.
    pub absorbed: SmallVec<[NodeId; 8]>,
    pub added: Added,
    /// Each old value, and the one that equals it.
    pub replacements: SmallVec<[(ValueId, ValueId); 2]>,
    /// New nodes that take the place, and so the name, of old ones.
    pub rebuilt: Vec<(NodeId, NodeId)>,
    /// What the patch does to the size of the model, if it has asked for room.
    pub trade: Trade,
    /// Values from this index on are the patch's own.
    first_value: usize,
}

/// Replaces the results of `node` by values that exist, for passes that are not made of rules.
pub fn forward(graph: &mut Graph, node: NodeId, new: &[ValueId], rule: &str) {
    let old = graph[node].outputs().iter();
    let pairs = old.zip(new).filter_map(|(old, &new)| Some(((*old)?, new))).collect();
    forward_some(graph, node, pairs, rule);
}

/// Like [`forward`], for pairs of a result and its replacement.
pub fn forward_some(graph: &mut Graph, node: NodeId, pairs: Vec<(ValueId, ValueId)>, rule: &str) {
    if pairs.is_empty() {
        return;
    }
    let mut edit = Edit::new(graph, node);
    edit.replacements = pairs.into();
    edit.commit(graph, rule, &mut drop);
}

impl Edit {
    pub fn new(graph: &Graph, root: NodeId) -> Edit {
        Edit {
            anchor: root,
            absorbed: smallvec![root],
            added: Added::default(),
            replacements: SmallVec::new(),
            rebuilt: Vec::new(),
            trade: Trade::default(),
            first_value: graph.value_capacity(),
        }
    }

    /// The checks that every rewrite must pass.
    pub fn check(&self, graph: &Graph) -> Rewrite {
        match &self.added.failure {
            Some(invalid @ BuildError::Node { .. }) => {
                return because(format!("its replacement's {invalid}"));
            }
            Some(failure) => return because(failure.to_string()),
            None => {}
        }
        ensure(!self.replacements.is_empty(), "the patch replaces nothing")?;
        for &(old, new) in &self.replacements {
            self.check_replacement(graph, old, new)?;
        }
        for &node in &self.absorbed {
            self.check_absorbed(graph, node)?;
        }
        Ok(())
    }

    fn check_replacement(&self, graph: &Graph, old: ValueId, new: ValueId) -> Rewrite {
        let (old_type, new_type) = (&graph[old].ty, &graph[new].ty);
        if old_type.conflicts_with(new_type) {
            return because(format!("its replacement would be {new_type}, not {old_type}"));
        }
        let is_copy = graph.producer(old).is_some_and(|node| graph[node].kind() == Op::Identity);
        // The copy that an output needs would be replaced by another copy, for ever.
        if is_copy && !self.is_own(new) && needs_copy(graph, old, new) {
            return Err(Declined::NoMatch);
        }
        Ok(())
    }

    /// Each result of an absorbed node must be replaced, or used only by absorbed nodes.
    fn check_absorbed(&self, graph: &Graph, node: NodeId) -> Rewrite {
        let is_in_block = graph[node].block() == graph[self.anchor].block();
        ensure(is_in_block, "the match reaches into another subgraph")?;
        let is_inside = |used: &Use| used.node().is_some_and(|user| self.absorbed.contains(&user));
        for value in graph[node].results() {
            let is_replaced = self.replacements.iter().any(|&(old, _)| old == value);
            if !is_replaced && !graph[value].uses().iter().all(is_inside) {
                return because(format!("{:?} is also used outside the match", graph[value].name));
            }
        }
        Ok(())
    }

    fn is_own(&self, value: ValueId) -> bool {
        value.index() >= self.first_value
    }

    pub fn undo(self, graph: &mut Graph) {
        self.added.undo(graph);
    }

    /// Applies the patch. `touch` is called with each node at which a rule may now match.
    pub fn commit(mut self, graph: &mut Graph, rule: &str, touch: &mut dyn FnMut(NodeId)) {
        self.name_values(graph);
        // Both are read from nodes that lose their results below.
        let origin = self.origin(graph, rule);
        let label = graph.label(self.anchor).clone();
        for index in 0..self.replacements.len() {
            let (old, new) = self.replacements[index];
            graph.consumers(old).for_each(&mut *touch);
            let holder = self.substitute(graph, old, new);
            // One new value may replace several old ones.
            for (_, other) in &mut self.replacements {
                if *other == new {
                    *other = holder;
                }
            }
        }
        self.name_nodes(graph, &label, origin);
        self.added.nodes.iter().copied().for_each(&mut *touch);
        sweep(graph, self.absorbed.iter().chain(&self.added.nodes).copied().collect(), touch);
        for value in self.added.constants {
            remove_if_unused_constant(graph, value);
        }
    }

    /// Names the new values after the first one that is replaced.
    fn name_values(&self, graph: &mut Graph) {
        let stem = graph[self.replacements[0].0].name.clone();
        for &value in &self.added.constants {
            graph[value].name = name!("{stem}/constant");
        }
        for &node in &self.added.nodes {
            for value in graph[node].results().collect::<SmallVec<[_; 2]>>() {
                graph[value].name = name!("{stem}/{}", graph[node].op.name());
            }
        }
        for &(old, new) in &self.rebuilt {
            if let (Some(old), Some(new)) = (graph[old].output(0), graph[new].output(0)) {
                graph[new].name = graph[old].name.clone();
            }
        }
    }

    /// The node that makes the first replacement takes the anchor's name and notes.
    fn name_nodes(&self, graph: &mut Graph, label: &str, origin: Option<Arc<Origin>>) {
        let principal = graph.producer(self.replacements[0].1);
        for &node in &self.added.nodes {
            if Some(node) == principal {
                graph[node].name = graph[self.anchor].name.clone();
                graph[node].notes = graph[self.anchor].notes.clone();
            } else {
                graph[node].name = name!("{label}/{}", graph[node].op.name());
            }
            graph[node].origin.clone_from(&origin);
        }
        for &(old, new) in &self.rebuilt {
            graph[new].name = graph[old].name.clone();
            graph[new].origin = graph[old].origin.clone();
            graph[new].notes = graph[old].notes.clone();
        }
    }

    /// Where the new nodes come from; `None` if there are none.
    fn origin(&self, graph: &Graph, rule: &str) -> Option<Arc<Origin>> {
        if self.added.nodes.is_empty() {
            return None;
        }
        Some(Arc::new(Origin::merge(rule, self.absorbed.iter().map(|&node| graph.origin(node)))))
    }

    /// Makes the users of `old` read what `new` holds, and returns the value that now holds it.
    /// Where it can, `old` lives on with a new definition, and so keeps its id, name and type.
    fn substitute(&mut self, graph: &mut Graph, old: ValueId, new: ValueId) -> ValueId {
        // A subgraph's output has to come from a node.
        let may_be_weight = !graph.is_output(old) || graph[old].block() == Graph::MAIN;
        if self.is_own(new)
            && let Some(node) = graph.producer(new)
        {
            let index = graph[node].outputs().iter().position(|&result| result == Some(new));
            graph.set_result(node, index.unwrap_or(0), Some(old));
        } else if self.is_own(new)
            && may_be_weight
            && let Some(weight) = graph[new].weight.clone()
        {
            graph.set_weight(old, weight);
        } else {
            self.redirect(graph, old, new);
            return new;
        }
        graph.replace_uses(new, old);
        graph.remove_value(new);
        old
    }

    /// Makes the users of `old` read `new`, through a copy if `old` is an output that needs one.
    fn redirect(&mut self, graph: &mut Graph, old: ValueId, new: ValueId) {
        if needs_copy(graph, old, new) {
            let mut builder = NodeBuilder::new(graph, Place::Before(self.anchor));
            self.added.nodes.push(builder.define(Op::Identity, &[Some(new)], Vec::new(), &[old]));
            return;
        }
        if graph.is_output(old) {
            graph[new].name = graph[old].name.clone();
        }
        graph.replace_uses(old, new);
    }
}

fn because(reason: String) -> Rewrite {
    Err(Declined::Because(reason.into()))
}

/// An output needs a value of its own, which in a subgraph must be made by one of its nodes.
fn needs_copy(graph: &Graph, old: ValueId, new: ValueId) -> bool {
    let made_here = graph.producer(new).is_some() && graph[new].block() == graph[old].block();
    graph.is_output(old) && (!made_here || graph.is_output(new))
}

/// Removes those of `pending` that nothing needs, and what only they needed.
fn sweep(graph: &mut Graph, mut pending: Vec<NodeId>, touch: &mut dyn FnMut(NodeId)) {
    while let Some(node) = pending.pop() {
        if graph[node].is_removed()
            || graph[node].results().any(|value| !graph[value].uses().is_empty())
        {
            continue;
        }
        let operands = graph.dependencies(node);
        graph.remove_node(node);
        for value in operands {
            remove_if_unused_constant(graph, value);
            pending.extend(graph.producer(value));
            // A pattern that was declined for a shared value may match now.
            graph.only_consumer(value).into_iter().for_each(&mut *touch);
        }
    }
}

fn remove_if_unused_constant(graph: &mut Graph, value: ValueId) {
    if graph[value].source() == Source::Constant && graph[value].uses().is_empty() {
        graph.remove_value(value);
    }
}
