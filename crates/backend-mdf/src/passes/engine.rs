//! What MDF's engine cannot run, as of modeci-mdf 0.4.15.

use graphlathe_ir::dialect::{Formal, STANDARD};
use graphlathe_ir::{DType, Graph, NodeId, Op, Type, Value, ValueId};

use super::rules::skipped_input;

/// How the domain of a node starts that the engine's opset cannot express.
pub(super) const SET_ASIDE: &str = "ai.onnx.v";

/// The element types that an operator may give.
const RESULTS: [DType; 8] = {
    use DType::*;
    [Bool, F32, F64, I8, I32, I64, Str, U8]
};

/// Why the engine cannot run a legalized node, if it cannot.
pub fn obstacle(graph: &Graph, id: NodeId) -> Option<String> {
    let node = &graph[id];
    let Some(schema) = node.op.schema().filter(|schema| schema.dialect.domain == STANDARD) else {
        return Some(match node.op.domain().starts_with(SET_ASIDE) {
            true => "its opset cannot express this".into(),
            false => "it has only standard operators".into(),
        });
    };
    let is_container = |value: ValueId| !matches!(graph[value].ty, Type::Tensor(_) | Type::Unknown);
    if node.blocks().next().is_some() {
        return Some("it has no control flow".into());
    }
    if node.operands().chain(node.results()).any(is_container) {
        return Some("it has only tensors".into());
    }
    if schema.name == "Resize" && node.input(3).is_some() {
        return Some("it resizes only by scales, and none give these sizes".into());
    }
    if let Some(formal) = skipped_input(graph, id).and_then(|index| schema.input(index)) {
        return Some(format!("it cannot leave out {} before another input", formal.name));
    }
    let mut results = node.results().filter_map(|value| graph[value].ty.dtype());
    if let Some(dtype) = results.find(|dtype| !RESULTS.contains(dtype)) {
        return Some(format!("it cannot give {dtype}"));
    }
    if needs_doubles(graph, id) {
        return Some("it computes f64 in f32".into());
    }
    let mut inputs = node.inputs().iter().enumerate();
    inputs.find_map(|(index, input)| refused_input(schema.input(index)?, &graph[(*input)?]))
}

/// Whether a node reads or gives an f64 that an f32 may not hold. The engine narrows every operand.
fn needs_doubles(graph: &Graph, id: NodeId) -> bool {
    let node = &graph[id];
    let has_type = |value: ValueId, dtype: DType| graph[value].ty.dtype() == Some(dtype);
    let keeps_singles = node.op.id() == Op::Cast
        && node.operands().chain(node.results()).any(|value| has_type(value, DType::F32));
    !keeps_singles && node.operands().chain(node.results()).any(|value| has_type(value, DType::F64))
}

/// The inputs on which the engine stops though it runs every node, as phrases.
pub fn caveats(graph: &Graph) -> Vec<String> {
    let nodes = graph.walk();
    let search = nodes.iter().find(|&&node| graph[node].op.id() == Op::NonZero);
    let has_open_axis = |value: ValueId| {
        graph[value]
            .ty
            .leaf_dims()
            .iter()
            .skip(1)
            .any(|size| size.fixed().is_none() && size.bounds().0 < 1)
    };
    let reader = nodes.iter().find(|&&node| graph[node].operands().any(has_open_axis));
    let mut caveats = Vec::new();
    if let Some(&search) = search {
        caveats.push(format!("stops on inputs for which {} finds nothing", graph.describe(search)));
    }
    if let Some(&reader) = reader {
        let reader = graph.describe(reader);
        caveats.push(format!("stops at {reader} if an axis other than the first is empty"));
    }
    caveats
}

fn refused_input(formal: &Formal, value: &Value) -> Option<String> {
    if value.ty.leaf_dims().iter().skip(1).any(|size| size.is(0)) {
        return Some("it takes an empty tensor only if the first axis is the empty one".into());
    }
    let dtype = value.ty.dtype()?;
    if dtype == DType::Str && value.weight.is_some() {
        return Some("it cannot be given constant strings".into());
    }
    // The engine turns i32 into i64 before each operator.
    let passed = if dtype == DType::I32 { DType::I64 } else { dtype };
    let taken = formal.types.allows(&Type::of(Some(passed), None));
    (!taken).then(|| format!("it cannot pass {} as {dtype}", formal.name))
}
