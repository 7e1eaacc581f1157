//! Finds, for each value of one graph, the value of another that it stands for.
//!
//! The evidence is taken from the strongest down: the interface, names, equal structure with equal
//! weights, equal values on a run, and at last structure alone.

mod structure;
mod values;

use graphlathe_ir::{Graph, Port, Source, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashMap;

pub(crate) use structure::{is_copy, same_operator, through_copies};
pub(crate) use values::Sketch;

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

pub(crate) struct Matching<'a> {
    pub a: &'a Graph,
    pub b: &'a Graph,
    /// By the values of `b`.
    counterparts: Vec<Option<(ValueId, Evidence)>>,
    /// By the values of `a`.
    claimed: Vec<bool>,
    /// Whether most values were matched by name. Those that were not are then new, not renamed.
    pub names_hold: bool,
}

impl<'a> Matching<'a> {
    /// The matches that need neither a run nor a guess.
    pub fn new(a: &'a Graph, b: &'a Graph) -> Matching<'a> {
        let (counterparts, claimed) =
            (vec![None; b.value_capacity()], vec![false; a.value_capacity()]);
        let mut matching = Matching { a, b, counterparts, claimed, names_hold: false };
        matching.match_ports(a.inputs(), b.inputs());
        matching.match_ports(a.outputs(), b.outputs());
        matching.match_names();
        matching.follow_structure(false);
        matching
    }

    /// The value of `a` that `value` of `b` stands for.
    pub fn of(&self, value: ValueId) -> Option<ValueId> {
        Some(self.counterparts[value.index()]?.0)
    }

    pub fn evidence(&self, value: ValueId) -> Option<Evidence> {
        Some(self.counterparts[value.index()]?.1)
    }

    /// The first match of a value holds.
    fn set(&mut self, value: ValueId, counterpart: ValueId, evidence: Evidence) {
        if self.of(value).is_none() {
            self.counterparts[value.index()] = Some((counterpart, evidence));
            self.claimed[counterpart.index()] = true;
        }
    }

    /// By name; and by position if as many are left on both sides.
    fn match_ports(&mut self, of_a: &[Port], of_b: &[Port]) {
        let (a, b) = (self.a, self.b);
        let required = |graph: &Graph, ports: &[Port]| {
            let values = ports.iter().map(Port::value);
            values
                .filter(|&v| graph[v].source() != Source::Input || graph[v].weight.is_none())
                .collect_vec()
        };
        let mut named: FxHashMap<_, _> =
            of_a.iter().map(|port| (&a[port.value()].name, port.value())).collect();
        for value in of_b.iter().map(Port::value) {
            named
                .remove(&b[value].name)
                .into_iter()
                .for_each(|same| self.set(value, same, Evidence::Name));
        }
        let (mut left_a, mut left_b) = (required(a, of_a), required(b, of_b));
        left_a.retain(|&value| named.contains_key(&a[value].name));
        left_b.retain(|&value| self.of(value).is_none());
        if left_a.len() == left_b.len() {
            left_b.into_iter().zip(left_a).for_each(|(b, a)| self.set(b, a, Evidence::Position));
        }
    }

    fn match_names(&mut self) {
        let (a, b) = (self.a, self.b);
        // Subgraphs may repeat a name, and then the first goes with the first.
        let mut named = a.values().map(|value| (&a[value].name, value)).into_group_map();
        named.values_mut().for_each(|values| values.reverse());
        let computed = |value: &ValueId| b.constant(*value).is_none() && !b[*value].name.is_empty();
        let pairs = b
            .values()
            .filter(computed)
            .filter_map(|value| Some((value, named.get_mut(&b[value].name)?.pop()?)));
        let operator = |graph: &'a Graph, value| {
            Some(graph[graph.producer(through_copies(graph, value))?].op.name())
        };
        // Under one name and one operator, another shape is a fault and not another quantity.
        let is_plausible = |&(value, same): &_| {
            self.may_match(value, same) || operator(b, value) == operator(a, same)
        };
        let pairs = pairs.filter(is_plausible).collect_vec();
        // Two exporters that number their values give one name to unrelated things.
        let inner = pairs.iter().filter(|(value, _)| !b.is_interface(*value));
        let operators = inner
            .filter_map(|&(value, same)| operator(b, value).zip(operator(a, same)))
            .collect_vec();
        if operators.len() < FEWEST_TO_JUDGE
            || 3 * operators.iter().filter(|(b, a)| a == b).count() >= operators.len()
        {
            let made = b
                .values()
                .filter(computed)
                .filter(|&v| b.producer(v).is_some_and(|node| !is_copy(b, node)));
            let is_inner = |value: &ValueId| !b.is_interface(*value);
            self.names_hold = 2 * pairs.iter().map(|pair| pair.0).filter(is_inner).count()
                >= made.filter(is_inner).count();
            pairs.into_iter().for_each(|(value, same)| self.set(value, same, Evidence::Name));
        }
    }

    /// Whether the types allow it. Floats of any width are alike.
    fn may_match(&self, value: ValueId, counterpart: ValueId) -> bool {
        let (own, other) = (&self.b[value].ty, &self.a[counterpart].ty);
        match own
            .dtype()
            .filter(|own| own.is_float() && other.dtype().is_some_and(|other| other.is_float()))
        {
            Some(dtype) => !own.conflicts_with(&other.with_dtype(dtype)),
            None => !own.conflicts_with(other),
        }
    }

    /// The results of `b`'s nodes that have no match.
    pub fn unmatched(&self) -> impl Iterator<Item = ValueId> {
        let b = self.b;
        let results = b.nodes(Graph::MAIN).flat_map(|node| b[node].results());
        results.filter(|&value| self.of(value).is_none() && b.constant(value).is_none())
    }

    /// Where names have failed, takes nodes of the same form for each other even if their weights differ.
    pub fn guess_the_rest(&mut self) {
        self.anchor_at_weights();
        self.follow_structure(false);
        self.follow_structure_back();
        self.follow_structure(true);
    }
}

/// With fewer shared names than this, they are believed.
const FEWEST_TO_JUDGE: usize = 8;
