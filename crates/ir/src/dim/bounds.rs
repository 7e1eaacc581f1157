//! What can be proved about the order of symbolic integers.

use super::expression::{Atom, Dim, Func, Symbol};
use crate::Name;

/// Inclusive; the ends of `i64` mean unbounded.
type Interval = (i64, i64);

const ANY: Interval = (i64::MIN, i64::MAX);

impl Dim {
    /// The least and greatest value that this can take; the ends of `i64` mean unbounded.
    pub fn bounds(&self) -> (i64, i64) {
        self.bounds_given(&|symbol| (symbol.least, i64::MAX))
    }

    /// The bounds where no symbol is greater than `most` says.
    pub(crate) fn bounds_below(&self, most: &dyn Fn(&Name) -> i64) -> (i64, i64) {
        self.bounds_given(&|symbol| (symbol.least, most(&symbol.name).max(symbol.least)))
    }

    fn bounds_given(&self, range: &dyn Fn(&Symbol) -> Interval) -> Interval {
        match self {
            Dim::Fixed(n) => (*n, *n),
            Dim::Unknown => ANY,
            Dim::Expr(polynomial) => polynomial.terms.iter().fold((0, 0), |sum, term| {
                let start = (term.coefficient, term.coefficient);
                let factors = term.factors.iter().map(|atom| atom_bounds(atom, range));
                add(sum, factors.fold(start, multiply))
            }),
        }
    }

    /// Whether this is 1 or more wherever the symbols that `is_positive` accepts are.
    pub fn is_positive_where(&self, is_positive: &dyn Fn(&Name) -> bool) -> bool {
        let range =
            |symbol: &Symbol| (symbol.least.max(is_positive(&symbol.name).into()), i64::MAX);
        self.bounds_given(&range).0 > 0
    }

    /// Whether it holds a division by something that may be 0.
    pub(super) fn may_divide_by_zero(&self) -> bool {
        let Dim::Expr(terms) = self else { return false };
        terms.atoms().any(|atom| match atom {
            Atom::Symbol(_) => false,
            Atom::Call(Func::Div, _, divisor) if divisor.bounds().0 < 1 => true,
            Atom::Call(_, a, b) => a.may_divide_by_zero() || b.may_divide_by_zero(),
        })
    }

    /// Whether this is provably 0 or more.
    pub fn is_non_negative(&self) -> bool {
        self.bounds().0 >= 0
    }

    /// Whether this is provably no greater than `other`.
    pub fn at_most(&self, other: &Dim) -> bool {
        if let (Dim::Fixed(a), Dim::Fixed(b)) = (self, other) {
            return a <= b;
        }
        if (other.clone() - self).is_non_negative() {
            return true;
        }
        match (self.as_atom(), other.as_atom()) {
            (Some(Atom::Call(Func::Max, a, b)), _) => a.at_most(other) && b.at_most(other),
            (_, Some(Atom::Call(Func::Min, a, b))) => self.at_most(a) && self.at_most(b),
            (Some(Atom::Call(Func::Min, a, b)), _) => a.at_most(other) || b.at_most(other),
            (_, Some(Atom::Call(Func::Max, a, b))) => self.at_most(a) || self.at_most(b),
            (_, Some(Atom::Call(Func::NonZero, a, b))) if b.is_non_negative() => self.at_most(a),
            (Some(Atom::Call(Func::Div, a, Dim::Fixed(1..))), _) => {
                a.is_non_negative() && a.at_most(other)
            }
            _ => false,
        }
    }

    /// Whether the two are equal, if that is the same for all sizes.
    pub fn equals(&self, other: &Dim) -> Option<bool> {
        if let (Dim::Fixed(a), Dim::Fixed(b)) = (self, other) {
            return Some(a == b);
        }
        match (self.clone() - other).bounds() {
            (0, 0) => Some(true),
            (1.., _) | (_, ..0) => Some(false),
            _ => None,
        }
    }
}

fn atom_bounds(atom: &Atom, range: &dyn Fn(&Symbol) -> Interval) -> Interval {
    let (func, a, b) = match atom {
        Atom::Symbol(symbol) => return range(symbol),
        Atom::Call(func, a, b) => (func, a.bounds_given(range), b.bounds_given(range)),
    };
    let divides =
        || matches!(atom, Atom::Call(_, dividend, divisor) if dividend.is_broadcast_of(divisor));
    let divide =
        |end: i64, n: i64| if end == ANY.0 || end == ANY.1 { end } else { end.div_euclid(n) };
    match func {
        Func::Div if b.0 > 0 && b.0 == b.1 => (divide(a.0, b.0), divide(a.1, b.0)),
        Func::Div if a.0 > 0 && divides() => (1, a.1),
        Func::Div if a.0 >= 0 && b.0 >= 0 => (0, a.1),
        Func::Div => ANY,
        Func::Min => (a.0.min(b.0), a.1.min(b.1)),
        Func::Max => (a.0.max(b.0), a.1.max(b.1)),
        Func::Broadcast if a.1 == 0 || b.1 == 0 => (0, 0),
        Func::Broadcast if a.0 > 0 && b.0 > 0 => (a.0.max(b.0), a.1.max(b.1)),
        Func::Broadcast => (0, a.1.max(b.1)),
        // Rounding keeps 0 and 1, and never doubles a number.
        Func::Float if a.0 >= 0 => (a.0.min(1), a.1.saturating_mul(2)),
        Func::Float => ANY,
        Func::NonZero if a.0 >= 0 => (a.0.max(1).min(b.0), a.1.max(b.1)),
        Func::NonZero => (a.0.min(b.0), a.1.max(b.1)),
    }
}

fn add(a: Interval, b: Interval) -> Interval {
    let end = |x: i64, y: i64, open: i64| {
        if x == open || y == open { open } else { x.checked_add(y).unwrap_or(open) }
    };
    (end(a.0, b.0, i64::MIN), end(a.1, b.1, i64::MAX))
}

fn multiply(a: Interval, b: Interval) -> Interval {
    let end = |x: i64, y: i64| match x.saturating_mul(y) {
        // -1 times an unbounded end is one short of the marker.
        product if product == -i64::MAX => i64::MIN,
        product => product,
    };
    let ends = [end(a.0, b.0), end(a.0, b.1), end(a.1, b.0), end(a.1, b.1)];
    ends.into_iter().fold((i64::MAX, i64::MIN), |(low, high), end| (low.min(end), high.max(end)))
}
