//! Adding nodes that stand for an old one.

use graphlathe_ir::{Graph, NodeBuilder, NodeId, Origin, Place, Tensor, ValueId, name, op};
use graphlathe_quantize::Layout;
use graphlathe_rewrite::Error;

use crate::QUANTIZE;

/// Runs `build`, and gives what it adds the origin of `source` and names that are derived from that node's.
pub(super) fn add_nodes<T>(
    graph: &mut Graph,
    place: Place,
    source: NodeId,
    build: impl FnOnce(&mut NodeBuilder<'_>) -> T,
) -> Result<T, Error> {
    let mut builder = NodeBuilder::new(graph, place);
    let built = build(&mut builder);
    let added = builder.finish();
    if let Some(failure) = added.failure {
        return Err(Error::of_pass(failure));
    }
    let stem = graph.label(source).clone();
    let origin = std::sync::Arc::new(Origin::merge(QUANTIZE, [graph.origin(source)]));
    for constant in added.constants {
        graph[constant].name = name!("{stem}/constant");
    }
    for node in added.nodes {
        let name = name!("{stem}/{}", graph[node].op.name());
        for result in graph[node].results().collect::<Vec<_>>() {
            graph[result].name = name.clone();
        }
        graph[node].name = name;
        graph[node].origin = Some(origin.clone());
    }
    Ok(built)
}

/// Has the node that computes `new`, which nothing reads, compute `old` in its place.
pub(super) fn take_over(graph: &mut Graph, old: ValueId, new: ValueId) {
    let Some(node) = graph.producer(new) else { return };
    graph.set_result(node, 0, Some(old));
    graph.remove_value(new);
}

/// Has the producer of `value` give its result under another name, so that a new node can compute
/// `value` from that. Returns it.
pub(super) fn divert(graph: &mut Graph, value: ValueId) -> Option<ValueId> {
    let node = graph.producer(value)?;
    let name = name!("{}_exact", graph[value].name);
    let diverted = graph.add_value(graph[value].block(), name, graph[value].ty.clone());
    graph.set_result(node, 0, Some(diverted));
    Some(diverted)
}

/// `vector` in the shape that broadcasts along the channels of a tensor with so many `axes`.
pub(super) fn along_channels(vector: Tensor, layout: Layout, axes: usize) -> Tensor {
    let later_axes = if layout == Layout::Image { axes.saturating_sub(2) } else { 0 };
    let shape = [vec![vector.len()], vec![1; later_axes]].concat();
    vector.reshaped(&shape).unwrap_or(vector)
}

/// `y` in the shape of `x`.
pub(super) fn shaped_like(builder: &mut NodeBuilder<'_>, y: ValueId, x: ValueId) -> ValueId {
    op!(builder, Reshape(y, op!(builder, Shape(x)); allowzero = 1))
}

/// Multiplies each block of the last axis of `x` by the square `matrix`.
pub(super) fn rotate(builder: &mut NodeBuilder<'_>, x: ValueId, matrix: Tensor) -> ValueId {
    let blocks = op!(builder, Reshape(x, [-1, matrix.shape()[0] as i64]));
    let rotated = op!(builder, MatMul(blocks, matrix));
    shaped_like(builder, rotated, x)
}

/// The transpose of a matrix, which is computed as it is read.
pub(super) fn transposed(matrix: &Tensor) -> Tensor {
    let &[rows, columns] = matrix.shape() else { return matrix.clone() };
    matrix.strided(&[columns, rows], 0, &[1, columns as isize]).unwrap_or_else(|| matrix.clone())
}
