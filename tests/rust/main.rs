//! Tests of the library through its public interface.
//!
//! Most need ONNX Runtime and never fetch it. `scripts/test` provides it; for a plain `cargo test`,
//! run `pip install onnxruntime` or set `ORT_DYLIB_PATH`. Review snapshots with `cargo insta`.

mod circle;
mod dimensions;
mod extending;
mod findings;
mod fusion;
mod graph_edits;
mod opsets;
mod pipelines;
mod plans;
mod recipes;
mod residence;
mod shapes;
mod simplify;
mod support;
mod text_form;
mod transposes;
mod verifier;
