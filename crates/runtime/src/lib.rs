//! An [`Evaluator`](graphlathe_ir::evaluate::Evaluator) on ONNX Runtime.

mod evaluator;
mod fetch;
mod latency;
mod library;
pub mod resident;
mod values;
mod weights;

pub use evaluator::{Announce, OnnxRuntime, Provider, RuntimeOptions};
pub use latency::{Latency, PlacedNode};
pub use library::{Host, set_host};

pub fn read_whole_batches(
    path: &std::path::Path,
    graph: &graphlathe_ir::Graph,
) -> Result<graphlathe_files::samples::SampleFiles, graphlathe_files::samples::SampleError> {
    graphlathe_files::samples::read(path, graph, graphlathe_files::samples::Batching::Whole)
}
