//! The shapes that the fused Attention needs, and that its decomposed form does not.
//!
//! Products and sums broadcast, and the operator does not. Where inference cannot show that this
//! makes no difference, the operands are expanded.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, Source, ValueId, op};
use graphlathe_rewrite::matchers::reshapes::reshape_to;
use graphlathe_rewrite::matchers::transposes::permutation;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

/// How many nodes an expansion of the batch is moved up through.
const MAX_HOIST: usize = 8;

const BATCH_AXIS: usize = 0;
/// Only at rank 4.
const HEADS_AXIS: usize = 1;

/// All of one rank, with their lengths on the last axis but one.
#[derive(Clone, Copy)]
pub struct Operands {
    pub q: ValueId,
    pub k: ValueId,
    pub v: ValueId,
    pub mask: Option<ValueId>,
}

impl Operands {
    /// Expands each operand that the products or the mask may broadcast, for a result of this shape.
    pub fn expanded_for(self, patch: &mut Patch<'_>, result: &[Dim]) -> Rewrite<Operands> {
        let Operands { mut q, mut k, mut v, mask } = self;
        for x in [&mut q, &mut k, &mut v] {
            *x = self.fit(patch, *x, BATCH_AXIS, &result[BATCH_AXIS])?;
        }
        if result.len() == 4 {
            let heads = &result[HEADS_AXIS];
            q = self.fit(patch, q, HEADS_AXIS, heads)?;
            // The operator shares one head of keys and values among all heads of queries.
            let is_one_group =
                patch.shape(k)?[HEADS_AXIS].is(1) && patch.shape(v)?[HEADS_AXIS].is(1);
            if !is_one_group {
                k = self.fit(patch, k, HEADS_AXIS, heads)?;
                v = self.fit(patch, v, HEADS_AXIS, heads)?;
            }
        }
        let length_axis = result.len() - 2;
        q = self.fit(patch, q, length_axis, &result[length_axis])?;
        let length_of_values = patch.shape(v)?[length_axis].clone();
        k = self.fit(patch, k, length_axis, &length_of_values)?;
        Ok(Operands { q, k, v, mask })
    }

    /// `x` with provably `size` on `axis`.
    fn fit(self, patch: &mut Patch<'_>, x: ValueId, axis: usize, size: &Dim) -> Rewrite<ValueId> {
        let own = patch.shape(x)?[axis].clone();
        if own.same_as(size) {
            return Ok(x);
        }
        // A size that is only not known to agree rarely needs a copy. A 1 needs one on every run.
        let reason = "an operand is shared along an axis that the operator does not broadcast";
        ensure(!own.is(1), reason)?;
        let target = self.size_to_expand_to(patch, &own, axis, size)?;
        let expanded = match axis {
            BATCH_AXIS => expand_batch(patch, x, target, size, MAX_HOIST)?,
            _ => expand(patch, x, axis, target)?,
        };
        ensure(patch.shape(expanded)?[axis].same_as(size), "its operands may be broadcast")?;
        Ok(expanded)
    }

    /// A vector that holds a size with which `own` broadcasts to `size`, read from the operands.
    fn size_to_expand_to(
        self,
        patch: &mut Patch<'_>,
        own: &Dim,
        axis: usize,
        size: &Dim,
    ) -> Rewrite<ValueId> {
        let is_length = axis as i64 == patch.rank(self.q)? - 2;
        let mut sources = Vec::new();
        for x in [self.q, self.k, self.v].into_iter().chain(self.mask) {
            let other = patch.shape(x)?[axis].clone();
            let broadcasts_to_size = own
                .broadcast(&other)
                .is_some_and(|joined| patch.known_sizes().simplify(&joined).same_as(size));
            if other.same_as(size) || (!is_length && broadcasts_to_size) {
                return Ok(size_upstream(patch, x, axis));
            }
            // Of the lengths, only those of the queries and the mask's rows broadcast.
            if !is_length || Some(x) == self.mask || x == self.q {
                sources.push(x);
            }
        }
        // No one operand has the size, so a scalar is broadcast to each in turn and then measured.
        let mut probe = patch.number(Some(DType::F32), 0.0);
        for x in sources {
            probe = op!(patch, Expand(probe, size_upstream(patch, x, axis)));
        }
        Ok(op!(patch, Shape(probe)))
    }

