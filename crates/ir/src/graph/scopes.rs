//! Resolves names to values while a graph is read from a format that refers to values by name.

use rustc_hash::FxHashMap;

use super::arena::Graph;
use crate::{BlockId, Name, Type, ValueId};

/// A name may be used before it is defined. One that never is stays a value with no source,
/// which the verifier reports.
#[derive(Default)]
pub struct Scopes {
    open: Vec<Scope>,
    undefined: FxHashMap<Name, ValueId>,
}

struct Scope {
    block: BlockId,
    /// Values from this index on were first mentioned inside the scope.
    first_value: usize,
    defined: FxHashMap<Name, ValueId>,
}

impl Scopes {
    /// Opens a scope for `block`, inside those that are open.
    pub fn enter(&mut self, graph: &Graph, block: BlockId) {
        self.open.push(Scope {
            block,
            first_value: graph.value_capacity(),
            defined: FxHashMap::default(),
        });
    }

    /// How many scopes are open.
    pub fn depth(&self) -> usize {
        self.open.len()
    }

    /// Makes room for this many more names in the innermost scope.
    pub fn reserve(&mut self, names: usize) {
        if let Some(scope) = self.open.last_mut() {
            scope.defined.reserve(names);
        }
    }

    /// Closes the innermost scope, and forgets its names.
    pub fn leave(&mut self) {
        self.open.pop();
    }

    /// The value that the innermost scope gives this name.
    pub fn local(&self, name: &str) -> Option<ValueId> {
        self.open.last()?.defined.get(name).copied()
    }

    /// The value that a use of `name` means.
    pub fn find(&mut self, graph: &mut Graph, name: &str) -> ValueId {
        let defined = self.open.iter().rev().find_map(|scope| scope.defined.get(name)).copied();
        defined.unwrap_or_else(|| {
            let missing = || graph.add_value(Graph::MAIN, name, Type::Unknown);
            *self.undefined.entry(name.into()).or_insert_with(missing)
        })
    }

    /// The value that a definition of `name` defines, or `None` if the scope has one already.
    pub fn define(&mut self, graph: &mut Graph, name: &str) -> Option<ValueId> {
        let scope = self.open.last_mut()?;
        if scope.defined.contains_key(name) {
            return None;
        }
        let value = match self.undefined.get(name) {
            // It was used in this scope before its definition.
            Some(&value) if value.index() >= scope.first_value => {
                self.undefined.remove(name);
                value
            }
            _ => graph.add_value(scope.block, name, Type::Unknown),
        };
        graph[value].block = scope.block;
        scope.defined.insert(graph[value].name.clone(), value);
        Some(value)
    }
}
