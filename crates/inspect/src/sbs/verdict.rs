//! From measurements to a report.

use graphlathe_check::measure::{Criterion, Deviation, Extent};
use graphlathe_ir::evaluate::EvalError;
use graphlathe_ir::{DType, Graph, NodeId, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::culprit::{find_cause, reaches_outputs};
use super::lockstep::{Measured, Measurement};
use super::report::{Culprit, Elements, FP16_MAX, Fault, Report, Row, Status};
use crate::error::{Error, SideBySideError};
use crate::matching::Matching;

/// The report, and the culprit's node. `other_outputs` says what is wrong with outputs that have no row.
pub(super) fn conclude(
    matching: &Matching<'_>,
    measured: Measured,
    other_outputs: Vec<String>,
    criterion: Criterion,
    is_quantized: bool,
    evaluator: String,
) -> Result<(Report, Option<NodeId>), Error> {
    let Matching { a, b, .. } = *matching;
    let Measured { values, failures: [of_a, of_b] } = measured;
    if values.is_empty() {
        if let Some((node, error)) = of_a.first() {
            let failure = SideBySideError::ReferenceFails {
                node: a.describe(*node),
                error: error.to_string(),
            };
            return Err(failure.into());
        }
        let has_matches = b.outputs().iter().any(|port| matching.of(port.value()).is_some());
        if of_b.is_empty() && !has_matches {
            return Err(SideBySideError::NothingInCommon.into());
        }
    }
    let failure = |side: &str, graph: &Graph, (node, error): &(NodeId, EvalError)| {
        format!("in {side}, {}: {error}", graph.describe(*node))
    };
    let mut notes = of_a.iter().map(|failed| failure("A", a, failed)).collect_vec();
    notes.extend(of_b.iter().map(|failed| failure("B", b, failed)));
    let mut rows = rows(matching, &values, criterion);
    let values = values.iter().map(|value| value.value).collect_vec();
    for (index, lasts) in reaches_outputs(b, &values, &rows).into_iter().enumerate() {
        rows[index].lasts = lasts;
    }
    let outputs_agree = other_outputs.is_empty()
        && of_b.is_empty()
        && rows.iter().all(|row| !row.is_output || row.status == Status::Ok);
    notes.extend(other_outputs);
    if let Some(Row { op, node, .. }) =
        rows.iter().find(|row| row.status == Status::Ok && row.b.inf > row.a.inf)
    {
        notes.push(format!("{op} {node:?} is the first with -inf where A has a finite mask value, which gives NaN only if a whole row is masked"));
    }
    // A failure that A shares, such as a custom operator, is no difference between them.
    let (node, culprit) = if let Some((node, error)) = of_b.first()
        && of_a.is_empty()
    {
        (Some(*node), Some(culprit(b, *node, Fault::Failure, error.to_string(), None)))
    } else if let Some(cause) = find_cause(b, &values, &rows, is_quantized) {
        (Some(cause.node), Some(culprit(b, cause.node, cause.fault, cause.why, Some(cause.row))))
    } else {
        (None, None)
    };
    let unmatched = matching.unmatched().count();
    Ok((
        Report { evaluator, criterion, outputs_agree, culprit, unmatched, notes, values: rows },
        node,
    ))
}

fn culprit(graph: &Graph, node: NodeId, fault: Fault, why: String, row: Option<usize>) -> Culprit {
    Culprit {
        node: graph.label(node).clone(),
        op: graph[node].op.to_string(),
        fault,
        why,
        line: graph.origin(node).line,
        row,
    }
}

/// What the status of one value depends on, beyond its own measurement.
struct Overview {
    criterion: Criterion,
    /// The first value that has another shape.
    first_other_shape: Option<ValueId>,
    /// The first value that has another shape or misses the criterion.
    first_miss: Option<ValueId>,
    /// The fp16 values that overflow even if they are given A's elements. Their readers never get
    /// A's operands, so their errors count as inherited.
    too_narrow: FxHashSet<ValueId>,
}

fn rows(matching: &Matching<'_>, values: &[Measurement], criterion: Criterion) -> Vec<Row> {
    let misses = |value: &&Measurement| value.whole.is_none_or(|whole| whole.misses(criterion));
    let is_too_narrow = |value: &&Measurement| {
        let reference = value.whole.unwrap_or_default().wanted;
        matching.b[value.value].ty.dtype() == Some(DType::F16)
            && value.own.is_some_and(|own| own.non_finite() > 0)
            && reference.max.max(-reference.min) > FP16_MAX
    };
    let overview = Overview {
        criterion,
        first_other_shape: values
            .iter()
            .find(|value| value.whole.is_none())
            .map(|first| first.value),
        first_miss: values.iter().find(misses).map(|first| first.value),
        too_narrow: values.iter().filter(is_too_narrow).map(|value| value.value).collect(),
    };
    values.iter().filter_map(|value| row(matching, value, &overview)).collect()
}

fn elements(graph: &Graph, value: ValueId, shape: &[usize], extent: Extent) -> Elements {
    let dtype = graph[value].ty.dtype().map_or("", |dtype| dtype.name());
    Elements {
        name: graph[value].name.clone(),
        ty: format!("{dtype}{shape:?}"),
        min: if extent.has_finite() { Some(extent.min) } else { None },
        max: if extent.has_finite() { Some(extent.max) } else { None },
        nan: extent.nan,
        inf: extent.inf,
    }
}

fn row(matching: &Matching<'_>, measured: &Measurement, overview: &Overview) -> Option<Row> {
    let Measurement { value, counterpart, shapes: [shape_in_a, shape_in_b], whole, own, is_reset } =
        measured;
    let Overview { criterion, first_other_shape, first_miss, ref too_narrow } = *overview;
    let b = matching.b;
    let node = b.producer(*value)?;
    let status = match (whole, own) {
        (None, None) if first_other_shape == Some(*value) => Status::Shape,
        (None, _) => Status::Inherited,
        (Some(whole), _) if !whole.misses(criterion) => Status::Ok,
        _ if b[node].operands().any(|operand| too_narrow.contains(&operand)) => Status::Inherited,
        (Some(whole), Some(own)) if whole.non_finite() > 0 && own.non_finite() > 0 => {
            Status::Overflow
        }
        (_, Some(own)) if own.misses(criterion) => Status::Own,
        // With no run on A's operands to go by, the first value that misses has nothing to inherit from.
        (Some(_), None) if first_miss == Some(*value) => Status::Own,
        _ => Status::Inherited,
    };
    let [whole_error, own_error] =
        [whole, own].map(|deviation| deviation.filter(Deviation::has_finite_pairs));
    Some(Row {
        node: b.label(node).clone(),
        op: b[node].op.to_string(),
        status,
        abs_error: whole_error.map(|whole| whole.largest),
        rel_error: whole_error.as_ref().map(Deviation::relative),
        own_abs_error: own_error.map(|own| own.largest),
        own_rel_error: own_error.as_ref().map(Deviation::relative),
        b: elements(b, *value, shape_in_b, whole.unwrap_or_default().got),
        a: elements(matching.a, *counterpart, shape_in_a, whole.unwrap_or_default().wanted),
        matched_by: matching.evidence(*value),
        lasts: false,
        is_output: b.is_interface(*value),
        is_reset: *is_reset,
    })
}
