//! A residual stream is rounded at each addition, and in a very deep network that alone is too much.

use graphlathe_ir::{Graph, Op, ValueId, ValueTable};

use crate::flow::{Flow, UnitId};

/// The additions that lie on a chain of more than `max_length` additions in a row.
pub(super) fn long_chains(graph: &Graph, flow: &Flow, max_length: usize) -> Vec<UnitId> {
    let additions =
        || flow.units().filter(|(_, unit)| matches!(unit.op(graph), Op::Add | Op::Sub | Op::Sum));

    // The length of the longest chain that ends in each value.
    let mut before = ValueTable::default();
    for (_, unit) in additions() {
        let length = longest(&before, unit.operands()) + 1;
        for value in unit.results() {
            before[value] = length;
        }
    }

    // The length of the longest chain that starts from each value.
    let mut after = ValueTable::default();
    let mut found = Vec::new();
    for (id, unit) in additions().rev() {
        let following = longest(&after, unit.results());
        for value in unit.operands() {
            after[value] = after[value].max(following + 1);
        }
        if longest(&before, unit.results()) + following > max_length {
            found.push(id);
        }
    }
    found
}

fn longest(lengths: &ValueTable<usize>, values: impl Iterator<Item = ValueId>) -> usize {
    values.map(|value| lengths[value]).max().unwrap_or(0)
}
