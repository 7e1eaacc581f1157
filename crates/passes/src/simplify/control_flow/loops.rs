//! Loop and Scan nodes with state that never changes, or that nothing uses.

use graphlathe_ir::{BlockId, Graph, NodeId, Op, Port, ValueId, name};
use graphlathe_rewrite::{Context, Matching, forward, forward_some};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::sanitize::dead_code::remove_dead_among;

pub const INVARIANT_STATE: &str = "invariant-loop-state";
pub const UNUSED_STATE: &str = "unused-loop-state";

/// A Loop or a Scan. Its first results are the state, and the others are stacked over the trips.
pub struct Loop {
    node: NodeId,
    body: BlockId,
    /// How many values of state it carries.
    state_count: usize,
    /// Where the state starts among the inputs, of both the node and the body.
    first_input: usize,
    /// Where it starts among the body's outputs.
    first_output: usize,
}

impl Loop {
    /// `None` for any other node, and for one whose body does not fit it.
    pub fn of(graph: &Graph, id: NodeId) -> Option<Loop> {
        let node = &graph[id];
        let body = node.body("body")?;
        let input_count = node.inputs().len();
        let found = match node.kind() {
            // A trip count and a condition precede the state; the body gives the condition first.
            Op::Loop => {
                let state_count = input_count.checked_sub(2)?;
                Loop { node: id, body, state_count, first_input: 2, first_output: 1 }
            }
            Op::Scan => {
                let scanned = usize::try_from(node.int("num_scan_inputs")?).ok()?;
                let state_count = input_count.checked_sub(scanned)?;
                Loop { node: id, body, state_count, first_input: 0, first_output: 0 }
            }
            _ => return None,
        };
        let fits = graph[body].inputs().len() == input_count
            && graph[body].outputs().len() == found.first_output + node.outputs().len()
            && found.state_count <= node.outputs().len();
        if fits { Some(found) } else { None }
    }

    pub fn simplify(&self, graph: &mut Graph, context: &mut Context<'_>) {
        self.hoist_invariant_state(graph, context);
        if !graph[self.node].is_removed() {
            self.restore_state_results(graph);
            self.drop_unused_state(graph, context);
        }
    }

    /// For a loop that makes no trip. It stays if something that it stacks is needed. Says whether
    /// it was replaced.
    pub fn replace_by_initial_state(&self, graph: &mut Graph, rule: &str) -> bool {
        let mut stacked = self.state_count..graph[self.node].outputs().len();
        if stacked.any(|index| graph.uses_result(self.node, index)) {
            return false;
        }
        let initial: Option<Vec<_>> =
            (0..self.state_count).map(|index| self.initial(graph, index)).collect();
        let Some(initial) = initial else { return false };
        forward(graph, self.node, &initial, rule);
        graph[self.node].is_removed()
    }

    /// One value of state, before the first trip.
    fn initial(&self, graph: &Graph, index: usize) -> Option<ValueId> {
        graph[self.node].input(self.first_input + index)
    }

    /// One value of state, as a trip receives it.
    fn current(&self, graph: &Graph, index: usize) -> ValueId {
        graph[self.body].inputs()[self.first_input + index].value()
    }

    /// What a trip gives for one of the node's results.
    fn next(&self, graph: &Graph, index: usize) -> ValueId {
        graph[self.body].outputs()[self.first_output + index].value()
    }

    /// The initial value of one state, if every trip passes that on unchanged.
    fn invariant(&self, graph: &Graph, index: usize) -> Option<ValueId> {
        let initial = self.initial(graph, index)?;
        let current = self.current(graph, index);
        let mut next = self.next(graph, index);
        while let Some(copy) = graph.made_by(next, Op::Identity)
            && let Some(source) = graph[copy].input(0)
        {
            next = source;
        }
        let is_unchanged = next == current || next == initial;
        let is_same_kind = !graph[initial].ty.kind_differs(&graph[current].ty);
        if is_unchanged && is_same_kind { Some(initial) } else { None }
    }

