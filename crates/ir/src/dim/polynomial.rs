//! The algebra of integer polynomials over symbols and opaque calls, in one normal form.

use std::borrow::Cow;
use std::sync::Arc;

use itertools::Itertools;
use smallvec::smallvec;

use super::expression::{Atom, Dim, Polynomial, Term};

/// The most terms and atoms in one expression, nested ones included.
const MAX_SIZE: usize = 64;

impl Atom {
    fn contains(&self, other: &Atom) -> bool {
        let inside = |dim: &Dim| match dim {
            Dim::Expr(terms) => terms.atoms().any(|atom| atom.contains(other)),
            _ => false,
        };
        self == other || matches!(self, Atom::Call(_, a, b) if inside(a) || inside(b))
    }
}

impl Term {
    fn multiply(&self, other: &Term) -> Option<Term> {
        Some(Term {
            factors: self.factors.iter().merge(&other.factors).cloned().collect(),
            coefficient: self.coefficient.checked_mul(other.coefficient)?,
        })
    }

    fn divide(&self, other: &Term) -> Option<Term> {
        let mut factors = self.factors.clone();
        for factor in &other.factors {
            factors.remove(factors.iter().position(|own| own == factor)?);
        }
        if self.coefficient.checked_rem(other.coefficient)? != 0 {
            return None;
        }
        Some(Term { factors, coefficient: self.coefficient / other.coefficient })
    }
}

impl Polynomial {
    pub(super) fn atom(atom: Atom) -> Polynomial {
        Polynomial { terms: vec![Term { factors: smallvec![atom], coefficient: 1 }] }
    }

