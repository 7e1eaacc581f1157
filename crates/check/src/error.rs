//! Why models could not be run or compared.

use graphlathe_ir::evaluate::EvalError;
use graphlathe_ir::verify::Diagnostics;
use graphlathe_rewrite::Remedy;

/// Why models could not be run or compared.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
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
    /// A model could not be brought into a form that runs.
    #[error(transparent)]
    Prepare(#[from] graphlathe_rewrite::Error),
}

impl Error {
    /// What the user could change.
    pub fn remedy(&self) -> Option<Remedy> {
        None
    }

    /// TEMPORARY: each use is to become a variant.
    pub fn refused(text: String) -> Error {
        graphlathe_rewrite::Error::Refused(text).into()
    }

    /// Says which model an evaluator failed on, unless it would have failed on any.
    pub fn evaluating(model: &'static str) -> impl Fn(EvalError) -> Error {
        move |error| match error {
            EvalError::Unavailable(_) => Error::Runtime(error),
            _ => Error::Evaluation { model, error },
        }
    }
}

/// A caller's error, which may be one of this crate's.
pub trait WrapsError: From<Error> {
    /// This crate's error, if it is one.
    fn check_error(&self) -> Option<&Error>;
}

impl WrapsError for Error {
    fn check_error(&self) -> Option<&Error> {
        Some(self)
    }
}

impl From<Diagnostics> for Error {
    fn from(problems: Diagnostics) -> Error {
        Error::Prepare(problems.into())
    }
}

impl From<Error> for graphlathe_rewrite::Error {
    fn from(error: Error) -> graphlathe_rewrite::Error {
        match error {
            Error::Prepare(error) => error,
            other => graphlathe_rewrite::Error::of_pass(other),
        }
    }
}
