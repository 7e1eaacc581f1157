//! Small parts of the tree that is written as YAML or JSON.

use yaml_serde::{Mapping, Value};

/// A mapping with its keys in this order.
pub(crate) fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Value)>) -> Mapping {
    entries.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

/// ONNX's strings are bytes, and MDF's are text.
pub(crate) fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
