//! Copying nodes between graphs.

use rustc_hash::FxHashMap;

use super::arena::Graph;
use super::order::Place;
use crate::{AttrValue, Attribute, BlockId, Name, NodeId, ValueId, name};

/// Copies nodes of one graph into another, with their subgraphs.
pub struct Copier<'a> {
    source: &'a Graph,
    /// `None` for an argument that the caller left out.
    values: FxHashMap<ValueId, Option<ValueId>>,
    /// The caller's attributes, then the function's defaults.
    bindings: Vec<&'a Attribute>,
    prefix: &'a str,
    nodes: Vec<NodeId>,
}

impl<'a> Copier<'a> {
    /// A copier that keeps names.
    pub fn new(source: &'a Graph) -> Copier<'a> {
        let values = FxHashMap::default();
        Copier { source, values, bindings: Vec::new(), prefix: "", nodes: Vec::new() }
    }

    /// A copier for a function's body, whose inputs stand for `arguments`.
    pub(crate) fn for_call(
        body: &'a Graph,
        arguments: &[Option<ValueId>],
        bindings: Vec<&'a Attribute>,
        prefix: &'a str,
    ) -> Copier<'a> {
        let arguments = arguments.iter().copied().chain(std::iter::repeat(None));
        let values = body.inputs().iter().map(|port| port.value).zip(arguments).collect();
        Copier { source: body, values, bindings, prefix, nodes: Vec::new() }
    }

    /// The nodes that it has made, those of subgraphs too.
    pub(crate) fn into_nodes(self) -> Vec<NodeId> {
        self.nodes
    }

    /// Makes later copies read `copy` where their originals read `value`.
    pub fn bind(&mut self, value: ValueId, copy: ValueId) {
        self.values.insert(value, Some(copy));
    }

    /// Copies a node whose dependencies have all been bound or copied, and binds its results.
    pub fn copy(&mut self, graph: &mut Graph, node: NodeId, place: Place) -> NodeId {
        for value in self.source[node].results() {
            self.declare(graph, value, graph.block_at(place));
        }
        self.node(graph, node, place)
    }

    /// What stands for `value` in the copy.
    pub fn value(&self, value: ValueId) -> Option<ValueId> {
        *self.values.get(&value)?
    }

    fn name(&self, name: &Name) -> Name {
        if name.is_empty() || self.prefix.is_empty() {
            name.clone()
        } else {
            name!("{}/{name}", self.prefix)
        }
    }

    fn declare(&mut self, graph: &mut Graph, value: ValueId, block: BlockId) -> ValueId {
        let original = &self.source[value];
        let copy = graph.add_value(block, self.name(&original.name), original.ty.clone());
        graph[copy].notes = original.notes.clone();
        self.values.insert(value, Some(copy));
        copy
    }

    /// Copies the weights and nodes of a block to `place`.
    pub(crate) fn contents(&mut self, graph: &mut Graph, from: BlockId, place: Place) {
        let source = self.source;
        let block = graph.block_at(place);
        for (value, weight) in source.weights(from) {
            let copy = self.value(value).unwrap_or_else(|| self.declare(graph, value, block));
            graph.set_weight(copy, weight.clone());
        }
        // Results first, since the nodes need not be in order.
        for value in source.nodes(from).flat_map(|node| source[node].results()) {
            self.declare(graph, value, block);
        }
        for node in source.nodes(from) {
            self.node(graph, node, place);
        }
    }

    fn node(&mut self, graph: &mut Graph, node: NodeId, place: Place) -> NodeId {
        let node = &self.source[node];
        let attributes = node.attributes.iter().filter_map(|a| self.attribute(graph, a)).collect();
        let copies = |values: &[Option<ValueId>]| {
            values.iter().map(|value| self.value((*value)?)).collect::<Vec<_>>()
        };
        let inputs = copies(&node.inputs);
        let outputs = copies(&node.outputs);
        let copy = graph.add_node(place, node.op.clone(), inputs, attributes, outputs);
        graph[copy].name = self.name(&node.name);
        graph[copy].notes = node.notes.clone();
        graph[copy].origin = node.origin.clone();
        self.nodes.push(copy);
        copy
    }

    /// `None` if it refers to an attribute that the caller left out.
    fn attribute(&mut self, graph: &mut Graph, attribute: &Attribute) -> Option<Attribute> {
        let mut copy = attribute.clone();
        if let AttrValue::Reference(name, _) = &attribute.value {
            copy.value = self.bindings.iter().find(|bound| bound.name == *name)?.value.clone();
        } else {
            for block in copy.value.blocks_mut() {
                *block = self.block(graph, *block);
            }
        }
        Some(copy)
    }

    fn block(&mut self, graph: &mut Graph, from: BlockId) -> BlockId {
        let original = &self.source[from];
        let block = graph.add_block(original.name.clone());
        graph[block].notes = original.notes.clone();
        for port in &original.inputs {
            let copy = self.declare(graph, port.value, block);
            graph.make_input(copy, block);
        }
        self.contents(graph, from, Place::End(block));
        for port in &original.outputs {
            let missing = || graph.add_value(block, "", port.declared.clone());
            let value = self.value(port.value).unwrap_or_else(missing);
            graph.add_output(block, value, port.declared.clone()).notes = port.notes.clone();
        }
        block
    }
}
