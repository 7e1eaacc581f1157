//! Flash attention takes no mask, and most batches need none. The model is therefore put in an If
//! that compares each mask with what it is without padding: all ones, or causal. One branch is the
//! model as it was, and the other has no masks. They share the weights.

use graphlathe_ir::{
    AttrValue, BlockId, DType, Graph, Model, Name, NodeBuilder, NodeId, Op, Place, Source, ValueId,
    attrs, name, op,
};
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::attention::has_fast_heads;
use super::plain_masks::{
    Mask, count_mismatches, droppable_mask, independent_query_flags, nodes_behind_elements,
    query_flags,
};
use crate::sanitize::dead_code::remove_dead;

const PASS: &str = "branch-on-mask";

/// An Attention that can run without its mask when that is plain.
struct MaskedAttention {
    node: NodeId,
    mask: Mask,
}

/// How the main graph is divided.
struct Plan {
    /// All of these must be plain for the unmasked branch to run.
    masks: Vec<Mask>,
    /// The nodes that go into both branches: all that the masks do not need.
    body: Vec<NodeId>,
    /// Those of the body that lose their mask in one branch.
    attentions: Vec<MaskedAttention>,
    /// The outputs of the model that the body computes.
    results: Vec<ValueId>,
}

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    if let Some(plan) = plan(graph, &context.legality.target().flash_head_sizes)
        && context.permit(PASS, || "the main graph".into())
    {
        context.findings.branching_masks = mask_inputs(graph, &plan.masks);
        branch(graph, plan);
    }
    Ok(())
}

/// `None` if no attention would gain, or if the body has subgraphs, which are not copied.
fn plan(graph: &Graph, fast_head_sizes: &[i64]) -> Option<Plan> {
    let mut causal_guesses = FxHashMap::default();
    let mut attentions = Vec::new();
    let mut masks = Vec::new();
    for node in graph.nodes(Graph::MAIN) {
        if graph[node].kind() == Op::Attention
            && has_fast_heads(graph, node, fast_head_sizes)
            && let Some(mask) = droppable_mask(graph, node, &mut causal_guesses)
        {
            attentions.push(MaskedAttention { node, mask });
            masks.push(mask);
            masks.extend(independent_query_flags(graph, node, mask));
        }
    }
    let masks = masks.into_iter().unique().collect_vec();
    let shared = FxHashSet::from_iter(graph.needed_for(masks.iter().map(|m| m.value), |_| false));
    let is_in_body = |node: &NodeId| !shared.contains(node);
    attentions.retain(|attention| is_in_body(&attention.node));
    let body = graph.nodes(Graph::MAIN).filter(is_in_body).collect_vec();
    let has_subgraphs = body.iter().any(|&node| graph[node].blocks().next().is_some());
    if attentions.is_empty() || has_subgraphs {
        return None;
    }
    let outputs = graph.outputs().iter().map(|port| port.value()).unique();
    let results = outputs.filter(|&value| graph.producer(value).as_ref().is_some_and(is_in_body));
    Some(Plan { masks, body, attentions, results: results.collect() })
}

/// The integer inputs, with a batch and a length, whose contents the masks are made of.
fn mask_inputs(graph: &Graph, masks: &[Mask]) -> Vec<Name> {
    let values = masks.iter().map(|mask| mask.value).collect_vec();
    let nodes = FxHashSet::from_iter(nodes_behind_elements(graph, &values));
    let mut names = Vec::new();
    for port in graph.inputs() {
        let input = &graph[port.value()];
        let is_read = values.contains(&port.value())
            || graph.consumers(port.value()).any(|node| nodes.contains(&node));
        let is_integer_matrix =
            input.ty.rank() == Some(2) && input.ty.dtype().is_some_and(|dtype| !dtype.is_float());
        if input.source() == Source::Input && is_read && is_integer_matrix {
            names.push(input.name.clone());
        }
    }
    names
}

