//! Blocks as MDF graphs: a node for each input, each operator and each output, and edges.

use std::collections::{BTreeMap, HashMap};
use std::mem;

use graphlathe_files::python_name;
use graphlathe_ir::{
    AttrValue, BlockId, Dim, Graph, Name, NodeId, Source, Type, ValueId, Weight, name,
};
use itertools::Itertools;
use yaml_serde::{Mapping, Value};

use crate::ids::{Pool, ValueIds};
use crate::literal::Literal;
use crate::{Annotation, Error, lossy, map, operator};

/// The default of a weight's port. The engine stops at it, where it would otherwise use zeros.
const NOT_LOADED: &str = "missing_from_initializer";
/// The port or parameter of a node that only passes a value on.
const VALUE: &str = "value";

pub(crate) struct Writer<'a> {
    graph: &'a Graph,
    annotate: &'a dyn Fn(NodeId) -> Annotation,
    pub ids: ValueIds,
    /// What the engine has to be given, by the id of its ports.
    pub weights: BTreeMap<Name, graphlathe_ir::Tensor>,
    /// For graphs, nodes and edges.
    pool: Pool,
    /// Subgraphs that have an id, and are yet to be written.
    pending: Vec<(Name, BlockId)>,
    current: Contents,
}

/// The graph that is being written.
#[derive(Default)]
struct Contents {
    nodes: Mapping,
    edges: Mapping,
    /// The node that has each value as an output port.
    senders: HashMap<ValueId, Name>,
}

/// The node that is being written.
#[derive(Default)]
struct Draft {
    id: Name,
    metadata: Mapping,
    input_ports: Mapping,
    parameters: Mapping,
    output_ports: Mapping,
}

