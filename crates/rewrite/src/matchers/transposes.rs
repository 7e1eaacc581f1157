//! Transposes, and orders of axes.

use graphlathe_ir::{Graph, NodeId, Op, ValueId};
use itertools::Itertools;

use crate::matching::Matching;

/// The order of axes, if `node` is a Transpose with a valid one.
pub fn permutation(graph: &Graph, node: NodeId) -> Option<Vec<i64>> {
    if graph[node].kind() != Op::Transpose {
        return None;
    }
    let Some(order) = graph[node].ints("perm") else {
        let rank = graph.rank(graph[node].input(0)?).ok()?;
        return Some((0..rank).rev().collect());
    };
    let is_permutation = order.iter().copied().sorted().eq(0..order.len() as i64);
    if is_permutation { Some(order.to_vec()) } else { None }
}

/// The operand and the order of axes, if `value` is made by a Transpose.
pub fn transposed(graph: &Graph, value: ValueId) -> Option<(ValueId, Vec<i64>)> {
    let node = graph.made_by(value, Op::Transpose)?;
    Some((graph[node].input(0)?, permutation(graph, node)?))
}

/// The order that swaps the last two of `rank` axes.
pub fn swap_last(rank: usize) -> Vec<i64> {
    let kept = rank.saturating_sub(2) as i64;
    (0..kept).chain((kept..rank as i64).rev()).collect()
}

/// The order of one Transpose that does the work of `first` and then `second`.
pub fn compose(first: &[i64], second: &[i64]) -> Vec<i64> {
    second.iter().filter_map(|&axis| first.get(axis as usize).copied()).collect()
}
