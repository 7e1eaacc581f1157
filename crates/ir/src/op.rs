//! The identity of an operator.

use std::fmt;
use std::sync::Arc;

use crate::Name;
use crate::dialect::{self, Schema};

/// One version of an operator that a dialect defines, or an opaque name: a custom operator or a
/// call of one of the model's functions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// An operator of a built-in or registered dialect.
    Known(&'static Schema),
    /// A domain, a name and an overload.
    Opaque(Arc<[Name; 3]>),
}

impl Op {
    /// The operator that `name` means in a model that imports `domain` at `opset`.
    pub fn resolve(domain: &str, name: &str, opset: i64) -> Op {
        dialect::schema(domain, name, opset).map_or_else(|| Op::opaque(domain, name, ""), Op::Known)
    }

    /// The newest version of a standard operator, which is its canonical form.
    pub fn standard(name: &str) -> Op {
        Op::resolve(dialect::STANDARD, name, i64::MAX)
    }

    /// An operator without a schema, even if a dialect has that name. `overload` is usually empty.
    pub fn opaque(domain: &str, name: &str, overload: &str) -> Op {
        Op::Opaque(Arc::new([domain, name, overload].map(Name::new)))
    }

    /// `None` for an opaque operator.
    pub fn schema(&self) -> Option<&'static Schema> {
        match self {
            Op::Known(schema) => Some(schema),
            Op::Opaque(_) => None,
        }
    }

    /// Empty for the standard domain.
    pub fn domain(&self) -> &str {
        match self {
            Op::Known(schema) => schema.dialect.domain,
            Op::Opaque(id) => &id[0],
        }
    }

    /// Without the domain, so it may also be that of a custom operator. Rules use
    /// [`Node::kind`](crate::Node::kind).
    pub fn name(&self) -> &str {
        match self {
            Op::Known(schema) => schema.name,
            Op::Opaque(id) => &id[1],
        }
    }

    /// What tells functions of one name apart; usually empty.
    pub fn overload(&self) -> &str {
        match self {
            Op::Known(_) => "",
            Op::Opaque(id) => &id[2],
        }
    }

    /// The name of a standard operator at any version, and `""` for every other.
    pub fn standard_name(&self) -> &'static str {
        self.schema().filter(|s| s.dialect.domain.is_empty()).map_or("", |s| s.name)
    }

    /// The name of a standard operator in canonical form, and `""` for every other.
    pub(crate) fn canonical_name(&self) -> &'static str {
        if self.schema().is_some_and(Schema::is_newest) { self.standard_name() } else { "" }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.domain().is_empty() {
            write!(f, "{}.", self.domain().escape_debug())?;
        }
        write!(f, "{}", self.name().escape_debug())
    }
}
