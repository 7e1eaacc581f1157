//! What can go wrong.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {}: {cause}", .path.display())]
    Read { path: PathBuf, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error("cannot write {}: {cause}", .path.display())]
    Write { path: PathBuf, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error(transparent)]
    Decode(#[from] graphlathe_frontend_onnx::Error),
    #[error(transparent)]
    Encode(#[from] graphlathe_backend_onnx::Error),
    #[error("cannot use the sample inputs in {0}")]
    Samples(#[from] graphlathe_runtime::SampleError),
    /// A pass refused the model, or the result failed its check.
    #[error(transparent)]
    Compile(#[from] graphlathe_passes::Error),
}

impl From<graphlathe_inspect::Error> for Error {
    fn from(error: graphlathe_inspect::Error) -> Error {
        Error::Compile(match error {
            graphlathe_inspect::Error::Model(error) => error,
            other => graphlathe_passes::Error::Refused(other.to_string()),
        })
    }
}
