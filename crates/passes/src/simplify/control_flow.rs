//! If and Loop nodes that do less than they seem to.

use graphlathe_ir::{BlockId, Graph, Model, NodeId, Port, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::rewrite::{Edit, Matching};
use crate::sanitize::dead_code::remove_dead;
use crate::{Context, Error};

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    let mut changed = false;
    for node in graph.walk() {
        changed |= match graph[node].kind() {
            _ if graph[node].is_removed() => false,
            "If" => {
                inline_branch(graph, node, context)
                    || drop_unused_branch_results(graph, node, context)
            }
            "Loop" => drop_unused_state(graph, node, context),
            _ => false,
        };
    }
    if changed {
        remove_dead(graph);
    }
    Ok(())
}

fn inline_branch(graph: &mut Graph, node: NodeId, context: &mut Context<'_>) -> bool {
    const RULE: &str = "constant-if";
    let taken = match graph[node].input(0).and_then(|condition| graph.ints(condition)).as_deref() {
        Some([0]) => graph[node].body("else_branch"),
        Some([_]) => graph[node].body("then_branch"),
        _ => None,
    };
    let Some(branch) = taken else { return false };
    let results = graph[branch].outputs().iter().map(Port::value).collect_vec();
    let fits = |(old, new): (ValueId, &ValueId)| !graph[old].ty.kind_differs(&graph[*new].ty);
    if !graph[node].results().zip(&results).all(fits)
        || !context.permit(RULE, || graph.describe(node))
    {
        return false;
    }
    graph.retain_outputs(branch, |_, _| false);
    graph.hoist(branch);
    Edit::forward(graph, node, &results, RULE);
    true
}

fn drop_unused_branch_results(graph: &mut Graph, node: NodeId, context: &mut Context<'_>) -> bool {
    let used =
        (0..graph[node].outputs().len()).map(|index| graph.uses_result(node, index)).collect_vec();
    if used.iter().all_equal() || !context.permit("unused-branch-result", || graph.describe(node)) {
        return false;
    }
    graph[node]
        .blocks()
        .collect_vec()
        .into_iter()
        .for_each(|branch| graph.retain_outputs(branch, |index, _| used.get(index) == Some(&true)));
    graph.retain_results(node, |index| used[index]);
    true
}

/// For each result of a Loop, whether it is used, or is state that something used depends on.
fn needed_results(graph: &Graph, node: NodeId, body: BlockId, state: usize) -> Vec<bool> {
    let (inputs, outputs) = (graph[body].inputs(), graph[body].outputs());
    let mut needed =
        (0..graph[node].outputs().len()).map(|index| graph.uses_result(node, index)).collect_vec();
    let roots =
        std::iter::once(0).chain(needed.iter().positions(|&needed| needed).map(|index| index + 1));
    let mut pending = roots.map(|index| outputs[index].value()).collect_vec();
    let mut seen = FxHashSet::default();
    while let Some(value) = pending.pop() {
        if graph[value].block() != body || !seen.insert(value) {
            continue;
        }
        pending.extend(
            graph.producer(value).into_iter().flat_map(|producer| graph.dependencies(producer)),
        );
        if let Some(index) = inputs[2..2 + state].iter().position(|port| port.value() == value) {
            needed[index] = true;
            pending.push(outputs[index + 1].value());
        }
    }
    needed
}

fn drop_unused_state(graph: &mut Graph, node: NodeId, context: &mut Context<'_>) -> bool {
    let state = graph[node].inputs().len().saturating_sub(2);
    let fits = |&body: &BlockId| {
        graph[body].inputs().len() == state + 2
            && graph[body].outputs().len() == graph[node].outputs().len() + 1
    };
    let Some(body) =
        graph[node].body("body").filter(fits).filter(|_| state <= graph[node].outputs().len())
    else {
        return false;
    };
    let mut needed = needed_results(graph, node, body, state);
    // The first version of Loop must have some state.
    if state > 0
        && context.target.schema("Loop").is_some_and(|schema| schema.min_inputs > 2)
        && !needed[..state].contains(&true)
    {
        return false;
    }
    if needed.iter().all_equal() || !context.permit("unused-loop-state", || graph.describe(node)) {
        return false;
    }
    graph.retain_outputs(body, |index, _| index == 0 || needed[index - 1]);
    graph.retain_results(node, |index| needed[index]);
    remove_dead(graph);
    needed.splice(0..0, [true, true]);
    graph.retain_inputs(body, |index, _| needed[index]);
    let inputs = graph[node]
        .inputs()
        .iter()
        .zip(&needed)
        .filter(|(_, needed)| **needed)
        .map(|(input, _)| *input)
        .collect_vec();
    graph.set_inputs(node, inputs);
    true
}
