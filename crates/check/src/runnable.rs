//! The least that must be done to a model before it can be run and compared.

use graphlathe_ir::evaluate::{EvalError, Evaluator, Session};
use graphlathe_ir::infer::without_labels;
use graphlathe_ir::{Graph, Model, NodeId, Source, Type};
use graphlathe_passes::sanitize::{constants, dead_code, inline, ir_version, names, structure};
use graphlathe_passes::{opset, shapes};
use graphlathe_rewrite::{Context, Legality, Target};
use itertools::Itertools;

use super::emulate;
use crate::error::Error;

pub(super) fn has_unknown_operators(model: &Model) -> bool {
    model.graphs().any(|graph| {
        graph.walk().iter().any(|&node| {
            graph[node].op.schema().is_none() && model.function(&graph[node].op).is_none()
        })
    })
}

/// If `partial`, keeps only what precedes custom operators. If `emulate`, rounds half types.
pub(crate) fn prepare(model: &Model, partial: bool, emulate: bool) -> Result<Model, Error> {
    let mut model = model.clone();
    let context = &mut Context::new(Target::default(), &model);
    let is_random = |graph: &Graph| graph.walk().iter().any(|&node| graph[node].is_random());
    let emulate = emulate && model.graphs().any(mentions_half_type);
    structure::sort(&mut model, context)?;
    structure::prune_outputs(&mut model, context)?;
    if partial || emulate || model.graphs().any(is_random) {
        inline_for_running(&mut model, context)?;
    }
    if model.info.ir_version < 4 {
        constants::run(&mut model, context)?;
    }
    // Declared types may be stale, and a runtime would act on them.
    shapes::establish_types(&mut model, context)?;
    let graph = &mut model.graph;
    // A runtime shares buffers between axes of one name, which may differ in size.
    for block in graph.blocks() {
        graph.update_ports(block, |declared, _| without_labels(declared));
    }
    if partial {
        cut_at_custom_operators(graph);
    }
    dead_code::remove_dead(graph);
    let random = graph
        .walk()
        .into_iter()
        .filter(|&node| graph[node].is_random() && graph[node].given("seed").is_none());
    for (seed, node) in random.collect_vec().into_iter().enumerate() {
        if graph[node].op.name() == "Dropout" {
            graph[node].set_attribute("seed", seed as i64)
        } else {
            graph[node].set_attribute("seed", seed as f32)
        }
    }
    names::name_nodes(graph, false);
    names::name_blocks(graph);
    if emulate {
        emulate::round_everywhere(&mut model);
    }
    // A runtime that is older than the file may still know all that is in it.
    model.info.ir_version = ir_version::needed(&model).0.max(4);
    Ok(model)
}

pub(crate) fn inline_for_running(
    model: &mut Model,
    context: &mut Context<'_>,
) -> Result<(), Error> {
    if model.functions.is_empty() {
        return Ok(());
    }
    inline::run(model, context)?;
    // A function may import another opset, under which its operators mean the same.
    for node in model.graph.walk() {
        let op = &mut model.graph[node].op;
        *op = op.schema().map_or(op.clone(), |_| model.opsets.resolve(op.domain(), op.name()));
    }
    Ok(())
}

fn mentions_half_type(graph: &Graph) -> bool {
    let in_attributes = |node: &NodeId| {
        let node = &graph[*node];
        let tensors = node
            .attributes()
            .iter()
            .flat_map(|attribute| attribute.value.tensors())
            .map(|tensor| tensor.dtype());
        tensors
            .chain(["to", "dtype", "output_dtype"].iter().filter_map(|name| node.dtype(name)))
            .any(|dtype| dtype.is_half())
    };
    emulate::has_half_type(graph) || graph.walk().iter().any(in_attributes)
}

/// The nodes of the main block that hold an unknown operator or depend on one, in order.
pub fn behind_custom_operators(graph: &Graph) -> Vec<NodeId> {
    let mut behind = vec![false; graph.node_capacity()];
    let is_behind = |node: &NodeId| {
        let mut nodes = vec![*node];
        graph[*node].blocks().for_each(|block| graph.walk_into(block, &mut nodes));
        let mut producers =
            graph.dependencies(*node).into_iter().filter_map(|value| graph.producer(value));
        behind[node.index()] = nodes.iter().any(|&inner| graph[inner].op.schema().is_none())
            || producers.any(|p| behind[p.index()]);
        behind[node.index()]
    };
    graph.nodes(Graph::MAIN).filter(is_behind).collect()
}

/// Removes what cannot run, and makes the values that it read outputs.
fn cut_at_custom_operators(graph: &mut Graph) {
    let behind = behind_custom_operators(graph);
    let read = behind.iter().flat_map(|&node| graph.dependencies(node)).unique().collect_vec();
    let lost =
        behind.iter().flat_map(|&node| graph[node].results()).collect::<rustc_hash::FxHashSet<_>>();
    let kept = graph.outputs().iter().map(|port| !lost.contains(&port.value())).collect_vec();
    graph.retain_outputs(Graph::MAIN, |index, _| kept[index]);
    behind.into_iter().rev().for_each(|node| graph.remove_node(node));
    for value in read {
        if matches!(graph[value].source(), Source::Node(_)) && !graph.is_output(value) {
            graph.add_output(Graph::MAIN, value, Type::Unknown);
        }
    }
}

/// A runtime may lack kernels for a new opset that it has for the same operators at an older one.
pub(crate) fn load<'a>(
    evaluator: &'a dyn Evaluator,
    model: &Model,
) -> Result<Box<dyn Session + 'a>, EvalError> {
    evaluator.load(model).or_else(|error| match &error {
        EvalError::Load(_) if !evaluator.rounds_natively() => {
            at_older_opset(model).and_then(|older| evaluator.load(&older).ok()).ok_or(error)
        }
        _ => Err(error),
    })
}

/// The model at the last opset before bf16 came to most operators, if it is past that and can go back.
fn at_older_opset(model: &Model) -> Option<Model> {
    const OLDER: i64 = 21;
    if model.opset()? <= OLDER {
        return None;
    }
    let mut model = model.clone();
    let legality = Legality::new(Target::default().at_opset(OLDER), &model);
    opset::canonicalize(&mut model, &mut Context::with_legality(legality.clone())).ok()?;
    let mut older = opset::legalized(model, &legality).ok()?;
    older.info.ir_version = ir_version::needed(&older).0.max(4);
    Some(older)
}
