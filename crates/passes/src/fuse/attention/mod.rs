//! `softmax(q · k * scale + mask) · v` as Attention.
//!
//! `scores` matches; `mask` and `operands` give the operator what it needs to compute the same.
//! The rules of `inputs` then move more of the surrounding work into the fused node.

pub mod inputs;
mod mask;
mod operands;
mod scores;

use graphlathe_ir::{DType, Graph, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::matchers::transposes::{swap_last, transposed};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure};

use super::attention_empty::may_be_empty;
use mask::Mask;
use operands::Operands;
use scores::{Scores, Weights};

pub const RULES: &[Rule] = &[Rule { name: "attention", roots: &[Op::MatMul], rewrite }];

fn rewrite(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let attention = Attention::find(patch, root)?;
    attention.check(patch)?;
    attention.fuse(patch)
}

/// A decomposed attention.
struct Attention {
    scores: Scores,
    weights: Weights,
    v: ValueId,
    /// The product of the weights and the values.
    result: ValueId,
    /// Models with channels first compute the transposed result, as `v' · weights'`.
    is_transposed: bool,
    /// That of the weights.
    rank: usize,
    /// That of the values.
    dtype: DType,
    /// The matched nodes, without the root.
    inner: Vec<NodeId>,
}

impl Attention {
    /// Matches back from the MatMul that gives the result.
    fn find(patch: &mut Patch<'_>, root: NodeId) -> Rewrite<Attention> {
        let [left, right] = patch.operands(root)?;
        let mut inner = Vec::new();
        let transposed_weights = transposed_softmax(patch, right);
        let is_transposed = transposed_weights.is_some();
        if is_transposed {
            inner.extend(patch.producer(right));
        }
        let weights_value = transposed_weights.unwrap_or(left);
        let weights = Weights::read(patch, weights_value, &mut inner).or_no_match()?;
        let rank = patch.rank(weights_value)? as usize;
        let v =
            if is_transposed { op!(patch, Transpose(left; perm = swap_last(rank))) } else { right };
        let dtype = patch.dtype(v)?;

        let [masked] = patch.operands(weights.softmax)?;
        let axis = patch.axis(masked, patch[weights.softmax].int("axis").or_no_match()?)?;
        ensure(axis == patch.rank(masked)? - 1, "its Softmax is not over the keys")?;
        let scores = Scores::read(patch, masked, &mut inner)
            .or_decline("its scores are not a scaled and masked product")?;
        let result = patch.result(root)?;
        Ok(Attention { scores, weights, v, result, is_transposed, rank, dtype, inner })
    }

    fn check(&self, patch: &Patch<'_>) -> Rewrite {
        let Attention { v, result, rank, dtype, .. } = *self;
        let Scores { q, keys, scale, cap, .. } = self.scores;
        let is_supported = dtype != DType::F64 && patch.dtype(q)? == dtype;
        ensure(is_supported, "runtimes have no Attention for its types")?;
        patch.require(Op::Attention, dtype)?;
        let is_positive =
            scale > 0.0 && (scale as f32).is_normal() && cap.is_none_or(|cap| cap > 0.0);
        ensure(is_positive, "its scale is not positive")?;
        ensure([q, keys, v].iter().any(|&x| patch.constant(x).is_none()), "it is constant")?;
        let ranks_agree = [q, keys, v, result].iter().all(|&x| patch[x].ty.rank() == Some(rank));
        ensure(ranks_agree && matches!(rank, 3 | 4), "its operands do not all have rank 3 or 4")?;
        // The inference of `onnx` makes 0 of an unknown width, and runtimes size buffers by that.
        let has_width = patch.shape(v)?.last().is_some_and(|width| width.fixed().is_some());
        ensure(rank == 4 || has_width, "its values have rank 3 and no fixed width")?;
        patch.may_round_otherwise(v, result, Visible::LAST_DIGIT)
    }

    fn fuse(self, patch: &mut Patch<'_>) -> Rewrite {
        for &node in &self.inner {
            patch.absorb(node);
        }
        let Operands { q, k, v, mask } = self.operands(patch)?;
        let mut attributes = attrs![scale = self.scores.scale as f32];
        if let Some(cap) = self.scores.cap {
            attributes.extend(attrs![softcap = cap as f32]);
        }
        if self.rank == 3 {
            attributes.extend(attrs![q_num_heads = 1, kv_num_heads = 1]);
        }
        let inputs = vec![q.into(), k.into(), v.into(), mask.into()];
        let mut fused = patch.emit(Op::Attention, inputs, attributes);
        if self.is_transposed {
            fused = op!(patch, Transpose(fused; perm = swap_last(self.rank)));
        }
        patch.finish(fused)
    }

    /// Builds the inputs of the fused node.
    fn operands(&self, patch: &mut Patch<'_>) -> Rewrite<Operands> {
        let Scores { q, keys, .. } = self.scores;
        let k = op!(patch, Transpose(keys; perm = swap_last(self.rank)));
        let mask = Mask::of(patch, &self.scores, self.weights.zeroes_nan)?;
        let matched = Operands { q, k, v: self.v, mask: mask.map(|mask| mask.value) };

        let mut shape = patch.shape(self.result)?;
        if self.is_transposed {
            shape.swap(self.rank - 2, self.rank - 1);
        }
        let expanded = matched.expanded_for(patch, &shape)?;
        // A step of generation has few queries, so fusing saves less than copying its cache costs.
        let copies_values =
            expanded.v != matched.v || may_be_empty(patch, [expanded.q, expanded.k, expanded.v])?;
        let copies_cache = copies_values && matched.read_a_cache(patch);
        ensure(!copies_cache, "its cache would have to be copied")?;
        match mask {
            Some(mask) => mask.adapt_operands(patch, expanded),
            None => Ok(expanded),
        }
    }
}

/// The result of a Softmax, if `value` is that with its last two axes swapped.
fn transposed_softmax(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let (weights, order) = transposed(graph, value)?;
    graph.made_by(weights, Op::Softmax)?;
    if order == swap_last(order.len()) { Some(weights) } else { None }
}
