//! Applies each node's rule, and records which tensors its results share memory with.

use std::rc::Rc;

use itertools::Itertools;

use super::control::HigherOrder;
use super::memory::{Slot, View};
use super::scope::Scope;
use super::translator::{OmittedResult, Translator};
use crate::build::Val;
use crate::call::{Call, Lowered, Output};
use crate::ops::{self, Aliasing, Form, Inverse, RuleMatch};
use crate::program::{Node, TensorMeta};

impl<'a> Translator<'a> {
    /// Translates the nodes of a graph whose inputs are bound.
    pub fn translate_nodes(&mut self, scope: &mut Scope<'a>) {
        for node in &scope.graph.nodes {
            let outputs = scope.outputs_of(node);
            let slots = self.translate_node(scope, node, &outputs);
            let is_translated = slots.is_some();
            let mut slots = slots.unwrap_or_default().into_iter();
            for (index, output) in outputs.iter().enumerate() {
                if let Some(slot) = slots.next() {
                    scope.bind(output.name, slot);
                    continue;
                }
                // A placeholder lets the translation go on, to report all unsupported nodes at
                // once.
                let placeholder = self.builder.placeholder(output.ty.clone());
                if is_translated {
                    self.omitted.push(OmittedResult { placeholder: placeholder.id, node, index });
                }
                scope.bind(output.name, self.memory.add(placeholder));
            }
            self.name_added(&scope.qualified(node.name()), Some(node));
        }
    }

    /// The node's first results, or `None` if it has been reported as unsupported.
    fn translate_node(
        &mut self,
        scope: &Scope<'a>,
        node: &'a Node,
        outputs: &[Output<'a>],
    ) -> Option<Vec<Slot>> {
        let outcome = if let Some(operator) = HigherOrder::of(node) {
            self.higher_order(scope, node, operator, outputs)
        } else if let Some(matched) = ops::find(node.operator()) {
            self.apply_rule(scope, node, matched, outputs)
        } else {
            self.report(node, self.builder.check().err());
            return None;
        };
        // An invalid node is the cause of whatever went wrong after it, so its error comes first.
        match self.builder.check().and(outcome) {
            Ok(slots) => Some(slots),
            Err(reason) => {
                self.report(node, Some(reason));
                None
            }
        }
    }

    fn apply_rule(
        &mut self,
        scope: &Scope<'a>,
        node: &'a Node,
        matched: RuleMatch,
        outputs: &[Output<'a>],
    ) -> Lowered<Vec<Slot>> {
        let call = self.call(scope, node, matched.name, outputs)?;
        let results = matched.rule.apply(&call)?;
        self.builder.check()?;
        call.check_all_read()?;
        let conform = |(value, output)| self.conform(scope, value, output);
        let results = results.into_iter().zip(outputs).map(conform).try_collect()?;
        self.store_results(scope, node, matched, call, results)
    }

    /// Gives each result a slot: a new tensor, a view of the first argument, or that argument.
    fn store_results(
        &mut self,
        scope: &Scope<'a>,
        node: &'a Node,
        RuleMatch { rule, form, .. }: RuleMatch,
        call: Call<'a>,
        results: Vec<Val<'a>>,
    ) -> Lowered<Vec<Slot>> {
        let first_argument = || scope.slot(node.inputs.first().and_then(|first| first.arg.name()));
        let aliasing = if form == Form::Copy { Aliasing::None } else { rule.aliasing_in(&call) };
        let inverse = match aliasing {
            Aliasing::None if form == Form::InPlace => {
                let target = first_argument()?;
                if let Some(&value) = results.first() {
                    self.memory.write(target, value)?;
                }
                return Ok(vec![target]);
            }
            Aliasing::None => return Ok(self.store_as_new(results)),
            Aliasing::Same => return Ok(vec![first_argument()?]),
            Aliasing::Untracked => return Ok(self.store_untracked(scope, node, results)),
            Aliasing::View(inverse) => inverse,
            Aliasing::ViewIfPossible => match gave_view(&call)? {
                Some(true) => Inverse::Reshape,
                Some(false) => return Ok(self.store_as_new(results)),
                None => {
                    let reason = "it writes to a tensor that may or may not be a view of another";
                    self.memory.forbid_writes(first_argument()?, reason);
                    Inverse::Reshape
                }
            },
        };
        let parent = first_argument()?;
        let call = Rc::new(call);
        let add_view = |(index, value)| {
            let call = Rc::clone(&call);
            self.memory.add_view(value, View { parent, rule, inverse, call, index })
        };
        Ok(results.into_iter().enumerate().map(add_view).collect())
    }

    fn store_as_new(&mut self, results: Vec<Val<'a>>) -> Vec<Slot> {
        results.into_iter().map(|value| self.memory.add(value)).collect()
    }

    /// The results may view any argument, so neither they nor the arguments may be written.
    fn store_untracked(
        &mut self,
        scope: &Scope<'a>,
        node: &Node,
        results: Vec<Val<'a>>,
    ) -> Vec<Slot> {
        const REASON: &str =
            "it writes to a tensor that meshgrid, broadcast_tensors, einsum or conj shares";
        let slots = self.store_as_new(results);
        let names = node.inputs.iter().flat_map(|input| input.arg.names());
        let arguments = names.filter_map(|name| scope.slot(Some(name)).ok());
        for slot in arguments.chain(slots.iter().copied()) {
            self.memory.forbid_writes(slot, REASON);
        }
        slots
    }
}

/// Whether an operator that copies only if it must gave a view. `None` if that cannot be told.
fn gave_view(call: &Call<'_>) -> Lowered<Option<bool>> {
    let Some(result) = call.outputs.first().and_then(|output| output.meta) else { return Ok(None) };
    let source: &TensorMeta = call.get(0)?;
    if call.flag("copy")? {
        return Ok(Some(false));
    }
    // `to` gives the tensor itself or a copy, which may differ only in the stride of an axis of 1.
    if call.name == "to"
        && let Some(new_layout) = result.example_axes()
        && let Some(old_layout) = source.example_axes()
        && new_layout != old_layout
    {
        return Ok(Some(false));
    }
    Ok(result.is_view_of(source))
}
