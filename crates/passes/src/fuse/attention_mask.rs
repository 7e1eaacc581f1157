//! The mask of a fused Attention.
//!
//! A huge negative number swallows the score that it is added to, so in the spelled-out form a
//! query whose keys are all masked gets the mean of the values. ONNX Runtime gives it zeros. Such
//! a dead row is therefore unmasked and its query zeroed, which gives the mean again.

use graphlathe_ir::{DType, Dim, Graph, Source, ValueId};

use super::statistics::take;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};
use crate::simplify::arithmetic::uniform;
use crate::simplify::positions::is_all_true;
use crate::simplify::reshape::{reshape_to, with_rank};
use crate::{families, op};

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

/// From here down, a number leaves nothing of a score that it is added to.
pub fn swallows(dtype: DType) -> f64 {
    if dtype == DType::F16 { -65000.0 } else { -1e30 }
}

/// From here down, a score has no weight beside any real one.
const OUTWEIGHED: f64 = -1e9;

/// Reads an added `where(condition, 0, huge)` as a selection.
fn as_selection(graph: &Graph, term: &Term, dtype: DType) -> Term {
    let selection = || {
        let Term::Added { bias, factor } = term.clone() else { return None };
        let [condition, when, otherwise] = take(graph, bias, "Where", &mut Vec::new())?;
        let (when, otherwise) =
            (uniform(graph, when)? * factor, uniform(graph, otherwise)? * factor);
        let fill = when.min(otherwise);
        (when.max(otherwise) == 0.0 && fill <= swallows(dtype)).then_some(Term::Selected {
            condition,
            keeps: when == 0.0,
            fill,
        })
    };
    selection().unwrap_or_else(|| term.clone())
}

/// Whether `bias` may hold numbers that swallow.
fn may_swallow(graph: &Graph, bias: ValueId, limit: f64, depth: usize) -> bool {
    if let Some(tensor) = graph.constant(bias) {
        return tensor.chunks().any(|chunk| {
            tensor
                .read_f64s(chunk)
                .is_none_or(|numbers| numbers.iter().any(|number| number.abs() >= -limit))
        });
    }
    let Source::Node(id) = graph[bias].source() else { return true };
    let (node, op) = (&graph[id], graph[id].kind());
    let mut floats = node.operands().filter(|&x| graph[x].ty.dtype().is_none_or(DType::is_float));
    let combines = families::selects(op) || matches!(op, "Add" | "Cast" | "Mul" | "Sub");
    !families::is_bounded(op)
        && (!combines || depth == 0 || floats.any(|x| may_swallow(graph, x, limit, depth - 1)))
}

/// Returns the queries and the mask. Queries and keys have their lengths on the last axis but one.
pub fn build(
    patch: &mut Patch<'_>,
    terms: &[Term],
    q: ValueId,
    k: ValueId,
) -> Rewrite<(ValueId, Option<ValueId>)> {
    let (dtype, rank) = (patch.dtype(q)?, patch.rank(q)?);
    // A term in other batch axes can be added to earlier ones, but cannot select among them.
    let plain = terms.iter().take_while(|term| !matches!(term, Term::Regrouped(_))).count();
    let selections = terms[..plain].iter().map(|term| as_selection(patch, term, dtype));
    let mut terms: Vec<Term> = selections.chain(terms[plain..].iter().cloned()).collect();
    terms.retain(|term| !matches!(*term, Term::Selected { condition, keeps: true, .. } if is_all_true(patch, condition)));
    while terms.pop_if(|term| matches!(term, Term::Regrouped(_))).is_some() {}
    let (mask, alive) = match *terms.as_slice() {
        [] => return Ok((q, None)),
        [Term::Selected { condition, keeps, fill }] => {
            ensure(
                fill <= OUTWEIGHED.max(swallows(dtype)),
                "its masked scores are not low enough to have no weight",
            )?;
            let condition = narrowest(patch, condition);
            let keep = if keeps { condition } else { op!(patch, Not(condition)) };
            let keep = with_rank(patch, keep, rank)?;
            // With minus infinity a dead row was NaN, or zeros after a guard.
            let alive = fill.is_finite().then(|| op!(patch, ReduceMax(keep, [-1])));
            (alive.map_or(keep, |alive| op!(patch, Or(keep, op!(patch, Not(alive))))), alive)
        }
        _ => {
            let bias = sum(patch, &terms, q)?;
            let bias = with_rank(patch, bias, rank)?;
            revive(patch, bias, dtype)
        }
    };
    let q = alive.map_or(q, |alive| op!(patch, Mul(q, patch.cast(alive, dtype))));
    let mask = if rank == 3 { op!(patch, Unsqueeze(mask, [1])) } else { mask };
    // ONNX Runtime does not broadcast a mask along queries or keys.
    let length = |x: ValueId| patch.shape(x).map(|shape| shape[rank as usize - 2].clone());
    let complete = patch.shape(mask)?[2..]
        .iter()
        .zip([length(q)?, length(k)?])
        .all(|(own, wanted): (&Dim, Dim)| own.same_as(&wanted));
    let lengths = |patch: &mut Patch<'_>| op!(patch, Concat(patch.size(q, rank - 2), patch.size(k, rank - 2); axis = 0));
    Ok((q, Some(if complete { mask } else { op!(patch, Expand(mask, lengths(patch))) })))
}

