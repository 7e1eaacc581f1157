//! Building a model from nothing.

use crate::dialect::STANDARD;
use crate::verify::{Diagnostic, Diagnostics, Stage, verify};
use crate::{
    Attribute, BuildError, Graph, Model, Name, NodeBuilder, NodeId, Op, Operator, Place, RELEASES,
    Tensor, Type, ValueId,
};

/// Builds a model's main graph, node by node. Each node is typed and checked as it is added.
///
/// ```
/// use graphlathe_ir::{Builder, DType, Op, Tensor, Type, attrs};
///
/// let mut builder = Builder::new("scaled", 17);
/// let x = builder.input("x", Type::tensor(DType::F32, [2, 3]));
/// let two = builder.weight("two", Tensor::scalar(2f32));
/// let doubled = builder.op(Op::Mul, &[x, two], attrs![])?;
/// let y = builder.op(Op::Softmax, &[doubled], attrs![axis = -1])?;
/// builder.output("y", y);
/// assert_eq!(builder.finish()?.graph.walk().len(), 2);
/// # Ok::<(), graphlathe_ir::verify::Diagnostics>(())
/// ```
#[derive(Clone, Debug)]
pub struct Builder {
    /// What has been built so far. What the builder does not offer, such as a subgraph, can be added here.
    pub model: Model,
}

impl Builder {
    /// Starts a graph of that name, whose standard operators are those of `opset`.
    pub fn new(name: &str, opset: i64) -> Builder {
        let mut model = Model::default();
        model.graph[Graph::MAIN].name = name.into();
        model.opsets.set(STANDARD, opset);
        // Before version 4, a weight had to be an input too.
        let release = RELEASES.iter().find(|release| release.1 >= opset);
        model.info.ir_version = release.map_or(0, |release| release.0).max(4);
        Builder { model }
    }

    /// Adds an input.
    pub fn input(&mut self, name: impl Into<Name>, ty: Type) -> ValueId {
        self.model.graph.add_input(Graph::MAIN, name, ty)
    }

    /// Adds a constant.
    pub fn weight(&mut self, name: impl Into<Name>, tensor: Tensor) -> ValueId {
        self.model.graph.add_constant(Graph::MAIN, name, tensor)
    }

    /// Adds a built-in operator with one result.
    pub fn op(
        &mut self,
        op: Op,
        inputs: &[ValueId],
        attributes: Vec<Attribute>,
    ) -> Result<ValueId, Diagnostics> {
        let operator = self.model.opsets.resolve(op.domain().unwrap_or_default(), op.name());
        if operator.schema().is_none() {
            let opset = self.model.opset().unwrap_or_default();
            let message = format!("opset {opset} has no operator {op}");
            return Err(Diagnostics(vec![Diagnostic { subject: String::new(), message }]));
        }
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        Ok(self.node(operator, &inputs, attributes, 1)?[0])
    }

    /// Adds a node of any operator, with `results` results. `None` leaves an optional input out.
    pub fn node(
        &mut self,
        op: Operator,
        inputs: &[Option<ValueId>],
        attributes: Vec<Attribute>,
        results: usize,
    ) -> Result<Vec<ValueId>, Diagnostics> {
        let graph = &mut self.model.graph;
        let node = graph.insert(Place::End(Graph::MAIN), op, inputs, attributes, results)?;
        Ok(graph[node].results().collect())
    }

    /// Gives `value` as an output of that name.
    pub fn output(&mut self, name: impl Into<Name>, value: ValueId) {
        let graph = &mut self.model.graph;
        let name = name.into();
        let ty = graph[value].ty.clone();
        // An input or an earlier output must keep its own name.
        let mut value = value;
        if graph.is_interface(value) && graph[value].name != name {
            let identity = self.model.opsets.resolve(STANDARD, Op::Identity.name());
            let result = (Name::default(), ty.clone());
            value = graph.add_op(Place::End(Graph::MAIN), identity, &[value], Vec::new(), result);
        }
        graph[value].name = name;
        graph.add_output(Graph::MAIN, value, ty);
    }

    /// The model, if the verifier accepts it.
    pub fn finish(self) -> Result<Model, Diagnostics> {
        verify(&self.model, Stage::Sanitized).map(|()| self.model)
    }
}

impl Graph {
    /// Adds a node with `results` new results, whose types it infers. If the node breaks its
    /// operator's schema or could never run, the graph stays as it was.
    pub fn insert(
        &mut self,
        place: Place,
        op: Operator,
        inputs: &[Option<ValueId>],
        attributes: Vec<Attribute>,
        results: usize,
    ) -> Result<NodeId, Diagnostics> {
        if !inputs.iter().flatten().all(|&value| self.has_value(value)) {
            let message = "an input is no value of this graph".into();
            return Err(Diagnostics(vec![Diagnostic { subject: op.to_string(), message }]));
        }
        let mut builder = NodeBuilder::new(self, place).checking_operands();
        let node = builder.add_node(op, inputs, attributes, results);
        let added = builder.finish();
        let Some(BuildError::Node { op, problem }) = added.failure.clone() else { return Ok(node) };
        added.undo(self);
        Err(Diagnostics(vec![Diagnostic { subject: op.to_string(), message: problem }]))
    }
}
