//! Type and shape inference, with symbolic dimensions and symbolic values of small integer tensors.
//!
//! Only the inputs' declarations and the weights are trusted, and not the names of dimensions; every
//! other type is worked out anew, but for the results of operators that have no rule. What inference
//! states holds on every run that ends without an error. Element types come from the schemas, and
//! shapes from each dialect's [`ShapeRules`], which see one node through a [`Site`]. What those rules
//! require of sizes becomes the graph's [`Constraints`].

mod control;
mod labels;
pub(crate) mod rules;
mod site;

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::dim::Requirement;
use crate::verify::{Diagnostic, Diagnostics};
use crate::{
    BlockId, Constraints, Dim, Function, Graph, Model, NodeId, Op, Operator, Source, Type, User,
    ValueId, name,
};
pub use labels::{label_of, without_labels};
use site::Findings;
pub use site::{Fact, Outcome, Site, Stop};

/// The shape rules of a dialect.
pub type ShapeRules = fn(&mut Site<'_>) -> Outcome;

/// Symbols that inference makes up start with this.
const FRESH: &str = "unk__";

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
    if !graph[Graph::MAIN].constraints.as_ref().is_some_and(|known| known.has_axes(axes.clone())) {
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

/// Whether inference made this symbol up, for a size that depends on data or that it cannot follow.
pub fn is_fresh(symbol: &str) -> bool {
    symbol.starts_with(FRESH)
}

#[derive(Default)]
struct Inference<'a> {
    functions: FxHashMap<&'a Operator, &'a Function>,
    errors: Vec<Diagnostic>,
    /// By node: whether some output needs it. A runtime may skip the others, whatever they require.
    needed: Vec<bool>,
    has_learnt: bool,
    /// Whether branches get constraints of their own.
    branches_learn: bool,
}

impl Inference<'_> {
    fn block(&mut self, graph: &mut Graph, block: BlockId) {
        for value in graph.weights(block).map(|(value, _)| value).collect::<Vec<_>>() {
            if graph[value].source() == Source::Constant {
                graph[value].contents =
                    graph.constant(value).and_then(|tensor| site::contents_of(&tensor));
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
            self.control_flow(graph, node)
        } else if let Some(schema) = graph[node].op.schema() {
            let mut site = Site::new(graph, &graph[node], schema);
            let outcome = (schema.dialect.shape_rules)(&mut site);
            (site.finish(), outcome)
        } else if let Some(function) = self.functions.get(&graph[node].op) {
            self.call(graph, node, function)
        } else {
            (Findings::default(), Err(Stop::NoRule))
        };
        let block = graph[node].block();
        if self.needed.get(node.index()) == Some(&true) {
            self.has_learnt |= learn(graph, block, &findings.requirements);
        }
        let mut facts = findings.facts.into_iter();
        for index in 0..graph[node].outputs().len() {
            let Fact { ty, contents } = facts.next().unwrap_or_default();
            let Some(value) = graph[node].output(index) else { continue };
            let declared = &graph[value].ty;
            let ty = match (&outcome, ty.leaf_dtype(), declared.leaf_dtype()) {
                (Err(Stop::NoRule), ..) if *declared != Type::Unknown => {
                    believed(graph, node, declared)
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
}

/// What is believed of the declared type of a result that no rule gives.
///
/// People make an input dynamic and leave the `value_info` of the fixed model, mostly with a batch of 1.
fn believed(graph: &Graph, node: NodeId, declared: &Type) -> Type {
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

/// By node: whether some output needs it.
fn needed_nodes(graph: &Graph) -> Vec<bool> {
    let mut needed = vec![false; graph.node_capacity()];
    for node in graph.walk().into_iter().rev() {
        let mut uses = graph[node].results().flat_map(|value| graph[value].uses());
        needed[node.index()] = uses.any(|used| match used.user {
            User::Node(user) => needed[user.index()],
            User::Block(block) => graph[block].owner().is_none_or(|owner| needed[owner.index()]),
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

/// Names each unknown axis of a tensor. Those of a sequence stay unknown: its elements may differ.
fn name_unknowns(graph: &mut Graph, ty: Type) -> Type {
    name_unknowns_from(graph, ty, 0)
}

/// The same, for axes that are known to be `least` or more.
fn name_unknowns_from(graph: &mut Graph, ty: Type, least: i64) -> Type {
    if !has_unknowns(&ty) {
        return ty;
    }
    ty.map_dims(|dim| {
        if dim.is_known() {
            return dim.clone();
        }
        graph.fresh_symbols += 1;
        Dim::symbol_at_least(name!("{FRESH}{}", graph.fresh_symbols - 1), least)
    })
}

fn has_unknowns(ty: &Type) -> bool {
    ty.shape().is_some_and(|shape| !shape.iter().all(Dim::is_known))
}

/// Whether a node only reshapes or broadcasts operands that are not empty.
fn keeps_elements(graph: &Graph, node: NodeId) -> bool {
    let is_filled = |value: ValueId| {
        graph[value].ty.shape().is_some_and(|shape| shape.iter().all(|size| size.bounds().0 > 0))
    };
    matches!(graph[node].op.id(), Op::Add | Op::MatMul | Op::Mul | Op::Reshape)
        && graph[node].operands().all(is_filled)
}

fn fresh_number(symbol: &str) -> Option<u64> {
    symbol.strip_prefix(FRESH)?.parse::<u32>().ok().map(u64::from)
}

/// The number after those of the made-up symbols that the interface has as labels.
fn first_free_symbol(graph: &Graph) -> u64 {
    let ports = graph.inputs().iter().chain(graph.outputs()).map(|port| &port.declared);
    let mut first = 0;
    for dim in ports.flat_map(Type::leaf_dims) {
        dim.for_each_symbol(&mut |symbol| {
            first = fresh_number(symbol).map_or(first, |n| first.max(n + 1))
        });
    }
    first
}
