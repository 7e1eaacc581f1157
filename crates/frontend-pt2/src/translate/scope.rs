//! The names of one graph of the program, and the arguments that refer to them.

use std::cell::Cell;

use graphlathe_ir::{DType, Name, Type, name};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{Slot, Translator};
use crate::build::Val;
use crate::call::{Arg, Call, Lowered, Output};
use crate::program::{Argument, Graph, Node, Subgraph};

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
        let meta = argument.name().and_then(|name| self.graph.tensor_values.get(name));
        match argument.symbol_dtype() {
            Some(dtype) => Ok(Type::scalar(dtype)),
            None => meta.ok_or("it is no tensor, or has no type")?.ty(),
        }
    }

    /// A node's results, with lists flattened. One whose type the IR lacks has an unknown type.
    pub fn outputs_of(&self, node: &'a Node) -> Vec<Output<'a>> {
        let typed = |(name, symbol): (&'a Name, Option<DType>)| {
            let meta = self.graph.tensor_values.get(name).filter(|_| symbol.is_none());
            let ty = symbol.map(Type::scalar).or_else(|| meta?.ty().ok());
            Output { name, ty: ty.unwrap_or_default(), meta }
        };
        let named = |output: &'a Argument| {
            output.names().into_iter().map(|name| (name, output.symbol_dtype()))
        };
        node.outputs.iter().flat_map(named).map(typed).collect()
    }
}

impl<'a> Translator<'a> {
    pub(super) fn call(
        &mut self,
        scope: &Scope<'a>,
        node: &'a Node,
        name: &'static str,
        outputs: &[Output<'a>],
    ) -> Lowered<Call<'a>> {
        if let Some(untyped) = outputs.iter().find(|output| output.ty == Type::Unknown) {
            untyped.meta.ok_or("its result has no type")?.ty()?;
        }
        let mut args = Vec::with_capacity(node.inputs.len());
        for input in &node.inputs {
            args.push((input.name.as_str(), self.resolve(scope, &input.arg)?, Cell::new(false)));
        }
        Ok(Call { builder: self.builder, name, args, outputs: outputs.to_vec() })
    }

    /// A tensor or number as it is now.
    pub(super) fn value(&mut self, scope: &Scope<'a>, argument: &'a Argument) -> Lowered<Val<'a>> {
        let value = self.resolve(scope, argument)?.read(self.builder);
        Ok(value.ok_or("it is neither a tensor nor a number")?)
    }

    fn resolve(&mut self, scope: &Scope<'a>, argument: &'a Argument) -> Lowered<Arg<'a>> {
        use Argument::*;
        Ok(match argument {
            AsNone(_) => Arg::None,
            AsBool(flag) => Arg::Bool(*flag),
            AsBools(flags) => Arg::List(flags.iter().copied().map(Arg::Bool).collect()),
            AsInt(number) => Arg::Int(*number),
            AsInts(numbers) => Arg::List(numbers.iter().copied().map(Arg::Int).collect()),
            AsFloat(number) => Arg::Float(number.0),
            AsFloats(numbers) => Arg::List(numbers.iter().map(|x| Arg::Float(x.0)).collect()),
            AsComplex { real, imag } => Arg::Complex([real.0, imag.0]),
            AsString(text) => Arg::Text(text),
            AsScalarType(code) => code.dtype().map_or(Arg::Other, Arg::DType),
            AsTensor(tensor) => self.tensor(scope, &tensor.name)?,
            AsTensors(list) => {
                Arg::List(list.iter().map(|x| self.tensor(scope, &x.name)).try_collect()?)
            }
            AsName(name) => Arg::Symbol(self.memory.read(scope.slot(Some(name))?)?),
            AsSymInt(inner) | AsSymFloat(inner) | AsSymBool(inner) | AsOptionalTensor(inner) => {
                self.resolve(scope, inner)?
            }
            AsOptionalTensors(list) => {
                Arg::List(list.iter().map(|x| self.resolve(scope, x)).try_collect()?)
            }
            AsGraph(graph) => Arg::Graph(graph),
            Other(_) => Arg::Other,
        })
    }

    fn tensor(&mut self, scope: &Scope<'a>, name: &Name) -> Lowered<Arg<'a>> {
        let value = self.memory.read(scope.slot(Some(name))?)?;
        let meta =
            scope.graph.tensor_values.get(name).ok_or_else(|| format!("{name:?} has no type"))?;
        meta.ty()?;
        Ok(Arg::Tensor(value, meta))
    }
}
