//! Attention masks, and the rows in which they hide every key.
//!
//! Exporters hide a key by adding a huge negative bias to its score. That number is so large that
//! the score is lost in the rounding of the sum: the bias *absorbs* it. A row of scores in which
//! every key is hidden, as for a padding token, is *fully masked*. Its sums are then all equal, so a
//! plain Softmax gives each key the same weight, and the query gets the mean of the values.
//!
//! A fused attention in ONNX Runtime gives zeros for such a row instead. To keep the result, a rule
//! that fuses unmasks the row, by subtracting its maximum from the bias, and sets its query to zero.
//! All scores of the row are then equal again, which gives the mean. A row of minus infinity is
//! another case: a plain Softmax makes NaN of it.
//!
//! This module builds the nodes that unmask such rows, and recognises them for later passes.

use graphlathe_ir::{DType, Graph, Op, Tensor, ValueId, op};
use rustc_hash::FxHashSet;

use super::values::uniform;
use crate::matching::Matching;
use crate::patch::Patch;

/// A bias that is made from more values than this is not looked into.
const MAX_BIAS_SOURCES: usize = 256;

/// A bias at or below this number absorbs any score that it is added to.
pub fn absorbing_bias(dtype: DType) -> f64 {
    if dtype == DType::F16 { -65000.0 } else { -1e30 }
}

/// Whether `bias` may hold numbers as far from zero as `limit`, which is negative. It cannot if it
/// is put together from constants that are all nearer to zero, and from bounded functions.
pub fn may_absorb_scores(graph: &Graph, bias: ValueId, limit: f64) -> bool {
    let mut pending = vec![bias];
    let mut seen = FxHashSet::default();
    while let Some(value) = pending.pop() {
        if !seen.insert(value) {
            continue;
        }
        if let Some(tensor) = graph.constant(value) {
            if !has_magnitudes_below(&tensor, -limit) {
                return true;
            }
            continue;
        }
        let Some(node) = graph.producer(value) else { return true };
        let op = graph[node].kind();
        if op.is_bounded() {
            continue;
        }
        let combines = op.selects() || matches!(op, Op::Add | Op::Cast | Op::Mul | Op::Sub);
        if !combines || seen.len() > MAX_BIAS_SOURCES {
            return true;
        }
        let may_be_float = |&x: &ValueId| graph[x].ty.dtype().is_none_or(DType::is_float);
        pending.extend(graph[node].operands().filter(may_be_float));
    }
    false
}

fn has_magnitudes_below(tensor: &Tensor, limit: f64) -> bool {
    tensor.chunks().all(|chunk| {
        let Some(numbers) = tensor.read_f64s(chunk) else { return false };
        numbers.iter().all(|number| number.abs() < limit)
    })
}

/// Like [`shift_masked_rows`], leaving rows of minus infinity as they are. If `bias` can have no
/// fully masked row, it is given back as it is, and without flags.
pub fn unmask_full_rows(
    patch: &mut Patch<'_>,
    bias: ValueId,
    dtype: DType,
) -> (ValueId, Option<ValueId>) {
    if !may_absorb_scores(patch, bias, absorbing_bias(dtype)) {
        return (bias, None);
    }
    let (shifted, sees_a_key) = shift_masked_rows(patch, bias, dtype, true);
    (shifted, Some(sees_a_key))
}

/// Subtracts its maximum from each fully masked row of `bias`. Gives the new bias, and a flag for
/// each row that is true if the row was not fully masked.
///
/// A row of minus infinity stays as it is if `keeps_infinity`, and otherwise becomes NaN.
pub fn shift_masked_rows(
    patch: &mut Patch<'_>,
    bias: ValueId,
    dtype: DType,
    keeps_infinity: bool,
) -> (ValueId, ValueId) {
    let maximum = op!(patch, ReduceMax(bias, [-1]));
    let sees_a_key = op!(patch, Greater(maximum, absorbing_bias(dtype)));
    let mut is_kept = sees_a_key;
    if keeps_infinity {
        is_kept = op!(patch, Or(sees_a_key, op!(patch, IsInf(maximum))));
    }
    let shift = op!(patch, Where(is_kept, 0.0, maximum));
    (op!(patch, Sub(bias, shift)), sees_a_key)
}

/// The original bias, if `mask` is what [`shift_masked_rows`] makes of one.
pub fn original_bias(graph: &Graph, mask: ValueId) -> Option<ValueId> {
    let [bias, shift] = graph.operands_of(mask, Op::Sub)?;
    let [is_kept, zero, maximum] = graph.operands_of(shift, Op::Where)?;
    if uniform(graph, zero)? != 0.0 || row_maximum_of(graph, maximum)? != bias {
        return None;
    }
    let tests_maximum = |flags: ValueId| is_above_negative_limit(graph, flags, maximum);
    let keeps_other_rows = match graph.made_by(is_kept, Op::Or) {
        Some(or) => graph[or].operands().any(tests_maximum),
        None => tests_maximum(is_kept),
    };
    if keeps_other_rows { Some(bias) } else { None }
}

/// Whether `flags` is `x > limit`, for a negative constant.
fn is_above_negative_limit(graph: &Graph, flags: ValueId, x: ValueId) -> bool {
    let Some([compared, limit]) = graph.operands_of(flags, Op::Greater) else { return false };
    compared == x && graph.item(limit).is_some_and(|limit| limit < 0.0)
}

/// `x`, if `maximum` is the maximum of `x` along its last axis, which it keeps with size 1.
pub fn row_maximum_of(graph: &Graph, maximum: ValueId) -> Option<ValueId> {
    let node = graph.made_by(maximum, Op::ReduceMax)?;
    let [x, axes] = graph.operands(node).ok()?;
    if graph[node].flag("keepdims") && graph.ints(axes)? == [-1] { Some(x) } else { None }
}

/// The original bias or boolean mask, if `mask` is one whose fully masked rows have been unmasked.
/// It may have been broadcast afterwards.
pub fn original_mask(graph: &Graph, mut mask: ValueId) -> Option<ValueId> {
    if let Some([narrow]) = graph.operands_of(mask, Op::Expand) {
        mask = narrow;
    }
    if let Some(bias) = original_bias(graph, mask) {
        return Some(bias);
    }
    // Comparing a boolean mask with its row maxima turns the rows that are all false to true.
    let equal = graph.made_by(mask, Op::Equal)?;
    for (original, maximum) in graph.commuted(equal) {
        if row_maximum_of(graph, maximum) == Some(original) {
            return Some(original);
        }
    }
    None
}
