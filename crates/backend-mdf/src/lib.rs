//! The back end for ModECI MDF: its [`passes`], and [`Document`], which writes their result. That
//! only serialises, so the model must be legal at [`OPSET`] already.
//!
//! MDF's engine hands strings to Python's `eval`. Every such string is made here from fixed text,
//! numbers and the names in operator schemas. The id of an input or a weight appears only as a whole
//! expression, which the engine looks up. All other text of the model is data or metadata.

mod document;
mod error;
mod graph;
mod ids;
mod literal;
mod node;
mod operator;
pub mod passes;
mod tree;

pub use document::{Document, OPSET, is_document, weights_file};
pub use error::Error;
pub use graph::Annotation;
pub use graphlathe_files::Syntax;
