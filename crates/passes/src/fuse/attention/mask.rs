//! The mask of a fused Attention.
//!
//! The hard case is a query whose keys are all masked. A huge negative number absorbs the score that
//! it is added to, so the decomposed form gives the query the mean of the values, where ONNX Runtime
//! gives it zeros. Its row is therefore unmasked and the query zeroed, which gives the mean again.
//! A row of minus infinity is NaN in the decomposed form, and stays so unless the model zeroes NaN.

use graphlathe_ir::{DType, Dim, Graph, Op, ValueId, op};
use graphlathe_rewrite::matchers::masks::{absorbing_bias, may_absorb_scores, shift_masked_rows};
use graphlathe_rewrite::matchers::positions::is_all_true;
use graphlathe_rewrite::matchers::reshapes::{reshape_to, with_rank};
use graphlathe_rewrite::matchers::values::uniform;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

use super::operands::{Operands, size_upstream};
use super::scores::{Scores, Selection, Term};

/// From here down, a score gets no weight beside any real one.
const NEGLIGIBLE_SCORE: f64 = -1e9;

/// All masking terms as one tensor of the rank of the scores.
#[derive(Clone, Copy)]
pub struct Mask {
    pub value: ValueId,
    masked_rows: MaskedRows,
}

/// What the decomposed form gives a query whose keys are all masked.
#[derive(Clone, Copy)]
enum MaskedRows {
    /// There are none, or they get zeros as in the operator.
    Zeros,
    /// The mask is boolean, and they get the mean of the values.
    Mean,
    /// The mask is a bias. They get the mean where it is finite, and elsewhere NaN or zeros.
    ByBias { zeroes_nan: bool },
    /// The mask is a bias of zeros and minus infinity, and they get NaN.
    NotANumber,
}

impl Mask {
    /// `None` if the terms mask nothing. `zeroes_nan` says that NaN weights are replaced by zeros.
    pub fn of(patch: &mut Patch<'_>, scores: &Scores, zeroes_nan: bool) -> Rewrite<Option<Mask>> {
        let dtype = patch.dtype(scores.q)?;
        let rank = patch.rank(scores.q)?;
        let terms = simplified(patch, &scores.terms, dtype);
        let mask = match terms[..] {
            [] => return Ok(None),
            [Term::Selected(selection)] => Mask::of_selection(patch, selection, dtype, zeroes_nan)?,
            _ => {
                let value = sum(patch, &terms, scores.q)?;
                let masked_rows = if may_absorb_scores(patch, value, absorbing_bias(dtype)) {
                    MaskedRows::ByBias { zeroes_nan }
                } else {
                    MaskedRows::Zeros
                };
                Mask { value, masked_rows }
            }
        };
        Ok(Some(Mask { value: with_rank(patch, mask.value, rank)?, ..mask }))
    }

    /// A boolean mask, unless fully masked rows have to come out as NaN.
    fn of_selection(
        patch: &mut Patch<'_>,
        selection: Selection,
        dtype: DType,
        zeroes_nan: bool,
    ) -> Rewrite<Mask> {
        let Selection { condition, keeps, fill } = selection;
        let is_negligible = fill <= NEGLIGIBLE_SCORE.max(absorbing_bias(dtype));
        ensure(is_negligible, "its masked scores are not low enough to have no weight")?;
        let condition = before_broadcasting(patch, condition);
        let keep = if keeps { condition } else { op!(patch, Not(condition)) };
        if fill.is_finite() {
            return Ok(Mask { value: keep, masked_rows: MaskedRows::Mean });
        }
        if zeroes_nan || keeps_a_key_in_each_row(patch, condition, keeps) {
            return Ok(Mask { value: keep, masked_rows: MaskedRows::Zeros });
        }
        let zero = patch.number(Some(dtype), 0.0);
        let minus_infinity = patch.number(Some(dtype), fill);
        let bias = op!(patch, Where(keep, zero, minus_infinity));
        Ok(Mask { value: bias, masked_rows: MaskedRows::NotANumber })
    }

