//! Operators without one of their options.

use graphlathe_ir::{Graph, NodeId, Op, Operand, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure, matches};
use itertools::Itertools;

use super::as_scalar;

pub fn shape_range(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let (start, end) = (patch[node].int("start").unwrap_or(0), patch[node].int("end"));
    matches(start != 0 || end.is_some())?;
    let part = op!(patch, Slice(op!(patch, Shape(x)), [start], [end.unwrap_or(i64::MAX)]));
    patch.finish(part)
}

/// A 0 that means 0. The data is first given a 0 on each such axis, which is then copied.
pub fn reshape_with_zeros(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, shape] = patch.operands(node)?;
    matches(patch[node].flag("allowzero"))?;
    let present = op!(patch, Abs(op!(patch, Sign(shape))));
    // An empty tensor is flattened along the last axis, where it can be broadcast with anything.
    let emptied = op!(patch, Expand(op!(patch, Reshape(x, [-1])), present));
    let reshaped = op!(patch, Reshape(emptied, shape));
    patch.finish(reshaped)
}

/// The length of each part of a Split, if all are fixed.
pub fn fixed_parts(graph: &Graph, node: NodeId) -> Option<Vec<i64>> {
    let axis = graph.axis(graph[node].input(0)?, graph[node].int("axis").unwrap_or(0)).ok()?;
    let length = |part: ValueId| graph[part].ty.shape()?.get(usize::try_from(axis).ok()?)?.fixed();
    graph[node].outputs().iter().map(|part| length((*part)?)).collect()
}

/// Parts of unequal or computed sizes.
pub fn split(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let (axis, count) = (patch[node].int("axis").unwrap_or(0), patch[node].outputs().len());
    let given = patch[node].input(1);
    matches(
        given.map_or(patch[node].int("num_outputs").is_some(), |sizes| patch.ints(sizes).is_none()),
    )?;
    let Some(sizes) = fixed_parts(patch, node) else { return split_as_slices(patch, node) };
    let inputs = vec![x.into(), sizes.into()];
    let parts = patch.emit_results(Op::Split, inputs, attrs![axis = axis], count);
    patch.finish_all(&parts.into_iter().map(Some).collect_vec())
}

/// One Slice for each part, with constant bounds where the lengths are known.
pub fn split_as_slices(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], given) = (patch.operands(node)?, patch[node].input(1));
    let (axis, count) = (patch[node].int("axis").unwrap_or(0), patch[node].outputs().len());
    if let Some(lengths) = fixed_parts(patch, node).or_else(|| patch.known_ints(given?)) {
        let mut end = 0i64;
        let part = |length: i64| {
            let start = end;
            end = end.saturating_add(length);
            Some(op!(patch, Slice(x, [start], [end], [axis])))
        };
        let parts = lengths.into_iter().map(part).collect_vec();
        return patch.finish_all(&parts);
    }
    let even =
        op!(patch, Div(op!(patch, Add(patch.size(x, axis), [count as i64 - 1])), [count as i64]));
    let mut start = patch.add_constant(Tensor::vector(&[0i64]));
    let part = |index: usize| {
        let length = given.map_or(even, |sizes| op!(patch, Gather(sizes, [index as i64])));
        let end = op!(patch, Add(start, length));
        Some(op!(patch, Slice(x, std::mem::replace(&mut start, end), end, [axis])))
    };
    let parts = (0..count).map(part).collect_vec();
    patch.finish_all(&parts)
}

