//! If, Loop and Scan nodes that do less than they seem to.

use graphlathe_ir::{BlockId, Graph, Model, NodeId, Op, Port, ValueId, name};
use graphlathe_rewrite::{Context, Error, Matching};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::sanitize::dead_code::{remove_dead, remove_dead_among};

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    let before = context.changes();
    for node in graph.walk() {
        if graph[node].is_removed() || drop_failing_block(graph, node, context) {
            continue;
        }
        if graph[node].kind() == Op::If {
            if !inline_constant_branch(graph, node, context) {
                drop_unused_branch_results(graph, node, context);
            }
        } else if let Some(repeat) = Repeat::of(graph, node) {
            repeat.hoist_invariant_state(graph, context);
            if !graph[node].is_removed() {
                repeat.drop_unused_state(graph, context);
            }
        }
    }
    if context.changes() > before {
        remove_dead(graph);
    }
    Ok(())
}

/// Removes each subgraph that can only fail, since no run that succeeds enters it. A runtime would
/// refuse the whole model for it, once the shapes around it are written down.
pub(crate) fn drop_failing_blocks(graph: &mut Graph, context: &mut Context<'_>) {
    for node in graph.walk() {
        drop_failing_block(graph, node, context);
    }
}

fn drop_failing_block(graph: &mut Graph, node: NodeId, context: &mut Context<'_>) -> bool {
    const RULE: &str = "failing-subgraph";
    if !graph[node].blocks().any(|block| graph[block].always_fails) {
        return false;
    }
    let is_dropped = match (graph.taken_branch(node), Repeat::of(graph, node)) {
        (Some(branch), _) => inline(graph, node, branch, RULE),
        (_, Some(repeat)) => repeat.skip(graph, RULE),
        _ => false,
    };
    context.count(RULE, is_dropped.into());
    is_dropped
}

fn inline_constant_branch(graph: &mut Graph, node: NodeId, context: &mut Context<'_>) -> bool {
    const RULE: &str = "constant-if";
    let Some(branch) = graph.taken_branch(node) else { return false };
    can_inline(graph, node, branch)
        && context.permit(RULE, || graph.describe(node))
        && inline(graph, node, branch, RULE)
}

/// An If can turn a branch's tensor into an optional.
fn can_inline(graph: &Graph, node: NodeId, branch: BlockId) -> bool {
    let mut results = graph[node].results().zip(graph[branch].outputs());
    results.all(|(old, new)| !graph[old].ty.kind_differs(&graph[new.value()].ty))
}

fn inline(graph: &mut Graph, node: NodeId, branch: BlockId, rule: &str) -> bool {
    if !can_inline(graph, node, branch) {
        return false;
    }
    let results = graph[branch].outputs().iter().map(Port::value).collect_vec();
    graph.retain_outputs(branch, |_, _| false);
    graph.hoist(branch);
    graphlathe_rewrite::forward(graph, node, &results, rule);
    true
}

fn drop_unused_branch_results(graph: &mut Graph, node: NodeId, context: &mut Context<'_>) {
    let used =
        (0..graph[node].outputs().len()).map(|index| graph.uses_result(node, index)).collect_vec();
    if used.iter().all_equal() || !context.permit("unused-branch-result", || graph.describe(node)) {
        return;
    }
    for branch in graph[node].blocks().collect_vec() {
        graph.retain_outputs(branch, |index, _| used.get(index) == Some(&true));
    }
    graph.retain_results(node, |index| used[index]);
}

/// A Loop or a Scan. Its first results are the state, and the others are stacked over the trips.
struct Repeat {
    node: NodeId,
    body: BlockId,
    /// How many values of state it carries.
    state: usize,
    /// Where the state starts among the inputs, of both the node and the body.
    first_input: usize,
    /// Where it starts among the body's outputs.
    first_output: usize,
}

impl Repeat {
    fn of(graph: &Graph, id: NodeId) -> Option<Repeat> {
        let node = &graph[id];
        // A Loop also takes a count and a condition, and its body gives the condition.
        let (first_input, first_output, others) = match node.kind() {
            Op::Loop => (2, 1, 2),
            Op::Scan => (0, 0, node.int("num_scan_inputs")?.try_into().ok()?),
            _ => return None,
        };
        let body = node.body("body")?;
        let state = node.inputs().len().checked_sub(others)?;
        let fits = graph[body].inputs().len() == node.inputs().len()
            && graph[body].outputs().len() == first_output + node.outputs().len()
            && state <= node.outputs().len();
        fits.then_some(Repeat { node: id, body, state, first_input, first_output })
    }

    fn initial(&self, graph: &Graph, index: usize) -> Option<ValueId> {
        graph[self.node].input(self.first_input + index)
    }

    fn carried(&self, graph: &Graph, index: usize) -> ValueId {
        graph[self.body].inputs()[self.first_input + index].value()
    }

    fn next(&self, graph: &Graph, index: usize) -> ValueId {
        graph[self.body].outputs()[self.first_output + index].value()
    }

