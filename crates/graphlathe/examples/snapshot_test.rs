//! A pass that edits the graph directly, and a snapshot test of it: `cargo test --example snapshot_test`.

use graphlathe::prelude::*;

/// Makes each Relu leak.
fn leak(model: &mut Model, context: &mut Context<'_>) -> Result<(), PassError> {
    let graph = &mut model.graph;
    for node in graph.walk() {
        if graph[node].kind() == Op::Relu && context.permit("leak", || graph.describe(node)) {
            graph[node].op = Op::LeakyRelu.into();
            graph[node].set_attribute("alpha", 0.1f32);
        }
    }
    Ok(())
}

fn after_the_pass(graph: &str) -> Result<String, Error> {
    let mut compiler = Compiler::default();
    compiler.registry.register(PassInfo::new("leak", "Makes each Relu leak.", leak).canonical());
    let model = format!("graphlathe 1 model {{ir_version = 8}} opset \"\" 17 {graph}").parse()?;
    Ok(compiler.transform(model, "leak".parse()?)?.0.to_string())
}

const GRAPH: &str = "graph g(%x: f32[2]) { %a = Relu(%x) %y = Neg(%a) return %y: f32[2] }";

fn main() -> Result<(), Error> {
    println!("{}", after_the_pass(GRAPH)?);
    Ok(())
}

#[test]
fn each_relu_leaks() {
    insta::assert_snapshot!(after_the_pass(GRAPH).unwrap(), @r#"
    graphlathe 1
    model {ir_version = 8}
    opset "" 17
    graph g(%x: f32[2]) {
      %a: f32[2] = LeakyRelu(%x) {alpha = 0.1}
      %y: f32[2] = Neg(%a)
      return %y: f32[2]
    }
    "#);
}
