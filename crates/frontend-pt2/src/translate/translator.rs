//! The state of one translation, and the naming of what it adds.

use std::sync::Arc;

use graphlathe_ir::{Graph, Name, NamePool, Op, Origin, ValueId, name};
use itertools::Itertools;

use super::memory::Memory;
use super::scope::Scope;
use crate::build::{Builder, Val};
use crate::call::{Lowered, Output};
use crate::error::Unsupported;
use crate::program::Node;

pub struct Translator<'a> {
    pub builder: &'a Builder,
    pub memory: Memory<'a>,
    pub names: NamePool,
    pub unsupported: Vec<Unsupported>,
    pub omitted: Vec<OmittedResult<'a>>,
}

/// A result that its rule leaves out. That is an error only if an output needs it.
pub struct OmittedResult<'a> {
    pub placeholder: ValueId,
    pub node: &'a Node,
    /// Its position among the node's results.
    pub index: usize,
}

impl<'a> Translator<'a> {
    pub fn new(builder: &'a Builder) -> Translator<'a> {
        Translator {
            builder,
            memory: Memory::default(),
            names: NamePool::default(),
            unsupported: Vec::new(),
            omitted: Vec::new(),
        }
    }

    /// Gives a rule's result the element type and name of `output`. Fails if it has another shape.
    pub fn conform(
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
        let name = &mut self.builder.graph.borrow_mut()[value.id].name;
        if name.is_empty() {
            *name = self.names.fresh(&scope.qualified(output.name));
        }
        Ok(value)
    }

    /// Names what was added since the last call, and gives it the source line of `source`.
    pub fn name_added(&mut self, stem: &str, source: Option<&Node>) {
        let added = self.builder.take_added();
        let graph = &mut *self.builder.graph.borrow_mut();
        for constant in added.constants {
            self.name_value(graph, constant, stem, Op::Constant);
        }
        let line = source.and_then(|node| node.metadata.stack_trace.place.clone());
        let origin = line.map(|line| Arc::new(Origin { line: Some(line), ..Origin::default() }));
        for node in added.nodes {
            let op = graph[node].op.id();
            for result in graph[node].results().collect_vec() {
                self.name_value(graph, result, stem, op);
            }
            graph[node].name = Name::clone(graph.label(node));
            graph[node].origin = origin.clone();
        }
    }

    /// The slash keeps the name apart from the program's own, which never hold one.
    fn name_value(&mut self, graph: &mut Graph, value: ValueId, stem: &str, op: Op) {
        if graph[value].name.is_empty() {
            graph[value].name = self.names.fresh(&name!("{stem}/{op}"));
        }
    }

    /// Records that `node` has no translation. No `reason` means that its operator has no rule.
    pub fn report(&mut self, node: &Node, reason: Option<String>) {
        self.unsupported.push(Unsupported {
            operator: node.operator().into(),
            node: node.name().into(),
            reason,
            line: node.metadata.stack_trace.quoted(),
        });
    }

    /// Reports the omitted results that something uses. Unused nodes must have been removed.
    pub fn report_omitted_results(&mut self) {
        for OmittedResult { placeholder, node, index } in std::mem::take(&mut self.omitted) {
            let is_used = !self.builder.graph.borrow()[placeholder].uses().is_empty();
            if is_used {
                self.report(node, Some(format!("its result {index} has no translation")));
            }
        }
    }
}
