//! The names of one graph of the program.

use graphlathe_ir::{Name, Type, name};
use rustc_hash::FxHashMap;

use super::memory::Slot;
use crate::call::{Lowered, Output};
use crate::program::{Argument, Graph, Node, Subgraph};

/// A graph of the program, and the tensor that each of its names means so far.
pub struct Scope<'a> {
    pub graph: &'a Graph,
    /// How many graphs are around this one.
    pub depth: usize,
    /// What keeps a subgraph's names apart from the outer ones.
    prefix: Name,
    slots: FxHashMap<&'a str, Slot>,
}

impl<'a> Scope<'a> {
    pub fn main(graph: &'a Graph) -> Scope<'a> {
        Scope { graph, depth: 0, prefix: Name::default(), slots: FxHashMap::default() }
    }

    pub fn inner(&self, subgraph: &'a Subgraph) -> Scope<'a> {
        let prefix = name!("{}/", self.qualified(&subgraph.name));
        Scope { depth: self.depth + 1, prefix, ..Scope::main(&subgraph.graph) }
    }

    /// `name`, after the names of the subgraphs around it.
    pub fn qualified(&self, name: &str) -> Name {
        name!("{}{name}", self.prefix)
    }

    pub fn bind(&mut self, name: &'a str, slot: Slot) {
        self.slots.insert(name, slot);
    }

    pub fn slot(&self, name: Option<&Name>) -> Lowered<Slot> {
        let name = name.ok_or("it takes a constant where a tensor belongs")?;
        self.slots.get(name.as_str()).copied().ok_or_else(|| format!("{name:?} is not defined"))
    }

    /// The type of a tensor or symbolic number.
    pub fn type_of(&self, argument: &Argument) -> Lowered<Type> {
        if let Some(dtype) = argument.symbol_dtype() {
            return Ok(Type::scalar(dtype));
        }
        let meta = argument.name().and_then(|name| self.graph.tensor_values.get(name));
        meta.ok_or("it is no tensor, or has no type")?.ty()
    }

    /// A node's results, with lists flattened. One whose type the IR lacks has an unknown type.
    pub fn outputs_of(&self, node: &'a Node) -> Vec<Output<'a>> {
        let mut outputs = Vec::new();
        for argument in &node.outputs {
            for name in argument.names() {
                outputs.push(match argument.symbol_dtype() {
                    Some(dtype) => Output { name, ty: Type::scalar(dtype), meta: None },
                    None => self.tensor_output(name),
                });
            }
        }
        outputs
    }

    fn tensor_output(&self, name: &'a Name) -> Output<'a> {
        let meta = self.graph.tensor_values.get(name);
        let ty = meta.and_then(|meta| meta.ty().ok()).unwrap_or(Type::Unknown);
        Output { name, ty, meta }
    }
}
