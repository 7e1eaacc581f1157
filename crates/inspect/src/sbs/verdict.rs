//! From measurements to a report.

use graphlathe_ir::evaluate::EvalError;
use graphlathe_ir::{DType, Graph, NodeId, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::culprit::{blame, explain, lasting};
use super::deviation::{Criterion, Deviation, FP16_MAX};
use super::lockstep::{Measured, Measurement};
use super::report::{Culprit, Elements, Fault, Report, Row, Status};
use crate::Error;
use crate::matching::Matching;

/// The report, and the culprit's node. `other_outputs` says what is wrong with outputs that have no row.
pub(super) fn conclude(
    matching: &Matching<'_>,
    Measured { values, failures: [of_a, of_b] }: Measured,
    other_outputs: Vec<String>,
    criterion: Criterion,
    evaluator: String,
) -> Result<(Report, Option<NodeId>), Error> {
    let (a, b) = (matching.a, matching.b);
    let failure = |side: &str, graph: &Graph, (node, error): &(NodeId, EvalError)| {
        format!("in {side}, {}: {error}", graph.describe(*node))
    };
    let mut notes = of_a.iter().map(|failed| failure("A", a, failed)).collect_vec();
    let has_matches = b.outputs().iter().any(|port| matching.of(port.value()).is_some());
    if values.is_empty() && (!of_a.is_empty() || (of_b.is_empty() && !has_matches)) {
        let cause = notes.first().map_or("the two have no value in common", String::as_str);
        return Err(Error::Refused(format!("nothing could be compared: {cause}")));
    }
    notes.extend(of_b.iter().map(|failed| failure("B", b, failed)));
    let (mut rows, values) =
        (rows(matching, &values, criterion), values.iter().map(|value| value.value).collect_vec());
    for (index, lasts) in lasting(b, &values, &rows).into_iter().enumerate() {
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
    let blamed = blame(&rows).and_then(|(row, fault)| {
        Some((b.producer(values[row])?, fault, explain(b, &values, &rows, row, fault), Some(row)))
    });
    // A failure that A shares, such as a custom operator, is no difference between them.
    let failed = of_b.first().filter(|_| of_a.is_empty());
    let blamed =
        failed.map(|(node, error)| (*node, Fault::Failure, error.to_string(), None)).or(blamed);
    let node = blamed.as_ref().map(|blamed| blamed.0);
    let culprit = blamed.map(|(node, fault, why, row)| Culprit {
        node: b.label(node).clone(),
        op: b[node].op.to_string(),
        fault,
        why,
        line: b.origin(node).line,
        row,
    });
    let unmatched = matching.unmatched().count();
    Ok((
        Report { evaluator, criterion, outputs_agree, culprit, unmatched, notes, values: rows },
        node,
    ))
}

fn rows(matching: &Matching<'_>, values: &[Measurement], criterion: Criterion) -> Vec<Row> {
    let firsts = [
        values.iter().position(|value| value.whole.is_none()),
        values.iter().position(|value| value.whole.is_none_or(|whole| whole.misses(criterion))),
    ];
    // Values that cannot hold A's elements, so that their readers have no fair trial.
    let is_unfit = |value: &&Measurement| {
        let reference = value.whole.unwrap_or_default().extents[0];
        matching.b[value.value].ty.dtype() == Some(DType::F16)
            && value.own.is_some_and(|own| own.non_finite > 0)
            && reference.max.max(-reference.min) > FP16_MAX
    };
    let unfit = values.iter().filter(is_unfit).map(|value| value.value).collect();
    let row = |(index, value)| {
        row(matching, value, criterion, firsts.map(|first| first == Some(index)), &unfit)
    };
    values.iter().enumerate().filter_map(row).collect()
}

fn row(
    matching: &Matching<'_>,
    measured: &Measurement,
    criterion: Criterion,
    is_first: [bool; 2],
    unfit: &FxHashSet<ValueId>,
) -> Option<Row> {
    let Measurement { value, counterpart, shapes, whole, own, is_reset } = measured;
    let (b, node) = (matching.b, matching.b.producer(*value)?);
    let side = |index: usize, graph: &Graph, value: ValueId| {
        let extent = whole.unwrap_or_default().extents[index];
        Elements {
            name: graph[value].name.clone(),
            ty: format!(
                "{}{:?}",
                graph[value].ty.dtype().map_or("", |dtype| dtype.name()),
                shapes[index]
            ),
            min: Some(extent.min).filter(|x| x.is_finite()),
            max: Some(extent.max).filter(|x| x.is_finite()),
            nan: extent.nan,
            inf: extent.inf,
        }
    };
    let [first_shape, first_miss] = is_first;
    let status = match (whole, own) {
        (None, None) if first_shape => Status::Shape,
        (None, _) => Status::Inherited,
        (Some(whole), _) if !whole.misses(criterion) => Status::Ok,
        _ if b[node].operands().any(|operand| unfit.contains(&operand)) => Status::Inherited,
        (Some(whole), Some(own)) if whole.non_finite > 0 && own.non_finite > 0 => Status::Overflow,
        (_, Some(own)) if own.misses(criterion) => Status::Own,
        // With no run on A's operands to go by, the first value that misses has nothing to inherit from.
        (Some(_), None) if first_miss => Status::Own,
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
        b: side(1, b, *value),
        a: side(0, matching.a, *counterpart),
        matched_by: matching.evidence(*value),
        lasts: false,
        is_output: b.is_interface(*value),
        is_reset: *is_reset,
    })
}
