//! The writers, one for each format.

pub(crate) mod circle;
pub(crate) mod mdf;
pub(crate) mod onnx;
mod staging;

pub(crate) use staging::{Staged, Staging, check_spared};
