//! Making symbolic integers, and computing with them.

use std::ops::{Add, Mul, Neg, Sub};

use super::expression::{Atom, Dim, Func, Polynomial, Symbol};
use crate::Name;

impl Dim {
    /// The number 0.
    pub const ZERO: Dim = Dim::Fixed(0);
    /// The number 1.
    pub const ONE: Dim = Dim::Fixed(1);

    /// A named size. In an inferred type one name is one size; in a declared type it is a label,
    /// which axes of different sizes may share.
    pub fn symbol(name: impl Into<Name>) -> Dim {
        Dim::symbol_at_least(name.into(), 0)
    }

    pub(crate) fn symbol_at_least(name: Name, least: i64) -> Dim {
        Dim::of_atom(Atom::Symbol(Symbol { name, least }))
    }

    pub(super) fn of_atom(atom: Atom) -> Dim {
        Polynomial::atom(atom).into_dim()
    }

    /// The number, if it depends on no symbol.
    pub fn fixed(&self) -> Option<i64> {
        match self {
            Dim::Fixed(n) => Some(*n),
            _ => None,
        }
    }

    /// Whether this is `n` on every run.
    pub fn is(&self, n: i64) -> bool {
        *self == Dim::Fixed(n)
    }

    /// Whether this is a number or an expression.
    pub fn is_known(&self) -> bool {
        *self != Dim::Unknown
    }

    /// Whether the two are known and spelled alike. [`Dim::equals`] can also prove that they
    /// differ.
    pub fn same_as(&self, other: &Dim) -> bool {
        self.is_known() && self == other
    }

    /// The name, if this is one symbol alone.
    pub fn as_symbol(&self) -> Option<&Name> {
        match self.as_atom()? {
            Atom::Symbol(symbol) => Some(&symbol.name),
            Atom::Call(..) => None,
        }
    }

    /// 1 if there are none, as for the elements of a scalar.
    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Dim {
        dims.into_iter().fold(Dim::ONE, |total, dim| total * dim)
    }

    /// 0 if there are none.
    pub fn sum<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Dim {
        dims.into_iter().fold(Dim::ZERO, |total, dim| total + dim)
    }

    /// The quotient, if `divisor` divides this whatever the symbols are.
    pub fn exact_div(&self, divisor: &Dim) -> Option<Dim> {
        Some(Polynomial::of(self)?.divide(&*Polynomial::of(divisor)?)?.into_dim())
    }

