//! The typed IR: graphs, tensors, symbolic dimensions, dialects, inference, verifier and text form.
//!
//! Nothing here opens a file or knows protobuf. Front ends build a [`Model`], passes edit its
//! [`Graph`], and back ends write it.

mod attribute;
mod builder;
pub mod dialect;
mod dim;
mod dtype;
pub mod einsum;
pub mod evaluate;
mod function;
mod graph;
mod ids;
pub mod infer;
mod model;
mod node_builder;
mod notes;
mod op;
mod operator;
mod opsets;
mod origin;
mod printable;
mod quoting;
mod releases;
mod side_table;
mod tensor;
pub mod text;
mod types;
pub mod verify;

pub use attribute::{AttrKind, AttrValue, Attribute};
pub use builder::Builder;
pub use bytes::Bytes;
pub use dim::{Constraints, Dim};
pub use dtype::DType;
pub use function::{Function, Instance};
pub use graph::{
    Block, Copier, Graph, NamePool, Names, Node, Place, Port, Scopes, Source, Use, User, Value,
    Weight,
};
pub use ids::{BlockId, NodeId, ValueId};
pub use model::{Model, ModelInfo};
pub use node_builder::{Added, BuildError, NodeBuilder, Operand};
pub use notes::Notes;
pub use op::Op;
pub use operator::Operator;
pub use opsets::Opsets;
pub use origin::Origin;
pub use printable::printable;
pub use releases::RELEASES;
pub use side_table::{Id, NodeTable, SideTable, ValueTable};
pub use tensor::{Element, Magnitudes, SparseTensor, Storage, Tensor, TensorError};
pub use types::{Quantization, Shape, TensorType, Type};

/// A label. Cloning one never allocates.
pub type Name = smol_str::SmolStr;
pub use smol_str::format_smolstr as name;
