//! An [`Evaluator`](graphlathe_ir::evaluate::Evaluator) on ONNX Runtime.

mod evaluator;
mod fetch;
mod latency;
mod library;
pub mod resident;
mod telemetry;
mod values;
mod weights;

pub use evaluator::{Announce, OnnxRuntime, Provider, RuntimeOptions};
pub use latency::{Latency, PlacedNode};
pub use library::{Host, set_host};
