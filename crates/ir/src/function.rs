//! Operators that a model defines by a graph, and how a call of one is expanded.

use crate::{Attribute, Copier, Graph, Name, Node, NodeId, Operator, Opsets, Place, ValueId};

/// An operator that the model defines by a graph.
#[derive(Clone, Debug)]
pub struct Function {
    /// Always [`Operator::Opaque`], and equal to the operator of every call.
    pub op: Operator,
    /// Attributes without a default.
    pub parameters: Vec<Name>,
    /// Attributes with a default, which a call may override.
    pub defaults: Vec<Attribute>,
    /// The imports of its body.
    pub opsets: Opsets,
    /// The inputs and outputs of its main block are the function's.
    pub body: Graph,
}

/// What a copy of a function's body consists of.
pub struct Instance {
    /// The new nodes, those of subgraphs too.
    pub nodes: Vec<NodeId>,
    /// What stands for each output of the function; `None` if that is an argument that was left
    /// out.
    pub results: Vec<Option<ValueId>>,
}

impl Graph {
    /// Copies the body of `function` to `place`, which must be [`Place::Before`] or [`Place::End`],
    /// as `call` calls it on `arguments`. The names of the copies start with `prefix`.
    pub fn instantiate(
        &mut self,
        place: Place,
        function: &Function,
        call: &Node,
        arguments: &[Option<ValueId>],
        prefix: &str,
    ) -> Instance {
        let body = &function.body;
        let bindings = call.attributes().iter().chain(&function.defaults).collect();
        let mut copier = Copier::for_call(body, arguments, bindings, prefix);
        copier.contents(self, Graph::MAIN, place);
        let results = body.outputs().iter().map(|port| copier.value(port.value())).collect();
        Instance { nodes: copier.into_nodes(), results }
    }
}
