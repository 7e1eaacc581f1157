//! Facts about the nodes or the values of a graph, kept beside it.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use crate::{NodeId, ValueId};

/// An id that is a dense number, and so can index a [`SideTable`].
pub trait Id: Copy {
    /// Its position in its arena.
    fn position(self) -> usize;
}

impl Id for NodeId {
    fn position(self) -> usize {
        self.index()
    }
}

impl Id for ValueId {
    fn position(self) -> usize {
        self.index()
    }
}

/// One `T` for each node.
pub type NodeTable<T> = SideTable<NodeId, T>;
/// One `T` for each value.
pub type ValueTable<T> = SideTable<ValueId, T>;

/// One `T` for each id. An id that was never written has the table's default, so the table stays
/// valid as the graph grows.
#[derive(Clone, Debug)]
pub struct SideTable<K, T> {
    items: Vec<T>,
    default: T,
    key: PhantomData<K>,
}

impl<K, T> SideTable<K, T> {
    /// A table in which every id has `default`.
    pub fn filled(default: T) -> SideTable<K, T> {
        SideTable { items: Vec::new(), default, key: PhantomData }
    }

    /// The items that it stores, in the order of their ids. Some may be the default.
    pub(crate) fn items(&self) -> &[T] {
        &self.items
    }
}

impl<K, T: Clone + Default> SideTable<K, T> {
    /// A table of defaults that need not grow for the first `len` ids, such as
    /// [`Graph::node_capacity`](crate::Graph::node_capacity) gives.
    pub fn with_len(len: usize) -> SideTable<K, T> {
        SideTable { items: vec![T::default(); len], default: T::default(), key: PhantomData }
    }
}

impl<K, T: Default> Default for SideTable<K, T> {
    fn default() -> SideTable<K, T> {
        SideTable::filled(T::default())
    }
}

impl<K: Id> SideTable<K, bool> {
    /// Sets the flag, and says whether it was clear, as a set does.
    pub fn insert(&mut self, id: K) -> bool {
        !std::mem::replace(&mut self[id], true)
    }
}

impl<K: Id, T> Index<K> for SideTable<K, T> {
    type Output = T;

    fn index(&self, id: K) -> &T {
        self.items.get(id.position()).unwrap_or(&self.default)
    }
}

impl<K: Id, T: Clone> IndexMut<K> for SideTable<K, T> {
    fn index_mut(&mut self, id: K) -> &mut T {
        if id.position() >= self.items.len() {
            self.items.resize(id.position() + 1, self.default.clone());
        }
        &mut self.items[id.position()]
    }
}

impl<K: Id, T: Clone + Default> FromIterator<(K, T)> for SideTable<K, T> {
    fn from_iter<I: IntoIterator<Item = (K, T)>>(entries: I) -> SideTable<K, T> {
        let mut table = SideTable::default();
        for (id, item) in entries {
            table[id] = item;
        }
        table
    }
}
