//! Why models could not be run or compared.

use graphlathe_ir::evaluate::EvalError;
use graphlathe_ir::verify::Diagnostics;
use graphlathe_ir::{Name, Type};
use graphlathe_rewrite::Remedy;

/// What errors call the reference.
pub(crate) const ORIGINAL: &str = "the original model";
/// What errors call the model that is compared with the original.
pub const RESULT: &str = "the result";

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
    /// A model failed on generated inputs, which may be at fault.
    #[error("{cause}\nThe inputs were generated, and real ones may run")]
    OnGeneratedInputs {
        /// The failure, usually an [`Error::Evaluation`].
        cause: Box<Error>,
    },
    /// An input is too large to be generated, or is no numeric tensor of known rank.
    #[error("no data can be made up for the input {input:?}, which is {ty}, so samples are needed")]
    CannotGenerate {
        /// Its name.
        input: Name,
        /// Its declared type.
        ty: Type,
    },
    /// The reference is a set of recorded values, and no samples were given.
    #[error("recorded values need the inputs that they came from")]
    RecordingNeedsInputs,
    /// A batch was asked for that the samples do not have.
    #[error("there is no batch {batch}; the last is {last}")]
    NoSuchBatch {
        /// The one that was asked for, counted from 0.
        batch: usize,
        /// The last that there is.
        last: usize,
    },
    /// A tolerance names an output that the original does not have.
    #[error("a tolerance is given for {name:?}, but the outputs are {outputs:?}")]
    UnknownOutput {
        /// The name in the tolerance.
        name: Name,
        /// The original's outputs.
        outputs: Vec<Name>,
    },
    /// Every output is to be ignored.
    #[error("every output is ignored, so nothing would be checked")]
    AllIgnored,
    /// Limits are stated for an input or a dimension that the model does not have.
    #[error("limits are given for the {kind} {name:?}, but there are only {known:?}")]
    UnknownInterval {
        /// `input` or `dimension`.
        kind: &'static str,
        /// As it was given.
        name: Name,
        /// Those of the model.
        known: Vec<Name>,
    },
    /// The caller's metric failed.
    #[error("the metric failed on the output {output:?}: {problem}")]
    Metric {
        /// Its name.
        output: Name,
        /// What the metric said.
        problem: String,
    },
    /// An output of the original has no number to compare with.
    #[error(
        "the original model's output {output:?} is all NaN on the sample inputs, \
         so nothing can be checked"
    )]
    ReferenceIsNan {
        /// Its name.
        output: Name,
    },
    /// The evaluator drops the casts that emulate a half type.
    #[error("{evaluator} does not round as fp16 and bf16 do, so it cannot check such a model")]
    NoRounding {
        /// As it describes itself.
        evaluator: String,
    },
}

impl Error {
    /// What the user could change.
    pub fn remedy(&self) -> Option<Remedy> {
        match self {
            Error::OnGeneratedInputs { .. }
            | Error::CannotGenerate { .. }
            | Error::ReferenceIsNan { .. }
            | Error::RecordingNeedsInputs => Some(Remedy::Samples),
            &Error::Runtime(EvalError::NotInstalled { is_offline, .. }) => {
                Some(Remedy::NameRuntime { is_offline })
            }
            _ => None,
        }
    }

    /// Whether the model that errors call `role` has loaded, and fails on its inputs.
    pub(crate) fn is_failed_run_of(&self, role: &str) -> bool {
        matches!(self, Error::Evaluation { model, error: EvalError::Run(_) } if *model == role)
    }

    /// Whether the original has loaded, and fails on its inputs.
    pub fn is_failed_run_of_original(&self) -> bool {
        self.is_failed_run_of(ORIGINAL)
    }

    /// Says which model an evaluator failed on, unless it would have failed on any.
    pub fn evaluating(model: &'static str) -> impl Fn(EvalError) -> Error {
        move |error| {
            if error.is_of_model() {
                Error::Evaluation { model, error }
            } else {
                Error::Runtime(error)
            }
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
