//! Scatters, for which there is no kernel: each element of the result looks for its update.

use graphlathe_ir::{DType, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure};
use itertools::Itertools;

use super::indexing::{counted, ramp, rows};
use crate::passes::emit::{
    Run, affordable, axis_of, concat, count, int32s, reshape, sizes, slice, take,
};

pub const RULES: &[Rule] =
    &[Rule { name: "scatter", roots: &[Op::ScatterElements, Op::ScatterND], rewrite: scatter }];

fn scatter(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x, indices, updates] = patch.operands(id)?;
    let replaces = patch[id].string("reduction") == Some("none");
    let y = match (scatter_of_slice(patch, id)?, known_rows(patch, id, indices)?) {
        (Some(y), _) => y,
        (None, Some(known)) if replaces => {
            let (table, _) = rows(patch, id)?;
            let [length, width] = sizes(patch, table)?.into_iter().collect_array().or_no_match()?;
            let updates = reshape(patch, updates, &[known.len() as i64, width]);
            replaced(patch, table, updates, 0, length, known)?
        }
        _ => computed(patch, id)?,
    };
    let y = reshape(patch, y, &sizes(patch, x)?);
    patch.finish(y)
}

/// `x`, whose `axis` has `length` layers, with those at `places` taken from `updates`.
fn replaced(
    patch: &mut Patch<'_>,
    x: ValueId,
    updates: ValueId,
    axis: usize,
    length: i64,
    places: Vec<i64>,
) -> Rewrite<ValueId> {
    affordable(length)?;
    let mut sources = (0..length).collect_vec();
    (length..).zip(places).for_each(|(update, place)| sources[place as usize] = update);
    let both = concat(patch, vec![x, updates], axis);
    Ok(take(patch, both, axis, &sources))
}

/// The data and the indices of a scatter along the middle one of three axes.
fn along_one_axis(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<(ValueId, ValueId)> {
    let [x, indices] = patch.operands(id)?;
    let (shape, own) = (sizes(patch, x)?, sizes(patch, indices)?);
    if patch[id].kind() == Op::ScatterElements {
        let axis = axis_of(patch, id)?;
        if own.len() == shape.len() && (0..own.len()).all(|n| n == axis || own[n] == shape[n]) {
            let (outer, inner) = (count(&shape[..axis]), count(&shape[axis + 1..]));
            let places = reshape(patch, indices, &[outer, own[axis], inner]);
            let places = counted(patch, places, shape[axis]);
            return Ok((reshape(patch, x, &[outer, shape[axis], inner]), places));
        }
    }
    let (table, numbers) = rows(patch, id)?;
    let table = reshape(patch, table, &[vec![1], sizes(patch, table)?].concat());
    Ok((table, reshape(patch, numbers, &[1, -1, 1])))
}

/// Holds each position along the axis against each index.
fn computed(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let ([.., updates], (x, places)) = (patch.operands::<3>(id)?, along_one_axis(patch, id)?);
    let [outer, length, inner] = sizes(patch, x)?.into_iter().collect_array().or_no_match()?;
    let [_, changed, width] = sizes(patch, places)?.into_iter().collect_array().or_no_match()?;
    let (places, positions) =
        (reshape(patch, places, &[outer, 1, changed, width]), ramp(length, 1, 1, 4)?);
    let hits = op!(patch, Equal(places, positions.clone()));
    let (combine, reduce, neutral) = match patch[id].string("reduction") {
        Some("add") => (Op::Add, Op::ReduceSum, 0.0),
        Some("mul") => (Op::Mul, Op::ReduceProd, 1.0),
        Some("max") => (Op::Max, Op::ReduceMax, f64::NEG_INFINITY),
        Some("min") => (Op::Min, Op::ReduceMin, f64::INFINITY),
        _ => {
            let later = op!(patch, Add(ramp(changed, 1, 2, 4)?, int32s(&[length])));
            let sources =
                op!(patch, ReduceMax(op!(patch, Where(hits, later, positions)), [2]; keepdims = 0));
            let updates = reshape(patch, updates, &[outer, changed, inner]);
            let both = concat(patch, vec![x, updates], 1);
            return Ok(match outer * width {
                1 => op!(patch, Gather(both, reshape(patch, sources, &[length]); axis = 1)),
                _ => op!(patch, GatherElements(both, sources; axis = 1)),
            });
        }
    };
    ensure(neutral.is_finite() || patch.dtype(x)? == DType::F32, "it takes extremes of integers")?;
    let updates = reshape(patch, updates, &[outer, 1, changed, inner]);
    let offered = op!(patch, Where(hits, updates, neutral));
    let met = patch.emit(reduce, vec![offered.into(), [2].into()], attrs![keepdims = 0]);
    Ok(patch.emit(combine, vec![x.into(), met.into()], Vec::new()))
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
    let rows: Option<Vec<_>> = if patch[id].kind() == Op::ScatterND {
        known.chunks(own[own.len() - 1] as usize).map(row).collect()
    } else {
        let axis = axis_of(patch, id)?;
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
    replaced(patch, x, updates, axis, size, layers).map(Some)
}
