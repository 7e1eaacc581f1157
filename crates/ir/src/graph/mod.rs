//! The graph: arenas of nodes, values and blocks, addressed by typed ids.
//!
//! A block is the main graph or a subgraph. All blocks share the arenas, so a subgraph's use of an
//! outer value is a use like any other. Ids are never reused, and an edit keeps the meaning of
//! every value that it leaves, so a [`ValueId`](crate::ValueId) means the same quantity in a graph
//! and in any edited clone of it.

mod arena;
mod block;
mod copy;
mod edit;
mod names;
mod node;
mod order;
mod scopes;
mod value;

pub use arena::Graph;
pub use block::{Block, Port};
pub use copy::Copier;
pub use names::{NamePool, Names};
pub use node::Node;
pub use order::Place;
pub use scopes::Scopes;
pub use value::{Source, Use, User, Value, Weight};