impl<'a> Writer<'a> {
    pub fn new(graph: &'a Graph, annotate: &'a dyn Fn(NodeId) -> Annotation) -> Writer<'a> {
        let (weights, pool, pending, current) = Default::default();
        Writer { graph, annotate, ids: ValueIds::new(graph), weights, pool, pending, current }
    }

    /// The main graph, then each subgraph.
    pub fn graphs(&mut self) -> Result<Mapping, Error> {
        let mut graphs = Mapping::new();
        self.queue(Graph::MAIN);
        while !self.pending.is_empty() {
            for (id, block) in mem::take(&mut self.pending) {
                graphs.insert(id.as_str().into(), self.block(block)?.into());
            }
        }
        Ok(graphs)
    }

    fn queue(&mut self, block: BlockId) -> Name {
        let id = self.pool.id(&self.graph[block].name, "graph");
        self.pending.push((id.clone(), block));
        id
    }

    fn block(&mut self, block: BlockId) -> Result<Mapping, Error> {
        let graph = self.graph;
        let listed = |value: ValueId, id: &str| {
            Value::from(map([("name", graph[value].name.as_str().into()), ("port", id.into())]))
        };
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for value in graph[block].inputs().iter().map(|port| port.value()) {
            // The engine takes a node without edges for an output.
            if !graph[value].uses().is_empty() {
                self.sender(value)?;
            }
            inputs.push(listed(value, &self.ids[value]));
        }
        for node in graph.nodes(block) {
            self.operator(node)?;
        }
        for value in graph[block].outputs().iter().map(|port| port.value()) {
            let mut draft = self.draft(&name!("output_{}", self.ids[value]), "output");
            self.receive(&mut draft, VALUE, value)?;
            self.give(&mut draft, value, VALUE);
            self.finish(draft);
            outputs.push(listed(value, &self.ids[value]));
        }
        let Contents { nodes, edges, .. } = mem::take(&mut self.current);
        let metadata = map([("inputs", inputs.into()), ("outputs", outputs.into())]);
        Ok(map([("metadata", metadata.into()), ("nodes", nodes.into()), ("edges", edges.into())]))
    }

    fn operator(&mut self, id: NodeId) -> Result<(), Error> {
        let (graph, node) = (self.graph, &self.graph[id]);
        let Annotation { category, colour, unrunnable } = (self.annotate)(id);
        let mut draft =
            self.draft(if node.name.is_empty() { node.op.name() } else { &node.name }, category);
        draft.note("color", fractions(colour));
        draft.note("name", graph.label(id).as_str());
        if operator::schema(node).is_none() {
            draft.note("operator", node.op.to_string());
        }
        if let Some(reason) = unrunnable {
            draft.note("unrunnable", reason);
        }

        let mut arguments = self.operands(&mut draft, id)?;
        self.attributes(&mut draft, id, &mut arguments);
        // What its subgraphs read has to be computed before it.
        for value in graph.dependencies(id).into_iter().skip(node.operands().count()).unique() {
            if graph[value].source() != Source::Constant {
                let port = name!("captured_{}", self.ids[value]);
                self.receive(&mut draft, &port, value)?;
            }
        }
        let function = operator::function(node);
        let call = map([("function", function.as_str().into()), ("args", arguments.into())]);
        draft.parameters.insert(operator::call_id(node).as_str().into(), call.into());
        for (index, value) in node.outputs().iter().enumerate() {
            if let Some(value) = *value {
                self.give(&mut draft, value, &operator::result(node, index, &graph[value].ty));
                self.current.senders.insert(value, draft.id.clone());
            }
        }
        self.finish(draft);
        Ok(())
    }

    /// Gives the call's arguments.
    fn operands(&mut self, draft: &mut Draft, id: NodeId) -> Result<Mapping, Error> {
        let node = &self.graph[id];
        let (mut arguments, mut list) = (Mapping::new(), Vec::new());
        for (index, value) in node.inputs().iter().enumerate() {
            let Some(value) = *value else { continue };
            let slot = operator::slot(node, index);
            // The engine ignores the order of a list, and passes each of the node's ports once.
            // So each item gets a port of its own, in order, even if it is constant or repeated.
            // An output has chosen its id first, so that may be the name of another operand here.
            let is_held =
                self.graph[value].source() == Source::Constant && !self.graph.is_interface(value);
            let expression = if is_held && !slot.listed {
                self.hold(draft, &slot.id, value)?
            } else {
                self.receive(draft, &slot.id, value)?;
                slot.id.into()
            };
            if slot.listed {
                list.push((slot.formal, expression));
            } else {
                arguments.insert(slot.formal.into(), expression.into());
            }
        }
        if let Some(&(formal, _)) = list.first() {
            let items = list.iter().map(|(_, id)| id).join(", ");
            arguments.insert(formal.into(), format!("[{items}]").into());
        }
        Ok(arguments)
    }

    /// Those of a standard operator become parameters. Any others are only recorded.
    fn attributes(&mut self, draft: &mut Draft, id: NodeId, arguments: &mut Mapping) {
        let node = &self.graph[id];
        let (mut recorded, mut subgraphs) = (Mapping::new(), Mapping::new());
        for attribute in operator::attributes(node) {
            let key = Value::from(attribute.name.as_str());
            let formal = operator::schema(node).and_then(|own| own.attribute(&attribute.name));
            match (&attribute.value, Literal::of_attribute(&attribute.value), formal) {
                (_, Some(literal), Some(formal)) => {
                    let expression = draft.parameter(formal.name, literal);
                    if expression != formal.name {
                        arguments.insert(key, expression.into());
                    }
                }
                (AttrValue::Graph(block), ..) => {
                    subgraphs.insert(key, self.queue(*block).as_str().into());
                }
                (AttrValue::Graphs(blocks), ..) => {
                    let ids = blocks.iter().map(|&block| String::from(self.queue(block)));
                    subgraphs.insert(key, ids.collect());
                }
                (AttrValue::String(text), ..) => drop(recorded.insert(key, lossy(text).into())),
                (other, literal, _) => {
                    recorded.insert(key, literal.map_or(other.kind().name().into(), |x| x.value));
                }
            }
        }
        for (key, entries) in [("attributes", recorded), ("subgraphs", subgraphs)] {
            if !entries.is_empty() {
                draft.note(key, entries);
            }
        }
    }

    /// Puts a constant in the node: as the parameter `id` if it is small, and otherwise as a port
    /// for the initializer. Gives the expression for it.
    fn hold(&mut self, draft: &mut Draft, id: &str, value: ValueId) -> Result<String, Error> {
        match self.graph.constant(value).as_ref().and_then(Literal::of_tensor) {
            Some(literal) => Ok(draft.parameter(id, literal)),
            None => self.open_port(draft, value),
        }
    }

    /// Adds a port that the initializer sets, and gives its id.
    fn open_port(&mut self, draft: &mut Draft, value: ValueId) -> Result<String, Error> {
        let (id, mut port) = (&self.ids[value], port(&self.graph[value].ty));
        match &self.graph[value].weight {
            Some(Weight::Dense(tensor)) => {
                self.weights.insert(id.clone(), tensor.clone());
                port.insert("default_value".into(), NOT_LOADED.into());
            }
            Some(Weight::Sparse(_)) => return Err(Error::Sparse(self.graph[value].name.clone())),
            None => {}
        }
        draft.input_ports.insert(id.as_str().into(), port.into());
        Ok(id.to_string())
    }

    /// The node that gives `value`. One is made for an input, a constant or a captured value.
    fn sender(&mut self, value: ValueId) -> Result<Name, Error> {
        if let Some(sender) = self.current.senders.get(&value) {
            return Ok(sender.clone());
        }
        let is_constant = self.graph[value].source() == Source::Constant;
        let category = if is_constant { "constant" } else { "input" };
        let mut draft = self.draft(&name!("{category}_{}", self.ids[value]), category);
        let expression = match is_constant {
            true => self.hold(&mut draft, VALUE, value)?,
            false => self.open_port(&mut draft, value)?,
        };
        self.give(&mut draft, value, &expression);
        let id = draft.id.clone();
        self.current.senders.insert(value, id.clone());
        self.finish(draft);
        Ok(id)
    }

    /// Adds the port `id`, and an edge that brings `value` to it.
    fn receive(&mut self, draft: &mut Draft, id: &str, value: ValueId) -> Result<(), Error> {
        let sender = self.sender(value)?;
        let edge = map([
            ("sender", sender.as_str().into()),
            ("sender_port", self.ids[value].as_str().into()),
            ("receiver", draft.id.as_str().into()),
            ("receiver_port", id.into()),
        ]);
        let edge_id = self.pool.id(&name!("{sender}_to_{}", draft.id), "edge");
        self.current.edges.insert(edge_id.as_str().into(), edge.into());
        draft.input_ports.insert(id.into(), port(&self.graph[value].ty).into());
        Ok(())
    }

    fn give(&self, draft: &mut Draft, value: ValueId, expression: &str) {
        let mut entries = map([("value", expression.into())]);
        entries.extend(port(&self.graph[value].ty));
        draft.output_ports.insert(self.ids[value].as_str().into(), entries.into());
    }

    fn draft(&mut self, label: &str, category: &str) -> Draft {
        let metadata = map([("category", category.into())]);
        Draft { id: self.pool.id(label, "node"), metadata, ..Draft::default() }
    }

    fn finish(&mut self, draft: Draft) {
        let parts = [
            ("metadata", draft.metadata),
            ("input_ports", draft.input_ports),
            ("parameters", draft.parameters),
            ("output_ports", draft.output_ports),
        ];
        let parts = parts.into_iter().filter(|(_, part)| !part.is_empty());
        let node = map(parts.map(|(key, part)| (key, part.into())));
        self.current.nodes.insert(draft.id.as_str().into(), node.into());
    }
}

