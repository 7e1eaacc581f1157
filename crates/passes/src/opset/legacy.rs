//! Nodes of the standard domain that the standard does not define at their model's opset.
//!
//! Those of ONNX Runtime's [legacy dialect](legacy) are replaced by standard ones, with the meaning
//! that its kernels give them. The others stay opaque, and may limit the opset.

use graphlathe_ir::dialect::{self, STANDARD, Schema, legacy};
use graphlathe_ir::{Model, Node, NodeId, Operator, Type, ValueId};
use graphlathe_rewrite::{Context, Error, engine};

use super::legacy_rules::standard_form;
use crate::shapes::establish_types;

/// A node of the legacy dialect.
struct LegacyNode {
    node: NodeId,
    /// The types of its results before inference, which they get back if it stays opaque.
    declared: Vec<(ValueId, Type)>,
}

/// Replaces the legacy nodes that have a standard form. Says whether there were any legacy nodes,
/// in which case the model's types have been inferred.
pub fn replace(model: &mut Model, context: &mut Context<'_>) -> Result<bool, Error> {
    let Some(opset) = model.opset() else { return Ok(false) };
    let graph = &mut model.graph;
    // They get their schemas for a while, so that types are inferred through them.
    let mut found = Vec::new();
    for node in graph.walk() {
        if let Some(schema) = schema_of(&graph[node], opset) {
            let declared = graph[node].results().map(|value| (value, graph[value].ty.clone()));
            found.push(LegacyNode { node, declared: declared.collect() });
            graph[node].op = Operator::Known(schema);
        }
    }
    if found.is_empty() {
        return Ok(false);
    }
    establish_types(model, context)?;
    let graph = &mut model.graph;
    for LegacyNode { node, declared } in found {
        if !engine::once(graph, &context.legality, node, "canonicalize", standard_form) {
            graph[node].op = Operator::opaque(STANDARD, graph[node].op.name(), "");
            for (value, ty) in declared {
                graph[value].ty = ty;
            }
        }
    }
    establish_types(model, context)?;
    Ok(true)
}

/// The last opset at which an opaque node of a model at `opset` loads and keeps its meaning. After
/// it, the operator is gone or its name is that of a standard one.
pub fn last_opset(node: &Node, opset: Option<i64>) -> Option<i64> {
    let opset = opset?;
    if !is_opaque_standard(node) {
        return None;
    }
    match dialect::find(STANDARD)?.versions(node.op.name()).first() {
        Some(namesake) => Some(namesake.since - 1),
        None => Some(schema_of(node, opset)?.until),
    }
}

fn is_opaque_standard(node: &Node) -> bool {
    node.op.schema().is_none() && node.op.domain() == STANDARD
}

/// The legacy schema of an opaque node. One that does not fit the schema is a custom operator of
/// the same name, and has none.
fn schema_of(node: &Node, opset: i64) -> Option<&'static Schema> {
    if !is_opaque_standard(node) {
        return None;
    }
    let schema = legacy::schema(node.op.name(), opset)?;
    schema.check_node(node, |_| &Type::Unknown).ok()?;
    Some(schema)
}
