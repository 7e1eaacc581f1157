//! Matches that follow from the form of the two graphs.

use graphlathe_ir::{AttrValue, Graph, NodeId, Op, Tensor, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::values::samples;
use super::{Evidence, Matching};

/// A weight of this many elements identifies its node.
const DISTINCTIVE: usize = 64;
/// How many nodes of one form are looked at, so that a value with very many readers costs no more.
const MOST_CANDIDATES: usize = 64;

#[derive(PartialEq, Eq, Hash)]
enum Operand {
    Absent,
    Constant(Vec<usize>),
    /// A value of `a`.
    Computed(ValueId),
}

/// Whether a node only passes its operand on, perhaps as another float type.
pub(crate) fn is_copy(graph: &Graph, node: NodeId) -> bool {
    let node = &graph[node];
    let is_float = |value: ValueId| graph[value].ty.dtype().is_some_and(|dtype| dtype.is_float());
    match node.op.id() {
        Op::Cast | Op::CastLike => node.operands().chain(node.results()).all(is_float),
        op => op == Op::Identity,
    }
}

/// The value that `value` is a copy or a cast of, or else itself.
pub(crate) fn through_copies(graph: &Graph, value: ValueId) -> ValueId {
    let source = |&value: &ValueId| {
        graph[graph.producer(value).filter(|&node| is_copy(graph, node))?].input(0)
    };
    // Bounded, since a graph that has not been verified may hold a cycle.
    std::iter::successors(Some(value), source).take(MOST_CANDIDATES).last().unwrap_or(value)
}

fn constant(graph: &Graph, value: ValueId) -> Option<Tensor> {
    graph.constant(through_copies(graph, value))
}

/// Whether two nodes have one operator and, subgraphs aside, the same attributes.
pub(crate) fn same_operator((a, of_a): (&Graph, NodeId), (b, of_b): (&Graph, NodeId)) -> bool {
    let (a, b) = (&a[of_a], &b[of_b]);
    let mut names = a.attributes().iter().chain(b.attributes()).map(|attribute| &attribute.name);
    let is_body = |value: Option<&AttrValue>| value.is_some_and(|value| !value.blocks().is_empty());
    (a.op.domain(), a.op.name()) == (b.op.domain(), b.op.name())
        && names.all(|name| a.attribute(name) == b.attribute(name) || is_body(a.attribute(name)))
}

/// Equal but for rounding, and for the odd element.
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
    let operand = |value: &Option<ValueId>| match value.map(|value| (value, constant(graph, value)))
    {
        None => Some(Operand::Absent),
        Some((_, Some(tensor))) => Some(Operand::Constant(tensor.shape().to_vec())),
        Some((value, None)) => resolve(value).map(Operand::Computed),
    };
    Some((graph[node].op.name(), graph[node].inputs().iter().map(operand).collect::<Option<_>>()?))
}

