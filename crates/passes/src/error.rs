//! Why a pipeline stopped.

use graphlathe_ir::evaluate::EvalError;
use graphlathe_ir::verify::Diagnostics;

use crate::check::Comparison;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text of a pipeline, or an option in it, is wrong.
    #[error("{0}")]
    Pipeline(String),
    #[error("the model is invalid: {0}")]
    Invalid(#[from] Diagnostics),
    #[error("opset {opset} cannot express the model: {nodes}")]
    Inexpressible { opset: i64, nodes: Diagnostics },
    /// What was asked for cannot be done with this model.
    #[error("{0}")]
    Refused(String),
    /// A hook ended the run.
    #[error("the run was cancelled")]
    Cancelled,
    /// A fault of a pass, not of the model.
    #[error("pass {pass} left the model invalid, which is a fault in the pass: {problems}")]
    Broken { pass: String, problems: Diagnostics },
    #[error("{model}: {error}")]
    Evaluation { model: &'static str, error: EvalError },
    #[error(transparent)]
    Runtime(EvalError),
    #[error("{}{}", .check.describe_misses(), .advice.iter().map(|line| format!("\nNote: {line}.")).collect::<String>())]
    Miss { check: Box<Comparison>, advice: Vec<String> },
}

impl Error {
    /// Says which model an evaluator failed on, unless it would have failed on any.
    pub(crate) fn evaluating(model: &'static str) -> impl Fn(EvalError) -> Error {
        move |error| match error {
            EvalError::Unavailable(_) => Error::Runtime(error),
            _ => Error::Evaluation { model, error },
        }
    }
}
