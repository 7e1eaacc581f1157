//! What a graph's operators require of the sizes of its inputs.
//!
//! Each dynamic axis of an input starts as a symbol of its own. A node that fails unless two sizes
//! are equal, or unless one is positive, shows that this holds on every run that succeeds. Such a
//! requirement is solved for one symbol or call, and [`Constraints::simplify`] applies the solutions.
//! One that cannot be solved is dropped, which only loses precision.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};

use super::broadcast::Operands;
use super::expression::{Atom, Dim, Func, LARGEST_SIZE, Symbol};
use crate::Name;

/// How many solutions in a row are applied to one size.
const MAX_DEPTH: usize = 8;

/// How many exact divisions are remembered, since each is compared with all others.
const MAX_DIVISIONS: usize = 64;

/// Likewise for pairs of sizes that are usually equal.
const MAX_ALIKE: usize = 1024;

/// Something without which a node fails.
pub(crate) enum Requirement {
    Equal(Dim, Dim),
    Positive(Dim),
    /// The standard demands a positive size, but ONNX Runtime also takes 0. The size may then cancel
    /// in an equation, and still nothing is folded or rewritten as if it could not be 0.
    PositiveByStandard(Dim),
    /// They are equal on ordinary inputs, though one may also be 1 or belong to an empty tensor.
    Alike(Dim, Dim),
    Divisible {
        dividend: Dim,
        divisor: Dim,
    },
}

/// What holds on every run that ends without an error.
#[derive(Clone, Debug, Default)]
pub struct Constraints {
    axes: FxHashMap<Name, Axis>,
    /// What each of these symbols and calls equals.
    solutions: FxHashMap<Dim, Dim>,
    /// For a size, sets of others whose broadcast it cannot change: it is that size, or 1.
    absorbed_by: FxHashMap<Dim, Vec<Operands>>,
    /// Sizes that are positive though the bounds of their symbols do not show it, such as sums.
    positive: FxHashSet<Dim>,
    /// Dividends and divisors that leave no remainder.
    divisions: Vec<(Dim, Dim)>,
    alike: Vec<(Dim, Dim)>,
    learnt: usize,
    /// How much of that was learnt in the block around this one.
    inherited: usize,
}

#[derive(Clone, Copy, Debug)]
struct Axis {
    /// Of two equal axes, the earlier one stands for both.
    position: usize,
    least: i64,
    is_positive_by_standard: bool,
}

