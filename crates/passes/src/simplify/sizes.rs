//! Shape arithmetic, resolved from the symbolic values that inference has found.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, Source, Tensor, ValueId, op};
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, matches};

pub const RULES: &[Rule] = &[
    Rule { name: "known-integers", roots: &[], rewrite: known_integers },
    Rule { name: "sizes-of-inputs", roots: &[], rewrite: sizes_of_inputs },
];

/// A result that is the same for all inputs.
fn known_integers(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = patch.result(node)?;
    matches(patch[node].outputs().len() == 1 && patch[result].contents.is_some())?;
    // A subgraph's output has to come from a node.
    matches(!patch.is_output(result) || patch[node].block() == Graph::MAIN)?;
    let values = patch.ints(result).or_no_match()?;
    let shape = patch[result].ty.fixed_shape().or_no_match()?;
    let constant = Tensor::from_i64s(patch.dtype(result)?, &shape, values).or_no_match()?;
    let constant = patch.add_constant(constant);
    patch.finish(constant)
}

/// Reads sizes from an input that has them, so that they no longer depend on the values in between.
fn sizes_of_inputs(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = patch.result(node)?;
    let sizes = patch[result].contents.clone().or_no_match()?;
    let op = patch[node].kind();
    // An Identity is the copy that a second output needs, and `share` would make it again.
    matches(patch[node].outputs().len() == 1 && op != Op::Identity)?;
    matches(sizes.iter().all(Dim::is_known) && sizes.iter().any(|size| size.fixed().is_none()))?;
    matches(patch.dtype(result)? == DType::I64 && patch.rank(result)? <= 1)?;
    let is_scalar = patch.rank(result)? == 0;

    // What reads an input's shape already is left alone, unless an Unsqueeze can be saved.
    let measured = measured_value(patch, node);
    let measures_input = measured.is_some_and(|x| patch[x].source() == Source::Input);
    matches(!measures_input || op == Op::Unsqueeze)?;

    let read = match (InputAxes::find(patch, &sizes), &*sizes) {
        (Some(axes), _) if is_scalar => {
            op!(patch, Gather(op!(patch, Shape(axes.input)), axes.start))
        }
        (Some(axes), _) => axes.read(patch)?,
        (None, [size]) if is_scalar && op != Op::Size => {
            let input = input_with_element_count(patch, size).or_no_match()?;
            op!(patch, Size(input))
        }
        // The length of a cache with its new entries, which a fused Attention only gives afterwards.
        (None, [size])
            if !is_scalar && measured.is_some_and(|x| patch.made_by(x, Op::Concat).is_some()) =>
        {
            size_from_inputs(patch, size).or_no_match()?
        }
        _ => return Err(Declined::NoMatch),
    };
    patch.finish(read)
}

/// The value whose shape a node reads or picks from.
fn measured_value(graph: &Graph, mut node: NodeId) -> Option<ValueId> {
    if graph[node].kind() == Op::Unsqueeze {
        node = graph.producer(graph[node].input(0)?)?;
    }
    if matches!(graph[node].kind(), Op::Gather | Op::Slice | Op::Squeeze) {
        node = graph.producer(graph[node].input(0)?)?;
    }
    if graph[node].kind() == Op::Shape { graph[node].input(0) } else { None }
}

/// The inputs that have no default.
fn required_inputs(graph: &Graph) -> impl Iterator<Item = ValueId> {
    graph.inputs().iter().map(|port| port.value()).filter(|&input| graph[input].weight.is_none())
}

fn input_with_element_count(graph: &Graph, count: &Dim) -> Option<ValueId> {
    let has_count = |shape: &[Dim]| Dim::product(shape).same_as(count);
    required_inputs(graph).find(|&input| graph[input].ty.shape().is_some_and(has_count))
}

/// The axes `start..end` of an input of the model.
struct InputAxes {
    input: ValueId,
    start: i64,
    end: i64,
}

impl InputAxes {
    /// The first that have these sizes.
    fn find(graph: &Graph, sizes: &[Dim]) -> Option<InputAxes> {
        required_inputs(graph).find_map(|input| {
            let start =
                graph[input].ty.shape()?.windows(sizes.len()).position(|run| run == sizes)?;
            Some(InputAxes { input, start: start as i64, end: (start + sizes.len()) as i64 })
        })
    }

    /// Their sizes, as a vector.
    fn read(self, patch: &mut Patch<'_>) -> Rewrite<ValueId> {
        let InputAxes { input, start, end } = self;
        Ok(if start == 0 && end == patch.rank(input)? {
            op!(patch, Shape(input))
        } else if end == start + 1 {
            patch.size(input, start)
        } else {
            op!(patch, Slice(op!(patch, Shape(input)), [start], [end]))
        })
    }
}

/// A vector that holds `size`, if that is a number, an axis of an input, or a sum of two such.
pub fn size_from_inputs(patch: &mut Patch<'_>, size: &Dim) -> Option<ValueId> {
    if let Some(whole) = number_or_axis(patch, size) {
        return Some(whole);
    }
    let first = Dim::symbol(size.symbols().first()?.clone());
    let rest = number_or_axis(patch, &(size.clone() - &first))?;
    let first = number_or_axis(patch, &first)?;
    Some(op!(patch, Add(first, rest)))
}

fn number_or_axis(patch: &mut Patch<'_>, size: &Dim) -> Option<ValueId> {
    if let Some(number) = size.fixed() {
        return Some(patch.add_constant(Tensor::vector(&[number])));
    }
    let axis = InputAxes::find(patch, std::slice::from_ref(size))?;
    Some(patch.size(axis.input, axis.start))
}