    /// Changes the queries and the mask of `operands`, so that the operator treats fully masked rows
    /// as the decomposed form does, and accepts the mask's shape.
    pub fn adapt_operands(self, patch: &mut Patch<'_>, operands: Operands) -> Rewrite<Operands> {
        let Operands { mut q, k, v, .. } = operands;
        let dtype = patch.dtype(q)?;
        let mask = match self.masked_rows {
            MaskedRows::Zeros => self.value,
            MaskedRows::Mean => {
                let sees_a_key = op!(patch, ReduceMax(self.value, [-1]));
                // A row that sees a key stays as it is, and any other becomes all true.
                let mask = op!(patch, Equal(self.value, sees_a_key));
                q = op!(patch, Mul(q, patch.cast(sees_a_key, dtype)));
                mask
            }
            MaskedRows::ByBias { zeroes_nan } => {
                let (mask, keeps_query) = shift_masked_rows(patch, self.value, dtype, zeroes_nan);
                q = op!(patch, Mul(q, patch.cast(keeps_query, dtype)));
                mask
            }
            MaskedRows::NotANumber => shift_masked_rows(patch, self.value, dtype, false).0,
        };
        Ok(Operands { q, k, v, mask: Some(unbroadcast(patch, mask, q, k)?) })
    }
}

/// `mask` at rank 4, with a row for each query and a column for each key. ONNX Runtime broadcasts
/// a mask along neither.
fn unbroadcast(patch: &mut Patch<'_>, mask: ValueId, q: ValueId, k: ValueId) -> Rewrite<ValueId> {
    let rank = patch.rank(q)? as usize;
    let mask = if rank == 3 { op!(patch, Unsqueeze(mask, [1])) } else { mask };
    let length_axis = rank - 2;
    let shape = patch.shape(mask)?;
    let has_all_rows = shape[2].same_as(&patch.shape(q)?[length_axis]);
    if has_all_rows && shape[3].same_as(&patch.shape(k)?[length_axis]) {
        return Ok(mask);
    }
    let mut lengths = size_upstream(patch, k, length_axis);
    if !has_all_rows {
        lengths = op!(patch, Concat(size_upstream(patch, q, length_axis), lengths; axis = 0));
    }
    Ok(op!(patch, Expand(mask, lengths)))
}

/// `terms` without those that do nothing, and with a selection in place of a bias that is one.
fn simplified(graph: &Graph, terms: &[Term], dtype: DType) -> Vec<Term> {
    let mut terms = terms.to_vec();
    // Only small biases may precede such a bias. Added to another huge number it overflows, where a
    // selection would replace that number.
    let is_small_bias = |term: &Term| match *term {
        Term::Added { bias, .. } => !may_absorb_scores(graph, bias, absorbing_bias(dtype)),
        Term::Regrouped(_) | Term::Selected(_) => false,
    };
    if let Some(term) = terms.iter_mut().find(|term| !is_small_bias(term))
        && let Term::Added { bias, factor } = *term
        && let Some(selection) = as_selection(graph, bias, factor, dtype)
    {
        *term = Term::Selected(selection);
    }
    let keeps_all = |term: &Term| match *term {
        Term::Selected(Selection { condition, keeps, .. }) => {
            keeps && is_all_true(graph, condition)
        }
        Term::Regrouped(_) | Term::Added { .. } => false,
    };
    terms.retain(|term| !keeps_all(term));
    while let Some(Term::Regrouped(_)) = terms.last() {
        terms.pop();
    }
    terms
}

/// Reads the addition of `factor * where(condition, 0, huge)` as a selection.
fn as_selection(graph: &Graph, bias: ValueId, factor: f64, dtype: DType) -> Option<Selection> {
    let [condition, when, otherwise] = graph.operands_of(bias, Op::Where)?;
    let when = uniform(graph, when)? * factor;
    let otherwise = uniform(graph, otherwise)? * factor;
    let fill = when.min(otherwise);
    let selects = when.max(otherwise) == 0.0 && fill <= absorbing_bias(dtype);
    if selects { Some(Selection { condition, keeps: when == 0.0, fill }) } else { None }
}

