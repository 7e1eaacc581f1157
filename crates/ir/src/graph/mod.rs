//! The graph: arenas of nodes, values and blocks, addressed by typed ids.
//!
//! A block is the main graph or a subgraph. All blocks share the arenas, so a subgraph's use of an
//! outer value is a use like any other. Ids are never reused, and an edit keeps the meaning of
//! every value that it leaves, so a [`ValueId`] means the same quantity in a graph and in any
//! edited clone of it.

mod copy;
mod edit;
mod names;
mod node;
mod order;
mod scopes;

use std::ops::{Index, IndexMut};
use std::sync::{Arc, LazyLock};

use smallvec::SmallVec;

use crate::{Constraints, Dim, Name, Notes, SparseTensor, Tensor, Type};
pub use copy::{Copier, Instance};
pub use names::{NamePool, Names};
pub use node::Node;
pub use order::Place;
use order::{Ends, Link};
pub use scopes::Scopes;

macro_rules! ids {
    ($($id:ident => $entity:ident in $arena:ident),*) => {$(
        #[doc = concat!("Names a [`", stringify!($entity), "`]: `graph[id]`. It is never reused.")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $id(std::num::NonZeroU32);

        impl $id {
            const fn new(index: usize) -> $id {
                $id(std::num::NonZeroU32::MIN.saturating_add(index as u32))
            }

            /// A dense number, for side tables.
            pub fn index(self) -> usize {
                self.0.get() as usize - 1
            }
        }

        impl Index<$id> for Graph {
            type Output = $entity;

            fn index(&self, id: $id) -> &$entity {
                &self.$arena[id.index()]
            }
        }

        impl IndexMut<$id> for Graph {
            fn index_mut(&mut self, id: $id) -> &mut $entity {
                &mut self.$arena[id.index()]
            }
        }
    )*};
}

ids!(NodeId => Node in nodes, ValueId => Value in values, BlockId => Block in blocks);

/// Public fields of nodes, values and blocks are free to change. Structure changes only through
/// the graph's methods, which keep definitions, uses and order consistent.
#[derive(Clone, Debug)]
pub struct Graph {
    nodes: Vec<Node>,
    values: Vec<Value>,
    blocks: Vec<Block>,
    links: Vec<Link>,
    /// How many symbols inference has made up.
    pub(crate) fresh_symbols: u64,
}

/// An input, a weight or a node's result.
#[derive(Clone, Debug)]
pub struct Value {
    /// A label. It may be empty or repeated; writers make names unique.
    pub name: Name,
    /// As declared, until inference has refined it.
    pub ty: Type,
    /// The elements of a small integer or bool tensor, as far as inference knows them.
    pub contents: Option<Arc<[Dim]>>,
    /// In place of `contents`, where arithmetic on the way may have wrapped around: the elements
    /// if it has not. They count only where they become the shape of a tensor.
    pub sizes: Option<Arc<[Dim]>>,
    /// The data of a constant, or the default of an input.
    pub weight: Option<Weight>,
    /// What the file says about it.
    pub notes: Option<Box<Notes>>,
    source: Source,
    block: BlockId,
    uses: SmallVec<[Use; 2]>,
}

/// Data that the model carries.
#[derive(Clone, Debug, PartialEq)]
pub enum Weight {
    /// Every element is stored.
    Dense(Tensor),
    /// Only the nonzero elements are stored.
    Sparse(Arc<SparseTensor>),
}

/// What defines a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// An input of its block, which may have a default.
    Input,
    /// Its weight.
    Constant,
    /// This node, as one of its results.
    Node(NodeId),
    /// Nothing: a value under construction, or a model output that nothing produces.
    Missing,
    /// Nothing any more. The id stays taken.
    Removed,
}

/// One place at which a value is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Use {
    /// What reads it.
    pub user: User,
    /// The position among the node's inputs or the block's outputs.
    pub index: u32,
}