impl Constraints {
    /// Nothing is learnt about other symbols than these axes of the inputs, since they may stand
    /// for another size each time that their node runs.
    pub(crate) fn of_axes<'a>(names: impl Iterator<Item = &'a Name>) -> Constraints {
        let axis = |(position, name): (usize, &Name)| {
            (name.clone(), Axis { position, least: 0, is_positive_by_standard: false })
        };
        Constraints { axes: names.enumerate().map(axis).collect(), ..Constraints::default() }
    }

    /// A copy, to which a branch adds what holds only there.
    pub(crate) fn for_branch(&self) -> Constraints {
        Constraints { inherited: self.learnt, ..self.clone() }
    }

    /// Whether these constraints of a branch started from all that `outer` holds.
    pub(crate) fn extends(&self, outer: &Constraints) -> bool {
        self.inherited == outer.learnt
    }

    /// A count that grows with each new fact.
    pub(crate) fn learnt(&self) -> usize {
        self.learnt
    }

    /// Whether the shapes of the inputs decide `size`, whatever their elements are.
    pub fn follows_from_inputs(&self, size: &Dim) -> bool {
        let mut follows = size.is_known();
        size.for_each_symbol(&mut |name| follows &= self.axes.contains_key(name));
        follows
    }

    /// Pairs of sizes that nodes broadcast together or join side by side. This proves nothing, but
    /// inputs on which they are equal are the likeliest to run.
    pub fn alike(&self) -> impl Iterator<Item = (Dim, Dim)> {
        // What a broadcast has absorbed must not be simplified away here.
        let solved =
            |size: &Dim| size.substitute(&|name| Some(self.simplify(&Dim::symbol(name.clone()))));
        self.alike.iter().map(move |(a, b)| (solved(a), solved(b)))
    }

    /// Whether these are the constraints of a graph with just these axes.
    pub(crate) fn has_axes<'a>(&self, names: impl Iterator<Item = &'a Name> + Clone) -> bool {
        names.clone().count() == self.axes.len()
            && names.into_iter().all(|name| self.axes.contains_key(name))
    }

    /// Whether `size` is 1 or more on every run that the standard allows.
    pub fn is_positive(&self, size: &Dim) -> bool {
        let is_positive =
            |name: &Name| self.axes.get(name).is_some_and(|axis| axis.is_positive_by_standard);
        size.is_positive_where(&is_positive) || self.positive.contains(size)
    }

    /// `size` in its simplest known form, so that provably equal sizes compare equal.
    pub fn simplify(&self, size: &Dim) -> Dim {
        self.simplify_within(size, MAX_DEPTH)
    }

    /// Whether [`Constraints::simplify`] may give anything else than `size`.
    pub(crate) fn affect(&self, size: &Dim) -> bool {
        let Dim::Expr(terms) = size else { return false };
        let is_affected = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => {
                self.axes.get(&symbol.name).is_some_and(|axis| axis.least > symbol.least)
            }
            Atom::Call(Func::Broadcast | Func::NonZero, ..) => true,
            Atom::Call(_, a, b) => self.affect(a) || self.affect(b),
        };
        let is_solved = |atom: &Atom| {
            if self.solutions.is_empty() {
                return false;
            }
            // A size that is one atom is its own key, which saves making one.
            if size.as_atom().is_some() {
                return self.solutions.contains_key(size);
            }
            self.solutions.contains_key(&Dim::of_atom(atom.clone()))
        };
        self.learnt > 0 && terms.atoms().any(|atom| is_affected(atom) || is_solved(atom))
    }

    fn simplify_within(&self, size: &Dim, depth: usize) -> Dim {
        match size {
            Dim::Expr(terms) if depth > 0 && self.affect(size) => {
                let simpler = terms.map_atoms(&|atom| self.simplify_atom(atom, depth));
                // A solution can make an expression too long.
                if simpler.is_known() { simpler } else { size.clone() }
            }
            _ => size.clone(),
        }
    }

    fn simplify_atom(&self, atom: &Atom, depth: usize) -> Dim {
        let size = match atom {
            Atom::Symbol(Symbol { name, least }) => {
                let known = self.axes.get(name).map_or(0, |axis| axis.least);
                Dim::symbol_at_least(name.clone(), known.max(*least))
            }
            Atom::Call(func, a, b) => {
                let [a, b] = [a, b].map(|operand| self.simplify_within(operand, depth));
                if *func == Func::NonZero && self.positive.contains(&a) {
                    return a;
                }
                self.without_absorbed(Dim::apply(*func, &a, &b))
            }
        };
        match self.solutions.get(&size) {
            Some(solution) => self.simplify_within(solution, depth - 1),
            None => size,
        }
    }

    fn without_absorbed(&self, size: Dim) -> Dim {
        if size.as_call(Func::Broadcast).is_none() {
            return size;
        }
        Dim::broadcast_of(size.broadcast_operands(), |operand, others| {
            self.is_absorbed(operand, others, 3)
        })
    }

    fn is_absorbed(&self, size: &Dim, by: &[Dim], depth: usize) -> bool {
        let is_covered = |wider: &Dim| {
            by.contains(wider) || (depth > 0 && self.is_absorbed(wider, by, depth - 1))
        };
        self.absorbed_by.get(size).into_iter().flatten().any(|set| set.iter().all(is_covered))
    }

    pub(crate) fn require(&mut self, requirement: &Requirement) {
        match requirement {
            Requirement::Equal(a, b) => self.require_equal(a, b),
            Requirement::Positive(size) => self.require_positive(size),
            Requirement::PositiveByStandard(size) => self.require_by_standard(&self.simplify(size)),
            Requirement::Alike(a, b) => {
                let pair = (a.clone(), b.clone());
                let is_of_inputs = self.follows_from_inputs(a) && self.follows_from_inputs(b);
                if is_of_inputs && self.alike.len() < MAX_ALIKE && !self.alike.contains(&pair) {
                    self.alike.push(pair);
                }
            }
            Requirement::Divisible { dividend, divisor } => {
                self.require_divisible(self.simplify(dividend), self.simplify(divisor))
            }
        }
    }

    fn require_positive(&mut self, size: &Dim) {
        self.require_at_least(size, 1);
        let size = self.simplify(size);
        if size.bounds().0 < 1 && self.follows_from_inputs(&size) && self.positive.insert(size) {
            self.learnt += 1;
        }
    }

    fn require_by_standard(&mut self, size: &Dim) {
        size.for_each_symbol(&mut |name| {
            let as_zero = |other: &Name| if other == name { Some(Dim::ZERO) } else { None };
            let is_factor = size.substitute(&as_zero).is(0);
            if let Some(axis) = self.axes.get_mut(name)
                && is_factor
                && !axis.is_positive_by_standard
            {
                axis.is_positive_by_standard = true;
                self.learnt += 1;
            }
        });
    }

    fn require_divisible(&mut self, dividend: Dim, divisor: Dim) {
        let quotient = dividend.floor_div(&divisor);
        self.require_equal(&dividend, &(quotient.clone() * &divisor));
        let division = (dividend, divisor);
        let is_symbolic = quotient.as_call(Func::Div).is_some() && division.1.fixed().is_none();
        if !is_symbolic
            || self.divisions.len() == MAX_DIVISIONS
            || self.divisions.contains(&division)
        {
            return;
        }
        // Unlike rounded quotients, exact ones are in the ratio of their dividends.
        let mut others = self.divisions.clone();
        others.retain(|(_, divisor)| *divisor == division.1);
        for (other, divisor) in others {
            for (multiple, part) in [(&division.0, &other), (&other, &division.0)] {
                if let Some(ratio) = multiple.exact_div(part) {
                    self.require_equal(
                        &multiple.floor_div(&divisor),
                        &(ratio * part.floor_div(&divisor)),
                    );
                }
            }
        }
        self.divisions.push(division);
    }

    fn require_at_least(&mut self, size: &Dim, least: i64) {
        if size.bounds().0 < least {
            self.rule_out(&self.simplify(size), |(_, most)| most < least);
        }
    }

    /// Raises the lower bound of each axis past the sizes at which the bounds of `size` are `impossible`.
    fn rule_out(&mut self, size: &Dim, impossible: impl Fn((i64, i64)) -> bool) {
        // Beside a size of 0, ONNX Runtime reads the -1 of a Reshape otherwise than as a quotient.
        if size.may_divide_by_zero() {
            return;
        }
        for name in size.symbols() {
            let Some(axis) = self.axes.get_mut(&name) else { continue };
            let fails_up_to = |most: i64| {
                let upper = |symbol: &Name| if *symbol == name { most } else { i64::MAX };
                impossible(size.bounds_below(&upper))
            };
            if !fails_up_to(axis.least) || fails_up_to(LARGEST_SIZE) {
                continue;
            }
            let mut failing = axis.least;
            let mut passing = LARGEST_SIZE;
            while passing - failing > 1 {
                let middle = failing.midpoint(passing);
                if fails_up_to(middle) {
                    failing = middle;
                } else {
                    passing = middle;
                }
            }
            axis.least = passing;
            self.learnt += 1;
        }
    }

    fn require_equal(&mut self, a: &Dim, b: &Dim) {
        let difference = self.simplify(a) - self.simplify(b);
        // Equations in such an axis may have been simplified by cancelling it.
        let may_have_cancelled = |name: &Name| {
            self.axes.get(name).is_some_and(|axis| axis.is_positive_by_standard && axis.least == 0)
        };
        if !difference.symbols().iter().any(may_have_cancelled) {
            self.rule_out(&difference, |(least, most)| least > 0 || most < 0);
        }
        let Dim::Expr(terms) = self.simplify(&difference) else { return };
        let difference = terms.without_factors(|factor| self.is_positive(factor));
        if !self.follows_from_inputs(&difference) {
            return;
        }
        let Dim::Expr(terms) = &difference else { return };
        if let Some(pairs) = terms.as_equal_products().and_then(|sides| self.equal_factors(sides)) {
            for (a, b) in &pairs {
                self.require_equal(a, b);
            }
            return;
        }
        // Much that is proved of a size rests on its sign, which its solution must not hide.
        let is_usable =
            |(unknown, value): &(Dim, Dim)| value.is_non_negative() || !unknown.is_non_negative();
        let preference = |(unknown, value): &(Dim, Dim)| {
            let position = unknown.as_symbol().map(|name| self.axes[name].position);
            (position.is_none(), Reverse(value.complexity()), position)
        };
        if let Some((unknown, value)) = terms.solutions().filter(is_usable).max_by_key(preference) {
            self.solve(unknown, value);
        }
    }

    /// Where each positive factor of one product is at most its own factor of an equal product, none
    /// can be less, and the other factors of that product are 1. Gives those pairs.
    fn equal_factors(&self, [a, b]: [Vec<Dim>; 2]) -> Option<Vec<(Dim, Dim)>> {
        if a.len().max(b.len()) < 2 {
            return None;
        }
        self.pair_factors(&a, &b).or_else(|| self.pair_factors(&b, &a))
    }

    fn pair_factors(&self, smaller: &[Dim], larger: &[Dim]) -> Option<Vec<(Dim, Dim)>> {
        let mut unpaired = larger.to_vec();
        let mut pairs = Vec::new();
        for factor in smaller {
            // The product is positive, so no broadcast in it is 0.
            let is_partner = |other: &Dim| {
                let wider = other.broadcast_operands();
                let is_bounded = |own: &Dim| wider.iter().any(|wide| own.at_most(wide));
                self.is_positive(factor) && factor.broadcast_operands().iter().all(is_bounded)
            };
            let position = unpaired.iter().position(is_partner)?;
            pairs.push((factor.clone(), unpaired.remove(position)));
        }
        pairs.extend(unpaired.into_iter().map(|factor| (Dim::ONE, factor)));
        if larger.iter().all(Dim::is_non_negative) { Some(pairs) } else { None }
    }

    fn solve(&mut self, unknown: Dim, value: Dim) {
        self.learnt += 1;
        self.require_at_least(&value, unknown.bounds().0);
        if self.is_positive(&unknown) && !self.is_positive(&value) {
            self.require_by_standard(&value);
        }
        if unknown.as_call(Func::Broadcast).is_some() {
            let operands = unknown.broadcast_operands();
            let wider = value.broadcast_operands();
            for operand in operands.into_iter().filter(|operand| !wider.contains(operand)) {
                self.absorbed_by.entry(operand).or_default().push(wider.clone());
            }
        }
        self.solutions.insert(unknown, value);
    }
}
