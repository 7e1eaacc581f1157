//! Finds the node that causes the error.

use graphlathe_ir::{Graph, NodeId, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::amplifier::{Amplifier, find_amplifier};
use super::layer::{layer_behind, worst_own_error};
use super::report::{Fault, Row, Status};
use crate::table::figure;

/// For each row, whether its error reaches an output that misses: through values that miss too, or
/// that were not compared.
pub(super) fn reaches_outputs(graph: &Graph, values: &[ValueId], rows: &[Row]) -> Vec<bool> {
    let row_of: FxHashMap<ValueId, usize> = values.iter().copied().zip(0..).collect();
    let misses =
        |value: ValueId| row_of.get(&value).is_none_or(|&row| rows[row].status != Status::Ok);
    let outputs =
        rows.iter().zip(values).filter(|(row, _)| row.is_output && row.status != Status::Ok);
    let goals = outputs.map(|(_, &value)| value);
    let is_cut = |value: ValueId| {
        !misses(value) || row_of.get(&value).is_some_and(|&row| rows[row].is_reset)
    };
    let mut lasts = vec![false; rows.len()];
    for value in graph.needed_for(goals, is_cut).into_iter().flat_map(|node| graph[node].results())
    {
        if let Some(&row) = row_of.get(&value) {
            lasts[row] = misses(value);
        }
    }
    lasts
}

/// A node that is at fault, and the row in which that shows.
pub(super) struct Cause {
    pub node: NodeId,
    pub row: usize,
    pub fault: Fault,
    /// The fault as a phrase.
    pub why: String,
}

/// The row that explains the most, and how. An overflow comes before an earlier inaccuracy, since
/// it would ruin the result even on exact operands.
pub(super) fn find_cause(
    graph: &Graph,
    values: &[ValueId],
    rows: &[Row],
    is_quantized: bool,
) -> Option<Cause> {
    let first = |status: Status, must_reach_outputs: bool| {
        rows.iter().position(|row| row.status == status && (row.lasts || !must_reach_outputs))
    };
    let own_fault = |must_reach_outputs: bool| {
        [
            (Status::Overflow, Fault::Overflow),
            (Status::Shape, Fault::Shape),
            (Status::Own, Fault::Error),
        ]
        .into_iter()
        .filter_map(|(status, fault)| Some((first(status, must_reach_outputs)?, fault)))
        .min_by_key(|&(row, fault)| (fault != Fault::Overflow, row))
    };
    let largest = || {
        let upstream = rows.iter().rposition(|row| row.lasts)?;
        let own = |row: &Row| row.own_rel_error.unwrap_or(0.0);
        let largest = rows[..=upstream].iter().position_max_by(|a, b| own(a).total_cmp(&own(b)));
        Some((largest?, Fault::Accumulation))
    };
    // NaN can come from operands that are within the tolerance, as from a row that is all -inf.
    let not_finite = || {
        let first = rows.iter().position(|row| row.lasts && row.has_new_non_finite())?;
        Some((first, Fault::Overflow))
    };
    let explained = |(row, fault)| (row, fault, explain(&rows[row], fault));
    let (row, fault, mut why) = if let Some(found) = own_fault(true).or_else(not_finite) {
        match found {
            (_, Fault::Error) if is_quantized => explained((worst_own_error(rows)?, Fault::Error)),
            _ => explained(found),
        }
    } else if let Some(amplifier) = find_amplifier(graph, values, rows) {
        (amplifier.row, Fault::Amplification, explain_amplifier(rows, amplifier))
    } else {
        // In a quantized model, an error that fades is to be expected.
        let is_remarkable = |&(_, fault): &(usize, Fault)| !is_quantized || fault != Fault::Error;
        explained(largest().or_else(|| own_fault(false).filter(is_remarkable))?)
    };
    let is_rounding = is_quantized && matches!(fault, Fault::Error | Fault::Accumulation);
    let (node, others) = match layer_behind(graph, values, row) {
        Some(layer) if is_rounding => layer,
        _ => (graph.producer(values[row])?, unmatched_span(graph, values, row)),
    };
    why.extend(others);
    Some(Cause { node, row, fault, why })
}

fn explain_amplifier(rows: &[Row], Amplifier { before, row, after }: Amplifier) -> String {
    let small = rows[before].rel_error.map(figure).unwrap_or_default();
    let large = match rows[after].rel_error {
        Some(error) => format!("one of {}", figure(error)),
        None => format!("a result of {}, where A's is {}", rows[after].b.ty, rows[after].a.ty),
    };
    let place = if after == row { String::new() } else { format!(", in {:?}", rows[after].b.name) };
    format!(
        "no node misses by itself, but this one amplifies an inherited error of {small} to {large}{place}"
    )
}

/// A fault that shows in the row itself, as a phrase.
fn explain(row: &Row, fault: Fault) -> String {
    let figure = |x: Option<f64>| x.map(figure).unwrap_or_default();
    let inf = row.b.inf;
    let nan = row.b.nan;
    let peak = figure(row.a.peak());
    let what = match (fault, row.status, row.own_rel_error) {
        (Fault::Overflow, Status::Overflow, _) => format!(
            "it overflows: {inf} elements are infinite and {nan} NaN, where A's result reaches {peak}"
        ),
        (Fault::Overflow, ..) => {
            format!("{inf} elements are infinite and {nan} NaN on B's operands, though not on A's")
        }
        (Fault::Shape, ..) => format!("its result is {}, and A's is {}", row.b.ty, row.a.ty),
        (Fault::Accumulation, _, own) => format!(
            "no node misses by itself, but small errors add up; this one makes the largest, {}",
            figure(own)
        ),
        (_, _, None) => format!("it is the first that misses, by {}", figure(row.rel_error)),
        (_, _, own) => format!("it makes an error of {} even on A's operands", figure(own)),
    };
    let fades = if row.lasts || fault == Fault::Accumulation {
        ""
    } else {
        ", which fades before the outputs"
    };
    format!("{what}{fades}")
}

/// The float nodes before a value that had no row, and so may be the real cause.
fn unmatched_span(graph: &Graph, values: &[ValueId], index: usize) -> Option<String> {
    let row_of: FxHashMap<ValueId, usize> = values.iter().copied().zip(0..).collect();
    let mut span = graph.needed_for([values[index]], |value| row_of.contains_key(&value));
    let own = span.pop()?;
    let is_float = |value: ValueId| graph[value].ty.dtype().is_none_or(|dtype| dtype.is_float());
    span.retain(|&node| {
        graph[node].results().any(is_float)
            && graph[node].operands().any(|value| graph[value].weight.is_none())
    });
    let agreed = |node: NodeId| {
        graph[node]
            .operands()
            .filter(|&value| is_float(value))
            .filter_map(|value| row_of.get(&value))
            .max()
    };
    // Values are matched by their elements only up to a fault, so it is likeliest just after the last of them.
    let likeliest = span.iter().rev().copied().max_by_key(|&node| agreed(node))?;
    let lead = if agreed(own) > agreed(likeliest) { "such as" } else { "likeliest" };
    Some(format!(
        ". The cause may also be among the {} nodes before it that A has no counterpart for: {lead} {}",
        span.len(),
        graph.describe(likeliest)
    ))
}
