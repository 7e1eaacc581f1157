//! A compiler framework for neural-network graphs: load a model, run passes on it, and save it.
//!
//! ```no_run
//! # #[cfg(feature = "runtime")] {
//! use graphlathe::runtime::OnnxRuntime;
//! use graphlathe::samples::{self, Batching};
//! use graphlathe::{Compiler, LowPrecision, PrecisionOptions};
//!
//! let (model, _) = graphlathe::load("model.onnx")?;
//! let samples = samples::read("data.npz", &model.graph, Batching::Short)?;
//! let runtime = OnnxRuntime::default();
//!
//! let mut compiler = Compiler::new(&runtime);
//! compiler.samples = Some(&samples);
//! let (model, report) = compiler.optimize(model, Some(&PrecisionOptions::new(LowPrecision::Fp16)))?;
//! println!("{report}");
//! graphlathe::save(&model, "model.fp16.onnx")?;
//! # }
//! # Ok::<(), graphlathe::Error>(())
//! ```
//!
//! | To | See |
//! | --- | --- |
//! | read and write models | [`load`], [`load_bytes`], [`save`], [`to_bytes`], [`Destination`] |
//! | run pipelines | [`Compiler`], [`Settings`], [`Job`] |
//! | compile for a runtime or a format | [`TargetKind`], [`rewrite::Target`], [`Backend`] |
//! | build and edit graphs | [`ir::Builder`], [`ir::Graph`] |
//! | write a pass or a rewrite rule | [`prelude`], and the crate's examples |
//! | have a say in precisions | [`precision::PrecisionRule`] |
//! | run models on something else | [`ir::evaluate::Evaluator`] |
//! | follow or cancel a run | [`rewrite::manager::Hook`] |
//! | end on a signal, and leave no file behind | [`cleanup`] |
//! | look into models | [`inspect`] |
//!
//! Nothing here prints. The feature `runtime`, which is on by default, adds the module `runtime`,
//! an evaluator on ONNX Runtime. Without it no part of ONNX Runtime is built or loaded.

mod autocast;
mod backend;
pub mod bundle;
pub mod cleanup;
mod compiler;
mod destination;
mod error;
mod files;
mod format;
mod formats;
mod held_out;
pub mod inspect;
mod job;
mod neighbours;
mod page;
mod pipelines;
mod plan_file;
mod registry;
mod report;
mod report_file;
mod run;
mod settings;
mod source;
mod summary;
mod targets;

pub use autocast::AutoCast;
pub use backend::Backend;
pub use compiler::{Compiler, Lowered};
pub use destination::{Destination, Saved};
pub use error::{BundleError, Error, PlanError};
pub use files::{load, load_bytes, save, to_bytes};
pub use format::Format;
pub use graphlathe_backend_circle::passes as circle;
pub use graphlathe_backend_onnx::Encoded;
pub use graphlathe_check as check;
pub use graphlathe_check::Comparison;
pub use graphlathe_files::samples;
pub use graphlathe_ir as ir;
pub use graphlathe_ir::Model;
pub use graphlathe_lowering as lowering;
pub use graphlathe_precision as precision;
pub use graphlathe_precision::{LowPrecision, PrecisionOptions};
pub use graphlathe_rewrite as rewrite;
#[cfg(feature = "runtime")]
pub use graphlathe_runtime as runtime;
pub use inspect::{check, check_for, validate};
pub use job::{Job, Outcome, Task};
pub use plan_file::load_plan;
pub use registry::registry;
pub use report::{Lowering, Report, Summary};
pub use report_file::ReportFile;
pub use settings::{DEBUGGING, Settings};
pub use source::Source;
pub use targets::TargetKind;

/// The exact passes.
pub mod passes {
    pub use graphlathe_passes::*;

    pub use crate::registry::exact_registry as registry;
}

/// What it takes to build a graph, and to write a pass or a rule.
pub mod prelude {
    pub use graphlathe_ir::{
        Builder, DType, Dim, Graph, Model, NodeId, Op, Operator, Place, Tensor, Type, ValueId,
        attrs, op,
    };
    pub use graphlathe_rewrite::manager::PassInfo;
    pub use graphlathe_rewrite::{
        Context, Error as PassError, Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches,
    };

    pub use crate::{Compiler, Error};
}
