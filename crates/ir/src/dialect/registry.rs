//! The built-in and registered dialects, by domain.

use std::sync::{LazyLock, PoisonError, RwLock};

use super::schema::{Dialect, DialectError, Family, Schema};
use crate::Op;

/// The domain of the standard operators, which files may also spell `ai.onnx`.
// It is empty, but points at real memory: comparing with a dangling pointer is slow in glibc's AVX-512 code.
pub const STANDARD: &str = " ".split_at(0).0;
/// The domain of classical machine learning: trees, linear models and encoders.
pub const ML: &str = "ai.onnx.ml";
/// The domain of ONNX Runtime's own operators.
pub const MICROSOFT: &str = "com.microsoft";

/// The newest opset of the standard dialect.
pub const NEWEST_OPSET: i64 = 29;

static BUILT_IN: LazyLock<[Dialect; 3]> = LazyLock::new(|| {
    [
        Dialect::new(STANDARD, include_str!("tables/ai.onnx.tsv"), Family::Standard),
        Dialect::new(ML, include_str!("tables/ai.onnx.ml.tsv"), Family::Ml),
        Dialect::new(MICROSOFT, include_str!("tables/com.microsoft.tsv"), Family::Microsoft),
    ]
});
static REGISTERED: RwLock<Vec<&'static Dialect>> = RwLock::new(Vec::new());

/// Adds the operators of a dialect. [`register`](super::register) adds its shape rules too.
pub(crate) fn add(
    domain: &'static str,
    table: &'static str,
) -> Result<&'static Dialect, DialectError> {
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    if BUILT_IN.iter().chain(registered.iter().copied()).any(|dialect| dialect.domain == domain) {
        return Err(DialectError::Registered(domain));
    }
    let dialect: &'static Dialect =
        Box::leak(Box::new(Dialect::new(domain, table, Family::Registered)));
    dialect.check()?;
    registered.push(dialect);
    Ok(dialect)
}

/// The built-in or registered dialect of `domain`.
pub fn find(domain: &str) -> Option<&'static Dialect> {
    BUILT_IN.iter().find(|dialect| dialect.domain == domain).or_else(|| {
        let registered = REGISTERED.read().unwrap_or_else(PoisonError::into_inner);
        registered.iter().copied().find(|dialect| dialect.domain == domain)
    })
}

/// The version of an operator that is in force at `opset`.
pub fn schema(domain: &str, name: &str, opset: i64) -> Option<&'static Schema> {
    find(domain)?.versions(name).iter().rfind(|schema| schema.since <= opset)
}

/// Every version of a built-in operator, oldest first.
pub fn versions(op: Op) -> &'static [Schema] {
    op.domain().and_then(find).map_or(&[], |dialect| dialect.versions(op.name()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_row_parses() {
        for dialect in BUILT_IN.iter() {
            dialect.check().unwrap();
        }
        super::super::legacy::DIALECT.check().unwrap();
    }

    #[test]
    fn the_newest_opset_is_that_of_the_table() {
        let standard = find(STANDARD).unwrap();
        let versions = standard.operator_names().flat_map(|name| standard.versions(name));
        assert_eq!(versions.map(|schema| schema.since).max(), Some(NEWEST_OPSET));
    }
}
