//! A node on its way to another version.

use graphlathe_ir::dialect::{Operands, Schema};
use graphlathe_ir::{
    AttrValue, Attribute, Graph, NodeId, Op, Operator, Tensor, Type, ValueId, name,
};

/// An argument that was an attribute before opset `since`, and is an input from then on.
pub struct Move {
    pub since: i64,
    pub attribute: &'static str,
    pub input: usize,
    pub form: Form,
}

#[derive(Clone, Copy)]
pub enum Form {
    Ints,
    /// One int, as a scalar.
    Int,
    /// One int, as a vector.
    IntVector,
    /// One float, as a scalar of the data's type.
    Element,
    Float,
    Floats,
}

/// The arguments of `op` that have moved.
pub fn moves(op: Op) -> impl Iterator<Item = Move> {
    let table: &[(i64, &'static str, usize, Form)] = match op {
        Op::Clip => &[(11, "min", 1, Form::Element), (11, "max", 2, Form::Element)],
        Op::DFT => &[(20, "axis", 2, Form::Int)],
        Op::Dropout => &[(12, "ratio", 1, Form::Float)],
        Op::Pad => &[(11, "pads", 1, Form::Ints), (11, "value", 2, Form::Element)],
        Op::Slice => &[
            (10, "starts", 1, Form::Ints),
            (10, "ends", 2, Form::Ints),
            (10, "axes", 3, Form::Ints),
        ],
        Op::Split => &[(13, "split", 1, Form::Ints)],
        Op::ReduceSum | Op::Squeeze | Op::Unsqueeze => &[(13, "axes", 1, Form::Ints)],
        Op::TopK => &[(10, "k", 1, Form::IntVector)],
        Op::Upsample => &[(9, "scales", 1, Form::Floats)],
        _ if op.is_reduction() => &[(18, "axes", 1, Form::Ints)],
        _ => &[],
    };
    table.iter().map(|&(since, attribute, input, form)| Move { since, attribute, input, form })
}

#[derive(Clone, Default)]
pub enum Input {
    #[default]
    Absent,
    Value(ValueId),
    Constant(Tensor),
}

pub struct Draft {
    pub schema: &'static Schema,
    pub inputs: Vec<Input>,
    pub attributes: Vec<Attribute>,
    /// Unused results from here on are dropped.
    results: usize,
}

impl Draft {
    /// `node` as it is, but for its version.
    pub fn new(graph: &Graph, node: NodeId, schema: &'static Schema) -> Draft {
        let node = &graph[node];
        let inputs =
            node.inputs().iter().map(|input| input.map_or(Input::Absent, Input::Value)).collect();
        let needed =
            |output: &Option<ValueId>| output.is_some_and(|value| !graph[value].uses().is_empty());
        let results = match schema.op {
            Op::Dropout | Op::MaxPool => {
                node.outputs().iter().rposition(needed).map_or(1, |last| last + 1)
            }
            _ => node.outputs().len(),
        };
        Draft { schema, inputs, attributes: node.attributes().to_vec(), results }
    }

    pub fn take_attribute(&mut self, name: &str) -> Option<AttrValue> {
        let index = self.attributes.iter().position(|attribute| attribute.name == name)?;
        Some(self.attributes.remove(index).value)
    }

    pub fn set_attribute(&mut self, name: &str, value: impl Into<AttrValue>) {
        self.take_attribute(name);
        self.attributes.push(Attribute::new(name, value));
    }

    pub fn input(&mut self, index: usize) -> &mut Input {
        self.inputs.resize(self.inputs.len().max(index + 1), Input::Absent);
        &mut self.inputs[index]
    }

    pub fn take_input(&mut self, index: usize) -> Option<ValueId> {
        if let Input::Value(value) = std::mem::take(self.input(index)) { Some(value) } else { None }
    }

    /// Holds the draft against its schema.
    pub fn check(mut self, graph: &Graph, node: NodeId) -> Result<Draft, String> {
        while self.inputs.len() > self.schema.min_inputs
            && self.inputs.pop_if(|input| matches!(input, Input::Absent)).is_some()
        {}
        let made: Vec<Type> = self
            .inputs
            .iter()
            .map(|input| if let Input::Constant(t) = input { t.ty() } else { Type::Unknown })
            .collect();
        let inputs = self.inputs.iter().zip(&made).map(|(input, made)| match input {
            Input::Absent => None,
            Input::Value(value) => Some(&graph[*value].ty),
            Input::Constant(_) => Some(made),
        });
        let outputs = graph[node].outputs().iter().take(self.results);
        let outputs: Operands<'_> =
            outputs.map(|output| output.map(|value| &graph[value].ty)).collect();
        self.schema.check(&inputs.collect(), &outputs, &self.attributes)?;
        Ok(self)
    }

    pub fn apply(self, graph: &mut Graph, node: NodeId) {
        let input = |(index, input): (usize, Input)| match input {
            Input::Absent => None,
            Input::Value(value) => Some(value),
            Input::Constant(tensor) => {
                let formal = self.schema.input(index).map_or("input", |formal| formal.name);
                Some(graph.add_constant(
                    graph[node].block(),
                    name!("{}/{formal}", graph.label(node)),
                    tensor,
                ))
            }
        };
        let inputs: Vec<_> = self.inputs.into_iter().enumerate().map(input).collect();
        if inputs != graph[node].inputs() {
            graph.set_inputs(node, inputs);
        }
        graph.retain_results(node, |index| index < self.results);
        graph[node].set_attributes(self.attributes);
        graph[node].op = Operator::Known(self.schema);
    }
}