    /// Division that rounds toward minus infinity.
    pub fn floor_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        if let Some(quotient) = self.exact_div(&divisor) {
            return quotient;
        }
        match (self, &divisor) {
            (_, Dim::Fixed(0)) => Dim::Unknown,
            (_, Dim::Fixed(n)) if *n < 0 => {
                n.checked_neg().map_or(Dim::Unknown, |n| (-self.clone()).floor_div(n))
            }
            (Dim::Fixed(a), Dim::Fixed(n)) => Dim::Fixed(a.div_euclid(*n)),
            (Dim::Expr(terms), Dim::Fixed(n)) => {
                let (quotient, rest, n) = terms.split_multiples(*n);
                quotient + rest.floor_div_remainder(n)
            }
            _ => Dim::call(Func::Div, self, &divisor),
        }
    }

    /// Flattens `div(div(x, a) + k, n)`, so that a stack of strided layers stays one division.
    fn floor_div_remainder(&self, n: i64) -> Dim {
        let Dim::Expr(terms) = self else { return self.floor_div(n) };
        let offset = terms.constant();
        match (self.clone() - offset).as_call(Func::Div) {
            Some((x, a @ Dim::Fixed(1..))) => {
                (x.clone() + a.clone() * offset).floor_div(a.clone() * n)
            }
            _ => Dim::call(Func::Div, self, &Dim::Fixed(n)),
        }
    }

    /// Division by a positive number that rounds up.
    pub fn ceil_div(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        (self.clone() + &divisor - 1).floor_div(divisor)
    }

    /// The smaller of the two, as an expression if that depends on the symbols. `min` compares
    /// spellings.
    pub fn minimum(&self, other: impl Into<Dim>) -> Dim {
        let other = other.into();
        match self.ordered(&other) {
            Some((low, _)) => low.clone(),
            None => Dim::call(Func::Min, self.min(&other), self.max(&other)),
        }
    }

    /// The larger of the two, as an expression if that depends on the symbols. `max` compares
    /// spellings.
    pub fn maximum(&self, other: impl Into<Dim>) -> Dim {
        let other = other.into();
        match self.ordered(&other) {
            Some((_, high)) => high.clone(),
            None => Dim::call(Func::Max, self.min(&other), self.max(&other)),
        }
    }

    fn ordered<'a>(&'a self, other: &'a Dim) -> Option<(&'a Dim, &'a Dim)> {
        [(self, other), (other, self)].into_iter().find(|(low, high)| low.at_most(high))
    }

    /// The nearest number that has at most `bits` significant bits, as a cast to a float gives it.
    pub(crate) fn rounded_to_bits(&self, bits: &Dim) -> Dim {
        let Dim::Fixed(count @ 1..=62) = *bits else { return Dim::Unknown };
        let (least, most) = self.bounds();
        if least >= -(1 << count) && most <= 1 << count {
            return self.clone();
        }
        let Dim::Fixed(number) = *self else { return Dim::call(Func::Float, self, bits) };
        let dropped = i64::from(number.unsigned_abs().ilog2()) + 1 - count;
        let step = (1i64 << dropped.min(62)) as f64;
        Dim::Fixed(((number as f64 / step).round_ties_even() * step) as i64)
    }

    /// How many terms and atoms it is spelled with.
    pub(super) fn complexity(&self) -> usize {
        if let Dim::Expr(terms) = self { terms.size() } else { 0 }
    }

    /// Replaces the symbols for which `value` has an answer.
    pub fn substitute(&self, value: &impl Fn(&Name) -> Option<Dim>) -> Dim {
        let Dim::Expr(terms) = self else { return self.clone() };
        terms.map_atoms(&|atom| match atom {
            Atom::Symbol(own) => value(&own.name).unwrap_or_else(|| Dim::of_atom(atom.clone())),
            Atom::Call(func, a, b) => Dim::apply(*func, &a.substitute(value), &b.substitute(value)),
        })
    }

    /// Calls `visit` with each symbol, as often as it occurs.
    pub fn for_each_symbol(&self, visit: &mut impl FnMut(&Name)) {
        let Dim::Expr(terms) = self else { return };
        for atom in terms.atoms() {
            match atom {
                Atom::Symbol(symbol) => visit(&symbol.name),
                Atom::Call(_, a, b) => {
                    a.for_each_symbol(visit);
                    b.for_each_symbol(visit);
                }
            }
        }
    }

    /// Each symbol once, in the order in which they are spelled.
    pub fn symbols(&self) -> Vec<Name> {
        let mut names = Vec::new();
        self.for_each_symbol(&mut |name| {
            if !names.contains(name) {
                names.push(name.clone());
            }
        });
        names
    }

    /// Applies the function that the text form spells `name`.
    pub(crate) fn apply_named(name: &str, a: &Dim, b: &Dim) -> Option<Dim> {
        Func::ALL.into_iter().find(|func| func.name() == name).map(|func| Dim::apply(func, a, b))
    }

    pub(super) fn apply(func: Func, a: &Dim, b: &Dim) -> Dim {
        match func {
            Func::Div => a.floor_div(b),
            Func::Min => a.minimum(b),
            Func::Max => a.maximum(b),
            Func::Broadcast => a.broadcast(b).unwrap_or(Dim::Unknown),
            Func::NonZero => a.nonzero_or(b),
            Func::Float => a.rounded_to_bits(b),
        }
    }

    pub(super) fn call(func: Func, a: &Dim, b: &Dim) -> Dim {
        if a.is_known() && b.is_known() {
            Dim::of_atom(Atom::Call(func, a.clone(), b.clone()))
        } else {
            Dim::Unknown
        }
    }

    pub(super) fn as_atom(&self) -> Option<&Atom> {
        match self {
            Dim::Expr(terms) => terms.as_atom(),
            _ => None,
        }
    }

    pub(super) fn as_call(&self, wanted: Func) -> Option<(&Dim, &Dim)> {
        match self.as_atom()? {
            Atom::Call(func, a, b) if *func == wanted => Some((a, b)),
            _ => None,
        }
    }

    fn combine(&self, other: &Dim, op: fn(&Polynomial, &Polynomial) -> Option<Polynomial>) -> Dim {
        let result = || op(&*Polynomial::of(self)?, &*Polynomial::of(other)?);
        result().map_or(Dim::Unknown, Polynomial::into_dim)
    }
}

impl From<i64> for Dim {
    fn from(n: i64) -> Dim {
        Dim::Fixed(n)
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Dim {
        dim.clone()
    }
}

impl<T: Into<Dim>> Add<T> for Dim {
    type Output = Dim;

    fn add(self, other: T) -> Dim {
        match (self, other.into()) {
            (Dim::Fixed(a), Dim::Fixed(b)) => a.checked_add(b).map_or(Dim::Unknown, Dim::Fixed),
            (Dim::Fixed(0), dim) | (dim, Dim::Fixed(0)) => dim,
            (a, b) => a.combine(&b, Polynomial::add),
        }
    }
}

impl<T: Into<Dim>> Mul<T> for Dim {
    type Output = Dim;

    fn mul(self, other: T) -> Dim {
        match (self, other.into()) {
            (Dim::Fixed(a), Dim::Fixed(b)) => a.checked_mul(b).map_or(Dim::Unknown, Dim::Fixed),
            (Dim::Fixed(0), _) | (_, Dim::Fixed(0)) => Dim::ZERO,
            (Dim::Fixed(1), dim) | (dim, Dim::Fixed(1)) => dim,
            (a, b) => a.combine(&b, Polynomial::multiply),
        }
    }
}

impl<T: Into<Dim>> Sub<T> for Dim {
    type Output = Dim;

    fn sub(self, other: T) -> Dim {
        self.add(other.into().neg())
    }
}

impl Neg for Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        self * -1
    }
}
