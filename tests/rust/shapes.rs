//! `infer-shapes`.

use insta::assert_snapshot;

use crate::support::{refusal, transform};

#[test]
fn sizes_are_expressions() {
    let graph = "graph g(%past: f32[3, P, 8], %new: f32[3, S, 8]) {
        const %rows = i64[2] [-1, 4]
        %all = Concat(%past, %new) {axis = 1}
        %flat = Reshape(%all, %rows)
        %y = Transpose(%flat)
        return %y: f32[?, ?]
    }";
    assert_snapshot!(transform(17, "infer-shapes{outputs=false}", graph), @r#"
    opset "" 17
    graph g(%past: f32[3, P, 8], %new: f32[3, S, 8]) {
      const %rows = i64[2] [-1, 4]
      %all: f32[3, P + S, 8] = Concat(%past, %new) {axis = 1}
      %flat: f32[6*P + 6*S, 4] = Reshape(%all, %rows)
      %y: f32[4, 6*P + 6*S] = Transpose(%flat)
      return %y: f32[?, ?]
    }
    "#);
}

#[test]
fn strided_layers_make_one_division() {
    let graph = "graph g(%x: f32[N, 1, L], %w: f32[6, 1, 3]) {
        %c = Conv(%x, %w) {strides = [2], pads = [1, 1]}
        %p = MaxPool(%c) {kernel_shape = [3], strides = [2], pads = [1, 1]}
        %y = GlobalAveragePool(%p)
        return %y: f32[?, ?, ?]
    }";
    assert_snapshot!(transform(17, "infer-shapes", graph), @r#"
    opset "" 17
    graph g(%x: f32[N, 1, L], %w: f32[6, 1, 3]) {
      %c: f32[N, 6, div(L + 1, 2)] = Conv(%x, %w) {strides = [2], pads = [1, 1]}
      %p: f32[N, 6, div(L + 3, 4)] = MaxPool(%c) {kernel_shape = [3], strides = [2], pads = [1, 1]}
      %y: f32[N, 6, 1] = GlobalAveragePool(%p)
      return %y: f32[N, 6, 1]
    }
    "#);
}

#[test]
fn sizes_are_followed_through_integer_tensors() {
    let graph = "graph g(%x: f32[B, S]) {
        const %zero = i64[] [0]
        const %one = i64[] [1]
        %shape = Shape(%x)
        %length = Gather(%shape, %one)
        %twice = Add(%length, %length)
        %positions = Range(%zero, %twice, %one)
        %y = ReduceSum(%positions)
        return %y: i64[?]
    }";
    assert_snapshot!(transform(17, "infer-shapes", graph), @r#"
    opset "" 17
    graph g(%x: f32[B, S]) {
      const %zero = i64[] [0]
      const %one = i64[] [1]
      %shape: i64[2] = Shape(%x)
      %length: i64[] = Gather(%shape, %one)
      %twice: i64[] = Add(%length, %length)
      %positions: i64[2*S] = Range(%zero, %twice, %one)
      %y: i64[1] = ReduceSum(%positions)
      return %y: i64[1]
    }
    "#);
}

#[test]
fn a_size_that_depends_on_data_gets_a_symbol() {
    let graph = "graph g(%x: f32[B, S]) {
        %found = NonZero(%x)
        %twice = Concat(%found, %found) {axis = 1}
        %y = Shape(%twice)
        return %y: i64[2]
    }";
    assert_snapshot!(transform(17, "infer-shapes", graph), @r#"
    opset "" 17
    graph g(%x: f32[B, S]) {
      %found: i64[2, unk__0] = NonZero(%x)
      %twice: i64[2, 2*unk__0] = Concat(%found, %found) {axis = 1}
      %y: i64[2] = Shape(%twice)
      return %y: i64[2]
    }
    "#);
}

#[test]
fn branches_keep_the_sizes_that_they_agree_on() {
    let graph = "graph g(%c: bool[], %x: f32[N, 4]) {
        %either = If(%c) {
            then_branch = graph yes() { %a = Relu(%x) return %a },
            else_branch = graph no() { %b = Concat(%x, %x) {axis = 1} return %b }
        }
        %y = ReduceMax(%either) {axes = [1]}
        return %y: f32[?, ?]
    }";
    assert_snapshot!(transform(17, "infer-shapes", graph), @r#"
    opset "" 17
    graph g(%c: bool[], %x: f32[N, 4]) {
      %either: f32[N, unk__0] = If(%c) {then_branch = graph yes() {
        %a: f32[N, 4] = Relu(%x)
        return %a: f32[N, 4]
      }, else_branch = graph no() {
        %b: f32[N, 8] = Concat(%x, %x) {axis = 1}
        return %b: f32[N, 8]
      }}
      %y: f32[N, 1] = ReduceMax(%either) {axes = [1]}
      return %y: f32[N, 1]
    }
    "#);
}

#[test]
fn a_node_that_can_never_run_is_named() {
    let graph = "graph g(%a: f32[N, 3], %b: f32[4, 5]) {
        %y = MatMul(%a, %b) #{name = projection}
        return %y
    }";
    assert_snapshot!(refusal(17, "infer-shapes", graph), @r#"the model is invalid: MatMul "projection": the shapes [N, 3] and [4, 5] cannot be multiplied"#);
}
