//! Operators that ONNX Runtime has in the standard domain, at opsets where the standard does not.
//!
//! Most are the experimental operators that the standard dropped. [`find`](super::find) does not
//! give this dialect, since plugins use names such as `Scale` and `Crop` for other things: a model
//! is read with these operators as opaque ones.

use std::sync::LazyLock;

use super::{Dialect, STANDARD, Schema};
use crate::infer::{Outcome, Site};

pub(super) static DIALECT: LazyLock<Dialect> =
    LazyLock::new(|| Dialect::new(STANDARD, include_str!("tables/legacy.tsv"), shape_rules));

/// The version that ONNX Runtime loads at `opset`, if the standard has no such operator there.
pub fn schema(name: &str, opset: i64) -> Option<&'static Schema> {
    let schema = DIALECT.versions(name).iter().rfind(|schema| schema.since <= opset)?;
    if schema.deprecated { None } else { Some(schema) }
}

/// Enough to type the nodes that replace these, from which the exact shapes then follow.
fn shape_rules(site: &mut Site<'_>) -> Outcome {
    match site.schema.name {
        "Crop" | "DynamicSlice" | "GivenTensorFill" => Ok(()),
        _ => site.copy_shape(0, 0),
    }
}
