//! Checking a finished patch, and applying it or taking it back.

use std::sync::Arc;

use graphlathe_ir::{Graph, NodeId, Op, Origin, Place, Source, ValueId, name};
use smallvec::{SmallVec, smallvec};

use super::growth::Trade;
use super::{Declined, Rewrite, ensure};

pub(crate) struct Edit {
    /// New nodes stand before this one.
    pub anchor: NodeId,
    pub absorbed: SmallVec<[NodeId; 8]>,
    pub nodes: Vec<NodeId>,
    pub constants: Vec<ValueId>,
    pub replacements: SmallVec<[(ValueId, ValueId); 2]>,
    /// New nodes that take the place, and so the name, of old ones.
    pub rebuilt: Vec<(NodeId, NodeId)>,
    /// What the patch does to the size of the model, if it has asked for room.
    pub trade: Trade,
    /// Values from this index on are the patch's own.
    first_value: usize,
}

impl Edit {
    pub fn new(graph: &Graph, root: NodeId) -> Edit {
        Edit {
            anchor: root,
            absorbed: smallvec![root],
            nodes: Vec::new(),
            constants: Vec::new(),
            replacements: SmallVec::new(),
            rebuilt: Vec::new(),
            trade: Trade::default(),
            first_value: graph.value_capacity(),
        }
    }

    pub fn check(&self, graph: &Graph) -> Rewrite {
        let because = |reason: String| Err(Declined::Because(reason.into()));
        ensure(!self.replacements.is_empty(), "the patch replaces nothing")?;
        for &(old, new) in &self.replacements {
            if graph[old].ty.conflicts_with(&graph[new].ty) {
                return because(format!(
                    "its replacement would be {}, not {}",
                    graph[new].ty, graph[old].ty
                ));
            }
            let is_copy = graph.producer(old).is_some_and(|node| graph[node].kind() == "Identity");
            // The copy that an output needs would be replaced by another copy, for ever.
            if is_copy && !self.is_own(new) && needs_copy(graph, old, new) {
                return Err(Declined::NoMatch);
            }
        }
        for &node in &self.absorbed {
            ensure(
                graph[node].block() == graph[self.anchor].block(),
                "the match reaches into another subgraph",
            )?;
            for value in graph[node]
                .results()
                .filter(|value| !self.replacements.iter().any(|(old, _)| old == value))
            {
                if !graph[value]
                    .uses()
                    .iter()
                    .all(|used| used.node().is_some_and(|user| self.absorbed.contains(&user)))
                {
                    return because(format!(
                        "{:?} is also used outside the match",
                        graph[value].name
                    ));
                }
            }
        }
        Ok(())
    }

    /// Replaces the results of `node` by values that exist, for passes that are not made of rules.
    pub fn forward(graph: &mut Graph, node: NodeId, new: &[ValueId], rule: &str) {
        let old = graph[node].outputs().iter();
        let pairs = old.zip(new).filter_map(|(old, &new)| Some(((*old)?, new))).collect();
        Edit::forward_some(graph, node, pairs, rule);
    }

    /// Like [`Edit::forward`], for pairs of a result and its replacement.
    pub fn forward_some(
        graph: &mut Graph,
        node: NodeId,
        pairs: Vec<(ValueId, ValueId)>,
        rule: &str,
    ) {
        let mut edit = Edit::new(graph, node);
        edit.replacements = pairs.into();
        if !edit.replacements.is_empty() {
            edit.commit(graph, rule, &mut drop);
        }
    }

    fn is_own(&self, value: ValueId) -> bool {
        value.index() >= self.first_value
    }

    pub fn undo(self, graph: &mut Graph) {
        self.nodes.into_iter().rev().for_each(|node| graph.remove_node(node));
        self.constants.into_iter().for_each(|value| graph.remove_value(value));
    }

    /// `touch` is called with each node at which a rule may now match.
    pub fn commit(mut self, graph: &mut Graph, rule: &str, touch: &mut dyn FnMut(NodeId)) {
        let stem = graph[self.replacements[0].0].name.clone();
        for &value in &self.constants {
            graph[value].name = name!("{stem}/constant");
        }
        for &node in &self.nodes {
            for value in graph[node].results().collect::<SmallVec<[_; 2]>>() {
                graph[value].name = name!("{stem}/{}", graph[node].op.name());
            }
        }
        for &(old, new) in &self.rebuilt {
            if let Some((old, new)) = graph[old].output(0).zip(graph[new].output(0)) {
                graph[new].name = graph[old].name.clone();
            }
        }
        let origin = (!self.nodes.is_empty()).then(|| self.origin(graph, rule));
        let label = graph.label(self.anchor).clone();
        for index in 0..self.replacements.len() {
            let (old, new) = self.replacements[index];
            graph.consumers(old).for_each(&mut *touch);
            let stands = self.substitute(graph, old, new);
            // One new value may replace several old ones.
            self.replacements
                .iter_mut()
                .filter(|pair| pair.1 == new)
                .for_each(|pair| pair.1 = stands);
        }
        let principal = graph.producer(self.replacements[0].1);
        for &node in &self.nodes {
            let is_principal = Some(node) == principal;
            graph[node].name = if is_principal {
                graph[self.anchor].name.clone()
            } else {
                name!("{label}/{}", graph[node].op.name())
            };
            graph[node].notes = graph[self.anchor].notes.clone().filter(|_| is_principal);
            graph[node].origin.clone_from(&origin);
            touch(node);
        }
        for &(old, new) in &self.rebuilt {
            graph[new].name = graph[old].name.clone();
            graph[new].origin = graph[old].origin.clone();
            graph[new].notes = graph[old].notes.clone();
        }
        sweep(graph, self.absorbed.iter().chain(&self.nodes).copied().collect(), touch);
        for value in self.constants {
            remove_if_unused_constant(graph, value);
        }
    }

    fn origin(&self, graph: &Graph, rule: &str) -> Arc<Origin> {
        Arc::new(Origin::merge(rule, self.absorbed.iter().map(|&node| graph.origin(node))))
    }

    /// Makes the users of `old` read what `new` holds, and returns the value that now holds it.
    /// Where it can, `old` lives on with a new definition, and so keeps its id, name and type.
    fn substitute(&mut self, graph: &mut Graph, old: ValueId, new: ValueId) -> ValueId {
        let own_result = graph.producer(new).filter(|_| self.is_own(new));
        let own_weight = graph[new].weight.clone().filter(|_| self.is_own(new));
        if let Some(node) = own_result {
            let index =
                graph[node].outputs().iter().position(|&result| result == Some(new)).unwrap_or(0);
            graph.set_result(node, index, Some(old));
        } else if let Some(weight) =
            own_weight.filter(|_| !graph.is_output(old) || graph[old].block() == Graph::MAIN)
        {
            graph.set_weight(old, weight);
        } else if needs_copy(graph, old, new) {
            let copy = graph.add_node(
                Place::Before(self.anchor),
                Op::standard("Identity"),
                [Some(new)],
                Vec::new(),
                [Some(old)],
            );
            self.nodes.push(copy);
            return new;
        } else {
            if graph.is_output(old) {
                graph[new].name = graph[old].name.clone();
            }
            graph.replace_uses(old, new);
            return new;
        }
        graph.replace_uses(new, old);
        graph.remove_value(new);
        old
    }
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
