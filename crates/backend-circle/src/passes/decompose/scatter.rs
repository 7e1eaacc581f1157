//! Scatters, for which there is no kernel: each element of the result looks for its update.

use graphlathe_ir::{DType, Graph, Node, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, Patch, Rewrite, Rule, ensure};
use itertools::Itertools;

use super::indexing::{Rows, as_rows, from_front_i32, ramp};
use crate::passes::axes::{Run, element_count};
use crate::passes::emit::{check_table_size, concat, int32s, reshape, slice, take};
use crate::passes::matchers::{axis_of, sizes, sizes_of_rank};

pub const RULES: &[Rule] =
    &[Rule { name: "scatter", roots: &[Op::ScatterElements, Op::ScatterND], rewrite: scatter }];

fn scatter(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, _, updates] = patch.operands(id)?;
    let shape = sizes(patch, x)?;
    let update_shape = sizes(patch, updates)?;
    let replaces = patch[id].string("reduction") == Some("none");
    let y = match constant_rows(patch, id)? {
        Some(rows) if replaces => match Layers::matching(&shape, &update_shape, &rows) {
            Some(layers) => assign_layers(patch, x, updates, layers)?,
            None => {
                let Rows { table, .. } = as_rows(patch, id)?;
                let [_, width] = sizes_of_rank(patch, table)?;
                let updates = reshape(patch, updates, &[rows.len() as i64, width]);
                gather_updated(patch, table, updates, Layers { axis: 0, positions: rows })?
            }
        },
        _ => scatter_by_comparing(patch, id, updates)?,
    };
    let y = reshape(patch, y, &shape);
    patch.finish(y)
}

/// What [`as_rows`] would compute as the numbers of the rows, if the indices are constant.
fn constant_rows(graph: &Graph, id: NodeId) -> Rewrite<Option<Vec<i64>>> {
    let [x, indices] = graph.operands(id)?;
    let Some(known) = graph.ints(indices) else { return Ok(None) };
    let shape = sizes(graph, x)?;
    let own = sizes(graph, indices)?;
    let mut rows = Vec::new();
    if graph[id].kind() == Op::ScatterND {
        for coordinates in known.chunks(own[own.len() - 1] as usize) {
            rows.push(row_at(coordinates, &shape)?);
        }
    } else {
        let axis = axis_of(graph, id)?;
        let places = own.iter().map(|&size| 0..size).multi_cartesian_product();
        for (mut coordinates, index) in places.zip(known) {
            coordinates[axis] = index;
            rows.push(row_at(&coordinates, &shape)?);
        }
    }
    Ok(Some(rows))
}

/// The number of the row at `coordinates` along the first axes of `shape`.
fn row_at(coordinates: &[i64], shape: &[i64]) -> Rewrite<i64> {
    let mut row = 0;
    for (at, &size) in coordinates.iter().zip(shape) {
        ensure((-size..size).contains(at), "an index is out of range")?;
        row = row * size + at.rem_euclid(size);
    }
    Ok(row)
}

/// Whole layers of a tensor along one axis.
struct Layers {
    axis: usize,
    positions: Vec<i64>,
}

impl Layers {
    /// Those that the updates replace, if `rows` are exactly their rows, as in an assignment to a slice.
    fn matching(shape: &[i64], update_shape: &[i64], rows: &[i64]) -> Option<Layers> {
        if shape.len() != update_shape.len() {
            return None;
        }
        let axis = (0..shape.len())
            .filter(|&axis| update_shape[axis] != shape[axis])
            .exactly_one()
            .ok()?;
        let size = shape[axis];
        let row_width = element_count(update_shape) / rows.len() as i64;
        // A row may span several of the last axes, but not this one.
        let rows_per_layer = element_count(&shape[axis + 1..]) / row_width;
        if rows_per_layer == 0 {
            return None;
        }
        // Take the positions from the first block of layers, and check all rows against them.
        let first_rows =
            rows.iter().step_by(rows_per_layer as usize).take(update_shape[axis] as usize);
        let positions = first_rows.map(|row| row / rows_per_layer).collect_vec();
        let expected = (0..element_count(&shape[..axis])).cartesian_product(&positions).flat_map(
            |(block, layer)| {
                Run::of((block * size + layer) * rows_per_layer, rows_per_layer).positions()
            },
        );
        let are_whole_layers =
            expected.eq(rows.iter().copied()) && positions.iter().all(|&layer| layer < size);
        if are_whole_layers { Some(Layers { axis, positions }) } else { None }
    }
}

/// `x` with `layers` taken from `updates`. This form works in any layout.
fn assign_layers(
    patch: &mut Patch<'_>,
    x: ValueId,
    updates: ValueId,
    layers: Layers,
) -> Rewrite<ValueId> {
    let axis = layers.axis;
    let start = layers.positions[0];
    let end = start + sizes(patch, updates)?[axis];
    let are_adjacent = layers.positions.iter().copied().eq(start..end);
    if !are_adjacent {
        return gather_updated(patch, x, updates, layers);
    }
    let size = sizes(patch, x)?[axis];
    let mut parts = vec![updates];
    if start > 0 {
        parts.insert(0, slice(patch, x, axis, Run::of(0, start)));
    }
    if end < size {
        parts.push(slice(patch, x, axis, Run::of(end, size - end)));
    }
    Ok(concat(patch, parts, axis))
}

