//! Each invariant of the verifier, broken in turn.

use graphlathe::ir::verify::{MAX_NESTING, Stage, verify};
use insta::assert_snapshot;

use crate::support::{message, model, must};

fn main_graph(nodes: &str) -> String {
    format!("graph g(%c: bool[], %x: f32[2], %n: i64[2]) {{ {nodes} return %y }}")
}

#[track_caller]
fn problem(stage: Stage, nodes: &str) -> String {
    message(verify(&model(17, &main_graph(nodes)), stage))
}

#[test]
fn operands_must_be_defined() {
    assert_snapshot!(problem(Stage::Raw, "%y = Relu(%ghost)"), @r#"Relu "y": nothing defines "ghost""#);
}

#[test]
fn a_branch_cannot_read_the_other_branch() {
    let nodes = "%y = If(%c) {
        then_branch = graph yes() { %a = Relu(%x) return %a },
        else_branch = graph no() { %b = Neg(%x) return %b }
    }";
    let mut model = model(17, &main_graph(nodes));
    must(verify(&model, Stage::Sanitized));
    let (relu, neg) = (model.graph.walk()[0], model.graph.walk()[1]);
    let foreign = model.graph[relu].output(0);
    model.graph.set_inputs(neg, [foreign]);
    assert_snapshot!(message(verify(&model, Stage::Sanitized)), @r#"Neg "b": "a" is defined in another subgraph"#);
}

#[test]
fn cycles_are_refused() {
    assert_snapshot!(problem(Stage::Raw, "%a = Add(%x, %y) %y = Relu(%a)"), @r#"Add "a": it is part of a cycle: "a" <- "y""#);
}

#[test]
fn disorder_and_loose_outputs_pass_only_until_sanitized() {
    let (disordered, loose) = ("%y = Relu(%a) %a = Neg(%x)", "%a = Neg(%x)");
    for nodes in [disordered, loose] {
        must(verify(&model(17, &main_graph(nodes)), Stage::Raw));
    }
    assert_snapshot!(problem(Stage::Sanitized, disordered), @r#"Relu "y": "a" is used before it is defined"#);
    assert_snapshot!(problem(Stage::Sanitized, loose), @r#"value "y": as an output of "g": nothing defines "y""#);
}

#[test]
fn nodes_must_fit_their_schemas() {
    let nodes = [
        "%y = Add(%x)",
        "%y = Add(%x, _)",
        "%y, %z = Relu(%x)",
        "%y = Cast(%x)",
        "%y = Relu(%x) {alpha = 0.5}",
        "%y = Softmax(%x) {axis = 0.5}",
        "%y = Softmax(%x) {axis = 0, axis = 0}",
        "%y = Sqrt(%n)",
        "%y = Add(%x, %n)",
        "%y = LeakyRelu(%x) {alpha = @slope: float}",
    ];
    assert_snapshot!(nodes.map(|node| problem(Stage::Sanitized, node)).join("\n"), @r#"
    Add "y": input "B" is required
    Add "y": input "B" is required
    Relu "y": it has 2 outputs, but takes at most 1
    Cast "y": attribute "to" is required
    Relu "y": version 14 has no attribute "alpha"
    Softmax "y": attribute "axis" must be int, not float
    Softmax "y": attribute "axis" is given twice
    Sqrt "y": "X" cannot be i64[2] in version 13
    Add "y": "A" is f32[2], but "B" is i64[2]
    LeakyRelu "y": attribute "alpha" refers to a caller's, outside any function
    "#);
}

#[test]
fn weights_and_outputs_must_have_their_declared_types() {
    let graph = "graph g(%x: f32[2]) {
        const %w: f32[1] = i64[1] [1]
        %y: f32[2] = Relu(%x)
        return %y: f16[2]
    }";
    assert_snapshot!(message(verify(&model(17, graph), Stage::Sanitized)), @r#"
    2 problems:
      value "w": it is f32[1], but its data is i64[1]
      value "y": it is declared as f16[2], but is f32[2]
    "#);
}

#[test]
fn functions_are_defined_once_and_do_not_recurse() {
    let function = |name: &str, callee: &str| {
        format!(
            "function my::{name} [] opset \"\" 17 graph f(%a) {{ %b = {callee}(%a) return %b }}"
        )
    };
    let problem = |functions: [String; 2]| {
        let text = format!("{} {}", main_graph("%y = my::F(%x)"), functions.join(" "));
        message(verify(&model(17, &text), Stage::Raw))
    };
    assert_snapshot!(problem([function("F", "Relu"), function("F", "Neg")]), @"the function my.F is defined twice");
    assert_snapshot!(problem([function("F", "my::G"), function("G", "my::F")]), @"a function calls itself: my.F -> my.G -> my.F");
}

#[test]
fn nesting_has_a_limit() {
    let nested = |depth: usize| {
        (0..depth).fold("%y = Relu(%x)".to_string(), |inner, _| {
            format!("%y = my::Wrap() {{body = graph b() {{ {inner} return %y }}}}")
        })
    };
    must(verify(&model(17, &main_graph(&nested(MAX_NESTING))), Stage::Raw));
    assert_snapshot!(problem(Stage::Raw, &nested(MAX_NESTING + 1)), @"subgraphs nest 33 deep; the limit is 32");
}
