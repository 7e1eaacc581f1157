//! Why a pipeline stopped.

use graphlathe_ir::evaluate::EvalError;
use graphlathe_ir::verify::Diagnostics;

use crate::check::Comparison;

/// Why a pipeline stopped. The model may have been changed in part.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text of a pipeline, or an option in it, is wrong.
    #[error("{0}")]
    Pipeline(String),
    /// The model was not well formed to begin with.
    #[error("the model is invalid: {0}")]
    Invalid(#[from] Diagnostics),
    /// Some nodes have no spelling at the target's opset.
    #[error("opset {opset} cannot express the model: {nodes}")]
    Inexpressible {
        /// The target's opset.
        opset: i64,
        /// Each node, with what stands in its way.
        nodes: Diagnostics,
    },
    /// What was asked for cannot be done with this model.
    #[error("{0}")]
    Refused(String),
    /// A hook ended the run.
    #[error("the run was cancelled")]
    Cancelled,
    /// A fault of a pass, not of the model.
    #[error("pass {pass} left the model invalid, which is a fault in the pass: {problems}")]
    Broken {
        /// The pass, as closely as it is known; `verify_each` finds the very one.
        pass: String,
        /// What the verifier found.
        problems: Diagnostics,
    },
    /// A model could not be loaded or run.
    #[error("{model}: {error}")]
    Evaluation {
        /// Which model it was, such as `the result`.
        model: &'static str,
        /// What the evaluator said.
        error: EvalError,
    },
    /// The runtime or the samples are unusable, whatever the model.
    #[error(transparent)]
    Runtime(EvalError),
    /// The result is further from the original than the tolerance allows.
    #[error("{}{}", .check.describe_misses(), .advice.iter().map(|line| format!("\nNote: {line}.")).collect::<String>())]
    Miss {
        /// The errors of all outputs.
        check: Box<Comparison>,
        /// What is known of the cause, as sentences.
        advice: Vec<String>,
    },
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
