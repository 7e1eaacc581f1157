//! Why a model was not written.

use graphlathe_ir::{Name, Operator};

/// Why a model was not written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model has something that the format lacks, or is too large for it.
    #[error("ONNX cannot hold this model: {0}")]
    Unsupported(Unsupported),
}

/// What ONNX cannot hold.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Unsupported {
    /// The model is too large even without the weights that can go to a data file.
    #[error("{bytes} bytes must be in one message, and the limit is 2 GiB")]
    TooLarge {
        /// The length of the message.
        bytes: usize,
    },
    /// The model could not name its data file.
    #[error("the name of its data file is not UTF-8")]
    DataFileName,
    /// A function's body has initializers.
    #[error("the function {function} has weights, not Constant nodes")]
    FunctionWeights {
        /// The operator that calls it.
        function: Operator,
    },
    /// A value's type has a scale and a zero point.
    #[error("the type of {value:?} has quantization parameters")]
    QuantizedType {
        /// Its name.
        value: Name,
    },
    /// A node's operator is of another version than the imported opset has.
    #[error("{node} has version {version}, which its opset does not; run `legalize`")]
    OperatorVersion {
        /// A description of the node.
        node: String,
        /// The opset that introduced its version.
        version: i64,
    },
}

impl From<Unsupported> for Error {
    fn from(unsupported: Unsupported) -> Error {
        Error::Unsupported(unsupported)
    }
}
