//! The types that spell a symbolic integer, and how they are displayed. They hold one another: a
//! [`Dim`] may be a [`Polynomial`], whose atoms may be calls on further dims.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::Name;
use crate::quoting::Word;

/// The longest that a dynamic axis may be.
pub(crate) const LARGEST_SIZE: i64 = i32::MAX as i64;

/// `==` compares spellings; [`Dim::same_as`] says whether two are provably one number.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Dim {
    /// The same number on every run.
    Fixed(i64),
    /// An expression in named sizes, made by [`Dim::symbol`] and arithmetic.
    Expr(Arc<Polynomial>),
    /// Nothing is known; two of these need not be equal.
    Unknown,
}

/// The functions of two sizes that a polynomial cannot spell.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Func {
    Div,
    Min,
    Max,
    Broadcast,
    NonZero,
    /// The first operand, rounded to as many significant bits as the second says.
    Float,
}

impl Func {
    pub const ALL: [Func; 6] =
        [Func::Div, Func::Min, Func::Max, Func::Broadcast, Func::NonZero, Func::Float];

    pub fn name(self) -> &'static str {
        match self {
            Func::Div => "div",
            Func::Min => "min",
            Func::Max => "max",
            Func::Broadcast => "broadcast",
            Func::NonZero => "nonzero",
            Func::Float => "float",
        }
    }
}

/// A variable of a polynomial.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Atom {
    Symbol(Symbol),
    Call(Func, Dim, Dim),
}

/// Two symbols with one name are the same, whatever each knows of its lower bound.
#[derive(Clone, Eq)]
pub(super) struct Symbol {
    pub name: Name,
    pub least: i64,
}

impl PartialEq for Symbol {
    fn eq(&self, other: &Symbol) -> bool {
        self.name == other.name
    }
}

impl Ord for Symbol {
    fn cmp(&self, other: &Symbol) -> Ordering {
        self.name.cmp(&other.name)
    }
}

impl PartialOrd for Symbol {
    fn partial_cmp(&self, other: &Symbol) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Symbol {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Term {
    /// Sorted, with repeats.
    pub factors: SmallVec<[Atom; 1]>,
    pub coefficient: i64,
}

/// Terms with distinct factors and nonzero coefficients, highest degree first.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Polynomial {
    pub(super) terms: Vec<Term>,
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Dim::Fixed(n) => n.fmt(f),
            Dim::Expr(terms) => terms.fmt(f),
            Dim::Unknown => f.write_str("?"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Polynomial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, term) in self.terms.iter().enumerate() {
            let is_negative = term.coefficient < 0;
            if index > 0 {
                f.write_str(if is_negative { " - " } else { " + " })?;
            } else if is_negative {
                f.write_str("-")?;
            }
            let magnitude = term.coefficient.unsigned_abs();
            if term.factors.is_empty() {
                write!(f, "{magnitude}")?;
            } else if magnitude != 1 {
                write!(f, "{magnitude}*")?;
            }
            write!(f, "{}", term.factors.iter().format("*"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Atom::Symbol(symbol) => Word(&symbol.name).fmt(f),
            Atom::Call(func, a, b) => write!(f, "{}({a}, {b})", func.name()),
        }
    }
}
