//! Goes through a graph, applies each node's rule, and records what the rule has found.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::contents::contents_of;
use super::control::ControlFlow;
use super::fresh::{first_free_symbol, has_unknowns, name_unknowns_from};
use super::labels::{self, without_labels};
use super::outcome::{Outcome, Stop};
use super::rules;
use super::site::{Fact, Findings, Site};
use crate::dim::Requirement;
use crate::verify::{Diagnostic, Diagnostics};
use crate::{
    BlockId, Constraints, Dim, Function, Graph, Model, NodeId, NodeTable, Op, Operator, Place,
    Source, Type, User, ValueId,
};

/// How often the graph is gone through, while its later nodes still tell something about earlier ones.
const MAX_ROUNDS: usize = 6;

/// Each branch starts from a copy of what is known of the axes. Past this many in all, branches learn nothing.
const MAX_BRANCH_FACTS: usize = 1 << 18;

/// Infers the type of every value of the main graph, whose nodes must be in order.
///
/// Fails with the nodes of the main block that can never run. Such a node in a subgraph only leaves
/// its results unknown, since exporters do write branches that are never taken.
pub fn infer(model: &mut Model) -> Result<(), Diagnostics> {
    forget_constraints(&mut model.graph);
    infer_again(model)
}

/// Like [`infer`], for a model that has only been rewritten since. What its original required of the
/// inputs stays known, though the nodes that showed it may be gone.
pub fn infer_again(model: &mut Model) -> Result<(), Diagnostics> {
    infer_from(model, labels::input_types)
}

/// Like [`infer`], but believes the names of the inputs' axes. This gives the sizes that the exporter
/// expects, which suit an estimate. No rewrite may rest on them.
pub fn infer_by_labels(model: &mut Model) -> Result<(), Diagnostics> {
    forget_constraints(&mut model.graph);
    infer_from(model, labels::expected_types)
}

fn infer_from(
    model: &mut Model,
    input_types: fn(&mut Graph, i64) -> Vec<Type>,
) -> Result<(), Diagnostics> {
    let Model { graph, functions, info, .. } = model;
    graph.fresh_symbols = first_free_symbol(graph);
    let inputs = input_types(graph, info.ir_version);
    let axes = inputs.iter().flat_map(Type::leaf_dims).filter_map(Dim::as_symbol);
    let axes_count = axes.clone().count();
    let known = graph[Graph::MAIN].constraints.as_ref();
    let has_same_axes = known.is_some_and(|known| known.has_axes(axes.clone()));
    if !has_same_axes {
        forget_constraints(graph);
        graph[Graph::MAIN].constraints = Some(Arc::new(Constraints::of_axes(axes)));
    }
    let mut inference = Inference {
        functions: functions.iter().map(|function| (&function.op, function)).collect(),
        errors: Vec::new(),
        needed: needed_nodes(graph),
        has_learnt: false,
        branches_learn: graph.blocks().len() * axes_count <= MAX_BRANCH_FACTS,
    };
    let first_fresh = graph.fresh_symbols;
    for _ in 0..MAX_ROUNDS {
        inference.has_learnt = false;
        graph.fresh_symbols = first_fresh;
        for (index, ty) in inputs.iter().enumerate() {
            let value = graph.inputs()[index].value();
            graph[value].ty = simplified(graph.constraints(Graph::MAIN), ty.clone());
        }
        inference.block(graph, Graph::MAIN);
        if !inference.has_learnt || !inference.errors.is_empty() {
            break;
        }
    }
    Diagnostics::check(inference.errors)
}

/// Infers the results of a node whose operands are typed already. Fails if it can never run.
pub fn infer_node(graph: &mut Graph, node: NodeId) -> Result<(), String> {
    Inference::default().node(graph, node)
}

