//! Shape arithmetic, resolved from the symbolic values that inference has found.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Source, Tensor, ValueId};

use crate::op;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};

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
    let sizes = patch[result]
        .contents
        .clone()
        .filter(|sizes| sizes.iter().any(|size| size.as_symbol().is_some()))
        .or_no_match()?;
    matches(
        patch[node].outputs().len() == 1
            && patch.dtype(result)? == DType::I64
            && patch.rank(result)? <= 1,
    )?;
    let of_input = |node: NodeId| {
        patch[node].kind() == "Shape"
            && patch[node].operands().all(|x| patch[x].source() == Source::Input)
    };
    let picks = matches!(patch[node].kind(), "Gather" | "Slice" | "Squeeze");
    let direct = of_input(node)
        || (picks
            && patch[node].input(0).and_then(|shape| patch.producer(shape)).is_some_and(of_input));
    matches(!direct && sizes.iter().all(Dim::is_known))?;
    let holder = |value: ValueId| {
        Some((
            value,
            patch[value].ty.shape()?.windows(sizes.len()).position(|run| *run == *sizes)? as i64,
        ))
    };
    let inputs = patch
        .inputs()
        .iter()
        .map(|port| port.value())
        .filter(|&input| patch[input].weight.is_none());
    let (input, start) = inputs.filter_map(holder).next().or_no_match()?;
    let (end, shape) = (start + sizes.len() as i64, op!(patch, Shape(input)));
    let read = match patch.rank(result)? {
        0 => op!(patch, Gather(shape, start)),
        _ if start == 0 && end == patch.rank(input)? => shape,
        _ => op!(patch, Slice(shape, [start], [end])),
    };
    patch.finish(read)
}
