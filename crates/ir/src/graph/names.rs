//! Turning labels into names that identify.

use std::ops::Index;

use rustc_hash::{FxHashMap, FxHashSet};

use super::arena::Graph;
use super::value::Source;
use crate::{BlockId, Name, ValueId, ValueTable, name};

/// A name for each value, under which every use finds the right one.
pub struct Names(ValueTable<Name>);

/// Hands out names that differ from one another and from a reserved set.
#[derive(Default)]
pub struct NamePool {
    taken: FxHashSet<Name>,
    next_suffix: FxHashMap<Name, usize>,
}

impl NamePool {
    /// Whether `name` was still free.
    pub fn reserve(&mut self, name: &Name) -> bool {
        !name.is_empty() && self.taken.insert(name.clone())
    }

    /// `stem` if it is free, and otherwise `stem` with a number.
    pub fn fresh(&mut self, stem: &str) -> Name {
        let mut name = Name::new(stem);
        while !self.reserve(&name) {
            let suffix = self.next_suffix.entry(stem.into()).or_default();
            *suffix += 1;
            name = name!("{stem}_{suffix}");
        }
        name
    }
}

impl Names {
    /// Keeps every label that ONNX's scoping rules allow, so that a valid model keeps them all.
    pub fn scoped(graph: &Graph) -> Names {
        Namer::run(graph, true)
    }

    /// Names that differ across all blocks.
    pub fn unique(graph: &Graph) -> Names {
        Namer::run(graph, false)
    }
}

impl Index<ValueId> for Names {
    type Output = Name;

    fn index(&self, value: ValueId) -> &Name {
        &self.0[value]
    }
}

struct Namer<'a> {
    graph: &'a Graph,
    scoped: bool,
    names: ValueTable<Name>,
    visible: FxHashMap<&'a str, ValueId>,
    /// Values whose label is empty or taken. They are named last, when all kept labels are known.
    pending: Vec<ValueId>,
}

impl<'a> Namer<'a> {
    fn run(graph: &'a Graph, scoped: bool) -> Names {
        let names = ValueTable::with_len(graph.value_capacity());
        let mut visible = FxHashMap::default();
        visible.reserve(graph.value_capacity());
        let mut namer = Namer { graph, scoped, names, visible, pending: Vec::new() };
        namer.block(Graph::MAIN);
        let Namer { mut names, pending, .. } = namer;
        if !pending.is_empty() {
            let mut pool =
                NamePool { taken: names.items().iter().cloned().collect(), ..NamePool::default() };
            for value in pending {
                let label = &graph[value].name;
                names[value] = pool.fresh(if label.is_empty() { "v" } else { label });
            }
        }
        Names(names)
    }

    fn block(&mut self, block: BlockId) {
        let graph = self.graph;
        let mut hidden = Vec::new();
        let inputs = graph[block].inputs.iter().map(|port| port.value);
        let constants = graph.weights(block).map(|(value, _)| value);
        let constants = constants.filter(|&value| graph[value].source == Source::Constant);
        // The interface has the first claim to its names.
        let interface = if block == Graph::MAIN { graph.outputs() } else { &[] };
        let outputs = interface.iter().map(|port| port.value);
        for value in inputs.chain(outputs).chain(constants) {
            self.define(value, &mut hidden);
        }
        for node in graph.nodes(block) {
            for inner in graph[node].blocks() {
                self.block(inner);
            }
            for value in graph[node].results() {
                self.define(value, &mut hidden);
            }
        }
        if self.scoped && block != Graph::MAIN {
            for (name, outer) in hidden {
                match outer {
                    Some(outer) => self.visible.insert(name, outer),
                    None => self.visible.remove(name),
                };
            }
        }
    }

    fn define(&mut self, value: ValueId, hidden: &mut Vec<(&'a str, Option<ValueId>)>) {
        let label = &self.graph[value].name;
        let holder = self.visible.get(label.as_str()).copied();
        if holder == Some(value) {
            return;
        }
        if label.is_empty() || holder.is_some_and(|holder| !self.may_hide(value, holder)) {
            self.pending.push(value);
            return;
        }
        self.visible.insert(label, value);
        self.names[value] = label.clone();
        if self.graph[value].block != Graph::MAIN {
            hidden.push((label, holder));
        }
    }

    /// A subgraph may take the name of an outer value that it does not read: its inputs and weights
    /// always, and its nodes if the outer value is defined later.
    fn may_hide(&self, value: ValueId, outer: ValueId) -> bool {
        let graph = self.graph;
        let block = graph[value].block;
        let inside = |user| graph.ancestors(graph.block_of(user)).any(|around| around == block);
        let defined_later = || {
            let holder = graph.ancestors(block).filter_map(|around| graph[around].owner).last();
            let after = graph.nodes(Graph::MAIN).skip_while(|&node| Some(node) != holder);
            graph.producer(outer).is_some_and(|producer| after.into_iter().any(|n| n == producer))
        };
        self.scoped
            && graph[outer].block != block
            && !graph[outer].uses.iter().any(|used| inside(used.user))
            && (graph.producer(value).is_none() || defined_later())
    }
}