    /// Invariant state is read from outside the loop, both in the body and after it.
    fn hoist_invariant_state(&self, graph: &mut Graph, context: &mut Context<'_>) {
        let mut replacements = Vec::new();
        for index in 0..self.state_count {
            let Some(initial) = self.invariant(graph, index) else { continue };
            let uses = graph[self.current(graph, index)].uses().iter();
            let reads = uses.filter(|used| used.node().is_some()).copied().collect_vec();
            // An output needs an Identity, which older opsets have only for tensors.
            let is_tensor = graph[initial].ty.as_tensor().is_some();
            let replaces_result = is_tensor && graph.uses_result(self.node, index);
            let changes_anything = !reads.is_empty() || replaces_result;
            if !changes_anything || !context.permit(INVARIANT_STATE, || graph.describe(self.node)) {
                continue;
            }
            for read in reads {
                graph.set_use(read, initial);
            }
            if replaces_result && let Some(result) = graph[self.node].output(index) {
                replacements.push((result, initial));
            }
        }
        forward_some(graph, self.node, replacements, INVARIANT_STATE);
    }

    /// Hoisting moves a result that was an output to an Identity. The state may have to stay all the
    /// same, and ONNX Runtime crashes on a loop with an omitted result.
    fn restore_state_results(&self, graph: &mut Graph) {
        for index in 0..self.state_count {
            if graph[self.node].output(index).is_none() {
                let state = &graph[self.current(graph, index)];
                let name = name!("{}/last", state.name);
                let unused = graph.add_value(graph[self.node].block(), name, state.ty.clone());
                graph.set_result(self.node, index, Some(unused));
            }
        }
    }

    /// For each result, whether it is used, or is state that something used depends on.
    fn needed_results(&self, graph: &Graph) -> Vec<bool> {
        // A Scan's attributes count its stacked results, so those all stay.
        let is_scan = graph[self.node].kind() == Op::Scan;
        let is_used =
            |index| graph.uses_result(self.node, index) || (is_scan && index >= self.state_count);
        let mut needed = (0..graph[self.node].outputs().len()).map(is_used).collect_vec();

        let index_of_state: FxHashMap<ValueId, usize> =
            (0..self.state_count).map(|index| (self.current(graph, index), index)).collect();
        let condition = graph[self.body].outputs()[..self.first_output].iter().map(Port::value);
        let results =
            needed.iter().positions(|&needed| needed).map(|index| self.next(graph, index));
        let mut pending = condition.chain(results).collect_vec();
        let mut seen = FxHashSet::default();
        while let Some(value) = pending.pop() {
            if graph[value].block() != self.body || !seen.insert(value) {
                continue;
            }
            if let Some(producer) = graph.producer(value) {
                pending.extend(graph.dependencies(producer));
            }
            if let Some(&index) = index_of_state.get(&value) {
                needed[index] = true;
                pending.push(self.next(graph, index));
            }
        }
        needed
    }

    fn drop_unused_state(&self, graph: &mut Graph, context: &mut Context<'_>) {
        let Loop { node, body, state_count, first_input, first_output } = *self;
        let needed = self.needed_results(graph);
        // If none is needed, the whole node is dead code.
        if needed.iter().all_equal() {
            return;
        }
        // The first version of Loop must have some state.
        let must_have_state = graph[node].kind() == Op::Loop
            && context.legality.schema(Op::Loop).is_some_and(|schema| schema.min_inputs > 2);
        let loses_all_state = state_count > 0 && !needed[..state_count].contains(&true);
        let would_be_invalid = must_have_state && loses_all_state;
        if would_be_invalid || !context.permit(UNUSED_STATE, || graph.describe(node)) {
            return;
        }

        graph.retain_outputs(body, |index, _| index < first_output || needed[index - first_output]);
        graph.retain_results(node, |index| needed[index]);
        remove_dead_among(graph, body);
        let state_inputs = first_input..first_input + state_count;
        let stays = |index: usize| !state_inputs.contains(&index) || needed[index - first_input];
        graph.retain_inputs(body, |index, _| stays(index));
        let inputs = graph[node].inputs().iter().enumerate().filter(|(index, _)| stays(*index));
        graph.set_inputs(node, inputs.map(|(_, input)| *input).collect_vec());
    }
}