/// `x` with `layers` taken from `updates`, by one Gather from the two together.
fn gather_updated(
    patch: &mut Patch<'_>,
    x: ValueId,
    updates: ValueId,
    layers: Layers,
) -> Rewrite<ValueId> {
    let length = sizes(patch, x)?[layers.axis];
    check_table_size(length)?;
    let mut sources = (0..length).collect_vec();
    for (update, position) in (length..).zip(layers.positions) {
        sources[position as usize] = update;
    }
    let both = concat(patch, vec![x, updates], layers.axis);
    Ok(take(patch, both, layers.axis, &sources))
}

/// The operands of a scatter along the middle one of three axes.
struct AlongOneAxis {
    data: ValueId,
    indices: ValueId,
}

fn along_one_axis(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<AlongOneAxis> {
    let [x, indices] = patch.operands(id)?;
    let shape = sizes(patch, x)?;
    let own = sizes(patch, indices)?;
    if patch[id].kind() == Op::ScatterElements {
        let axis = axis_of(patch, id)?;
        let covers_other_axes =
            own.len() == shape.len() && (0..own.len()).all(|n| n == axis || own[n] == shape[n]);
        if covers_other_axes {
            let outer = element_count(&shape[..axis]);
            let inner = element_count(&shape[axis + 1..]);
            let indices = reshape(patch, indices, &[outer, own[axis], inner]);
            let indices = from_front_i32(patch, indices, shape[axis]);
            return Ok(AlongOneAxis {
                data: reshape(patch, x, &[outer, shape[axis], inner]),
                indices,
            });
        }
    }
    let Rows { table, numbers } = as_rows(patch, id)?;
    let data = reshape(patch, table, &[vec![1], sizes(patch, table)?].concat());
    Ok(AlongOneAxis { data, indices: reshape(patch, numbers, &[1, -1, 1]) })
}

/// How a scatter combines an element with its updates.
struct Reduction {
    binary: Op,
    along_axis: Op,
    neutral: f64,
}

impl Reduction {
    /// `None` if the last update replaces the element.
    fn of(node: &Node) -> Option<Reduction> {
        let (binary, along_axis, neutral) = match node.string("reduction")? {
            "add" => (Op::Add, Op::ReduceSum, 0.0),
            "mul" => (Op::Mul, Op::ReduceProd, 1.0),
            "max" => (Op::Max, Op::ReduceMax, f64::NEG_INFINITY),
            "min" => (Op::Min, Op::ReduceMin, f64::INFINITY),
            _ => return None,
        };
        Some(Reduction { binary, along_axis, neutral })
    }
}

/// Compares each position along the axis with each index, which works for any scatter.
fn scatter_by_comparing(patch: &mut Patch<'_>, id: NodeId, updates: ValueId) -> Rewrite<ValueId> {
    let AlongOneAxis { data, indices } = along_one_axis(patch, id)?;
    let [outer, length, inner] = sizes_of_rank(patch, data)?;
    let [_, changed, width] = sizes_of_rank(patch, indices)?;
    let indices = reshape(patch, indices, &[outer, 1, changed, width]);
    let positions = ramp(length, 1, 1, 4)?;
    // Its axis 1 runs over the positions, and its axis 2 over the updates.
    let hits = op!(patch, Equal(indices, positions.clone()));

    if let Some(Reduction { binary, along_axis, neutral }) = Reduction::of(&patch[id]) {
        ensure(
            neutral.is_finite() || patch.dtype(data)? == DType::F32,
            "it takes extremes of integers",
        )?;
        let updates = reshape(patch, updates, &[outer, 1, changed, inner]);
        let own_updates = op!(patch, Where(hits, updates, neutral));
        let reduced =
            patch.emit(along_axis, vec![own_updates.into(), [2].into()], attrs![keepdims = 0]);
        return Ok(patch.emit(binary, vec![data.into(), reduced.into()], Vec::new()));
    }

    // The updates are put behind the data, so the highest position that applies is the one to read.
    let update_positions = op!(patch, Add(ramp(changed, 1, 2, 4)?, int32s(&[length])));
    let candidates = op!(patch, Where(hits, update_positions, positions));
    let sources = op!(patch, ReduceMax(candidates, [2]; keepdims = 0));
    let updates = reshape(patch, updates, &[outer, changed, inner]);
    let both = concat(patch, vec![data, updates], 1);
    if outer * width == 1 {
        Ok(op!(patch, Gather(both, reshape(patch, sources, &[length]); axis = 1)))
    } else {
        Ok(op!(patch, GatherElements(both, sources; axis = 1)))
    }
}