impl Draft {
    fn note(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(key.into(), value.into());
    }

    /// Gives the expression for it.
    fn parameter(&mut self, id: &str, literal: Literal) -> String {
        let expression = literal.expression(id);
        self.parameters.insert(id.into(), map([("value", literal.value)]).into());
        expression
    }
}

/// MDF's shapes are numbers. Any other type is spelled out in the metadata.
fn port(ty: &Type) -> Mapping {
    let shape = ty.shape().and_then(|dims| dims.iter().map(Dim::fixed).collect::<Option<Vec<_>>>());
    let shape = shape.filter(|sizes| sizes.iter().all(|&size| size >= 0));
    let dtype = ty.dtype().and_then(python_name);
    let remark =
        (shape.is_none() || dtype.is_none()).then(|| map([("type", ty.to_string().into())]));
    let entries = [
        ("shape", shape.map(Value::from)),
        ("type", dtype.map(Value::from)),
        ("metadata", remark.map(Value::from)),
    ];
    map(entries.into_iter().filter_map(|(key, value)| Some((key, value?))))
}

/// `#rrggbb` as MDF spells a colour: three numbers up to 1.
fn fractions(colour: &str) -> String {
    let packed = u32::from_str_radix(colour.trim_start_matches('#'), 16).unwrap_or_default();
    packed.to_be_bytes()[1..]
        .iter()
        .map(|&byte| format!("{:.3}", f32::from(byte) / 255.0))
        .join(" ")
}
