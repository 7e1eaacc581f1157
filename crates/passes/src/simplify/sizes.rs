//! Shape arithmetic, resolved from the symbolic values that inference has found.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, Source, Tensor, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};

pub const RULES: &[Rule] = &[
    Rule { name: "known-integers", roots: &[], rewrite: known_integers },
    Rule { name: "sizes-of-inputs", roots: &[], rewrite: sizes_of_inputs },
];

/// A result that is the same for all inputs.
fn known_integers(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = patch.result(node)?;
    matches(patch[node].outputs().len() == 1 && patch[result].contents.is_some())?;
    matches(!patch.is_output(result) || patch[node].block() == Graph::MAIN)?;
    let (values, shape) = patch.ints(result).zip(patch[result].ty.fixed_shape()).or_no_match()?;
    let constant = Tensor::from_i64s(patch.dtype(result)?, &shape, values).or_no_match()?;
    let constant = patch.add_constant(constant);
    patch.finish(constant)
}

/// Reads sizes from an input that has them, so that they no longer hang on the values in between.
fn sizes_of_inputs(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = patch.result(node)?;
    let sizes = patch[result].contents.clone().or_no_match()?;
    // An Identity is the copy that a second output needs, and `share` would make it again.
    matches(
        patch[node].outputs().len() == 1
            && patch[node].kind() != Op::Identity
            && sizes.iter().all(Dim::is_known)
            && sizes.iter().any(|size| size.fixed().is_none()),
    )?;
    matches(patch.dtype(result)? == DType::I64 && patch.rank(result)? <= 1)?;
    let source = measured_value(patch, node);
    matches(
        source.is_none_or(|x| patch[x].source() != Source::Input || is_unsqueeze(patch, node)),
    )?;
    let read = match (holder(patch, &sizes), &*sizes, patch.rank(result)?) {
        (Some((input, start)), _, 0) => op!(patch, Gather(op!(patch, Shape(input)), start)),
        (Some((input, start)), [_], _) if patch.rank(input)? > 1 => patch.size(input, start),
        (Some((input, start)), ..) => {
            let (end, shape) = (start + sizes.len() as i64, op!(patch, Shape(input)));
            if start == 0 && end == patch.rank(input)? {
                shape
            } else {
                op!(patch, Slice(shape, [start], [end]))
            }
        }
        (None, [size], 0) if patch[node].kind() != Op::Size => {
            let has_count = |&input: &ValueId| {
                patch[input].ty.shape().is_some_and(|shape| Dim::product(shape).same_as(size))
            };
            let input = fed_inputs(patch).find(has_count).or_no_match()?;
            op!(patch, Size(input))
        }
        // The length of a cache with its new entries, which a fused Attention only gives afterwards.
        (None, [size], 1) if source.is_some_and(|x| patch.made_by(x, Op::Concat).is_some()) => {
            size_from_inputs(patch, size).or_no_match()?
        }
        _ => return matches(false),
    };
    patch.finish(read)
}

fn is_unsqueeze(graph: &Graph, node: NodeId) -> bool {
    graph[node].kind() == Op::Unsqueeze
}

/// The value whose shape a node reads or picks from.
fn measured_value(graph: &Graph, mut node: NodeId) -> Option<ValueId> {
    if is_unsqueeze(graph, node) {
        node = graph.producer(graph[node].input(0)?)?;
    }
    if matches!(graph[node].kind(), Op::Gather | Op::Slice | Op::Squeeze) {
        node = graph.producer(graph[node].input(0)?)?;
    }
    graph[node].input(0).filter(|_| graph[node].kind() == Op::Shape)
}

fn fed_inputs(graph: &Graph) -> impl Iterator<Item = ValueId> {
    graph.inputs().iter().map(|port| port.value()).filter(|&input| graph[input].weight.is_none())
}

/// The first input that has these sizes one after the other, and the axis at which they start.
fn holder(graph: &Graph, sizes: &[Dim]) -> Option<(ValueId, i64)> {
    fed_inputs(graph).find_map(|input| {
        let start = graph[input].ty.shape()?.windows(sizes.len()).position(|run| run == sizes)?;
        Some((input, start as i64))
    })
}

/// A vector that holds `size`, if that is a number, an axis of an input, or a sum of two such.
pub fn size_from_inputs(patch: &mut Patch<'_>, size: &Dim) -> Option<ValueId> {
    let term = |patch: &mut Patch<'_>, size: &Dim| match size.fixed() {
        Some(number) => Some(patch.add_constant(Tensor::vector(&[number]))),
        None => holder(patch, std::slice::from_ref(size)).map(|(x, axis)| patch.size(x, axis)),
    };
    if let Some(whole) = term(patch, size) {
        return Some(whole);
    }
    let first = Dim::symbol(size.symbols().first()?.clone());
    let rest = term(patch, &(size.clone() - &first))?;
    let first = term(patch, &first)?;
    Some(op!(patch, Add(first, rest)))
}
