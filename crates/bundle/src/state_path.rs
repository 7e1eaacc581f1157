//! Keeps the nodes through which rounding errors build up from step to step in fp32.

use std::collections::HashSet;
use std::sync::Mutex;

use graphlathe_inspect::Category;
use graphlathe_ir::{Graph, Name, NodeId, ValueId};
use graphlathe_precision::{NodeFacts, PrecisionRule, Verdict};

use crate::drift::fed_inputs;
use crate::{Link, Pipeline};

/// How much of the way from one step's state to the next one's is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// What carries the state on without a matrix product, such as the sum in an integrator.
    Carry,
    /// All that depends on the state and leads to the next one.
    Loop,
    /// All that leads to the next state.
    Upstream,
}

/// A [`PrecisionRule`] for one model of a pipeline.
pub struct StatePath {
    extent: Extent,
    /// The inputs that depend on the state.
    entries: Vec<Name>,
    /// The positions of the outputs that lead to the next state.
    exits: Vec<usize>,
    /// The nodes to keep, with the size of the graph in which they were found.
    found: Mutex<(usize, HashSet<NodeId>)>,
}

impl StatePath {
    /// `None` if the path does not lead through the model at `stage`, whose graph is given.
    pub fn new(pipeline: &Pipeline, stage: usize, graph: &Graph, extent: Extent) -> Option<Self> {
        // Data flows forwards only, so one pass over the wires in each direction finds all.
        let mut links = pipeline.links.clone();
        let (mut after_state, mut before_state) = (HashSet::new(), HashSet::new());
        links.sort_by_key(|link| link.to.stage);
        for link in &links {
            if link.feedback || after_state.contains(&link.from.stage) {
                after_state.insert(link.to.stage);
            }
        }
        links.sort_by_key(|link| link.from.stage);
        for link in links.iter().rev() {
            if link.feedback || before_state.contains(&link.to.stage) {
                before_state.insert(link.from.stage);
            }
        }
        let brings = |link: &&Link| link.feedback || after_state.contains(&link.from.stage);
        let returns = |link: &&Link| link.feedback || before_state.contains(&link.to.stage);

        let names: Vec<_> = fed_inputs(graph).collect();
        let entries = links.iter().filter(|link| link.to.stage == stage).filter(brings);
        let entries: Vec<_> =
            entries.filter_map(|link| names.get(link.to.index).cloned()).collect();
        let exits = links.iter().filter(|link| link.from.stage == stage).filter(returns);
        let exits: Vec<_> = exits.map(|link| link.from.index).collect();
        let passes = !exits.is_empty() && (extent == Extent::Upstream || !entries.is_empty());
        passes.then(|| StatePath { extent, entries, exits, found: Mutex::default() })
    }

    /// Nodes of the main graph.
    fn find(&self, graph: &Graph) -> HashSet<NodeId> {
        let is_open = |node: &NodeId| {
            self.extent != Extent::Carry || Category::of(&graph[*node].op) != Category::Product
        };
        let nodes: Vec<_> = graph.nodes(Graph::MAIN).filter(is_open).collect();
        let inputs = graph.inputs().iter().map(|port| port.value());
        let mut reached: HashSet<ValueId> =
            inputs.filter(|&value| self.entries.contains(&graph[value].name)).collect();
        for &node in &nodes {
            let reads_state = graph.dependencies(node).iter().any(|x| reached.contains(x));
            if reads_state || self.extent == Extent::Upstream {
                reached.extend(graph[node].results());
            }
        }
        let exits = self.exits.iter().filter_map(|&index| graph.outputs().get(index));
        let mut needed: HashSet<ValueId> = exits.map(|port| port.value()).collect();
        let mut kept = HashSet::new();
        for &node in nodes.iter().rev() {
            if graph[node].results().any(|x| needed.contains(&x) && reached.contains(&x)) {
                needed.extend(graph.dependencies(node));
                kept.insert(node);
            }
        }
        kept
    }
}

impl PrecisionRule for StatePath {
    fn decide(&self, facts: &NodeFacts<'_>) -> Option<Verdict> {
        let graph = facts.graph;
        let mut found = self.found.lock().ok()?;
        if found.0 != graph.node_capacity() {
            *found = (graph.node_capacity(), self.find(graph));
        }
        let owners = graph.ancestors(graph[facts.node].block()).filter_map(|x| graph[x].owner());
        let outermost = owners.last().unwrap_or(facts.node);
        found.1.contains(&outermost).then(|| Verdict::KeepFp32("on the path of the state".into()))
    }
}
