//! Nodes that the pass puts right behind a value.

use graphlathe_ir::{Attribute, Graph, Name, Op, Origin, Type, ValueId, name};

/// A node with one result, which is derived from its first input.
pub(crate) struct Derived<'a> {
    /// The rule that its origin names.
    pub rule: &'a str,
    pub op: Op,
    pub inputs: &'a [ValueId],
    pub attributes: Vec<Attribute>,
    /// The name of the result. The node is named after it.
    pub name: Name,
    /// The type of the result. It is stated, because inference would see a graph half retyped.
    pub ty: Type,
}

impl Derived<'_> {
    /// Adds the node right after its first input, from whose producer it takes its origin.
    pub fn insert(self, graph: &mut Graph) -> ValueId {
        let Derived { rule, op, inputs, attributes, name, ty } = self;
        let label = name!("{name}/{op}");
        let origin = Origin::merge(rule, graph.producer(inputs[0]).map(|node| graph.origin(node)));
        let value = graph.add_op(graph.place_after(inputs[0]), op, inputs, attributes, (name, ty));
        if let Some(node) = graph.producer(value) {
            graph[node].name = label;
            graph[node].origin = Some(origin.into());
        }
        value
    }
}
