//! Operators that rearrange, repeat, join or cut whole tensors.

use itertools::Itertools;

use crate::infer::outcome::{Outcome, Stop, normal_axes, normal_axis, require};
use crate::infer::site::Site;
use crate::{DType, Dim, Op, Source};

pub fn transpose(site: &mut Site<'_>) -> Outcome {
    if let Some(order) = site.node.ints("perm") {
        site.set_shape(0, vec![Dim::Unknown; order.len()])?;
    }
    let shape = site.shape(0)?;
    let order = match site.argument("perm", usize::MAX)? {
        Some(order) => normal_axes(&order, shape.len())?,
        None => (0..shape.len()).rev().collect(),
    };
    require(order.len() == shape.len() && order.iter().all_unique(), || {
        format!("{order:?} is not a permutation of the axes of {shape:?}")
    })?;
    site.set_shape(0, order.iter().map(|&axis| shape[axis].clone()).collect_vec())?;
    if let Some(table) = site.table(0) {
        site.tabulate(0, |at| {
            table.at(&order.iter().zip(at).sorted().map(|(_, &i)| i).collect_vec())
        });
    }
    Ok(())
}

pub fn expand(site: &mut Site<'_>) -> Outcome {
    let target = site.vector(1)?;
    require(!target.iter().any(|dim| matches!(dim, Dim::Fixed(..0))), || {
        format!("the shape {target:?} is negative")
    })?;
    let shape = site.broadcast(site.shape(0)?, &target)?;
    site.set_shape(0, shape)?;
    if let Some(table) = site.table(0) {
        site.tabulate(0, |at| table.at(at));
    }
    Ok(())
}

pub fn tile(site: &mut Site<'_>) -> Outcome {
    let shape = site.shape(0)?;
    site.set_shape(0, vec![Dim::Unknown; shape.len()])?;
    // Version 1 takes a count and an axis instead.
    if site.schema.since == 1 {
        return Err(Stop::Unknown);
    }
    let repeats = site.vector(1)?;
    require(repeats.len() == shape.len(), || {
        format!("it has {} repeats for {shape:?}", repeats.len())
    })?;
    site.set_shape(0, shape.iter().zip(repeats).map(|(size, repeat)| repeat * size).collect_vec())
}

pub fn concat(site: &mut Site<'_>) -> Outcome {
    join(site, &(0..site.input_count()).collect_vec())
}

pub fn join(site: &mut Site<'_>, inputs: &[usize]) -> Outcome {
    let shapes = inputs.iter().map(|&input| site.ty(input).shape()).collect_vec();
    let parts = shapes.iter().flatten().copied().collect_vec();
    let rank = parts.first().ok_or(Stop::Unknown)?.len();
    let axis = normal_axis(site.node.int("axis").unwrap_or(1), rank)?;
    for part in &parts {
        require(part.len() == rank, || format!("its inputs have ranks {rank} and {}", part.len()))?;
    }
    let is_complete = parts.len() == shapes.len();
    let size = |index: usize| {
        if index != axis {
            return common_size(site, &parts, axis, index, is_complete);
        }
        Ok(if is_complete { Dim::sum(parts.iter().map(|part| &part[axis])) } else { Dim::Unknown })
    };
    let shape: Vec<Dim> = (0..rank).map(size).try_collect()?;
    site.set_shape(0, shape)?;
    let sizes: Option<Vec<i64>> = shapes.iter().map(|part| (*part)?[axis].fixed()).collect();
    let tables = inputs.iter().map(|&input| site.table(input)).collect_vec();
    if let Some(sizes) = sizes
        && tables.iter().any(Option::is_some)
    {
        site.tabulate(0, |at| {
            let mut at = at.to_vec();
            for (table, &size) in tables.iter().zip(&sizes) {
                match at[axis].checked_sub(size as usize) {
                    Some(later) => at[axis] = later,
                    None => return table.as_ref()?.at(&at),
                }
            }
            None
        });
    }
    Ok(())
}

/// The size at `index` of `parts` that are joined along `axis`.
///
/// ONNX Runtime skips an empty operand whatever its other sizes, and an empty cache often has the
/// wrong batch size. So only the operands that provably add to the result are held to be alike.
fn common_size(
    site: &Site<'_>,
    parts: &[&[Dim]],
    axis: usize,
    index: usize,
    is_complete: bool,
) -> Outcome<Dim> {
    let what = format!("the sizes of axis {index}");
    for (a, b) in parts.iter().tuple_windows() {
        site.expect_alike(&a[index], &b[index]);
    }
    let is_non_empty = |part: &&&[Dim]| {
        part.iter().enumerate().all(|(other, size)| other == index || site.is_positive(size))
    };
    let non_empty = parts.iter().filter(is_non_empty).filter(|part| !part[index].is(0));
    for (a, b) in non_empty.tuple_windows() {
        site.require_equal(&a[index], &b[index], &what)?;
    }
    let adding = parts.iter().filter(|part| site.is_positive(&part[axis])).map(|part| &part[index]);
    if let Some(size) = adding.min_by_key(|size| size.fixed().is_none()) {
        return Ok(size.clone());
    }
    if let [_, new] = parts
        && extends_cache(site)
    {
        return Ok(new[index].clone());
    }
    let first = &parts[0][index];
    let are_alike = parts.iter().all(|part| part[axis].is(0) || part[index] == *first);
    Ok(if is_complete && are_alike { first.clone() } else { Dim::Unknown })
}

