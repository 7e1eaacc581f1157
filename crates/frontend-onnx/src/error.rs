//! Why a model was not read.

use graphlathe_ir::dialect::NEWEST_OPSET;
use graphlathe_ir::verify::MAX_NESTING;
use graphlathe_onnx_wire::NEWEST_IR_VERSION;

/// Why a model was not read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file cannot be opened or mapped.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The bytes are not an ONNX model. The text says what they seem to be.
    #[error("{0}")]
    Unreadable(String),
    /// The model may have fields that this version would drop.
    #[error(
        "it has IR version {version}, and the newest that this graphlathe knows is \
        {NEWEST_IR_VERSION}"
    )]
    IrVersion {
        /// The model's.
        version: i64,
    },
    /// The model imports a standard opset that is not known.
    #[error("it imports opset {opset}, and this graphlathe knows opsets 1 to {NEWEST_OPSET}")]
    Opset {
        /// The model's.
        opset: i64,
    },
    /// The model imports no opset, though its IR version requires one.
    #[error("it imports no opset; the file may be truncated")]
    NoOpset,
    /// The model is past the limit on nesting.
    #[error("its subgraphs or types nest too deep; the limit is {MAX_NESTING} levels")]
    TooDeep,
    /// A part of the model is damaged.
    #[error("{part}: {problem}")]
    Invalid {
        /// Such as a tensor, by its name.
        part: String,
        /// What is wrong with it.
        problem: String,
    },
}

pub(crate) fn invalid(part: impl Into<String>, problem: impl Into<String>) -> Error {
    Error::Invalid { part: part.into(), problem: problem.into() }
}
