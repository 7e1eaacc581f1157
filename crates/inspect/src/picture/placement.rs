//! Gives each vertex its horizontal place. Chains of vertices are tied into upright columns, and
//! each column is then drawn towards those that it is connected with.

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
    let lowest = |column: &Column, middles: &[f64]| {
        column.left.iter().map(|&(other, gap)| middles[other] + gap).fold(f64::MIN, f64::max)
    };
    let highest = |column: &Column, middles: &[f64]| {
        column.right.iter().map(|&(other, gap)| middles[other] - gap).fold(f64::MAX, f64::min)
    };
    // Halfway between everything pushed to the left and everything pushed to the right.
    let mut leftmost = vec![0.0; columns.len()];
    for &at in &order {
        leftmost[at] = lowest(&columns[at], &leftmost).max(0.0);
    }
    let mut rightmost = vec![0.0; columns.len()];
    for &at in order.iter().rev() {
        rightmost[at] = highest(&columns[at], &rightmost).min(0.0);
    }
    let mut middles = leftmost.iter().zip(rightmost).map(|(a, b)| (a + b) / 2.0).collect_vec();
    for &at in (0..ROUNDS).flat_map(|_| order.iter().rev().chain(&order)) {
        let column = &columns[at];
        let pulls = column
            .connected
            .iter()
            .map(|&other| middles[other])
            .sorted_by(f64::total_cmp)
            .collect_vec();
        // In line with a middle neighbour: of two, the nearer one.
        let medians = [pulls.len().saturating_sub(1) / 2, pulls.len() / 2]
            .into_iter()
            .filter_map(|index| pulls.get(index));
        let distance = |pull: &&f64| (**pull - middles[at]).abs();
        if let Some(&pull) = medians.min_by(|a, b| distance(a).total_cmp(&distance(b))) {
            middles[at] = pull.min(highest(column, &middles)).max(lowest(column, &middles));
        }
    }
    column_of.into_iter().map(|column| middles[column]).collect()
}

/// For each vertex, the topmost one of its column. Ties never cross, so columns have an order.
/// A column of boxes ends at a fork or a join, or each layer of a network would stand beside the last.
fn tie(layers: &Layers) -> Vec<usize> {
    let mut column_of = (0..layers.row_of.len()).collect_vec();
    let is_lane = |&(upper, lower): &(usize, usize)| !layers.is_box(upper) && !layers.is_box(lower);
    let is_chain = |&(upper, lower): &(usize, usize)| {
        layers.is_box(upper)
            && layers.is_box(lower)
            && layers.below[upper].len() == 1
            && layers.above[lower].len() == 1
    };
    for row in &layers.rows {
        let edges = row
            .iter()
            .flat_map(|&lower| layers.above[lower].iter().map(move |&upper| (upper, lower)));
        let mut tied = BTreeMap::new();
        for (upper, lower) in edges.clone().filter(is_lane).chain(edges.filter(is_chain)) {
            let top = layers.position[upper];
            let bottom = layers.position[lower];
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

/// A topological order, breadth first. Columns are moved in this order, so another one, such as
/// the depth-first one of `petgraph`, would give another picture.
fn left_to_right(columns: &[Column]) -> Vec<usize> {
    let mut waiting = columns.iter().map(|column| column.left.len()).collect_vec();
    let mut order = waiting.iter().positions(|&count| count == 0).collect_vec();
    let mut next = 0;
    while let Some(&index) = order.get(next) {
        for &(other, _) in &columns[index].right {
            waiting[other] -= 1;
            if waiting[other] == 0 {
                order.push(other);
            }
        }
        next += 1;
    }
    order
}
