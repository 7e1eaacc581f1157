//! The verifier. A model is well formed if, in the main graph and in every function:
//!
//! 1. Every operand is defined, in the node's block or one around it. Only an output of the main
//!    graph may be undefined, and only until it is sanitized.
//! 2. Nodes follow the nodes that they depend on. Before sanitizing, it is enough that they could.
//! 3. A value's uses are exactly the operands and outputs that name it.
//! 4. A node of a known operator has the inputs, outputs and attributes that its schema asks for,
//!    and their types are allowed and agree. Whatever is unknown of a type passes.
//! 5. Only a function's body refers to a caller's attributes, and no subgraph is passed to one.
//! 6. A weight has the type of its value, and a block's ports have the types of theirs.
//! 7. No function is defined twice or calls itself, and the limits below hold once all are inlined.

use std::fmt;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::{
    AttrValue, BlockId, Graph, Model, Node, NodeId, Operator, Source, Type, Use, ValueId,
    ValueTable,
};

/// How deep subgraphs may nest. Protobuf's own readers stop at about this depth.
pub const MAX_NESTING: usize = 32;
/// How deep calls of functions may nest.
pub const MAX_CALL_DEPTH: usize = 100;
/// How many nodes inlining all functions may add.
pub const MAX_EXPANSION: usize = 5_000_000;

/// Something that is wrong with a model.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Diagnostic {
    /// The node or other part at fault; empty for the model as a whole.
    pub subject: String,
    /// What is wrong with it.
    pub message: String,
}

/// One or more diagnostics, as an error.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Diagnostics(pub Vec<Diagnostic>);

/// How much the verifier asks of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// As read: nodes may be out of order, outputs disconnected and declared types stale.
    Raw,
    /// In order, with every output defined and with types that fit the schemas.
    Sanitized,
}

impl Diagnostic {
    /// A problem with one node, which is named as [`Graph::describe`] names it.
    pub fn at(graph: &Graph, node: NodeId, message: impl Into<String>) -> Diagnostic {
        Diagnostic { subject: graph.describe(node), message: message.into() }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.subject.as_str() {
            "" => f.write_str(&self.message),
            subject => write!(f, "{subject}: {}", self.message),
        }
    }
}

impl Diagnostics {
    /// Fails unless `found` is empty.
    pub fn check(found: Vec<Diagnostic>) -> Result<(), Diagnostics> {
        if found.is_empty() { Ok(()) } else { Err(Diagnostics(found)) }
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_slice() {
            [only] => only.fmt(f),
            all => write!(f, "{} problems:\n  {}", all.len(), all.iter().format("\n  ")),
        }
    }
}

/// Holds a model against the rules in this module's header, and gives every problem that it finds.
pub fn verify(model: &Model, stage: Stage) -> Result<(), Diagnostics> {
    let mut found = Vec::new();
    for (index, graph) in model.graphs().enumerate() {
        let function = index.checked_sub(1).map(|index| &model.functions[index].op);
        let mut verifier = Verifier {
            model,
            graph,
            stage,
            in_function: function.is_some(),
            defined: ValueTable::with_len(graph.value_capacity()),
            uses: ValueTable::with_len(graph.value_capacity()),
            found: Vec::new(),
        };
        verifier.run();
        found.extend(verifier.found.into_iter().map(|mut diagnostic| {
            if let Some(op) = function {
                diagnostic.subject = format!("function {op}: {}", diagnostic.subject);
            }
            diagnostic
        }));
    }
    found.extend(
        check_calls(model).err().map(|message| Diagnostic { subject: String::new(), message }),
    );
    Diagnostics::check(found)
}

struct Verifier<'a> {
    model: &'a Model,
    graph: &'a Graph,
    stage: Stage,
    in_function: bool,
    defined: ValueTable<bool>,
    uses: ValueTable<usize>,
    found: Vec<Diagnostic>,
}

