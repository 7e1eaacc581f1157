//! A compiler framework for neural-network graphs: load a model, run passes on it, and save it.
//!
//! ```no_run
//! use graphlathe::runtime::{OnnxRuntime, RuntimeOptions, read_samples};
//! use graphlathe::{Compiler, LowPrecision, PrecisionOptions};
//!
//! let (model, source) = graphlathe::load("model.onnx")?;
//! let samples = read_samples("data.npz".as_ref(), &model.graph)?;
//! let runtime = OnnxRuntime::new(RuntimeOptions::default());
//!
//! let mut compiler = Compiler::new(&runtime);
//! compiler.samples = Some(&samples);
//! let (model, report) = compiler.optimize(model, Some(&PrecisionOptions::new(LowPrecision::Fp16)))?;
//! println!("{report}");
//! graphlathe::Destination::new("model.fp16.onnx")?.sparing(&source)?.save(&model)?;
//! # Ok::<(), graphlathe::Error>(())
//! ```

pub mod bundle;
mod compiler;
mod error;
mod files;
mod formats;
pub mod inspect;
mod job;
mod pipelines;
mod plan_file;
mod report;
mod report_file;

pub use compiler::Compiler;
pub use error::Error;
pub use files::{Destination, Saved, Source, load, load_bytes, to_bytes};
pub use graphlathe_ir as ir;
pub use graphlathe_ir::Model;
pub use graphlathe_passes as passes;
pub use graphlathe_passes::check::Comparison;
pub use graphlathe_passes::precision::{LowPrecision, PrecisionOptions};
pub use graphlathe_runtime as runtime;
pub use inspect::{check, validate};
pub use job::{Job, Outcome, Task};
pub use pipelines::Settings;
pub use plan_file::load_plan;
pub use report::{Report, Summary, describe_check, describe_rows};
pub use report_file::ReportFile;