    /// Whether the values are a cache that the model is given, for queries that it computes.
    pub fn read_a_cache(self, graph: &Graph) -> bool {
        let is_input = |x: ValueId| graph[x].source() == Source::Input;
        let extends_an_input = graph
            .made_by(self.v, Op::Concat)
            .is_some_and(|concat| graph[concat].operands().any(is_input));
        (is_input(self.v) || extends_an_input) && !is_input(self.q)
    }
}

/// The size of an axis of `x`, as a vector. It is read from before the nodes that only lead to `x`,
/// since later rules take those into the operator.
pub fn size_upstream(patch: &mut Patch<'_>, mut x: ValueId, mut axis: usize) -> ValueId {
    let size = patch[x].ty.shape().map_or(Dim::Unknown, |shape| shape[axis].clone());
    let axis_of_that_size =
        |value: ValueId| patch[value].ty.shape()?.iter().position(|own| own.same_as(&size));
    for _ in 0..2 * MAX_HOIST {
        let Some(node) = patch.producer(x) else { break };
        let source =
            patch[node].operands().find_map(|value| Some((value, axis_of_that_size(value)?)));
        let Some((operand, its_axis)) = source else { break };
        if is_shared(patch, x) {
            break;
        }
        x = operand;
        axis = its_axis;
    }
    patch.size(x, axis as i64)
}

/// Whether the data of `x` is read in more than one place. The nodes of the patch itself replace
/// those that read `x`, and so do not count.
fn is_shared(patch: &Patch<'_>, x: ValueId) -> bool {
    let users =
        patch.consumers(x).filter(|&user| !patch.is_new(user) && patch[user].kind() != Op::Shape);
    users.count() > 1 || patch.is_output(x)
}

/// `x` expanded along one axis, to the size that the vector `target` holds.
fn expand(patch: &mut Patch<'_>, x: ValueId, axis: usize, target: ValueId) -> Rewrite<ValueId> {
    let later_axes = vec![1; patch.rank(x)? as usize - axis - 1];
    let shape = op!(patch, Concat(target, later_axes; axis = 0));
    Ok(op!(patch, Expand(x, shape)))
}

/// `x` with its first axis expanded to `target`, which makes it `size`. That is done up to `steps`
/// nodes earlier: before their projections, queries, keys and values mostly have one source, and so
/// need it only once.
fn expand_batch(
    patch: &mut Patch<'_>,
    x: ValueId,
    target: ValueId,
    size: &Dim,
    steps: usize,
) -> Rewrite<ValueId> {
    if steps > 0
        && let Some(node) = patch.producer(x)
        && let Some(input) = batched_input(patch, node)
        && !is_shared(patch, x)
    {
        let source = patch[node].input(input).or_no_match()?;
        let source = expand_batch(patch, source, target, size, steps - 1)?;
        if patch[node].kind() != Op::Reshape {
            return Ok(patch.rebuild(node, &[(input, source)]));
        }
        let mut shape = patch.shape(x)?;
        shape[BATCH_AXIS] = size.clone();
        return reshape_to(patch, source, &shape);
    }
    expand(patch, x, BATCH_AXIS, target)
}

/// The position of the one input that has the node's batch, if the node treats all entries alike.
fn batched_input(graph: &Graph, id: NodeId) -> Option<usize> {
    let node = &graph[id];
    let result = graph[node.output(0)?].ty.shape()?;
    let is_weight = |input: usize| {
        let tensor = node.input(input).and_then(|value| graph.constant(value));
        tensor.is_some_and(|tensor| tensor.shape().len() < result.len())
    };
    let input = match node.kind() {
        Op::Transpose if permutation(graph, id)?.starts_with(&[0]) => 0,
        Op::Reshape if graph.ints(node.input(1)?)?.starts_with(&[0]) && !node.flag("allowzero") => {
            0
        }
        Op::Add | Op::Div | Op::MatMul | Op::Mul if is_weight(1) && result.len() > 2 => 0,
        Op::Add | Op::Mul if is_weight(0) => 1,
        _ => return None,
    };
    let source = &graph[node.input(input)?];
    let shape = source.ty.shape()?;
    let has_the_batch = shape.len() > 2 && shape[BATCH_AXIS].same_as(&result[BATCH_AXIS]);
    if has_the_batch && source.block() == node.block() { Some(input) } else { None }
}