#[derive(Default)]
struct Inference<'a> {
    functions: FxHashMap<&'a Operator, &'a Function>,
    errors: Vec<Diagnostic>,
    /// Whether some output needs a node. A runtime may skip the others, whatever they require.
    needed: NodeTable<bool>,
    has_learnt: bool,
    /// Whether branches get constraints of their own.
    branches_learn: bool,
}

impl Inference<'_> {
    fn block(&mut self, graph: &mut Graph, block: BlockId) {
        for value in graph.weights(block).map(|(value, _)| value).collect::<Vec<_>>() {
            if graph[value].source() == Source::Constant {
                graph[value].contents =
                    graph.constant(value).and_then(|tensor| contents_of(&tensor));
                graph[value].sizes = None;
            }
        }
        graph[block].always_fails = false;
        for node in graph.nodes(block).collect::<Vec<_>>() {
            let Err(message) = self.node(graph, node) else { continue };
            graph[block].always_fails = true;
            if block == Graph::MAIN {
                self.errors.push(Diagnostic::at(graph, node, message));
            }
        }
    }

    fn node(&mut self, graph: &mut Graph, node: NodeId) -> Result<(), String> {
        let (findings, outcome) = if graph[node].blocks().next().is_some() {
            let branches_learn = self.branches_learn;
            let infer_block = &mut |graph: &mut Graph, block| self.block(graph, block);
            ControlFlow { infer_block, branches_learn }.infer(graph, node)
        } else if let Some(schema) = graph[node].op.schema() {
            let mut site = Site::new(graph, &graph[node], schema);
            let outcome = rules::apply(&mut site);
            (site.finish(), outcome)
        } else if let Some(function) = self.functions.get(&graph[node].op) {
            self.call(graph, node, function)
        } else {
            (Findings::default(), Err(Stop::NoRule))
        };
        let block = graph[node].block();
        if self.needed[node] {
            self.has_learnt |= learn(graph, block, &findings.requirements);
        }
        let mut facts = findings.facts.into_iter();
        for index in 0..graph[node].outputs().len() {
            let Fact { ty, contents } = facts.next().unwrap_or_default();
            let Some(value) = graph[node].output(index) else { continue };
            let declared = &graph[value].ty;
            let ty = match (&outcome, ty.leaf_dtype(), declared.leaf_dtype()) {
                (Err(Stop::NoRule), ..) if *declared != Type::Unknown => {
                    trusted_part(graph, node, declared)
                }
                // An operand of unknown type must not cost its users their declared element types.
                (_, None, Some(_)) if ty.leaf().is_none() => declared.with_shape(None),
                (_, None, Some(dtype)) => ty.with_dtype(dtype),
                _ => ty,
            };
            let ty = simplified(graph.constraints(block), ty);
            let least = i64::from(has_unknowns(&ty) && keeps_elements(graph, node));
            graph[value].ty = name_unknowns_from(graph, ty, least);
            set_contents(graph, value, contents, findings.may_wrap);
        }
        match outcome {
            Err(Stop::Invalid(message)) => Err(message),
            _ => Ok(()),
        }
    }

    /// Infers a scratch copy of the function's body, as this node calls it.
    fn call(
        &mut self,
        graph: &mut Graph,
        node: NodeId,
        function: &Function,
    ) -> (Findings, Outcome) {
        let mut scratch = Graph::default();
        scratch.fresh_symbols = graph.fresh_symbols;
        scratch[Graph::MAIN].constraints = graph[Graph::MAIN].constraints.clone();
        let mut argument = |value| {
            let copy = match graph.constant(value) {
                Some(tensor) => scratch.add_constant(Graph::MAIN, "", tensor),
                None => scratch.add_input(Graph::MAIN, "", graph[value].ty.clone()),
            };
            scratch[copy].contents = graph[value].contents.clone();
            copy
        };
        let arguments: Vec<_> =
            graph[node].inputs().iter().map(|input| input.map(&mut argument)).collect();
        let instance =
            scratch.instantiate(Place::End(Graph::MAIN), function, &graph[node], &arguments, "");
        let outer_errors = std::mem::take(&mut self.errors);
        let needed = std::mem::take(&mut self.needed);
        if scratch.sort().is_ok() {
            self.block(&mut scratch, Graph::MAIN);
        }
        self.needed = needed;
        let errors = std::mem::replace(&mut self.errors, outer_errors);
        graph.fresh_symbols = scratch.fresh_symbols;
        let result = |value: &Option<ValueId>| match *value {
            Some(value) => {
                Fact { ty: scratch[value].ty.clone(), contents: scratch[value].contents.clone() }
            }
            None => Fact::default(),
        };
        let outcome = match errors.first() {
            Some(error) => Err(Stop::Invalid(format!("in its function, {error}"))),
            None => Ok(()),
        };
        let facts = instance.results.iter().map(result).collect();
        (Findings { facts, ..Findings::default() }, outcome)
    }
}

