//! Operators that select elements.

use itertools::Itertools;

use crate::Dim;
use crate::infer::outcome::{Outcome, Stop, normal_axes, normal_axis, require};
use crate::infer::site::Site;

pub fn slice(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape(0)?.to_vec();
    site.set_shape(0, vec![Dim::Unknown; shape.len()])?;
    let starts = site.argument("starts", 1)?.ok_or(Stop::Unknown)?;
    let ends = site.argument("ends", 2)?.ok_or(Stop::Unknown)?;
    let axes = site
        .argument("axes", 3)?
        .unwrap_or_else(|| (0..starts.len() as i64).map(Dim::Fixed).collect());
    let steps = site.argument("steps", 4)?.unwrap_or_else(|| vec![Dim::ONE; starts.len()]);
    require([&ends, &axes, &steps].iter().all(|list| list.len() == starts.len()), || {
        "its starts, ends, axes and steps differ in length".into()
    })?;
    let mut walks = vec![Some((0, 1)); shape.len()];
    for (index, axis) in normal_axes(&axes, shape.len())?.into_iter().enumerate() {
        require(!steps[index].is(0), || "a step is 0".into())?;
        let step = steps[index].fixed();
        let (first, count) = match step {
            Some(step) => sliced(&shape[axis], &starts[index], &ends[index], step),
            None => (Dim::Unknown, Dim::Unknown),
        };
        walks[axis] = first.fixed().zip(step);
        shape[axis] = count;
    }
    site.set_shape(0, shape)?;
    if let Some(table) = site.table(0) {
        site.tabulate(0, |at| {
            let source = |(walk, &at): (&Option<(i64, i64)>, &usize)| {
                usize::try_from(walk.map(|(first, step)| first + step * at as i64)?).ok()
            };
            table.at(&walks.iter().zip(at).map(source).collect::<Option<Vec<_>>>()?)
        });
    }
    Ok(())
}

/// The first index and the number of elements of a slice of one axis.
fn sliced(size: &Dim, start: &Dim, end: &Dim, step: i64) -> (Dim, Dim) {
    /// Exporters write the ends of 32 or 64 bits for "all the way".
    const FAR: i64 = i32::MAX as i64;
    let clamp = |index: &Dim, low: i64, high: Dim| match index.bounds() {
        (FAR.., _) if !matches!(size, Dim::Fixed(FAR..)) => high,
        (_, last) if last <= -FAR && !matches!(size, Dim::Fixed(FAR..)) => {
            Dim::Fixed(low).minimum(high)
        }
        (0.., _) => index.minimum(high),
        (_, ..0) => (index.clone() + size).maximum(low).minimum(high),
        _ => Dim::Unknown,
    };
    // A step longer than any axis takes one element at most, and must not overflow below.
    let stride = step.unsigned_abs().min(1 << 48) as i64;
    if step > 0 {
        let first = clamp(start, 0, size.clone());
        let last = clamp(end, 0, size.clone());
        let count = if first.at_most(&last) { last - &first } else { (last - &first).maximum(0) };
        (first, count.ceil_div(stride))
    } else {
        // Backwards, ONNX Runtime reads a far end as "to the front" and the standard does not.
        let end = if matches!(end, Dim::Fixed(FAR..)) { &Dim::Unknown } else { end };
        let first = clamp(start, 0, size.clone() - 1);
        let last = clamp(end, -1, size.clone() - 1);
        (first.clone(), (first - last).maximum(0).ceil_div(stride))
    }
}

pub fn gather(site: &mut Site<'_>) -> Outcome {
    let data = site.shape_from_rank(0, 1)?;
    let indices = site.shape(1)?;
    let axis = normal_axis(
        site.node.int("axis").or(site.node.int("gather_axis")).unwrap_or(0),
        data.len(),
    )?;
    site.set_shape(0, [&data[..axis], indices, &data[axis + 1..]].concat())?;
    if let Some(table) = site.table(0)
        && let Some(picks) = site.table(1)
    {
        site.tabulate(0, |at| {
            let (before, rest) = at.split_at(axis);
            let (inside, after) = rest.split_at(indices.len());
            let pick = normal_axis(picks.at(inside)?.fixed()?, table.shape[axis]).ok()?;
            table.at(&[before, &[pick], after].concat())
        });
    }
    Ok(())
}

pub fn gather_elements(site: &mut Site<'_>) -> Outcome {
    site.copy_shape(1, 0)
}

pub fn gather_nd(site: &mut Site<'_>) -> Outcome {
    let data = site.shape(0)?;
    let indices = site.shape_from_rank(1, 1)?;
    let (outer, depth) = indices.split_at(indices.len() - 1);
    let skipped = (depth[0].clone() + site.node.int("batch_dims").unwrap_or(0))
        .fixed()
        .ok_or(Stop::Unknown)?;
    let inner = usize::try_from(skipped).ok().and_then(|skipped| data.get(skipped..));
    let inner =
        inner.ok_or_else(|| Stop::Invalid(format!("it indexes {skipped} axes of {data:?}")))?;
    site.set_shape(0, [outer, inner].concat())
}

/// The input with a size that depends on data along `axis`, or flattened if there is no axis.
fn filtered(site: &Site<'_>) -> Outcome<(Vec<Dim>, Dim)> {
    if site.node.int("axis").is_none() {
        return Ok((vec![Dim::Unknown], site.shape(0).map_or(Dim::Unknown, Dim::product)));
    }
    let mut shape = site.shape(0)?.to_vec();
    let axis = site.axis(shape.len())?;
    let size = std::mem::replace(&mut shape[axis], Dim::Unknown);
    Ok((shape, size))
}

pub fn compress(site: &mut Site<'_>) -> Outcome {
    site.set_shape(0, filtered(site)?.0)
}

pub fn unique(site: &mut Site<'_>) -> Outcome {
    for output in 1..4 {
        site.set_shape(output, [Dim::Unknown])?;
    }
    let (shape, size) = filtered(site)?;
    site.set_shape(0, shape)?;
    site.set_shape(2, [size])
}

pub fn non_zero(site: &mut Site<'_>) -> Outcome {
    // For a scalar the standard gives no rows and ONNX Runtime one.
    let rank = match site.ty(0).rank() {
        Some(rank @ 1..) => Dim::Fixed(rank as i64),
        _ => Dim::Unknown,
    };
    site.set_shape(0, [rank, Dim::Unknown])
}

pub fn top_k(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape(0)?.to_vec();
    let axis = site.axis(shape.len())?;
    let count = site.argument("k", 1).ok().flatten().and_then(|k| k.into_iter().exactly_one().ok());
    if let Some(Dim::Fixed(count)) = count
        && let Dim::Fixed(size) = shape[axis]
    {
        require(count <= size, || format!("it takes the top {count} of {size} elements"))?;
    }
    shape[axis] = count.unwrap_or(Dim::Unknown);
    for output in 0..2 {
        site.set_shape(output, shape.clone())?;
    }
    Ok(())
}

pub fn non_max_suppression(site: &mut Site<'_>) -> Outcome {
    site.set_shape(0, [Dim::Unknown, Dim::Fixed(3)])
}
