//! Circle's operators, as far as the passes make them, and their shapes.

use std::sync::Once;

use graphlathe_ir::infer::{Outcome, Site, Stop};
use graphlathe_ir::{Dim, Graph, NodeId, Operator, ValueId, dialect};
use itertools::{Itertools, izip};

use super::emit::count;

/// The domain of Circle's operators, which have the names of its opcodes.
pub const DOMAIN: &str = "circle";

/// Registers the dialect, unless that has been done. Call it before reading a legalized model.
pub fn register() {
    static REGISTERED: Once = Once::new();
    // It fails only if the caller has taken the domain, and then the verifier rejects our nodes.
    REGISTERED.call_once(|| drop(dialect::register(DOMAIN, include_str!("operators.tsv"), shapes)));
}

pub(super) fn op(name: &str) -> Operator {
    Operator::resolve(DOMAIN, name, 1)
}

/// The name of one of Circle's operators, and `""` for any other.
pub(super) fn name(graph: &Graph, node: NodeId) -> &'static str {
    let schema = graph[node].op.schema().filter(|schema| schema.dialect.domain == DOMAIN);
    schema.map_or("", |schema| schema.name)
}

/// The node that makes `value`, if that is Circle's operator `op`.
pub(super) fn made_by(graph: &Graph, value: ValueId, op: &str) -> Option<NodeId> {
    graph.producer(value).filter(|&node| name(graph, node) == op)
}

fn shapes(site: &mut Site<'_>) -> Outcome {
    if site.schema.name == "CAST" {
        site.set_dtype(0, site.node.dtype("to"));
    }
    let shape = shape(site)?.into_iter().map(Dim::Fixed).collect_vec();
    for output in 0..site.output_count() {
        site.set_shape(output, shape.clone())?;
        // How a result is quantized is a choice, which its operands do not imply.
        let declared = site.node.output(output).map(|value| &site.graph[value].ty);
        if let Some(ty) = declared.filter(|ty| ty.leaf().is_some_and(|t| t.quantization.is_some()))
        {
            site.set_type(output, ty.with_shape(Some(shape.clone().into())));
        }
    }
    Ok(())
}

fn invalid(site: &Site<'_>) -> Stop {
    let types = (0..site.input_count()).map(|input| site.ty(input)).join(", ");
    Stop::Invalid(format!("its attributes and its operands ({types}) do not fit together"))
}

fn fixed(dims: &[Dim]) -> Outcome<Vec<i64>> {
    dims.iter().map(|dim| dim.fixed().ok_or(Stop::Unknown)).collect()
}

/// The shape that all results of a node have.
fn shape(site: &Site<'_>) -> Outcome<Vec<i64>> {
    let operands: Vec<_> =
        (0..site.input_count()).map(|input| fixed(site.shape(input)?)).try_collect()?;
    let formals = site.schema.inputs.iter().enumerate();
    let arguments = formals.filter(|(_, formal)| ARGUMENTS.contains(&formal.name));
    let arguments: Vec<_> =
        arguments.map(|(input, _)| fixed(&site.vector(input)?)).try_collect()?;
    let [operands, arguments] =
        [&operands, &arguments].map(|lists| lists.iter().map(Vec::as_slice).collect_vec());
    result(site, &operands, &arguments).ok_or_else(|| invalid(site))
}

/// The inputs whose elements decide the shape of the result.
const ARGUMENTS: [&str; 11] =
    ["axes", "axis", "begin", "end", "k", "order", "pads", "repeats", "shape", "size", "strides"];

