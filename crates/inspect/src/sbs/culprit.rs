//! Picks the node to blame.

use graphlathe_ir::{Graph, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::report::{Fault, Row, Status};

/// For each row, whether its error reaches an output that misses: through values that miss too, or
/// that were not compared.
pub(super) fn lasting(graph: &Graph, values: &[ValueId], rows: &[Row]) -> Vec<bool> {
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
        row_of.get(&value).into_iter().for_each(|&row| lasts[row] = misses(value));
    }
    lasts
}

/// The row that explains the most, and how. An overflow comes before an earlier inaccuracy, since
/// it would wreck the result even on exact operands.
pub(super) fn blame(rows: &[Row]) -> Option<(usize, Fault)> {
    let first = |status: Status, lasting: bool| {
        rows.iter().position(|row| row.status == status && (row.lasts || !lasting))
    };
    let own_fault = |lasting: bool| {
        [
            (Status::Overflow, Fault::Overflow),
            (Status::Shape, Fault::Shape),
            (Status::Own, Fault::Error),
        ]
        .into_iter()
        .filter_map(|(status, fault)| Some((first(status, lasting)?, fault)))
        .min_by_key(|&(row, fault)| (fault != Fault::Overflow, row))
    };
    let largest = || {
        let upstream = rows.iter().rposition(|row| row.lasts)?;
        let own = |row: &Row| row.own_rel_error.unwrap_or(0.0);
        let largest = rows[..=upstream].iter().position_max_by(|a, b| own(a).total_cmp(&own(b)));
        Some((largest?, Fault::Accumulation))
    };
    own_fault(true).or_else(largest).or_else(|| own_fault(false))
}
