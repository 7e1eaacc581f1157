//! Ids: ASCII identifiers that Python and the engine give no meaning of their own.

use std::ops::Index;

use graphlathe_ir::{Graph, Name, NamePool, ValueId, ValueTable, name};

use crate::operator;

/// Python's keywords, and the names that the engine puts in an expression's scope.
const RESERVED: &str = "False None True and as assert async await break class continue def del \
    elif else except finally for from global if import in is lambda nonlocal not or pass raise \
    return try while with yield __builtins__ math numpy";
/// YAML limits the length of a key, and an edge's id holds two of these.
const MAX_LENGTH: usize = 200;

/// Hands out distinct ids.
#[derive(Default)]
pub(crate) struct Pool(NamePool);

impl Pool {
    /// An id that looks like `label`, or like `fallback` if that is empty.
    pub fn id(&mut self, label: &str, fallback: &str) -> Name {
        self.0.fresh(&identifier(if label.is_empty() { fallback } else { label }))
    }
}

fn identifier(label: &str) -> Name {
    let letter = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
    let id: String = label.trim_start_matches('/').chars().map(letter).take(MAX_LENGTH).collect();
    if RESERVED.split(' ').any(|word| word == id) {
        name!("{id}_")
    } else if id.starts_with(|c: char| !c.is_ascii_digit()) {
        id.into()
    } else {
        name!("_{id}")
    }
}

/// An id for each value. The engine's `initializer` sets all ports of a name, so none is used twice.
pub(crate) struct ValueIds(ValueTable<Name>);

impl ValueIds {
    pub fn new(graph: &Graph) -> ValueIds {
        let mut ids = ValueTable::<Name>::default();
        let mut pool = Pool::default();
        let mut assign = |pool: &mut Pool, value: ValueId| {
            if ids[value].is_empty() {
                ids[value] = pool.id(&graph[value].name, "v");
            }
        };
        // Inputs and outputs get their ids first, starting with those whose names are valid as they are.
        let mut interface: Vec<_> =
            graph.inputs().iter().chain(graph.outputs()).map(|port| port.value()).collect();
        interface.sort_by_key(|&value| identifier(&graph[value].name) != graph[value].name);
        for value in interface {
            assign(&mut pool, value);
        }
        // A weight's port shares its node with these ids, and the engine would take one for the other.
        for node in graph.walk() {
            for id in operator::ids_in_use(&graph[node]) {
                pool.0.reserve(&id);
            }
        }
        for value in graph.values() {
            assign(&mut pool, value);
        }
        ValueIds(ids)
    }
}

impl Index<ValueId> for ValueIds {
    type Output = Name;

    fn index(&self, value: ValueId) -> &Name {
        &self.0[value]
    }
}
