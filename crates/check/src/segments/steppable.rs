//! Brings a model into the form that a [`Run`] steps through.

use graphlathe_ir::evaluate::{Evaluator, Feeds};
use graphlathe_ir::verify::{Stage, verify};
use graphlathe_ir::{BlockId, Graph, Model, NodeId, Op, Operator, Place, Tensor};
use graphlathe_passes::sanitize::constants;
use graphlathe_rewrite::{Context, Target};
use itertools::Itertools;

use super::run::Run;
use crate::emulate::{check_evaluator, has_half_type};
use crate::error::Error;
use crate::runnable::{Preparation, inline_for_running, prepare};

/// An If with fewer nodes is not worth a run to find its branch.
const LARGE_IF: usize = 16;

/// The model in the form that a [`Run`] needs: typed, in order, and with its functions inlined.
///
/// A run sees only the values of the main block. So if `run` gives an evaluator and inputs, each
/// large If is replaced by the branch that those take.
pub fn steppable(model: &Model, run: Option<(&dyn Evaluator, &Feeds)>) -> Result<Model, Error> {
    let mut model = model.clone();
    verify(&model, Stage::Raw)?;
    let context = &mut Context::new(Target::default(), &model);
    inline_for_running(&mut model, context)?;
    constants::run(&mut model, context)?;
    let mut model = prepare(&model, Preparation::default())?;
    let Some((evaluator, feeds)) = run else { return Ok(model) };
    if !evaluator.rounds_natively() && has_half_type(&model.graph) {
        check_evaluator(evaluator)?;
    }
    // A branch may hold Ifs of its own.
    while inline_taken_branches(&mut model, evaluator, feeds)? {
        model = prepare(&model, Preparation::default())?;
    }
    Ok(model)
}

/// Returns whether any If was replaced.
fn inline_taken_branches(
    model: &mut Model,
    evaluator: &dyn Evaluator,
    feeds: &Feeds,
) -> Result<bool, Error> {
    let graph = &model.graph;
    let ifs = graph.nodes(Graph::MAIN).filter(|&node| is_large_if(graph, node));
    let (ifs, conditions): (Vec<_>, Vec<_>) =
        ifs.filter_map(|node| Some((node, graph[node].input(0)?))).unzip();
    let computed = Run::values(evaluator, model, feeds, &conditions)?;

    let mut changed = false;
    for (node, condition) in ifs.into_iter().zip(conditions) {
        let Some(truth) = computed.get(&condition).and_then(Tensor::item) else { continue };
        let taken = if truth == 0.0 { "else_branch" } else { "then_branch" };
        let Some(branch) = model.graph[node].body(taken) else { continue };
        replace_by_branch(model, node, branch);
        changed = true;
    }
    Ok(changed)
}

fn is_large_if(graph: &Graph, node: NodeId) -> bool {
    if !graph[node].op.is(Op::If) {
        return false;
    }
    let mut inner = Vec::new();
    for branch in graph[node].blocks() {
        graph.walk_into(branch, &mut inner);
    }
    inner.len() >= LARGE_IF
}

fn replace_by_branch(model: &mut Model, node: NodeId, branch: BlockId) {
    let identity = Operator::at(Op::Identity, model.opset().unwrap_or(0));
    let graph = &mut model.graph;
    graph.hoist(branch);
    let yielded = graph[branch].outputs().iter().map(|port| port.value()).collect_vec();
    for (result, value) in graph[node].outputs().to_vec().into_iter().zip(yielded) {
        graph.add_node(Place::Before(node), identity.clone(), [Some(value)], Vec::new(), [result]);
    }
    graph.remove_node(node);
}
