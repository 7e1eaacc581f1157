//! Why a model cannot be converted.

use graphlathe_ir::Name;
use graphlathe_rewrite::Remedy;

use crate::precision::{ByteSize, LowPrecision};

/// Why a model cannot be converted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The opset is too old for the low type, and may not be raised.
    #[error("opset {opset} has no {precision}")]
    OpsetTooLow {
        /// The opset of the result.
        opset: i64,
        /// The type that was asked for.
        precision: LowPrecision,
    },
    /// Likewise for the nodes of a quantized layer.
    #[error(
        "{precision} needs opset {needed} on this target, and the result may have {most} at most"
    )]
    NeedsOpset {
        /// The type that was asked for.
        precision: LowPrecision,
        /// The first that has those nodes.
        needed: i64,
        /// How far the opset may rise.
        most: i64,
    },
    /// The target does not have the low type.
    #[error("the target has no {precision}")]
    NotOnTarget {
        /// The type that was asked for.
        precision: LowPrecision,
    },
    /// Nothing says how large the model's values get.
    #[error("{0} needs sample inputs or a plan")]
    NeedsSamples(&'static str),
    /// A plan's weights were fitted to samples, which it does not hold.
    #[error("the plan's weights were fitted to samples, and applying it needs those again")]
    PlanNeedsSamples,
    /// An option is given with a precision that it does not apply to.
    #[error("{option} does not apply to {precision}")]
    NotForPrecision {
        /// What was given.
        option: &'static str,
        /// The type that was asked for.
        precision: LowPrecision,
    },
    /// Even the smallest forms make too large a file.
    #[error("the smallest result in {precision} has {smallest}, which is more than {limit}")]
    TooLarge {
        /// The type that was asked for.
        precision: LowPrecision,
        /// The size of that result.
        smallest: ByteSize,
        /// What was asked for.
        limit: ByteSize,
    },
    /// A selector of nodes to keep or to convert matches none.
    #[error("{selector:?} is no operator type, and no node's name starts with it")]
    NoSuchNode {
        /// As it was given.
        selector: String,
    },
    /// Precisions were given for a custom operator that the model does not use.
    #[error("the model has no custom operator {name:?}")]
    NoSuchOperator {
        /// As it was given.
        name: String,
    },
    /// A selector of inputs and outputs to convert matches none.
    #[error("no f32 input or output has a name that starts with {selector:?}")]
    NoSuchPort {
        /// As it was given.
        selector: String,
    },
    /// An entry of a plan cannot be applied.
    #[error("the plan's node {node:?} {problem}")]
    PlanEntry {
        /// The node that the entry names.
        node: Name,
        /// What is wrong with it.
        problem: PlanProblem,
    },
}

/// What is wrong with an entry of a plan.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PlanProblem {
    /// Its precision is neither fp32 nor the plan's low type.
    #[error("has the precision {given:?}, not fp32, {low} or {low}-weights")]
    UnknownPrecision {
        /// What the entry says.
        given: String,
        /// The plan's low type.
        low: LowPrecision,
    },
    /// A quantized layer cannot take that form on the target.
    #[error("has the form {given:?}, and can only have {}", known.join(", "))]
    NoSuchForm {
        /// What the entry says.
        given: String,
        /// The forms that it can take.
        known: Vec<String>,
    },
    /// The model has no node of that name.
    #[error("is not in the model")]
    NotInModel,
    /// An earlier entry names the same node.
    #[error("is listed twice")]
    ListedTwice,
    /// The node cannot compute in this type.
    #[error("has no {0} form")]
    NoLowForm(LowPrecision),
}

impl Error {
    /// What the user could change.
    pub fn remedy(&self) -> Option<Remedy> {
        match self {
            Error::OpsetTooLow { .. } => Some(Remedy::HigherOpset),
            &Error::NeedsOpset { needed, .. } => Some(Remedy::Opset(needed)),
            Error::PlanNeedsSamples => Some(Remedy::Samples),
            _ => None,
        }
    }
}

impl From<Error> for graphlathe_rewrite::Error {
    fn from(error: Error) -> graphlathe_rewrite::Error {
        graphlathe_rewrite::Error::of_pass(error)
    }
}
