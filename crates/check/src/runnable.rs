//! The least that must be done to a model before it can be run and compared.

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds, Session};
use graphlathe_ir::infer::{infer, without_labels};
use graphlathe_ir::{Graph, Model, ModelInfo, Node, NodeId, NodeTable, Op, Operator, Source, Type};
use graphlathe_passes::sanitize::{constants, dead_code, inline, ir_version, names, structure};
use graphlathe_passes::{opset, shapes};
use graphlathe_rewrite::{Arithmetic, Context, Legality, Target};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::emulate;
use crate::error::Error;

/// The first IR version in which a weight need not also be an input.
const MIN_IR_VERSION: i64 = 4;
/// In elements.
const LARGE_TABLE: usize = 1 << 22;

/// What [`prepare`] does beyond what every model needs.
#[derive(Clone, Copy, Default)]
pub(crate) struct Preparation<'a> {
    /// Keep only what precedes custom operators.
    pub partial: bool,
    /// Round half types with added casts, as a device with this arithmetic does.
    pub emulate: Option<&'a Arithmetic>,
}

/// Whether some operator has neither a schema nor a function that defines it.
pub(crate) fn has_unknown_operators(model: &Model) -> bool {
    let is_unknown = |op: &Operator| op.schema().is_none() && model.function(op).is_none();
    model.graphs().any(|graph| graph.walk().iter().any(|&node| is_unknown(&graph[node].op)))
}

/// A clone of `model` that a runtime loads, and that gives the same outputs on every run.
pub(crate) fn prepare(model: &Model, how: Preparation<'_>) -> Result<Model, Error> {
    let mut model = model.clone();
    let context = &mut Context::new(Target::default(), &model);
    let emulate = if model.graphs().any(mentions_half_type) { how.emulate } else { None };
    structure::sort(&mut model, context)?;
    structure::prune_outputs(&mut model, context)?;
    // The edits below are made to the main graph only.
    if how.partial || emulate.is_some() || model.graphs().any(has_random_nodes) {
        inline_for_running(&mut model, context)?;
    }
    if model.info.ir_version < MIN_IR_VERSION {
        constants::run(&mut model, context)?;
    }
    // Declared types may be stale, and a runtime would act on them.
    shapes::establish_types(&mut model, context)?;
    let graph = &mut model.graph;
    // A runtime shares buffers between axes of one name, which may differ in size.
    for block in graph.blocks() {
        graph.update_ports(block, |declared, _| without_labels(declared));
    }
    if how.partial {
        cut_at_custom_operators(graph);
    }
    transpose_tables_once(graph);
    dead_code::remove_dead(graph);
    seed_random_nodes(graph);
    names::name_nodes(graph, false);
    names::name_blocks(graph);
    if let Some(arithmetic) = emulate {
        emulate::as_device(&mut model, arithmetic)?;
    }
    lower_ir_version(&mut model);
    Ok(model)
}

/// A clone of `graph` with what inference can tell. A model with errors still gets inputs, so that
/// the runtime can say what is wrong.
pub(crate) fn typed(graph: &Graph) -> Graph {
    let info = ModelInfo { ir_version: MIN_IR_VERSION, ..ModelInfo::default() };
    let mut model = Model { graph: graph.clone(), info, ..Model::default() };
    let _ = model.graph.sort();
    let _ = infer(&mut model);
    model.graph
}

/// A runtime that is older than the file may still know all that is in it.
fn lower_ir_version(model: &mut Model) {
    let needed = ir_version::needed(model);
    model.info.ir_version = needed.max(MIN_IR_VERSION);
}

/// A table that is also the last layer's weight would otherwise be transposed on every run.
fn transpose_tables_once(graph: &mut Graph) {
    for node in graph.walk() {
        let Some(result) = graph[node].output(0) else { continue };
        if graph[node].op.is(Op::Transpose)
            && let Some(table) = graph[node].input(0)
            && let Some(table) = graph.constant(table)
            && let &[rows, columns] = table.shape()
            && table.len() >= LARGE_TABLE
            && graph[node].ints("perm").is_none_or(|order| order == [1, 0])
            && !graph.is_output(result)
            && let Some(transposed) = table.strided(&[columns, rows], 0, &[1, columns as isize])
        {
            let constant =
                graph.add_constant(graph[result].block(), graph[result].name.clone(), transposed);
            graph.replace_uses(result, constant);
        }
    }
}

fn has_random_nodes(graph: &Graph) -> bool {
    graph.walk().iter().any(|&node| graph[node].is_random())
}

/// Numbers the random nodes that have no seed, so that the original and the result draw the same numbers.
fn seed_random_nodes(graph: &mut Graph) {
    let mut unseeded = graph.walk();
    unseeded.retain(|&node| graph[node].is_random() && graph[node].given("seed").is_none());
    for (seed, node) in unseeded.into_iter().enumerate() {
        if graph[node].op.is(Op::Dropout) {
            graph[node].set_attribute("seed", seed as i64);
        } else {
            graph[node].set_attribute("seed", seed as f32);
        }
    }
}

