//! Changes to the structure of a graph.

use smallvec::{SmallVec, smallvec};

use super::arena::{Graph, Link};
use super::block::{Block, Port};
use super::node::Node;
use super::order::Place;
use super::value::{Source, Use, User, Value, Weight};
use crate::{Attribute, BlockId, Name, NodeId, Operator, Type, ValueId};

impl Graph {
    /// A block that becomes a subgraph when a node is added with it as an attribute.
    pub fn add_block(&mut self, name: impl Into<Name>) -> BlockId {
        self.blocks.push(Block { name: name.into(), ..Block::default() });
        BlockId::new(self.blocks.len() - 1)
    }

    /// A value that nothing defines yet, to be given to [`Graph::add_node`] as an output.
    pub fn add_value(&mut self, block: BlockId, name: impl Into<Name>, ty: Type) -> ValueId {
        self.values.push(Value {
            name: name.into(),
            ty,
            contents: None,
            sizes: None,
            weight: None,
            notes: None,
            source: Source::Missing,
            block,
            uses: SmallVec::new(),
        });
        ValueId::new(self.values.len() - 1)
    }

    /// Adds an input after the others of `block`, declared as `ty`.
    pub fn add_input(&mut self, block: BlockId, name: impl Into<Name>, ty: Type) -> ValueId {
        let value = self.add_value(block, name, ty);
        self.make_input(value, block);
        value
    }

    /// Turns a constant or an undefined value into the last input of `block`, with no default.
    pub fn make_input(&mut self, value: ValueId, block: BlockId) -> &mut Port {
        let data = &mut self[value];
        data.source = Source::Input;
        data.block = block;
        data.weight = None;
        data.contents = None;
        data.sizes = None;
        let port = Port { declared: data.ty.clone(), notes: None, value, slot: 0 };
        let index = self[block].inputs.len();
        self[block].inputs.push(port);
        &mut self[block].inputs[index]
    }

    /// Adds a value that holds `weight`, and has its type.
    pub fn add_constant(
        &mut self,
        block: BlockId,
        name: impl Into<Name>,
        weight: impl Into<Weight>,
    ) -> ValueId {
        let value = self.add_value(block, name, Type::Unknown);
        self.set_weight(value, weight.into());
        value
    }

    /// Gives an input a default. Any other value becomes a constant, and leaves its producer.
    pub fn set_weight(&mut self, value: ValueId, weight: Weight) {
        if self[value].source != Source::Input {
            self.detach(value);
            self[value].source = Source::Constant;
            self[value].ty = weight.ty();
        }
        if self[value].weight.replace(weight).is_none() {
            let block = self[value].block;
            self[block].weights.push(value);
        }
    }

    /// Drops the inputs of `block` that `keep` rejects. One with a default becomes a constant.
    pub fn retain_inputs(&mut self, block: BlockId, mut keep: impl FnMut(usize, &Value) -> bool) {
        for (index, port) in std::mem::take(&mut self[block].inputs).into_iter().enumerate() {
            if keep(index, &self[port.value]) {
                self[block].inputs.push(port);
            } else if let Some(ty) = self[port.value].weight.as_ref().map(Weight::ty) {
                self[port.value].source = Source::Constant;
                self[port.value].ty = ty;
            } else {
                self.remove_value(port.value);
            }
        }
    }

    /// Adds an output after the others of `block`. A value may be an output more than once.
    pub fn add_output(&mut self, block: BlockId, value: ValueId, declared: Type) -> &mut Port {
        let index = self[block].outputs.len();
        let slot = self.add_use(value, Use::by_block(block, index));
        self[block].outputs.push(Port { declared, notes: None, value, slot });
        &mut self[block].outputs[index]
    }

    /// Drops the outputs of `block` that `keep` rejects. Their values stay in the graph.
    pub fn retain_outputs(&mut self, block: BlockId, mut keep: impl FnMut(usize, &Value) -> bool) {
        for index in 0..self[block].outputs.len() {
            self.drop_use(Use::by_block(block, index));
        }
        for (index, port) in std::mem::take(&mut self[block].outputs).into_iter().enumerate() {
            if keep(index, &self[port.value]) {
                self.add_output(block, port.value, port.declared).notes = port.notes;
            }
        }
    }

    /// Gives each input and output of `block` a declared type, from the old one and its value's type.
    pub fn update_ports(&mut self, block: BlockId, update: impl Fn(&Type, &Type) -> Type) {
        let Block { inputs, outputs, .. } = &mut self.blocks[block.index()];
        for port in inputs.iter_mut().chain(outputs) {
            port.declared = update(&port.declared, &self.values[port.value.index()].ty);
        }
    }

    /// Adds a node that defines `outputs`, taking them from any node that defined them before.
    pub fn add_node(
        &mut self,
        place: Place,
        op: Operator,
        inputs: impl IntoIterator<Item = Option<ValueId>>,
        attributes: Vec<Attribute>,
        outputs: impl IntoIterator<Item = Option<ValueId>>,
    ) -> NodeId {
        let node = NodeId::new(self.nodes.len());
        for &block in attributes.iter().flat_map(|attribute| attribute.value.blocks()) {
            self[block].owner = Some(node);
        }
        self.nodes.push(Node {
            op,
            name: Name::default(),
            notes: None,
            origin: None,
            attributes,
            inputs: smallvec![],
            slots: smallvec![],
            outputs: smallvec![],
            block: self.block_at(place),
            removed: false,
        });
        self.links.push(Link::default());
        self.link(node, place);
        self.set_inputs(node, inputs);
        for (index, value) in outputs.into_iter().enumerate() {
            self.set_result(node, index, value);
        }
        node
    }

