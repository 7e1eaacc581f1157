//! A dialect holds a schema for each version of each of its operators, and each schema points back
//! to its dialect.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::formal::{AttrSchema, Formal};
use super::table::Row;
use crate::Op;

/// The operators of one domain. Get one with [`find`](super::find), or add one with [`register`](super::register).
pub struct Dialect {
    /// As models import it.
    pub domain: &'static str,
    pub(crate) family: Family,
    operators: FxHashMap<&'static str, Rows>,
}

/// Which table a dialect was read from. Inference picks the shape rules by this.
#[derive(Clone, Copy)]
pub(crate) enum Family {
    Standard,
    Legacy,
    Ml,
    Microsoft,
    Registered,
}

/// The rows of one operator, parsed when it is first met: a model uses few of them.
#[derive(Default)]
struct Rows {
    rows: Vec<&'static str>,
    versions: OnceLock<Result<Vec<Schema>, DialectError>>,
}

/// Why [`register`](super::register) refuses a dialect.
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
    pub(super) fn new(domain: &'static str, table: &'static str, family: Family) -> Dialect {
        let mut operators = FxHashMap::<_, Rows>::default();
        for row in table.lines() {
            let name = row.split_once('\t').map_or(row, |(name, _)| name);
            operators.entry(name).or_default().rows.push(row);
        }
        Dialect { domain, family, operators }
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
        op.versions.get_or_init(|| self.parse(&op.rows))
    }

    fn parse(&'static self, rows: &[&'static str]) -> Result<Vec<Schema>, DialectError> {
        let mut versions: Vec<Schema> = Vec::new();
        for &text in rows {
            let row = Row::parse(text).ok_or(DialectError::BadRow(text))?;
            if let Some(previous) = versions.last_mut() {
                previous.until = row.since - 1;
            }
            versions.push(Schema {
                dialect: self,
                name: row.name,
                op: Op::named(self.domain, row.name),
                since: row.since,
                until: i64::MAX,
                deprecated: row.deprecated,
                min_inputs: row.min_inputs,
                min_outputs: row.min_outputs,
                inputs: row.inputs,
                outputs: row.outputs,
                attributes: row.attributes,
            });
        }
        Ok(versions)
    }

    /// Parses every row.
    pub(super) fn check(&'static self) -> Result<(), DialectError> {
        for op in self.operators.values() {
            self.parsed(op).as_ref().map_err(DialectError::clone)?;
        }
        Ok(())
    }
}

/// One version of an operator. Each exists once, so `==` compares addresses.
pub struct Schema {
    /// The dialect that defines it.
    pub dialect: &'static Dialect,
    /// Without the domain.
    pub name: &'static str,
    /// Which built-in operator it is a version of.
    pub op: Op,
    /// The opsets `since..=until` mean this version.
    pub since: i64,
    /// The last such opset; `i64::MAX` for the newest version.
    pub until: i64,
    /// A deprecated version may be read, but not written.
    pub deprecated: bool,
    /// The fewest inputs that a node may list.
    pub min_inputs: usize,
    /// The fewest outputs that a node may list.
    pub min_outputs: usize,
    /// In order. The last may stand for several operands.
    pub inputs: Vec<Formal>,
    /// In order. The last may stand for several results.
    pub outputs: Vec<Formal>,
    /// All that a node may have.
    pub attributes: Vec<AttrSchema>,
}

impl Schema {
    /// Whether no later opset has another version, which makes this the canonical form.
    pub fn is_newest(&self) -> bool {
        self.until == i64::MAX
    }

    /// Every version of this operator, oldest first.
    pub fn versions(&self) -> &'static [Schema] {
        self.dialect.versions(self.name)
    }

    /// The formal of a node's input at `index`; a variadic one covers all from its position on.
    pub fn input(&self, index: usize) -> Option<&Formal> {
        formal(&self.inputs, index)
    }

    /// Like [`Schema::input`], for outputs.
    pub fn output(&self, index: usize) -> Option<&Formal> {
        formal(&self.outputs, index)
    }

    /// `None` if this version has no such attribute.
    pub fn attribute(&self, name: &str) -> Option<&AttrSchema> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }
}

fn formal(formals: &[Formal], index: usize) -> Option<&Formal> {
    formals.get(index).or_else(|| formals.last().filter(|last| last.repeats()))
}

impl PartialEq for Schema {
    fn eq(&self, other: &Schema) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Schema {}

impl Hash for Schema {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name, self.since).hash(state);
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.since)
    }
}
