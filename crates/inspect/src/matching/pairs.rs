//! The matches that have been found so far.

use graphlathe_ir::{Graph, ValueId, ValueTable};

/// What a match rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Evidence {
    /// The two have one name.
    Name,
    /// They are inputs or outputs at the same position.
    Position,
    /// One is a cast or a copy of a matched value.
    Cast,
    /// The same operator makes them from matched operands, or with the same weights.
    Structure,
    /// They had the same elements on a run.
    Values,
}

/// A value of `a`, and why a value of `b` is taken to stand for it.
#[derive(Clone, Copy)]
struct Counterpart {
    value: ValueId,
    evidence: Evidence,
}

pub(crate) struct Matching<'a> {
    pub a: &'a Graph,
    pub b: &'a Graph,
    /// By the values of `b`.
    counterparts: ValueTable<Option<Counterpart>>,
    /// The values of `a` that some value of `b` has been matched with.
    claimed: ValueTable<bool>,
    /// The values of `b` that are known to stand for none of `a`.
    excluded: ValueTable<bool>,
    /// Whether most values were matched by name. Those that were not are then new, not renamed.
    pub names_hold: bool,
}

impl<'a> Matching<'a> {
    pub(super) fn empty(a: &'a Graph, b: &'a Graph) -> Matching<'a> {
        Matching {
            a,
            b,
            counterparts: ValueTable::default(),
            claimed: ValueTable::default(),
            excluded: ValueTable::default(),
            names_hold: false,
        }
    }

    /// The value of `a` that `value` of `b` stands for.
    pub fn of(&self, value: ValueId) -> Option<ValueId> {
        Some(self.counterparts[value]?.value)
    }

    pub fn evidence(&self, value: ValueId) -> Option<Evidence> {
        Some(self.counterparts[value]?.evidence)
    }

    pub(super) fn is_claimed(&self, value_of_a: ValueId) -> bool {
        self.claimed[value_of_a]
    }

    /// Does nothing if `value` has a match already, or is excluded.
    pub(super) fn set(&mut self, value: ValueId, counterpart: ValueId, evidence: Evidence) {
        if self.of(value).is_none() && !self.excluded[value] {
            self.counterparts[value] = Some(Counterpart { value: counterpart, evidence });
            self.claimed[counterpart] = true;
        }
    }

    /// Keeps `value` from getting a match, unless it has one.
    pub(super) fn exclude(&mut self, value: ValueId) {
        self.excluded[value] = true;
    }

    pub(super) fn unset(&mut self, value: ValueId) {
        self.counterparts[value] = None;
    }

    /// Whether the types allow it. Floats of any width are alike.
    pub(super) fn may_match(&self, value: ValueId, counterpart: ValueId) -> bool {
        let own = &self.b[value].ty;
        let other = &self.a[counterpart].ty;
        match (own.dtype(), other.dtype()) {
            (Some(dtype), Some(others)) if dtype.is_float() && others.is_float() => {
                !own.conflicts_with(&other.with_dtype(dtype))
            }
            _ => !own.conflicts_with(other),
        }
    }

    /// The results of `b`'s nodes that have no match.
    pub fn unmatched(&self) -> impl Iterator<Item = ValueId> {
        let b = self.b;
        let results = b.nodes(Graph::MAIN).flat_map(|node| b[node].results());
        results.filter(|&value| self.of(value).is_none() && b.constant(value).is_none())
    }
}
