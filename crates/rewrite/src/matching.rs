//! The questions that rules ask of a graph.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, ValueId};
use indexmap::IndexSet;

use crate::decline::{OrDecline, Rewrite};

/// Questions for a [`Graph`], and so for a [`Patch`](crate::Patch). Those that give a [`Rewrite`]
/// end the rule by `?`.
pub trait Matching {
    /// The graph that is asked.
    fn graph(&self) -> &Graph;

    /// The node that makes `value` as its first result, if that is a canonical `op`.
    fn made_by(&self, value: ValueId, op: Op) -> Option<NodeId> {
        let graph = self.graph();
        graph
            .producer(value)
            .filter(|&node| graph[node].kind() == op && graph[node].output(0) == Some(value))
    }

    /// The only user of `value`, if that is a canonical `op`.
    fn only_used_by(&self, value: ValueId, op: Op) -> Option<NodeId> {
        let graph = self.graph();
        graph
            .only_consumer(value)
            .filter(|&node| graph[node].kind() == op && graph[node].block() == graph[value].block())
    }

    /// `value`, and each value that up to `steps` operators in a row that `passes` accepts make from it.
    fn downstream(
        &self,
        value: ValueId,
        steps: usize,
        passes: impl Fn(Op) -> bool,
    ) -> Vec<ValueId> {
        let graph = self.graph();
        let mut found = IndexSet::from([value]);
        let mut done = 0;
        for _ in 0..steps {
            let level: Vec<ValueId> = found.iter().skip(done).copied().collect();
            done = found.len();
            let users = level.into_iter().flat_map(|value| graph.consumers(value));
            let passing = users.filter(|&user| passes(graph[user].op.id()));
            found.extend(passing.flat_map(|user| graph[user].results()));
        }
        found.into_iter().collect()
    }

    /// The first `N` inputs, which must be present.
    fn operands<const N: usize>(&self, node: NodeId) -> Rewrite<[ValueId; N]> {
        let node = &self.graph()[node];
        let mut operands = [node.operands().next().or_no_match()?; N];
        for (index, operand) in operands.iter_mut().enumerate() {
            *operand = node.input(index).or_no_match()?;
        }
        Ok(operands)
    }

    /// The two inputs of a commutative node, in both orders.
    fn commuted(&self, node: NodeId) -> impl Iterator<Item = (ValueId, ValueId)> + use<Self> {
        let pair = self.operands::<2>(node).ok().filter(|_| self.graph()[node].inputs().len() == 2);
        pair.into_iter().flat_map(|[a, b]| [(a, b), (b, a)])
    }

    /// The input of a binary node that is not `one`.
    fn other_operand(&self, node: NodeId, one: ValueId) -> Option<ValueId> {
        self.commuted(node).find_map(|(a, b)| (a == one).then_some(b))
    }

    /// The first result, which must be present.
    fn result(&self, node: NodeId) -> Rewrite<ValueId> {
        self.graph()[node].output(0).or_no_match()
    }

    /// Whether a node's result at `index` is needed.
    fn uses_result(&self, node: NodeId, index: usize) -> bool {
        let graph = self.graph();
        graph[node].output(index).is_some_and(|value| !graph[value].uses().is_empty())
    }

    /// The value of a constant with one element.
    fn item(&self, value: ValueId) -> Option<f64> {
        self.graph().constant(value)?.item()
    }

    /// The element type of a tensor; declines if it is unknown.
    fn dtype(&self, value: ValueId) -> Rewrite<DType> {
        self.graph()[value].ty.dtype().or_decline("an element type is unknown")
    }

    /// The shape of a tensor, whose axes may be symbolic or unknown; declines if the rank is
    /// unknown.
    fn shape(&self, value: ValueId) -> Rewrite<Vec<Dim>> {
        self.graph()[value].ty.shape().map(<[Dim]>::to_vec).or_decline("a rank is unknown")
    }

    /// The rank of a tensor; declines if it is unknown.
    fn rank(&self, value: ValueId) -> Rewrite<i64> {
        self.graph()[value].ty.rank().map(|rank| rank as i64).or_decline("a rank is unknown")
    }

    /// An axis of `value`, counted from the front.
    fn axis(&self, value: ValueId, axis: i64) -> Rewrite<i64> {
        Ok(if axis < 0 { axis + self.rank(value)? } else { axis })
    }

    /// Whether the two provably have one shape.
    fn same_shape(&self, a: ValueId, b: ValueId) -> bool {
        let shapes = self.graph()[a].ty.shape().zip(self.graph()[b].ty.shape());
        shapes
            .is_some_and(|(a, b)| a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.same_as(b)))
    }

    /// The elements of a small integer value, as far as they are known.
    fn elements(&self, value: ValueId) -> Option<Vec<Dim>> {
        let constant = || Some(self.known_ints(value)?.into_iter().map(Dim::Fixed).collect());
        self.graph()[value].contents.as_deref().map(<[Dim]>::to_vec).or_else(constant)
    }

    /// The elements of an integer value that is constant or empty.
    fn known_ints(&self, value: ValueId) -> Option<Vec<i64>> {
        let empty = || self.graph()[value].ty.shape()?.iter().any(|dim| dim.is(0)).then(Vec::new);
        self.graph().ints(value).or_else(empty)
    }

    /// The elements of an integer input that is constant; `None` if the input is absent.
    fn constant_ints(&self, node: NodeId, input: usize) -> Rewrite<Option<Vec<i64>>> {
        let ints =
            |value| self.known_ints(value).or_decline("an input that must be constant is not");
        self.graph()[node].input(input).map(ints).transpose()
    }
}

impl Matching for Graph {
    fn graph(&self) -> &Graph {
        self
    }
}
