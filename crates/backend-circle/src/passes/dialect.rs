//! Circle's operators as a dialect of the IR: their schemas, and the shapes of their results.

use std::sync::Once;

use graphlathe_ir::infer::{Outcome, Site, Stop};
use graphlathe_ir::{Dim, Node, dialect};
use itertools::{Itertools, izip};

use super::axes::{broadcast, element_count};
use crate::opcode::{DOMAIN, Opcode, SAME};

/// The inputs whose elements decide the shape of the result, by their names in `operators.tsv`.
const ARGUMENTS: [&str; 11] =
    ["axes", "axis", "begin", "end", "k", "order", "pads", "repeats", "shape", "size", "strides"];

/// Registers the dialect, unless that has been done. Call it before reading a legalized model.
pub fn register() {
    static REGISTERED: Once = Once::new();
    // It fails only if the caller has taken the domain, and then the verifier rejects our nodes.
    REGISTERED.call_once(|| drop(dialect::register(DOMAIN, include_str!("operators.tsv"), infer)));
}

fn infer(site: &mut Site<'_>) -> Outcome {
    let opcode = Opcode::of(site.node).ok_or(Stop::Unknown)?;
    if opcode == Opcode::CAST {
        site.set_dtype(0, site.node.dtype("to"));
    }
    let shape = shape(site, opcode)?.into_iter().map(Dim::Fixed).collect_vec();
    for output in 0..site.output_count() {
        site.set_shape(output, shape.clone())?;
        // How a result is quantized is a choice, which its operands do not imply.
        if let Some(value) = site.node.output(output)
            && let declared = &site.graph[value].ty
            && declared.leaf().is_some_and(|tensor| tensor.quantization.is_some())
        {
            site.set_type(output, declared.with_shape(Some(shape.clone().into())));
        }
    }
    Ok(())
}

fn fixed(dims: &[Dim]) -> Outcome<Vec<i64>> {
    dims.iter().map(|dim| dim.fixed().ok_or(Stop::Unknown)).collect()
}

/// The shape that all results of a node have.
fn shape(site: &Site<'_>, opcode: Opcode) -> Outcome<Vec<i64>> {
    let shapes: Vec<_> =
        (0..site.input_count()).map(|input| fixed(site.shape(input)?)).try_collect()?;
    let mut arguments = Vec::new();
    for (input, formal) in site.schema.inputs.iter().enumerate() {
        if ARGUMENTS.contains(&formal.name) {
            arguments.push(fixed(&site.vector(input)?)?);
        }
    }
    let shapes = shapes.iter().map(Vec::as_slice).collect_vec();
    let arguments = arguments.iter().map(Vec::as_slice).collect_vec();
    result_shape(site, opcode, &shapes, &arguments).ok_or_else(|| {
        let types = (0..site.input_count()).map(|input| site.ty(input)).join(", ");
        Stop::Invalid(format!("its attributes and its operands ({types}) do not fit together"))
    })
}

/// From the `shapes` of all inputs and the elements of the [`ARGUMENTS`]; `None` if they do not fit.
fn result_shape(
    site: &Site<'_>,
    opcode: Opcode,
    shapes: &[&[i64]],
    arguments: &[&[i64]],
) -> Option<Vec<i64>> {
    use Opcode::*;
    let node = site.node;
    match (opcode, shapes, arguments) {
        (CONV_2D, [x @ [.., inputs], [outputs, height, width, taken], _], _) if inputs == taken => {
            after_window(node, x, &[*height, *width], *outputs)
        }
        (DEPTHWISE_CONV_2D, [x @ [.., inputs], [1, height, width, outputs], _], _)
            if inputs.checked_mul(node.int("multiplier")?) == Some(*outputs) =>
        {
            after_window(node, x, &[*height, *width], *outputs)
        }
        (AVERAGE_POOL_2D | MAX_POOL_2D, [x], _) => {
            after_window(node, x, node.ints("kernel")?, *x.last()?)
        }
        (FULLY_CONNECTED, [[rows, inputs], [columns, taken], _], _) if inputs == taken => {
            Some(vec![*rows, *columns])
        }
        (BATCH_MATMUL, [[left_batch @ .., a, b], [right_batch @ .., c, d]], _) => {
            let matrix = product_shape(node, [*a, *b], [*c, *d])?;
            Some([&broadcast(&[left_batch, right_batch])?, &matrix[..]].concat())
        }
        (RESIZE_BILINEAR, [[batch, _, _, channels], _], [[height, width]]) => {
            Some(vec![*batch, *height, *width, *channels])
        }
        (DEPTH_TO_SPACE, [[batch, height, width, channels]], _) => {
            let block = node.int("block_size").filter(|block| (1..=*channels).contains(block))?;
            Some(vec![*batch, height * block, width * block, channels / block / block])
        }
        (MEAN | REDUCE_MAX | REDUCE_PROD | SUM, [x, _], [axes]) => {
            Some(reduced_shape(x, axes, node.flag("keep_dims")))
        }
        (ARG_MAX | ARG_MIN, [x, _], [[axis]]) => replace_axis(x, *axis, &[]),
        (TOPK_V2, [x, _], [k]) => replace_axis(x, x.len() as i64 - 1, k),
        (RESHAPE, [x, _], [to]) => {
            let wanted = to.iter().copied().try_fold(1, i64::checked_mul)?;
            if wanted == element_count(x) { Some(to.to_vec()) } else { None }
        }
        (BROADCAST_TO, [x, _], [to]) => broadcast(&[x, to]).filter(|shape| shape == to),
        (TRANSPOSE, [x, _], [order]) => order.iter().map(|&axis| size_at(x, axis)).collect(),
        (TILE, [x, _], [repeats]) => izip!(*x, *repeats).map(|(a, b)| a.checked_mul(*b)).collect(),
        (PAD | PADV2, [x, ..], [pads]) => {
            let padded = x.iter().zip(pads.chunks_exact(2));
            Some(padded.map(|(size, pair)| size + pair[0] + pair[1]).collect())
        }
        (CONCATENATION, [first, ..], _) => {
            let axis = node.int("axis")?;
            let total = shapes.iter().map(|part| size_at(part, axis)).sum::<Option<i64>>()?;
            replace_axis(first, axis, &[total])
        }
        (SPLIT, [_, x], [[axis]]) => {
            let part = size_at(x, *axis)?.checked_div(node.int("num_splits")?)?;
            replace_axis(x, *axis, &[part])
        }
        (STRIDED_SLICE, _, [begins, ends, strides]) => izip!(*begins, *ends, *strides)
            .map(|(begin, end, &stride)| steps_within(end - begin, stride))
            .collect(),
        (GATHER, [x, indices], _) => replace_axis(x, node.int("axis")?, indices),
        _ => elementwise_shape(site.schema, shapes),
    }
}