/// Replaces the body by an If.
fn branch(graph: &mut Graph, plan: Plan) {
    let is_padded = add_condition(graph, &plan.masks);
    let masked = copy_body(graph, "masked", &plan);
    let unmasked = copy_body(graph, "unmasked", &plan);
    for MaskedAttention { node, mask } in &plan.attentions {
        drop_mask(graph, *node, unmasked.copies[node], mask);
    }
    let branches = attrs![
        then_branch = AttrValue::Graph(masked.block),
        else_branch = AttrValue::Graph(unmasked.block)
    ];
    // The If takes the outputs over from the body, which is then dead.
    let results = plan.results.into_iter().map(Some);
    let end = Place::End(Graph::MAIN);
    let node = graph.add_node(end, Op::If.into(), [Some(is_padded)], branches, results);
    graph[node].name = PASS.into();
    remove_dead(graph);
}

/// Adds the nodes that test whether any of `masks`, of which there is at least one, is not plain.
fn add_condition(graph: &mut Graph, masks: &[Mask]) -> ValueId {
    let mut builder = NodeBuilder::new(graph, Place::End(Graph::MAIN));
    let counts = masks.iter().map(|&mask| count_mismatches(&mut builder, mask)).collect_vec();
    let mut total = counts[0];
    for &count in &counts[1..] {
        total = op!(builder, Add(total, count));
    }
    let is_padded = op!(builder, Cast(total; to = DType::Bool));

    // The nodes are valid for any mask that was accepted, so `added.failure` is not looked at.
    let added = builder.finish();
    for constant in added.constants {
        graph[constant].name = name!("{PASS}/constant");
    }
    for node in added.nodes {
        if let Some(result) = graph[node].output(0) {
            graph[result].name = name!("{PASS}/{}", graph[node].op);
        }
    }
    is_padded
}

/// A subgraph with a copy of the body.
struct Branch {
    block: BlockId,
    /// The copy of each node.
    copies: FxHashMap<NodeId, NodeId>,
}

/// The names of the copies start with `prefix`, which is the subgraph's name too.
fn copy_body(graph: &mut Graph, prefix: &str, plan: &Plan) -> Branch {
    let block = graph.add_block(prefix);
    let mut values = FxHashMap::default();
    let mut copies = FxHashMap::default();
    for &id in &plan.body {
        let node = graph[id].clone();
        for result in node.results() {
            let name = name!("{prefix}/{}", graph[result].name);
            let copy = graph.add_value(block, name, graph[result].ty.clone());
            graph[copy].contents = graph[result].contents.clone();
            values.insert(result, copy);
        }
        // What the body does not compute is read from the main graph.
        let in_branch =
            |value: &Option<ValueId>| value.map(|old| *values.get(&old).unwrap_or(&old));
        let inputs = node.inputs().iter().map(in_branch);
        let outputs = node.outputs().iter().map(in_branch);
        let attributes = node.attributes().to_vec();
        let copy = graph.add_node(Place::End(block), node.op.clone(), inputs, attributes, outputs);
        graph[copy].name = name!("{prefix}/{}", node.name);
        graph[copy].origin = node.origin;
        copies.insert(id, copy);
    }
    for &result in &plan.results {
        graph.add_output(block, values[&result], graph[result].ty.clone());
    }
    Branch { block, copies }
}

/// Has `copy` do what the attention `original` does when its mask is plain.
fn drop_mask(graph: &mut Graph, original: NodeId, copy: NodeId, mask: &Mask) {
    let mut inputs = graph[copy].inputs().to_vec();
    // A plain mask hides no row entirely, so no query has to be zeroed.
    if query_flags(graph, original).is_some()
        && let Some(zeroed) = inputs[0]
        && let Some(mul) = graph.producer(zeroed)
    {
        inputs[0] = graph[mul].input(0);
    }
    inputs[3] = None;
    while inputs.last() == Some(&None) {
        inputs.pop();
    }
    graph.set_inputs(copy, inputs);
    if mask.is_causal {
        graph[copy].set_attribute("is_causal", 1);
    }
}
