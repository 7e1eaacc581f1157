//! Matches that follow from the form of the two graphs.

use graphlathe_ir::{Graph, NodeId, Tensor, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::nodes::{constant, is_copy, same_operator, through_copies};
use super::pairs::{Evidence, Matching};
use super::sketch::samples;

/// A weight of this many elements identifies its node.
const DISTINCTIVE: usize = 64;
/// How many nodes of one form are looked at, so that a value with very many readers costs no more.
const MOST_CANDIDATES: usize = 64;

/// What two nodes must share, besides their operator and their operands, to be matched.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Strictness {
    /// Their attributes and their weights.
    EqualNodes,
    /// Only the shapes of their weights.
    SameForm,
}

#[derive(PartialEq, Eq, Hash)]
enum Operand {
    Absent,
    Constant(Vec<usize>),
    /// A value of `a`.
    Computed(ValueId),
}

/// Equal but for rounding, and for at most a quarter of the elements.
fn are_alike(a: &Tensor, b: &Tensor) -> bool {
    let (Some(of_a), Some(of_b)) = (samples(a), samples(b)) else { return a == b };
    let is_near = |(a, b): &(&f64, &f64)| a == b || (*a - *b).abs() <= 0.01 * a.abs() + 1e-7;
    a.shape() == b.shape() && 4 * of_a.iter().zip(&of_b).filter(is_near).count() >= 3 * of_a.len()
}

/// The operator and the operands of a node, if `resolve` knows them all.
fn form(
    graph: &Graph,
    node: NodeId,
    resolve: impl Fn(ValueId) -> Option<ValueId>,
) -> Option<(&str, Vec<Operand>)> {
    let operand = |value: &Option<ValueId>| {
        let Some(value) = *value else { return Some(Operand::Absent) };
        match constant(graph, value) {
            Some(tensor) => Some(Operand::Constant(tensor.shape().to_vec())),
            None => resolve(value).map(Operand::Computed),
        }
    };
    Some((graph[node].op.name(), graph[node].inputs().iter().map(operand).collect::<Option<_>>()?))
}

/// The shape and some signs of a node's first large weight. Signs survive a change of precision.
fn weight_key(graph: &Graph, node: NodeId) -> Option<(Vec<usize>, u64)> {
    if is_copy(graph, node) {
        return None;
    }
    let mut weights = graph[node].operands().filter_map(|value| constant(graph, value));
    let weight = weights.find(|weight| weight.len() >= DISTINCTIVE)?;
    let signs =
        samples(&weight)?.iter().fold(0, |bits, x| bits << 1 | u64::from(x.is_sign_negative()));
    Some((weight.shape().to_vec(), signs))
}

