//! Matches that follow from names, and from positions in the interface.

use graphlathe_ir::{Graph, NodeId, Port, Source, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::nodes::{constant, is_copy, through_copies};
use super::pairs::{Evidence, Matching};

/// With fewer shared names than this, they are believed.
const FEWEST_TO_JUDGE: usize = 8;

/// The name of the operator that computes a value, or what it is a copy of.
fn operator(graph: &Graph, value: ValueId) -> Option<&str> {
    Some(graph[graph.producer(through_copies(graph, value))?].op.name())
}

pub(super) fn is_named_and_computed(graph: &Graph, value: ValueId) -> bool {
    graph.constant(value).is_none() && !graph[value].name.is_empty()
}

/// All but the inputs that have a default.
fn required(graph: &Graph, ports: &[Port]) -> Vec<ValueId> {
    let values = ports.iter().map(Port::value);
    values.filter(|&v| graph[v].source() != Source::Input || graph[v].weight.is_none()).collect()
}

impl Matching<'_> {
    /// By name; and by position if as many are left on both sides.
    pub(super) fn match_ports(&mut self, of_a: &[Port], of_b: &[Port]) {
        let Matching { a, b, .. } = *self;
        let mut by_name: FxHashMap<_, _> =
            of_a.iter().map(|port| (&a[port.value()].name, port.value())).collect();
        for value in of_b.iter().map(Port::value) {
            if let Some(namesake) = by_name.remove(&b[value].name) {
                self.set(value, namesake, Evidence::Name);
            }
        }
        let mut left_a = required(a, of_a);
        left_a.retain(|&value| by_name.contains_key(&a[value].name));
        let mut left_b = required(b, of_b);
        left_b.retain(|&value| self.of(value).is_none());
        if left_a.len() == left_b.len() {
            for (value, counterpart) in left_b.into_iter().zip(left_a) {
                self.set(value, counterpart, Evidence::Position);
            }
        }
    }

    pub(super) fn match_names(&mut self) {
        let b = self.b;
        let pairs = self.namesakes();
        if self.are_coincidences(&pairs) {
            return;
        }
        let is_inner_result = |&value: &ValueId| {
            is_named_and_computed(b, value)
                && b.producer(value).is_some_and(|node| !is_copy(b, node))
                && !b.is_interface(value)
        };
        let matched = pairs.iter().filter(|(value, _)| !b.is_interface(*value)).count();
        self.names_hold = 2 * matched >= b.values().filter(is_inner_result).count();
        for (value, namesake) in pairs {
            self.set(value, namesake, Evidence::Name);
        }
    }

    /// Values of `b`, each with the value of `a` that has its name.
    fn namesakes(&self) -> Vec<(ValueId, ValueId)> {
        let Matching { a, b, .. } = *self;
        // Subgraphs may repeat a name, and then the first goes with the first.
        let mut by_name = a.values().map(|value| (&a[value].name, value)).into_group_map();
        for values in by_name.values_mut() {
            values.reverse();
        }
        let mut pairs = Vec::new();
        for value in b.values().filter(|&value| is_named_and_computed(b, value)) {
            let Some(namesake) = by_name.get_mut(&b[value].name).and_then(Vec::pop) else {
                continue;
            };
            // Under one name and one operator, another shape is a fault and not another quantity.
            if self.may_match(value, namesake) || operator(b, value) == operator(a, namesake) {
                pairs.push((value, namesake));
            }
        }
        pairs
    }

    /// Two exporters that number their values give one name to unrelated things. That shows in how
    /// few namesakes come from the same operator.
    pub(super) fn are_coincidences(&self, pairs: &[(ValueId, ValueId)]) -> bool {
        let mut count = 0;
        let mut agreeing = 0;
        for &(value, namesake) in pairs {
            if !self.b.is_interface(value)
                && let Some(own) = operator(self.b, value)
                && let Some(other) = operator(self.a, namesake)
            {
                count += 1;
                agreeing += usize::from(own == other);
            }
        }
        count >= FEWEST_TO_JUDGE && 3 * agreeing < count
    }

    /// Whether two nodes that were matched by name read other values, as when a numbering has shifted.
    pub fn has_doubtful_names(&self) -> bool {
        self.b.nodes(Graph::MAIN).any(|node| self.reads_other_values_than_namesake(node))
    }

    fn reads_other_values_than_namesake(&self, node: NodeId) -> bool {
        let Matching { a, b, .. } = *self;
        let Some(result) = b[node].output(0) else { return false };
        if self.evidence(result) != Some(Evidence::Name) {
            return false;
        }
        let Some(other) = self.of(result).and_then(|value| a.producer(value)) else { return false };
        if a[other].op.name() != b[node].op.name() {
            return false;
        }
        let others = a[other].operands().filter(|&value| constant(a, value).is_none());
        let others = others.map(|value| through_copies(a, value)).collect_vec();
        let own = b[node].operands().filter(|&value| constant(b, value).is_none());
        own.filter_map(|value| self.of(value))
            .any(|value| !others.contains(&through_copies(a, value)))
    }
}
