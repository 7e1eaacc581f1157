//! What the rules for Circle build with. All shapes are fixed here.

use graphlathe_ir::{NodeId, Op, Operand, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::matchers::transposes::{compose, transposed};
use graphlathe_rewrite::{OrDecline, Patch, Rewrite, ensure};
use itertools::Itertools;

use super::axes::{Run, inverse, to_last};
use super::matchers::{result_sizes, sizes};

/// The most entries of a table of indices or factors that a rule works out.
const MAX_TABLE: i64 = 1 << 24;

/// Like [`op!`], for one of Circle's operators.
macro_rules! circle {
    ($patch:expr, $name:ident($($input:expr),* $(; $($key:ident = $value:expr),*)?)) => {{
        let inputs = vec![$(graphlathe_ir::Operand::from($input)),*];
        let attributes = graphlathe_ir::attrs![$($($key = $value),*)?];
        $patch.emit($crate::opcode::Opcode::$name, inputs, attributes)
    }};
}

/// Declines if a constant table with so many entries would be too large.
pub fn check_table_size(entries: i64) -> Rewrite {
    ensure(entries <= MAX_TABLE, "it would need a table of over 2^24 entries")
}

/// A vector in the integer type of Circle's arguments.
pub fn int32s(values: &[i64]) -> Tensor {
    Tensor::new(&[values.len()], values.iter().map(|&value| value as i32))
}

/// An f32 constant that varies along `axis` of a tensor of `rank`.
pub fn constant_along(axis: usize, rank: usize, values: &[f64]) -> Tensor {
    let mut shape = vec![1; rank];
    shape[axis] = values.len();
    Tensor::new(&shape, values.iter().map(|&value| value as f32))
}

/// `x` in the shape `to`, with a Reshape only if it has another.
pub fn reshape(patch: &mut Patch<'_>, x: ValueId, to: &[i64]) -> ValueId {
    if sizes(patch, x).is_ok_and(|own| own == to) { x } else { op!(patch, Reshape(x, to.to_vec())) }
}

/// Replaces the result of `node` by `y`, which holds the same elements in any shape.
pub fn finish_reshaped(patch: &mut Patch<'_>, node: NodeId, y: ValueId) -> Rewrite {
    let y = reshape(patch, y, &result_sizes(patch, node)?);
    patch.finish(y)
}

/// Replaces all results of the root.
pub fn finish_with(patch: &mut Patch<'_>, results: Vec<ValueId>) -> Rewrite {
    patch.finish_all(&results.into_iter().map(Some).collect_vec())
}

/// `x` with its axes in `order`. If `x` is transposed already, the two are merged or cancel.
pub fn transpose(patch: &mut Patch<'_>, x: ValueId, order: &[i64]) -> ValueId {
    let (x, order) = match transposed(patch, x) {
        Some((source, first)) => (source, compose(&first, order)),
        None => (x, order.to_vec()),
    };
    if order.is_sorted() { x } else { op!(patch, Transpose(x; perm = order)) }
}

/// Applies `apply` to `x` with one axis moved to the end, and moves that axis of the result back.
pub fn on_last_axis(
    patch: &mut Patch<'_>,
    x: ValueId,
    axis: usize,
    apply: impl FnOnce(&mut Patch<'_>, ValueId) -> Rewrite<ValueId>,
) -> Rewrite<ValueId> {
    let order = to_last(axis, sizes(patch, x)?.len());
    let moved = transpose(patch, x, &order);
    let y = apply(patch, moved)?;
    Ok(transpose(patch, y, &inverse(&order)))
}

/// The elements of `x` at the positions of `run` along one axis.
pub fn slice(patch: &mut Patch<'_>, x: ValueId, axis: usize, run: Run) -> ValueId {
    let is_whole_axis = sizes(patch, x).is_ok_and(|own| own.get(axis) == Some(&run.length));
    if is_whole_axis && run.step > 0 {
        return x;
    }
    // A negative end would count from the back.
    let end = if run.end() < 0 { i64::MIN } else { run.end() };
    op!(patch, Slice(x, [run.start], [end], [axis as i64], [run.step]))
}

/// The elements at constant positions of one axis.
pub fn take(patch: &mut Patch<'_>, x: ValueId, axis: usize, positions: &[i64]) -> ValueId {
    op!(patch, Gather(x, int32s(positions); axis = axis as i64))
}

/// A Concat, unless there is only one part.
pub fn concat(patch: &mut Patch<'_>, parts: Vec<ValueId>, axis: usize) -> ValueId {
    if let [only] = parts[..] {
        return only;
    }
    let parts = parts.into_iter().map(Operand::from).collect();
    patch.emit(Op::Concat, parts, attrs![axis = axis as i64])
}

/// `x` padded with `fill`. `pads` says how much goes before and after each axis.
pub fn pad(patch: &mut Patch<'_>, x: ValueId, pads: &[[i64; 2]], fill: f64) -> ValueId {
    if pads.iter().all(|&pair| pair == [0, 0]) {
        return x;
    }
    let before = pads.iter().map(|pair| pair[0]);
    let after = pads.iter().map(|pair| pair[1]);
    op!(patch, Pad(x, before.chain(after).collect_vec(), fill))
}

pub fn sum(patch: &mut Patch<'_>, terms: Vec<ValueId>) -> Rewrite<ValueId> {
    terms.into_iter().reduce(|a, b| op!(patch, Add(a, b))).or_no_match()
}
