//! Tests of the library through its public interface.
//!
//! They never fetch ONNX Runtime, and without it they skip what has to run a model. To provide it,
//! run `pip install onnxruntime` or set `ORT_DYLIB_PATH`. With `GRAPHLATHE_REQUIRE_RUNTIME=1`, which
//! `scripts/test` sets, its absence is a failure. Review snapshots with `cargo insta`.

mod backends;
mod circle;
mod dimensions;
mod extending;
mod filetests;
mod findings;
mod graph_edits;
mod independent_reader;
mod lowering;
mod pipelines;
mod plans;
mod recipes;
mod residence;
mod shapes;
mod support;
mod text_form;
mod verifier;
