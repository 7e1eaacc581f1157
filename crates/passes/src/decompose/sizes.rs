//! Arithmetic on the sizes of axes, which need not be fixed.

use graphlathe_ir::{Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::Patch;

/// The product of sizes, each a vector of one element as [`Patch::size`] gives it.
pub fn product(patch: &mut Patch<'_>, sizes: Vec<ValueId>) -> ValueId {
    let product = sizes.into_iter().reduce(|a, b| op!(patch, Mul(a, b)));
    product.unwrap_or_else(|| patch.add_constant(Tensor::vector(&[1i64])))
}

/// `x` in the shape that `sizes` make together. Unlike a Reshape to a shape with -1 or 0, this is
/// right for empty tensors too.
pub fn reshape(patch: &mut Patch<'_>, x: ValueId, sizes: &[ValueId]) -> ValueId {
    let fixed: Option<Vec<Vec<i64>>> = sizes.iter().map(|&size| patch.ints(size)).collect();
    let shape = match fixed {
        Some(fixed) => patch.add_constant(Tensor::vector(&fixed.concat())),
        None => {
            let parts = sizes.iter().map(|&size| size.into()).collect();
            patch.emit(Op::Concat, parts, attrs![axis = 0])
        }
    };
    op!(patch, Reshape(x, shape; allowzero = 1))
}

/// A vector of one element, as a scalar.
pub fn as_scalar(patch: &mut Patch<'_>, vector: ValueId) -> ValueId {
    op!(patch, Reshape(vector, []))
}

/// The size of one axis, as a scalar.
pub fn scalar_size(patch: &mut Patch<'_>, x: ValueId, axis: i64) -> ValueId {
    let size = patch.size(x, axis);
    as_scalar(patch, size)
}

/// The indices along one axis.
pub fn indices(patch: &mut Patch<'_>, x: ValueId, axis: i64) -> ValueId {
    op!(patch, Range(0, scalar_size(patch, x, axis), 1))
}
