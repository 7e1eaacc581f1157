//! A node on its way to another version.

use graphlathe_ir::dialect::{Operands, Schema};
use graphlathe_ir::{
    AttrValue, Attribute, Graph, NodeId, Op, Operator, Tensor, Type, ValueId, name,
};
use graphlathe_rewrite::Matching;
use itertools::Itertools;

/// An input of a [`Draft`].
#[derive(Clone, Default)]
pub enum Input {
    #[default]
    Absent,
    Value(ValueId),
    /// It is added to the graph when the draft is applied.
    Constant(Tensor),
}

/// What a node would be at another version. The graph changes only in [`Draft::apply`].
pub struct Draft {
    pub schema: &'static Schema,
    pub inputs: Vec<Input>,
    pub attributes: Vec<Attribute>,
    /// How many of the node's outputs it keeps. The others are unused.
    output_count: usize,
}

impl Draft {
    /// The node as it is, but for its version.
    pub fn new(graph: &Graph, id: NodeId, schema: &'static Schema) -> Draft {
        let node = &graph[id];
        let inputs =
            node.inputs().iter().map(|input| input.map_or(Input::Absent, Input::Value)).collect();
        let mut output_count = node.outputs().len();
        // The second output of these differs between versions, which only matters if it is used.
        if matches!(schema.op, Op::Dropout | Op::MaxPool) {
            let last_used = (0..output_count).rfind(|&index| graph.uses_result(id, index));
            output_count = last_used.unwrap_or(0) + 1;
        }
        Draft { schema, inputs, attributes: node.attributes().to_vec(), output_count }
    }

    /// Removes an attribute, and gives its value if it was there.
    pub fn take_attribute(&mut self, name: &str) -> Option<AttrValue> {
        let index = self.attributes.iter().position(|attribute| attribute.name == name)?;
        Some(self.attributes.remove(index).value)
    }

    /// Adds an attribute at the end, in place of any of that name.
    pub fn set_attribute(&mut self, name: &str, value: impl Into<AttrValue>) {
        self.take_attribute(name);
        self.attributes.push(Attribute::new(name, value));
    }

    /// Sets an input, and gives the one that was there.
    pub fn set_input(&mut self, index: usize, input: Input) -> Input {
        if self.inputs.len() <= index {
            self.inputs.resize(index + 1, Input::Absent);
        }
        std::mem::replace(&mut self.inputs[index], input)
    }

    /// Makes an input absent, and gives the value that it was.
    pub fn take_input(&mut self, index: usize) -> Option<ValueId> {
        match self.set_input(index, Input::Absent) {
            Input::Value(value) => Some(value),
            _ => None,
        }
    }

    /// Drops the absent inputs at the end, and checks the draft against its schema.
    pub fn check(mut self, graph: &Graph, node: NodeId) -> Result<Draft, String> {
        while self.inputs.len() > self.schema.min_inputs
            && let Some(Input::Absent) = self.inputs.last()
        {
            self.inputs.pop();
        }
        // The schema takes types by reference, so those of new constants need a place to live.
        let constant_type = |input: &Input| match input {
            Input::Constant(tensor) => tensor.ty(),
            _ => Type::Unknown,
        };
        let constant_types = self.inputs.iter().map(constant_type).collect_vec();
        let inputs = self.inputs.iter().zip(&constant_types).map(|(input, ty)| match input {
            Input::Absent => None,
            Input::Value(value) => Some(&graph[*value].ty),
            Input::Constant(_) => Some(ty),
        });
        let outputs = graph[node].outputs().iter().take(self.output_count);
        let outputs: Operands<'_> =
            outputs.map(|output| output.map(|value| &graph[value].ty)).collect();
        self.schema.check(&inputs.collect(), &outputs, &self.attributes)?;
        Ok(self)
    }

    /// Changes the node in place.
    pub fn apply(self, graph: &mut Graph, node: NodeId) {
        let mut inputs = Vec::with_capacity(self.inputs.len());
        for (index, input) in self.inputs.into_iter().enumerate() {
            inputs.push(match input {
                Input::Absent => None,
                Input::Value(value) => Some(value),
                Input::Constant(tensor) => {
                    let formal = self.schema.input(index).map_or("input", |formal| formal.name);
                    let name = name!("{}/{formal}", graph.label(node));
                    Some(graph.add_constant(graph[node].block(), name, tensor))
                }
            });
        }
        if inputs != graph[node].inputs() {
            graph.set_inputs(node, inputs);
        }
        graph.retain_results(node, |index| index < self.output_count);
        graph[node].set_attributes(self.attributes);
        graph[node].op = Operator::Known(self.schema);
    }
}
