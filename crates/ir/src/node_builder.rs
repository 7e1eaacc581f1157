//! The one way to add typed nodes to a graph.

use std::ops::Deref;

use crate::infer::infer_node;
use crate::{Attribute, DType, Graph, NodeId, Operator, Place, Tensor, Type, ValueId, Weight};

/// An input of a new node.
pub enum Operand {
    /// A value of the graph, or the result of a new node.
    Value(ValueId),
    /// An optional input that is left out.
    Absent,
    /// A new constant. In [`op!`](crate::op), an `i64` or a list of them becomes one.
    Constant(Tensor),
    /// A scalar of the type that the operator's other operands imply.
    Number(f64),
}

/// Adds a built-in operator through a [`NodeBuilder`] or a rule's patch, and gives its result:
/// `op!(patch, Concat(a, op!(patch, Mul(b, 0.5)); axis = -1))`. See [`Operand`] for the inputs.
#[macro_export]
macro_rules! op {
    ($builder:expr, $name:ident($($input:expr),* $(; $($key:ident = $value:expr),*)?)) => {{
        let inputs = vec![$($crate::Operand::from($input)),*];
        let attributes = $crate::attrs![$($($key = $value),*)?];
        $builder.emit($crate::Op::$name, inputs, attributes)
    }};
}

/// Adds nodes one after another at a place. Each is typed, and held against its schema.
///
/// Adding a node never fails on the spot, so that code reads like the formula that it spells. The
/// first failure is kept for [`NodeBuilder::finish`].
pub struct NodeBuilder<'g> {
    graph: &'g mut Graph,
    place: Place,
    added: Added,
    /// Whether operands are held against the schema before inference, which relies on that.
    checks_first: bool,
}

/// What a [`NodeBuilder`] has added. None of it has a name yet.
#[derive(Default)]
pub struct Added {
    /// In the order in which they were added.
    pub nodes: Vec<NodeId>,
    /// Those that operands became too.
    pub constants: Vec<ValueId>,
    /// What was wrong with the first node or constant that is invalid.
    pub failure: Option<BuildError>,
}

/// Why a node or a constant is invalid.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BuildError {
    /// A node breaks its operator's schema, or could never run.
    #[error("{op} would be invalid: {problem}")]
    Node {
        /// Its operator.
        op: Operator,
        /// What the schema or inference says.
        problem: String,
    },
    /// A number cannot be given the type of its fellow operands.
    #[error("the element type is unknown, or has no constants")]
    Number,
}

impl Added {
    /// Removes all of it from the graph again.
    pub fn undo(self, graph: &mut Graph) {
        for node in self.nodes.into_iter().rev() {
            graph.remove_node(node);
        }
        for constant in self.constants {
            graph.remove_value(constant);
        }
    }
}

impl Deref for NodeBuilder<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        self.graph
    }
}

impl<'g> NodeBuilder<'g> {
    /// The first node goes to `place`, and each later one after the last.
    pub fn new(graph: &'g mut Graph, place: Place) -> NodeBuilder<'g> {
        NodeBuilder { graph, place, added: Added::default(), checks_first: false }
    }

    /// Checks each node against its schema before inference too, for operands that come from a
    /// caller of the library.
    pub(crate) fn checking_operands(self) -> NodeBuilder<'g> {
        NodeBuilder { checks_first: true, ..self }
    }

    /// Goes on at another place.
    pub fn move_to(&mut self, place: Place) {
        self.place = place;
    }

    /// For edits other than adding, such as naming a result.
    pub fn graph_mut(&mut self) -> &mut Graph {
        self.graph
    }

    /// What has been added so far.
    pub fn added(&self) -> &Added {
        &self.added
    }

    /// Lets go of the graph, and says what was added and whether it is valid.
    pub fn finish(self) -> Added {
        self.added
    }

    /// Like [`NodeBuilder::finish`], and hands the graph back.
    pub fn into_parts(self) -> (&'g mut Graph, Added) {
        (self.graph, self.added)
    }

    /// Adds an unnamed constant.
    pub fn add_constant(&mut self, weight: impl Into<Weight>) -> ValueId {
        let value = self.graph.add_constant(self.graph.block_at(self.place), "", weight);
        self.added.constants.push(value);
        value
    }

    /// Adds a scalar constant.
    pub fn number(&mut self, dtype: Option<DType>, number: f64) -> ValueId {
        match dtype.and_then(|dtype| Tensor::from_f64s(dtype, &[], [number])) {
            Some(tensor) => self.add_constant(tensor),
            None => {
                self.added.failure.get_or_insert(BuildError::Number);
                self.add_constant(Tensor::scalar(number))
            }
        }
    }

