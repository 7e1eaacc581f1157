//! An [`Evaluator`](graphlathe_ir::evaluate::Evaluator) on ONNX Runtime, and the readers of sample inputs.

mod evaluator;
mod fetch;
mod latency;
mod library;
pub mod resident;
mod samples;
mod values;
mod weights;

pub use evaluator::{OnnxRuntime, Provider, RuntimeOptions};
pub use latency::{Latency, PlacedNode};
pub use samples::{SampleError, SampleFiles, read_samples, read_whole_batches};