impl Verifier<'_> {
    fn run(&mut self) {
        let graph = self.graph;
        if self.stage == Stage::Raw {
            for cycle in graph.blocks().into_iter().filter_map(|block| graph.sorted(block).err()) {
                let path = cycle
                    .iter()
                    .take(8)
                    .map(|&node| format!("{:?}", graph.label(node)))
                    .join(" <- ");
                self.found.push(Diagnostic::at(
                    graph,
                    cycle[0],
                    format!("it is part of a cycle: {path}"),
                ));
            }
        }
        self.block(Graph::MAIN);
        for value in graph.values() {
            let uses = graph[value].uses();
            if uses.len() != self.uses[value] || uses.iter().any(|&u| graph.used(u) != Some(value))
            {
                self.report_value(value, "its list of uses is out of date".into());
            }
        }
    }

    fn report_value(&mut self, value: ValueId, message: String) {
        self.found
            .push(Diagnostic { subject: format!("value {:?}", self.graph[value].name), message });
    }

    fn block(&mut self, block: BlockId) {
        let graph = self.graph;
        for (value, weight) in graph.weights(block) {
            if weight.ty().kind_differs(&graph[value].ty) {
                self.report_value(
                    value,
                    format!("it is {}, but its data is {}", graph[value].ty, weight.ty()),
                );
            }
        }
        for node in graph.nodes(block) {
            for inner in graph[node].blocks() {
                self.block(inner);
            }
            for (index, value) in graph[node].inputs().iter().enumerate() {
                if let Some(problem) =
                    value.and_then(|value| self.check_use(value, Use::by_node(node, index)))
                {
                    self.found.push(Diagnostic::at(graph, node, problem));
                }
            }
            if let Err(problem) = self.check_node(&graph[node]) {
                self.found.push(Diagnostic::at(graph, node, problem));
            }
            for value in graph[node].results() {
                self.defined[value] = true;
            }
        }
        for (index, port) in graph[block].outputs().iter().enumerate() {
            let problem = self.check_use(port.value(), Use::by_block(block, index));
            let may_be_undefined =
                self.stage == Stage::Raw && block == Graph::MAIN && !self.in_function;
            if let Some(problem) = problem
                && !may_be_undefined
            {
                self.report_value(
                    port.value(),
                    format!("as an output of {:?}: {problem}", graph[block].name),
                );
            }
        }
        for port in graph[block].inputs().iter().chain(graph[block].outputs()) {
            let ty = &graph[port.value()].ty;
            // A tensor may stand where an optional one is declared.
            let declared = match &port.declared {
                Type::Optional(inner) if !matches!(ty, Type::Optional(_)) => inner,
                declared => declared,
            };
            if self.stage == Stage::Sanitized && declared.kind_differs(ty) {
                self.report_value(
                    port.value(),
                    format!("it is declared as {}, but is {ty}", port.declared),
                );
            }
        }
    }

    fn check_use(&mut self, value: ValueId, used: Use) -> Option<String> {
        let graph = self.graph;
        let name = &self.graph[value].name;
        self.uses[value] += 1;
        match graph[value].source() {
            Source::Missing | Source::Removed => Some(format!("nothing defines {name:?}")),
            _ if !graph.ancestors(graph.block_of(used.user)).contains(&graph[value].block()) => {
                Some(format!("{name:?} is defined in another subgraph"))
            }
            Source::Node(_) if self.stage == Stage::Sanitized && !self.defined[value] => {
                Some(format!("{name:?} is used before it is defined"))
            }
            _ => None,
        }
    }

    fn check_node(&self, node: &Node) -> Result<(), String> {
        let refers = |value: &AttrValue| matches!(value, AttrValue::Reference(..));
        if let Some(stray) =
            node.attributes().iter().find(|a| refers(&a.value) && !self.in_function)
        {
            return Err(format!(
                "attribute {:?} refers to a caller's, outside any function",
                stray.name
            ));
        }
        match node.op.schema() {
            Some(schema) => {
                // Declared types may be stale, so types are only held against schemas once inferred.
                let inferred = self.stage == Stage::Sanitized && !self.in_function;
                schema.check_node(node, |value| {
                    if inferred { &self.graph[value].ty } else { &Type::Unknown }
                })
            }
            None if node.blocks().next().is_some() && self.model.function(&node.op).is_some() => {
                Err("a subgraph as a function's argument is not supported".into())
            }
            None => Ok(()),
        }
    }
}

/// What a graph amounts to once its calls are inlined.
#[derive(Clone, Copy, Default)]
struct Extent {
    nodes: usize,
    nesting: usize,
    calls: usize,
}

struct Calls<'a> {
    bodies: FxHashMap<&'a Operator, &'a Graph>,
    known: FxHashMap<&'a Operator, Extent>,
    path: Vec<&'a Operator>,
}

fn check_calls(model: &Model) -> Result<(), String> {
    let mut calls =
        Calls { bodies: FxHashMap::default(), known: FxHashMap::default(), path: Vec::new() };
    for function in &model.functions {
        if calls.bodies.insert(&function.op, &function.body).is_some() {
            return Err(format!("the function {} is defined twice", function.op));
        }
    }
    for function in &model.functions {
        calls.call(&function.op)?;
    }
    let extent = calls.extent(&model.graph, Graph::MAIN)?;
    if extent.nesting > MAX_NESTING {
        Err(format!("subgraphs nest {} deep; the limit is {MAX_NESTING}", extent.nesting))
    } else if extent.nodes.saturating_sub(model.graph.node_capacity()) > MAX_EXPANSION {
        Err(format!("its functions expand to more than the limit of {MAX_EXPANSION} nodes"))
    } else {
        Ok(())
    }
}

impl<'a> Calls<'a> {
    fn call(&mut self, op: &'a Operator) -> Result<Extent, String> {
        let Some(&body) = self.bodies.get(op) else { return Ok(Extent::default()) };
        if let Some(start) = self.path.iter().position(|caller| *caller == op) {
            return Err(format!(
                "a function calls itself: {} -> {op}",
                self.path[start..].iter().format(" -> ")
            ));
        }
        let extent = match self.known.get(op) {
            Some(extent) => *extent,
            None if self.path.len() > MAX_CALL_DEPTH => Extent::default(),
            None => {
                self.path.push(op);
                let extent = self.extent(body, Graph::MAIN)?;
                self.path.pop();
                *self.known.entry(op).or_insert(Extent { calls: extent.calls + 1, ..extent })
            }
        };
        if self.path.len() + extent.calls > MAX_CALL_DEPTH {
            return Err(format!("calls of {op} nest deeper than the limit of {MAX_CALL_DEPTH}"));
        }
        Ok(extent)
    }

    fn extent(&mut self, graph: &'a Graph, block: BlockId) -> Result<Extent, String> {
        let mut total = Extent::default();
        let mut add = |part: Extent, nesting: usize| {
            total.nodes = total.nodes.saturating_add(part.nodes);
            total.nesting = total.nesting.max(part.nesting + nesting);
            total.calls = total.calls.max(part.calls);
        };
        for node in graph.nodes(block).map(|node| &graph[node]) {
            add(Extent { nodes: 1, ..Extent::default() }, 0);
            if node.op.schema().is_none() {
                add(self.call(&node.op)?, 0);
            }
            for inner in node.blocks() {
                add(self.extent(graph, inner)?, 1);
            }
        }
        Ok(total)
    }
}
