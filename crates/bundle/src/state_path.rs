//! Keeps the nodes through which rounding errors build up from step to step in fp32.

use std::collections::HashSet;
use std::sync::Mutex;

use graphlathe_ir::{Graph, Name, NodeId, NodeTable, ValueTable};
use graphlathe_precision::{NodeFacts, PrecisionRule, Verdict};
use itertools::Itertools;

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
    /// A rule is asked about each node in turn, so the path is found once and kept here.
    found: Mutex<Found>,
}

/// The path in one graph.
#[derive(Default)]
struct Found {
    /// How many node ids that graph had. Another number means that it has been rewritten since.
    node_capacity: usize,
    /// The nodes of the main graph that are on the path.
    nodes: NodeTable<bool>,
}

impl StatePath {
    /// `None` if the path does not lead through the model at `stage`, whose graph is given.
    pub fn new(pipeline: &Pipeline, stage: usize, graph: &Graph, extent: Extent) -> Option<Self> {
        let links = &pipeline.links;
        let after_state = stages_after_state(links);
        let before_state = stages_before_state(links);
        let input_names = fed_inputs(graph).collect_vec();
        let mut entries = Vec::new();
        let mut exits = Vec::new();
        for link in links {
            let depends_on_state = link.feedback || after_state.contains(&link.from.stage);
            if link.to.stage == stage && depends_on_state {
                entries.extend(input_names.get(link.to.index).cloned());
            }
            let leads_to_state = link.feedback || before_state.contains(&link.to.stage);
            if link.from.stage == stage && leads_to_state {
                exits.push(link.from.index);
            }
        }
        let needs_an_entry = extent != Extent::Upstream;
        if exits.is_empty() || (needs_an_entry && entries.is_empty()) {
            return None;
        }
        Some(StatePath { extent, entries, exits, found: Mutex::default() })
    }

    /// The nodes of the main graph that lie between an entry and an exit.
    fn find(&self, graph: &Graph) -> NodeTable<bool> {
        // Attention does not end it: that carries a cache of keys and values on unchanged.
        let ends_the_path =
            |node: NodeId| self.extent == Extent::Carry && graph[node].op.id().is_any_product();
        let nodes = graph.nodes(Graph::MAIN).filter(|&node| !ends_the_path(node)).collect_vec();

        let mut after_entry = ValueTable::filled(false);
        for input in graph.inputs().iter().map(|port| port.value()) {
            after_entry[input] = self.entries.contains(&graph[input].name);
        }
        for &node in &nodes {
            let reads_state = graph.dependencies(node).iter().any(|&value| after_entry[value]);
            if reads_state || self.extent == Extent::Upstream {
                for value in graph[node].results() {
                    after_entry[value] = true;
                }
            }
        }

        let mut before_exit = ValueTable::filled(false);
        for port in self.exits.iter().filter_map(|&index| graph.outputs().get(index)) {
            before_exit[port.value()] = true;
        }
        let mut on_path = NodeTable::default();
        for &node in nodes.iter().rev() {
            if graph[node].results().any(|value| after_entry[value] && before_exit[value]) {
                on_path[node] = true;
                for value in graph.dependencies(node) {
                    before_exit[value] = true;
                }
            }
        }
        on_path
    }
}

impl PrecisionRule for StatePath {
    fn decide(&self, facts: &NodeFacts<'_>) -> Option<Verdict> {
        let graph = facts.graph;
        let mut found = self.found.lock().ok()?;
        if found.node_capacity != graph.node_capacity() {
            *found = Found { node_capacity: graph.node_capacity(), nodes: self.find(graph) };
        }
        // A node in a subgraph is on the path if the node of the main graph around it is.
        let blocks = graph.ancestors(graph[facts.node].block());
        let outermost =
            blocks.filter_map(|block| graph[block].owner()).last().unwrap_or(facts.node);
        if !found.nodes[outermost] {
            return None;
        }
        Some(Verdict::KeepFp32("on the path of the state".into()))
    }
}

/// The stages that depend on the state. Within a step data only flows to later stages, so one pass
/// over the links in that order finds them all.
fn stages_after_state(links: &[Link]) -> HashSet<usize> {
    let mut stages = HashSet::new();
    for link in links.iter().sorted_by_key(|link| link.to.stage) {
        if link.feedback || stages.contains(&link.from.stage) {
            stages.insert(link.to.stage);
        }
    }
    stages
}

/// The stages that lead to the next state, found likewise from the last stage back.
fn stages_before_state(links: &[Link]) -> HashSet<usize> {
    let mut stages = HashSet::new();
    for link in links.iter().sorted_by_key(|link| link.from.stage).rev() {
        if link.feedback || stages.contains(&link.to.stage) {
            stages.insert(link.from.stage);
        }
    }
    stages
}