pub fn pad(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x, pads], node) = (patch.operands(id)?, patch[id].clone());
    let rank = patch.rank(x)?;
    if let Some(axes) = node.input(3) {
        let constant = patch.ints(axes).zip(patch.ints(pads));
        let all = if let Some((axes, pads)) = constant {
            let mut all = vec![0; 2 * rank as usize];
            let positions = [0, rank]
                .into_iter()
                .flat_map(|side| axes.iter().map(move |axis| side + axis.rem_euclid(rank.max(1))));
            for (position, pad) in positions.zip(pads) {
                *all.get_mut(position as usize).or_no_match()? = pad;
            }
            patch.add_constant(Tensor::vector(&all))
        } else {
            let axes = op!(patch, Mod(patch.cast(axes, graphlathe_ir::DType::I64), rank));
            let positions = op!(patch, Concat(axes, op!(patch, Add(axes, rank)); axis = 0));
            op!(patch, ScatterElements(vec![0; 2 * rank as usize], positions, pads))
        };
        let padded = patch.emit(
            Op::Pad,
            vec![x.into(), all.into(), node.input(2).into()],
            node.attributes().to_vec(),
        );
        return patch.finish(padded);
    }
    matches(node.string("mode") == Some("wrap"))?;
    let known = patch.ints(pads);
    // Negative pads crop first, and what is left is wrapped.
    let (x, pads) = match known.as_ref().is_some_and(|pads| pads.iter().all(|&pad| pad >= 0)) {
        true => (x, pads),
        false => (op!(patch, Pad(x, op!(patch, Min(pads, 0)))), op!(patch, Max(pads, 0))),
    };
    let untouched = |axis: i64| {
        known.as_ref().is_some_and(|pads| {
            [axis, axis + rank].iter().all(|&at| pads.get(at as usize) == Some(&0))
        })
    };
    let wrapped = (0..rank).filter(|&axis| !untouched(axis)).fold(x, |y, axis| {
        let extent = patch.size(x, axis);
        let extent = as_scalar(patch, extent);
        let (first, end) = (op!(patch, Neg(op!(patch, Gather(pads, axis)))), op!(patch, Add(op!(patch, Gather(pads, axis + rank)), extent)));
        op!(patch, Gather(y, op!(patch, Mod(op!(patch, Range(first, end, 1)), extent)); axis = axis))
    });
    patch.finish(wrapped)
}

/// Scales, sizes and a region that are given for some axes only.
pub fn resize_axes(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let listed = node.ints("axes").or_no_match()?;
    ensure(
        node.string("keep_aspect_ratio_policy") == Some("stretch"),
        "it keeps the aspect ratio",
    )?;
    let rank = patch.rank(x)?;
    let axes: Vec<i64> = listed.iter().map(|&axis| patch.axis(x, axis)).try_collect()?;
    let mut inputs = vec![Operand::from(x)];
    for index in 1..4 {
        let given =
            node.input(index).filter(|&value| patch[value].ty.fixed_shape() != Some(vec![0]));
        let spread = |values: ValueId| {
            let (defaults, positions): (Vec<f64>, Vec<i64>) = match index {
                1 => (
                    [0.0, 1.0].map(|end| vec![end; rank as usize]).concat(),
                    axes.iter().copied().chain(axes.iter().map(|axis| axis + rank)).collect(),
                ),
                2 => (vec![1.0; rank as usize], axes.clone()),
                _ => {
                    return Ok(op!(
                        patch,
                        ScatterElements(op!(patch, Shape(x)), axes.clone(), values)
                    ));
                }
            };
            let defaults = Tensor::from_f64s(patch.dtype(values)?, &[defaults.len()], defaults)
                .or_no_match()?;
            Ok(op!(patch, ScatterElements(defaults, positions, values)))
        };
        inputs.push(given.map(spread).transpose()?.into());
    }
    let attributes =
        node.attributes().iter().filter(|attribute| attribute.name != "axes").cloned().collect();
    let resized = patch.emit(Op::Resize, inputs, attributes);
    patch.finish(resized)
}

/// A Gemm whose first operand is not a matrix, or that has no third.
pub fn gemm(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let node = patch[id].clone();
    let (a, b) = super::factors(patch, id)?;
    let is_whole = |name| node.float(name).is_none_or(|factor| factor.fract() == 0.0);
    ensure(
        patch.dtype(a)?.is_float() || (is_whole("alpha") && is_whole("beta")),
        "it scales integers by a fraction",
    )?;
    let scaled =
        |patch: &mut Patch<'_>, x: ValueId, name: &str| match node.float(name).unwrap_or(1.0) {
            1.0 => x,
            factor => op!(patch, Mul(x, f64::from(factor))),
        };
    let product = op!(patch, MatMul(a, b));
    let product = scaled(patch, product, "alpha");
    let bias = if node.float("beta") == Some(0.0) { None } else { node.input(2) };
    let y = bias.map_or(product, |bias| op!(patch, Add(product, scaled(patch, bias, "beta"))));
    patch.finish(y)
}

pub fn softmax_inner_axis(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], name) = (patch.operands(node)?, patch[node].kind());
    let (axis, last) = (patch.axis(x, patch[node].int("axis").or_no_match()?)?, patch.rank(x)? - 1);
    matches((0..last).contains(&axis))?;
    let mut order = (0..=last).collect_vec();
    order.swap(axis as usize, last as usize);
    let moved = op!(patch, Transpose(x; perm = order.clone()));
    let y = op!(patch, Transpose(patch.emit(name, vec![moved.into()], Vec::new()); perm = order));
    patch.finish(y)
}