fn result(site: &Site<'_>, operands: &[&[i64]], arguments: &[&[i64]]) -> Option<Vec<i64>> {
    let index = |axis: i64, shape: &[i64]| usize::try_from(axis).ok().filter(|&n| n < shape.len());
    let spliced = |shape: &[i64], axis: i64, sizes: &[i64]| {
        let axis = index(axis, shape)?;
        Some([&shape[..axis], sizes, &shape[axis + 1..]].concat())
    };
    let size = |shape: &[i64], axis: i64| Some(shape[index(axis, shape)?]);
    let node = site.node;
    match (site.schema.name, operands, arguments) {
        ("CONV_2D", [x @ [.., own], [channels, height, width, inputs], _], _) => {
            slide(site, x, &[*height, *width], *channels).filter(|_| own == inputs)
        }
        ("DEPTHWISE_CONV_2D", [x @ [.., own], [1, height, width, channels], _], _) => {
            let fits = own.checked_mul(node.int("multiplier")?) == Some(*channels);
            slide(site, x, &[*height, *width], *channels).filter(|_| fits)
        }
        ("AVERAGE_POOL_2D" | "MAX_POOL_2D", [x], _) => {
            slide(site, x, node.ints("kernel")?, *x.last()?)
        }
        ("FULLY_CONNECTED", [[rows, own], [columns, inputs], _], _) => {
            (own == inputs).then(|| vec![*rows, *columns])
        }
        ("BATCH_MATMUL", [[left @ .., a, b], [right @ .., c, d]], _) => {
            let (rows, own) = if node.flag("adjoint_lhs") { (*b, a) } else { (*a, b) };
            let (inner, columns) = if node.flag("adjoint_rhs") { (d, *c) } else { (c, *d) };
            let batch = broadcast(&[left, right]).filter(|_| own == inner)?;
            Some([batch, vec![rows, columns]].concat())
        }
        ("RESIZE_BILINEAR", [[batch, _, _, channels], _], [[height, width]]) => {
            Some(vec![*batch, *height, *width, *channels])
        }
        ("DEPTH_TO_SPACE", [[batch, height, width, channels]], _) => {
            let block = node.int("block_size").filter(|block| (1..=*channels).contains(block))?;
            Some(vec![*batch, height * block, width * block, channels / block / block])
        }
        ("MEAN" | "REDUCE_MAX" | "REDUCE_PROD" | "SUM", [x, _], [axes]) => {
            let kept = node.flag("keep_dims").then_some(1);
            let left = |(axis, &size)| if axes.contains(&axis) { kept } else { Some(size) };
            Some((0..).zip(*x).filter_map(left).collect())
        }
        ("ARG_MAX" | "ARG_MIN", [x, _], [[axis]]) => spliced(x, *axis, &[]),
        ("TOPK_V2", [x, _], [k]) => spliced(x, x.len() as i64 - 1, k),
        ("RESHAPE", [x, _], [to]) => {
            let wanted = to.iter().try_fold(1, |count: i64, &size| count.checked_mul(size));
            (wanted == Some(count(x))).then(|| to.to_vec())
        }
        ("BROADCAST_TO", [x, _], [to]) => broadcast(&[x, to]).filter(|shape| shape == to),
        ("TRANSPOSE", [x, _], [order]) => order.iter().map(|&axis| size(x, axis)).collect(),
        ("TILE", [x, _], [repeats]) => {
            izip!(*x, *repeats).map(|(a, b)| a.checked_mul(*b)).collect()
        }
        ("PAD" | "PADV2", [x, ..], [pads]) => {
            let padded = |(size, (before, after)): (&i64, (&i64, &i64))| size + before + after;
            Some(x.iter().zip(pads.iter().tuples()).map(padded).collect())
        }
        ("CONCATENATION", [first, ..], _) => {
            let axis = node.int("axis")?;
            let total = operands.iter().map(|part| size(part, axis)).sum::<Option<i64>>()?;
            spliced(first, axis, &[total])
        }
        ("SPLIT", [_, x], [[axis]]) => {
            spliced(x, *axis, &[size(x, *axis)?.checked_div(node.int("num_splits")?)?])
        }
        ("STRIDED_SLICE", _, [begins, ends, strides]) => {
            let length = |(begin, end, &stride): (&i64, &i64, &i64)| {
                (stride > 0).then(|| (end - begin + stride - 1) / stride)
            };
            izip!(*begins, *ends, *strides).map(length).collect()
        }
        ("GATHER", [x, indices], _) => spliced(x, node.int("axis")?, indices),
        _ if site.schema.inputs.len() == 1 && site.schema.attribute("strides").is_none() => {
            operands.first().map(|x| x.to_vec())
        }
        _ if site.schema.inputs.iter().any(|formal| formal.name == "b") => broadcast(operands),
        _ => None,
    }
}

/// The shape of an image after a sliding window.
fn slide(site: &Site<'_>, image: &[i64], kernel: &[i64], channels: i64) -> Option<Vec<i64>> {
    let &[batch, height, width, _] = image else { return None };
    let positions = |axis: usize, size: i64| {
        let stride = *site.node.ints("strides")?.get(axis).filter(|&&stride| stride > 0)?;
        let dilation = site.node.ints("dilations").map_or(Some(&1), |all| all.get(axis))?;
        let reach = match site.node.string("padding")? {
            "SAME" => 0,
            _ => (kernel.get(axis)? - 1).checked_mul(*dilation)?,
        };
        (size > reach).then(|| (size - reach - 1) / stride + 1)
    };
    Some(vec![batch, positions(0, height)?, positions(1, width)?, channels])
}

/// The shape to which all of `shapes` broadcast.
pub(super) fn broadcast(shapes: &[&[i64]]) -> Option<Vec<i64>> {
    let rank = shapes.iter().map(|shape| shape.len()).max()?;
    let size = |from_end: usize| {
        let sizes = shapes.iter().filter_map(|shape| shape.iter().rev().nth(from_end).copied());
        Some(sizes.filter(|&size| size != 1).dedup().at_most_one().ok()?.unwrap_or(1))
    };
    (0..rank).rev().map(size).collect()
}