    /// Adds a node with one result. An [`Op`](crate::Op) stands for its newest version.
    pub fn emit(
        &mut self,
        op: impl Into<Operator>,
        inputs: Vec<Operand>,
        attributes: Vec<Attribute>,
    ) -> ValueId {
        self.emit_results(op, inputs, attributes, 1)[0]
    }

    /// Adds a node with `count` results. Absent operands at the end are dropped.
    pub fn emit_results(
        &mut self,
        op: impl Into<Operator>,
        inputs: Vec<Operand>,
        attributes: Vec<Attribute>,
        count: usize,
    ) -> Vec<ValueId> {
        let op = op.into();
        let inputs = self.materialize(&op, inputs);
        let node = self.add_node(op, &inputs, attributes, count);
        self.graph[node].results().collect()
    }

    /// Adds a node with exactly these inputs, and `count` results.
    pub fn add_node(
        &mut self,
        op: Operator,
        inputs: &[Option<ValueId>],
        attributes: Vec<Attribute>,
        count: usize,
    ) -> NodeId {
        let block = self.graph.block_at(self.place);
        let results: Vec<_> =
            (0..count).map(|_| self.graph.add_value(block, "", Type::Unknown)).collect();
        let node = self.define(op, inputs, attributes, &results);
        if let Err(problem) = self.type_node(node) {
            let op = self.graph[node].op.clone();
            self.added.failure.get_or_insert(BuildError::Node { op, problem });
        }
        node
    }

    /// Adds a node that defines values which exist and have their types. It is neither inferred nor
    /// checked, for a caller who is changing types or knows more than inference, such as a scale.
    pub fn define(
        &mut self,
        op: impl Into<Operator>,
        inputs: &[Option<ValueId>],
        attributes: Vec<Attribute>,
        results: &[ValueId],
    ) -> NodeId {
        let inputs = inputs.iter().copied();
        let results = results.iter().copied().map(Some);
        let node = self.graph.add_node(self.place, op.into(), inputs, attributes, results);
        self.added.nodes.push(node);
        if matches!(self.place, Place::Start(_) | Place::After(_)) {
            self.place = Place::After(node);
        }
        node
    }

    /// Makes constants of the operands that are not values yet.
    fn materialize(&mut self, op: &Operator, inputs: Vec<Operand>) -> Vec<Option<ValueId>> {
        let variable = |index: usize| Some(op.schema()?.input(index)?.variable);
        let mut typed = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            if let Operand::Value(value) = input
                && let Some(dtype) = self.graph[*value].ty.dtype()
            {
                typed.push((variable(index), dtype));
            }
        }
        let mut values = Vec::with_capacity(inputs.len());
        for (index, input) in inputs.into_iter().enumerate() {
            values.push(match input {
                Operand::Value(value) => Some(value),
                Operand::Absent => None,
                Operand::Constant(tensor) => Some(self.add_constant(tensor)),
                Operand::Number(number) => {
                    let same_variable = typed.iter().find(|(other, _)| *other == variable(index));
                    let dtype = same_variable.or(typed.first()).map(|(_, dtype)| *dtype);
                    Some(self.number(dtype, number))
                }
            });
        }
        while values.last() == Some(&None) {
            values.pop();
        }
        values
    }

    fn type_node(&mut self, node: NodeId) -> Result<(), String> {
        let Some(schema) = self.graph[node].op.schema() else { return Ok(()) };
        let check = |graph: &Graph| schema.check_node(&graph[node], |value| &graph[value].ty);
        if self.checks_first {
            check(self.graph)?;
        }
        infer_node(self.graph, node)?;
        check(self.graph)
    }
}

macro_rules! operands {
    ($($from:ty => |$x:ident| $operand:expr,)*) => {
        $(impl From<$from> for Operand {
            fn from($x: $from) -> Operand { $operand }
        })*
    };
}

operands! {
    ValueId => |x| Operand::Value(x),
    Option<ValueId> => |x| x.map_or(Operand::Absent, Operand::Value),
    Tensor => |x| Operand::Constant(x),
    f64 => |x| Operand::Number(x),
    i64 => |x| Operand::Constant(Tensor::scalar(x)),
    Vec<i64> => |x| Operand::Constant(Tensor::vector(&x)),
}

impl<const N: usize> From<[i64; N]> for Operand {
    fn from(values: [i64; N]) -> Operand {
        Operand::Constant(Tensor::vector(&values))
    }
}
