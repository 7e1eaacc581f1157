//! Why a pipeline stopped.

use graphlathe_ir::verify::Diagnostics;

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
    /// A pass refused the model or failed, for a reason of its own.
    #[error("{0}")]
    Pass(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Carries a pass's own error through the manager.
    pub fn of_pass(error: impl std::error::Error + Send + Sync + 'static) -> Error {
        Error::Pass(Box::new(error))
    }

    /// The error that [`Error::of_pass`] was given, if that is an `E`.
    pub fn downcast<E: std::error::Error + 'static>(self) -> Result<E, Error> {
        match self {
            Error::Pass(error) => error.downcast().map(|error| *error).map_err(Error::Pass),
            other => Err(other),
        }
    }
}
