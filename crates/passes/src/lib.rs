//! The pass manager, the rewrite engine, targets and every pass. Nothing here does IO or links a
//! runtime: passes that need to run a model are given an [`Evaluator`](graphlathe_ir::evaluate::Evaluator).

pub mod bounds;
pub mod check;
pub mod circle;
mod context;
mod contrib;
mod error;
pub mod families;
mod fold;
mod fuse;
mod halves;
mod lowering;
pub mod manager;
pub mod mdf;
mod opset;
pub mod precision;
pub mod rewrite;
mod sanitize;
pub mod segments;
mod shapes;
mod simplify;
mod target;

pub use context::{Context, Findings};
pub use error::Error;
pub use sanitize::ir_version::newest_opset_at;
pub use target::{Contrib, Gap, Target, TargetKind};

#[doc(hidden)]
pub use graphlathe_ir as ir;
