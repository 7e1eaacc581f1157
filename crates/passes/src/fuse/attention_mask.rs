//! The mask of a fused Attention.
//!
//! A huge negative number swallows the score that it is added to, so in the spelled-out form a
//! query whose keys are all masked gets the mean of the values. ONNX Runtime gives it zeros. Such
//! a dead row is therefore unmasked and its query zeroed, which gives the mean again. A row of minus
//! infinity is NaN in the spelled-out form, and stays so unless a guard made it zeros.

use graphlathe_ir::{DType, Dim, Graph, Op, ValueId, op};
use graphlathe_rewrite::matchers::masks::{absorbing_bias, may_absorb_scores, shift_masked_rows};
use graphlathe_rewrite::matchers::positions::is_all_true;
use graphlathe_rewrite::matchers::reshapes::{reshape_to, with_rank};
use graphlathe_rewrite::matchers::values::{take, uniform};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

use super::attention_shapes::{Operands, size_upstream};

/// A step that is applied to the scores.
#[derive(Clone)]
pub enum Term {
    /// The later terms see the scores in this shape, which has other batch axes.
    Regrouped(Vec<Dim>),
    Added {
        bias: ValueId,
        factor: f64,
    },
    /// The score where `condition` equals `keeps`, and `fill` elsewhere.
    Selected {
        condition: ValueId,
        keeps: bool,
        fill: f64,
    },
}

/// From here down, a score has no weight beside any real one.
const OUTWEIGHED: f64 = -1e9;

/// Reads an added `where(condition, 0, huge)` as a selection.
fn as_selection(graph: &Graph, term: &Term, dtype: DType) -> Term {
    let selection =
        || {
            let Term::Added { bias, factor } = term.clone() else { return None };
            let [condition, when, otherwise] = take(graph, bias, Op::Where, &mut Vec::new())?;
            let (when, otherwise) =
                (uniform(graph, when)? * factor, uniform(graph, otherwise)? * factor);
            let fill = when.min(otherwise);
            (when.max(otherwise) == 0.0 && fill <= absorbing_bias(dtype))
                .then_some(Term::Selected { condition, keeps: when == 0.0, fill })
        };
    selection().unwrap_or_else(|| term.clone())
}

/// All terms as one tensor of the rank of the scores.
#[derive(Clone, Copy)]
pub struct Mask {
    pub value: ValueId,
    dead_rows: DeadRows,
}

/// What a query gets whose keys are all masked.
#[derive(Clone, Copy)]
enum DeadRows {
    /// There are none, or they get zeros as in the operator.
    Zeros,
    /// The mask is boolean, and they get the mean of the values.
    Mean,
    /// The mask is a bias. They get the mean where it is finite, and elsewhere zeros if `guarded`.
    ByBias { guarded: bool },
    /// The mask is a bias that hides by minus infinity alone, with no guard.
    NotANumber,
}

impl Mask {
    /// `None` if the terms mask nothing. `guarded` says that NaN weights are replaced by zeros.
    pub fn of(
        patch: &mut Patch<'_>,
        terms: &[Term],
        q: ValueId,
        guarded: bool,
    ) -> Rewrite<Option<Mask>> {
        let (dtype, rank) = (patch.dtype(q)?, patch.rank(q)?);
        let mut terms = terms.to_vec();
        // Added to another huge number it overflows, where a selection would hide that one.
        let first_huge = terms.iter().position(|term| match *term {
            Term::Added { bias, .. } => may_absorb_scores(patch, bias, absorbing_bias(dtype)),
            Term::Regrouped(_) | Term::Selected { .. } => true,
        });
        if let Some(first) = first_huge {
            terms[first] = as_selection(patch, &terms[first], dtype);
        }
        terms.retain(|term| !matches!(*term, Term::Selected { condition, keeps: true, .. } if is_all_true(patch, condition)));
        while terms.pop_if(|term| matches!(term, Term::Regrouped(_))).is_some() {}
        let (value, dead_rows) = match *terms.as_slice() {
            [] => return Ok(None),
            [Term::Selected { condition, keeps, fill }] => {
                ensure(
                    fill <= OUTWEIGHED.max(absorbing_bias(dtype)),
                    "its masked scores are not low enough to have no weight",
                )?;
                let condition = narrowest(patch, condition);
                let keep = if keeps { condition } else { op!(patch, Not(condition)) };
                if fill.is_finite() {
                    (keep, DeadRows::Mean)
                } else if guarded || has_only_live_rows(patch, condition, keeps) {
                    (keep, DeadRows::Zeros)
                } else {
                    let [zero, hidden] =
                        [0.0, fill].map(|number| patch.number(Some(dtype), number));
                    (op!(patch, Where(keep, zero, hidden)), DeadRows::NotANumber)
                }
            }
            _ => {
                let bias = sum(patch, &terms, q)?;
                let may_die = may_absorb_scores(patch, bias, absorbing_bias(dtype));
                (bias, if may_die { DeadRows::ByBias { guarded } } else { DeadRows::Zeros })
            }
        };
        Ok(Some(Mask { value: with_rank(patch, value, rank)?, dead_rows }))
    }

