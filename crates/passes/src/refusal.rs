//! Why an exact pass refuses a model.

use graphlathe_ir::dialect::NEWEST_OPSET;
use graphlathe_ir::verify::Diagnostics;
use graphlathe_ir::{Dim, Name, Type};
use graphlathe_rewrite::Remedy;
use itertools::Itertools;

/// What was asked for cannot be done with this model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// No output is connected to anything.
    #[error("nothing produces any of the model's outputs: {}", quoted(.outputs))]
    NoConnectedOutput {
        /// All of the model's outputs.
        outputs: Vec<Name>,
    },
    /// The model does not fit the highest IR version that is allowed.
    #[error("the model needs IR version {needed} for {cause}, and the most allowed is {max}")]
    IrVersionTooLow {
        /// The lowest version that holds the model.
        needed: i64,
        /// What needs that version.
        cause: IrFeature,
        /// The highest version that is allowed.
        max: i64,
    },
    /// A shape is given for an input that the model does not have.
    #[error("there is no input {name:?}; there are {known:?}")]
    UnknownInput {
        /// The name that was given.
        name: Name,
        /// The model's inputs.
        known: Vec<Name>,
    },
    /// The shape that is given for an input contradicts its declared type.
    #[error("the input {input:?} is {declared}, so it cannot have the shape {shape:?}")]
    ShapeContradictsType {
        /// The input.
        input: Name,
        /// Its type in the model.
        declared: Type,
        /// The shape that was given.
        shape: Vec<Dim>,
    },
    /// The new shape of an input contradicts the weight that is its default.
    #[error("the input {input:?} cannot be {requested}, since its default is {default}")]
    ShapeContradictsDefault {
        /// The input.
        input: Name,
        /// Its type with the new shape.
        requested: Type,
        /// The type of its default.
        default: Type,
    },
    /// A size is given for a dimension that no input has.
    #[error("no input has a dimension {name:?}; they have {known:?}")]
    UnknownDimension {
        /// The name that was given.
        name: Name,
        /// The named dimensions of the inputs.
        known: Vec<Name>,
    },
    /// A dimension is given no size, or a list of sizes.
    #[error("the dimension {name:?} takes one size")]
    NotOneSize {
        /// The dimension.
        name: Name,
    },
    /// A dimension is given two different sizes.
    #[error("the dimension {name:?} cannot be both {first} and {second}")]
    ConflictingSizes {
        /// The dimension.
        name: Name,
        /// The size that it was given first.
        first: Dim,
        /// The other size.
        second: Dim,
    },
    /// Some operators are at versions from before opset 7, which no pass understands.
    #[error("so old a model can only be converted to another format, at its own opset: {nodes}")]
    TooOld {
        /// Each such node, with its version.
        nodes: Diagnostics,
    },
    /// The requested opset is too low for this model, or newer than any that is known.
    #[error("this model converts to opsets {lowest} to {NEWEST_OPSET}, not to {requested}")]
    OpsetOutOfRange {
        /// The lowest opset that the model converts to.
        lowest: i64,
        /// The opset that was asked for.
        requested: i64,
    },
}

/// A part of a model that older IR versions cannot hold.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum IrFeature {
    /// Any import of an opset.
    #[error("its imports")]
    Imports,
    /// The import of this opset.
    #[error("opset {0}")]
    Opset(i64),
    /// The import of another domain than the standard one, at this version.
    #[error("version {1} of the domain {0:?}")]
    Import(String, i64),
    /// The local function of this name.
    #[error("the function {0}")]
    Function(String),
    /// Fields that the IR only carries along.
    #[error("its training or device information")]
    CarriedFields,
    /// A value of this type.
    #[error("the type {0}")]
    Type(Type),
    /// A sparse weight.
    #[error("a sparse weight")]
    SparseWeight,
    /// Weights that are not inputs, or inputs with a default.
    #[error("its weights")]
    Weights,
}

impl Refusal {
    /// What the user could change.
    pub fn remedy(&self) -> Option<Remedy> {
        match self {
            Refusal::IrVersionTooLow { cause: IrFeature::Opset(_), .. } => Some(Remedy::LowerOpset),
            Refusal::TooOld { .. } => Some(Remedy::ConvertOnly),
            Refusal::OpsetOutOfRange { lowest, requested } => {
                Some(Remedy::Opset((*requested).clamp(*lowest, NEWEST_OPSET)))
            }
            _ => None,
        }
    }
}

impl From<Refusal> for graphlathe_rewrite::Error {
    fn from(error: Refusal) -> graphlathe_rewrite::Error {
        graphlathe_rewrite::Error::of_pass(error)
    }
}

/// The names in quotes, with commas between them.
pub(crate) fn quoted(names: &[Name]) -> String {
    names.iter().map(|name| format!("{name:?}")).join(", ")
}
