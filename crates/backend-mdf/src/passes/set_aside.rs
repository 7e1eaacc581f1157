//! Takes the nodes that `legalize` would refuse out of its sight. MDF's engine cannot run them, but
//! the file can still describe them.

use graphlathe_ir::{Model, Node, Operator};
use graphlathe_passes::is_native;
use graphlathe_rewrite::{Context, Error};

use crate::operator;

/// With the version of the operator: the domain of a standard node that the opset cannot express.
const INEXPRESSIBLE: &str = "ai.onnx.v";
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
    Ok(())
}

/// Whether `node` was a standard one that the opset cannot express.
pub fn is_inexpressible(node: &Node) -> bool {
    node.op.domain().starts_with(INEXPRESSIBLE)
}