    /// `operands`, which hold this mask, as the operator must get them.
    pub fn for_operator(self, patch: &mut Patch<'_>, operands: Operands) -> Rewrite<Operands> {
        let Operands { q, k, v, mask } = operands;
        let (dtype, rank, mask) = (patch.dtype(q)?, patch.rank(q)?, mask.or_no_match()?);
        let (mask, alive) = match self.dead_rows {
            DeadRows::Zeros => (mask, None),
            DeadRows::Mean => {
                let alive = op!(patch, ReduceMax(mask, [-1]));
                // A live row stays as it is, and a dead one becomes all true.
                (op!(patch, Equal(mask, alive)), Some(alive))
            }
            DeadRows::ByBias { guarded } => {
                let (mask, alive) = shift_masked_rows(patch, mask, dtype, guarded);
                (mask, Some(alive))
            }
            DeadRows::NotANumber => (shift_masked_rows(patch, mask, dtype, false).0, None),
        };
        let q = alive.map_or(q, |alive| op!(patch, Mul(q, patch.cast(alive, dtype))));
        let mut mask = if rank == 3 { op!(patch, Unsqueeze(mask, [1])) } else { mask };
        // ONNX Runtime does not broadcast a mask along queries or keys.
        let (length, shape) = (rank as usize - 2, patch.shape(mask)?);
        let has_rows = shape[2].same_as(&patch.shape(q)?[length]);
        if !has_rows || !shape[3].same_as(&patch.shape(k)?[length]) {
            let mut lengths = size_upstream(patch, k, length);
            if !has_rows {
                lengths = op!(patch, Concat(size_upstream(patch, q, length), lengths; axis = 0));
            }
            mask = op!(patch, Expand(mask, lengths));
        }
        Ok(Operands { q, k, v, mask: Some(mask) })
    }
}

/// Whether `condition` is a constant that equals `keeps` somewhere in each row.
fn has_only_live_rows(graph: &Graph, condition: ValueId, keeps: bool) -> bool {
    let Some(tensor) = graph.constant(condition) else { return false };
    let width = tensor.shape().last().map_or(1, |&width| width.max(1));
    tensor.bytes().chunks(width).all(|row| row.iter().any(|&flag| (flag != 0) == keeps))
}

/// `condition` before whatever only broadcasts it.
fn narrowest(graph: &Graph, mut condition: ValueId) -> ValueId {
    let narrower = |condition: ValueId| {
        let expanded = take(graph, condition, Op::Expand, &mut Vec::new()).map(|[x]| x);
        let mut terms =
            graph.made_by(condition, Op::And).into_iter().flat_map(|and| graph.commuted(and));
        expanded.or_else(|| Some(terms.find(|&(_, other)| is_all_true(graph, other))?.0))
    };
    while let Some(x) = narrower(condition) {
        condition = x;
    }
    condition
}

/// The sum of all terms, with the batch axes of `q`.
fn sum(patch: &mut Patch<'_>, terms: &[Term], q: ValueId) -> Rewrite<ValueId> {
    let dtype = patch.dtype(q)?;
    let (mut total, mut frame) = (None, None);
    for term in terms {
        let addend = match *term {
            Term::Regrouped(ref shape) => {
                frame = Some(shape);
                continue;
            }
            Term::Added { bias, factor } => {
                let bias = patch.cast(bias, dtype);
                if factor == 1.0 { bias } else { op!(patch, Mul(bias, factor)) }
            }
            Term::Selected { condition, keeps, fill } => {
                ensure(
                    fill <= absorbing_bias(dtype),
                    "its masked scores are not low enough to be added instead",
                )?;
                // A selection hides the earlier terms, where adding could overflow.
                let kept = total
                    .take_if(|_| frame.is_none())
                    .unwrap_or_else(|| patch.number(Some(dtype), 0.0));
                ensure(total.is_none(), "it selects after its batch axes were regrouped")?;
                if keeps {
                    op!(patch, Where(condition, kept, fill))
                } else {
                    op!(patch, Where(condition, fill, kept))
                }
            }
        };
        let addend =
            frame.map_or(Ok(addend), |frame| with_batch_axes_of(patch, addend, frame, q))?;
        total = Some(total.map_or(addend, |total| op!(patch, Add(total, addend))));
    }
    total.or_no_match()
}

/// A bias that broadcasts to `frame`, for the batch axes of `q`, which hold as many elements.
fn with_batch_axes_of(
    patch: &mut Patch<'_>,
    bias: ValueId,
    frame: &[Dim],
    q: ValueId,
) -> Rewrite<ValueId> {
    let (own, lead) = (patch.shape(bias)?, &frame[..frame.len() - 2]);
    let fits = own
        .iter()
        .rev()
        .zip(frame.iter().rev())
        .skip(2)
        .all(|(own, size)| own.is(1) || own.same_as(size));
    ensure(fits && own.len() <= frame.len(), "its mask may broadcast the scores")?;
    let batch = op!(patch, Slice(op!(patch, Shape(q)), [0], [-2]));
    let zeros = op!(patch, Expand(patch.number(patch[q].ty.dtype(), 0.0), batch));
    let zeros = reshape_to(patch, zeros, &[lead, &[Dim::ONE, Dim::ONE]].concat())?;
    let spread = op!(patch, Add(bias, zeros));
    let shape = op!(patch, Concat(batch, op!(patch, Slice(op!(patch, Shape(spread)), [-2], [i64::MAX])); axis = 0));
    Ok(op!(patch, Reshape(spread, shape; allowzero = 1)))
}
