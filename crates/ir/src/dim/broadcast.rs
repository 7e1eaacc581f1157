//! The size that axes broadcast to, and the size that Reshape makes of a computed 0.

use itertools::Itertools;
use smallvec::{SmallVec, smallvec};

use super::expression::{Atom, Dim, Func};

/// The sizes that are broadcast together.
pub(super) type Operands = SmallVec<[Dim; 4]>;

impl Dim {
    /// The size that two axes broadcast to, or `None` if they never can.
    pub fn broadcast(&self, other: &Dim) -> Option<Dim> {
        Some(match (self, other) {
            (Dim::Fixed(1), dim) | (dim, Dim::Fixed(1)) => dim.clone(),
            (Dim::Fixed(a), Dim::Fixed(b)) if a != b => return None,
            (Dim::Fixed(n), _) | (_, Dim::Fixed(n)) => Dim::Fixed(*n),
            (Dim::Unknown, _) | (_, Dim::Unknown) => Dim::Unknown,
            _ if self == other => self.clone(),
            _ => {
                let mut operands = self.broadcast_operands();
                operands.extend(other.broadcast_operands());
                Dim::broadcast_of(operands, |_, _| false)
            }
        })
    }

    /// The sizes that this is the broadcast of; for any other size, itself.
    pub fn broadcast_operands(&self) -> SmallVec<[Dim; 4]> {
        match self.as_call(Func::Broadcast) {
            Some((a, b)) => [a, b].into_iter().flat_map(Dim::broadcast_operands).collect(),
            None => smallvec![self.clone()],
        }
    }

    /// Whether this is what `part` and other sizes broadcast to. `part` is then all of it, or 1.
    pub(crate) fn is_broadcast_of(&self, part: &Dim) -> bool {
        let own = self.broadcast_operands();
        own.len() > 1 && part.broadcast_operands().iter().all(|operand| own.contains(operand))
    }

    /// Whether the two can only broadcast if they are equal.
    pub(crate) fn broadcasts_only_if_equal(&self, other: &Dim) -> bool {
        self.absorbs(other) && other.absorbs(self)
    }

    /// The normal form: sorted, and without each operand that the others make needless.
    /// `is_absorbed` may know of more such operands than their spelling shows.
    pub(super) fn broadcast_of(
        operands: Operands,
        is_absorbed: impl Fn(&Dim, &[Dim]) -> bool,
    ) -> Dim {
        let mut operands: Operands = operands.into_iter().sorted().dedup().collect();
        for index in (0..operands.len()).rev() {
            let operand = operands.remove(index);
            let is_needless = operands.iter().any(|other| other.absorbs(&operand))
                || is_absorbed(&operand, &operands);
            if !is_needless {
                operands.insert(index, operand);
            }
        }
        let nested = operands.into_iter().reduce(|a, b| Dim::call(Func::Broadcast, &a, &b));
        nested.unwrap_or(Dim::ONE)
    }

    /// Whether broadcasting with `other` gives `self`: `other` is 1 whenever `self` is.
    fn absorbs(&self, other: &Dim) -> bool {
        !self.may_be_one() || other.is_one_with(self)
    }

    /// Whether an axis of this size may be stretched by broadcasting.
    fn may_be_one(&self) -> bool {
        match self {
            Dim::Fixed(size) => *size == 1,
            Dim::Expr(terms) => self.bounds().0 <= 1 && terms.common_factor() == 1,
            Dim::Unknown => true,
        }
    }

    /// Whether this is 1 whenever `one` is.
    fn is_one_with(&self, one: &Dim) -> bool {
        if self == one || (self.bounds().0 > 0 && self.at_most(one)) {
            return true;
        }
        // A product of sizes is 1 where all of them are.
        if let Some(factors) = self.plain_factors() {
            return factors.iter().all(|factor| factor.is_one_with(one));
        }
        if one
            .plain_factors()
            .is_some_and(|factors| factors.iter().any(|factor| self.is_one_with(factor)))
        {
            return true;
        }
        match self.as_atom() {
            Some(Atom::Call(Func::NonZero | Func::Float, a, _)) => a.is_one_with(one),
            Some(Atom::Call(Func::Min, a, b)) if a.bounds().0 > 0 && b.is_one_with(one) => true,
            Some(Atom::Call(Func::Min, a, b)) if b.bounds().0 > 0 && a.is_one_with(one) => true,
            Some(Atom::Call(Func::Max, Dim::Fixed(..=1), b)) => b.is_one_with(one),
            Some(Atom::Call(Func::Min | Func::Max | Func::Broadcast, a, b)) => {
                a.is_one_with(one) && b.is_one_with(one)
            }
            _ => false,
        }
    }

    /// The factors of a product of several atoms, none of which can be negative.
    fn plain_factors(&self) -> Option<Vec<Dim>> {
        let Dim::Expr(terms) = self else { return None };
        let factors = terms.factors().filter(|factors| factors.len() > 1)?;
        let factors = factors.iter().cloned().map(Dim::of_atom).collect_vec();
        let is_plain = factors.iter().all(Dim::is_non_negative) && Dim::product(&factors) == *self;
        if is_plain { Some(factors) } else { None }
    }

    /// This, or `fallback` where this is 0: how Reshape reads a size that is only known at run time.
    pub fn nonzero_or(&self, fallback: &Dim) -> Dim {
        if self.is(0) {
            fallback.clone()
        } else if self.bounds().0 > 0 || fallback.is_zero_with(self) {
            self.clone()
        } else {
            Dim::call(Func::NonZero, self, fallback)
        }
    }

    /// Whether this is 0 whenever `zero` is.
    fn is_zero_with(&self, zero: &Dim) -> bool {
        let Dim::Expr(terms) = zero else { return false };
        if self.exact_div(&terms.without_coefficient()).is_some() {
            return true;
        }
        let Some(factors) = terms.factors() else { return false };
        factors.iter().all(|factor| self.is_zero_with_factor(factor))
    }

    fn is_zero_with_factor(&self, factor: &Atom) -> bool {
        let zero = Dim::of_atom(factor.clone());
        // Only 0 and 1 broadcast with 0, and both give 0.
        let follows = |own: &Atom| match own {
            _ if own == factor => true,
            Atom::Call(Func::Broadcast, a, b) => a.is_zero_with(&zero) || b.is_zero_with(&zero),
            _ => false,
        };
        let own_factors = match self {
            Dim::Expr(terms) => terms.factors().unwrap_or_default(),
            _ => &[],
        };
        if zero.bounds().0 > 0 || own_factors.iter().any(follows) {
            return true;
        }
        match factor {
            Atom::Call(Func::NonZero, a, b) => self.is_zero_with(a) || self.is_zero_with(b),
            Atom::Call(Func::Broadcast, a, b) => self.is_zero_with(a) && self.is_zero_with(b),
            _ => false,
        }
    }
}