impl Matching<'_> {
    fn weights_agree(&self, node: NodeId, other: NodeId) -> bool {
        let own = self.b[node].inputs();
        let others = self.a[other].inputs();
        let agree = |(own, other): (&Option<ValueId>, &Option<ValueId>)| match (
            own.and_then(|v| constant(self.b, v)),
            other.and_then(|v| constant(self.a, v)),
        ) {
            (Some(own), Some(other)) => are_alike(&other, &own),
            (own, other) => own.is_none() && other.is_none(),
        };
        own.len() == others.len() && own.iter().zip(others).all(agree)
    }

    /// Whether `node` of `b` and `other` of `a` have the same operator, attributes and weights.
    fn are_equal(&self, node: NodeId, other: NodeId) -> bool {
        same_operator(&self.a[other], &self.b[node]) && self.weights_agree(node, other)
    }

    fn match_results(&mut self, node: NodeId, other: NodeId) {
        for (&own, &other) in self.b[node].outputs().iter().zip(self.a[other].outputs()) {
            if let (Some(own), Some(other)) = (own, other)
                && self.may_match(own, other)
            {
                self.set(own, other, Evidence::Structure);
            }
        }
    }

    fn has_unmatched_result(&self, node: NodeId) -> bool {
        let mut results = self.b[node].results();
        results.any(|value| self.of(value).is_none() && constant(self.b, value).is_none())
    }

    /// Gives the result or the operand of a copy the match of the other.
    fn pass_through(&mut self, copy: NodeId) {
        let (Some(from), Some(to)) = (self.b[copy].input(0), self.b[copy].output(0)) else {
            return;
        };
        match (self.of(from), self.of(to)) {
            (Some(counterpart), None) => self.set(to, counterpart, Evidence::Cast),
            (None, Some(counterpart)) if self.b.producer(from).is_some() => {
                self.set(from, through_copies(self.a, counterpart), Evidence::Cast)
            }
            _ => {}
        }
    }

    /// Matches nodes whose operands are matched.
    pub(super) fn follow_structure(&mut self, strictness: Strictness) {
        let Matching { a, b, .. } = *self;
        let nodes = b.walk();
        for &node in nodes.iter().rev() {
            if is_copy(b, node) {
                self.pass_through(node);
            }
        }
        let mut by_form = FxHashMap::<_, Vec<NodeId>>::default();
        if nodes.iter().any(|&node| self.has_unmatched_result(node) && !is_copy(b, node)) {
            for node in a.walk() {
                if let Some(form) = form(a, node, |value| Some(through_copies(a, value))) {
                    by_form.entry(form).or_default().push(node);
                }
            }
        }
        for node in nodes {
            if !self.has_unmatched_result(node) {
                continue;
            }
            if let Some(form) = form(b, node, |value| Some(through_copies(a, self.of(value)?)))
                && let Some(candidates) = by_form.get(&form)
                && let Some(other) = self.choose(node, candidates, strictness)
            {
                self.match_results(node, other);
            } else if is_copy(b, node) {
                self.pass_through(node);
            }
        }
    }

    /// The best of the nodes of `a` that have the form of `node`. Unclaimed ones come first.
    fn choose(
        &self,
        node: NodeId,
        candidates: &[NodeId],
        strictness: Strictness,
    ) -> Option<NodeId> {
        let is_free =
            |other: &NodeId| self.a[*other].results().all(|value| !self.is_claimed(value));
        let mut free = candidates.iter().copied().filter(is_free).take(MOST_CANDIDATES);
        let mut all = free.clone().chain(candidates.iter().copied().take(MOST_CANDIDATES));
        if let Some(equal) = all.find(|&other| self.are_equal(node, other)) {
            return Some(equal);
        }
        if strictness == Strictness::EqualNodes || is_copy(self.b, node) {
            return None;
        }
        // A candidate that equals a sibling, such as another projection of one value, is left for that.
        let computed = self.b[node].operands().find(|&value| constant(self.b, value).is_none());
        let siblings =
            || computed.iter().flat_map(|&value| self.b.consumers(value)).take(MOST_CANDIDATES);
        free.find(|&other| !siblings().any(|sibling| self.are_equal(sibling, other)))
    }

    /// Matches nodes that alone have the same large weights, wherever they stand.
    pub(super) fn match_by_weights(&mut self) {
        let Matching { a, b, .. } = *self;
        let by_key = a
            .walk()
            .into_iter()
            .filter_map(|node| Some((weight_key(a, node)?, node)))
            .into_group_map();
        for node in b.walk() {
            if !self.has_unmatched_result(node) {
                continue;
            }
            let Some(candidates) = weight_key(b, node).and_then(|key| by_key.get(&key)) else {
                continue;
            };
            let candidates = candidates.iter().take(MOST_CANDIDATES);
            let equal = candidates.filter(|&&other| self.are_equal(node, other));
            if let Ok(&other) = equal.exactly_one().map_err(drop) {
                self.match_results(node, other);
            }
        }
    }

    /// Where matched values come from equal nodes, matches the one operand of those that is left.
    pub(super) fn follow_structure_back(&mut self) {
        let Matching { a, b, .. } = *self;
        for node in b.walk().into_iter().rev() {
            if is_copy(b, node) {
                self.pass_through(node);
            } else if let Some(counterpart) = b[node].output(0).and_then(|value| self.of(value))
                && let Some(other) = a.producer(through_copies(a, counterpart))
                && self.are_equal(node, other)
            {
                self.match_last_operand(node, other);
            }
        }
    }

    fn match_last_operand(&mut self, node: NodeId, other: NodeId) {
        let Matching { a, b, .. } = *self;
        let is_left = |&(own, other): &(ValueId, ValueId)| {
            let counterpart = self.of(own).map(|value| through_copies(a, value));
            constant(b, own).is_none() && counterpart != Some(through_copies(a, other))
        };
        let pairs = b[node].operands().zip(a[other].operands());
        if let Ok((own, other)) = pairs.filter(is_left).exactly_one().map_err(drop)
            && self.may_match(own, other)
            && !self.is_claimed(other)
        {
            self.set(own, other, Evidence::Structure);
        }
    }
}