/// `condition` before whatever only broadcasts it.
fn narrowest(graph: &Graph, mut condition: ValueId) -> ValueId {
    let narrower = |condition: ValueId| {
        let expanded = take(graph, condition, "Expand", &mut Vec::new()).map(|[x]| x);
        let mut terms =
            graph.made_by(condition, "And").into_iter().flat_map(|and| graph.commuted(and));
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
                    fill <= swallows(dtype),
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

/// Lifts each dead row by its maximum; and gives the flags of the others, if there may be dead ones.
/// A row of minus infinity stays what it is.
pub fn revive(patch: &mut Patch<'_>, bias: ValueId, dtype: DType) -> (ValueId, Option<ValueId>) {
    if !may_swallow(patch, bias, swallows(dtype), 12) {
        return (bias, None);
    }
    let top = op!(patch, ReduceMax(bias, [-1]));
    let alive = op!(patch, Greater(top, swallows(dtype)));
    let unchanged = op!(patch, Or(alive, op!(patch, IsInf(top))));
    (op!(patch, Sub(bias, op!(patch, Where(unchanged, 0.0, top)))), Some(alive))
}

/// The bias that `mask` is, if it has had its dead rows lifted.
pub fn without_dead_rows(graph: &Graph, mask: ValueId) -> Option<ValueId> {
    let inner = &mut Vec::new();
    let [bias, lift] = take(graph, mask, "Sub", inner)?;
    let [unchanged, zero, top] = take(graph, lift, "Where", inner)?;
    let keeps_live_rows = |(alive, _): (ValueId, ValueId)| {
        let compared = take(graph, alive, "Greater", &mut Vec::new());
        compared.is_some_and(|[x, limit]| {
            x == top && graph.item(limit).is_some_and(|limit| limit < 0.0)
        })
    };
    let is_lift = uniform(graph, zero)? == 0.0
        && graph.commuted(graph.made_by(unchanged, "Or")?).any(keeps_live_rows);
    (is_lift && row_maximum_of(graph, top)? == bias).then_some(bias)
}

/// What `top` holds the maximum of each row of.
pub fn row_maximum_of(graph: &Graph, top: ValueId) -> Option<ValueId> {
    let node = graph.made_by(top, "ReduceMax").filter(|&node| graph[node].flag("keepdims"))?;
    let [source, axes] = graph.operands(node).ok()?;
    (graph.ints(axes)? == [-1]).then_some(source)
}

/// What `mask` was before its dead rows were unmasked and it was broadcast, if they were.
pub fn revived(graph: &Graph, mut mask: ValueId) -> Option<ValueId> {
    let inner = &mut Vec::new();
    if let Some([narrow]) = take(graph, mask, "Expand", inner) {
        mask = narrow;
    }
    without_dead_rows(graph, mask).or_else(|| {
        graph.commuted(graph.made_by(mask, "Or")?).find_map(|(keep, dead)| {
            let [alive] = take(graph, dead, "Not", inner)?;
            (row_maximum_of(graph, alive)? == keep).then_some(keep)
        })
    })
}
