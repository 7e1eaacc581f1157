//! Gathers and scatters. onert has only the plain GATHER, so each is one from a table of rows.

use graphlathe_ir::{DType, NodeId, Tensor, ValueId};
use itertools::Itertools;

use crate::circle::emit::{
    Run, affordable, concat, count, int32s, reshape, sizes, slice, sum, take,
};
use crate::op;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

pub const RULES: &[Rule] = &[
    Rule { name: "gather-as-slice", roots: &["Gather"], rewrite: gather_as_slice },
    Rule { name: "gather-rows", roots: &["GatherElements", "GatherND"], rewrite: gather },
    Rule { name: "scatter-as-gather", roots: &["ScatterElements", "ScatterND"], rewrite: scatter },
    Rule { name: "one-hot", roots: &["OneHot"], rewrite: one_hot },
];

/// Constant indices that ascend evenly, or a single one.
fn gather_as_slice(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, indices] = patch.operands(node)?;
    let axis = patch.axis(x, patch[node].int("axis").unwrap_or(0))? as usize;
    let (known, size) = (patch.ints(indices).or_no_match()?, sizes(patch, x)?[axis]);
    matches(known.iter().all(|index| (-size..size).contains(index)))?;
    let known = known.into_iter().map(|index| index.rem_euclid(size)).collect_vec();
    let start = *known.first().or_no_match()?;
    let run =
        Run { start, length: known.len() as i64, step: known.get(1).map_or(1, |x| x - start) };
    matches(run.step > 0 && run.positions().eq(known))?;
    let part = slice(patch, x, axis, run);
    let y = reshape(patch, part, &sizes(patch, patch.result(node)?)?);
    patch.finish(y)
}

/// `0, step, 2 * step, ...` along one axis of a tensor of `rank`.
fn ramp(length: i64, step: i64, axis: usize, rank: usize) -> Rewrite<Tensor> {
    affordable(length)?;
    let mut shape = vec![1; rank];
    shape[axis] = length as usize;
    Ok(Tensor::new(&shape, (0..length).map(|index| (index * step) as i32)))
}

/// Indices into an axis of `size` as i32, counted from the front.
fn counted(patch: &mut Patch<'_>, indices: ValueId, size: i64) -> ValueId {
    let indices = patch.cast(indices, DType::I32);
    let negative = op!(patch, Cast(op!(patch, Less(indices, 0.0)); to = DType::I32));
    op!(patch, Add(indices, op!(patch, Mul(negative, size as f64))))
}

/// A node's data as a table of rows, and the numbers of the rows that its indices mean.
fn rows(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<(ValueId, ValueId)> {
    let ([x, indices], node) = (patch.operands(id)?, patch[id].clone());
    let (shape, own) = (sizes(patch, x)?, sizes(patch, indices)?);
    let is_elements = node.kind().ends_with("Elements");
    // Each axis of the table is indexed by a part of the indices, or by their own position.
    let (depth, given) = if is_elements {
        let axis = patch.axis(x, node.int("axis").unwrap_or(0))? as usize;
        (shape.len(), axis..axis + 1)
    } else {
        let batch = node.int("batch_dims").unwrap_or(0) as usize;
        let depth = batch + *own.last().or_no_match()? as usize;
        (depth, batch..depth)
    };
    ensure(depth <= shape.len() && given.start < own.len(), "its indices do not fit its data")?;
    let term = |axis: usize| {
        let step = count(&shape[axis + 1..depth]);
        if !given.contains(&axis) {
            let length = *own.get(axis).or_no_match()?;
            return Ok(patch.add_constant(ramp(length, step, axis, own.len())?));
        }
        let component = Run::of((axis - given.start) as i64, 1);
        let part =
            if is_elements { indices } else { slice(patch, indices, own.len() - 1, component) };
        Ok(op!(patch, Mul(counted(patch, part, shape[axis]), step as f64)))
    };
    let terms = (0..depth).map(term).try_collect()?;
    let numbers = sum(patch, terms)?;
    let table = reshape(patch, x, &[count(&shape[..depth]), count(&shape[depth..])]);
    Ok((table, reshape(patch, numbers, &[count(&sizes(patch, numbers)?)])))
}

fn gather(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (table, numbers) = rows(patch, node)?;
    let taken = op!(patch, Gather(table, numbers));
    let y = reshape(patch, taken, &sizes(patch, patch.result(node)?)?);
    patch.finish(y)
}

/// Each row of the result is gathered from the old rows and the updates.
fn scatter(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x, indices, updates], node) = (patch.operands(id)?, patch[id].clone());
    if let Some(y) = scatter_of_slice(patch, id)? {
        return patch.finish(y);
    }
    let (table, numbers) = rows(patch, id)?;
    let [length, width] = sizes(patch, table)?.into_iter().collect_array().or_no_match()?;
    let changed = sizes(patch, numbers)?[0];
    let updates = reshape(patch, updates, &[changed, width]);
    let hits = |patch: &mut Patch<'_>| {
        affordable(length * changed)?;
        Ok(op!(patch, Equal(ramp(length, 1, 0, 2)?, numbers)))
    };
    let y = match node.string("reduction") {
        Some("none") => {
            let sources = match known_rows(patch, id, indices)? {
                Some(known) => {
                    affordable(length)?;
                    let mut sources = (0..length).collect_vec();
                    (length..).zip(known).for_each(|(update, row)| sources[row as usize] = update);
                    patch.add_constant(int32s(&sources))
                }
                None => {
                    let later = op!(patch, Add(ramp(changed, 1, 1, 2)?, int32s(&[length])));
                    let options = op!(patch, Where(hits(patch)?, later, ramp(length, 1, 0, 2)?));
                    op!(patch, ReduceMax(options, [1]; keepdims = 0))
                }
            };
            op!(patch, Gather(concat(patch, vec![table, updates], 0), sources))
        }
        Some("add") if patch.dtype(x)? == DType::F32 => {
            let shares = op!(patch, Cast(hits(patch)?; to = DType::F32));
            op!(patch, Add(table, op!(patch, MatMul(shares, updates))))
        }
        _ => return ensure(false, "no kernel combines updates in that way"),
    };
    let y = reshape(patch, y, &sizes(patch, x)?);
    patch.finish(y)
}

