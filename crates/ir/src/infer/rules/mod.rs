//! The shape rules of the built-in dialects: one rule for each family of operators.

mod attention;
mod contrib;
mod elementwise;
mod generate;
mod index;
mod layout;
mod linear;
mod ml;
mod reduce;
mod registered;
mod reshape;
mod sequence;
mod signal;
mod spatial;
mod standard;

use super::outcome::Outcome;
use super::site::Site;
use crate::dialect::Family;
pub use registered::{ShapeRules, register};

/// Applies the rule of the node's operator.
pub(super) fn apply(site: &mut Site<'_>) -> Outcome {
    match site.schema.dialect.family {
        Family::Standard => standard::standard(site),
        Family::Legacy => standard::legacy(site),
        Family::Ml => ml::ml(site),
        Family::Microsoft => contrib::microsoft(site),
        Family::Registered => registered::apply(site),
    }
}