impl Matching<'_> {
    fn weights_agree(&self, node: NodeId, other: NodeId) -> bool {
        let (own, others) = (self.b[node].inputs(), self.a[other].inputs());
        let agree = |(own, other): (&Option<ValueId>, &Option<ValueId>)| match (
            own.and_then(|v| constant(self.b, v)),
            other.and_then(|v| constant(self.a, v)),
        ) {
            (Some(own), Some(other)) => are_alike(&other, &own),
            (own, other) => own.is_none() && other.is_none(),
        };
        own.len() == others.len() && own.iter().zip(others).all(agree)
    }

    fn is_twin(&self, node: NodeId, other: NodeId) -> bool {
        same_operator((self.a, other), (self.b, node)) && self.weights_agree(node, other)
    }

    /// Whether two nodes that were matched by name read other values, as when a numbering has shifted.
    pub fn has_doubts(&self) -> bool {
        let (a, b) = (self.a, self.b);
        let contradicts = |node: NodeId| {
            let named =
                b[node].output(0).filter(|&value| self.evidence(value) == Some(Evidence::Name))?;
            let other = a
                .producer(self.of(named)?)
                .filter(|&other| a[other].op.name() == b[node].op.name())?;
            let computed = |graph: &Graph, node: NodeId| {
                graph[node]
                    .operands()
                    .filter(|&value| constant(graph, value).is_none())
                    .collect_vec()
            };
            let read =
                computed(a, other).into_iter().map(|value| through_copies(a, value)).collect_vec();
            let mut own = computed(b, node).into_iter().filter_map(|value| self.of(value));
            own.find(|&value| !read.contains(&through_copies(a, value)))
        };
        b.nodes(Graph::MAIN).any(|node| contradicts(node).is_some())
    }

    fn match_results(&mut self, node: NodeId, other: NodeId) {
        for (&own, &other) in self.b[node].outputs().iter().zip(self.a[other].outputs()) {
            if let Some((own, other)) =
                own.zip(other).filter(|&(own, other)| self.may_match(own, other))
            {
                self.set(own, other, Evidence::Structure);
            }
        }
    }

    fn is_open(&self, node: NodeId) -> bool {
        self.b[node]
            .results()
            .any(|value| self.of(value).is_none() && constant(self.b, value).is_none())
    }

    /// Gives the result or the operand of a copy the match of the other.
    fn pass_through(&mut self, copy: NodeId) {
        let Some((from, to)) = self.b[copy].input(0).zip(self.b[copy].output(0)) else { return };
        match (self.of(from), self.of(to)) {
            (Some(counterpart), None) => self.set(to, counterpart, Evidence::Cast),
            (None, Some(counterpart)) if self.b.producer(from).is_some() => {
                self.set(from, through_copies(self.a, counterpart), Evidence::Cast)
            }
            _ => {}
        }
    }

    /// Matches nodes whose operands are matched. If `lenient`, their weights and attributes may differ.
    pub(super) fn follow_structure(&mut self, lenient: bool) {
        let (a, b) = (self.a, self.b);
        let nodes = b.walk();
        nodes
            .iter()
            .rev()
            .filter(|&&node| is_copy(b, node))
            .for_each(|&node| self.pass_through(node));
        let mut by_form = FxHashMap::<_, Vec<NodeId>>::default();
        if nodes.iter().any(|&node| self.is_open(node) && !is_copy(b, node)) {
            for node in a.walk() {
                let form = form(a, node, |value| Some(through_copies(a, value)));
                form.into_iter().for_each(|form| by_form.entry(form).or_default().push(node));
            }
        }
        for node in nodes {
            if !self.is_open(node) {
                continue;
            }
            let form = form(b, node, |value| Some(through_copies(a, self.of(value)?)));
            if let Some(other) =
                form.and_then(|form| self.choose(node, by_form.get(&form)?, lenient))
            {
                self.match_results(node, other);
            } else if is_copy(b, node) {
                self.pass_through(node);
            }
        }
    }

    fn choose(&self, node: NodeId, candidates: &[NodeId], lenient: bool) -> Option<NodeId> {
        let is_free =
            |other: &NodeId| self.a[*other].results().all(|value| !self.claimed[value.index()]);
        let free = candidates.iter().copied().filter(is_free).take(MOST_CANDIDATES);
        let mut all = free.clone().chain(candidates.iter().copied().take(MOST_CANDIDATES));
        all.find(|&other| self.is_twin(node, other)).or_else(|| {
            // The twin of a sibling, such as another projection of one value, is not to be had.
            let computed = self.b[node].operands().find(|&value| constant(self.b, value).is_none());
            let siblings =
                || computed.iter().flat_map(|&value| self.b.consumers(value)).take(MOST_CANDIDATES);
            let is_spoken_for = |other| siblings().any(|sibling| self.is_twin(sibling, other));
            free.filter(|_| lenient && !is_copy(self.b, node)).find(|&other| !is_spoken_for(other))
        })
    }

    /// Matches nodes that alone have the same large weights, wherever they stand.
    pub(super) fn anchor_at_weights(&mut self) {
        let (a, b) = (self.a, self.b);
        let key = |graph: &Graph, node: NodeId| {
            let mut weights = graph[node].operands().filter_map(|value| constant(graph, value));
            let weight = weights
                .find(|weight| weight.len() >= DISTINCTIVE)
                .filter(|_| !is_copy(graph, node))?;
            // Signs survive a change of precision.
            let signs = samples(&weight)?
                .iter()
                .fold(0u64, |bits, x| bits << 1 | u64::from(x.is_sign_negative()));
            Some((weight.shape().to_vec(), signs))
        };
        let by_key =
            a.walk().into_iter().filter_map(|node| Some((key(a, node)?, node))).into_group_map();
        for node in b.walk() {
            let candidates =
                key(b, node).filter(|_| self.is_open(node)).and_then(|key| by_key.get(&key));
            let twins = candidates
                .into_iter()
                .flatten()
                .take(MOST_CANDIDATES)
                .filter(|&&other| self.is_twin(node, other));
            if let Ok(&other) = twins.exactly_one().map_err(drop) {
                self.match_results(node, other);
            }
        }
    }

    /// Where matched values come from twins, matches the one operand of those that is still open.
    pub(super) fn follow_structure_back(&mut self) {
        let (a, b) = (self.a, self.b);
        for node in b.walk().into_iter().rev() {
            let other =
                b[node].output(0).and_then(|value| a.producer(through_copies(a, self.of(value)?)));
            if is_copy(b, node) {
                self.pass_through(node);
            } else if let Some(other) = other.filter(|&other| self.is_twin(node, other)) {
                let pairs = b[node].operands().zip(a[other].operands());
                let differs = |&(own, other): &(ValueId, ValueId)| {
                    constant(b, own).is_none()
                        && self.of(own).map(|v| through_copies(a, v))
                            != Some(through_copies(a, other))
                };
                if let Ok((own, other)) = pairs.filter(differs).exactly_one().map_err(drop)
                    && self.may_match(own, other)
                    && !self.claimed[other.index()]
                {
                    self.set(own, other, Evidence::Structure);
                }
            }
        }
    }
}