/// What can read a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum User {
    /// A node, as an input.
    Node(NodeId),
    /// A block, which gives it as an output.
    Block(BlockId),
}

/// The main graph or a subgraph. [`Graph::nodes`] gives its nodes.
#[derive(Clone, Debug, Default)]
pub struct Block {
    /// A label, which ONNX requires of every graph.
    pub name: Name,
    /// What the file says about it.
    pub notes: Notes,
    /// Whether inference has found that every run of it ends in an error.
    pub always_fails: bool,
    /// `None` if no more is known here than in the block around it.
    pub(crate) constraints: Option<Arc<Constraints>>,
    owner: Option<NodeId>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// Each value that has held a weight here, in order.
    weights: Vec<ValueId>,
    ends: Ends,
}

/// An input or output of a block.
#[derive(Clone, Debug)]
pub struct Port {
    /// The type as the interface states it, which inference leaves alone.
    pub declared: Type,
    /// What the file says about it.
    pub notes: Option<Box<Notes>>,
    value: ValueId,
    /// For an output, its position among the value's uses.
    slot: u32,
}

impl Default for Graph {
    fn default() -> Graph {
        let blocks = vec![Block::default()];
        Graph { nodes: Vec::new(), values: Vec::new(), blocks, links: Vec::new(), fresh_symbols: 0 }
    }
}

impl Graph {
    /// The outermost block.
    pub const MAIN: BlockId = BlockId::new(0);

    /// One more than the largest index of any node, for sizing side tables.
    pub fn node_capacity(&self) -> usize {
        self.nodes.len()
    }

    /// One more than the largest index of any value.
    pub fn value_capacity(&self) -> usize {
        self.values.len()
    }

    /// Makes room for this many more nodes and values, and for some that rewrites will add.
    pub fn reserve(&mut self, nodes: usize, values: usize) {
        self.nodes.reserve(nodes + nodes / 2);
        self.links.reserve(nodes + nodes / 2);
        self.values.reserve(values + values / 2);
    }

    /// Every value that has not been removed, oldest first.
    pub fn values(&self) -> impl Iterator<Item = ValueId> {
        (0..self.values.len()).map(ValueId::new).filter(|&value| self.has_value(value))
    }

    /// Whether `value` exists here and has not been removed. It may come from a clone of this
    /// graph.
    pub fn has_value(&self, value: ValueId) -> bool {
        self.values.get(value.index()).is_some_and(|value| value.source != Source::Removed)
    }

    /// The inputs of the main block, those with a default too.
    pub fn inputs(&self) -> &[Port] {
        self[Graph::MAIN].inputs()
    }

    /// The outputs of the main block.
    pub fn outputs(&self) -> &[Port] {
        self[Graph::MAIN].outputs()
    }

    /// The constants and the inputs with defaults of one block.
    pub fn weights(&self, block: BlockId) -> impl Iterator<Item = (ValueId, &Weight)> {
        self[block].weights.iter().filter_map(|&value| Some((value, self[value].weight.as_ref()?)))
    }

    /// The node that defines `value`.
    pub fn producer(&self, value: ValueId) -> Option<NodeId> {
        match self[value].source {
            Source::Node(node) => Some(node),
            _ => None,
        }
    }

    /// The nodes that read `value`, once for each use.
    pub fn consumers(&self, value: ValueId) -> impl Iterator<Item = NodeId> {
        self[value].uses.iter().filter_map(|used| used.node())
    }

    /// The node that makes the only use of `value`.
    pub fn only_consumer(&self, value: ValueId) -> Option<NodeId> {
        match self[value].uses() {
            [only] => only.node(),
            _ => None,
        }
    }

    /// Whether some block gives `value` as an output.
    pub fn is_output(&self, value: ValueId) -> bool {
        self[value].uses.iter().any(|used| used.node().is_none())
    }