/// What [`rows`] will compute for a scatter, if its indices are constant.
fn known_rows(patch: &Patch<'_>, id: NodeId, indices: ValueId) -> Rewrite<Option<Vec<i64>>> {
    let ([x], Some(known)) = (patch.operands(id)?, patch.ints(indices)) else { return Ok(None) };
    let (shape, own) = (sizes(patch, x)?, sizes(patch, indices)?);
    let row = |coordinates: &[i64]| {
        coordinates.iter().zip(&shape).try_fold(0, |row, (at, &size)| {
            (-size..size).contains(at).then(|| row * size + at.rem_euclid(size))
        })
    };
    let rows: Option<Vec<_>> = if patch[id].kind() == "ScatterND" {
        known.chunks(own[own.len() - 1] as usize).map(row).collect()
    } else {
        let axis = patch.axis(x, patch[id].int("axis").unwrap_or(0))? as usize;
        let places = own.iter().map(|&size| 0..size).multi_cartesian_product();
        let target = |(mut place, index): (Vec<i64>, i64)| {
            place[axis] = index;
            row(&place)
        };
        places.zip(known).map(target).collect()
    };
    rows.or_decline("an index is out of range").map(Some)
}

/// Updates that replace whole layers along one axis, as an assignment to a slice does. This form
/// works in any layout.
fn scatter_of_slice(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<Option<ValueId>> {
    let [x, indices, updates] = patch.operands(id)?;
    let (shape, own) = (sizes(patch, x)?, sizes(patch, updates)?);
    let differing = (0..shape.len()).filter(|&axis| own.get(axis) != Some(&shape[axis]));
    let axis = differing.exactly_one().ok().filter(|_| own.len() == shape.len());
    let axis = axis.filter(|_| patch[id].string("reduction") == Some("none"));
    let Some((axis, known)) = axis.zip(known_rows(patch, id, indices)?) else { return Ok(None) };
    // Rows may span several of the last axes, but not this one.
    let (size, width) = (shape[axis], count(&own) / known.len() as i64);
    let run = count(&shape[axis + 1..]) / width;
    if run == 0 {
        return Ok(None);
    }
    let layers = known.iter().step_by(run as usize).take(own[axis] as usize);
    let layers = layers.map(|row| row / run).collect_vec();
    let blocks = (0..count(&shape[..axis])).cartesian_product(&layers);
    let whole =
        blocks.flat_map(|(block, layer)| Run::of((block * size + layer) * run, run).positions());
    if !whole.eq(known) || layers.iter().any(|&layer| layer >= size) {
        return Ok(None);
    }
    let (start, end) = (layers[0], layers[0] + own[axis]);
    if layers.iter().copied().eq(start..end) {
        let mut kept = |from: i64, to: i64| {
            (from < to).then(|| slice(patch, x, axis, Run::of(from, to - from)))
        };
        let parts = [kept(0, start), Some(updates), kept(end, size)];
        return Ok(Some(concat(patch, parts.into_iter().flatten().collect(), axis)));
    }
    let mut sources = (0..size).collect_vec();
    (size..).zip(layers).for_each(|(update, layer)| sources[layer as usize] = update);
    let both = concat(patch, vec![x, updates], axis);
    Ok(Some(take(patch, both, axis, &sources)))
}

fn one_hot(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([indices, _, values], result) = (patch.operands(node)?, patch.result(node)?);
    let mut shape = sizes(patch, result)?;
    let axis = patch.axis(result, patch[node].int("axis").or_no_match()?)? as usize;
    let depth = std::mem::replace(&mut shape[axis], 1);
    // An index that is out of range hits nothing, so it must not be narrowed into range.
    let indices = op!(patch, Cast(reshape(patch, indices, &shape); to = DType::I64));
    let classes = op!(patch, Cast(ramp(depth, 1, axis, shape.len())?; to = DType::I64));
    let from_back = op!(patch, Sub(classes, depth));
    let hit =
        op!(patch, Or(op!(patch, Equal(indices, classes)), op!(patch, Equal(indices, from_back))));
    let [off, on] = [0, 1].map(|which| slice(patch, values, 0, Run::of(which, 1)));
    let y = op!(patch, Where(hit, on, off));
    patch.finish(y)
}
