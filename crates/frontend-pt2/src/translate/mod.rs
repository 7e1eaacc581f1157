//! Walks the program's nodes, applies each one's rule, and collects those that have none.

mod control;
mod interface;
mod memory;
mod scope;

use std::rc::Rc;
use std::sync::Arc;

use graphlathe_ir::{Name, NamePool, Op, Origin, ValueId, name};
use itertools::Itertools;

use crate::Unsupported;
use crate::build::{Builder, Val};
use crate::call::{Call, Lowered, Output};
use crate::ops::{self, Form, Found, Sharing};
use crate::program::{Node, TensorMeta};
pub use interface::model;
use memory::{Memory, Slot, View};
use scope::Scope;

struct Translator<'a> {
    builder: &'a Builder,
    memory: Memory<'a>,
    names: NamePool,
    problems: Vec<Unsupported>,
    /// Results that their rules leave out. Each is a problem only if an output needs it.
    omitted: Vec<(ValueId, &'a Node, usize)>,
}

impl<'a> Translator<'a> {
    fn new(builder: &'a Builder) -> Translator<'a> {
        let (memory, names, problems, omitted) = Default::default();
        Translator { builder, memory, names, problems, omitted }
    }

    /// Translates the nodes of a graph whose inputs are bound.
    fn run(&mut self, scope: &mut Scope<'a>) {
        for node in &scope.graph.nodes {
            let outputs = scope.outputs_of(node);
            let found = ops::find(node.operator());
            let outcome = match found {
                _ if control::is_control(node) => self.control(scope, node, &outputs).map_err(Some),
                Some(found) => self.apply(scope, node, found, &outputs).map_err(Some),
                None => Err(None),
            };
            // An invalid node explains whatever went wrong after it.
            let slots = self.builder.check().map_err(Some).and(outcome);
            let slots = slots.map_err(|reason| self.report(node, reason));
            let (failed, mut slots) = (slots.is_err(), slots.unwrap_or_default().into_iter());
            for (index, output) in outputs.iter().enumerate() {
                let slot = slots.next().unwrap_or_else(|| {
                    let placeholder = self.builder.placeholder(output.ty.clone());
                    self.omitted.extend((!failed).then_some((placeholder.id, node, index)));
                    self.memory.add(placeholder, None)
                });
                scope.bind(output.name, slot);
            }
            self.label(&scope.qualified(node.name()), Some(node));
        }
    }

    fn apply(
        &mut self,
        scope: &Scope<'a>,
        node: &'a Node,
        Found { name, rule, form }: Found,
        outputs: &[Output<'a>],
    ) -> Lowered<Vec<Slot>> {
        let call = Rc::new(self.call(scope, node, name, outputs)?);
        let results = rule.apply(&call)?;
        self.builder.check()?;
        call.check_all_read()?;
        let results = results.into_iter().zip(outputs);
        let results: Vec<_> =
            results.map(|(value, output)| self.settle(scope, value, output)).try_collect()?;
        let first = || scope.slot(node.inputs.first().and_then(|first| first.arg.name()));
        let inverse = match rule.sharing_in(&call) {
            _ if form == Form::Copy => None,
            Sharing::Same => return Ok(vec![first()?]),
            Sharing::Fresh if form == Form::InPlace => {
                let target = first()?;
                results.first().map(|&value| self.memory.write(target, value)).transpose()?;
                return Ok(vec![target]);
            }
            Sharing::Fresh => None,
            Sharing::Untracked => return Ok(self.untracked(scope, node, results)),
            Sharing::View(inverse) => Some(inverse),
            Sharing::ViewIfPossible => {
                let is_view = is_view(&call)?;
                if is_view.is_none() {
                    let reason = "it writes to a tensor that may or may not be a view of another";
                    self.memory.freeze(first()?, reason);
                }
                (is_view != Some(false)).then_some(ops::Inverse::Reshape)
            }
        };
        let shared = inverse.map(|inverse| first().map(|parent| (parent, inverse))).transpose()?;
        let add = |(index, value)| {
            let call = Rc::clone(&call);
            let view = shared.map(|(parent, inverse)| View { parent, rule, inverse, call, index });
            self.memory.add(value, view)
        };
        Ok(results.into_iter().enumerate().map(add).collect())
    }

    fn untracked(&mut self, scope: &Scope<'a>, node: &Node, results: Vec<Val<'a>>) -> Vec<Slot> {
        const REASON: &str =
            "it writes to a tensor that meshgrid, broadcast_tensors, einsum or conj shares";
        let slots = results.into_iter().map(|value| self.memory.add(value, None)).collect_vec();
        let arguments = node.inputs.iter().flat_map(|input| input.arg.names());
        let arguments = arguments.flat_map(|name| scope.slot(Some(name)));
        arguments.chain(slots.iter().copied()).for_each(|slot| self.memory.freeze(slot, REASON));
        slots
    }

    /// Gives a rule's result the element type and name of `output`, if it has that one's shape.
    fn settle(
        &mut self,
        scope: &Scope<'a>,
        value: Val<'a>,
        output: &Output<'a>,
    ) -> Lowered<Val<'a>> {
        let value = value.cast(output.ty.dtype().unwrap_or(value.dtype()));
        if value.ty().conflicts_with(&output.ty) {
            return Err(format!("PyTorch gives {}, but its translation {}", output.ty, value.ty()));
        }
        value.retype(&output.ty);
        let named = &mut self.builder.graph.borrow_mut()[value.id].name;
        if named.is_empty() {
            *named = self.names.fresh(&scope.qualified(output.name));
        }
        Ok(value)
    }

    /// Names what was added for one node. No name of the program's own holds a slash.
    fn label(&mut self, stem: &str, source: Option<&Node>) {
        let (made, graph) = (self.builder.take_made(), &mut *self.builder.graph.borrow_mut());
        let line = source.and_then(|node| node.metadata.stack_trace.place.clone());
        let origin = line.map(|line| Arc::new(Origin { line: Some(line), ..Origin::default() }));
        let constants = made.constants.iter().map(|&value| (value, Op::Constant));
        let results = made.nodes.iter().flat_map(|&node| {
            let kind = graph[node].op.id();
            graph[node].results().map(move |value| (value, kind))
        });
        for (value, kind) in constants.chain(results).collect_vec() {
            if graph[value].name.is_empty() {
                graph[value].name = self.names.fresh(&name!("{stem}/{kind}"));
            }
        }
        for node in made.nodes {
            graph[node].name = Name::clone(graph.label(node));
            graph[node].origin = origin.clone();
        }
    }

    fn report(&mut self, node: &Node, reason: Option<String>) {
        self.problems.push(Unsupported {
            operator: node.operator().into(),
            node: node.name().into(),
            reason,
            line: node.metadata.stack_trace.quoted(),
        });
    }
}

/// Whether an operator that copies only if it must gave a view. `None` if that cannot be told.
fn is_view(call: &Call<'_>) -> Lowered<Option<bool>> {
    let Some(result) = call.outputs.first().and_then(|output| output.meta) else { return Ok(None) };
    let source: &TensorMeta = call.get(0)?;
    // `to` gives the tensor itself or a copy, which may differ only in the stride of an axis of 1.
    let layouts = result.example_axes().zip(source.example_axes());
    let is_laid_anew = call.name == "to" && layouts.is_some_and(|(own, old)| own != old);
    Ok(if call.flag("copy")? || is_laid_anew { Some(false) } else { result.is_view_of(source) })
}
