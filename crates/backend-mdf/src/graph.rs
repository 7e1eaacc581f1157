//! Blocks as MDF graphs: a node for each input, each operator and each output, and edges.

use std::collections::{BTreeMap, HashMap};
use std::mem;

use graphlathe_ir::{AttrValue, BlockId, Graph, Name, NodeId, Source, ValueId, Weight, name};
use itertools::Itertools;
use yaml_serde::{Mapping, Value};

use crate::error::Error;
use crate::ids::{Pool, ValueIds};
use crate::literal::Literal;
use crate::node::{Draft, port};
use crate::operator;
use crate::tree::{lossy, map};

/// The default of a weight's port. The engine stops at it, where it would otherwise use zeros.
const NOT_LOADED: &str = "missing_from_initializer";
/// The port or parameter of a node that only passes a value on.
const VALUE: &str = "value";

/// What a node's metadata says about it.
pub struct Annotation {
    /// The kind of work that it does.
    pub category: &'static str,
    /// As `#rrggbb`.
    pub colour: &'static str,
    /// Why the engine cannot run it.
    pub unrunnable: Option<String>,
}

/// Writes the blocks of one model.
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

impl<'a> Writer<'a> {
    pub fn new(graph: &'a Graph, annotate: &'a dyn Fn(NodeId) -> Annotation) -> Writer<'a> {
        Writer {
            graph,
            annotate,
            ids: ValueIds::new(graph),
            weights: BTreeMap::new(),
            pool: Pool::default(),
            pending: Vec::new(),
            current: Contents::default(),
        }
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

    /// Gives a block its id, and leaves it to be written later.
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
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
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
            self.add_output(&mut draft, value, VALUE);
            self.finish(draft);
            outputs.push(listed(value, &self.ids[value]));
        }
        let Contents { nodes, edges, .. } = mem::take(&mut self.current);
        let metadata = map([("inputs", inputs.into()), ("outputs", outputs.into())]);
        Ok(map([("metadata", metadata.into()), ("nodes", nodes.into()), ("edges", edges.into())]))
    }

    fn operator(&mut self, id: NodeId) -> Result<(), Error> {
        let graph = self.graph;
        let node = &self.graph[id];
        let Annotation { category, colour, unrunnable } = (self.annotate)(id);
        let label = if node.name.is_empty() { node.op.name() } else { &node.name };
        let mut draft = self.draft(label, category);
        draft.add_metadata("color", fractions(colour));
        draft.add_metadata("name", graph.label(id).as_str());
        if operator::schema(node).is_none() {
            draft.add_metadata("operator", node.op.to_string());
        }
        if let Some(reason) = unrunnable {
            draft.add_metadata("unrunnable", reason);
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
                self.add_output(
                    &mut draft,
                    value,
                    &operator::result(node, index, &graph[value].ty),
                );
                self.current.senders.insert(value, draft.id.clone());
            }
        }
        self.finish(draft);
        Ok(())
    }

    /// Adds a port or a parameter for each operand, and gives the arguments of the call.
    fn operands(&mut self, draft: &mut Draft, id: NodeId) -> Result<Mapping, Error> {
        let node = &self.graph[id];
        let mut arguments = Mapping::new();
        let mut list = Vec::new();
        for (index, value) in node.inputs().iter().enumerate() {
            let Some(value) = *value else { continue };
            let slot = operator::slot(node, index);
            // A constant that is also an output chose its id before the names of operands were
            // reserved, so its port could collide with one of those.
            let can_embed =
                self.graph[value].source() == Source::Constant && !self.graph.is_interface(value);
            // The engine ignores the order of a list, and passes each of the node's ports once.
            // So each item gets a port of its own, in order, even if it is constant or repeated.
            let expression = if can_embed && !slot.is_in_list {
                self.embed_constant(draft, &slot.id, value)?
            } else {
                self.receive(draft, &slot.id, value)?;
                slot.id.into()
            };
            if slot.is_in_list {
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
        let mut recorded = Mapping::new();
        let mut subgraphs = Mapping::new();
        for attribute in operator::attributes(node) {
            let key = Value::from(attribute.name.as_str());
            if let Some(schema) = operator::schema(node)
                && let Some(formal) = schema.attribute(&attribute.name)
                && let Some(literal) = Literal::of_attribute(&attribute.value)
            {
                let expression = draft.add_parameter(formal.name, literal);
                // The engine finds a parameter by the attribute's name without an argument.
                if expression != formal.name {
                    arguments.insert(key, expression.into());
                }
                continue;
            }
            match &attribute.value {
                AttrValue::Graph(block) => {
                    subgraphs.insert(key, self.queue(*block).as_str().into())
                }
                AttrValue::Graphs(blocks) => {
                    let ids = blocks.iter().map(|&block| String::from(self.queue(block)));
                    subgraphs.insert(key, ids.collect())
                }
                other => recorded.insert(key, as_metadata(other)),
            };
        }
        for (key, entries) in [("attributes", recorded), ("subgraphs", subgraphs)] {
            if !entries.is_empty() {
                draft.add_metadata(key, entries);
            }
        }
    }

    /// Puts a constant in the node: as the parameter `id` if it is small, and otherwise as a port
    /// for the initializer. Gives the expression for it.
    fn embed_constant(
        &mut self,
        draft: &mut Draft,
        id: &str,
        value: ValueId,
    ) -> Result<String, Error> {
        match self.graph.constant(value).as_ref().and_then(Literal::of_tensor) {
            Some(literal) => Ok(draft.add_parameter(id, literal)),
            None => self.add_initializer_port(draft, value),
        }
    }

    /// Adds a port that the initializer sets, and gives its id.
    fn add_initializer_port(&mut self, draft: &mut Draft, value: ValueId) -> Result<String, Error> {
        let id = &self.ids[value];
        let mut port = port(&self.graph[value].ty);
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
        let expression = if is_constant {
            self.embed_constant(&mut draft, VALUE, value)?
        } else {
            self.add_initializer_port(&mut draft, value)?
        };
        self.add_output(&mut draft, value, &expression);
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

    /// Adds the output port of `value`, which the engine computes by `expression`.
    fn add_output(&self, draft: &mut Draft, value: ValueId, expression: &str) {
        let mut entries = map([("value", expression.into())]);
        entries.extend(port(&self.graph[value].ty));
        draft.output_ports.insert(self.ids[value].as_str().into(), entries.into());
    }

    fn draft(&mut self, label: &str, category: &str) -> Draft {
        Draft::new(self.pool.id(label, "node"), category)
    }

    fn finish(&mut self, draft: Draft) {
        self.current.nodes.insert(draft.id.as_str().into(), draft.into_mapping().into());
    }
}

/// The value of an attribute that is only recorded, or else the name of its kind.
fn as_metadata(attribute: &AttrValue) -> Value {
    if let AttrValue::String(text) = attribute {
        return lossy(text).into();
    }
    match Literal::of_attribute(attribute) {
        Some(literal) => literal.value,
        None => attribute.kind().name().into(),
    }
}

/// `#rrggbb` as MDF spells a colour: three numbers up to 1.
fn fractions(colour: &str) -> String {
    let packed = u32::from_str_radix(colour.trim_start_matches('#'), 16).unwrap_or_default();
    let [_, channels @ ..] = packed.to_be_bytes();
    channels.iter().map(|&byte| format!("{:.3}", f32::from(byte) / 255.0)).join(" ")
}
