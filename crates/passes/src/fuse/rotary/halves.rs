//! Proves that a table of sines or cosines holds the same values in both halves of its last axis.

use graphlathe_ir::{Dim, Graph, NodeId, Op, Tensor, ValueId};
use graphlathe_rewrite::Matching;
use graphlathe_rewrite::matchers::reshapes::reshaped_operand;
use graphlathe_rewrite::matchers::transposes::transposed;
use rustc_hash::FxHashSet;

/// How many axes the proof may visit.
const MAX_AXES: usize = 64;

/// One axis of a value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Axis {
    value: ValueId,
    /// 1 is the last axis. Counted so, broadcasting does not move it.
    from_back: usize,
}

impl Axis {
    fn size(self, graph: &Graph) -> Option<&Dim> {
        graph[self.value].ty.shape()?.iter().rev().nth(self.from_back - 1)
    }

    /// Whether the value provably lacks this axis, or has size 1 on it.
    fn is_broadcast(self, graph: &Graph) -> bool {
        graph[self.value].ty.rank().is_some() && self.size(graph).is_none_or(|size| size.is(1))
    }
}

/// Follows the last axis of `table` back, until each path ends in a constant with equal halves or
/// in a Concat of a value with itself.
pub fn has_equal_halves(graph: &Graph, table: ValueId) -> bool {
    let mut pending = vec![Axis { value: table, from_back: 1 }];
    let mut seen = FxHashSet::default();
    while let Some(axis) = pending.pop() {
        if !seen.insert(axis) {
            continue;
        }
        if seen.len() > MAX_AXES {
            return false;
        }
        if let Some(tensor) = graph.constant(axis.value) {
            if !constant_has_equal_halves(&tensor, axis.from_back) {
                return false;
            }
            continue;
        }
        let Some(sources) = sources(graph, axis) else { return false };
        if sources.iter().any(|source| source.size(graph) != axis.size(graph)) {
            return false;
        }
        pending.extend(sources);
    }
    true
}

fn constant_has_equal_halves(tensor: &Tensor, from_back: usize) -> bool {
    let row_elements: usize = tensor.shape().iter().rev().take(from_back).product();
    let row_bytes = row_elements * tensor.dtype().bits() / 8;
    let has_equal_halves = |row: &[u8]| row[..row.len() / 2] == row[row.len() / 2..];
    row_bytes > 0 && tensor.bytes().chunks(row_bytes).all(has_equal_halves)
}

/// The axes of operands that must have equal halves for `axis` to have them. `None` if the node that
/// makes the value does not preserve that.
fn sources(graph: &Graph, axis: Axis) -> Option<Vec<Axis>> {
    let Axis { value, from_back } = axis;
    let id = graph.producer(value)?;
    let node = &graph[id];
    let rank = graph[value].ty.rank()?;
    let from_front = rank as i64 - from_back as i64;
    let same_axis_of = |value: ValueId| Axis { value, from_back };
    let source = match node.kind() {
        Op::Concat
            if axis_attribute(graph, id) == Some(from_front)
                && matches!(node.inputs(), [a, b] if a == b) =>
        {
            return Some(Vec::new());
        }
        Op::Transpose => {
            let (x, order) = transposed(graph, value)?;
            Axis { value: x, from_back: rank - order[from_front as usize] as usize }
        }
        Op::Slice => {
            let cut_axes = graph.constant_ints(id, 3).ok()??;
            if cut_axes.contains(&from_front) || cut_axes.contains(&-(from_back as i64)) {
                return None;
            }
            same_axis_of(node.input(0)?)
        }
        // It picks whole rows, such as those of the tokens' positions.
        Op::Gather
            if axis_attribute(graph, id) == Some(0)
                && graph[node.input(0)?].ty.rank().is_some_and(|rank| rank > from_back) =>
        {
            same_axis_of(node.input(0)?)
        }
        Op::Expand => same_axis_of(node.input(0)?),
        op if op.is_elementwise() => {
            let axes = node.operands().map(same_axis_of);
            return Some(axes.filter(|axis| !axis.is_broadcast(graph)).collect());
        }
        _ if from_back == 1 => same_axis_of(reshaped_operand(graph, id)?),
        _ => return None,
    };
    Some(vec![source])
}

/// The attribute `axis`, counted from the front of the first input.
fn axis_attribute(graph: &Graph, node: NodeId) -> Option<i64> {
    graph.axis(graph[node].input(0)?, graph[node].int("axis")?).ok()
}
