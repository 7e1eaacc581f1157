//! Canonical operators spelled out in simpler canonical ones, for any target that lacks them.
//!
//! A decomposition knows nothing of versions: what it emits is decomposed further if need be.

mod activations;
mod arguments;
mod attention;
mod caches;
mod contrib;
mod einsum;
mod elementwise;
mod norms;
mod pooling;
mod recurrent;
mod reductions;
mod scatter;
mod tensors;
pub mod twins;

use graphlathe_ir::{DType, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::matchers::transposes::swap_last;
use graphlathe_rewrite::{Matching, Patch, Rewrite, Rule, matches};

pub use arguments::{fixed_parts, split_as_slices};
pub use norms::standardize;
pub use recurrent::unroll;

pub const RULE: Rule = Rule { name: "decompose", roots: &[], rewrite: decompose };
/// Only for what the target lacks even in f32, whose parts may then take a low precision.
pub const MISSING: Rule = Rule {
    rewrite: |patch, node| {
        matches(patch.legality.lacks(patch[node].kind(), DType::F32))?;
        decompose(patch, node)
    },
    ..RULE
};

fn decompose(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    if patch.legality.target().rejects_contrib(&patch[node]) {
        return contrib::spell_out(patch, node);
    }
    matches(!crate::versions::is_native(patch, node, patch.legality))?;
    if let Some(wide) = elementwise::wider_type(patch, node) {
        return elementwise::in_wider_type(patch, node, wide);
    }
    spell_out(patch, node)
}

/// Replaces a node by simpler ones, whether or not the target has it.
pub fn spell_out(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let rule = match patch[node].kind() {
        Op::Celu
        | Op::Elu
        | Op::Selu
        | Op::GeGLU
        | Op::Gelu
        | Op::HardSwish
        | Op::Mish
        | Op::SwiGLU
        | Op::Swish => activations::activation,
        Op::LayerNormalization | Op::RMSNormalization => norms::layer_norm,
        Op::GroupNormalization | Op::InstanceNormalization => norms::group_norm,
        Op::MeanVarianceNormalization => norms::mean_variance,
        Op::GlobalLpPool => pooling::global_lp_pool,
        Op::MaxPool => pooling::max_pool,
        Op::Einsum => einsum::einsum,
        Op::GatherND => scatter::wide_indices,
        Op::ScatterElements | Op::ScatterND => scatter::scatter,
        Op::Attention => attention::attention,
        Op::RotaryEmbedding => attention::rotary_embedding,
        Op::CausalConvWithState => caches::causal_conv,
        Op::TensorScatter => caches::tensor_scatter,
        Op::AffineGrid => tensors::affine_grid,
        Op::BitwiseNot => elementwise::bitwise_not,
        Op::QLinearMatMul => elementwise::wide_scales,
        Op::Identity => {
            |patch: &mut Patch<'_>, node| patch.operands(node).and_then(|[x]| patch.finish(x))
        }
        Op::Dropout => elementwise::inactive_dropout,
        Op::CastLike => elementwise::cast_like,
        Op::GreaterOrEqual | Op::LessOrEqual => elementwise::or_equal,
        Op::Clip | Op::Max | Op::Min | Op::Relu => elementwise::by_selection,
        Op::Mod => elementwise::floored_modulo,
        Op::Pow => elementwise::mixed_power,
        Op::OptionalGetElement | Op::OptionalHasElement => elementwise::plain_optional,
        Op::Shape => arguments::shape_range,
        Op::Reshape => arguments::reshape_with_zeros,
        Op::Split => arguments::split,
        Op::Pad => arguments::pad,
        Op::Resize => arguments::resize_axes,
        Op::Gemm => arguments::gemm,
        Op::Hardmax | Op::LogSoftmax | Op::Softmax => arguments::softmax_inner_axis,
        Op::ArgMax | Op::ArgMin => reductions::last_index,
        op if op.is_reduction() => reductions::reduce,
        Op::Trilu => tensors::trilu,
        Op::CenterCropPad => tensors::center_crop_pad,
        Op::BlackmanWindow | Op::HammingWindow | Op::HannWindow => tensors::window,
        Op::SpaceToDepth => tensors::space_to_depth,
        _ => return matches(false),
    };
    rule(patch, node)
}

/// The product of sizes, each a vector of one element as [`Patch::size`] gives it.
fn product(patch: &mut Patch<'_>, sizes: Vec<ValueId>) -> ValueId {
    let product = sizes.into_iter().reduce(|a, b| op!(patch, Mul(a, b)));
    product.unwrap_or_else(|| patch.add_constant(Tensor::vector(&[1i64])))
}

/// `x` in the shape that `sizes` make together. Unlike one with -1 or 0, it is right for empty tensors.
fn reshape(patch: &mut Patch<'_>, x: ValueId, sizes: &[ValueId]) -> ValueId {
    let fixed: Option<Vec<Vec<i64>>> = sizes.iter().map(|&size| patch.ints(size)).collect();
    let shape = match fixed {
        Some(fixed) => patch.add_constant(Tensor::vector(&fixed.concat())),
        None => patch.emit(
            Op::Concat,
            sizes.iter().map(|&size| size.into()).collect(),
            attrs![axis = 0],
        ),
    };
    op!(patch, Reshape(x, shape; allowzero = 1))
}

fn as_scalar(patch: &mut Patch<'_>, vector: ValueId) -> ValueId {
    op!(patch, Reshape(vector, []))
}

/// The indices along one axis.
fn indices(patch: &mut Patch<'_>, x: ValueId, axis: i64) -> ValueId {
    let count = patch.size(x, axis);
    op!(patch, Range(0, as_scalar(patch, count), 1))
}

/// The two factors of a product, each transposed if the node's `transA` or `transB` says so.
fn factors(patch: &mut Patch<'_>, node: NodeId) -> Rewrite<(ValueId, ValueId)> {
    let [a, b] = patch.operands(node)?;
    let mut factor = |x: ValueId, flag: &str| {
        let rank = patch.rank(x)? as usize;
        let swaps = patch[node].flag(flag) && rank > 1;
        Ok(if swaps { op!(patch, Transpose(x; perm = swap_last(rank))) } else { x })
    };
    Ok((factor(a, "transA")?, factor(b, "transB")?))
}
