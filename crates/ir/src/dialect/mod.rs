//! Dialects: families of operators, each with its schemas and its shape rules.

mod check;
pub mod legacy;
mod schema;
mod table;

use std::sync::{LazyLock, OnceLock, PoisonError, RwLock};

use rustc_hash::FxHashMap;

use crate::Op;
use crate::infer::{self, ShapeRules};
pub use check::Operands;
pub use schema::{Arity, AttrSchema, Formal, Schema, TypeSet};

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
        Dialect::new(STANDARD, include_str!("tables/ai.onnx.tsv"), infer::rules::standard),
        Dialect::new(ML, include_str!("tables/ai.onnx.ml.tsv"), infer::rules::ml),
        Dialect::new(MICROSOFT, include_str!("tables/com.microsoft.tsv"), infer::rules::microsoft),
    ]
});
static REGISTERED: RwLock<Vec<&'static Dialect>> = RwLock::new(Vec::new());

/// The operators of one domain. Get one with [`find`], or add one with [`register`].
pub struct Dialect {
    /// As models import it.
    pub domain: &'static str,
    pub(crate) shape_rules: ShapeRules,
    operators: FxHashMap<&'static str, Rows>,
}

/// The rows of one operator, parsed when it is first met: a model uses few of them.
#[derive(Default)]
struct Rows {
    rows: Vec<&'static str>,
    versions: OnceLock<Result<Vec<Schema>, DialectError>>,
}

/// Why [`register`] refuses a dialect.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DialectError {
    /// The domain is built in, or was registered before.
    #[error("the dialect {0:?} is registered already")]
    Registered(&'static str),
    /// This row of the table cannot be parsed.
    #[error("not a row of an operator table: {0:?}")]
    BadRow(&'static str),
}

impl Dialect {
    fn new(domain: &'static str, table: &'static str, shape_rules: ShapeRules) -> Dialect {
        let mut operators = FxHashMap::<_, Rows>::default();
        for row in table.lines() {
            let name = row.split_once('\t').map_or(row, |(name, _)| name);
            operators.entry(name).or_default().rows.push(row);
        }
        Dialect { domain, shape_rules, operators }
    }

    /// Every version of an operator, oldest first.
    pub fn versions(&'static self, name: &str) -> &'static [Schema] {
        self.operators.get(name).and_then(|op| self.parsed(op).as_deref().ok()).unwrap_or_default()
    }

    /// Each operator once, in no particular order.
    pub fn operator_names(&self) -> impl Iterator<Item = &'static str> {
        self.operators.keys().copied()
    }

    fn parsed(&'static self, op: &'static Rows) -> &'static Result<Vec<Schema>, DialectError> {
        op.versions.get_or_init(|| table::parse(self, &op.rows))
    }

    fn check(&'static self) -> Result<(), DialectError> {
        self.operators
            .values()
            .try_for_each(|op| self.parsed(op).as_ref().map(drop).map_err(Clone::clone))
    }
}

/// Adds a dialect for the rest of the process. `table` has the format of the built-in tables,
/// which `docs/architecture.md` describes.
pub fn register(
    domain: &'static str,
    table: &'static str,
    shape_rules: ShapeRules,
) -> Result<&'static Dialect, DialectError> {
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    if BUILT_IN.iter().chain(registered.iter().copied()).any(|dialect| dialect.domain == domain) {
        return Err(DialectError::Registered(domain));
    }
    let dialect: &'static Dialect = Box::leak(Box::new(Dialect::new(domain, table, shape_rules)));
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
        BUILT_IN.iter().for_each(|dialect| dialect.check().unwrap());
        legacy::DIALECT.check().unwrap();
    }

    #[test]
    fn the_newest_opset_is_that_of_the_table() {
        let standard = find(STANDARD).unwrap();
        let versions = standard.operator_names().flat_map(|name| standard.versions(name));
        assert_eq!(versions.map(|schema| schema.since).max(), Some(NEWEST_OPSET));
    }
}