/// Inlines all functions, and moves their nodes to the model's own opsets.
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
        if op.schema().is_some() {
            *op = model.opsets.resolve(op.domain(), op.name());
        }
    }
    Ok(())
}

/// Also looks at attributes, since the graph's types may not have been inferred yet.
fn mentions_half_type(graph: &Graph) -> bool {
    emulate::has_half_type(graph)
        || graph.walk().iter().any(|&node| has_half_attribute(&graph[node]))
}

fn has_half_attribute(node: &Node) -> bool {
    let mut tensors = node.attributes().iter().flat_map(|attribute| attribute.value.tensors());
    let mut dtypes = ["to", "dtype", "output_dtype"].iter().filter_map(|name| node.dtype(name));
    tensors.any(|tensor| tensor.dtype().is_half()) || dtypes.any(|dtype| dtype.is_half())
}

/// The nodes of the main block that hold an unknown operator or depend on one, in order.
pub fn behind_custom_operators(graph: &Graph) -> Vec<NodeId> {
    let mut is_behind = NodeTable::filled(false);
    let mut behind = Vec::new();
    for node in graph.nodes(Graph::MAIN) {
        let mut producers =
            graph.dependencies(node).into_iter().filter_map(|value| graph.producer(value));
        if holds_custom_operator(graph, node) || producers.any(|producer| is_behind[producer]) {
            is_behind[node] = true;
            behind.push(node);
        }
    }
    behind
}

/// Whether the node itself, or one in its subgraphs, has no schema.
fn holds_custom_operator(graph: &Graph, node: NodeId) -> bool {
    let mut inner = graph[node].blocks().flat_map(|block| graph.nodes(block));
    graph[node].op.schema().is_none() || inner.any(|inner| holds_custom_operator(graph, inner))
}

/// Removes what cannot run, and makes the values that it read outputs.
fn cut_at_custom_operators(graph: &mut Graph) {
    let behind = behind_custom_operators(graph);
    let read = behind.iter().flat_map(|&node| graph.dependencies(node)).unique().collect_vec();
    let lost: FxHashSet<_> = behind.iter().flat_map(|&node| graph[node].results()).collect();
    let is_kept = graph.outputs().iter().map(|port| !lost.contains(&port.value())).collect_vec();
    graph.retain_outputs(Graph::MAIN, |index, _| is_kept[index]);
    for node in behind.into_iter().rev() {
        graph.remove_node(node);
    }
    for value in read {
        if matches!(graph[value].source(), Source::Node(_)) && !graph.is_output(value) {
            graph.add_output(Graph::MAIN, value, Type::Unknown);
        }
    }
}

/// How an evaluator is to load a model.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loading {
    /// As it is written.
    Plain,
    /// Likewise, as the model that others are held against.
    Reference,
    /// Whole, and with the runtime's own rewrites.
    Optimized,
}

/// Loads a prepared model. Each run gives the same outputs on the same inputs.
pub(crate) fn load<'a>(
    evaluator: &'a dyn Evaluator,
    model: &Model,
    loading: Loading,
) -> Result<Box<dyn Session + 'a>, EvalError> {
    let session = open(evaluator, model, loading)?;
    if !has_random_nodes(&model.graph) {
        return Ok(session);
    }
    Ok(Box::new(Reseeded { evaluator, model: model.clone(), loading, unused: Some(session) }))
}

/// A session goes on with its random numbers from run to run, so this one is opened anew for each.
struct Reseeded<'a> {
    evaluator: &'a dyn Evaluator,
    model: Model,
    loading: Loading,
    unused: Option<Box<dyn Session + 'a>>,
}

impl Session for Reseeded<'_> {
    fn run(&mut self, feeds: &Feeds) -> Result<Vec<Datum>, EvalError> {
        match self.unused.take() {
            Some(mut session) => session.run(feeds),
            None => open(self.evaluator, &self.model, self.loading)?.run(feeds),
        }
    }
}

/// If the CPU refuses a model, it is tried at an older opset, since a runtime may lack kernels for
/// the newest versions of operators that it has.
fn open<'a>(
    evaluator: &'a dyn Evaluator,
    model: &Model,
    loading: Loading,
) -> Result<Box<dyn Session + 'a>, EvalError> {
    let load = |model: &Model| match loading {
        Loading::Plain => evaluator.load(model),
        Loading::Reference => evaluator.load_reference(model),
        Loading::Optimized => evaluator.load_optimized(model),
    };
    let outcome = load(model);
    if matches!(outcome, Err(EvalError::Load(_)))
        && !evaluator.rounds_natively()
        && let Some(older) = at_older_opset(model)
        && let Ok(session) = load(&older)
    {
        return Ok(session);
    }
    outcome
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
    lower_ir_version(&mut older);
    Some(older)
}
