//! The shapes that the fused Attention needs, and that its spelled-out form does not.
//!
//! Products and sums broadcast, and the operator does not. Where inference cannot show that this
//! makes no difference, the operands are expanded.

use graphlathe_ir::{DType, Dim, NodeId, Op, Source, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::reshape_to;
use graphlathe_rewrite::matchers::transposes::permutation;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

/// How many nodes an expansion of the batch is moved up through.
const MAX_HOIST: usize = 8;

/// All of one rank, with their lengths on the last axis but one.
#[derive(Clone, Copy)]
pub struct Operands {
    pub q: ValueId,
    pub k: ValueId,
    pub v: ValueId,
    pub mask: Option<ValueId>,
}

impl Operands {
    fn all(self) -> impl Iterator<Item = ValueId> {
        [self.q, self.k, self.v].into_iter().chain(self.mask)
    }

    /// Expands each operand that the products or the mask may broadcast, for a result of this shape.
    pub fn conformed(self, patch: &mut Patch<'_>, result: &[Dim]) -> Rewrite<Operands> {
        let length = result.len() - 2;
        let Operands { mut q, mut k, mut v, mask } = self;
        for x in [&mut q, &mut k, &mut v] {
            *x = self.expanded(patch, *x, 0, &result[0])?;
        }
        if result.len() == 4 {
            q = self.expanded(patch, q, 1, &result[1])?;
            let is_one_group = patch.shape(k)?[1].is(1) && patch.shape(v)?[1].is(1);
            if !is_one_group {
                k = self.expanded(patch, k, 1, &result[1])?;
                v = self.expanded(patch, v, 1, &result[1])?;
            }
        }
        q = self.expanded(patch, q, length, &result[length])?;
        let values = patch.shape(v)?[length].clone();
        k = self.expanded(patch, k, length, &values)?;
        Ok(Operands { q, k, v, mask })
    }

    fn expanded(
        self,
        patch: &mut Patch<'_>,
        x: ValueId,
        axis: usize,
        size: &Dim,
    ) -> Rewrite<ValueId> {
        let own = patch.shape(x)?[axis].clone();
        if own.same_as(size) {
            return Ok(x);
        }
        // A copy for each use would be made on every run, and not only on odd ones.
        ensure(
            !own.is(1),
            "an operand is shared along an axis that the operator does not broadcast",
        )?;
        let length = self.wider_size(patch, &own, axis, size)?;
        let expanded = match axis {
            0 => with_batch(patch, x, length, size, MAX_HOIST)?,
            _ => along(patch, x, axis, length)?,
        };
        ensure(patch.shape(expanded)?[axis].same_as(size), "its operands may be broadcast")?;
        Ok(expanded)
    }

    /// A vector that holds a size of the other operands with which `own` broadcasts to `size`.
    fn wider_size(
        self,
        patch: &mut Patch<'_>,
        own: &Dim,
        axis: usize,
        size: &Dim,
    ) -> Rewrite<ValueId> {
        let is_length = axis as i64 == patch.rank(self.q)? - 2;
        let mut sources = Vec::new();
        for x in self.all() {
            let other = patch.shape(x)?[axis].clone();
            let joined = own.broadcast(&other).map(|joined| patch.known_sizes().simplify(&joined));
            if other.same_as(size)
                || (!is_length && joined.is_some_and(|joined| joined.same_as(size)))
            {
                return Ok(size_upstream(patch, x, axis));
            }
            // Of the lengths, only those of the queries and the mask's rows broadcast.
            if !is_length || Some(x) == self.mask || x == self.q {
                sources.push(x);
            }
        }
        let mut probe = patch.number(Some(DType::F32), 0.0);
        for x in sources {
            probe = op!(patch, Expand(probe, size_upstream(patch, x, axis)));
        }
        Ok(op!(patch, Shape(probe)))
    }

    /// Whether the values are a cache that the model is given, for queries that it computes.
    pub fn read_a_cache(self, patch: &Patch<'_>) -> bool {
        let is_input = |x: ValueId| patch[x].source() == Source::Input;
        let appended = patch
            .made_by(self.v, Op::Concat)
            .is_some_and(|concat| patch[concat].operands().any(is_input));
        (is_input(self.v) || appended) && !is_input(self.q)
    }
}

/// The size of an axis of `x`. It is read from before the nodes that only lead to `x`, since later
/// rules take those into the operator.
pub fn size_upstream(patch: &mut Patch<'_>, mut x: ValueId, mut axis: usize) -> ValueId {
    let size = patch[x].ty.shape().map_or(Dim::Unknown, |shape| shape[axis].clone());
    let holder = |value: ValueId| {
        Some((value, patch[value].ty.shape()?.iter().position(|own| own.same_as(&size))?))
    };
    for _ in 0..2 * MAX_HOIST {
        let source = patch.producer(x).and_then(|node| patch[node].operands().find_map(holder));
        match source {
            Some(source) if !is_shared(patch, x) => (x, axis) = source,
            _ => break,
        }
    }
    patch.size(x, axis as i64)
}

/// The nodes of the patch itself replace those that read `x`, and so do not count.
fn is_shared(patch: &Patch<'_>, x: ValueId) -> bool {
    let users =
        patch.consumers(x).filter(|&user| !patch.is_new(user) && patch[user].kind() != Op::Shape);
    users.count() > 1 || patch.is_output(x)
}

/// `x` expanded along one axis, to the length that a vector holds.
fn along(patch: &mut Patch<'_>, x: ValueId, axis: usize, length: ValueId) -> Rewrite<ValueId> {
    let later = vec![1; patch.rank(x)? as usize - axis - 1];
    let shape = patch.emit(Op::Concat, vec![length.into(), later.into()], attrs![axis = 0]);
    Ok(op!(patch, Expand(x, shape)))
}

/// `x` with its first axis expanded to `size`. That is done before the projection that `x` comes
/// from, where queries, keys and values mostly have one source and so need it only once.
fn with_batch(
    patch: &mut Patch<'_>,
    x: ValueId,
    length: ValueId,
    size: &Dim,
    steps: usize,
) -> Rewrite<ValueId> {
    let step = patch.producer(x).and_then(|node| Some((node, batched_input(patch, node)?)));
    let (Some((node, input)), false, 1..) = (step, is_shared(patch, x), steps) else {
        return along(patch, x, 0, length);
    };
    let source = patch[node].input(input).or_no_match()?;
    let source = with_batch(patch, source, length, size, steps - 1)?;
    if patch[node].kind() != Op::Reshape {
        return Ok(patch.rebuild(node, &[(input, source)]));
    }
    let mut shape = patch.shape(x)?;
    shape[0] = size.clone();
    reshape_to(patch, source, &shape)
}

/// The one input of a node that has its batch, if the node treats each entry of that alike.
fn batched_input(patch: &Patch<'_>, id: NodeId) -> Option<usize> {
    let node = &patch[id];
    let shape = |value: ValueId| patch[value].ty.shape();
    let result = shape(node.output(0)?)?;
    let is_weight = |input: usize| {
        let tensor = node.input(input).and_then(|value| patch.constant(value));
        tensor.is_some_and(|tensor| tensor.shape().len() < result.len())
    };
    let input = match node.kind() {
        Op::Transpose if permutation(patch, id)?.first() == Some(&0) => 0,
        Op::Reshape
            if patch.ints(node.input(1)?)?.first() == Some(&0) && !node.flag("allowzero") =>
        {
            0
        }
        Op::Add | Op::Div | Op::MatMul | Op::Mul if is_weight(1) && result.len() > 2 => 0,
        Op::Add | Op::Mul if is_weight(0) => 1,
        _ => return None,
    };
    let source = shape(node.input(input)?)?;
    (source.len() > 2
        && source[0].same_as(&result[0])
        && node.block() == patch[node.input(input)?].block())
    .then_some(input)
}
