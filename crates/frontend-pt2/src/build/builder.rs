//! The graph under construction, and what is known about it.

use std::cell::{Cell, RefCell};
use std::mem::take;

use graphlathe_ir::{Added, BlockId, Dim, Graph, Name, NodeBuilder, Place, ValueId};
use graphlathe_rewrite::bounds::BoundsTable;
use rustc_hash::FxHashMap;

use super::sizes::Sizes;

/// The state that all values under construction share. Each of them refers to it, so that `a + b`
/// can add a node, and so its parts are in cells.
pub struct Builder {
    pub graph: RefCell<Graph>,
    pub opset: i64,
    block: Cell<BlockId>,
    added: RefCell<Added>,
    sizes: RefCell<Sizes>,
    pub(super) bounds: RefCell<BoundsTable>,
    /// For each accurate form of a function, the short one that it can replace.
    pub(super) short_forms: RefCell<FxHashMap<ValueId, ValueId>>,
}

impl Builder {
    /// `minimums` has the least value of each symbolic size.
    pub fn new(opset: i64, minimums: FxHashMap<Name, i64>) -> Builder {
        Builder {
            graph: RefCell::default(),
            opset,
            block: Cell::new(Graph::MAIN),
            added: RefCell::default(),
            sizes: RefCell::new(Sizes::new(minimums)),
            bounds: RefCell::default(),
            short_forms: RefCell::default(),
        }
    }

    /// The block that new nodes go into.
    pub fn block(&self) -> BlockId {
        self.block.get()
    }

    /// Makes new nodes go into `block`. Returns the block that was current.
    pub fn switch_to(&self, block: BlockId) -> BlockId {
        self.block.replace(block)
    }

    /// Lends `add` a node builder at the end of the current block, and records what it adds.
    pub(super) fn append<T>(&self, add: impl FnOnce(&mut NodeBuilder<'_>) -> T) -> T {
        let graph = &mut *self.graph.borrow_mut();
        let mut nodes = NodeBuilder::new(graph, Place::End(self.block()));
        let result = add(&mut nodes);
        let new = nodes.finish();
        let added = &mut *self.added.borrow_mut();
        added.nodes.extend(new.nodes);
        added.constants.extend(new.constants);
        added.failure = added.failure.take().or(new.failure);
        result
    }

    /// The nodes and constants added since the last call. A failure stays for [`Builder::check`].
    pub fn take_added(&self) -> Added {
        let added = &mut *self.added.borrow_mut();
        Added {
            failure: None,
            nodes: take(&mut added.nodes),
            constants: take(&mut added.constants),
        }
    }

    /// Fails if an invalid node was added since the last call.
    pub fn check(&self) -> Result<(), String> {
        match self.added.borrow_mut().failure.take() {
            Some(failure) => Err(format!("its {failure}")),
            None => Ok(()),
        }
    }

    /// Whether the program can run with this size at 0.
    pub fn may_be_zero(&self, size: &Dim) -> bool {
        self.sizes.borrow().may_be_zero(size)
    }

    /// Whether 0 is also among the sizes that the program was exported for.
    pub fn was_exported_for_zero(&self, size: &Dim) -> bool {
        self.sizes.borrow().was_exported_for_zero(size)
    }

    /// Records that the operator being translated rejects a 0 among `sizes`.
    pub fn rule_out_zero(&self, sizes: &[Dim]) {
        // An operator in a branch or a loop proves nothing, since it may not run.
        if self.block() == Graph::MAIN {
            self.sizes.borrow_mut().rule_out_zero(sizes);
        }
    }
}
