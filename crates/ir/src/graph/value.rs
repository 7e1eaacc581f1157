//! Values, what defines them, and where they are used.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{BlockId, Dim, Name, NodeId, Notes, SparseTensor, Tensor, Type};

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
    pub(super) source: Source,
    pub(super) block: BlockId,
    pub(super) uses: SmallVec<[Use; 2]>,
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