    /// Replaces it by its initial state, if nothing that it stacks is needed.
    fn skip(&self, graph: &mut Graph, rule: &str) -> bool {
        let mut stacked = self.state..graph[self.node].outputs().len();
        let initial: Option<Vec<_>> = (0..self.state).map(|i| self.initial(graph, i)).collect();
        match initial {
            Some(initial) if !stacked.any(|index| graph.uses_result(self.node, index)) => {
                graphlathe_rewrite::forward(graph, self.node, &initial, rule);
                graph[self.node].is_removed()
            }
            _ => false,
        }
    }

    /// State that every trip passes on unchanged is read from outside the body.
    fn hoist_invariant_state(&self, graph: &mut Graph, context: &mut Context<'_>) {
        const RULE: &str = "invariant-loop-state";
        let mut results = Vec::new();
        for index in 0..self.state {
            let Some(initial) = self.initial(graph, index) else { continue };
            let carried = self.carried(graph, index);
            let mut next = self.next(graph, index);
            while let Some(copied) =
                graph.made_by(next, Op::Identity).and_then(|n| graph[n].input(0))
            {
                next = copied;
            }
            let is_invariant = [carried, initial].contains(&next)
                && !graph[initial].ty.kind_differs(&graph[carried].ty);
            let reads = graph[carried].uses().iter().filter(|used| used.node().is_some());
            let reads = reads.copied().collect_vec();
            // An output needs an Identity, which older opsets have only for tensors.
            let is_tensor = graph[initial].ty.as_tensor().is_some();
            let forwards_result = is_tensor && graph.uses_result(self.node, index);
            let is_used = !reads.is_empty() || forwards_result;
            if !is_invariant || !is_used || !context.permit(RULE, || graph.describe(self.node)) {
                continue;
            }
            reads.into_iter().for_each(|used| graph.set_use(used, initial));
            if forwards_result {
                results.extend(graph[self.node].output(index).map(|last| (last, initial)));
            }
        }
        graphlathe_rewrite::forward_some(graph, self.node, results, RULE);
        if !graph[self.node].is_removed() {
            self.fill_results(graph);
        }
    }

    /// A result that was an output has moved to an Identity. The state may have to stay all the same,
    /// and ONNX Runtime crashes on a loop with an omitted result.
    fn fill_results(&self, graph: &mut Graph) {
        for index in 0..self.state {
            if graph[self.node].output(index).is_none() {
                let (block, carried) = (graph[self.node].block(), self.carried(graph, index));
                let (name, ty) = (name!("{}/last", graph[carried].name), graph[carried].ty.clone());
                let unused = graph.add_value(block, name, ty);
                graph.set_result(self.node, index, Some(unused));
            }
        }
    }

    /// For each result, whether it is used, or is state that something used depends on.
    fn needed_results(&self, graph: &Graph) -> Vec<bool> {
        let outputs = graph[self.body].outputs();
        // A Scan's attributes count its stacked results, so those all stay.
        let is_scan = graph[self.node].kind() == Op::Scan;
        let is_used =
            |index| graph.uses_result(self.node, index) || (is_scan && index >= self.state);
        let mut needed = (0..graph[self.node].outputs().len()).map(is_used).collect_vec();
        let state: FxHashMap<_, _> = (0..self.state).map(|i| (self.carried(graph, i), i)).collect();
        let condition = outputs[..self.first_output].iter().map(Port::value);
        let results = needed.iter().positions(|&needed| needed).map(|i| self.next(graph, i));
        let mut pending = condition.chain(results).collect_vec();
        let mut seen = FxHashSet::default();
        while let Some(value) = pending.pop() {
            if graph[value].block() != self.body || !seen.insert(value) {
                continue;
            }
            pending.extend(graph.producer(value).into_iter().flat_map(|n| graph.dependencies(n)));
            if let Some(&index) = state.get(&value) {
                needed[index] = true;
                pending.push(self.next(graph, index));
            }
        }
        needed
    }

    fn drop_unused_state(&self, graph: &mut Graph, context: &mut Context<'_>) {
        let Repeat { node, body, state, first_input, first_output } = *self;
        let needed = self.needed_results(graph);
        // The first version of Loop must have some state.
        let needs_state = graph[node].kind() == Op::Loop
            && context.legality.schema(Op::Loop).is_some_and(|schema| schema.min_inputs > 2);
        if (needs_state && state > 0 && !needed[..state].contains(&true))
            || needed.iter().all_equal()
            || !context.permit("unused-loop-state", || graph.describe(node))
        {
            return;
        }
        graph.retain_outputs(body, |index, _| index < first_output || needed[index - first_output]);
        graph.retain_results(node, |index| needed[index]);
        remove_dead_among(graph, body);
        let stays = |index: usize| {
            !(first_input..first_input + state).contains(&index) || needed[index - first_input]
        };
        graph.retain_inputs(body, |index, _| stays(index));
        let inputs = graph[node].inputs().iter().enumerate().filter(|(index, _)| stays(*index));
        graph.set_inputs(node, inputs.map(|(_, input)| *input).collect_vec());
    }
}
