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

use graphlathe_ir::{DType, NodeId, Tensor, ValueId, attrs};

use crate::op;
use crate::rewrite::{Matching, Patch, Rewrite, Rule, matches};
use crate::simplify::layout::swap_last;

pub(crate) use arguments::{fixed_parts, split_as_slices};
pub(crate) use elementwise::data_input;
pub(crate) use norms::standardize;
pub(crate) use recurrent::unroll;

pub const RULE: Rule = Rule { name: "decompose", roots: &[], rewrite: decompose };
/// Only for what the target lacks even in f32, whose parts may then take a low precision.
pub const MISSING: Rule = Rule {
    rewrite: |patch, node| {
        matches(patch.target.lacks(patch[node].kind(), DType::F32))?;
        decompose(patch, node)
    },
    ..RULE
};

fn decompose(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    if super::is_unwanted_contrib(&patch[node], patch.target) {
        return contrib::spell_out(patch, node);
    }
    matches(!super::is_native(patch, node, patch.target))?;
    if let Some(wide) = elementwise::wider_type(patch, node) {
        return elementwise::in_wider_type(patch, node, wide);
    }
    spell_out(patch, node)
}

/// Replaces a node by simpler ones, whether or not the target has it.
pub(crate) fn spell_out(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let rule = match patch[node].kind() {
        "Celu" | "Elu" | "Selu" | "GeGLU" | "Gelu" | "HardSwish" | "Mish" | "SwiGLU" | "Swish" => {
            activations::activation
        }
        "LayerNormalization" | "RMSNormalization" => norms::layer_norm,
        "GroupNormalization" | "InstanceNormalization" => norms::group_norm,
        "MeanVarianceNormalization" => norms::mean_variance,
        "GlobalLpPool" => pooling::global_lp_pool,
        "MaxPool" => pooling::max_pool,
        "Einsum" => einsum::einsum,
        "GatherND" => scatter::wide_indices,
        "ScatterElements" | "ScatterND" => scatter::scatter,
        "Attention" => attention::attention,
        "RotaryEmbedding" => attention::rotary_embedding,
        "CausalConvWithState" => caches::causal_conv,
        "TensorScatter" => caches::tensor_scatter,
        "AffineGrid" => tensors::affine_grid,
        "BitwiseNot" => elementwise::bitwise_not,
        "QLinearMatMul" => elementwise::wide_scales,
        "Identity" => {
            |patch: &mut Patch<'_>, node| patch.operands(node).and_then(|[x]| patch.finish(x))
        }
        "Dropout" => elementwise::inactive_dropout,
        "CastLike" => elementwise::cast_like,
        "GreaterOrEqual" | "LessOrEqual" => elementwise::or_equal,
        "Clip" | "Max" | "Min" | "Relu" => elementwise::by_selection,
        "Mod" => elementwise::floored_modulo,
        "Pow" => elementwise::mixed_power,
        "OptionalGetElement" | "OptionalHasElement" => elementwise::plain_optional,
        "Shape" => arguments::shape_range,
        "Reshape" => arguments::reshape_with_zeros,
        "Split" => arguments::split,
        "Pad" => arguments::pad,
        "Resize" => arguments::resize_axes,
        "Gemm" => arguments::gemm,
        "Hardmax" | "LogSoftmax" | "Softmax" => arguments::softmax_inner_axis,
        "ArgMax" | "ArgMin" => reductions::last_index,
        op if op.starts_with("Reduce") => reductions::reduce,
        "Trilu" => tensors::trilu,
        "CenterCropPad" => tensors::center_crop_pad,
        "BlackmanWindow" | "HammingWindow" | "HannWindow" => tensors::window,
        "SpaceToDepth" => tensors::space_to_depth,
        _ => return matches(false),
    };
    rule(patch, node)
}

/// `x` in f32 if it has a half type, so that several nodes round once, as the one operator did.
pub(super) fn widen_half(patch: &mut Patch<'_>, x: ValueId) -> Rewrite<ValueId> {
    Ok(if patch.dtype(x)?.is_half() { patch.cast(x, DType::F32) } else { x })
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
        None => {
            patch.emit("Concat", sizes.iter().map(|&size| size.into()).collect(), attrs![axis = 0])
        }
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
