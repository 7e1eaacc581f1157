//! Walks the program's nodes, applies each one's rule, and collects those that have none.

mod arguments;
mod control;
mod interface;
mod memory;
mod model;
mod nodes;
mod scope;
mod translator;

pub use model::model;