/// What can be trusted of the declared type of a result that no rule gives.
///
/// People make an input dynamic and leave the `value_info` of the fixed model, mostly with a batch of 1.
fn trusted_part(graph: &Graph, node: NodeId, declared: &Type) -> Type {
    let is_fixed = |ty: &Type| ty.leaf_dims().iter().all(|dim| dim.fixed().is_some());
    if graph[node].operands().all(|operand| is_fixed(&graph[operand].ty)) {
        return without_labels(declared);
    }
    let may_be_stale = |dim: &Dim| dim.is(1) || is_fixed(declared);
    without_labels(declared)
        .map_dims(|dim| if may_be_stale(dim) { Dim::Unknown } else { dim.clone() })
}

fn forget_constraints(graph: &mut Graph) {
    for block in graph.blocks() {
        graph[block].constraints = None;
    }
}

/// Whether some output needs each node.
fn needed_nodes(graph: &Graph) -> NodeTable<bool> {
    let mut needed = NodeTable::with_len(graph.node_capacity());
    for node in graph.walk().into_iter().rev() {
        let mut uses = graph[node].results().flat_map(|value| graph[value].uses());
        needed[node] = uses.any(|used| match used.user {
            User::Node(user) => needed[user],
            User::Block(block) => graph[block].owner().is_none_or(|owner| needed[owner]),
        });
    }
    needed
}

/// Adds to the constraints of a block that has its own, and says whether anything was new.
fn learn(graph: &mut Graph, block: BlockId, requirements: &[Requirement]) -> bool {
    let Some(constraints) = &mut graph[block].constraints else { return false };
    let before = constraints.learnt();
    for requirement in requirements {
        Arc::make_mut(constraints).require(requirement);
    }
    constraints.learnt() > before
}

fn simplified(constraints: &Constraints, ty: Type) -> Type {
    if !ty.leaf_dims().iter().any(|dim| constraints.affect(dim)) {
        return ty;
    }
    ty.map_dims(|dim| constraints.simplify(dim))
}

fn set_contents(graph: &mut Graph, value: ValueId, contents: Option<Arc<[Dim]>>, may_wrap: bool) {
    let constraints = graph.constraints(graph[value].block());
    let mut contents = contents.map(|elements| {
        if !elements.iter().any(|element| constraints.affect(element)) {
            return elements;
        }
        elements.iter().map(|element| constraints.simplify(element)).collect()
    });
    graph[value].sizes = if may_wrap { contents.take() } else { None };
    graph[value].contents = contents;
}

/// Whether a node only reshapes or broadcasts operands that are not empty.
fn keeps_elements(graph: &Graph, node: NodeId) -> bool {
    let is_non_empty = |value: ValueId| {
        graph[value].ty.shape().is_some_and(|shape| shape.iter().all(|size| size.bounds().0 > 0))
    };
    matches!(graph[node].op.id(), Op::Add | Op::MatMul | Op::Mul | Op::Reshape)
        && graph[node].operands().all(is_non_empty)
}