/// `None` for an operator that is not elementwise.
fn elementwise_shape(schema: &dialect::Schema, shapes: &[&[i64]]) -> Option<Vec<i64>> {
    let is_unary = schema.inputs.len() == 1 && schema.attribute("strides").is_none();
    let is_binary = schema.inputs.iter().any(|formal| formal.name == "b");
    if is_unary {
        shapes.first().map(|x| x.to_vec())
    } else if is_binary {
        broadcast(shapes)
    } else {
        None
    }
}

fn size_at(shape: &[i64], axis: i64) -> Option<i64> {
    shape.get(usize::try_from(axis).ok()?).copied()
}

/// `shape` with `sizes` in place of one axis.
fn replace_axis(shape: &[i64], axis: i64, sizes: &[i64]) -> Option<Vec<i64>> {
    let axis = usize::try_from(axis).ok()?;
    let after = shape.get(axis + 1..)?;
    Some([&shape[..axis], sizes, after].concat())
}

/// How many of the positions `0, stride, 2 * stride, ...` lie before `end`.
fn steps_within(end: i64, stride: i64) -> Option<i64> {
    if stride > 0 { Some((end + stride - 1) / stride) } else { None }
}

fn reduced_shape(shape: &[i64], axes: &[i64], keeps_axes: bool) -> Vec<i64> {
    let mut reduced = Vec::new();
    for (axis, &size) in (0..).zip(shape) {
        if !axes.contains(&axis) {
            reduced.push(size);
        } else if keeps_axes {
            reduced.push(1);
        }
    }
    reduced
}

/// The shape of the product of two matrices, each of which the node may transpose first.
fn product_shape(node: &Node, mut left: [i64; 2], mut right: [i64; 2]) -> Option<[i64; 2]> {
    if node.flag("adjoint_lhs") {
        left.reverse();
    }
    if node.flag("adjoint_rhs") {
        right.reverse();
    }
    if left[1] == right[0] { Some([left[0], right[1]]) } else { None }
}

/// The shape of an image after a sliding window.
fn after_window(node: &Node, image: &[i64], kernel: &[i64], channels: i64) -> Option<Vec<i64>> {
    let &[batch, height, width, _] = image else { return None };
    let positions = |axis: usize, size: i64| {
        let stride = *node.ints("strides")?.get(axis)?;
        let dilation = match node.ints("dilations") {
            Some(dilations) => *dilations.get(axis)?,
            None => 1,
        };
        let reach = match node.string("padding")? {
            SAME => 0,
            _ => (kernel.get(axis)? - 1).checked_mul(dilation)?,
        };
        if stride > 0 && size > reach { Some((size - reach - 1) / stride + 1) } else { None }
    };
    Some(vec![batch, positions(0, height)?, positions(1, width)?, channels])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_a_row_for_each_opcode_and_no_other() {
        let rows = include_str!("operators.tsv").lines().filter_map(|row| row.split('\t').next());
        let opcodes = Opcode::ALL.iter().map(|opcode| opcode.name());
        assert_eq!(rows.sorted().collect_vec(), opcodes.sorted().collect_vec());
    }
}