    /// Whether `value` is an input or output of the main block, so that its name matters.
    pub fn is_interface(&self, value: ValueId) -> bool {
        let value = &self[value];
        (value.source == Source::Input && value.block == Graph::MAIN)
            || value.uses.iter().any(|used| used.user == User::Block(Graph::MAIN))
    }

    /// The data of a dense constant or of a Constant node. An input's default is not constant.
    pub fn constant(&self, value: ValueId) -> Option<Tensor> {
        match (self[value].source, &self[value].weight) {
            (Source::Constant, Some(Weight::Dense(tensor))) => Some(tensor.clone()),
            (Source::Node(node), _) => self[node].constant(),
            _ => None,
        }
    }

    /// The elements of an integer or bool value, if they are the same on every run.
    pub fn ints(&self, value: ValueId) -> Option<Vec<i64>> {
        match &self[value].contents {
            Some(contents) => contents.iter().map(Dim::fixed).collect(),
            None => self.constant(value)?.to_i64s(),
        }
    }

    /// What inference has learnt about the sizes of the inputs, for the runs that reach `block`.
    pub fn constraints(&self, block: BlockId) -> &Constraints {
        static NONE: LazyLock<Constraints> = LazyLock::new(Constraints::default);
        self.ancestors(block).find_map(|block| self[block].constraints.as_deref()).unwrap_or(&NONE)
    }

    /// The block in which a use happens.
    pub(crate) fn block_of(&self, user: User) -> BlockId {
        match user {
            User::Node(node) => self[node].block(),
            User::Block(block) => block,
        }
    }

    /// `block`, then each block around it.
    pub fn ancestors(&self, block: BlockId) -> impl Iterator<Item = BlockId> {
        std::iter::successors(Some(block), |&block| Some(self[self[block].owner?].block()))
    }
}

impl Value {
    /// What defines it.
    pub fn source(&self) -> Source {
        self.source
    }

    /// The block that defines it. Blocks inside that one may use it too.
    pub fn block(&self) -> BlockId {
        self.block
    }

    /// In no particular order.
    pub fn uses(&self) -> &[Use] {
        &self.uses
    }
}

impl Use {
    /// The input of `node` at `index`.
    pub fn by_node(node: NodeId, index: usize) -> Use {
        Use { user: User::Node(node), index: index as u32 }
    }

    /// The output of `block` at `index`.
    pub fn by_block(block: BlockId, index: usize) -> Use {
        Use { user: User::Block(block), index: index as u32 }
    }

    /// `None` for the output of a block.
    pub fn node(self) -> Option<NodeId> {
        match self.user {
            User::Node(node) => Some(node),
            User::Block(_) => None,
        }
    }
}

impl Weight {
    /// The type of the dense tensor that it stands for.
    pub fn ty(&self) -> Type {
        match self {
            Weight::Dense(tensor) => tensor.ty(),
            Weight::Sparse(sparse) => sparse.ty(),
        }
    }

    /// The size of its data; for a sparse one, of the values and the indices.
    pub fn byte_len(&self) -> usize {
        match self {
            Weight::Dense(tensor) => tensor.byte_len(),
            Weight::Sparse(sparse) => sparse.values.byte_len() + sparse.indices.byte_len(),
        }
    }
}

impl From<Tensor> for Weight {
    fn from(tensor: Tensor) -> Weight {
        Weight::Dense(tensor)
    }
}

impl Block {
    /// The node that holds this block as an attribute.
    pub fn owner(&self) -> Option<NodeId> {
        self.owner
    }

    /// In order, those with a default too.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// In order. A value may occur more than once.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// For changing their declared types and notes.
    pub fn inputs_mut(&mut self) -> &mut [Port] {
        &mut self.inputs
    }

    /// For changing their declared types and notes.
    pub fn outputs_mut(&mut self) -> &mut [Port] {
        &mut self.outputs
    }
}

impl Port {
    /// The value that enters or leaves here.
    pub fn value(&self) -> ValueId {
        self.value
    }
}