    /// Adds a node with one new result.
    pub fn add_op(
        &mut self,
        place: Place,
        op: impl Into<Operator>,
        inputs: &[ValueId],
        attributes: Vec<Attribute>,
        (name, ty): (Name, Type),
    ) -> ValueId {
        let value = self.add_value(self.block_at(place), name, ty);
        self.add_node(
            place,
            op.into(),
            inputs.iter().copied().map(Some),
            attributes,
            [Some(value)],
        );
        value
    }

    /// Replaces all inputs of `node`. `None` leaves an optional one out.
    pub fn set_inputs(&mut self, node: NodeId, inputs: impl IntoIterator<Item = Option<ValueId>>) {
        for index in 0..self[node].inputs.len() {
            self.drop_use(Use::by_node(node, index));
        }
        let inputs: SmallVec<_> = inputs.into_iter().collect();
        let slot = |(index, value): (usize, &Option<ValueId>)| {
            value.map_or(0, |value| self.add_use(value, Use::by_node(node, index)))
        };
        self[node].slots = inputs.iter().enumerate().map(slot).collect();
        self[node].inputs = inputs;
    }

    /// Makes `node` define `value` at `index`. What it defined there before is left undefined.
    pub fn set_result(&mut self, node: NodeId, index: usize, value: Option<ValueId>) {
        if let Some(old) = self[node].output(index) {
            self[old].source = Source::Missing;
        }
        if let Some(value) = value {
            self.detach(value);
            self[value].source = Source::Node(node);
            self[value].block = self[node].block;
        }
        let outputs = &mut self[node].outputs;
        outputs.resize(outputs.len().max(index + 1), None);
        outputs[index] = value;
    }

    /// Removes the results that `keep` rejects, which must be unused; later ones move up.
    pub fn retain_results(&mut self, node: NodeId, mut keep: impl FnMut(usize) -> bool) {
        for (index, value) in std::mem::take(&mut self[node].outputs).into_iter().enumerate() {
            if keep(index) {
                self[node].outputs.push(value);
            } else if let Some(value) = value {
                self[value].source = Source::Removed;
            }
        }
    }

    /// The value at a use.
    pub fn used(&self, used: Use) -> Option<ValueId> {
        match used.user {
            User::Node(node) => self[node].input(used.index as usize),
            User::Block(block) => Some(self[block].outputs.get(used.index as usize)?.value),
        }
    }

    /// Points one existing use at `value`.
    pub fn set_use(&mut self, used: Use, value: ValueId) {
        self.drop_use(used);
        *self.slot(used) = self.add_use(value, used);
        match used.user {
            User::Node(node) => self[node].inputs[used.index as usize] = Some(value),
            User::Block(block) => self[block].outputs[used.index as usize].value = value,
        }
    }

    /// Points every use of `old` at `new`, the outputs of blocks too.
    pub fn replace_uses(&mut self, old: ValueId, new: ValueId) {
        for used in self[old].uses.clone() {
            self.set_use(used, new);
        }
    }

    /// Removes a node with its results, which must be unused, and its subgraphs.
    pub fn remove_node(&mut self, node: NodeId) {
        self.set_inputs(node, []);
        self.unlink(node);
        self.retain_results(node, |_| false);
        for attribute in std::mem::take(&mut self[node].attributes) {
            for &block in attribute.value.blocks() {
                if self[block].owner == Some(node) {
                    self.clear_block(block);
                }
            }
        }
        self[node].removed = true;
        self[node].notes = None;
    }

    /// Removes an unused value that is not an input.
    pub fn remove_value(&mut self, value: ValueId) {
        self.detach(value);
        self[value].source = Source::Removed;
        self[value].weight = None;
    }

    fn clear_block(&mut self, block: BlockId) {
        self.retain_outputs(block, |_, _| false);
        for node in self.nodes(block).collect::<Vec<_>>() {
            self.remove_node(node);
        }
        let Block { inputs, weights, .. } = std::mem::take(&mut self[block]);
        for value in inputs.iter().map(Port::value).chain(weights) {
            self.remove_value(value);
        }
    }

    fn detach(&mut self, value: ValueId) {
        if let Some(node) = self.producer(value) {
            for output in &mut self[node].outputs {
                if *output == Some(value) {
                    *output = None;
                }
            }
        }
    }

    fn add_use(&mut self, value: ValueId, used: Use) -> u32 {
        self[value].uses.push(used);
        self[value].uses.len() as u32 - 1
    }

    fn drop_use(&mut self, used: Use) {
        let Some(value) = self.used(used) else { return };
        let slot = *self.slot(used);
        self[value].uses.swap_remove(slot as usize);
        if let Some(&moved) = self[value].uses.get(slot as usize) {
            *self.slot(moved) = slot;
        }
    }

    fn slot(&mut self, used: Use) -> &mut u32 {
        match used.user {
            User::Node(node) => &mut self[node].slots[used.index as usize],
            User::Block(block) => &mut self[block].outputs[used.index as usize].slot,
        }
    }
}
