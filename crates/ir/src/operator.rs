//! The identity of an operator.

use std::fmt;
use std::sync::Arc;

use crate::dialect::{self, Schema};
use crate::{Name, Op};

/// One version of an operator that a dialect defines, or an opaque name: a custom operator or a
/// call of one of the model's functions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operator {
    /// An operator of a built-in or registered dialect.
    Known(&'static Schema),
    /// A domain, a name and an overload.
    Opaque(Arc<[Name; 3]>),
}

impl Operator {
    /// The operator that `name` means in a model that imports `domain` at `opset`.
    pub fn resolve(domain: &str, name: &str, opset: i64) -> Operator {
        match dialect::schema(domain, name, opset) {
            Some(schema) => Operator::Known(schema),
            None => Operator::opaque(domain, name, ""),
        }
    }

    /// The version of a built-in operator that is in force at `opset` of its domain.
    pub fn at(op: Op, opset: i64) -> Operator {
        Operator::resolve(op.domain().unwrap_or_default(), op.name(), opset)
    }

    /// An operator without a schema, even if a dialect has that name. `overload` is usually empty.
    pub fn opaque(domain: &str, name: &str, overload: &str) -> Operator {
        Operator::Opaque(Arc::new([domain, name, overload].map(Name::new)))
    }

    /// `None` for an opaque operator.
    pub fn schema(&self) -> Option<&'static Schema> {
        match self {
            Operator::Known(schema) => Some(schema),
            Operator::Opaque(_) => None,
        }
    }

    /// Empty for the standard domain.
    pub fn domain(&self) -> &str {
        match self {
            Operator::Known(schema) => schema.dialect.domain,
            Operator::Opaque(id) => &id[0],
        }
    }

    /// Without the domain, so it may also be that of a custom operator. Rules use
    /// [`Node::kind`](crate::Node::kind).
    pub fn name(&self) -> &str {
        match self {
            Operator::Known(schema) => schema.name,
            Operator::Opaque(id) => &id[1],
        }
    }

    /// What tells functions of one name apart; usually empty.
    pub fn overload(&self) -> &str {
        match self {
            Operator::Known(_) => "",
            Operator::Opaque(id) => &id[2],
        }
    }

    /// Which built-in operator this is a version of. Rules use [`Node::kind`](crate::Node::kind).
    pub fn id(&self) -> Op {
        self.schema().map_or(Op::Other, |schema| schema.op)
    }

    /// Whether this is some version of `op`.
    pub fn is(&self, op: Op) -> bool {
        self.id() == op
    }
}

/// The newest version, which is the canonical form.
impl From<Op> for Operator {
    fn from(op: Op) -> Operator {
        Operator::at(op, i64::MAX)
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.domain().is_empty() {
            write!(f, "{}.", self.domain().escape_debug())?;
        }
        write!(f, "{}", self.name().escape_debug())
    }
}
