//! Type and shape inference, with symbolic dimensions and symbolic values of small integer tensors.
//!
//! Only the inputs' declarations and the weights are trusted; every other type is worked out anew,
//! but for the results of operators that have no rule. What inference states holds on every run
//! that ends without an error. Element types come from the schemas, and shapes from each dialect's
//! [`ShapeRules`], which see one node through a [`Site`].

mod control;
pub(crate) mod rules;
mod site;

use rustc_hash::FxHashMap;

use crate::verify::{Diagnostic, Diagnostics};
use crate::{BlockId, Dim, Function, Graph, Model, Name, NodeId, Op, Source, Type, name};
pub use site::{Fact, Outcome, Site, Stop};

/// The shape rules of a dialect.
pub type ShapeRules = fn(&mut Site<'_>) -> Outcome;

/// Symbols that inference makes up start with this.
const FRESH: &str = "unk__";

/// Infers the type of every value of the main graph, whose nodes must be in order.
///
/// Fails with the nodes of the main block that can never run. Such a node in a subgraph only leaves
/// its results unknown, since exporters do write branches that are never taken.
pub fn infer(model: &mut Model) -> Result<(), Diagnostics> {
    let Model { graph, functions, info, .. } = model;
    let functions = functions.iter().map(|function| (&function.op, function)).collect();
    let mut inference = Inference { functions, errors: Vec::new() };
    graph.fresh_symbols = first_free_symbol(graph);
    for port in graph.inputs().to_vec() {
        let value = port.value();
        let weight = graph[value].weight.as_ref().map(|weight| weight.ty());
        let weight = weight.filter(|_| info.ir_version < 4 || port.declared == Type::Unknown);
        let ty = weight.unwrap_or_else(|| trusted(&port.declared));
        graph[value].ty = name_unknowns(graph, ty);
    }
    inference.block(graph, Graph::MAIN);
    Diagnostics::check(inference.errors)
}

/// Infers the results of a node whose operands are typed already. Fails if it can never run.
pub fn infer_node(graph: &mut Graph, node: NodeId) -> Result<(), String> {
    Inference { functions: FxHashMap::default(), errors: Vec::new() }.node(graph, node)
}

/// Whether inference made this symbol up, for a size that depends on data or that it cannot follow.
pub fn is_fresh(symbol: &str) -> bool {
    symbol.starts_with(FRESH)
}

struct Inference<'a> {
    functions: FxHashMap<&'a Op, &'a Function>,
    errors: Vec<Diagnostic>,
}

impl Inference<'_> {
    fn block(&mut self, graph: &mut Graph, block: BlockId) {
        for value in graph.weights(block).map(|(value, _)| value).collect::<Vec<_>>() {
            if graph[value].source() == Source::Constant {
                graph[value].contents =
                    graph.constant(value).and_then(|tensor| site::contents_of(&tensor));
            }
        }
        for node in graph.nodes(block).collect::<Vec<_>>() {
            if let Err(message) = self.node(graph, node)
                && block == Graph::MAIN
            {
                self.errors.push(Diagnostic::at(graph, node, message));
            }
        }
    }

    fn node(&mut self, graph: &mut Graph, node: NodeId) -> Result<(), String> {
        let (facts, outcome) = if graph[node].blocks().next().is_some() {
            self.control_flow(graph, node)
        } else if let Some(schema) = graph[node].op.schema() {
            let mut site = Site::new(graph, &graph[node], schema);
            let outcome = (schema.dialect.shape_rules)(&mut site);
            (site.finish(), outcome)
        } else if let Some(function) = self.functions.get(&graph[node].op) {
            self.call(graph, node, function)
        } else {
            (Vec::new(), Err(Stop::NoRule))
        };
        let mut facts = facts.into_iter();
        for index in 0..graph[node].outputs().len() {
            let Fact { ty, contents } = facts.next().unwrap_or_default();
            let Some(value) = graph[node].output(index) else { continue };
            let declared = &graph[value].ty;
            let ty = match (&outcome, ty.leaf_dtype(), declared.leaf_dtype()) {
                (Err(Stop::NoRule), ..) if *declared != Type::Unknown => trusted(declared),
                // An operand of unknown type must not cost its users their declared element types.
                (_, None, Some(_)) if ty.leaf().is_none() => declared.with_shape(None),
                (_, None, Some(dtype)) => ty.with_dtype(dtype),
                _ => ty,
            };
            graph[value].ty = name_unknowns(graph, ty);
            graph[value].contents = contents;
        }
        match outcome {
            Err(Stop::Invalid(message)) => Err(message),
            _ => Ok(()),
        }
    }
}

/// A declared type without the spellings of "any size" that look like a number or a name.
fn trusted(declared: &Type) -> Type {
    let vague = |name: &Name| name == "None" || !name.chars().any(char::is_alphabetic);
    declared.map_dims(|dim| match dim {
        Dim::Fixed(..0) => Dim::Unknown,
        _ if dim.as_symbol().is_some_and(vague) => Dim::Unknown,
        _ => dim.clone(),
    })
}

/// Names each unknown axis of a tensor. Those of a sequence stay unknown: its elements may differ.
fn name_unknowns(graph: &mut Graph, ty: Type) -> Type {
    if ty.shape().is_none_or(|shape| shape.iter().all(Dim::is_known)) {
        return ty;
    }
    ty.map_dims(|dim| if dim.is_known() { dim.clone() } else { fresh_symbol(graph) })
}

fn fresh_symbol(graph: &mut Graph) -> Dim {
    graph.fresh_symbols += 1;
    Dim::symbol(name!("{FRESH}{}", graph.fresh_symbols - 1))
}

fn fresh_number(symbol: &str) -> Option<u64> {
    symbol.strip_prefix(FRESH)?.parse::<u32>().ok().map(u64::from)
}

/// The number after those of the made-up symbols in the types that inference keeps.
fn first_free_symbol(graph: &Graph) -> u64 {
    let ports = graph.inputs().iter().chain(graph.outputs()).map(|port| &port.declared);
    let foreign = |&node: &NodeId| graph[node].op.standard_name().is_empty();
    let foreign = graph.walk().into_iter().filter(foreign).flat_map(|node| {
        let inputs =
            graph[node].blocks().flat_map(|block| graph[block].inputs()).map(|port| &port.declared);
        graph[node].results().map(|value| &graph[value].ty).chain(inputs)
    });
    let mut first = 0;
    for dim in ports.chain(foreign).flat_map(Type::leaf_dims) {
        dim.for_each_symbol(&mut |symbol| {
            first = fresh_number(symbol).map_or(first, |n| first.max(n + 1))
        });
    }
    first
}
