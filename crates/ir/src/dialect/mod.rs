//! Dialects: families of operators, each with a schema for every version.
//!
//! Their shape rules are in [`infer`](crate::infer), since those read a graph, whose nodes in turn
//! refer to the schemas here.

mod check;
mod formal;
pub mod legacy;
mod registry;
mod schema;
mod table;

pub use crate::infer::rules::register;
pub use check::Operands;
pub use formal::{Arity, AttrSchema, Formal, TypeSet};
pub(crate) use registry::add;
pub use registry::{MICROSOFT, ML, NEWEST_OPSET, STANDARD, find, schema, versions};
pub(crate) use schema::Family;
pub use schema::{Dialect, DialectError, Schema};
