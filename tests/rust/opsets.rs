//! `convert-opset` and `legalize`.

use insta::assert_snapshot;

use crate::support::{compiler, model, outline, refusal, transform};

#[test]
fn attributes_become_inputs() {
    let graph = "graph g(%x: f32[N, 4]) {
        %clipped = Clip(%x) {min = -1.0, max = 2.0}
        %cut = Slice(%clipped) {starts = [1], ends = [3], axes = [1]}
        %mean = ReduceMean(%cut) {axes = [1], keepdims = 0}
        %y = Unsqueeze(%mean) {axes = [0]}
        return %y: f32[1, N]
    }";
    assert_snapshot!(transform(9, "convert-opset{to=18}", graph), @r#"
    opset "" 18
    graph g(%x: f32[N, 4]) {
      const %clipped/min = f32[] [-1.0]
      const %clipped/max = f32[] [2.0]
      const %cut/starts = i64[1] [1]
      const %cut/ends = i64[1] [3]
      const %cut/axes = i64[1] [1]
      const %mean/axes = i64[1] [1]
      const %y/axes = i64[1] [0]
      %clipped: f32[N, 4] = Clip(%x, %clipped/min, %clipped/max)
      %cut: f32[N, 2] = Slice(%clipped, %cut/starts, %cut/ends, %cut/axes)
      %mean: f32[N] = ReduceMean(%cut, %mean/axes) {keepdims = 0}
      %y: f32[1, N] = Unsqueeze(%mean, %y/axes)
      return %y: f32[1, N]
    }
    "#);
}

#[test]
fn inputs_become_attributes() {
    let graph = "graph g(%x: f32[N, 5]) {
        const %last = i64[1] [1]
        %a, %b = Split(%x) {axis = 1, num_outputs = 2}
        %y = ReduceMax(%a, %last)
        return %y: f32[N, 1], %b: f32[N, 2]
    }";
    assert_snapshot!(transform(18, "convert-opset{to=11}", graph), @r#"
    opset "" 11
    graph g(%x: f32[N, 5]) {
      %a: f32[N, 3], %b: f32[N, 2] = Split(%x) {axis = 1, split = [3, 2]}
      %y: f32[N, 1] = ReduceMax(%a) {axes = [1]}
      return %y: f32[N, 1], %b: f32[N, 2]
    }
    "#);
}

#[test]
fn an_old_softmax_still_covers_all_trailing_axes() {
    let graph = "graph g(%x: f32[2, 3, 4]) {
        %y = Softmax(%x) {axis = 1}
        return %y: f32[2, 3, 4]
    }";
    assert_snapshot!(transform(11, "convert-opset{to=14}", graph), @r#"
    opset "" 14
    graph g(%x: f32[2, 3, 4]) {
      %y/Flatten: f32[2, 12] = Flatten(%x) {axis = 1}
      %y/Softmax: f32[2, 12] = Softmax(%y/Flatten)
      %y/Shape: i64[3] = Shape(%x)
      %y: f32[2, 3, 4] = Reshape(%y/Softmax, %y/Shape) {allowzero = 1}
      return %y: f32[2, 3, 4]
    }
    "#);
}

#[test]
fn an_operator_that_the_opset_lacks_is_spelled_out() {
    let graph = "graph g(%x: f32[N, 4]) {
        %y = Gelu(%x)
        return %y: f32[N, 4]
    }";
    assert_snapshot!(transform(20, "convert-opset{to=17}", graph), @r#"
    opset "" 17
    graph g(%x: f32[N, 4]) {
      const %y/constant = f32[] [0.70710677]
      const %y/constant_1 = f32[] [0.5]
      const %y/constant_2 = f32[] [1.0]
      %y/Mul: f32[N, 4] = Mul(%x, %y/constant)
      %y/Erf: f32[N, 4] = Erf(%y/Mul)
      %y/Mul_1: f32[N, 4] = Mul(%x, %y/constant_1)
      %y/Add: f32[N, 4] = Add(%y/Erf, %y/constant_2)
      %y: f32[N, 4] = Mul(%y/Mul_1, %y/Add)
      return %y: f32[N, 4]
    }
    "#);
}

#[test]
fn subgraphs_are_converted() {
    let graph = "graph g(%c: bool[], %x: f32[N, 4]) {
        %y = If(%c) {
            then_branch = graph yes() { %a = ReduceSum(%x) {axes = [1]} return %a: f32[N, 1] },
            else_branch = graph no() { %b = ReduceMin(%x) {axes = [1]} return %b: f32[N, 1] }
        }
        return %y: f32[N, 1]
    }";
    assert_snapshot!(transform(11, "convert-opset{to=13}", graph), @r#"
    opset "" 13
    graph g(%c: bool[], %x: f32[N, 4]) {
      %y: f32[N, 1] = If(%c) {then_branch = graph yes() {
        const %a/axes = i64[1] [1]
        %a: f32[N, 1] = ReduceSum(%x, %a/axes)
        return %a: f32[N, 1]
      }, else_branch = graph no() {
        %b: f32[N, 1] = ReduceMin(%x) {axes = [1]}
        return %b: f32[N, 1]
      }}
      return %y: f32[N, 1]
    }
    "#);
}

#[test]
fn legalize_lowers_a_node_that_is_newer_than_its_model() {
    let graph = "graph g(%x: f32[N, 4]) {
        const %last = i64[1] [1]
        %y = ReduceMean@18(%x, %last)
        return %y: f32[N, 1]
    }";
    let original = model(13, graph);
    let (legal, _) = compiler().transform(original, "legalize".parse().unwrap()).unwrap();
    assert_snapshot!(outline(&legal), @r#"
    opset "" 13
    graph g(%x: f32[N, 4]) {
      %y: f32[N, 1] = ReduceMean(%x) {axes = [1]}
      return %y: f32[N, 1]
    }
    "#);
}

#[test]
fn what_an_opset_cannot_express_is_refused_by_name() {
    let graph = "graph g(%x: f32[N, 4], %axes: i64[1]) {
        %y = ReduceMax(%x, %axes) #{name = peak}
        return %y: f32[?, ?]
    }";
    assert_snapshot!(refusal(18, "convert-opset{to=17}", graph), @r#"opset 17 cannot express the model: ReduceMax "peak": it needs constant axes, and it cannot be spelled out: only sums can be taken over computed axes"#);
}
