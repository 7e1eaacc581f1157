//! A node's arguments, with their names resolved to values.

use graphlathe_ir::{Name, Type};
use itertools::Itertools;

use super::scope::Scope;
use super::translator::Translator;
use crate::build::Val;
use crate::call::{Arg, Call, Lowered, NamedArg, Output};
use crate::program::{Argument, Node};

impl<'a> Translator<'a> {
    /// The node as its rule sees it. `name` is the operator's name in the table of rules.
    pub fn call(
        &mut self,
        scope: &Scope<'a>,
        node: &'a Node,
        name: &'static str,
        outputs: &[Output<'a>],
    ) -> Lowered<Call<'a>> {
        if let Some(untyped) = outputs.iter().find(|output| output.ty == Type::Unknown) {
            // `ty` fails, with the reason why the IR lacks the type.
            untyped.meta.ok_or("its result has no type")?.ty()?;
        }
        let mut args = Vec::with_capacity(node.inputs.len());
        for input in &node.inputs {
            args.push(NamedArg::new(&input.name, self.resolve(scope, &input.arg)?));
        }
        Ok(Call { builder: self.builder, name, args, outputs: outputs.to_vec() })
    }

    /// A tensor or number as it is now.
    pub fn value(&mut self, scope: &Scope<'a>, argument: &'a Argument) -> Lowered<Val<'a>> {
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
        // Fails if the IR lacks the type.
        meta.ty()?;
        Ok(Arg::Tensor(value, meta))
    }
}