    pub(super) fn of(dim: &Dim) -> Option<Cow<'_, Polynomial>> {
        match dim {
            Dim::Fixed(n) => {
                Polynomial::normal(vec![Term { factors: smallvec![], coefficient: *n }])
                    .map(Cow::Owned)
            }
            Dim::Expr(terms) => Some(Cow::Borrowed(terms)),
            Dim::Unknown => None,
        }
    }

    fn normal(mut terms: Vec<Term>) -> Option<Polynomial> {
        terms.sort_by(|a, b| (b.factors.len(), &a.factors).cmp(&(a.factors.len(), &b.factors)));
        let mut merged: Vec<Term> = Vec::with_capacity(terms.len());
        for term in terms {
            match merged.last_mut() {
                Some(last) if last.factors == term.factors => {
                    last.coefficient = last.coefficient.checked_add(term.coefficient)?;
                }
                _ => merged.push(term),
            }
        }
        merged.retain(|term| term.coefficient != 0);
        Some(Polynomial { terms: merged })
    }

    pub(super) fn into_dim(self) -> Dim {
        if self.atoms().next().is_none() {
            Dim::Fixed(self.constant())
        } else if self.size() > MAX_SIZE {
            Dim::Unknown
        } else {
            Dim::Expr(Arc::new(self))
        }
    }

    pub(super) fn size(&self) -> usize {
        let atoms = self.atoms().map(|atom| match atom {
            Atom::Symbol(_) => 1,
            Atom::Call(_, a, b) => 1 + a.complexity() + b.complexity(),
        });
        self.terms.len() + atoms.sum::<usize>()
    }

    pub(super) fn atoms(&self) -> impl Iterator<Item = &Atom> {
        self.terms.iter().flat_map(|term| &term.factors)
    }

    pub(super) fn as_atom(&self) -> Option<&Atom> {
        match self.terms.as_slice() {
            [Term { factors, coefficient: 1 }] if factors.len() == 1 => factors.first(),
            _ => None,
        }
    }

    /// The atoms that this is a product of, if it has only one term.
    pub(super) fn factors(&self) -> Option<&[Atom]> {
        match self.terms.as_slice() {
            [only] => Some(&only.factors),
            _ => None,
        }
    }

    /// The expression divided by its coefficients' common factor, and by each common atom that `cancels`.
    pub(super) fn without_factors(&self, cancels: impl Fn(&Dim) -> bool) -> Dim {
        let mut rest = self.without_coefficient();
        for atom in self.terms.iter().take(1).flat_map(|term| &term.factors) {
            let factor = Dim::of_atom(atom.clone());
            if cancels(&factor) {
                rest = rest.exact_div(&factor).unwrap_or(rest);
            }
        }
        rest
    }

    /// The factors on each side, if `self = 0` says that two products of atoms are equal.
    pub(super) fn as_equal_products(&self) -> Option<[Vec<Dim>; 2]> {
        let [a, b] = self.terms.as_slice() else { return None };
        if a.coefficient.checked_neg()? != b.coefficient {
            return None;
        }
        Some([a, b].map(|term| term.factors.iter().cloned().map(Dim::of_atom).collect()))
    }

    /// Each way to write `self = 0` as `atom = value`, with a value in which the atom does not occur.
    pub(super) fn solutions(&self) -> impl Iterator<Item = (Dim, Dim)> {
        self.terms.iter().filter_map(|term| {
            let [atom] = term.factors.as_slice() else { return None };
            let occurrences = self.atoms().filter(|other| other.contains(atom)).count();
            if term.coefficient.unsigned_abs() != 1 || occurrences > 1 {
                return None;
            }
            let unknown = Dim::of_atom(atom.clone());
            let value = unknown.clone() - self.clone().into_dim() * term.coefficient;
            if value.is_known() { Some((unknown, value)) } else { None }
        })
    }

    pub(super) fn constant(&self) -> i64 {
        match self.terms.last() {
            Some(term) if term.factors.is_empty() => term.coefficient,
            _ => 0,
        }
    }

    /// The expression divided by the common factor of its coefficients.
    pub(super) fn without_coefficient(&self) -> Dim {
        let common = self.common_factor();
        self.map_coefficients(|coefficient| coefficient / common)
    }

    /// The greatest number that divides all coefficients.
    pub(super) fn common_factor(&self) -> i64 {
        self.terms.iter().fold(0, |common, term| gcd(common, term.coefficient)).max(1)
    }

    pub(super) fn add(&self, other: &Polynomial) -> Option<Polynomial> {
        Polynomial::normal(self.terms.iter().chain(&other.terms).cloned().collect())
    }

    pub(super) fn multiply(&self, other: &Polynomial) -> Option<Polynomial> {
        let pairs = self.terms.iter().cartesian_product(&other.terms);
        Polynomial::normal(pairs.map(|(a, b)| a.multiply(b)).collect::<Option<_>>()?)
    }

    /// Long division, if it leaves no remainder.
    pub(super) fn divide(&self, divisor: &Polynomial) -> Option<Polynomial> {
        let lead = divisor.terms.first()?;
        let mut rest = self.clone();
        let mut quotient = Vec::new();
        while let Some(first) = rest.terms.first() {
            if quotient.len() == MAX_SIZE {
                return None;
            }
            let step = first.divide(lead)?;
            let back = Term { coefficient: step.coefficient.checked_neg()?, ..step.clone() };
            rest = rest.add(&divisor.multiply(&Polynomial { terms: vec![back] })?)?;
            quotient.push(step);
        }
        Polynomial::normal(quotient)
    }

    /// Writes `self / n` as `quotient + rest / m`, with `rest / m` in lowest terms.
    pub(super) fn split_multiples(&self, n: i64) -> (Dim, Dim, i64) {
        let whole = |term: &Term| term.factors.is_empty() || term.coefficient % n == 0;
        let partial = self.terms.iter().filter(|term| !whole(term));
        let common = partial.fold(n, |common, term| gcd(common, term.coefficient)).max(1);
        let quotient =
            self.map_terms(|term| if whole(term) { term.coefficient.div_euclid(n) } else { 0 });
        let rest = self.map_terms(|term| {
            (if whole(term) { term.coefficient.rem_euclid(n) } else { term.coefficient }) / common
        });
        (quotient, rest, n / common)
    }

    fn map_coefficients(&self, map: impl Fn(i64) -> i64) -> Dim {
        self.map_terms(|term| map(term.coefficient))
    }

    fn map_terms(&self, coefficient: impl Fn(&Term) -> i64) -> Dim {
        let terms =
            self.terms.iter().map(|term| Term { coefficient: coefficient(term), ..term.clone() });
        Polynomial { terms: terms.filter(|term| term.coefficient != 0).collect() }.into_dim()
    }

    pub(super) fn map_atoms(&self, map: &dyn Fn(&Atom) -> Dim) -> Dim {
        self.terms.iter().fold(Dim::ZERO, |sum, term| {
            sum + term
                .factors
                .iter()
                .fold(Dim::Fixed(term.coefficient), |product, atom| product * map(atom))
        })
    }
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.checked_abs().unwrap_or(1) } else { gcd(b, a.wrapping_rem(b)) }
}
