//! The back end for Circle, which is TFLite's flatbuffer with the identifier `CIR0`: its [`passes`],
//! and [`Layout`], which writes their result.
//!
//! A model that is written must be legal already: all its nodes are of the [`DOMAIN`] dialect
//! and all its shapes are fixed. The flatbuffer holds only the graph. Weights are streamed behind
//! it, so they are never in memory together.

mod builtins;
mod error;
mod file;
mod opcode;
pub mod passes;
mod tables;

pub use error::Error;
pub use file::Layout;
pub use opcode::DOMAIN;
