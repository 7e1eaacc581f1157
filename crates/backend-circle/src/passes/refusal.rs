//! Why a model cannot be lowered to Circle.

use graphlathe_ir::verify::Diagnostics;
use graphlathe_ir::{Name, Type};
use graphlathe_rewrite::Remedy;
use itertools::Itertools;

use super::kernels::DTYPES;

/// Why a model cannot be lowered to Circle.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// Some inputs are not tensors of a type that Circle has.
    #[error("Circle's inputs are tensors of {}, but {}", DTYPES.iter().join(", "), listed(inputs))]
    InputTypes {
        /// The name and the declared type of each.
        inputs: Vec<(Name, Type)>,
    },
    /// Some inputs have no fixed shape.
    #[error("Circle needs fixed shapes, but {}", listed(inputs))]
    OpenShapes {
        /// The name and the declared type of each.
        inputs: Vec<(Name, Type)>,
        /// The first dimension of an input that has a name.
        dim: Option<Name>,
    },
    /// Some nodes have no form among Circle's operators.
    #[error("Circle cannot express the model: {nodes}")]
    Inexpressible {
        /// Each node, with what stands in its way.
        nodes: Diagnostics,
    },
    /// A node quantizes or dequantizes in a way that Circle's tensor types cannot describe.
    #[error("Circle has no form for {node}")]
    Quantization {
        /// The node, as messages describe it.
        node: String,
    },
    /// An output has a shape that Circle cannot hold.
    #[error("the output {name:?}, {ty}, is empty, huge or not fixed")]
    OutputShape {
        /// Its name.
        name: Name,
        /// Its type.
        ty: Type,
    },
}

fn listed(inputs: &[(Name, Type)]) -> String {
    inputs.iter().map(|(name, ty)| format!("{name:?} is {ty}")).join(", ")
}

impl Refusal {
    /// What the user could change.
    pub fn remedy(&self) -> Option<Remedy> {
        match self {
            Refusal::OpenShapes { dim, .. } => Some(Remedy::FixShapes { dim: dim.clone() }),
            _ => None,
        }
    }
}

impl From<Refusal> for graphlathe_rewrite::Error {
    fn from(error: Refusal) -> graphlathe_rewrite::Error {
        graphlathe_rewrite::Error::of_pass(error)
    }
}
