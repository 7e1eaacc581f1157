//! Gives each vertex its horizontal place. Chains of vertices are tied into upright columns, and
//! each column is then drawn towards those that it is connected with.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;

use super::layers::Layers;

const ROUNDS: usize = 24;

#[derive(Clone, Default)]
struct Column {
    /// The columns beside it in some row, with the least distance between their middles.
    left: Vec<(usize, f64)>,
    right: Vec<(usize, f64)>,
    connected: Vec<usize>,
}

/// The middle of each vertex, given the room that it needs.
pub(super) fn place(layers: &Layers, widths: &[f64]) -> Vec<f64> {
    let column_of = tie(layers);
    let mut columns = vec![Column::default(); column_of.len()];
    for (&a, &b) in layers.rows.iter().flat_map(|row| row.iter().tuple_windows()) {
        let distance = (widths[a] + widths[b]) / 2.0;
        columns[column_of[a]].right.push((column_of[b], distance));
        columns[column_of[b]].left.push((column_of[a], distance));
    }
    for (upper, lower) in layers.below.iter().enumerate() {
        let a = column_of[upper];
        for b in lower.iter().map(|&lower| column_of[lower]).filter(|&b| b != a) {
            columns[a].connected.push(b);
            columns[b].connected.push(a);
        }
    }
    let order = left_to_right(&columns);
    let mut middles = vec![0.0; columns.len()];
    let lowest = |column: &Column, middles: &[f64]| {
        column.left.iter().map(|&(other, gap)| middles[other] + gap).fold(f64::MIN, f64::max)
    };
    order.iter().for_each(|&index| middles[index] = lowest(&columns[index], &middles).max(0.0));
    for &index in (0..ROUNDS).flat_map(|_| order.iter().rev().chain(&order)) {
        let column = &columns[index];
        if !column.connected.is_empty() {
            let pull = column.connected.iter().map(|&other| middles[other]).sum::<f64>();
            let highest = column.right.iter().map(|&(other, gap)| middles[other] - gap);
            middles[index] = highest
                .fold(pull / column.connected.len() as f64, f64::min)
                .max(lowest(column, &middles));
        }
    }
    column_of.into_iter().map(|column| middles[column]).collect()
}

/// For each vertex, the topmost one of its column. Ties never cross, so columns have an order.
fn tie(layers: &Layers) -> Vec<usize> {
    let mut column_of = (0..layers.row_of.len()).collect_vec();
    // How many boxes a vertex comes after, which tells the main line of a network from a side branch.
    let mut depth = vec![0usize; column_of.len()];
    for row in &layers.rows {
        for &vertex in row {
            let before = layers.above[vertex].iter().map(|&upper| depth[upper]).max();
            depth[vertex] = before.unwrap_or(0) + usize::from(layers.is_box(vertex));
        }
        let priority = |&(upper, lower): &(usize, usize)| {
            let kinds = (layers.is_box(upper), layers.is_box(lower));
            (kinds.0 != kinds.1, kinds.0 || kinds.1, Reverse(depth[upper]))
        };
        let edges =
            row.iter().flat_map(|&lower| layers.above[lower].iter().map(move |&u| (u, lower)));
        let mut tied = BTreeMap::new();
        for (upper, lower) in edges.sorted_by_key(priority) {
            let (top, bottom) = (layers.position[upper], layers.position[lower]);
            let is_clear =
                tied.range(..=top).next_back().is_none_or(|(&t, &b)| t < top && b < bottom)
                    && tied.range(top..).next().is_none_or(|(_, &b)| b > bottom);
            if is_clear {
                tied.insert(top, bottom);
                column_of[lower] = column_of[upper];
            }
        }
    }
    column_of
}

fn left_to_right(columns: &[Column]) -> Vec<usize> {
    let mut waiting = columns.iter().map(|column| column.left.len()).collect_vec();
    let mut order = waiting.iter().positions(|&count| count == 0).collect_vec();
    let mut next = 0;
    while let Some(&index) = order.get(next) {
        for &(other, _) in &columns[index].right {
            waiting[other] -= 1;
            order.extend((waiting[other] == 0).then_some(other));
        }
        next += 1;
    }
    order
}
