//! Operators that ONNX Runtime has in the standard domain, at opsets where the standard does not.
//!
//! Most are the experimental operators that the standard dropped. [`find`](super::find) does not
//! give this dialect, since plugins use names such as `Scale` and `Crop` for other things: a model
//! is read with these operators as opaque ones.

use std::sync::LazyLock;

use super::registry::STANDARD;
use super::schema::{Dialect, Family, Schema};

pub(super) static DIALECT: LazyLock<Dialect> =
    LazyLock::new(|| Dialect::new(STANDARD, include_str!("tables/legacy.tsv"), Family::Legacy));

/// The version that ONNX Runtime loads at `opset`, if the standard has no such operator there.
pub fn schema(name: &str, opset: i64) -> Option<&'static Schema> {
    let schema = DIALECT.versions(name).iter().rfind(|schema| schema.since <= opset)?;
    if schema.deprecated { None } else { Some(schema) }
}
