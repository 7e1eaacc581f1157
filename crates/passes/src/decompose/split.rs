//! Split, with parts of unequal or computed sizes.

use graphlathe_ir::{Graph, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, Patch, Rewrite, matches};
use itertools::Itertools;

/// The length of each part of a Split, if all are fixed.
pub fn fixed_parts(graph: &Graph, id: NodeId) -> Option<Vec<i64>> {
    let node = &graph[id];
    let axis = graph.axis(node.input(0)?, node.int("axis").unwrap_or(0)).ok()?;
    let axis = usize::try_from(axis).ok()?;
    node.outputs().iter().map(|&part| graph[part?].ty.shape()?.get(axis)?.fixed()).collect()
}

/// Old versions take the sizes as constants only, and without them split evenly only.
pub fn split(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let needs_new_version = match patch[node].input(1) {
        Some(sizes) => patch.ints(sizes).is_none(),
        None => patch[node].int("num_outputs").is_some(),
    };
    matches(needs_new_version)?;
    let Some(sizes) = fixed_parts(patch, node) else { return split_as_slices(patch, node) };
    let axis = patch[node].int("axis").unwrap_or(0);
    let inputs = vec![x.into(), sizes.clone().into()];
    let parts = patch.emit_results(Op::Split, inputs, attrs![axis = axis], sizes.len());
    patch.finish_all(&parts.into_iter().map(Some).collect_vec())
}

/// Replaces a Split by one Slice for each part, with constant bounds where the lengths are known.
pub fn split_as_slices(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let axis = patch[node].int("axis").unwrap_or(0);
    let sizes = patch[node].input(1);
    let parts = match fixed_parts(patch, node).or_else(|| patch.known_ints(sizes?)) {
        Some(lengths) => fixed_slices(patch, x, axis, &lengths),
        None => computed_slices(patch, node, x, axis),
    };
    patch.finish_all(&parts.into_iter().map(Some).collect_vec())
}

fn fixed_slices(patch: &mut Patch<'_>, x: ValueId, axis: i64, lengths: &[i64]) -> Vec<ValueId> {
    let mut parts = Vec::new();
    let mut start = 0i64;
    for &length in lengths {
        let end = start.saturating_add(length);
        parts.push(op!(patch, Slice(x, [start], [end], [axis])));
        start = end;
    }
    parts
}

/// Without given sizes the length of a part is rounded up, and the last part has what is left.
fn computed_slices(patch: &mut Patch<'_>, node: NodeId, x: ValueId, axis: i64) -> Vec<ValueId> {
    let count = patch[node].outputs().len() as i64;
    let rounded_up = op!(patch, Add(patch.size(x, axis), [count - 1]));
    let even_length = op!(patch, Div(rounded_up, [count]));
    let mut parts = Vec::new();
    let mut start = patch.add_constant(Tensor::vector(&[0i64]));
    for index in 0..count {
        let length = match patch[node].input(1) {
            Some(sizes) => op!(patch, Gather(sizes, [index])),
            None => even_length,
        };
        let end = op!(patch, Add(start, length));
        parts.push(op!(patch, Slice(x, start, end, [axis])));
        start = end;
    }
    parts
}
