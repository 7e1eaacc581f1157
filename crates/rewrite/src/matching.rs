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
        let node = graph.producer(value)?;
        let is_match = graph[node].kind() == op && graph[node].output(0) == Some(value);
        if is_match { Some(node) } else { None }
    }

    /// The only user of `value`, if that is a canonical `op` in the same block.
    fn only_used_by(&self, value: ValueId, op: Op) -> Option<NodeId> {
        let graph = self.graph();
        let node = graph.only_consumer(value)?;
        let is_match = graph[node].kind() == op && graph[node].block() == graph[value].block();
        if is_match { Some(node) } else { None }
    }

    /// `value` and the values that are computed from it, nearest first. The search goes at most
    /// `steps` nodes far, and only through operators that `passes` accepts.
    fn downstream(
        &self,
        value: ValueId,
        steps: usize,
        passes: impl Fn(Op) -> bool,
    ) -> Vec<ValueId> {
        let graph = self.graph();
        let mut found = IndexSet::from([value]);
        let mut level_start = 0;
        for _ in 0..steps {
            let level_end = found.len();
            for index in level_start..level_end {
                for user in graph.consumers(found[index]) {
                    if passes(graph[user].op.id()) {
                        found.extend(graph[user].results());
                    }
                }
            }
            level_start = level_end;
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

    /// The first `N` inputs of the `op` that makes `value`.
    fn operands_of<const N: usize>(&self, value: ValueId, op: Op) -> Option<[ValueId; N]> {
        self.operands(self.made_by(value, op)?).ok()
    }

    /// The two inputs of a commutative node, in both orders. Nothing if it has not just two.
    fn commuted(&self, node: NodeId) -> impl Iterator<Item = (ValueId, ValueId)> + use<Self> {
        let pair = match *self.graph()[node].inputs() {
            [Some(a), Some(b)] => Some([a, b]),
            _ => None,
        };
        pair.into_iter().flat_map(|[a, b]| [(a, b), (b, a)])
    }

    /// The input of a binary node that is not `one`.
    fn other_operand(&self, node: NodeId, one: ValueId) -> Option<ValueId> {
        let (_, other) = self.commuted(node).find(|&(first, _)| first == one)?;
        Some(other)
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
        let graph = self.graph();
        let (Some(a), Some(b)) = (graph[a].ty.shape(), graph[b].ty.shape()) else { return false };
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.same_as(b))
    }

    /// The elements of a small integer value, as far as they are known.
    fn elements(&self, value: ValueId) -> Option<Vec<Dim>> {
        match &self.graph()[value].contents {
            Some(contents) => Some(contents.to_vec()),
            None => Some(self.known_ints(value)?.into_iter().map(Dim::Fixed).collect()),
        }
    }

    /// The elements of an integer value that is constant or empty.
    fn known_ints(&self, value: ValueId) -> Option<Vec<i64>> {
        let graph = self.graph();
        if let Some(ints) = graph.ints(value) {
            return Some(ints);
        }
        let is_empty = graph[value].ty.shape()?.iter().any(|dim| dim.is(0));
        if is_empty { Some(Vec::new()) } else { None }
    }

    /// The elements of an integer input that is constant; `None` if the input is absent.
    fn constant_ints(&self, node: NodeId, input: usize) -> Rewrite<Option<Vec<i64>>> {
        let Some(value) = self.graph()[node].input(input) else { return Ok(None) };
        let ints = self.known_ints(value).or_decline("an input that must be constant is not")?;
        Ok(Some(ints))
    }
}

impl Matching for Graph {
    fn graph(&self) -> &Graph {
        self
    }
}