/// Whether a Concat appends to an input and gives that back, so that the new entries set the sizes.
fn extends_cache(site: &Site<'_>) -> bool {
    let graph = site.graph;
    site.node.input(0).is_some_and(|past| graph[past].source() == Source::Input)
        && site.node.output(0).is_some_and(|present| graph.is_output(present))
}

pub fn split(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape(0)?.to_vec();
    let axis = site.axis(shape.len())?;
    let count = site.output_count();
    let total = shape[axis].clone();
    let sizes = match site.argument("split", 1) {
        Ok(Some(sizes)) if !sizes.is_empty() => sizes,
        Ok(_) => {
            // Only a stated number of outputs allows a smaller last part.
            let exact = site.node.int("num_outputs").is_none();
            let size =
                if exact { total.floor_div(count as i64) } else { total.ceil_div(count as i64) };
            let last = if exact {
                size.clone()
            } else {
                total.clone() - size.clone() * (count as i64 - 1)
            };
            std::iter::repeat_n(size, count.saturating_sub(1)).chain([last]).collect()
        }
        Err(_) => vec![Dim::Unknown; count],
    };
    require(sizes.len() == count, || format!("it has {count} outputs, but {} sizes", sizes.len()))?;
    site.require_equal(&total, &Dim::sum(&sizes), "the split axis and the sum of its parts")?;
    let table = site.table(0);
    let mut offset = Dim::ZERO;
    for (output, size) in sizes.into_iter().enumerate() {
        shape[axis] = size.clone();
        site.set_shape(output, shape.clone())?;
        if let Some(table) = &table
            && let Some(offset) = offset.fixed()
        {
            site.tabulate(output, |at| {
                let mut at = at.to_vec();
                at[axis] += offset as usize;
                table.at(&at)
            });
        }
        offset = offset + size;
    }
    Ok(())
}

pub fn pad(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape(0)?.to_vec();
    site.set_shape(0, vec![Dim::Unknown; shape.len()])?;
    let axes = if site.has(3) {
        normal_axes(&site.vector(3)?, shape.len())?
    } else {
        (0..shape.len()).collect()
    };
    let pads = site
        .argument(if site.schema.since == 1 { "paddings" } else { "pads" }, 1)?
        .ok_or(Stop::Unknown)?;
    require(pads.len() == 2 * axes.len(), || {
        format!("it has {} pads for {} axes", pads.len(), axes.len())
    })?;
    for (index, &axis) in axes.iter().enumerate() {
        shape[axis] = shape[axis].clone() + &pads[index] + &pads[index + axes.len()];
    }
    site.set_shape(0, shape)
}

pub fn center_crop_pad(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape(0)?.to_vec();
    let axes = listed_axes(site, shape.len())?;
    let sizes = site.vector(1).unwrap_or_else(|_| vec![Dim::Unknown; axes.len()]);
    require(sizes.len() == axes.len(), || {
        format!("it has {} sizes for {} axes", sizes.len(), axes.len())
    })?;
    for (axis, size) in axes.into_iter().zip(sizes) {
        shape[axis] = size;
    }
    site.set_shape(0, shape)
}

/// The attribute `axes`, or all of them.
pub fn listed_axes(site: &Site<'_>, rank: usize) -> Outcome<Vec<usize>> {
    match site.argument("axes", usize::MAX)? {
        Some(axes) => normal_axes(&axes, rank),
        None => Ok((0..rank).collect()),
    }
}

pub fn depth_and_space(site: &mut Site<'_>) -> Outcome {
    let [batch, depth, height, width] = site.dims(0)?.clone();
    let block = Dim::Fixed(site.int("blocksize")?);
    let area = block.clone() * &block;
    match site.schema.op {
        Op::DepthToSpace => {
            site.set_shape(0, [batch, depth.floor_div(area), height * &block, width * &block])
        }
        _ => site
            .set_shape(0, [batch, depth * area, height.floor_div(&block), width.floor_div(&block)]),
    }
}

pub fn packing(site: &mut Site<'_>) -> Outcome {
    let word = site.node.dtype("output_type").unwrap_or(DType::U8);
    site.set_dtype(0, Some(word));
    let mut shape = site.shape(0)?.to_vec();
    let axis = site.axis(shape.len())?;
    let group = site.node.int("group_size").unwrap_or(1);
    let grouped_bits = || {
        let codes = site.node.int("radix")?.checked_pow(group.try_into().ok()?)?;
        Some(i64::from(codes.checked_sub(1)?.checked_ilog2()?) + 1)
    };
    shape[axis] = match site.node.int("bits").or_else(grouped_bits) {
        _ if site.schema.op == Op::Unpack => site.scalar(1),
        Some(bits) => (shape[axis].ceil_div(group) * bits).ceil_div(word.bits() as i64),
        None => Dim::Unknown,
    };
    site.set_shape(0, shape)
}
