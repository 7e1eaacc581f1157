//! What a rule writes its translation with, so that it reads like the formula that it computes.
//!
//! Nodes are added, typed and checked by the IR's [`NodeBuilder`](graphlathe_ir::NodeBuilder). This
//! module adds what is particular to PyTorch: [`Val`], a tensor with arithmetic operators; sizes
//! that may be dynamic; and casts for the element types that an ONNX operator lacks.

mod accuracy;
mod arithmetic;
mod builder;
mod emit;
mod shaping;
mod sizes;
mod value;

pub use builder::Builder;
pub use value::Val;