/// Whether `condition` is a constant that equals `keeps` somewhere in each row.
fn keeps_a_key_in_each_row(graph: &Graph, condition: ValueId, keeps: bool) -> bool {
    let Some(tensor) = graph.constant(condition) else { return false };
    let width = tensor.shape().last().copied().unwrap_or(1).max(1);
    tensor.bytes().chunks(width).all(|row| row.iter().any(|&flag| (flag != 0) == keeps))
}

/// `condition` before each Expand, and each And with all true, since those only broadcast it.
fn before_broadcasting(graph: &Graph, mut condition: ValueId) -> ValueId {
    loop {
        if let Some(expand) = graph.made_by(condition, Op::Expand)
            && let Some(x) = graph[expand].input(0)
        {
            condition = x;
        } else if let Some(and) = graph.made_by(condition, Op::And)
            && let Some((x, _)) = graph.commuted(and).find(|&(_, other)| is_all_true(graph, other))
        {
            condition = x;
        } else {
            return condition;
        }
    }
}

/// All terms as one bias, with the batch axes of `q`.
fn sum(patch: &mut Patch<'_>, terms: &[Term], q: ValueId) -> Rewrite<ValueId> {
    let dtype = patch.dtype(q)?;
    let mut total = None;
    let mut regrouped_shape = None;
    for term in terms {
        let mut addend = match *term {
            Term::Regrouped(ref shape) => {
                regrouped_shape = Some(shape);
                continue;
            }
            Term::Added { bias, factor } => {
                let bias = patch.cast(bias, dtype);
                if factor == 1.0 { bias } else { op!(patch, Mul(bias, factor)) }
            }
            Term::Selected(Selection { condition, keeps, fill }) => {
                let absorbs_scores = fill <= absorbing_bias(dtype);
                ensure(absorbs_scores, "its masked scores are not low enough to be added instead")?;
                let can_select = total.is_none() || regrouped_shape.is_none();
                ensure(can_select, "it selects after its batch axes were regrouped")?;
                // It selects from the earlier terms, since adding `fill` to them could overflow.
                let kept = total.take().unwrap_or_else(|| patch.number(Some(dtype), 0.0));
                if keeps {
                    op!(patch, Where(condition, kept, fill))
                } else {
                    op!(patch, Where(condition, fill, kept))
                }
            }
        };
        if let Some(shape) = regrouped_shape {
            addend = regroup(patch, addend, shape, q)?;
        }
        total = Some(match total {
            Some(earlier) => op!(patch, Add(earlier, addend)),
            None => addend,
        });
    }
    total.or_no_match()
}

/// Gives the batch axes of `q` to a bias that broadcasts to scores of the shape `from`, whose own
/// batch axes hold as many elements.
fn regroup(patch: &mut Patch<'_>, bias: ValueId, from: &[Dim], q: ValueId) -> Rewrite<ValueId> {
    let own = patch.shape(bias)?;
    let mut batch_axes = own.iter().rev().zip(from.iter().rev()).skip(2);
    let fits = batch_axes.all(|(own, size)| own.is(1) || own.same_as(size));
    ensure(fits && own.len() <= from.len(), "its mask may broadcast the scores")?;

    // Adding one zero for each entry of the batch expands the bias to the whole batch.
    let batch = op!(patch, Slice(op!(patch, Shape(q)), [0], [-2]));
    let zeros = op!(patch, Expand(patch.number(patch[q].ty.dtype(), 0.0), batch));
    let old_batch = &from[..from.len() - 2];
    let zeros = reshape_to(patch, zeros, &[old_batch, &[Dim::ONE, Dim::ONE]].concat())?;
    let expanded = op!(patch, Add(bias, zeros));

    let lengths = op!(patch, Slice(op!(patch, Shape(expanded)), [-2], [i64::MAX]));
    let shape = op!(patch, Concat(batch, lengths; axis = 0));
    Ok(op!(patch, Reshape(expanded, shape; allowzero = 1)))
}
