//! Attention masks, and the rows in which they hide every key.

use graphlathe_ir::{DType, Graph, Op, ValueId, op};
use rustc_hash::FxHashSet;

use super::values::{take, uniform};
use crate::matching::Matching;
use crate::patch::Patch;

/// From here down, a number leaves nothing of a score that it is added to.
pub fn absorbing_bias(dtype: DType) -> f64 {
    if dtype == DType::F16 { -65000.0 } else { -1e30 }
}

/// Whether `bias` may hold numbers that swallow.
pub fn may_absorb_scores(graph: &Graph, bias: ValueId, limit: f64) -> bool {
    /// A bias that is made from more values than this is not looked into.
    const MAX_VALUES: usize = 256;
    let (mut pending, mut seen) = (vec![bias], FxHashSet::default());
    while let Some(value) = pending.pop() {
        if !seen.insert(value) {
            continue;
        }
        if let Some(tensor) = graph.constant(value) {
            let is_moderate =
                |numbers: Vec<f64>| numbers.iter().all(|number| number.abs() < -limit);
            if !tensor.chunks().all(|chunk| tensor.read_f64s(chunk).is_some_and(is_moderate)) {
                return true;
            }
            continue;
        }
        let Some(node) = graph.producer(value).map(|node| &graph[node]) else { return true };
        let op = node.kind();
        if op.is_bounded() {
            continue;
        }
        let combines = op.selects() || matches!(op, Op::Add | Op::Cast | Op::Mul | Op::Sub);
        if !combines || seen.len() > MAX_VALUES {
            return true;
        }
        pending
            .extend(node.operands().filter(|&x| graph[x].ty.dtype().is_none_or(DType::is_float)));
    }
    false
}

/// Lifts each dead row by its maximum; and gives the flags of the others, if there may be dead ones.
/// A row of minus infinity stays what it is.
pub fn unmask_full_rows(
    patch: &mut Patch<'_>,
    bias: ValueId,
    dtype: DType,
) -> (ValueId, Option<ValueId>) {
    if !may_absorb_scores(patch, bias, absorbing_bias(dtype)) {
        return (bias, None);
    }
    let (lifted, alive) = shift_masked_rows(patch, bias, dtype, true);
    (lifted, Some(alive))
}

/// Gives the lifted bias and the flags of the live rows. A row of minus infinity becomes NaN, unless
/// `keeps_infinity`.
pub fn shift_masked_rows(
    patch: &mut Patch<'_>,
    bias: ValueId,
    dtype: DType,
    keeps_infinity: bool,
) -> (ValueId, ValueId) {
    let top = op!(patch, ReduceMax(bias, [-1]));
    let alive = op!(patch, Greater(top, absorbing_bias(dtype)));
    let unchanged =
        if keeps_infinity { op!(patch, Or(alive, op!(patch, IsInf(top)))) } else { alive };
    (op!(patch, Sub(bias, op!(patch, Where(unchanged, 0.0, top)))), alive)
}

/// The bias that `mask` is, if it has had its dead rows lifted.
pub fn bias_as_given(graph: &Graph, mask: ValueId) -> Option<ValueId> {
    let inner = &mut Vec::new();
    let [bias, lift] = take(graph, mask, Op::Sub, inner)?;
    let [unchanged, zero, top] = take(graph, lift, Op::Where, inner)?;
    let flags_live_rows = |alive: ValueId| {
        let compared = take(graph, alive, Op::Greater, &mut Vec::new());
        compared.is_some_and(|[x, limit]| {
            x == top && graph.item(limit).is_some_and(|limit| limit < 0.0)
        })
    };
    let mut terms =
        graph.made_by(unchanged, Op::Or).into_iter().flat_map(|or| graph[or].operands());
    let is_lift =
        uniform(graph, zero)? == 0.0 && (flags_live_rows(unchanged) || terms.any(flags_live_rows));
    (is_lift && row_maximum_of(graph, top)? == bias).then_some(bias)
}

/// What `top` holds the maximum of each row of.
pub fn row_maximum_of(graph: &Graph, top: ValueId) -> Option<ValueId> {
    let node = graph.made_by(top, Op::ReduceMax).filter(|&node| graph[node].flag("keepdims"))?;
    let [source, axes] = graph.operands(node).ok()?;
    (graph.ints(axes)? == [-1]).then_some(source)
}

/// What `mask` was before its dead rows were unmasked and it was broadcast, if they were.
pub fn mask_as_given(graph: &Graph, mut mask: ValueId) -> Option<ValueId> {
    if let Some([narrow]) = take(graph, mask, Op::Expand, &mut Vec::new()) {
        mask = narrow;
    }
    bias_as_given(graph, mask).or_else(|| {
        let mut operands = graph.commuted(graph.made_by(mask, Op::Equal)?);
        operands
            .find(|&(keep, alive)| row_maximum_of(graph, alive) == Some(keep))
            .map(|(keep, _)| keep)
    })
}
