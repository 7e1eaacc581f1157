//! An order in which models can run.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use crate::{Problems, Stage, Wiring};

/// A node for each model, in the given order. An edge leads to a model that has to run later.
type Constraints<'a> = DiGraph<&'a Stage, Wire<'a>>;

/// Why one model has to run before another.
#[derive(Clone, Copy)]
struct Wire<'a> {
    from: &'a str,
    to: &'a str,
    feedback: bool,
}

/// Keeps the given order as far as the wires allow. A model runs after those that feed it, and
/// before those that feed back to it: LEAPP would otherwise deliver that value in the same step.
pub fn in_running_order(stages: Vec<Stage>, wiring: &Wiring) -> Result<Vec<Stage>, Problems> {
    let graph = constraints(&stages, wiring);
    // `petgraph::algo::toposort` would not keep the given order, so the earliest ready model is taken here.
    let mut waiting: HashMap<NodeIndex, usize> =
        graph.raw_edges().iter().map(|edge| edge.target()).counts();
    let mut ready: BTreeSet<_> = graph.externals(Incoming).collect();
    let mut order = Vec::new();
    while let Some(stage) = ready.pop_first() {
        order.push(graph[stage].clone());
        for follower in graph.neighbors_directed(stage, Outgoing) {
            let count = waiting.entry(follower).or_default();
            *count -= 1;
            if *count == 0 {
                waiting.remove(&follower);
                ready.insert(follower);
            }
        }
    }
    match waiting.keys().min() {
        None => Ok(order),
        Some(&stuck) => Err(describe(&cycle(&graph, stuck, &waiting)).into()),
    }
}

/// A wire to an unknown model is left for [`Pipeline::new`](crate::Pipeline::new) to report.
fn constraints<'a>(stages: &'a [Stage], wiring: &'a Wiring) -> Constraints<'a> {
    let mut graph = Constraints::new();
    let by_name: HashMap<_, _> =
        stages.iter().map(|stage| (stage.name.as_str(), graph.add_node(stage))).collect();
    let stage_of = |key: &str| by_name.get(key.split_once('/')?.0).copied();
    for (wires, feedback) in [(&wiring.data, false), (&wiring.feedback, true)] {
        for (from, to) in wires {
            let (Some(source), Some(target)) = (stage_of(from), stage_of(to)) else { continue };
            let wire = Wire { from, to, feedback };
            if !feedback {
                graph.add_edge(source, target, wire);
            } else if source != target {
                graph.add_edge(target, source, wire);
            }
        }
    }
    graph
}

/// Goes back from a model that still waits, through others that do, until one comes up again.
fn cycle<'a>(
    graph: &Constraints<'a>,
    start: NodeIndex,
    waiting: &HashMap<NodeIndex, usize>,
) -> Vec<Wire<'a>> {
    let mut path = Vec::new();
    let mut position_in_path = HashMap::new();
    let mut stage = start;
    while !position_in_path.contains_key(&stage) {
        position_in_path.insert(stage, path.len());
        let mut causes = graph.edges_directed(stage, Incoming);
        let Some(cause) = causes.find(|edge| waiting.contains_key(&edge.source())) else { break };
        path.push(*cause.weight());
        stage = cause.source();
    }
    path.split_off(position_in_path[&stage]).into_iter().rev().collect()
}

fn describe(cycle: &[Wire<'_>]) -> String {
    let wire = |Wire { from, to, feedback }: &Wire<'_>| {
        let kind = if *feedback { " (feedback)" } else { "" };
        format!("{from:?} -> {to:?}{kind}")
    };
    let wires = cycle.iter().map(wire).join(", ");
    if cycle.iter().any(|wire| wire.feedback) {
        format!(
            "no order of the models suits {wires}: feedback must lead to the same model or an earlier one"
        )
    } else {
        format!("these connections form a cycle: {wires}; make one of them feedback")
    }
}
