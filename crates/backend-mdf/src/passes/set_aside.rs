//! Takes the nodes that `legalize` would refuse out of its sight. MDF's engine cannot run them, but
//! the file can still describe them.

use graphlathe_ir::dialect::MICROSOFT;
use graphlathe_ir::{Model, Node, Operator};
use graphlathe_passes::is_native;
use graphlathe_rewrite::{Context, Contrib, Error};

use crate::operator;

/// With the version of the operator: the domain of a standard node that the opset cannot express.
const INEXPRESSIBLE: &str = "ai.onnx.v";
/// The domain that com.microsoft nodes have until [`restore_contrib`].
const CONTRIB: &str = "set_aside.com.microsoft";

/// Makes custom operators of them.
pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    for node in graph.walk() {
        if let Some(schema) = operator::schema(&graph[node])
            && !is_native(graph, node, &context.legality)
        {
            let domain = format!("{INEXPRESSIBLE}{}", schema.since);
            graph[node].op = Operator::opaque(&domain, schema.name, "");
            context.count("set-aside-inexpressible", 1);
        }
    }
    // Those that are left could not be spelled out.
    if context.legality.target().contrib == Contrib::None {
        rename_domain(model, MICROSOFT, CONTRIB);
    }
    Ok(())
}

/// Gives com.microsoft nodes their domain back, so that the file names them rightly.
pub fn restore_contrib(model: &mut Model, _: &mut Context<'_>) -> Result<(), Error> {
    rename_domain(model, CONTRIB, MICROSOFT);
    Ok(())
}

fn rename_domain(model: &mut Model, from: &str, to: &str) {
    let imported = model.opsets.get(from);
    if let Some(version) = imported {
        model.opsets.0.retain(|(domain, _)| domain != from);
        model.opsets.set(to, version);
    }
    for node in model.graph.walk() {
        let op = &mut model.graph[node].op;
        if op.domain() == from {
            *op = Operator::resolve(to, op.name(), imported.unwrap_or(1));
        }
    }
}

/// Whether `node` was a standard one that the opset cannot express.
pub fn is_inexpressible(node: &Node) -> bool {
    node.op.domain().starts_with(INEXPRESSIBLE)
}
