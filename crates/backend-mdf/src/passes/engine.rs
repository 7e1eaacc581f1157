//! What MDF's engine cannot run, as of modeci-mdf 0.4.15.

use graphlathe_ir::dialect::Formal;
use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, Type, Value, ValueId};

use super::rules::skipped_input;
use super::set_aside::is_inexpressible;
use crate::operator;

/// The element types that an operator may give.
const RESULTS: [DType; 8] = {
    use DType::*;
    [Bool, F32, F64, I8, I32, I64, Str, U8]
};

/// Why the engine cannot run a legalized node, if it cannot.
pub fn obstacle(graph: &Graph, id: NodeId) -> Option<String> {
    let node = &graph[id];
    if is_inexpressible(node) {
        return Some("its opset cannot express this".into());
    }
    let Some(schema) = operator::schema(node) else {
        return Some("it has only standard operators".into());
    };
    let is_container = |value: ValueId| !matches!(graph[value].ty, Type::Tensor(_) | Type::Unknown);
    if node.blocks().next().is_some() {
        return Some("it has no control flow".into());
    }
    if node.operands().chain(node.results()).any(is_container) {
        return Some("it has only tensors".into());
    }
    if schema.op == Op::Resize && node.input(3).is_some() {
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
    let involves = |dtype: DType| {
        node.operands().chain(node.results()).any(|value| graph[value].ty.dtype() == Some(dtype))
    };
    let is_cast_of_f32 = node.op.is(Op::Cast) && involves(DType::F32);
    involves(DType::F64) && !is_cast_of_f32
}

/// The inputs on which the engine stops though it runs every node, as phrases.
pub fn caveats(graph: &Graph) -> Vec<String> {
    let nodes = graph.walk();
    let mut caveats = Vec::new();
    if let Some(&search) = nodes.iter().find(|&&node| graph[node].op.is(Op::NonZero)) {
        caveats.push(format!("stops on inputs for which {} finds nothing", graph.describe(search)));
    }
    let may_be_empty = |size: &Dim| size.fixed().is_none() && size.bounds().0 < 1;
    let has_such_axis =
        |value: ValueId| graph[value].ty.leaf_dims().iter().skip(1).any(may_be_empty);
    if let Some(&reader) = nodes.iter().find(|&&node| graph[node].operands().any(has_such_axis)) {
        let reader = graph.describe(reader);
        caveats.push(format!("stops at {reader} if an axis other than the first is empty"));
    }
    caveats
}

/// Why the engine cannot pass `value` as the input `formal`, if it cannot.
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
    if !formal.types.allows(&Type::of(Some(passed), None)) {
        return Some(format!("it cannot pass {} as {dtype}", formal.name));
    }
    None
}
