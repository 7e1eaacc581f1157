//! What can go wrong.

use std::io;
use std::path::PathBuf;

use graphlathe_ir::verify::Diagnostics;

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. Its text names the file, the node or the option at fault.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing, damaged, or of a version or a kind that cannot be read.
    #[error("cannot read {}: {cause}", .path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// The error of its format's reader, or of the system.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// A file cannot be written, or its format cannot hold the model.
    #[error("cannot write {}: {cause}", .path.display())]
    Write {
        /// The file.
        path: PathBuf,
        /// The error of its format's writer, or of the system.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
    /// Bytes are not an ONNX model.
    #[error(transparent)]
    Decode(#[from] graphlathe_frontend_onnx::Error),
    /// A model cannot be encoded as ONNX in memory.
    #[error(transparent)]
    Encode(#[from] graphlathe_backend_onnx::Error),
    /// Text is not a model in the text form.
    #[error(transparent)]
    Parse(#[from] graphlathe_ir::text::ParseError),
    /// Data does not fit a tensor's shape.
    #[error(transparent)]
    Tensor(#[from] graphlathe_ir::TensorError),
    /// Sample inputs cannot be read, or do not fit the model.
    #[error(transparent)]
    Samples(#[from] graphlathe_files::samples::SampleError),
    /// The model is invalid, a pass refused it, or the result failed its check.
    #[error(transparent)]
    Compile(#[from] graphlathe_passes::Error),
}

impl Error {
    /// The kind of the system's error, if one is the cause.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        let cause = match self {
            Error::Read { cause, .. } | Error::Write { cause, .. } => cause,
            Error::Samples(error) => &error.problem,
            _ => return None,
        };
        match cause.downcast_ref() {
            Some(graphlathe_frontend_onnx::Error::Io(error)) => Some(error.kind()),
            _ => cause.downcast_ref().map(io::Error::kind),
        }
    }
}

impl From<Diagnostics> for Error {
    fn from(problems: Diagnostics) -> Error {
        Error::Compile(problems.into())
    }
}

impl From<graphlathe_inspect::Error> for Error {
    fn from(error: graphlathe_inspect::Error) -> Error {
        Error::Compile(match error {
            graphlathe_inspect::Error::Model(error) => error,
            other => graphlathe_passes::Error::Refused(other.to_string()),
        })
    }
}
