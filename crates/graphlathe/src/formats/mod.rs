//! How each format is written. Some need the model legalized first.

pub(crate) mod circle;
pub(crate) mod mdf;
pub(crate) mod onnx;
mod staging;

pub(crate) use staging::{Staged, Staging, check_spared};
